"""The `cpu` back end: the C++ core in `csrc/`, on as many threads as PyTorch uses."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from meshtwin.backends.attention import TASK, AttentionOperands, AttentionPlan
from meshtwin.backends.cpu.assembly import assemble
from meshtwin.backends.cpu.forks import prepare_for_forks
from meshtwin.backends.formats import Format, Geometry, Packed, as_numpy
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import HOST, Backend, Indices, KernelSequence, MatmulPlan, Rounding, Slices, pad_bits

_native = import_module("meshtwin._native")
prepare_for_forks(str(_native.__file__))
_BITS = {torch.float32: torch.int32, torch.int32: torch.int32, torch.bfloat16: torch.int16}
_ONLY_NUMPY, _BYTE = frozenset([np.ndarray]), np.dtype(np.uint8)


class Cpu:
    name = "cpu"
    device = HOST
    reads_transposed, is_asynchronous = True, False
    matmul_kernel: str | None = None

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.core = _native.Core(instruction_set)

    def sequence(self) -> KernelSequence:
        return _Sequence(self.instruction_set)

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        # NumPy asks for huge pages, which makes the first touch of a large array several times cheaper.
        panels, rows, format = geometry
        return np.empty((slots, panels, rows, format.segment_bytes), _BYTE)

    def encode(
        self, out: Packed, format: Format, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float
    ) -> None:
        bits, padding = source.view(_BITS[source.dtype]).numpy(), pad_bits(pad_value, source.dtype)
        self.core.encode(as_numpy(out), format.code, bits, picks, rounding, padding, torch.get_num_threads())

    def decode(self, out: torch.Tensor, packed: Packed, format: Format, picks: Indices) -> None:
        bits = out.view(_BITS[out.dtype]).numpy()
        self.core.decode(bits, as_numpy(packed), format.code, picks, torch.get_num_threads())

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        everything = [*arrays] if _ONLY_NUMPY.issuperset(map(type, arrays)) else [*map(as_numpy, arrays)]
        if program.scratch:
            everything += self._scratch(program, len(jobs))
        self.core.run(program.compiled.get(Cpu) or _compiled(program), everything, jobs, torch.get_num_threads())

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
        formats, activation = [(each or Format.F32).code for each in plan.formats], plan.activation
        self.core.matmul(
            *(as_numpy(out), as_numpy(a), as_numpy(w), _optional(bias), formats, jobs),
            *(plan.k, plan.block_tiles, plan.fidelity_phases, plan.fp32_dest, plan.accumulator_bug, plan.l1_acc),
            *(plan.a_batches, plan.w_batches),
            *(activation and (activation.compiled.get(Cpu) or _compiled(activation)), plan.fast),
            *((None, None, None) if slices is None else (slices.order, slices.spans, _optional(slices.carry))),
            torch.get_num_threads(),
            None if slices is None else slices.panels,
            plan.w_transposed,
            None if slices is None else slices.turns,
            plan.spills,
        )

    def routed_matmul(
        self, out: Packed, a: Packed, w: Packed, bias: Packed | None, routes: Packed, jobs: Indices, plan: MatmulPlan
    ) -> None:
        formats = [(each or Format.F32).code for each in plan.formats]
        self.core.routed_matmul(
            *(as_numpy(out), as_numpy(a), as_numpy(w), _optional(bias), as_numpy(routes), formats, jobs),
            *(plan.k, plan.block_tiles, plan.fidelity_phases, plan.fp32_dest, plan.accumulator_bug, plan.l1_acc),
            *(plan.a_batches, plan.w_batches, plan.fast, torch.get_num_threads()),
        )

    def attend(self, states: Packed, operands: AttentionOperands, plan: AttentionPlan) -> None:
        tasks, formats = plan.tasks.view(np.int32).reshape(-1, TASK.itemsize // 4), [each.code for each in plan.formats]
        arrays, tables = map(_optional, (states, *operands)), (each.view(np.int32) for each in plan[-3:-1])
        self.core.attend(*arrays, formats, tasks, *plan[2:-3], *tables, torch.get_num_threads())

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        self.core.copy(as_numpy(out), as_numpy(source), picks, torch.get_num_threads())

    def select(self, out: Packed, keys: Packed, width: int, count: int) -> None:
        self.core.select(as_numpy(out), as_numpy(keys), width, count, torch.get_num_threads())

    def _scratch(self, program: Program, jobs: int) -> list[Packed]:
        return [self.empty(jobs, each) for each in program.scratch]


class _Sequence(Cpu):
    def __init__(self, instruction_set: str) -> None:
        super().__init__(instruction_set)
        self.core.keep_calls()
        self.add_stop, self.play = self.core.add_stop, self.core.play
        self._block = np.empty(0, np.uint8)

    def _scratch(self, program: Program, jobs: int) -> list[Packed]:
        """Programs run one after another, so they can all use the same memory."""
        shapes = [each.shape(jobs) for each in program.scratch]
        ends = np.cumsum([math.prod(each) for each in shapes])
        if ends[-1] > len(self._block):
            self._block = np.empty(max(ends[-1], 2 * len(self._block)), np.uint8)
        return list(map(np.reshape, np.split(self._block, ends), shapes))


def _optional(packed: Packed | None) -> Any:
    return None if packed is None else as_numpy(packed)


def _compiled(program: Program) -> Any:
    program.compiled[Cpu] = _native.Program([assemble(each) for each in program.passes], program.tables, program.when)
    return program.compiled[Cpu]


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the best first."""
    return _native.instruction_sets()


def create() -> Backend:
    usable = instruction_sets()
    chosen = os.environ.get("MESHTWIN_ISA") or usable[0]
    if chosen not in usable:
        raise ValueError(f"MESHTWIN_ISA is {chosen!r}, but this CPU runs {', '.join(usable)}; choose one, or unset it")
    return Cpu(chosen)
