"""sum, mean, max and min: the stages that TTNN takes for each choice of dims, and what it stores between them.

See section 4 of docs/spec/vector.md.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP
from meshtwin.programs import reductions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reductions import (
    column_sum,
    is_last,
    matrix_sum,
    over_panels,
    over_runs,
    packed,
    tree_of_rows,
    tree_sum,
    with_size,
)
from meshtwin.programs.values import ZERO, Value, Word, equal, keep, larger, select
from meshtwin.programs.words import (
    INFINITY,
    SIGN,
    bfloat16_bits,
    chop8,
    cut,
    flush,
    maximum,
    negated,
    plus,
    times,
)
from meshtwin.spec.dtypes import ceil_div, tiles

_TALL = 20  # tiles, from which a column is summed in slices
_LOWEST = SIGN | INFINITY
ROW_MAJOR_RUN = 8 * PANEL  # values, after which a row-major sum passes through the packer


def keeps_float32(format: Format, rank: int, dims: Sequence[int]) -> bool:
    """Whether a sum or a mean passes float32 from one stage to the next."""
    return format is Format.BF16 and 1 < len(dims) < rank


def matrices_added(t: Kernel, x: Value, dim: int) -> Value:
    """Along an outer dim, in the register."""
    return over_runs(x if t.fp32_dest else chop8(x), dim, 1, 0, 0, t.accumulate)


@dataclass(frozen=True)
class Summation:
    t: Kernel
    format: Format  # of the values that a stage reads
    cores: int
    fast: bool  # fast_and_approximate_mode
    row_major: bool  # whether the stages read rows, which have not been made tiles first
    is_mean: bool
    adds_matrices: bool = False  # whether outer dims go first, by `matrices_added`

    def over(self, x: Value, dims: Sequence[int], factor: float) -> Value:
        """The packed sum over `dims`, which are in rising order, times `factor`."""
        rank, dims, stage = len(x.shape), list(dims), self
        between = Format.F32 if keeps_float32(self.format, rank, dims) else self.format
        while dims != [rank - 2, rank - 1]:
            outer = [dim for dim in dims if dim < rank - 2 and self.adds_matrices]
            dims.remove(dim := (outer or dims)[-1])
            into = between if dims else self.format
            x = packed(matrices_added(self.t, x, dim) if outer else stage._along(x, dim, factor, into), into)
            if not dims:
                return x
            x, factor, stage = keep(x, into), 1.0, replace(self, format=into)
        return packed(stage._both(x, factor), self.format)

    @property
    def by_tree(self) -> bool:
        return self.format is Format.F32 and self.t.fp32_dest and not self.fast

    def _plain(self, x: Value, dim: int, factor: float, into: Format) -> Value:
        if self.by_tree:
            return times(self._tree(x, dim), factor)
        is_wide = self.format is Format.F32 and self.t.fp32_dest
        scale: Word = factor if is_wide else bfloat16_bits(factor, nearest=False)
        x = chop8(x) if self.format is Format.F32 and not is_wide else x
        if not self.row_major:
            return matrix_sum(self.t, x, dim, scale)

        def add_run(total: Value, run: Value) -> Value:
            return pack(matrix_sum(self.t, run, dim, scale, cut(total)), into)

        return over_runs(x, dim, ROW_MAJOR_RUN, 0, 0, add_run)

    def _tree(self, x: Value, dim: int) -> Value:
        if self.row_major and is_last(x, dim):
            return over_runs(cut(x), dim, ROW_MAJOR_RUN, 0, 0, _add_columns, PANEL).resized(1)
        if not self.row_major or x.shape[dim] <= ROW_MAJOR_RUN:
            return tree_sum(x, dim)

        def add_rows(total: Value, run: Value) -> Value:
            terms = [[run.window(dim, at) for at in range(row, ROW_MAJOR_RUN, PANEL)] for row in range(PANEL)]
            return tree_of_rows([reduce(plus, each) for each in ([total, *terms[0]], *terms[1:])])

        return over_runs(x, dim, ROW_MAJOR_RUN, 0, 0, add_rows)

    def _along(self, x: Value, dim: int, factor: float, into: Format) -> Value:
        height = tiles(x.shape[dim])
        columns = math.prod(with_size(x.shape, dim, 1)[:-1]) * tiles(x.shape[-1])
        slices = min(self.cores // max(columns, 1), height)
        if is_last(x, dim) or height < _TALL or slices < 2:
            return self._plain(x, dim, factor, into)
        rows = ceil_div(height, slices) * PANEL
        parts = x.padded(dim, 0, slices * rows).split(dim, slices, rows)
        sums = keep(self._plain(parts, dim + 1, 1.0, Format.F32)).squeeze(dim + 1)
        by_tree = self.by_tree or not (self.row_major or self.format.block_bits)
        return replace(self, format=Format.F32, fast=not by_tree, row_major=True)._plain(sums, dim, factor, into)

    def _both(self, x: Value, factor: float) -> Value:
        last = len(x.shape) - 1
        if not self.by_tree and math.prod(x.shape[:-2]) == 1 and max(x.shape[-2:]) <= PANEL:
            return self._one_tile(x, factor)
        between = Format.F32 if self.format is Format.BF16 and not self.is_mean else self.format
        rows = keep(packed(self._plain(x, last, 1.0, between), between), between)
        return replace(self, format=between, fast=not self.by_tree)._plain(rows, last - 1, factor, self.format)

    def _one_tile(self, x: Value, factor: float) -> Value:
        read = cut if self.format is Format.F32 and self.t.fp32_dest else chop8
        tile, face, last = read(x).padded(-1, 0).padded(-2, 0), ROWS_PER_STEP, len(x.shape) - 1
        total: Word = 0
        for top, left in ((0, 0), (0, face), (face, 0), (face, face)):
            total = column_sum(self.t, tile.window(-2, top, face).window(-1, left, face), last - 1, 1.0, total)
        column = keep(read(total)).reshape((*x.shape[:-2], face, 1))  # type: ignore[arg-type]
        return self.t.store(times(column_sum(self.t, column, last - 1), factor))


def _add_columns(before: Value, run: Value) -> Value:
    """Beside the total, the first column of the tile's right half reaches the next run, which adds it again."""
    sums = over_panels(run, 0, before, plus)
    lane, total = sums.position(-1), tree_sum(sums, -1).resized(PANEL)
    return select(equal(lane, 0), total, select(equal(lane, ROWS_PER_STEP), sums, 0))


