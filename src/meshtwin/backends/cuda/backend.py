"""From the protocol's calls to launches. One launch serves all of a rank's devices."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv, next_power_of_2

from meshtwin.backends import selection
from meshtwin.backends.attention import AttentionKernel
from meshtwin.backends.cuda import graphs, passes, routed, transfers
from meshtwin.backends.cuda.formats import Traits, buffer_of, traits_of
from meshtwin.backends.cuda.heuristics import INTERPRETED_BLOCK
from meshtwin.backends.cuda.passes import PassCall
from meshtwin.backends.cuda.products import Products
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_torch
from meshtwin.backends.program import PANEL_NUMBER, Pass, Program
from meshtwin.backends.protocol import Indices, KernelSequence, MatmulPlan, Rounding, Slices, pad_bits

_INTEGERS = {4: torch.int32, 2: torch.int16}  # by their bytes
_WARPS = 4
_TRANSFER_RUN = 32  # segments for each program
_PASS_RUN = _WARPS  # a value for each thread, since a long pass takes as many times longer to compile


class _Prepared(NamedTuple):
    """A pass that needs no more uploads."""

    function: Any
    numbers: torch.Tensor
    arrays: Sequence[tuple[int, Traits]]
    segments: int  # of each job


class Cuda:
    name = "cuda"
    attend: AttentionKernel | None = None  # once it has passed its trial
    select = staticmethod(selection.select)

    def __init__(self, device: torch.device) -> None:
        self.device, self.interpreted = device, device.type == "cpu"
        self._uploaded = lru_cache(maxsize=4096)(lambda data: self.upload(np.frombuffer(data, np.int32)))
        self.is_asynchronous = device.type == "cuda"
        self.matmul_kernel: str | None = None
        self._kept_tables: dict[bytes, torch.Tensor] | None = None
        self._look_up_tables: dict[int, torch.Tensor] = {}
        self.products = Products(self)

    @property
    def reads_transposed(self) -> bool:
        return self.products.reads_transposed

    @property
    def sequence(self) -> Callable[[], KernelSequence] | None:
        return (lambda: graphs.Graphs(self, self._chains_work)) if self.is_asynchronous else None

    @cached_property
    def _chains_work(self) -> bool:
        return graphs.chains_work(self)

    @cached_property
    def resident_programs(self) -> int:
        """Two programs of a pass fit a multiprocessor, however many registers they take. The interpreter has one."""
        return 1 if self.interpreted else 2 * torch.cuda.get_device_properties(self.device).multi_processor_count

    @contextmanager
    def keeping_tables(self, tables: dict[bytes, torch.Tensor]) -> Iterator[None]:
        """Inside, tables of indices are found in `tables`, or added to it, so that they last as long as it does."""
        outer, self._kept_tables = self._kept_tables, tables
        try:
            with self._on_device():
                yield
        finally:
            self._kept_tables = outer

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        return self._allocate(geometry.shape(slots), torch.uint8)

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        for each in self._copy_calls(out, source, picks):
            self._launch_pass(each)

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
        scratch = (self.empty(len(jobs), each) for each in program.scratch)
        for each in self._pass_calls(program, [*arrays, *scratch], jobs):
            self._launch_pass(each)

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
        self.products.multiply(out, a, w, bias, jobs, plan, slices)

    def routed_matmul(
        self, out: Packed, a: Packed, w: Packed, bias: Packed | None, routes: Packed, jobs: Indices, plan: MatmulPlan
    ) -> None:
        routed.routed_matmul(self, out, a, w, bias, routes, jobs, plan)

    def launch(self, kernel: Any, programs: int, warps: int, /, *arguments: Any, **kwargs: Any) -> None:
        """Every rounding is deliberate, so the compiler may fuse nothing."""
        with np.errstate(all="ignore"), self._on_device():
            kernel[(programs,)](*arguments, **kwargs, num_warps=warps, enable_fp_fusion=False)

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self.device)

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _pass_calls(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> list[PassCall]:
        calls, table, (count, entries) = [], self._indices(jobs), jobs.shape
        for work in self._prepared(program, partial(passes.kernel_for, when=program.when)):
            own = [(as_torch(arrays[number]), traits) for number, traits in work.arrays]
            calls.append(PassCall(work.function, own, work.numbers, table, (count, entries), work.segments * count))
        return [each for each in calls if each.segments]

    def _copy_calls(self, out: Packed, source: Packed, picks: Indices) -> list[PassCall]:
        traits = traits_of(next(each for each in Format if each.segment_bytes == out.shape[3]))
        arrays, segments = [(as_torch(out), traits), (as_torch(source), traits)], math.prod(out.shape[:3])
        numbers = self._allocate((0,), torch.int64)
        call = PassCall(passes.copying_kernel(), arrays, numbers, self._indices(picks), (len(picks), 1), segments)
        return [call] if segments else []

    def _launch_pass(self, call: PassCall) -> None:
        fields = [each for array, traits in call.arrays for each in (*self._fields(array), traits)]
        run, warps = self._pass_block(call.segments)
        arguments = *fields, call.numbers, call.jobs, *call.table_shape, 0
        self.launch(call.function, cdiv(call.segments, run), warps, *arguments, RUN=run)

    def _pass_block(self, segments: int) -> tuple[int, int]:
        """The segments and the warps of each program."""
        return self._run(segments, _PASS_RUN), _WARPS

    def _over_segments(self, kernel: Any, sizes: Sequence[int], **kwargs: Any) -> None:
        if count := math.prod(sizes):
            run = self._run(count, _TRANSFER_RUN)
            self.launch(kernel, cdiv(count, run), _WARPS, sizes=tuple(sizes), **kwargs, RUN=run)

    def _run(self, segments: int, on_gpu: int) -> int:
        return min(next_power_of_2(segments), INTERPRETED_BLOCK // PANEL) if self.interpreted else on_gpu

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
        if (kept := self._kept_tables) is None:
            return self._uploaded(indices.tobytes())
        if (key := indices.tobytes()) not in kept:
            kept[key] = self._uploaded(key)
        return kept[key]

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.device)
        except torch.cuda.OutOfMemoryError:
            needed, (free, total) = math.prod(shape) * dtype.itemsize, torch.cuda.mem_get_info(self.device)
            raise MemoryError(
                f"the GPU is out of memory: a buffer needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} of "
                f"{total / 1e6:,.0f} MB are free; deallocate tensors, or spread the mesh over more GPUs with --ranks"
            ) from None
