"""Ratios of sums over a text's tokens, with confidence intervals.

Neighbouring tokens err alike, so the sample is not the tokens but runs of them: the method of batch means.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch

_RUNS = 32  # however long the text, so that a longer one has longer runs, which depend less on each other
_FEWEST_RUNS = 4


class Estimate(NamedTuple):
    value: float
    margin: float  # half the width of the 95% interval; NaN if the text is too short to have one


class Sums:
    """Any number of named quantities, for a text of `tokens` predictions."""

    def __init__(self, tokens: int) -> None:
        self._tokens, self._runs = tokens, min(tokens, _RUNS)
        self._sums: dict[Hashable, torch.Tensor] = defaultdict(lambda: torch.zeros(self._runs).double())

    def __contains__(self, name: Hashable) -> bool:
        return name in self._sums

    def add(self, name: Hashable, start: int, values: torch.Tensor) -> None:
        """`values` has one for each token, from the one at `start`."""
        runs = torch.arange(start, start + len(values)) * self._runs // self._tokens
        self._sums[name].index_add_(0, runs, values.double())

    def ratio(self, numerator: Hashable, denominator: Hashable) -> Estimate:
        above, below = self._sums[numerator], self._sums[denominator]
        value, runs = above.sum() / below.sum(), len(above)
        if runs < _FEWEST_RUNS:
            return Estimate(float(value), math.nan)
        deviation = (above - value * below).std() * math.sqrt(runs) / below.sum().abs()
        return Estimate(float(value), _students_t(runs - 1) * float(deviation))


def _students_t(freedom: int) -> float:
    """The 97.5th percentile, by its expansion about the normal's."""
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
