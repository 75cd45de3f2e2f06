"""What a back end computes: transfers, programs (`program.py`) and a tuned matmul, on packed arrays (`formats.py`).

Index tables are contiguous int32 NumPy arrays. Callers cache them, so back ends never write to them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from meshtwin.backends.attention import AttentionKernel
from meshtwin.backends.denormals import as_float32
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed
from meshtwin.backends.program import Program

Indices: TypeAlias = npt.NDArray[np.int32]

NONE = -1  # in an index table: no such operand
HOST = torch.device("cpu")


class Rounding(IntEnum):
    """The routes by which the host's values reach a format. F32 and INTEGER take the bits on every route."""

    HOST = 0
    HOST_VIA_BF16 = 1  # after a conversion to bfloat16
    HOST_THEN_FIT = 2  # with a bfloat16 result finished on the device


class MatmulFormats(NamedTuple):
    out: Format
    a: Format
    w: Format
    bias: Format | None = None


@dataclass(frozen=True)
class MatmulPlan:
    """Everything but the operands that decides the bits of a product.

    `a` holds `a_batches` matrices one below the other, and `w` holds `w_batches` of `k` rows each. The two counts are
    equal, or one of them is 1. Columns of `a` from `k` on count as zero, whatever they hold.
    """

    formats: MatmulFormats
    k: int
    block_tiles: int  # in0_block_w. The last block may be shorter
    fidelity_phases: int  # 1 (LoFi) to 4 (HiFi4)
    fp32_dest: bool  # the 32-bit register
    l1_acc: bool  # the packer adds each block to the partial sums, which on the 16-bit register are then bfloat16
    a_batches: int = 1
    w_batches: int = 1
    activation: Program | None = None  # one pass from ARGUMENT to RESULT, after the bias and before the last pack
    fast: bool = False  # sum each block's truncated products in float32, then round to the register; the rest stays
    w_transposed: bool = False  # `w` holds each matrix transposed, with `k` columns
    spills: bool = True  # if not, the sums stay in the register between blocks, and `l1_acc` must be off
    accumulator_bug: bool = field(kw_only=True)  # as in an Accumulation

    @property
    def partial_format(self) -> Format:
        """In which the sums rest between blocks."""
        return Format.F32 if self.fp32_dest else self.formats.out if self.spills and not self.l1_acc else Format.BF16

    def blocks_per_slice(self, slices: int) -> int:
        return -(-self.k // (PANEL * self.block_tiles * slices))


@dataclass(frozen=True, eq=False)
class Slices:
    """A product taken as partial products, over K cut into equal slices of whole blocks. Those past K's end are empty.

    Job i meets the slices in the order `order[i]`. One call takes it from position `spans[i, 0]` up to `spans[i, 1]`,
    and reads no other slice of `a`. It resumes from `carry` unless it starts at 0, and leaves its partial sums there
    unless it reaches the end, where it writes the result. `carry` is indexed like `out`, and may be None if every
    span is whole. With `panels`, a call computes only those, and leaves the rest of `out` and `carry` as they are.
    With `turns`, panel p starts `turns[p]` positions further on in the order, and goes round. Spans must then be whole.
    """

    order: Indices  # [jobs, slices]
    spans: Indices  # [jobs, 2]
    carry: Packed | None  # F32
    panels: Indices | None = None  # each at most once
    turns: Indices | None = None  # for every panel of the result


@lru_cache(maxsize=256)
def every(slots: int) -> Indices:
    return np.arange(slots, dtype=np.int32)


def pad_bits(value: float, dtype: torch.dtype) -> int:
    """The word that pads a source of this dtype."""
    return _pad_bits(float(value).hex(), dtype)  # as a key, -0.0 would equal 0.0


@lru_cache(maxsize=64)
def _pad_bits(text: str, dtype: torch.dtype) -> int:
    value = float.fromhex(text)
    if dtype == torch.int32:
        return int(value) & 0xFFFFFFFF
    if value != value:  # PyTorch's bfloat16 NaN has a sign that varies by CPU
        return 0x7FC00000
    return int(as_float32(torch.tensor(value, dtype=torch.float64)).to(dtype).float().view(torch.int32)) & 0xFFFFFFFF


class Memory(Protocol):
    """Where arrays come from."""

    device: torch.device

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        """A contiguous array with any contents."""

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        """Fill slot i with the bytes of slot `picks[i]` of `source`, or for NONE, with zeros."""


class Backend(Memory, Protocol):
    """Arithmetic on packed arrays. One call serves all of a process's devices."""

    name: str
    is_asynchronous: bool  # whether its calls return before their work is done, so that to read a value is to wait
    matmul_kernel: str | None  # the one that the last matmul took, such as "tensor-cores", if there is a choice

    def __hash__(self) -> int: ...

    @property
    def reads_transposed(self) -> bool:
        """Whether its matmul takes a plan with `w_transposed`."""

    @property
    def attend(self) -> AttentionKernel | None:
        """A tuned kernel for attention, if it has one."""

    @property
    def sequence(self) -> Callable[[], KernelSequence] | None:
        """Makes an empty sequence, if it can play one with no Python between the kernels."""

    def select(self, out: Packed, keys: Packed, width: int, count: int) -> None:
        """For each row of `width` signed keys, the columns of the `count` lowest, in order. Ties keep their order."""

    def encode(
        self, out: Packed, format: Format, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float
    ) -> None:
        """Fill slot i from part `picks[i]` of `source`.

        `source` is `[parts0, parts1, batch, rows, columns]`, with any non-negative strides: int32 for INTEGER, and
        otherwise float32 or bfloat16. `picks` counts its parts row by row.
        """

    def decode(self, out: torch.Tensor, packed: Packed, format: Format, picks: Indices) -> None:
        """Fill `out[i]` with the exact values of slot `picks[i]`.

        `out` is contiguous, `[len(picks), rows, columns]`, and of the format's dense type, or float32 for any float.
        """

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        """Run every pass for each row of `jobs`. An array may be both read and written, if at the same places."""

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
        """Each row of `jobs` names the slots of out, a, w and the bias (NONE without) of one product.

        The bias's rows repeat down each matrix of the result, whose rows they divide.
        """

    def routed_matmul(
        self, out: Packed, a: Packed, w: Packed, bias: Packed | None, routes: Packed, jobs: Indices, plan: MatmulPlan
    ) -> None:
        """A matmul of the pairs of matrices that `routes` names, whose slot is a fifth column of `jobs`.

        `routes` has a row of words for each matrix of the contiguous `out`. The first two are the numbers of a matrix
        of `a` and of one of `w`, for which the bias has a row. If either is out of range, that result is zeros.
        """


class KernelSequence(Backend, Protocol):
    """A back end that keeps its calls of kernels, with the very arrays that they take, and makes them when played."""

    def add_stop(self, findings: Packed | None) -> int:
        """Have a play stop here: always, or only if `findings` is not all zeros by then. Returns the stop's number.

        An asynchronous back end is given no findings.
        """

    def play(self, first: int) -> int | None:
        """From that number on. Returns the stop that ended it, if one did."""
