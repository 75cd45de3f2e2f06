"""From a pass to the text of a Triton function.

The text holds only the pass's structure. Every constant, offset, factor, size and count goes into a table of
*numbers*, which the function reads when it runs, so that passes which differ only in those share one kernel.
"""

from __future__ import annotations

import hashlib
import itertools
import linecache
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from meshtwin.backends.cuda.access import (
    ARRAY_FIELDS,
    columns_at,
    copy_segments,
    first_lane,
    load_row,
    look_up,
    store_row,
    swap,
    wrapped,
)
from meshtwin.backends.cuda.accumulation import accumulate, column_sum, multiply, row_sum
from meshtwin.backends.cuda.arithmetic import add
from meshtwin.backends.cuda.formats import Traits, packer_round, share, traits_of
from meshtwin.backends.cuda.vector_unit import mad, to_float, to_integer
from meshtwin.backends.formats import Format
from meshtwin.backends.program import LANE, PANEL_NUMBER, ROWS_PER_STEP, Access, Affine, Pass, Primitive, Step

_ROWS = ", ".join(f"{{{2 + row}}}" for row in range(ROWS_PER_STEP))
# Each is filled with the step's operands and its detail. A call costs the interpreter five operators.
_EXPRESSIONS = {
    Primitive.ARGUMENT: "tl.reshape(argument, zero.shape)",
    Primitive.AND: "{0} & {1}",
    Primitive.OR: "{0} | {1}",
    Primitive.XOR: "{0} ^ {1}",
    Primitive.ADD: "{0} + {1}",
    Primitive.SUBTRACT: "{0} - {1}",
    Primitive.MULTIPLY: "{0} * {1}",
    Primitive.SHIFT_LEFT: "{0} << ({1} & 31)",
    Primitive.SHIFT_RIGHT: "({0}.to(tl.uint32) >> ({1} & 31).to(tl.uint32)).to(tl.int32)",
    Primitive.MINIMUM: "tl.minimum({0}, {1})",
    Primitive.MAXIMUM: "tl.maximum({0}, {1})",
    Primitive.LESS: "tl.where({0} < {1}, -1, zero)",
    Primitive.EQUAL: "tl.where({0} == {1}, -1, zero)",
    Primitive.SELECT: "tl.where({0} != 0, {1}, {2})",
    Primitive.SWAP: "swap({0}, {detail})",
    Primitive.MAD: "mad({0}, {1}, {2}, {detail})",
    Primitive.TO_FLOAT: "to_float({0})",
    Primitive.TO_INTEGER: "to_integer({0})",
    Primitive.ROUND: "packer_round({0}, {detail})",
    Primitive.SHARE: "share({0}, {detail.block_bits})",
    Primitive.FADD: "add({0}, {1}, {detail.fp32_dest})",
    Primitive.ACCUMULATE: "accumulate({0}, {1}, {2}, {detail.fp32_dest}, {detail.accumulator_bug})",
    Primitive.FMUL: "multiply({0}, {1}, {detail.fidelity_phases}, {detail.fp32_dest})",
    Primitive.ROW_SUM: "row_sum({0}, {1}, {2}, {detail.fidelity_phases}, {detail.fp32_dest}, {detail.accumulator_bug})",
    Primitive.COLUMN_SUM: "column_sum({0}, {1}, ("
    + _ROWS
    + "), {detail.fidelity_phases}, {detail.fp32_dest}, {detail.accumulator_bug})",
}
_CALLED = (
    *(columns_at, copy_segments, first_lane, load_row, look_up, store_row, swap, wrapped),
    *(accumulate, add, column_sum, multiply, row_sum),
    *(mad, packer_round, share, to_float, to_integer),
)


class Table(NamedTuple):
    """A look-up table in the device's memory."""

    address: int
    size: int


class Generated(NamedTuple):
    function: Any
    numbers: list[int]
    arrays: list[tuple[int, Traits]]  # those of the program that it takes, in order


class PassCall(NamedTuple):
    """One pass over some arrays, which it keeps alive."""

    function: Any
    arrays: Sequence[tuple[torch.Tensor, Traits]]
    numbers: torch.Tensor
    jobs: torch.Tensor
    table_shape: tuple[int, int]
    segments: int  # of all jobs


