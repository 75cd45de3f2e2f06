"""Positions, page tables and token indices: tensors that an op's work reads on the host, each time that it runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.backends.formats import PANEL, Geometry, Packed
from meshtwin.backends.protocol import Indices
from meshtwin.fabric import Fabric, Parcel, documents
from meshtwin.runtime.calls import Operand
from meshtwin.runtime.store import Store
from meshtwin.spec import Refusal


def integers(store: Store, shape: Sequence[int]) -> Indices:
    """An integer tensor's values as int32 `[slots, *shape]`. It may be the store's own memory: only read it.

    `shape` is the tensor's, or another with the same last dim. A uint32 from 2^31 on is negative.
    """
    return _unpacked(_on_host(store.data).view(np.int32), shape)


def integers_of(key: bytes, x: Operand) -> Indices:
    """The values that have this `key`."""
    geometry = Geometry.of(x.shape, x.format)
    return _unpacked(np.frombuffer(key, np.int32).reshape(-1, geometry.panels, geometry.rows, PANEL), x.shape)


def _on_host(data: Packed) -> np.ndarray:
    return data if type(data) is np.ndarray else data.cpu().numpy()


def _unpacked(words: Indices, shape: Sequence[int]) -> Indices:
    slots, panels, rows, _ = words.shape
    lines = words[:, 0] if panels == 1 else words.transpose(0, 2, 1, 3).reshape(slots, rows, panels * PANEL)
    return lines[..., : shape[-1] if shape else 1].reshape(slots, *shape)


def key(store: Store) -> bytes:
    """Equal for equal values, and cheaper to get."""
    return _on_host(store.data).tobytes()


def refuse_together(fabric: Fabric, problem: str | None) -> None:
    """If any rank has found a problem, all raise the lowest such rank's. Every rank must call this, even idle."""
    if fabric.size > 1:
        fabric.agree()
        ranks = range(fabric.size)
        ours = torch.tensor([problem is not None], dtype=torch.uint8)
        found = torch.empty(fabric.size, 1, dtype=torch.uint8)
        fabric.exchange([Parcel(rank, ours) for rank in ranks], [Parcel(rank, found[rank]) for rank in ranks])
        if found.any():
            problem = next(each for each in documents.from_every_rank(fabric, problem) if each is not None)
    if problem is not None:
        raise Refusal(problem)
