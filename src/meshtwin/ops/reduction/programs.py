"""sum, mean, max and min: the stages that TTNN takes for each choice of dims, and what it stores between them.

See section 4 of docs/spec/vector.md.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP
from meshtwin.programs import reductions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reductions import column_sum, is_last, matrix_sum, over_runs, packed, tree_sum, with_size
from meshtwin.programs.values import Value, Word, keep, larger
from meshtwin.programs.words import (
    INFINITY,
    SIGN,
    bfloat16_bits,
    chop8,
    cut,
    flush,
    maximum,
    negated,
    times,
)
from meshtwin.spec.dtypes import ceil_div, tiles

_TALL = 20  # tiles, from which a column is summed in slices
_ROW_MAJOR_RUN = 8 * PANEL  # values, after which a row-major sum passes through the packer


@dataclass(frozen=True)
class Summation:
    t: Kernel
    format: Format
    cores: int
    fast: bool  # fast_and_approximate_mode
    row_major: bool
    is_mean: bool

    def over(self, x: Value, dims: Sequence[int], factor: float) -> Value:
        """The packed sum over `dims`, which are in rising order, times `factor`."""
        rank, dims = len(x.shape), list(dims)
        if self.row_major and (len(dims) > 1 or (self.format is Format.F32 and dims != [rank - 1])):
            self.t.guess("a row-major input over several dims, or in float32 over another than the last")
        if not self.is_mean and factor == 1 and self.format is not Format.F32:
            for dim in [dim for dim in dims if dim < rank - 2][::-1]:
                x = over_runs(x, dim, 1, 0, 0, self.t.accumulate)
                dims.remove(dim)
                x = keep(packed(x, self.format), self.format) if dims else packed(x, self.format)
        if dims == [rank - 2, rank - 1]:
            return packed(self._both(x, factor), self.format)
        for dim in reversed(dims):
            x, factor = packed(self._along(x, dim, factor), self.format), 1.0
            x = x if dim == dims[0] else keep(x, self.format)
        return x

    @property
    def _by_tree(self) -> bool:
        return self.format is Format.F32 and self.t.fp32_dest and not self.fast

    def _plain(self, x: Value, dim: int, factor: float) -> Value:
        if self._by_tree:
            return times(tree_sum(cut(x) if self.row_major else x, dim), factor)
        scale: Word = factor if self.format is Format.F32 else bfloat16_bits(factor, nearest=False)
        if not self.row_major or dim < len(x.shape) - 2:
            return matrix_sum(self.t, x, dim, scale)

        def add_run(total: Value, run: Value) -> Value:
            return pack(matrix_sum(self.t, run, dim, scale, total), self.format)

        return over_runs(x, dim, _ROW_MAJOR_RUN, 0, 0, add_run)

    def _along(self, x: Value, dim: int, factor: float) -> Value:
        if dim < len(x.shape) - 2 and self.format is Format.F32 and self.fast and not self.is_mean:
            self.t.guess("an outer sum of float32 with fast_and_approximate_mode")
        height = tiles(x.shape[dim])
        columns = math.prod(with_size(x.shape, dim, 1)[:-1]) * tiles(x.shape[-1])
        slices = min(self.cores // max(columns, 1), height)
        if is_last(x, dim) or height < _TALL or slices < 2:
            return self._plain(x, dim, factor)
        if self.row_major or not self.t.fp32_dest:
            self.t.guess("tall columns that are row-major, or on the 16-bit register")
        rows = ceil_div(height, slices) * PANEL
        parts = x.padded(dim, 0, slices * rows).split(dim, slices, rows)
        return times(tree_sum(keep(self._plain(parts, dim + 1, 1.0)).squeeze(dim + 1), dim), factor)

    def _both(self, x: Value, factor: float) -> Value:
        last = len(x.shape) - 1
        if not self._by_tree and math.prod(x.shape[:-2]) == 1 and max(x.shape[-2:]) <= PANEL:
            return self._one_tile(x, factor)
        if self.format is Format.BF16 and self.t.fp32_dest and not self.is_mean:
            return column_sum(self.t, keep(self._plain(x, last, 1.0)), last - 1, factor)
        return self._plain(keep(packed(self._plain(x, last, 1.0), self.format), self.format), last - 1, factor)

    def _one_tile(self, x: Value, factor: float) -> Value:
        if self.format is not Format.BF16:
            self.t.guess("a single tile of another dtype than bfloat16")
        tile, face, last = x.padded(-1, 0).padded(-2, 0), ROWS_PER_STEP, len(x.shape) - 1
        total: Word = 0
        for top, left in ((0, 0), (0, face), (face, 0), (face, face)):
            total = column_sum(self.t, tile.window(-2, top, face).window(-1, left, face), last - 1, 1.0, total)
        row = keep(chop8(total))  # type: ignore[arg-type]
        column = row.reshape((*x.shape[:-2], face, 1))
        return self.t.store(times(column_sum(self.t, column, last - 1), factor))


def extreme(t: Kernel, x: Value, dims: Sequence[int], format: Format, smallest: bool, exact: bool) -> Value:
    """The packed maximum or minimum. Unless `exact`, the matrix unit finds it."""
    for dim in reversed(dims):
        x = negated(x) if smallest else x
        if smallest and format is Format.BF8 and not is_last(x, dim):
            x = _packing_each_tile(x, dim)
        else:
            x = reductions.largest(x, dim)
        x = negated(x) if smallest else x
        x = packed(flush(x) if exact else cut(x), format)
        x = x if dim == dims[0] else keep(x, format)
    return x


def _packing_each_tile(x: Value, dim: int) -> Value:
    def add_tile(best: Value, tile: Value) -> Value:
        return packed(maximum(best, reductions.largest(tile, dim)), Format.BF8)

    return over_runs(x, dim, PANEL, SIGN | INFINITY, SIGN | INFINITY, add_tile)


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
