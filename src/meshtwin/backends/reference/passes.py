"""One job's share of a pass. Each step is one NumPy expression over the whole grid."""

from collections.abc import Sequence

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Access, Affine, Pass, Primitive, Program, Step
from meshtwin.backends.protocol import NONE, Indices
from meshtwin.backends.reference.primitives import ARITHMETIC
from meshtwin.backends.reference.rounding import Bits
from meshtwin.backends.reference.storage import read_bits, to_segments

_NO_OFFSET = np.zeros(1, np.uint32)


class _Evaluation:
    """Arrays have a dim for each variable, in reverse, so that the lane is the last."""

    def __init__(self, work: Pass, tables: Sequence[Bits], rank: int) -> None:
        self.steps, self.tables, self.ones = work.steps, tables, (1,) * rank
        self.values: dict[int, Bits] = {}
        self.variables: dict[int, np.ndarray | int] = {}

    def run(self, first: int = 0) -> int:
        """Up to the end of the pass, or to the END of the loop that `first` is in. Returns where it stopped."""
        number = first
        while number < len(self.steps) and (step := self.steps[number]).primitive is not Primitive.END:
            if step.primitive is Primitive.LOOP:
                number = self._loop(number, step)
            else:
                self.values[number] = self.evaluate(step, [self.values[each] for each in step.operands])
            number += 1
        return number

    def evaluate(self, step: Step, operands: list[Bits]) -> Bits:
        if step.primitive is Primitive.CONSTANT:
            return np.full(self.ones, step.detail, np.uint32)
        if step.primitive is Primitive.LOOK_UP:
            return self.tables[step.detail][operands[0] % len(self.tables[step.detail])]
        return ARITHMETIC[step.primitive](step.detail, *operands)

    def _loop(self, number: int, step: Step) -> int:
        end = next(i for i, each in enumerate(self.steps) if each[0] is Primitive.END and each.operands[0] == number)
        (variable, count), self.values[number] = step.detail, self.values[step.operands[0]]
        for self.variables[variable] in range(count):
            self.run(number + 1)
            self.values[number] = self.values[self.steps[end].operands[1]]
        self.values[end] = self.values[number]
        return end


class _OverGrid(_Evaluation):
    def __init__(
        self, work: Pass, tables: Sequence[Bits], arrays: Sequence[np.ndarray], job: int, entries: Indices
    ) -> None:
        super().__init__(work, tables, len(work.grid))
        self.arrays, self.job, self.entries, self.shape = arrays, job, entries, work.grid[::-1]
        self.variables.update(enumerate(np.indices(self.shape, np.int64, sparse=True)[::-1]))
        self.decoded: dict[tuple[int, ...], Bits] = {}

    def evaluate(self, step: Step, operands: list[Bits]) -> Bits:
        if step.primitive is Primitive.POSITION:
            return self._at(step.detail).astype(np.uint32)
        if step.primitive is Primitive.LOAD:
            return self._load(step.detail, *operands)
        if step.primitive is Primitive.STORE:
            return self._store(step.detail, *operands)
        return super().evaluate(step, operands)

    def _at(self, index: Affine) -> np.ndarray:
        return np.full(self.ones, index.offset) + sum(self.variables[each] * factor for each, factor in index.terms)

    def _slots(self, access: Access) -> np.ndarray:
        return np.full(self.ones, self.job) if access.entry is None else self.entries[self._at(access.entry)]

    def _load(self, access: Access, rows: Bits = _NO_OFFSET, columns: Bits = _NO_OFFSET) -> Bits:
        slots, row, column = self._slots(access), self._at(access.row), self._at(access.column)
        if not (array := self.arrays[access.array]).size:
            return np.zeros(self.ones, np.uint32)
        if access.pitch:
            row, column = row + column // access.pitch, column % access.pitch
        row, column = row + rows.view(np.int32), column + columns.view(np.int32)
        inside_row, inside_column = row.clip(0, array.shape[2] - 1), column.clip(0, array.shape[1] * PANEL - 1)
        inside = (inside_row == row) & (inside_column == column) & (slots != NONE)
        if access.format.is_32_bit:
            return array.view(np.uint32)[slots, inside_column // PANEL, inside_row, inside_column % PANEL] * inside
        if rows is not _NO_OFFSET:  # a few rows of a table or a cache, which is too large to decode
            taken, inside_row = np.unique(inside_row, return_inverse=True)
            decoded = read_bits(array[slots.item()][:, taken], access.format)
            return decoded[inside_row.reshape(row.shape), inside_column] * inside
        used, number = np.unique(slots.clip(0), return_inverse=True)
        if (bits := self.decoded.get(key := (access.array, *used.tolist()))) is None:
            bits = self.decoded[key] = np.stack([read_bits(array[i], access.format) for i in used])
        return bits[number.reshape(slots.shape), inside_row, inside_column] * inside

    def _store(self, access: Access, x: Bits, rows: Bits = _NO_OFFSET) -> Bits:
        if (slot := self._slots(access).item()) == NONE:
            return x
        array, x = self.arrays[access.array][slot], np.broadcast_to(x, self.shape)
        row = np.broadcast_to(self._at(access.row) + rows.view(np.int32), self.shape)
        panel = np.broadcast_to(self._at(access.column)[..., :1] // PANEL, self.shape)
        inside = (row >= 0) & (row < array.shape[1]) & (panel >= 0) & (panel < array.shape[0])
        if access.format.is_32_bit:
            array.view(np.uint32)[panel[inside], row[inside], inside.nonzero()[-1]] = x[inside]
            return x
        x, inside = ARITHMETIC[Primitive.SHARE](access.format, x) if access.format.block_bits else x, inside[..., 0]
        array[panel[..., 0][inside], row[..., 0][inside]] = to_segments(x[inside], access.format)
        return x


class _Activation(_Evaluation):
    def __init__(self, program: Program, register: Bits) -> None:
        super().__init__(program.passes[0], program.tables, register.ndim)
        self.register = register

    def evaluate(self, step: Step, operands: list[Bits]) -> Bits:
        if step.primitive is Primitive.RESULT:
            self.register = np.broadcast_to(operands[0], self.register.shape)
        elif step.primitive is not Primitive.ARGUMENT:
            return super().evaluate(step, operands)
        return self.register


def run(work: Pass, tables: Sequence[Bits], arrays: Sequence[np.ndarray], job: int, entries: Indices) -> None:
    _OverGrid(work, tables, arrays, job, entries).run()


def activate(program: Program, register: Bits) -> Bits:
    evaluation = _Activation(program, register.reshape(-1, PANEL))
    evaluation.run()
    return evaluation.register.reshape(register.shape)
