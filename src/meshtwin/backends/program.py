"""Programs as back ends see them: passes of primitive steps. `programs/` writes them.

A *pass* runs the same steps for every job, at every point of a grid. Each step makes one 32-bit word, which is a
float32 or an integer as the step reads it. The grid's *variables* are numbered: the lane (32 of them), the panel, and
then any others. After those comes one for each level of loops. Points are independent, except that SWAP, SHARE and
ROW_SUM look at all 32 lanes. A pass sees all that earlier passes stored. In a 32-bit format, a turn of a loop also
sees what earlier turns stored at the same point.

Float steps hold for every word. Denormals and -0 count as zero, and exponent field 255 is an ordinary exponent, except
in MAD and TO_INTEGER. `reference/primitives.py` defines each step's arithmetic.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from meshtwin.backends.formats import Format, Geometry

LANE, PANEL_NUMBER = 0, 1  # variables
ROWS_PER_STEP = 16  # that the matrix unit takes at once


class Primitive(IntEnum):
    """Each with its operands, and after a semicolon, its detail."""

    CONSTANT = 0  # ; the word
    POSITION = auto()  # ; an Affine, whose low 32 bits are the result
    LOAD = auto()  # if it is indexed, the rows and the columns to go further; an Access
    # x, and if it is indexed, the rows to go further; an Access of whole segments. Lane 0 gives those rows, except in a
    # 32-bit format, where each lane has its own. A block format is reached by SHARE, the others by their top bits.
    STORE = auto()
    LOOP = auto()  # initial; (variable, count). It stands for the value that the loop carries
    END = auto()  # the LOOP, the next value. It stands for the last one. No step inside a loop is used after it
    ARGUMENT = auto()  # the word that a tuned kernel hands to its activation
    RESULT = auto()  # x, handed back

    # Integers, modulo 2^32. Shifts are logical, by the low 5 bits of b. Comparisons are signed, and give 0 or -1.
    AND = auto()
    OR = auto()
    XOR = auto()
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    LESS = auto()
    EQUAL = auto()
    SELECT = auto()  # condition, a, b: b where the condition is 0
    SWAP = auto()  # x; a power of two below 32: x from the lane whose number differs in that bit
    LOOK_UP = auto()  # index; the number of a table, whose size is a power of two. The index is taken modulo that

    # The vector unit.
    MAD = auto()  # x, y, z; whether it is the revised instruction: x * y + z
    TO_FLOAT = auto()  # a signed integer, to nearest even
    TO_INTEGER = auto()  # towards zero, clamped to the signed range. A NaN is an infinity of its sign

    # The packer.
    ROUND = auto()  # x; bits: to so many significant bits with ties away, flushed, and with NaN as infinity
    SHARE = auto()  # x; a block Format: each 16 lanes on their largest exponent

    # The matrix unit. The detail is an Accumulation, and `d` is what the register held.
    FADD = auto()  # a, b
    ACCUMULATE = auto()  # d, a, b: d + (a + b)
    FMUL = auto()  # a, b
    ROW_SUM = auto()  # d, s, x: d + the sum over lanes of x * s, with x as the activations. Lane 0 gives d and s
    COLUMN_SUM = auto()  # d, s, and ROWS_PER_STEP values x: d + the sum of s * x, with x as the weights


class Accumulation(NamedTuple):
    fidelity_phases: int  # 1 (LoFi) to 4 (HiFi4). Sums have none
    fp32_dest: bool  # the 32-bit register
    accumulator_bug: bool  # there, a step that totals minus one last place gives 2^27 times that


class Affine(NamedTuple):
    """offset + the sum of variable * factor. Terms are in order of variables, and no factor is 0."""

    offset: int = 0
    terms: tuple[tuple[int, int], ...] = ()

    def factor(self, variable: int) -> int:
        return next((factor for each, factor in self.terms if each == variable), 0)

    def plus(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.offset + other, self.terms)
        if not (self.terms and other.terms):
            return Affine(self.offset + other.offset, self.terms or other.terms)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        return Affine(self.offset + other.offset, tuple(sorted(term for term in factors.items() if term[1])))

    def times(self, scale: int) -> Affine:
        terms = tuple((variable, factor * scale) for variable, factor in self.terms) if scale else ()
        return Affine(self.offset * scale, terms)


class Access(NamedTuple):
    """An element of a packed array. Outside the array, and in slot NONE, a load gives 0 and a store does nothing."""

    array: int  # of those that the program is given, and then of its scratch arrays
    format: Format
    # Where in the job's row of the table its slot stands, or None if the slot is the job's number. A load's may vary
    # with any variable but the lane and the panel, unless it is indexed, and a store's with a loop's.
    entry: Affine | None
    row: Affine
    column: Affine
    pitch: int = 0  # if not 0, columns from this one on continue in the next row


class Step(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]  # the numbers of earlier steps
    detail: Any = None


class Pass(NamedTuple):
    grid: tuple[int, ...]  # the size of each variable
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Program:
    passes: tuple[Pass, ...]
    scratch: tuple[Geometry, ...]  # arrays that one pass leaves for another, with a slot for each job
    tables: tuple[npt.NDArray[np.uint32], ...]
    when: tuple[int, int] | None = None  # an array and an entry: a job runs only if that slot's first word is not 0
    compiled: dict[object, Any] = field(default_factory=dict)  # what each back end has made of it
