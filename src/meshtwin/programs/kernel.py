"""One kernel on the chip: its register and its fidelity, and the units whose arithmetic depends on them.

See section 1 of docs/spec/vector.md.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

import numpy as np

from meshtwin.backends.formats import Format
from meshtwin.backends.program import ROWS_PER_STEP, Accumulation, Primitive
from meshtwin.programs.values import Value, Word, constant, look_up, step
from meshtwin.programs.words import chop8, flush, near
from meshtwin.spec import Chip, MathFidelity, Topic

FIDELITY_PHASES = {MathFidelity.LoFi: 1, MathFidelity.HiFi2: 2, MathFidelity.HiFi3: 3, MathFidelity.HiFi4: 4}


@dataclass
class Kernel:
    chip: Chip
    fp32_dest: bool = False  # the 32-bit destination register
    fidelity: MathFidelity = MathFidelity.HiFi4
    approximate: bool = False  # math_approx_mode
    guesses: list[str] = field(default_factory=list)

    def guess(self, what: str) -> None:
        """Note that no recording or rule fixes this. `runtime/guesses.py` has the kinds that bound the difference."""
        if what not in self.guesses:
            self.guesses.append(what)

    def recorded_on_wormhole(self, topic: Topic) -> None:
        """On another chip, this may be a guess."""
        for each in self.chip.guesses(topic):
            self.guess(each)

    @property
    def format(self) -> Format:
        """The one that holds the register exactly."""
        return Format.F32 if self.fp32_dest else Format.BF16

    def store(self, x: Value) -> Value:
        """What the register keeps of the vector unit's result."""
        return flush(x) if self.fp32_dest else chop8(x)

    def fadd(self, a: Word, b: Word) -> Value:
        return self._matrix_unit(Primitive.FADD, a, b)

    def accumulate(self, register: Word, a: Word, b: Word = 0) -> Value:
        """register + (a + b)."""
        return self._matrix_unit(Primitive.ACCUMULATE, register, a, b)

    def fmul(self, a: Word, b: Word) -> Value:
        """The order matters: a is cut into 5 + 5 bits, and b into 7 + 4."""
        return self._matrix_unit(Primitive.FMUL, a, b)

    def multiply_into(self, register: Word, a: Value, b: Word) -> Value:
        """register + a * b, where each phase of `fmul` enters the register in turn."""
        return self.add_rows(register, [a, *[constant(0)] * (ROWS_PER_STEP - 1)], b)

    def add_lanes(self, register: Value, x: Value, factor: Word) -> Value:
        """register + the sum of x * factor over one panel, in lane 0."""
        return self._matrix_unit(Primitive.ROW_SUM, register, factor, x)

    def add_rows(self, register: Word, rows: Sequence[Value], factor: Word) -> Value:
        """register + the sum of row * factor over ROWS_PER_STEP rows."""
        return self._matrix_unit(Primitive.COLUMN_SUM, register, factor, *rows)

    def measured(self, name: str, x: Value) -> Value:
        """A function of a bfloat16, as it was measured on every one."""
        return look_up(_table(self.chip.tables, name), x >> 16)

    def _matrix_unit(self, primitive: Primitive, *operands: Word) -> Value:
        return step(
            primitive,
            *operands,
            detail=Accumulation(FIDELITY_PHASES[self.fidelity], self.fp32_dest, self.chip.accumulator_bug),
        )


def share(x: Value, format: Format) -> Value:
    """Each block on its largest exponent, if the format has blocks."""
    return step(Primitive.SHARE, x, detail=format) if format.block_bits else x


def pack(x: Value, format: Format) -> Value:
    """The packer, through which every result leaves the register."""
    if format.block_bits:
        return share(step(Primitive.ROUND, x, detail=7), format)
    return near(x) if format is Format.BF16 else x


@cache
def _table(among: tuple[str, ...], name: str) -> np.ndarray:
    with (files("meshtwin.programs") / "tables" / among[0]).open("rb") as file:
        tables = np.load(file)
        return tables[name].astype(np.uint32) << 16 if name in tables else _table(among[1:], name)
