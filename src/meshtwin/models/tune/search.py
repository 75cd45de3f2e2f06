"""The search for the smallest or the quickest plan whose KL divergence stays within a budget."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import meshtwin as ttnn
from meshtwin.models.estimate.plans import PlanTimes
from meshtwin.models.evaluate.scores import Place, Variant, evaluate, fits
from meshtwin.models.evaluate.text import Passage
from meshtwin.models.evaluate.under_test import ModelUnderTest
from meshtwin.models.precision.plan import Plan
from meshtwin.models.precision.presets import BYTES_PER_WEIGHT, Setting
from meshtwin.models.progress import Progress
from meshtwin.models.tune.tunables import Costs, Tunable, Tunables, plan_of

# Given a name and a way to work out a JSON value, returns that value: from an earlier, interrupted search if it can.
Remember = Callable[[str, Callable[[], Any]], Any]

_FIRST_RETREAT = 8  # steps, when exact numerics refuse what fast ones allowed
_WORTH_MORE_PHASES = 0.95  # a higher fidelity takes longer on hardware, so it must cut the layer's cost to this share
_NEAR_ENOUGH = 0.95  # of the budget, which is less than a KL is known to from a few thousand tokens
_GUIDED_RUNS = 5  # after which the estimates have proved a poor guide


class _Change(NamedTuple):
    """One tunable moves to the next smaller dtype, or to a quicker setting."""

    cost_per_saving: float
    rung: int
    group: int
    tunable: str
    setting: Setting
    cost: float  # the estimated KL that it adds


class Search:
    """Ranks all steps down from bfloat16 by their estimated cost, then measures how many of them the budget allows."""

    def __init__(
        self,
        under_test: ModelUnderTest,
        tunables: Tunables,
        passage: Passage,
        place: Place,
        numerics: str,
        remember: Remember,
        progress: Progress,
        times: PlanTimes | None = None,
    ) -> None:
        """With `times`, the goal is time in place of bytes."""
        self._times = times
        self._subject, self._knobs, self._passage, self._place, self._chip = (
            under_test,
            tunables,
            passage,
            place,
            place.chip(),
        )
        self._numerics, self._remember, self._progress = numerics, remember, progress

    def run(self, max_kl: float) -> tuple[Plan, float]:
        """The plan, and its KL in exact numerics on the search's text."""
        count = self._bisect(max_kl) if self._plan(0).on_mesh == "mlp" else self._interpolate(max_kl)
        return self._plan(count), self._kl(count, "exact")

    def _bisect(self, max_kl: float) -> int:
        def most(counts: range, numerics: str) -> int:
            """Of these counts, the first of which is taken to fit, the last that does."""
            return counts[bisect_right(counts, max_kl, lo=1, key=lambda count: self._kl(count, numerics)) - 1]

        count = most(range(len(self._steps) + 1), self._numerics)
        too_many, stride = count + 1, _FIRST_RETREAT
        while self._kl(count, "exact") > max_kl:
            if count == 0:
                self._give_up(max_kl, count)
            too_many, count, stride = count, max(count - stride, 0), 2 * stride
        return most(range(count, too_many), "exact")

    def _interpolate(self, max_kl: float) -> int:
        """A whole model's runs are dear, so each goes where the estimates, bent to those so far, meet the budget."""
        estimates = [0.0, *itertools.accumulate(step.cost for step in self._steps)]
        fewest = bisect_left(range(len(self._steps)), True, key=self._fits)
        good, bad = fewest - 1, len(estimates)  # the answer is good, or lies between them
        points: list[tuple[float, float]] = []
        while bad - good > 1:
            guess = bisect_right(estimates, _estimate_for((1 + _NEAR_ENOUGH) / 2 * max_kl, points)) - 1
            count = min(max(guess if len(points) < _GUIDED_RUNS else (good + bad) // 2, good + 1), bad - 1)
            points.append((estimates[count], kl := self._kl(count, "exact")))
            good, bad = (count, bad) if kl <= max_kl else (good, count)
            if _NEAR_ENOUGH * max_kl <= kl <= max_kl:
                break
        if good < fewest:
            self._give_up(max_kl, fewest)
        return good

    def _give_up(self, max_kl: float, count: int) -> NoReturn:
        best = "the largest plan that fits the DRAM" if count else "every searched weight in bfloat16"
        raise ValueError(
            f"--max-kl {max_kl:g} is out of reach: with {best} the KL is {self._kl(count, 'exact'):.3g}, "
            "from the rounding of activations and sums too; give a larger budget"
        )

    def _fits(self, count: int) -> bool:
        return fits(self._subject, Variant(self._plan(count), self._place))

    @cached_property
    def _steps(self) -> list[_Change]:
        return sorted(step for step in self._ladders if step.rung)

    @cached_property
    def _ladders(self) -> list[_Change]:
        """Every tunable's best setting in each dtype. Rung 0 is where it starts."""
        steps, seconds = [], None if self._times is None else self._seconds(self._times)
        with self._place.opened() as mesh, ttnn.numerics(self._numerics), closing(self._knobs):
            for group, tunables in enumerate(self._knobs.groups):
                costs: Costs = self._remember(f"layer {group}", partial(self._knobs.costs, group, mesh))
                for tunable in tunables:
                    if seconds is None:
                        steps += _ladder(group, tunable, costs[tunable.name])
                    else:
                        own = {each: seconds[group, tunable.name, each] for each in tunable.settings}
                        steps += _quicker(group, tunable, costs[tunable.name], own)
        return steps

    def _seconds(self, times: PlanTimes) -> dict[tuple[int, str, Setting], float]:
        """Of each group, with one of its tunables at one setting."""
        self._progress("Estimating each setting's time", 0, 1)
        groups = self._knobs.groups
        smallest = [{each.name: each.settings[-1] for each in group} for group in groups]
        keys = [
            (at, each.name, setting) for at, group in enumerate(groups) for each in group for setting in each.settings
        ]

        def plan(group: int = 0, **change: Setting) -> Plan:
            changed = [*smallest[:group], smallest[group] | change, *smallest[group + 1 :]]
            return plan_of("a trial", self._knobs, changed, self._chip)

        trials = ((group, plan(group, **{name: setting})) for group, name, setting in keys)
        return dict(zip(keys, times.of_groups(plan(), trials), strict=True))

    def _plan(self, count: int) -> Plan:
        groups: list[dict[str, Setting]] = [{} for _ in self._knobs.groups]
        for step in (*(step for step in self._ladders if not step.rung), *self._steps[:count]):
            groups[step.group][step.tunable] = step.setting
        return plan_of(f"{count} steps down", self._knobs, groups, self._chip)

    def _kl(self, count: int, numerics: str) -> float:
        def measure() -> float:
            variant = Variant(self._plan(count), self._place)
            with ttnn.numerics(numerics):
                return evaluate(self._subject, self._passage, [variant], self._progress).results[0].kl

        return self._remember(f"{count} steps, {numerics}", measure)


def _ladder(group: int, tunable: Tunable, costs: dict[str, float]) -> list[_Change]:
    rungs = [
        _best_fidelity([each for each in tunable.settings if each.dtype == dtype], costs)
        for dtype in tunable.fidelities
    ]
    steps = [_Change(0.0, 0, group, tunable.name, rungs[0], 0.0)]
    for rung, (before, after) in enumerate(itertools.pairwise(rungs), start=1):
        saved = tunable.size * (BYTES_PER_WEIGHT[before.dtype] - BYTES_PER_WEIGHT[after.dtype])
        cost = costs[str(after)] - costs[str(before)]
        steps.append(
            _Change(max(cost / saved, steps[-1].cost_per_saving), rung, group, tunable.name, after, max(0.0, cost))
        )
    return steps


def _quicker(group: int, tunable: Tunable, costs: dict[str, float], seconds: dict[Setting, float]) -> list[_Change]:
    """From the most accurate setting, each step buys time at the lowest price that is left. None takes more bytes."""
    at = min(tunable.settings, key=lambda each: costs[str(each)])
    steps = [_Change(0.0, 0, group, tunable.name, at, 0.0)]
    while prices := {
        each: (costs[str(each)] - costs[str(at)]) / (seconds[at] - seconds[each])
        for each in tunable.settings
        if seconds[each] < seconds[at] and BYTES_PER_WEIGHT[each.dtype] <= BYTES_PER_WEIGHT[at.dtype]
    }:
        after = min(prices, key=prices.__getitem__)
        price, cost = max(prices[after], steps[-1].cost_per_saving), max(0.0, costs[str(after)] - costs[str(at)])
        steps.append(_Change(price, len(steps), group, tunable.name, at := after, cost))
    return steps


def _best_fidelity(settings: list[Setting], costs: dict[str, float]) -> Setting:
    best, *higher = settings
    for setting in higher:
        if costs[str(setting)] < _WORTH_MORE_PHASES * costs[str(best)]:
            best = setting
    return best


def _estimate_for(kl: float, points: list[tuple[float, float]]) -> float:
    """The sum of estimates at which this KL is to be expected, from pairs of such a sum and the KL that it gave."""
    nearest = sorted((each for each in points if math.isfinite(each[1])), key=lambda each: abs(each[1] - kl))
    if not nearest:
        return kl / 2 / (1 + len(points))  # the rest is for the error that bfloat16 has too
    (estimate, measured), slope = nearest[0], 1.0
    for other, other_measured in nearest[1:]:
        if (other - estimate) * (other_measured - measured) > 0:
            slope = (other_measured - measured) / (other - estimate)
            break
    return estimate + (kl - measured) / slope
