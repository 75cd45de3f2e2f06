"""group_norm: sums of whole tiles, in which the columns of other groups are zeros.

See section 8 of docs/spec/convolution.md.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP, Affine
from meshtwin.ops.normalization.programs.norms import rsqrt
from meshtwin.ops.normalization.rules.groups import Sharing, widest_span
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import (
    NOWHERE,
    ZERO,
    Stored,
    Value,
    constant,
    entry,
    equal,
    fold,
    indexed,
    keep,
    less,
    select,
    swap,
    within,
)
from meshtwin.programs.words import bfloat16_bits, chop8, negated, times
from meshtwin.spec.dtypes import ceil_div, tiles, whole_tiles

_FACE = ROWS_PER_STEP
_PARTS_PER_TILE = 128  # each takes 8 of its elements


@dataclass(frozen=True)
class GroupNorm:
    """An image is `[batch, rows, channels]`, and a statistic `[batch, groups, 1]`."""

    t: Kernel
    sharing: Sharing
    shape: tuple[int, int, int]
    is_accurate: bool  # it sums in float32 and divides once, which stands in for Welford's method

    def normalised(self, x: Stored, epsilon: float) -> Value:
        """Packed, before the weight and the bias."""
        t = self.t
        masked = self._kept(t.fmul(x, 1.0))  # a product with the mask, which a low fidelity shortens
        mean = self._by_channel(self._mean(masked, squares=False))
        centred = self.packed(t.fadd(masked if self.sharing.run_tiles is None else x, negated(mean)))
        centred = self._kept(t.fmul(centred, 1.0))
        variance = t.fadd(self._mean(centred, squares=True), bfloat16_bits(epsilon, nearest=False))
        return self.packed(t.fmul(centred, self._by_channel(self._kept(rsqrt(t, variance)))))

    @property
    def _format(self) -> Format:
        return Format.F32 if self.is_accurate else Format.BF16

    def packed(self, x: Value) -> Value:
        return pack(x, self._format)

    def _kept(self, x: Value) -> Stored:
        return keep(self.packed(x), self._format)

    @property
    def _core_tiles(self) -> int:
        """The rows of tiles that a core has of an image."""
        return tiles(self.shape[1]) // self.sharing.cores

    def _by_channel(self, statistic: Stored) -> Value:
        first = statistic.view((self.shape[0], 1, self.shape[2]), lambda i: (i[0], ZERO, ZERO))
        groups = np.arange(self.shape[2]) // self.sharing.group_size
        return keep(indexed(first, entry(groups, first.position(2))).padded(-1, 0))

    def _mean(self, x: Stored, squares: bool) -> Stored:
        sharing, count = self.sharing, self.shape[1] * self.sharing.group_size
        if sharing.run_tiles is None:
            parts = self._total(self._accumulated(x, squares), count / sharing.cores)
        else:
            x = self._kept(self.t.fmul(x, x)) if squares else x
            parts = self._total(self._in_runs(x, sharing.run_tiles), count / sharing.cores)
        parts = parts.reshape((self.shape[0], sharing.groups, math.prod(parts.shape[2:]), 1))
        if sharing.run_tiles is not None or sharing.cores > 1:
            parts = self._total(self._gathered(parts), sharing.cores)
        mean = parts.reshape((self.shape[0], sharing.groups, 1))
        return keep(times(mean, 1 / count)) if self.is_accurate else mean

    def _accumulated(self, x: Stored, squares: bool) -> Value:
        """`[batch, groups, cores, 1, 32, 32]`: all of a core's tiles in one register.

        Lanes do not meet there, so groups of up to a tile are summed side by side, and then moved apart.
        """
        sharing, (batch, _, channels), own = self.sharing, self.shape, self._core_tiles
        size = sharing.group_size
        count, width, turns = (1, channels, 1) if size <= PANEL else (sharing.groups, PANEL, tiles(size))
        shape = batch, count, sharing.cores, PANEL, width

        def add_row(total: Value, tile: Affine) -> Value:
            def add(total: Value, turn: Affine) -> Value:
                def at(i: tuple[Affine, ...]) -> tuple[Affine, ...]:
                    row = i[2].times(own).plus(tile).times(PANEL).plus(i[3])
                    return i[0], row, i[1].times(size).plus(turn.times(PANEL)).plus(i[4])

                value = x.padded(1, 0).view(shape, at)
                if size > PANEL:
                    value = select(less(value.position(4).window(4, turn.times(PANEL), PANEL), size), value, 0)
                return self.t.multiply_into(total, value, value if squares else 1.0)

            return fold(turns, total, shape, add)

        sums = self._kept(fold(own, 0, shape, add_row))
        first = sums.view(
            (batch, sharing.groups, sharing.cores, 1, PANEL, PANEL),
            lambda i: (i[0], i[1] if count > 1 else ZERO, i[2], i[4], ZERO),
        )
        group = first.position(1)
        place = first.position(5) - entry(sharing.offsets, group) & PANEL - 1
        column = place if size > PANEL else place + group * size
        return keep(indexed(first, select(less(place, size), 0, NOWHERE), column), self._format)

    def _in_runs(self, x: Stored, run: int) -> Value:
        """`[batch, groups, runs, cores, rows of tiles, tiles, 32, 32]`: the tiles that each group touches."""
        sharing, own, size = self.sharing, self._core_tiles, self.sharing.group_size
        span = widest_span(sharing.core_channels, size)
        shape = self.shape[0], sharing.groups, ceil_div(own, run), sharing.cores, run, span, PANEL, PANEL

        def at(i: tuple[Affine, ...]) -> tuple[Affine, ...]:
            tile = i[3].times(own).plus(i[2].times(run)).plus(i[4])
            return i[0], tile.times(PANEL).plus(i[6]), i[5].times(PANEL).plus(i[7])

        first, row, column = (each.view(shape, at) for each in (x, x.position(1), x.position(2)))
        start = first.position(1) * size
        inside = less(first.position(2) * run + first.position(4), own) & less(row, self.shape[1])
        return select(inside & within(column - (start & PANEL - 1), size), indexed(first, 0, start & -PANEL), 0)

    def _gathered(self, parts: Stored) -> Value:
        """`[batch, groups, tiles, 32, 32]`, with a part in every eighth element. Elements count face by face."""
        count = parts.shape[2]
        shape = *parts.shape[:2], ceil_div(count, _PARTS_PER_TILE), PANEL, PANEL
        first = parts.view(shape, lambda i: (i[0], i[1], ZERO, ZERO))
        tile, row, column = map(first.position, (2, 3, 4))
        face = (row >> 4) * 2 + (column >> 4)
        element = ((tile * 4 + face) * _FACE + (row & _FACE - 1)) * _FACE + (column & _FACE - 1)
        is_part = equal(element & 7, 0) & less(element >> 3, count)
        return keep(indexed(first, select(is_part, element >> 3, NOWHERE)), self._format)

    def _total(self, x: Value, count: float) -> Stored:
        """The sum of the tiles along the last dim or two, over `count`. Each of its two stages divides by the root."""
        t, inner = self.t, 2 if len(x.shape) == 8 else 1
        factor = 1.0 if self.is_accurate else bfloat16_bits(1 / math.sqrt(count), nearest=False)
        columns = constant(0)
        for top in (0, _FACE):
            rows = [x.window(-2, top + row) for row in range(_FACE)]
            columns = t.add_rows(t.add_rows(columns, rows, factor), [swap(each, _FACE) for each in rows], factor)
        outer, listed = x.shape[: -2 - inner], math.prod(x.shape[-2 - inner : -2])
        sums = keep(columns if self.is_accurate else chop8(columns)).reshape((*outer, listed, PANEL))

        def add(total: Value, tile: Affine) -> Value:
            return t.add_rows(total, [sums.window(-2, tile).window(-1, lane) for lane in range(_FACE)], factor)

        return self._kept(fold(listed, 0, (*outer, 1, 1), add))


def per_channel(parameter: Stored, sharing: Sharing, channels: int) -> Value:
    """A weight or a bias as a row, from rows of 32 in which each core's channels start a new one."""
    core, place = np.divmod(np.arange(channels), sharing.core_channels)
    row, column = np.divmod(core * whole_tiles(sharing.core_channels) + place, PANEL)
    first = parameter.view((channels,), lambda _: (ZERO,) * len(parameter.shape))
    return keep(indexed(first, entry(row, first.position(0)), entry(column, first.position(0))).padded(-1, 0))


def wrong_mask(mask: Stored, sharing: Sharing) -> Value:
    """Where the first row of each group's mask is not that group's columns."""
    rows = mask.view((sharing.groups, mask.shape[-1]), lambda i: (ZERO, i[0], ZERO, i[1]))
    place = rows.position(1) - (entry(sharing.offsets, rows.position(0)) & PANEL - 1)
    return ~equal(rows, select(within(place, sharing.group_size), 1.0, 0))
