"""Packed slots as ordinary tensors, for the ops that move values across columns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from meshtwin.backends.protocol import PANEL, Backend, Format, Indices, Packed, Rounding
from meshtwin.ops.arguments import TORCH_INTEGERS
from meshtwin.spec import DataType


@lru_cache(maxsize=256)
def every(slots: int) -> Indices:
    return np.arange(slots, dtype=np.int32)


def values(backend: Backend, data: Packed, shape: Sequence[int], picks: Indices | None = None) -> torch.Tensor:
    """`[slots, *shape]`, in the narrowest type that is exact. Integers come as float32 with their bits."""
    picks = every(len(data)) if picks is None else picks
    dtype = torch.float32 if data.shape[-1] == Format.F32 else torch.bfloat16
    dense = torch.empty(len(picks), data.shape[2], shape[-1] if shape else 1, dtype=dtype, device=backend.device)
    backend.decode(dense, data, picks)
    return dense.view(len(picks), *shape)


def fill(backend: Backend, out: Packed, dense: torch.Tensor, pad_value: float = 0.0) -> Packed:
    """The inverse of `values`. Values that now share a block with larger ones go through the packer."""
    slots, _, rows, format = out.shape
    if out.numel():
        rounding = Rounding.PACK if format in (Format.BF8, Format.BF4) else Rounding.HOST
        backend.encode(out, dense.reshape(slots, 1, 1, rows, -1), every(slots), rounding, pad_value)
    return out


def packed(backend: Backend, dense: torch.Tensor, format: int) -> Packed:
    """A new array that holds `dense`, which is `[slots, ..., columns]`."""
    slots, *leading, columns = dense.shape
    return fill(backend, backend.empty(slots, -(-columns // PANEL), math.prod(leading), Format(format)), dense)


def storable_values(tensor: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """`tensor` as a back end takes it: float32 or bfloat16, and for an integer dtype, its bits."""
    if dtype in TORCH_INTEGERS:
        return tensor.to(torch.int64).to(TORCH_INTEGERS[dtype]).to(torch.int32).view(torch.float32)
    return tensor if tensor.dtype in (torch.float32, torch.bfloat16) else tensor.float()
