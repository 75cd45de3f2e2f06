"""Sums and extremes along one dim, in the chip's orders. Each result keeps that dim, with size 1.

See section 4 of docs/spec/vector.md.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP, Affine
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, Word, by_chip, fold, keep, larger, swap
from meshtwin.programs.words import SIGN, order, plus
from meshtwin.spec.dtypes import ceil_div, tiles

Combine = Callable[[Value, Value], Value]


def with_size(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    dim %= len(shape)
    return *shape[:dim], size, *shape[dim + 1 :]


def is_last(x: Value, dim: int) -> bool:
    return dim % len(x.shape) == len(x.shape) - 1


def over_runs(x: Value, dim: int, run: int, fill: Word, initial: Word, body: Combine, size: int = 1) -> Value:
    """`body(so far, x's next run along dim)`, where so far has `size` along it. The last run is filled up."""
    filled = x.padded(dim, fill, run)

    def turn(carried: Value, number: Affine) -> Value:
        return body(carried, filled.window(dim, number.times(run), run))

    return fold(ceil_div(x.shape[dim], run), initial, with_size(x.shape, dim, size), turn)


def over_panels(x: Value, fill: Word, initial: Word, body: Combine) -> Value:
    return over_runs(x, -1, PANEL, fill, initial, body, PANEL)


def row_sum(t: Kernel, x: Value, factor: Word = 1.0, start: Value | None = None) -> Value:
    """On the matrix unit, into a register that holds `start`."""
    initial = 0 if start is None else start.resized(PANEL)
    return over_panels(x, 0, initial, lambda total, panel: t.add_lanes(total, panel, factor)).resized(1)


def column_sum(t: Kernel, x: Value, dim: int, factor: Word = 1.0, start: Word = 0) -> Value:
    def add(total: Value, rows: Value) -> Value:
        return t.add_rows(total, [rows.window(dim, row) for row in range(ROWS_PER_STEP)], factor)

    return over_runs(x, dim, ROWS_PER_STEP, 0, start, add)


def matrix_sum(t: Kernel, x: Value, dim: int, factor: Word, start: Value | None = None) -> Value:
    if is_last(x, dim):
        return row_sum(t, x, factor, start)
    return column_sum(t, x, dim, factor, 0 if start is None else start)


def tree_sum(x: Value, dim: int) -> Value:
    """On the vector unit: the tiles in order, and then the 32 sums that they leave."""
    if is_last(x, dim):
        c = over_panels(x, 0, 0, plus)
        upper = swap(c, 16)
        v = plus(c, plus(swap(c, 1), plus(upper, swap(upper, 1))))
        for bit in (8, 4, 2):
            v = plus(v, swap(v, bit))
        return v.resized(1)
    sums = keep(over_runs(x, dim, PANEL, 0, 0, plus, PANEL)) if tiles(x.shape[dim]) > 1 else x.padded(dim, 0)
    return tree_of_rows([sums.window(dim, row) for row in range(PANEL)])


def tree_of_rows(rows: Sequence[Value]) -> Value:
    """The sum of a tile's 32 rows."""

    def quarter(first: int) -> Value:
        c = rows[first::4]
        return plus(c[0], plus(c[1], plus(c[2], c[3])))

    v0, v1, v2, v3 = (plus(quarter(j), quarter(j + 16)) for j in range(4))
    in_pairs, in_turn = plus(plus(v0, v1), plus(v2, v3)), plus(v0, plus(v1, plus(v2, v3)))
    return by_chip(v0.shape, lambda chip: in_pairs if chip.ends_column_sums_in_pairs else in_turn)


def combined(x: Value, dim: int, neutral: Word, combine: Combine) -> Value:
    """For an operation whose order does not matter."""
    if not is_last(x, dim):
        return over_runs(x, dim, 1, neutral, neutral, combine)
    lanes = over_panels(x, neutral, neutral, combine)
    for bit in (16, 8, 4, 2, 1):
        lanes = combine(lanes, swap(lanes, bit))
    return lanes.resized(1)


def largest(x: Value, dim: int) -> Value:
    """By the vector unit's order."""
    return order(combined(order(x), dim, SIGN, larger))


def packed(x: Value, format: Format) -> Value:
    """A reduction's result, whose padding is zero."""
    return pack(x.padded(-1, 0), format)
