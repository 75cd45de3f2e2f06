"""From values to a program's passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL, Geometry
from meshtwin.backends.program import LANE, PANEL_NUMBER, Access, Affine, Pass, Primitive, Program, Step
from meshtwin.programs.values import ZERO, Array, Index, Stored, Value
from meshtwin.spec import Chip
from meshtwin.spec.dtypes import tiles


class Write(NamedTuple):
    """`value` goes into `place`: an array's contents, or a view of whole panels of them, of the same shape."""

    place: Value
    value: Value


class InTurn(NamedTuple):
    """`writes(i)` for each i below `turns`. They have one shape, and see the 32-bit words that earlier turns wrote."""

    turns: int
    writes: Callable[[Affine], Sequence[Write]]


def lower(writes: Iterable[Write | InTurn], arrays: int, chip: Chip | None = None) -> Program:
    """The program that makes these writes, in order. It is given so many arrays.

    Without a chip it serves them all, and so cannot use the vector unit's arithmetic.
    """
    program = _ProgramWriter(arrays, chip)
    for each in writes:
        program.write(*each) if isinstance(each, Write) else program.write_in_turn(*each)
    return program.finished()


def lower_activation(function: Callable[[Value], Value], chip: Chip) -> Program:
    """A function of the register, for a tuned kernel to call."""
    program = _ProgramWriter(0, chip)
    steps = _PassWriter(program, (PANEL,))
    result = function(Value((PANEL,), lambda steps, _: steps.add(Primitive.ARGUMENT)))
    steps.add(Primitive.RESULT, (steps.element(result, steps.index),))
    program.passes.append(steps.finished())
    return program.finished()


class _ProgramWriter:
    def __init__(self, arrays: int, chip: Chip | None) -> None:
        self.chip = chip
        self.passes: list[Pass] = []
        self._arrays = arrays
        self._scratch: dict[Array, int] = {}
        self._tables: dict[int, tuple[int, np.ndarray]] = {}

    def write(self, place: Value, value: Value) -> None:
        if 0 not in place.shape:
            steps = _PassWriter(self, place.shape)
            steps.store(place, steps.element(value.expand(place.shape), steps.index), is_last=True)
            self.passes.append(steps.finished())

    def write_in_turn(self, turns: int, writes: Callable[[Affine], Sequence[Write]]) -> None:
        def turn(carried: int, counter: Affine) -> int:
            for place, number in [(x, steps.element(y.expand(shape), steps.index)) for x, y in writes(counter)]:
                steps.store(place, number)
            return carried

        if turns and 0 not in (shape := writes(ZERO)[0].place.shape):
            steps = _PassWriter(self, shape)
            steps.loop(steps.add(Primitive.CONSTANT, (), 0), turns, turn)
            self.passes.append(steps.finished())

    def number_of(self, array: Array) -> int:
        """The first use of a scratch array writes the pass that fills it."""
        if array.contents is None:
            return array.number
        if array not in self._scratch:
            self._scratch[array] = self._arrays + len(self._scratch)
            self.write(Stored(array), array.contents)
        return self._scratch[array]

    def table_number(self, table: np.ndarray) -> int:
        return self._tables.setdefault(id(table), (len(self._tables), table))[0]

    def finished(self) -> Program:
        scratch = tuple(Geometry.of(each.shape, each.format) for each in self._scratch)
        return Program(tuple(self.passes), scratch, tuple(table for _, table in self._tables.values()))


class _PassWriter:
    """Equal steps are written once. What a loop's body adds is forgotten at its end."""

    def __init__(self, program: _ProgramWriter, shape: Sequence[int]) -> None:
        self._program = program
        self._grid = [PANEL, tiles(shape[-1])]
        index = [Affine(0, ((LANE, 1), (PANEL_NUMBER, PANEL)) if shape[-1] > PANEL else ((LANE, 1),))]
        for size in reversed(shape[:-1]):
            index.insert(0, Affine(0, ((len(self._grid), 1),)) if size > 1 else ZERO)
            self._grid += [size] * (size > 1)
        self.index: Index = tuple(index)
        self._variables = len(self._grid)
        self._steps: list[Step] = []
        self._known: dict[Any, int] = {}

    @property
    def chip(self) -> Chip:
        if self._program.chip is None:
            raise LookupError("this program's bits depend on the chip; give one to lower")
        return self._program.chip

    def add(self, primitive: Primitive, operands: tuple[int, ...] = (), detail: Any = None) -> int:
        if primitive is Primitive.MAD and detail is None:
            detail = self.chip.revised_mad
        step = Step(primitive, operands, self._program.table_number(detail) if type(detail) is np.ndarray else detail)
        if (number := self._known.get(step)) is None:
            number = self._known[step] = self._append(step)
        return number

    def element(self, value: Value, index: Index) -> int:
        if (number := self._known.get((value, index))) is None:
            number = self._known[value, index] = value.at(self, index)
        return number

    def load(self, array: Array, index: Index) -> int:
        row, column, pitch = (*index, 0) if len(index) == 2 else (ZERO, index[0], array.shape[-1])
        access = Access(self._program.number_of(array), array.format, array.entry, row, column, pitch)
        return self.add(Primitive.LOAD, (), access)

    def further(self, stored: Value, index: Index, rows: int, columns: int) -> int:
        return self.add(Primitive.LOAD, (rows, columns), self._load_of(stored, index).detail)

    def store(self, place: Value, number: int, is_last: bool = False) -> None:
        _, offsets, access = self._load_of(place, self.index)
        primitive, _, format = self._steps[number]
        if is_last and number == len(self._steps) - 1 and primitive is Primitive.SHARE and format is access.format:
            number = self._steps.pop().operands[0]  # the store does that itself
        self._append(Step(Primitive.STORE, (number, *offsets[:1]), access))

    def _load_of(self, place: Value, index: Index) -> Step:
        """The step that would load an element, which has its address. Only the steps of its offsets are kept."""
        known = self._known
        self._known = {}
        self.element(place, index)
        self._known = known
        return self._steps.pop()

    def loop(self, initial: int, count: int, body: Callable[[int, Affine], int]) -> int:
        variable, known = self._variables, dict(self._known)
        start = self._append(Step(Primitive.LOOP, (initial,), (variable, count)))
        self._variables += 1
        following = body(start, Affine(0, ((variable, 1),)))
        self._variables, self._known = variable, known
        return self._append(Step(Primitive.END, (start, following)))

    def finished(self) -> Pass:
        return Pass(tuple(self._grid), tuple(self._steps))

    def _append(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1
