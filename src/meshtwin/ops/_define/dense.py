"""Packed slots as ordinary tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.backends.denormals import as_float32
from meshtwin.backends.formats import Format, Geometry, Packed, format_of
from meshtwin.backends.protocol import Backend, Indices, Rounding, every
from meshtwin.ops._define.arguments import TORCH_INTEGERS
from meshtwin.programs.values import bits_of
from meshtwin.programs.words import bfloat16_bits
from meshtwin.runtime.padding import ZEROS, padding_shape, ragged_height
from meshtwin.spec import DataType, TensorSpec


def values(backend: Backend, data: Packed, format: Format, shape: Sequence[int], picks: Indices) -> torch.Tensor:
    """`[len(picks), *shape]`, in the format's dense type."""
    size = len(picks), data.shape[2], shape[-1] if shape else 1
    dense = torch.empty(size, dtype=format.dense, device=backend.device)
    backend.decode(dense, data, format, np.ascontiguousarray(picks))
    return dense.view(len(picks), *shape)


def fill(backend: Backend, out: Packed, format: Format, dense: torch.Tensor, pad_value: float = 0.0) -> Packed:
    """The inverse of `values`. It rounds as the host does."""
    slots, _, rows, _ = out.shape
    if 0 not in out.shape:
        backend.encode(out, format, dense.reshape(slots, 1, 1, rows, -1), every(slots), Rounding.HOST, pad_value)
    return out


def padding_rows(backend: Backend, spec: TensorSpec, slots: int, pad_value: float) -> Packed:
    """Those that the host gives a tensor."""
    if is_positive_zero(pad_value) or not ragged_height(spec):
        return ZEROS
    format = format_of(spec.dtype)
    geometry = Geometry.of(padding_shape(spec), format)
    value = storable_values(torch.tensor([pad_value], dtype=torch.float64), spec.dtype)  # or infinity, beyond float32
    values = value.to(backend.device).expand(slots, geometry.rows, spec.padded_shape[-1])
    return fill(backend, backend.empty(slots, geometry), format, values)


def is_positive_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) > 0


def pad_value_for(dtype: DataType, value: float) -> float:
    """`value` as `encode` takes it for a tensor of `dtype`."""
    return word_of(value, dtype) if dtype in TORCH_INTEGERS else value


def storable_values(tensor: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """`tensor` as a back end takes it: float32 or bfloat16, or for an integer dtype, its bits in int32."""
    if dtype in TORCH_INTEGERS:
        return tensor.to(torch.int64).to(TORCH_INTEGERS[dtype]).to(torch.int32)
    return tensor if tensor.dtype in (torch.float32, torch.bfloat16) else as_float32(tensor)


def word_of(number: float, dtype: DataType) -> int:
    """A number as the host would store it in a tensor of `dtype`, or for a block format, in bfloat16."""
    if dtype in TORCH_INTEGERS:
        return int(storable_values(torch.tensor(number, dtype=torch.float64, device="cpu"), dtype))
    return bits_of(number) if dtype is DataType.FLOAT32 else bfloat16_bits(number)
