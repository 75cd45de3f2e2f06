"""From a matmul to its launches.

A CUDA C++ kernel leaves the register's sums, or marks those that lie outside its window. The Triton kernel then works
out the marked ones, and finishes all. So the host never looks at a value, and a repeated call uploads nothing.
"""

from __future__ import annotations

from dataclasses import replace
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from triton import cdiv

from meshtwin.backends.cuda import heuristics, matmul, passes
from meshtwin.backends.cuda.compilers import Kernel
from meshtwin.backends.cuda.formats import buffer_of, traits_of
from meshtwin.backends.cuda.matrix_unit import Weights
from meshtwin.backends.cuda.problem import BYTES_PER_TOP, Layout, Problem, array_of
from meshtwin.backends.cuda.runners import Runner
from meshtwin.backends.formats import PANEL, Format, Packed, as_torch
from meshtwin.backends.protocol import Indices, MatmulPlan, Slices

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda


class Method(Enum):
    """The exact kernels, by the names that users see."""

    TENSOR_CORES_DENORMAL = "tensor-cores-denormal"
    TENSOR_CORES = "tensor-cores"
    ONE_ROW = "one-row"
    TRITON = "triton"


class Choice(NamedTuple):
    few_rows: Method = Method.TRITON
    many_rows: Method = Method.TRITON


