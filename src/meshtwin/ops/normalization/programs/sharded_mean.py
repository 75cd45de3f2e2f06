"""The mean of rows that several cores share: each sums its own columns, and one or two stages join those sums.

See section 4 of docs/spec/norms.md.
"""

from __future__ import annotations

import math

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Affine, Primitive
from meshtwin.ops.normalization.programs.norms import Normalised, less_mean
from meshtwin.ops.normalization.rules.shards import Sharing
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reductions import row_sum
from meshtwin.programs.values import ZERO, Index, Steps, Value, Word, fold, keep, less, look_up, select
from meshtwin.programs.words import bfloat16_bits
from meshtwin.spec.dtypes import tiles, whole_tiles


def sharded_mean(t: Kernel, shared: Sharing, x: Value, nearest: bool = True, is_masked: bool = False) -> Value:
    """Its factors are rounded to the `nearest` bfloat16, or else chopped. Rows that are not whole tiles are multiplied
    by a mask, unless each `is_masked` already."""
    *rows, width = x.shape
    cores, line, columns = shared.cores, shared.line, shared.width * PANEL
    whole = (t.fmul(x, 1.0) if width % PANEL and not is_masked else x).padded(-1, 0, cores * columns)
    parts = whole.view((cores, *rows, columns), lambda i: (*i[1:-1], i[0].times(columns).plus(i[-1])))
    sums = keep(row_sum(t, parts, bfloat16_bits(cores / width, nearest)).padded(-1, 0), t.format)
    first, factor = first_cores(shared, tuple(rows)), bfloat16_bits(1 / cores, nearest)
    total = _line_sum(t, sums.window(0, 0, line), first, factor)
    if line == cores:
        return total
    others = sums.view((line, cores // line - 1, *rows, 1), lambda i: (i[1].plus(1).times(line).plus(i[0]), *i[2:]))
    return _added(t, total, keep(_line_sum(t, others, first, 1.0).padded(-1, 0), t.format), factor)


def centred_and_masked(t: Kernel, shared: Sharing, x: Value, residual: Value | None) -> Normalised:
    """layer_norm of rows that are not whole tiles masks the centred values, and not their squares."""
    x = x if residual is None else t.fadd(x, residual)
    x = t.fmul(less_mean(t, x, sharded_mean(t, shared, x)), 1.0)
    return Normalised(x, sharded_mean(t, shared, t.fmul(x, x), is_masked=True))


def _added(t: Kernel, start: Word, sums: Value, factor: Word) -> Value:
    """`start`, and then each of `sums` along its first dim, from a tile of its own."""
    *shape, _ = sums.shape[1:]

    def turn(total: Value, number: Affine) -> Value:
        return t.add_lanes(total, sums.window(0, number).squeeze(0).resized(PANEL), factor)

    initial = start.resized(PANEL) if isinstance(start, Value) else start
    return fold(sums.shape[0], initial, (*shape, PANEL), turn).resized(1)


def _line_sum(t: Kernel, sums: Value, first: Value | None, factor: Word) -> Value:
    """From each row's `first` core on, and round. Zeros leave the register as it is, so that is two masked rounds."""
    if first is None:
        return _added(t, 0, sums, factor)
    earlier = less(sums.position(0), first)
    return _added(t, _added(t, 0, select(earlier, 0, sums), factor), select(earlier, sums, 0), factor)


def first_cores(shared: Sharing, rows: tuple[int, ...]) -> Value | None:
    """For each row, the core of a line at which its sum starts. None if it is always the first."""
    if shared.height <= shared.rows_per_worker or not rows:
        return None
    padded = *rows[:-1], whole_tiles(rows[-1])
    tile_rows = np.arange(1 << tiles(math.prod(padded)).bit_length(), dtype=np.uint32)

    def padded_row(steps: Steps, index: Index) -> int:
        row = ZERO
        for position, size in zip(index, padded, strict=False):
            row = row.times(size).plus(position)
        return steps.add(Primitive.POSITION, (), row)

    tile_row = Value((*rows, 1), padded_row, is_cheap=True) >> (PANEL.bit_length() - 1)
    return look_up(tile_rows % shared.height // shared.rows_per_worker, tile_row)
