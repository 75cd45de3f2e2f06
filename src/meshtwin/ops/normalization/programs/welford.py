"""Means and variances on the vector unit, which `use_welford` chooses. See section 7 of docs/spec/norms.md."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine
from meshtwin.ops.normalization.programs.norms import Normalised, less_mean, rsqrt
from meshtwin.ops.normalization.programs.sharded_mean import first_cores
from meshtwin.ops.normalization.rules.shards import Sharing
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reductions import over_runs
from meshtwin.programs.values import Stored, Value, Word, constant, entry, equal, fold, keep, select, swap
from meshtwin.programs.words import cut, even8, mad, negated, plus, times
from meshtwin.spec.dtypes import whole_tiles


class Moments(NamedTuple):
    """Of each row, or of a part of it."""

    mean: Value
    variance: Value

    def map(self, function: Callable[[Value], Value]) -> Moments:
        return Moments(function(self.mean), function(self.variance))


def _columns(x: Stored) -> Value:
    """A row in each lane."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1])).permute((1, 0))


def _by_row(x: Value, like: Value) -> Stored:
    return keep(x).reshape((*like.shape[:-1], 1))


def in_two_passes(x: Stored, start: int = 0, count: int | None = None) -> Moments:
    """Of so many columns: the mean of their distances from the first, and then the variance."""
    width = x.shape[-1] if count is None else count
    columns = _columns(x).window(0, start, width)

    def mean(origin: Value, add: Callable[[Value, Value], Value], offset: Word) -> Stored:
        """The even columns and the odd ones have a sum each."""
        distances = plus(columns, negated(origin))
        even, odd = (over_runs(distances.window(0, n, (width + 1 - n) // 2, 2), 0, 1, 0, 0, add) for n in (0, 1))
        return keep(mad(plus(even, odd), 1 / max(width, 1), offset))

    centre = mean(first := columns.window(0, 0), plus, first)
    variance = mean(centre, lambda total, distance: mad(distance, distance, total), 0)
    return Moments(centre.reshape((*x.shape[:-1], 1)), variance.reshape((*x.shape[:-1], 1)))


def running(x: Stored) -> Moments:
    """Welford's own: both are brought up to date with each column.

    A loop carries one word in a lane. So two neighbouring lanes carry the mean and the sum of squares of one row, once
    for the even rows and once for the odd.
    """
    columns, width = _columns(x), x.shape[-1]
    shape = 2, whole_tiles(columns.shape[1])
    grid, shares = constant(0).expand(shape), (1 / np.arange(1, width + 2, dtype=np.float32)).view(np.uint32)
    is_own = equal(grid.position(1) & 1, grid.position(0))

    def turn(state: Value, number: Affine) -> Value:
        column, other = columns.window(0, number).resized(shape[1]).expand(shape), swap(state, 1)
        value, mean = select(is_own, column, swap(column, 1)), select(is_own, state, other)
        distance = plus(value, negated(mean))
        moved = mad(distance, entry(shares, grid.position(0).window(0, number).expand(shape)), mean)
        return select(is_own, moved, mad(distance, plus(value, negated(moved)), state))

    state = keep(fold(width, 0, shape, turn))
    even, odd = state.window(0, 0), state.window(0, 1)
    is_odd = even.position(1) & 1
    moments = Moments(select(is_odd, odd, even), times(1 / max(width, 1), swap(select(is_odd, even, odd), 1)))
    return moments.map(lambda each: _by_row(each.resized(columns.shape[1]), x))


def combined(t: Kernel, parts: Sequence[Moments], counts: Sequence[int]) -> Moments:
    """Of parts with so many values each, in turn."""
    mean, squares, total = constant(0), constant(0), 0

    def product(a: Value, b: Word) -> Value:
        return t.store(times(a, b))

    def added(a: Value, b: Value) -> Value:
        return t.store(plus(a, b))

    for (own, variance), count in zip(parts, counts, strict=True):
        before, share = (float(np.float32(each) / np.float32(total + count)) for each in (total, count))
        distance = added(own, negated(mean))
        square = times(distance, distance) if t.fp32_dest else even8(times(distance, distance))
        squares = added(squares, product(square, float(np.float32(total) * np.float32(share))))
        squares = keep(added(squares, product(variance, float(count))))
        mean, total = keep(added(product(mean, before), product(own, share))), total + count
    return Moments(mean, product(squares, 1 / total))


def of_a_chip(t: Kernel, x: Value, residual: Value | None, is_exact: bool) -> Moments:
    """The first half's, as they pass the register again to be transposed."""
    x = x if residual is None else plus(x, residual) if is_exact else cut(t.fadd(x, residual))
    moments = running(x if isinstance(x, Stored) else keep(x, t.format)).map(t.store)
    return moments if is_exact else moments.map(cut)


def centred_by(t: Kernel, x: Value, stats: Value) -> Normalised:
    """`stats` has two tiles from each chip: the mean of its values, and their variance."""
    starts = range(0, stats.shape[-1], 2 * PANEL)
    parts = [Moments(stats.window(-1, at), stats.window(-1, at + PANEL)) for at in starts]
    mean, variance = combined(t, parts, [x.shape[-1]] * len(parts))
    return Normalised(less_mean(t, x, mean), variance)


def on_one_core(t: Kernel, x: Stored, is_exact: bool) -> Normalised:
    """Unless it `is_exact`, the matrix unit takes off the row's first value, and then the mean's distance from that."""
    source = x if is_exact or x.array.format is not Format.F32 else keep(cut(x))
    mean, variance = in_two_passes(source)
    if is_exact:
        return Normalised(plus(x, negated(mean)), variance, True)
    first = source.window(-1, 0)
    rest = keep(cut(t.store(plus(first, negated(mean)))))
    return Normalised(t.accumulate(rest, source, negated(first)), t.store(variance))


def _starting_at(first: Value, parts: list[Moments]) -> list[Moments]:
    """For each row from its `first` on, and round."""
    for bit in range((len(parts) - 1).bit_length()):
        later = parts[1 << bit :] + parts[: 1 << bit]
        pairs = (zip(*each, strict=True) for each in zip(later, parts, strict=True))
        parts = [Moments(*(keep(select(first & 1 << bit, a, b)) for a, b in pair)) for pair in pairs]
    return parts


def in_shards(t: Kernel, shared: Sharing, x: Stored, epsilon: float) -> Value:
    """The normalised rows of float32, in whole tiles."""
    width, each = x.shape[-1], shared.width * PANEL
    counts = [min(each, width - at) for at in range(0, width, each)]
    parts = [in_two_passes(x, n * each, count) for n, count in enumerate(counts)]
    line, lines = shared.line, range(shared.line, len(parts), shared.line)
    if (first := first_cores(shared, x.shape[:-1])) is not None:
        parts = [each for at in range(0, len(parts), line) for each in _starting_at(first, parts[at : at + line])]
    others = [combined(t, parts[at : at + line], counts[at : at + line]) for at in lines]
    sizes = [*counts[:line], *(sum(counts[at : at + line]) for at in lines)]
    mean, variance = combined(t, [*parts[:line], *others], sizes)
    return times(plus(x.resized(whole_tiles(width)), negated(mean)), keep(rsqrt(t, plus(variance, epsilon))))