def _identities(first: int, second: int) -> Indices:
    """Each lane's word of an 8 x 8 matrix with this bfloat16 on its diagonal; then with the other; eight times over."""
    lane = np.arange(32)
    diagonal = np.where(lane // 8 == lane % 4, 1 << lane // 4 % 2 * 16, 0)
    return np.outer([first, second] * 8, diagonal).astype(np.uint32).view(np.int32)


IDENTITIES = {Method.TENSOR_CORES: _identities(0xBF80, 0xBF80), Method.TENSOR_CORES_DENORMAL: _identities(1, 0x8001)}


class _Call(NamedTuple):
    """A matmul's arguments, with a stand-in for each that is absent."""

    out: torch.Tensor
    a: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor
    carry: torch.Tensor
    jobs: Indices
    plan: MatmulPlan
    slices: Slices
    has_bias: bool
    counts: matmul.Counts
    on_device: tuple[torch.Tensor, torch.Tensor] | None = None  # jobs and spans, in place of the host's

    @property
    def batches(self) -> int:
        return max(self.plan.a_batches, self.plan.w_batches)

    @property
    def all_panels(self) -> int:
        """Of every matrix of every job."""
        return len(self.jobs) * self.batches * self.counts.panels

    @property
    def a_has_low(self) -> bool:
        return self.plan.fidelity_phases > 2 and not self.plan.formats.a.block_bits


class Products:
    """The matmul of a `Cuda`. It takes Triton's kernel alone until it is given a runner and a choice."""

    def __init__(self, backend: Cuda) -> None:
        self.runner: Runner | None = None
        self.choice = Choice()
        self._backend = backend
        self._w_tops: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()

    @property
    def reads_transposed(self) -> bool:
        """The Triton kernel can too, but its loads would then be scattered."""
        return Method.TRITON not in self.choice

    def multiply(
        self,
        out: Packed,
        a: Packed,
        w: Packed,
        bias: Packed | None,
        jobs: Indices,
        plan: MatmulPlan,
        slices: Slices | None = None,
        on_device: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor | None:
        """As `Backend.matmul`. Returns the sums that a CUDA C++ kernel left, which show what it did itself."""
        call = _call(out, a, w, bias, jobs, plan, slices)._replace(on_device=on_device)
        if 0 in out.shape or not call.all_panels:
            return None
        method = self.choice.few_rows if call.counts.rows <= heuristics.FEW_ROWS else self.choice.many_rows
        self._backend.matmul_kernel = "fast" if plan.fast else method.value
        if plan.fast or method is Method.TRITON or self.runner is None:
            self._in_triton(call, None)
            return None
        sums = self._sums(call, method, self.runner)
        self._in_triton(call, sums)
        return sums

    def _jobs_and_spans(self, call: _Call) -> tuple[torch.Tensor, torch.Tensor]:
        return call.on_device or (self._backend._indices(call.jobs), self._backend._indices(call.slices.spans))

    def _sums(self, call: _Call, method: Method, runner: Runner) -> torch.Tensor:
        plan, counts, backend = call.plan, call.counts, self._backend
        for each in (call.a, call.w, call.carry):
            backend._fields(each)  # refuses an array on another device
        sums = backend._allocate((call.all_panels, counts.rows, PANEL), torch.int32)
        tables = {"order": call.slices.order, "panels": call.slices.panels, "turns": call.slices.turns}
        jobs, spans = self._jobs_and_spans(call)
        problem = Problem(
            *map(array_of, (call.a, call.w, call.carry)),
            sums=sums.data_ptr(),
            jobs=jobs.data_ptr(),
            spans=spans.data_ptr(),
            **{name: backend._indices(table).data_ptr() for name, table in tables.items() if table is not None},
            job_count=counts.job_count,
            a_batches=plan.a_batches,
            w_batches=plan.w_batches,
            rows=counts.rows,
            panel_count=counts.panels,
            k=plan.k,
            w_rows=counts.w_rows,
            block_tiles=plan.block_tiles,
            slices=counts.slices,
            slice_blocks=counts.per_slice,
            l1_acc=plan.l1_acc,
            has_bias=call.has_bias,
            accumulator_bug=plan.accumulator_bug,
            partial_bits=plan.partial_format.block_bits,
        )
        defines = {
            "FIDELITY_PHASES": plan.fidelity_phases,
            "FP32_DEST": plan.fp32_dest,
            "A_HAS_LOW": call.a_has_low,
            "W_FORMAT": plan.formats.w.code,
            "W_LAYOUT": _layout_of(call.w, plan),
        }
        independent = counts.slices * counts.per_slice - (not call.has_bias) if plan.l1_acc else 0
        if method is Method.ONE_ROW:
            tasks = call.all_panels * counts.rows
            team = heuristics.one_row_team(tasks, independent, runner.processors)
            _launch(runner, Kernel.of("one_row", **defines, A_FORMAT=plan.formats.a.code, TEAM=team), tasks, problem)
        else:
            share = heuristics.tensor_core_share(call.all_panels, counts.rows, independent, runner.processors)
            self._on_tensor_cores(call, method, runner, problem, share, defines)
        return sums

    def _on_tensor_cores(
        self,
        call: _Call,
        method: Method,
        runner: Runner,
        problem: Problem,
        share: heuristics.Share,
        defines: dict[str, int],
    ) -> None:
        backend, bands = self._backend, cdiv(call.counts.rows, 16 * share.row_tiles)
        padded_rows = len(call.a) * call.plan.a_batches * bands * 16 * share.row_tiles
        parts = 3 if call.a_has_low else 2
        fragments = backend._allocate((padded_rows, cdiv(call.plan.k, PANEL) * PANEL, parts), torch.bfloat16)
        row_exponents = backend._allocate((padded_rows, 2), torch.int32)
        problem.fragments, problem.row_exponents = fragments.data_ptr(), row_exponents.data_ptr()
        problem.met = backend._indices(_slices_met(call.slices)).data_ptr()
        problem.identity = backend._indices(IDENTITIES[method]).data_ptr()
        problem.w_tops, problem.knows_w = self._tops_of(call.w)

        of_a = {"A_FORMAT": call.plan.formats.a.code, "A_HAS_LOW": call.a_has_low, "ROW_TILES": share.row_tiles}
        team = heuristics.fragment_team(padded_rows, call.plan.k, runner.processors)
        _launch(runner, Kernel.of("fragments", **of_a, TEAM=team), padded_rows, problem)
        denormal = method is Method.TENSOR_CORES_DENORMAL
        kernel = Kernel.of("tensor_cores", **defines, ROW_TILES=share.row_tiles, TEAM=share.team, DENORMAL=denormal)
        _launch(runner, kernel, call.all_panels * bands, problem)

    def _tops_of(self, w: torch.Tensor) -> tuple[int, bool]:
        """Where the largest exponents of W's panels are kept, for as long as W lives, and whether they are there yet.

        The kernel checks them as it goes, so nothing need tell us when W is written.
        """
        storage = w.untyped_storage()
        known = storage in self._w_tops
        if not known:
            fresh = self._backend._allocate((storage.nbytes() // BYTES_PER_TOP + 1,), torch.uint8)
            self._w_tops.setdefault(storage, fresh)
        return self._w_tops[storage].data_ptr() + int(w.storage_offset()) // BYTES_PER_TOP, known

    def _in_triton(self, call: _Call, sums: torch.Tensor | None) -> None:
        """All of the product, or with `sums`, what is left."""
        plan, counts, slices, backend = call.plan, call.counts, call.slices, self._backend
        shared = (slices.spans, slices.order) if _has_short_block(call) else (slices.spans,)
        together = counts.job_count if not call.on_device and all((each == each[0]).all() for each in shared) else 1
        if sums is None or backend.interpreted:
            patch = heuristics.triton_patch(together, counts.rows, counts.panels, plan, backend.interpreted)
        else:
            patch = heuristics.finishing_patch(counts.rows)
        if slices.turns is not None:
            patch = replace(patch, panels=1)
        programs = cdiv(counts.job_count, patch.jobs) * call.batches
        programs *= cdiv(counts.rows, patch.rows) * cdiv(counts.panels, patch.panels)

        jobs, spans = self._jobs_and_spans(call)
        unused = jobs  # any pointer will do where nothing reads it
        if sums is None:
            modes = [matmul.FAST] if plan.fast else [matmul.FLOATS, matmul.INTEGERS]
            flags = torch.zeros(len(call.a) + programs, dtype=torch.int32, device=backend.device)
            strays = matmul.Strays(*flags.split([len(call.a), programs]))
            prepared = self._unpacked(call, strays.slots_of_a)
        else:
            modes, strays, prepared = [matmul.FINISH], matmul.Strays(unused, unused), sums
        activation, numbers = None, unused
        if plan.activation is not None:
            activation, numbers, *_ = backend._prepared(plan.activation, passes.activation_for)[0]
        order, panels, turns = (
            unused if x is None else backend._indices(x) for x in (slices.order, slices.panels, slices.turns)
        )
        tables = matmul.Tables(jobs, order, spans, panels, turns, numbers)
        out, carry, a, w, bias = map(buffer_of, (call.out, call.carry, call.a, call.w, call.bias))
        for mode in modes:
            backend.launch(
                matmul.matmul,
                programs,
                patch.warps,
                operands=matmul.Operands(out, carry, a, w, bias, prepared),
                tables=tables,
                strays=strays,
                **counts._asdict(),
                RECIPE=_recipe(call, mode.value),
                ACTIVATION=activation,
                PATCH=patch,
                MODE=mode.value,
            )

    def _unpacked(self, call: _Call, extreme: torch.Tensor) -> torch.Tensor:
        slots, panels, rows, _ = call.a.shape
        unpacked = self._backend._allocate((slots, rows, panels * PANEL), torch.int32)
        self._backend._over_segments(
            matmul.unpack_a,
            (slots, panels, rows),
            out=unpacked,
            extreme=extreme,
            a=buffer_of(call.a),
            k=call.plan.k,
            FORMAT=traits_of(call.plan.formats.a),
            HAS_LOW=call.a_has_low,
            NUDGED=not (call.a_has_low or call.plan.fast),
        )
        return unpacked


def _call(
    out: Packed, a: Packed, w: Packed, bias: Packed | None, jobs: Indices, plan: MatmulPlan, slices: Slices | None
) -> _Call:
    slices = slices or Slices(np.zeros((len(jobs), 1), np.int32), np.array([[0, 1]] * len(jobs), np.int32), None)
    out, a, w = as_torch(out), as_torch(a), as_torch(w)
    if a.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
        a = a.clone()  # a stray row is read while other panels are written
    if w.stride(2) != w.shape[3]:
        w = w.contiguous()
    counts = matmul.Counts(
        job_count=len(jobs),
        a_batches=plan.a_batches,
        w_batches=plan.w_batches,
        rows=out.shape[2] // max(plan.a_batches, plan.w_batches),
        panels=out.shape[1] if slices.panels is None else len(slices.panels),
        k=plan.k,
        w_rows=w.shape[2] // plan.w_batches,
        bias_rows=1 if bias is None else bias.shape[2],
        slices=slices.order.shape[1],
        per_slice=plan.blocks_per_slice(slices.order.shape[1]),
        block_tiles=plan.block_tiles,
    )
    optional = (out if each is None else as_torch(each) for each in (bias, slices.carry))
    return _Call(out, a, w, next(optional), next(optional), jobs, plan, slices, bias is not None, counts)


def _launch(runner: Runner, kernel: Kernel, tasks: int, problem: Problem) -> None:
    runner.launch(kernel, cdiv(tasks * kernel.team, kernel.warps), problem)


def _layout_of(w: torch.Tensor, plan: MatmulPlan) -> Layout:
    if plan.w_transposed:
        return Layout.TRANSPOSED
    aligned = not any(each % 16 for each in (w.data_ptr(), *w.stride()[:2]))
    return Layout.WHOLE_TILES if aligned and plan.k % PANEL == 0 and plan.formats.w is not Format.F32 else Layout.ROWS


def _slices_met(slices: Slices) -> Indices:
    positions, met = np.arange(slices.order.shape[1]), np.zeros(slices.order.shape[1], np.int32)
    met[slices.order[(slices.spans[:, :1] <= positions) & (positions < slices.spans[:, 1:])]] = 1
    return met


def _has_short_block(call: _Call) -> bool:
    counts = call.counts
    return cdiv(counts.k, PANEL) != counts.slices * counts.per_slice * counts.block_tiles


def _recipe(call: _Call, mode: int) -> matmul.Recipe:
    plan, formats = call.plan, call.plan.formats
    return matmul.Recipe(
        out=traits_of(formats.out),
        a=traits_of(formats.a) if mode in (matmul.INTEGERS.value, matmul.FINISH.value) else None,
        w=Weights(**vars(traits_of(formats.w)), transposed=plan.w_transposed),
        bias=traits_of(formats.bias) if call.has_bias and formats.bias is not None else None,
        fidelity_phases=plan.fidelity_phases,
        a_has_low=call.a_has_low,
        fp32_dest=plan.fp32_dest,
        accumulator_bug=plan.accumulator_bug and plan.fp32_dest,
        l1_acc=plan.l1_acc,
        ragged=plan.k % PANEL != 0,
        short_block=_has_short_block(call),
        some_panels=call.slices.panels is not None,
        turns=call.slices.turns is not None,
        spills=plan.spills,
    )
