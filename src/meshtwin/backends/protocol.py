"""What a back end computes, and the packed buffers that it computes on.

A *packed* buffer is a uint8 tensor `[slot, panel, row, segment bytes]`. A slot is one distinct shard; a panel is 32
columns; the rows are all dims but the last, flattened. Rows never affect each other, so padding rows are not stored.
Padding columns are, because they take part in choosing a block's exponent. A *segment* is one row of a panel:

    F32   128 bytes   32 little-endian words (integer dtypes use this format, bit for bit)
    BF16   64 bytes   32 little-endian half words
    BF8    34 bytes   32 two's-complement q, then the biased exponents E of columns 0-15 and 16-31
    BF4    18 bytes   16 bytes, byte j holding two's-complement q of column j (low nibble) and j + 16, then both E

A block's values are q * 2^(E - 127 - 6) in BF8 and q * 2^(E - 127 - 2) in BF4. A block of zeros is all zero bytes.
The last dim of a packed buffer is contiguous. Its other dims may have any non-negative strides.

Index tables are contiguous int32 NumPy arrays. Callers cache them, so back ends never write to them.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

Packed: TypeAlias = torch.Tensor
Indices: TypeAlias = npt.NDArray[np.int32]

PANEL = 32
NONE = -1  # in an index table: no such operand


class Format(IntEnum):
    """A storage format. Its value is the size of a segment, so a packed buffer tells its own format."""

    F32 = 128
    BF16 = 64
    BF8 = 34
    BF4 = 18


class Rounding(IntEnum):
    """The routes by which a value reaches a format. F32 to F32 copies the bits on every route."""

    HOST = 0  # from_torch, and typecast of a host tensor
    HOST_VIA_BF16 = 1  # the same after a host conversion to bfloat16 (F32 results are not rounded)
    HOST_THEN_FIT = 2  # HOST, with a bfloat16 result finished on the device
    PACK = 3  # the packer
    TYPECAST = 4  # typecast on the device
    MOVE = 5  # to_memory_config with a dtype: the packer, after chopping float32 to 8 bits


class Activation(IntEnum):
    """A function of one value. RELU is exact in any width; the others look up the top 16 bits in a table."""

    NONE = 0
    RELU = 1
    SILU = 2
    GELU_APPROX = 3
    GELU = 4


class Arithmetic(IntEnum):
    """The binary operations. A float32 operand is first chopped to 11 significant bits, unless it says EXACT."""

    ADD = 0  # matrix unit, 16-bit register
    ADD_WIDE = 1  # matrix unit, 32-bit register
    MUL_VECTOR = 2  # vector unit, 16-bit register
    MUL_MATRIX = 3  # matrix unit at HiFi4, 16-bit register
    MUL_EXACT = 4  # 32-bit register: fit of the product of the flushed operands, rounded to even
    ADD_VECTOR = 5  # vector unit: fit of the sum of the flushed operands, rounded to even at 8 bits
    ADD_EXACT = 6  # the same at 24 bits


@dataclass(frozen=True)
class BinaryPlan:
    """out = pack(after(arithmetic(a', b'))), where a' = pack(before_a(a), a's format), or a without an activation."""

    arithmetic: Arithmetic
    before_a: Activation = Activation.NONE
    before_b: Activation = Activation.NONE
    after: Activation = Activation.NONE


@dataclass(frozen=True, eq=False)
class ReducePlan:
    """Which slots of a pool meet, in which order. Job i fills slot i of the result.

    `chains[job, variant, side]` lists the slots of the left (0) and right (1) chain, padded at the end with NONE.
    Where `own[job]` is NONE the result is hop(left, right), or a copy of the one chain that is not empty. Otherwise
    it is the ring's three-way sum of `own`, left and right, in which an empty chain counts as zero.

    With two variants, tiles alternate between them in chunks of 8 (4 if `wide`). Tiles are numbered row by row
    within each matrix of `matrix_rows` rows.
    """

    chains: Indices  # [jobs, 1 or 2, 2, longest chain]
    own: Indices  # [jobs]
    wide: bool  # the 32-bit register
    matrix_rows: int


@dataclass(frozen=True)
class MatmulPlan:
    """Everything but the operands that decides the bits of a product.

    `a` holds `a_batches` matrices one below the other, and `w` holds `w_batches` of `k` rows each. The two counts are
    equal, or one of them is 1. Columns of `a` from `k` on count as zero, whatever they hold.
    """

    k: int
    block_tiles: int  # in0_block_w; it divides K's tile count
    phases: int  # 1 (LoFi) to 4 (HiFi4)
    wide: bool  # the 32-bit register
    packer_l1_acc: bool  # as asked for; it has no effect on a single block
    a_batches: int = 1
    w_batches: int = 1
    activation: Activation = Activation.NONE  # applied to the register, after the bias and before the last pack
    fast: bool = False  # sum each block's truncated products in float32, then round to the register; the rest stays


@dataclass(frozen=True, eq=False)
class Slices:
    """A product taken in instalments, over K cut into equal slices of whole blocks.

    Job i meets the slices in the order `order[i]`. One call takes it from position `spans[i, 0]` up to `spans[i, 1]`,
    and reads no other slice of `a`. It resumes from `carry` unless it starts at 0, and leaves its partial sums there
    unless it reaches the end, where it writes the result. `carry` is indexed like `out`, and may be None if every
    span is whole.
    """

    order: Indices  # [jobs, slices]
    spans: Indices  # [jobs, 2]
    carry: Packed | None  # F32


@lru_cache(maxsize=64)
def pad_bits(value: float, dtype: torch.dtype) -> int:
    """The float32 bits of a pad value, once it is in the source's dtype."""
    if value != value:  # PyTorch's bfloat16 NaN has a sign that varies by CPU
        return 0x7FC00000
    return int(torch.tensor(value, dtype=torch.float64).float().to(dtype).float().view(torch.int32)) & 0xFFFFFFFF


