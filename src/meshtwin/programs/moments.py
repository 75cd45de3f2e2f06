"""Means and variances along one dim, as the vector unit finds them in two passes."""

from __future__ import annotations

from collections.abc import Callable

from meshtwin.programs.reductions import over_runs
from meshtwin.programs.values import Stored, Value, Word, keep
from meshtwin.programs.words import mad, negated, plus


def mean_and_variance(x: Value, dim: int, divisor: int) -> tuple[Stored, Stored]:
    """Along any dim but the last: the mean of the distances from the first value, and then the variance."""
    count = x.shape[dim]

    def share(origin: Value, add: Callable[[Value, Value], Value], among: int, offset: Word) -> Stored:
        """The even places and the odd ones have a sum each."""
        distances = plus(x, negated(origin))
        even, odd = (over_runs(distances.window(dim, n, (count + 1 - n) // 2, 2), dim, 1, 0, 0, add) for n in (0, 1))
        return keep(mad(plus(even, odd), 1 / max(among, 1), offset))

    mean = share(first := x.window(dim, 0), plus, count, first)
    return mean, share(mean, lambda total, distance: mad(distance, distance, total), divisor, 0)
