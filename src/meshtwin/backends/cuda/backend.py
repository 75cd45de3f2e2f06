"""From the protocol's calls to launches. One launch serves all of a rank's devices."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from meshtwin.backends.activations import table
from meshtwin.backends.cuda import elementwise, matmul
from meshtwin.backends.cuda.arithmetic import NO_FUNCTION, RELU, TABLE
from meshtwin.backends.protocol import (
    PANEL,
    Activation,
    BinaryPlan,
    Format,
    Indices,
    MatmulPlan,
    Packed,
    ReducePlan,
    Rounding,
    Slices,
    pad_bits,
)

_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}
_FORMATS = {torch.float32: Format.F32, torch.bfloat16: Format.BF16}
_SEGMENTS_PER_PROGRAM = 32
_INTERPRETED_BLOCK = 2**18  # values; the interpreter's time goes by the program, so it gets few large ones


class Patch(NamedTuple):
    """What one program of a matmul computes."""

    jobs: int
    rows: int
    panels: int
    warps: int


class Cuda:
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.interpreted = device, device.type == "cpu"
        self._uploaded = lru_cache(maxsize=4096)(self._upload)
        self._function = lru_cache(maxsize=None)(self._find_function)

    def empty(self, slots: int, panels: int, rows: int, format: Format) -> Packed:
        return self._allocate((slots, panels, rows, format), torch.uint8)

    def encode(self, out: Packed, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float) -> None:
        padding = int(np.uint32(pad_bits(pad_value, source.dtype)).view(np.int32))
        arguments = source.view(_BITS[source.dtype]), tuple(source.shape), source.stride(), self._table(picks), padding
        self._over(elementwise.encode, out, *arguments, out.shape[-1], int(_FORMATS[source.dtype]), int(rounding))

    def decode(self, out: torch.Tensor, packed: Packed, picks: Indices) -> None:
        sizes, to = (len(picks), *packed.shape[1:3]), int(_FORMATS[out.dtype])
        arguments = out.shape[-1], _buffer(packed), self._table(picks), to, packed.shape[-1]
        self._by_segments(elementwise.decode, sizes, out.view(_BITS[out.dtype]), sizes, *arguments)

    def convert(self, out: Packed, x: Packed, jobs: Indices, rounding: Rounding, activation: Activation) -> None:
        lookup, function = self._function(activation)
        formats = out.shape[-1], x.shape[-1]
        self._over(elementwise.convert, out, _buffer(x), self._table(jobs), lookup, *formats, int(rounding), function)

    def binary(self, out: Packed, a: Packed, b: Packed, jobs: Indices, plan: BinaryPlan) -> None:
        lookups, functions = zip(*map(self._function, (plan.before_a, plan.before_b, plan.after)), strict=True)
        choices = out.shape[-1], a.shape[-1], b.shape[-1], int(plan.arithmetic), *functions
        self._over(elementwise.binary, out, _buffer(a), _buffer(b), self._table(jobs), lookups, *choices)

    def reduce(self, out: Packed, pool: Packed, plan: ReducePlan) -> None:
        tables, sizes = (self._table(plan.chains), self._table(plan.own)), (*plan.chains.shape[1::2], plan.matrix_rows)
        self._over(elementwise.reduce, out, _buffer(pool), *tables, *sizes, out.shape[-1], plan.wide)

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
        if not len(jobs) or not out.numel():
            return
        slices = slices or Slices(np.zeros((len(jobs), 1), np.int32), np.array([[0, 1]] * len(jobs), np.int32), None)
        has_low = plan.phases > 2 and a.shape[-1] >= Format.BF16
        unpacked = self._allocate((len(a), a.shape[2], a.shape[1] * PANEL), torch.int32)
        batches, blocks = max(plan.a_batches, plan.w_batches), a.shape[1] // plan.block_tiles
        rows, panels, count = out.shape[2] // batches, out.shape[1], slices.order.shape[1]
        patch = self.patch(len(jobs) if (slices.spans == slices.spans[0]).all() else 1, rows, panels, plan)
        programs = cdiv(len(jobs), patch.jobs) * batches * cdiv(rows, patch.rows) * cdiv(panels, patch.panels)
        extreme, flags = torch.zeros(len(a) + programs, dtype=torch.int32, device=self.device).split([len(a), programs])
        sizes, cut = tuple(a.shape[:3]), (a.shape[-1], has_low, not (has_low or plan.fast))
        self._by_segments(matmul.unpack_a, sizes, unpacked, extreme, _buffer(a), sizes, plan.k, *cut)

        lookup, function = self._function(plan.activation)
        carry, row = (out if each is None else each for each in (slices.carry, bias))
        arguments = (
            *(_buffer(out), _buffer(carry), unpacked, _buffer(w.contiguous()), _buffer(row), lookup),
            *(self._table(jobs), self._table(slices.order), self._table(slices.spans), extreme, flags),
            *(
                len(jobs),
                rows,
                panels,
                plan.k,
                plan.a_batches,
                plan.w_batches,
                count,
                blocks // count,
                plan.block_tiles,
            ),
            *(out.shape[-1], w.shape[-1], 0 if bias is None else bias.shape[-1], function, plan.phases, has_low),
            *(plan.wide, plan.packer_l1_acc and blocks > 1, plan.k % PANEL != 0),
        )
        for mode in (matmul.TENSOR_CORES,) if plan.fast else (matmul.FLOATS, matmul.INTEGERS):
            self.launch(matmul.matmul, programs, (*arguments, mode.value, *patch), patch.warps)

    def patch(self, jobs: int, rows: int, panels: int, plan: MatmulPlan) -> Patch:
        if self.interpreted:
            height, across = min(max(next_power_of_2(rows), 16), 128), min(next_power_of_2(panels), 32)
            return Patch(min(next_power_of_2(jobs), _INTERPRETED_BLOCK // (height * across * PANEL)), height, across, 1)
        if plan.fast:
            return Patch(1, min(max(next_power_of_2(rows), 16), 64), 2, 4)
        # As many rows for each thread as do not spill, so that each weight is decoded as few times as may be.
        each = 4 if plan.wide or plan.phases > 2 else 8
        height = min(next_power_of_2(rows), 4 * each)
        return Patch(1, height, 1, cdiv(height, each))

    def launch(self, kernel: Any, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        """Every rounding is deliberate, so the compiler may fuse nothing."""
        with np.errstate(all="ignore"), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=False)

    def _over(self, kernel: Any, out: Packed, *arguments: Any) -> None:
        sizes = tuple(out.shape[:3])
        self._by_segments(kernel, sizes, _buffer(out), sizes, *arguments)

    def _by_segments(self, kernel: Any, sizes: tuple[int, ...], *arguments: Any) -> None:
        if count := math.prod(sizes):
            run = (
                min(next_power_of_2(count), _INTERPRETED_BLOCK // PANEL) if self.interpreted else _SEGMENTS_PER_PROGRAM
            )
            self.launch(kernel, cdiv(count, run), (*arguments, run), 4)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.device)
        except torch.cuda.OutOfMemoryError:
            needed, (free, total) = math.prod(shape) * dtype.itemsize, torch.cuda.mem_get_info(self.device)
            raise MemoryError(
                f"the GPU is out of memory: a buffer needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} of "
                f"{total / 1e6:,.0f} MB are free; deallocate tensors, or spread the mesh over more GPUs with --ranks"
            ) from None

    def _table(self, indices: Indices) -> torch.Tensor:
        return self._uploaded(indices.tobytes())

    def _upload(self, data: bytes) -> torch.Tensor:
        return torch.tensor(np.frombuffer(data, dtype=np.int32), device=self.device)

    def _find_function(self, activation: Activation) -> tuple[torch.Tensor, int]:
        if activation in (Activation.NONE, Activation.RELU):
            return self._upload(bytes(4)), (RELU if activation else NO_FUNCTION).value
        return self._upload((table(activation).astype(np.uint32) << 16).tobytes()), TABLE.value


def _buffer(packed: Packed) -> tuple[Any, ...]:
    return packed, *packed.stride()[:3]
