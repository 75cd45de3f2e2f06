"""From the protocol's calls to launches. One launch serves all of a rank's devices."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from meshtwin.backends.cuda import matmul, passes, transfers
from meshtwin.backends.cuda.formats import Traits, buffer_of, traits_of
from meshtwin.backends.cuda.matmul import Patch
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_torch
from meshtwin.backends.program import PANEL_NUMBER, Pass, Program
from meshtwin.backends.protocol import Indices, MatmulPlan, Rounding, Slices, pad_bits

_INTEGERS = {4: torch.int32, 2: torch.int16}  # by their bytes
_WARPS = 4
_TRANSFER_RUN = 32  # segments for each program
_PASS_RUN = _WARPS  # a value for each thread, since a long pass takes as many times longer to compile
_INTERPRETED_BLOCK = 2**18  # values; the interpreter's time goes by the program, so it gets few large ones


class _Prepared(NamedTuple):
    """A pass that needs no more uploads."""

    function: Any
    numbers: torch.Tensor
    arrays: Sequence[tuple[int, Traits]]
    segments: int  # of each job


class Cuda:
    name = "cuda"
    reads_transposed = False
    attend = recorder = None

    def __init__(self, device: torch.device) -> None:
        self.device, self.interpreted = device, device.type == "cpu"
        self._uploaded = lru_cache(maxsize=4096)(lambda data: self.upload(np.frombuffer(data, np.int32)))
        self._look_up_tables: dict[int, torch.Tensor] = {}

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        return self._allocate(geometry.shape(slots), torch.uint8)

    def encode(
        self, out: Packed, format: Format, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float
    ) -> None:
        via_bf16 = format is Format.BF16 or (format.block_bits > 0 and rounding is Rounding.HOST_VIA_BF16)
        self._over_segments(
            transfers.encode,
            out.shape[:3],
            out=buffer_of(out),
            source=source.view(_INTEGERS[source.itemsize]),
            shape=tuple(source.shape),
            strides=source.stride(),
            picks=self._indices(picks),
            pad_bits=int(np.uint32(pad_bits(pad_value, source.dtype)).view(np.int32)),
            FORMAT=traits_of(format),
            SOURCE_BITS=8 * source.itemsize,
            TO_BF16=via_bf16 and source.dtype == torch.float32,
            FIT=format is Format.BF16 and rounding is Rounding.HOST_THEN_FIT,
        )

    def decode(self, out: torch.Tensor, packed: Packed, format: Format, picks: Indices) -> None:
        self._over_segments(
            transfers.decode,
            (len(picks), *packed.shape[1:3]),
            out=out.view(_INTEGERS[out.itemsize]),
            columns=out.shape[-1],
            packed=buffer_of(packed),
            picks=self._indices(picks),
            FORMAT=traits_of(format),
            OUT_BITS=8 * out.itemsize,
        )

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        tensors = [*map(as_torch, arrays), *(self.empty(len(jobs), each) for each in program.scratch)]
        table = {"jobs": self._indices(jobs), "job_count": len(jobs), "entries": jobs.shape[1]}
        for work in self._prepared(program, passes.kernel_for):
            if count := work.segments * len(jobs):
                fields = [each for number, traits in work.arrays for each in (*self._fields(tensors[number]), traits)]
                run = self._run(count, _PASS_RUN)
                self.launch(work.function, cdiv(count, run), _WARPS, *fields, numbers=work.numbers, **table, RUN=run)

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
        if not len(jobs) or 0 in out.shape:
            return
        slices = slices or Slices(np.zeros((len(jobs), 1), np.int32), np.array([[0, 1]] * len(jobs), np.int32), None)
        batches, blocks = max(plan.a_batches, plan.w_batches), cdiv(a.shape[1], plan.block_tiles)
        rows, count = out.shape[2] // batches, slices.order.shape[1]
        panels = out.shape[1] if slices.panels is None else len(slices.panels)
        if not panels:
            return
        recipe = _recipe(plan, bias is not None, slices)
        shared = (slices.spans, slices.order) if recipe.short_block else (slices.spans,)
        patch = self.patch(len(jobs) if all((each == each[0]).all() for each in shared) else 1, rows, panels, plan)
        programs = cdiv(len(jobs), patch.jobs) * batches * cdiv(rows, patch.rows) * cdiv(panels, patch.panels)
        flags = torch.zeros(len(a) + programs, dtype=torch.int32, device=self.device)
        strays = matmul.Strays(*flags.split([len(a), programs]))
        operands = matmul.Operands(
            out=buffer_of(out),
            carry=buffer_of(out if slices.carry is None else slices.carry),
            a=self._unpacked(a, strays.slots_of_a, plan, recipe.a_has_low),
            w=buffer_of(as_torch(w).contiguous()),
            bias=buffer_of(out if bias is None else bias),
        )
        activation, numbers = None, flags  # any pointer will do where nothing reads it
        if plan.activation is not None:
            activation, numbers, *_ = self._prepared(plan.activation, passes.activation_for)[0]
        chosen = flags if slices.panels is None else self._indices(slices.panels)
        order, spans = self._indices(slices.order), self._indices(slices.spans)
        tables = matmul.Tables(self._indices(jobs), order, spans, chosen, numbers)
        for mode in (matmul.TENSOR_CORES,) if plan.fast else (matmul.FLOATS, matmul.INTEGERS):
            self.launch(
                matmul.matmul,
                programs,
                patch.warps,
                operands=operands,
                tables=tables,
                strays=strays,
                shape=matmul.Shape(
                    rows, panels, plan.k, plan.a_batches, plan.w_batches, 1 if bias is None else bias.shape[2]
                ),
                job_count=len(jobs),
                slices=count,
                per_slice=blocks // count,
                block_tiles=plan.block_tiles,
                RECIPE=recipe,
                ACTIVATION=activation,
                PATCH=patch,
                MODE=mode.value,
            )

    def patch(self, jobs: int, rows: int, panels: int, plan: MatmulPlan) -> Patch:
        if self.interpreted:
            height, across = min(max(next_power_of_2(rows), 16), 128), min(next_power_of_2(panels), 32)
            return Patch(min(next_power_of_2(jobs), _INTERPRETED_BLOCK // (height * across * PANEL)), height, across, 1)
        if plan.fast:
            return Patch(1, min(max(next_power_of_2(rows), 16), 64), 2, 4)
        # As many rows for each thread as do not spill, so that each weight is decoded as few times as may be.
        # At HiFi2 on sm_90, 16 rows save 8% of the instructions but spill; 4 rows of two columns cost 20% more.
        each = 4 if plan.fp32_dest or plan.fidelity_phases > 2 else 8
        height = min(next_power_of_2(rows), 4 * each)
        return Patch(1, height, 1, cdiv(height, each))

    def launch(self, kernel: Any, programs: int, warps: int, /, *arguments: Any, **kwargs: Any) -> None:
        """Every rounding is deliberate, so the compiler may fuse nothing."""
        with np.errstate(all="ignore"), torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[(programs,)](*arguments, **kwargs, num_warps=warps, enable_fp_fusion=False)

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self.device)

    def _unpacked(self, a: Packed, extreme: torch.Tensor, plan: MatmulPlan, has_low: bool) -> torch.Tensor:
        unpacked = self._allocate((len(a), a.shape[2], a.shape[1] * PANEL), torch.int32)
        self._over_segments(
            matmul.unpack_a,
            a.shape[:3],
            out=unpacked,
            extreme=extreme,
            a=buffer_of(a),
            k=plan.k,
            FORMAT=traits_of(plan.formats.a),
            HAS_LOW=has_low,
            NUDGED=not (has_low or plan.fast),
        )
        return unpacked

    def _over_segments(self, kernel: Any, sizes: Sequence[int], **kwargs: Any) -> None:
        if count := math.prod(sizes):
            run = self._run(count, _TRANSFER_RUN)
            self.launch(kernel, cdiv(count, run), _WARPS, sizes=tuple(sizes), **kwargs, RUN=run)

    def _run(self, segments: int, on_gpu: int) -> int:
        return min(next_power_of_2(segments), _INTERPRETED_BLOCK // PANEL) if self.interpreted else on_gpu

    def _prepared(
        self, program: Program, generate: Callable[[Pass, Sequence[passes.Table]], passes.Generated]
    ) -> list[_Prepared]:
        if self not in program.compiled:
            tables, prepared = [self._look_up_table(each) for each in program.tables], []
            for work in program.passes:
                function, numbers, arrays = generate(work, tables)
                segments = math.prod(work.grid[PANEL_NUMBER:])
                prepared.append(_Prepared(function, self.upload(np.array(numbers, np.int64)), arrays, segments))
            program.compiled[self] = prepared
        return program.compiled[self]

    def _look_up_table(self, table: np.ndarray) -> passes.Table:
        """One copy for all programs, which lives as long as the table does."""
        if id(table) not in self._look_up_tables:
            self._look_up_tables.setdefault(id(table), self.upload(table.view(np.int32)))
            weakref.finalize(table, self._look_up_tables.pop, id(table), None)
        return passes.Table(self._look_up_tables[id(table)].data_ptr(), len(table))

    def _fields(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The ARRAY_FIELDS. Triton checks where a tensor lives, but not a bare address."""
        if tensor.device != self.device:
            raise ValueError(f"an array is on {tensor.device}, but the cuda back end computes on {self.device}")
        return tensor.data_ptr(), *tensor.shape[1:3], *tensor.stride()[:3]

    def _indices(self, indices: Indices) -> torch.Tensor:
        return self._uploaded(indices.tobytes())

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.device)
        except torch.cuda.OutOfMemoryError:
            needed, (free, total) = math.prod(shape) * dtype.itemsize, torch.cuda.mem_get_info(self.device)
            raise MemoryError(
                f"the GPU is out of memory: a buffer needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} of "
                f"{total / 1e6:,.0f} MB are free; deallocate tensors, or spread the mesh over more GPUs with --ranks"
            ) from None


def _recipe(plan: MatmulPlan, has_bias: bool, slices: Slices) -> matmul.Recipe:
    formats = plan.formats
    return matmul.Recipe(
        out=traits_of(formats.out),
        w=traits_of(formats.w),
        bias=traits_of(formats.bias) if has_bias and formats.bias is not None else None,
        fidelity_phases=plan.fidelity_phases,
        a_has_low=plan.fidelity_phases > 2 and not formats.a.block_bits,
        fp32_dest=plan.fp32_dest,
        accumulator_bug=plan.accumulator_bug and plan.fp32_dest,
        l1_acc=plan.l1_acc,
        ragged=plan.k % PANEL != 0,
        short_block=cdiv(plan.k, PANEL) % plan.block_tiles != 0,
        some_panels=slices.panels is not None,
    )