class Backend(Protocol):
    """Arithmetic on packed buffers. One call serves all of a process's devices."""

    name: str
    device: torch.device  # where its buffers live

    def empty(self, slots: int, panels: int, rows: int, format: Format) -> Packed:
        """A contiguous buffer with any contents."""

    def encode(self, out: Packed, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float) -> None:
        """Fill slot i from part `picks[i]` of `source`.

        `source` is float32 or bfloat16, `[parts0, parts1, batch, rows, columns]`, with any non-negative strides.
        `picks` counts its parts row by row.
        """

    def decode(self, out: torch.Tensor, packed: Packed, picks: Indices) -> None:
        """Fill `out[i]` with the exact values of slot `picks[i]`.

        `out` is contiguous, `[len(picks), rows, columns]`, and float32, or bfloat16 unless the format is F32.
        """

    def convert(self, out: Packed, x: Packed, jobs: Indices, rounding: Rounding, activation: Activation) -> None:
        """out[i] = rounding(activation(x[jobs[i, 0]])). `out` may be `x` if every job reads its own slot."""

    def binary(self, out: Packed, a: Packed, b: Packed, jobs: Indices, plan: BinaryPlan) -> None:
        """Fill out[i] from a[jobs[i, 0]] and b[jobs[i, 1]], which have its panels and rows. It may work in place."""

    def reduce(self, out: Packed, pool: Packed, plan: ReducePlan) -> None:
        """Sum slots of `pool`, which has the format, panels and rows of `out`, as a collective does."""

    def matmul(
        self,
        out: Packed,
        a: Packed,
        w: Packed,
        bias: Packed | None,
        jobs: Indices,
        plan: MatmulPlan,
        slices: Slices | None = None,
    ) -> None:
        """Each row of `jobs` names the slots of out, a, w and the one-row bias (NONE without) of one product."""