def kernel_for(work: Pass, tables: Sequence[Table], when: tuple[int, int] | None = None) -> Generated:
    """It takes the arguments of a `PassCall`. Program p works on the RUN segments of block `first_block` + p."""
    writer = _Writer(tables)
    writer.place(work.grid)
    if when is not None:
        writer.require(Access(when[0], Format.INTEGER, Affine(when[1]), Affine(), Affine()))
    writer.write(work.steps)
    return writer.finished("pass", _parameters(len(writer.arrays)))


@cache
def copying_kernel() -> Any:
    """It is called as a pass is, on the result and the source. Its one entry is the source's slot."""
    arrays = ", ".join(f"({', '.join(f'{array}_{field}' for field in ARRAY_FIELDS)})" for array in ("a0", "a1"))
    return define("copy", _parameters(2), (f"copy_segments({arrays}, jobs, job_count, first_block, A0, RUN)",))


def _parameters(arrays: int) -> tuple[str, ...]:
    own = [(*(f"a{at}_{field}: tl.int64" for field in ARRAY_FIELDS), f"A{at}: tl.constexpr") for at in range(arrays)]
    integers = (f"{name}: tl.int64" for name in ("job_count", "entries", "first_block"))
    return *itertools.chain(*own), "numbers", "jobs", *integers, "RUN: tl.constexpr"


def activation_for(work: Pass, tables: Sequence[Table]) -> Generated:
    """A function for kernels to call, with any block whose last dim runs over whole segments, and with `numbers`."""
    writer = _Writer(tables)
    writer.line("zero = tl.full((argument.numel // 32, 32), 0, tl.int32)")
    writer.write(work.steps)
    return writer.finished("activation", ["argument", "numbers"])


class _Scope(NamedTuple):
    """The function's body, or that of a loop that is still open."""

    lines: list[str]
    names: dict[Hashable, str]