def extreme(
    t: Kernel, x: Value, dims: Sequence[int], format: Format, smallest: bool, exact: bool, scalar: float
) -> Value:
    """The packed maximum or minimum, times `scalar`. Unless `exact`, the matrix unit finds it."""
    if format.block_bits and x.shape[-1] % ROWS_PER_STEP:
        x = keep(pack(x.padded(-1, INFINITY if smallest else _LOWEST), format).padded(-1, 0), format)
    for dim in reversed(dims):

        def scaled(best: Value, factor: float = scalar if dim == dims[0] else 1) -> Value:
            return best if factor == 1 else t.store(times(best, factor))

        if smallest and format.block_bits:
            if is_last(x, dim):
                x = _least_of_rows(x, scaled, keeps_blocks=len(dims) > 1)
            else:
                x = scaled(negated(_packing_each_tile(negated(x), dim)))
        else:
            x = negated(reductions.largest(negated(x), dim)) if smallest else reductions.largest(x, dim)
            x = scaled(flush(x) if exact else cut(x) if t.fp32_dest else chop8(x))
        x = packed(x, format) if dim == dims[0] else keep(packed(x, format), format)
    return x.resized(1).padded(-1, 0) if is_last(x, dims[-1]) and x.shape[-1] > 1 else x


def _packing_each_tile(x: Value, dim: int) -> Value:
    def add_tile(best: Value, tile: Value) -> Value:
        return packed(maximum(best, reductions.largest(tile, dim)), Format.BF8)

    return over_runs(x, dim, PANEL, _LOWEST, _LOWEST, add_tile)


def _least_of_rows(x: Value, scaled: Callable[[Value], Value], keeps_blocks: bool) -> Value:
    """Of block floats. The running results of 16 rows are packed as one block, which lies in the first of them.

    A later stage finds the rest of that block in the padding. With `keeps_blocks`, the result has its 16 columns.
    """
    *batch, height, width = (1, *x.shape)
    turned = negated(keep(x, Format.BF8).reshape((math.prod(batch), height, width)).permute((0, 2, 1)))

    def shared(values: Value) -> Value:
        return pack(values.padded(-1, _LOWEST), Format.BF8)

    def add_tile(best: Value, tile: Value) -> Value:
        return maximum(shared(best), reductions.largest(tile, 1))

    best = keep(over_runs(turned, 1, PANEL, _LOWEST, _LOWEST, add_tile))
    is_first = equal(best.position(2) & (ROWS_PER_STEP - 1), 0)
    blocks = shared(scaled(negated(shared(best))))
    least = keep(select(is_first, blocks, scaled(negated(best))))
    if not keeps_blocks:
        return least.reshape(with_size(x.shape, -1, 1))
    shape = best.shape[0], height, ROWS_PER_STEP
    own = least.view(shape, lambda i: (i[0], ZERO, i[1]))
    later = keep(blocks.padded(-1, 0, height + ROWS_PER_STEP)).view(shape, lambda i: (i[0], ZERO, i[1].plus(i[2])))
    rows = select(own.position(2), select(own.position(1) & (ROWS_PER_STEP - 1), 0, later), own)
    return keep(rows).reshape(with_size(x.shape, -1, ROWS_PER_STEP))


def of_integers(x: Value, dims: Sequence[int], kind: str, signed: bool) -> Value:
    """ "sum", "max" or "min", exactly."""
    turn = (0 if signed else SIGN) ^ (-1 if kind == "min" else 0)  # what makes the wanted one the largest when signed
    for dim in reversed(dims):
        if kind == "sum":
            x = reductions.combined(x, dim, 0, lambda a, b: a + b)
        else:
            x = reductions.combined(x ^ turn, dim, SIGN, larger) ^ turn
        x = keep(x.padded(-1, 0), Format.INTEGER)
    return x


def without(x: Value, dims: Sequence[int]) -> Value:
    """Without these dims, which have size 1. If the last is among them, the one before it has size 1 too."""
    if len(x.shape) - 1 in dims:
        kept = [dim for dim in range(len(x.shape) - 1) if dim not in dims]
        dims = [*dims[:-1], *kept[-1:]]
    for dim in sorted(dims, reverse=True):
        x = x.squeeze(dim)
    return x
