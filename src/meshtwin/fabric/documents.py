"""Small JSON values between ranks. torch's own object collectives would unpickle what they receive."""

from __future__ import annotations

import json
from typing import Any

import torch

from meshtwin.fabric.protocol import Fabric, Parcel


def from_every_rank(fabric: Fabric, value: Any) -> list[Any]:
    """Each rank's value, by rank. Every rank must call it."""
    ranks = range(fabric.size)
    text = as_tensor(json.dumps(value).encode())
    lengths = torch.empty(fabric.size, 1, dtype=torch.int64)
    length = torch.tensor([len(text)])
    fabric.exchange([Parcel(rank, length) for rank in ranks], [Parcel(rank, lengths[rank]) for rank in ranks])
    texts = [torch.empty(int(each), dtype=torch.uint8) for each in lengths]
    fabric.exchange([Parcel(rank, text) for rank in ranks], [Parcel(rank, texts[rank]) for rank in ranks])
    return [json.loads(each.numpy().tobytes()) for each in texts]


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
