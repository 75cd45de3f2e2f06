"""The `cpu` back end: the C++ core in `csrc/`, on as many threads as PyTorch uses."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch

from meshtwin.backends.attention import TASK, AttentionOperands, AttentionPlan, Tasks
from meshtwin.backends.cpu.assembly import assemble
from meshtwin.backends.cpu.forks import prepare_for_forks
from meshtwin.backends.formats import Format, Geometry, Packed, as_numpy
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import HOST, Backend, Indices, MatmulPlan, Rounding, Slices, pad_bits
from meshtwin.backends.recorder import Recorder

_native = import_module("meshtwin._native")
prepare_for_forks(str(_native.__file__))
_BITS = {torch.float32: torch.int32, torch.int32: torch.int32, torch.bfloat16: torch.int16}


class Cpu:
    name = "cpu"
    device = HOST
    reads_transposed = True

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.core = _native.Core(instruction_set)

    def recorder(self) -> Recorder:
        return _Recording(self)

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        # NumPy asks for huge pages, which makes the first touch of a large array several times cheaper.
        return np.empty(geometry.shape(slots), np.uint8)

    def encode(
        self, out: Packed, format: Format, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float
    ) -> None:
        bits, padding = source.view(_BITS[source.dtype]).numpy(), pad_bits(pad_value, source.dtype)
        self.core.encode(as_numpy(out), format.code, bits, picks, rounding, padding, torch.get_num_threads())

    def decode(self, out: torch.Tensor, packed: Packed, format: Format, picks: Indices) -> None:
        bits = out.view(_BITS[out.dtype]).numpy()
        self.core.decode(bits, as_numpy(packed), format.code, picks, torch.get_num_threads())

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        everything = list(map(as_numpy, arrays))
        for geometry in program.scratch:
            everything.append(self.empty(len(jobs), geometry))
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
        )

    def attend(self, states: Packed, operands: AttentionOperands, work: Tasks, plan: AttentionPlan) -> None:
        tasks, formats = work.tasks.view(np.int32).reshape(-1, TASK.itemsize // 4), [each.code for each in plan.formats]
        arrays = [as_numpy(states), *map(_optional, operands)]
        self.core.attend(*arrays, formats, tasks, work.pages, work.page_tiles, *plan[1:], torch.get_num_threads())


class _Recording(Cpu, Recorder):
    def __init__(self, original: Cpu) -> None:
        super().__init__(original.instruction_set)
        self.core.record()
        self._original, self.used, self.made, self.in_place_of, self.replaced = original, [], [], {}, set()

    # What ops have cached for the original serves this one too.
    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def keep(self, action: Callable[[], object]) -> None:
        self.core.record_action(action)

    def play(self) -> None:
        self.core.play()

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        self.made.append(super().empty(slots, geometry))
        return self.made[-1]

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        self.used += arrays
        super().run(program, arrays, self._table(jobs))

    def matmul(self, out: Packed, a: Packed, w: Packed, bias: Packed | None, *args: Any, **kwargs: Any) -> None:
        self.used += out, a, w, bias
        super().matmul(out, a, w, bias, *args, **kwargs)

    def attend(self, states: Packed, operands: AttentionOperands, work: Tasks, plan: AttentionPlan) -> None:
        self.used += states, *operands
        super().attend(states, operands, Tasks(self._table(work.tasks), self._table(work.pages), work.page_tiles), plan)

    def _table(self, table: np.ndarray) -> np.ndarray:
        self.replaced.add(id(table))
        return self.in_place_of.get(id(table), table)


def _optional(packed: Packed | None) -> Any:
    return None if packed is None else as_numpy(packed)


def _compiled(program: Program) -> Any:
    program.compiled[Cpu] = _native.Program([assemble(each) for each in program.passes], program.tables)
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