class _Writer:
    """Step n is called `sn`. Parts of addresses are shared only within one array, where they are not equal by luck."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.arrays: dict[tuple[int, Traits], str] = {}
        self._tables = tables
        self._numbers: list[int] = []
        self._scopes = [_Scope([], {})]
        self._names = 0

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def place(self, grid: Sequence[int]) -> None:
        """The variables of this program's segments, which run as they are stored: by rows, panels and then jobs."""
        self.line("zero = tl.full((RUN, 32), 0, tl.int32)")
        self.line(f"v{LANE} = tl.arange(0, 32)[None, :].to(tl.int64)")
        self.line("unit = (tl.program_id(0).to(tl.int64) + first_block) * RUN + tl.arange(0, RUN)[:, None]")
        for variable in (*range(PANEL_NUMBER + 1, len(grid)), PANEL_NUMBER):
            size = self._number(grid[variable])
            self.line(f"v{variable}, unit = unit % {size}, unit // {size}")
        self.line("job, real = tl.minimum(unit, job_count - 1), unit < job_count")

    def require(self, word: Access) -> None:
        """Store nothing for the jobs whose word is 0."""
        self.line(f"real = real & ({self._expression(Primitive.LOAD, [], word)} != 0)")

    def write(self, steps: Sequence[Step]) -> None:
        for number, (primitive, operands, detail) in enumerate(steps):
            names = [f"s{each}" for each in operands]
            if primitive is Primitive.LOOP:
                self.line(f"s{number}, v{detail[0]} = {names[0]}, tl.full((), 0, tl.int64)")
                self._scopes.append(_Scope([], {}))
            elif primitive is Primitive.END:
                (variable, count), body = steps[operands[0]].detail, self._scopes.pop().lines
                self.line(f"while v{variable} < {self._number(count)}:")
                for text in (*body, f"{names[0]} = {names[1]}", f"v{variable} += 1"):
                    self.line(f"    {text}")
                self.line(f"s{number} = {names[0]}")
            elif primitive is Primitive.STORE:
                rows = [x if detail.format.is_32_bit else f"first_lane({x})" for x in names[1:]]
                self.line(f"store_row({self._address(detail, *rows)}, {names[0]}, real, {self._array(detail).upper()})")
                if len(self._scopes) > 1:
                    self.line("tl.debug_barrier()")  # the next turn may load it
            elif primitive is Primitive.RESULT:
                self.line(f"return tl.reshape({names[0]}, argument.shape)")
            else:
                self.line(f"s{number} = {self._expression(primitive, names, detail)}")

    def finished(self, kind: str, parameters: Sequence[str]) -> Generated:
        return Generated(define(kind, tuple(parameters), tuple(self._scopes[0].lines)), self._numbers, [*self.arrays])

    def _expression(self, primitive: Primitive, operands: list[str], detail: Any) -> str:
        if primitive is Primitive.CONSTANT:
            return f"zero | {self._number(detail)}.to(tl.int32)"
        if primitive is Primitive.POSITION:
            return f"zero | {self._index(detail, object())}.to(tl.int32)"
        if primitive is Primitive.LOAD:
            return f"load_row({self._address(detail, *operands)}, {self._array(detail).upper()})"
        if primitive is Primitive.LOOK_UP:
            return f"look_up({operands[0]}, {', '.join(map(self._number, self._tables[detail]))})"
        return _EXPRESSIONS[primitive].format(*operands, detail=detail)

    def _array(self, access: Access) -> str:
        return self.arrays.setdefault((access.array, traits_of(access.format)), f"a{len(self.arrays)}")

    def _address(self, access: Access, more_rows: str = "", more_columns: str = "") -> str:
        """The columns and the row."""
        array, slot = self._array(access), "job"
        if access.entry is not None:
            slot = self._named(f"tl.load(jobs + job * entries + {self._index(access.entry, (array, 'entry'))})")
        row, column = self._index(access.row, (array, "row")), self._index(access.column, (array, "column"))
        if access.pitch:
            both = self._named(f"wrapped({row}, {column}, {self._number(access.pitch)})")
            row, column = f"{both}[0]", f"{both}[1]"
        row, column = (f"{x} + {more}" if more else x for x, more in ((row, more_rows), (column, more_columns)))
        fields = ", ".join(f"{array}_{field}" for field in ARRAY_FIELDS)
        return f"{self._named(f'columns_at(({fields}), {slot}, {column})')}, {row}"

    def _index(self, index: Affine, owner: Hashable) -> str:
        factors = dict(index.terms)
        if LANE in factors:
            factors.setdefault(PANEL_NUMBER, 0)  # so that a single panel needs no kernel of its own
        offset = self._number(index.offset, (owner, index))
        terms = [f"v{each} * {self._number(factors[each], (owner, index.terms, each))}" for each in sorted(factors)]
        return self._named(f"{self._named(' + '.join(terms))} + {offset}") if terms else offset

    def _number(self, value: int, key: Hashable = None) -> str:
        """Read once, outside all loops. Calls with the same key share it."""
        lines, names = self._scopes[0]
        if key is not None and key in names:
            return names[key]
        names[key] = name = f"n{len(self._numbers)}"
        lines.append(f"{name} = tl.load(numbers + {len(self._numbers)})")
        self._numbers.append(value)
        return name

    def _named(self, expression: str) -> str:
        """Computed once, until the end of the loop that it is in."""
        for scope in self._scopes:
            if expression in scope.names:
                return scope.names[expression]
        self._names += 1
        self._scopes[-1].names[expression] = name = f"t{self._names}"
        self.line(f"{name} = {expression}")
        return name


@cache
def define(kind: str, parameters: tuple[str, ...], body: tuple[str, ...], **names: Any) -> Any:
    """Triton reads a function's text through `linecache`. Its name has a digest, as Triton's caches may go by name."""
    rest = f"({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
    name = f"{kind}_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
    text, file = f"def {name}{rest}", f"<meshtwin {name}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace = {"__name__": __name__, "tl": tl} | {each.fn.__name__: each for each in _CALLED} | names
    if not triton.knobs.runtime.interpret:  # formats are wrapped only here, since Triton 3.4 cannot hash a constexpr
        namespace |= {key: tl.constexpr(each) for key, each in names.items() if isinstance(each, Traits)}
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    running = [each.partition(":")[0] for each in parameters if not each.endswith("constexpr")]
    return triton.jit(namespace[name], do_not_specialize=running)
