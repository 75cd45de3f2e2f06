"""The packed arrays that back ends compute on.

A *packed* array is uint8 `[slot, panel, row, segment bytes]`. A slot is one distinct shard; a panel is 32 columns; the
rows are all dims but the last, flattened. Rows never affect each other, so padding rows are not stored. Padding
columns are, because they take part in choosing a block's exponent. A *segment* is one row of a panel:

    F32      128 bytes   32 little-endian words
    INTEGER  128 bytes   the same, for every integer dtype
    BF16      64 bytes   32 little-endian half words
    BF8       34 bytes   32 two's-complement q, then the biased exponents E of columns 0-15 and 16-31
    BF4       18 bytes   16 bytes, byte j holding two's-complement q of column j (low nibble) and j + 16, then both E

A block's values are q * 2^(E - 127 - 6) in BF8 and q * 2^(E - 127 - 2) in BF4. A block of zeros is all zero bytes.
The last dim of a packed array is contiguous. Its other dims may have any non-negative strides.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from meshtwin.spec import DataType, TensorSpec
from meshtwin.spec.dtypes import tiles

# A NumPy array or a torch tensor. The host's back ends allocate the first, which is several times quicker to pass on.
Packed: TypeAlias = Any

PANEL = 32
BLOCK = 16  # the values that share an exponent


class Format(Enum):
    """How a segment holds its values. `dense` is the narrowest torch type that holds them all exactly."""

    __hash__ = object.__hash__

    F32 = 0, 128, 0, torch.float32
    BF16 = 1, 64, 0, torch.bfloat16
    BF8 = 2, 34, 7, torch.bfloat16
    BF4 = 3, 18, 3, torch.bfloat16
    INTEGER = 4, 128, 0, torch.int32

    def __init__(self, code: int, segment_bytes: int, block_bits: int, dense: torch.dtype) -> None:
        self.code, self.segment_bytes, self.block_bits, self.dense = code, segment_bytes, block_bits, dense
        self.is_32_bit = dense.itemsize == 4


_FLOATS = {
    DataType.FLOAT32: Format.F32,
    DataType.BFLOAT16: Format.BF16,
    DataType.BFLOAT8_B: Format.BF8,
    DataType.BFLOAT4_B: Format.BF4,
}


def format_of(dtype: DataType) -> Format:
    return _FLOATS.get(dtype, Format.INTEGER)


def stored_format(spec: TensorSpec) -> Format:
    """The blocks of a transposed tile run down columns, so its block floats are held in BF16, which is exact."""
    format = format_of(spec.dtype)
    return Format.BF16 if format.block_bits and spec.tile.transpose_of_faces else format


class Geometry(NamedTuple):
    """The size of one slot."""

    panels: int
    rows: int
    format: Format

    @staticmethod
    def of(shape: Sequence[int], format: Format) -> Geometry:
        *leading, width = shape or (1,)
        return Geometry(tiles(width), math.prod(leading), format)

    def shape(self, slots: int) -> tuple[int, int, int, int]:
        return slots, self.panels, self.rows, self.format.segment_bytes


def as_torch(packed: Packed) -> torch.Tensor:
    return torch.from_numpy(packed) if type(packed) is np.ndarray else packed


def as_numpy(packed: Packed) -> np.ndarray:
    return packed if type(packed) is np.ndarray else packed.numpy()
