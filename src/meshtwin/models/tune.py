"""The search for the plan with the fewest weight bytes whose KL divergence stays within a budget."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import meshtwin as ttnn
from meshtwin.models.evaluate import Variant, evaluate
from meshtwin.models.plan import Identity, Plan
from meshtwin.models.precision import BYTES_PER_WEIGHT, LayerPrecision, Setting
from meshtwin.models.progress import Progress
from meshtwin.models.sensitivity import CANDIDATES, Probe, layer_costs, probe_layers
from meshtwin.models.sites import Site
from meshtwin.models.text import Passage

# Given a name and a way to work out a JSON value, returns that value: from an earlier, interrupted search if it can.
Remember = Callable[[str, Callable[[], Any]], Any]

_FIRST_RETREAT = 8  # steps, when exact numerics refuse what fast ones allowed
_WORTH_MORE_PHASES = 0.95  # a higher fidelity takes longer on hardware, so it must cut the layer's cost to this share


class _Step(NamedTuple):
    """One projection moves to the next smaller dtype."""

    cost_per_byte: float
    rung: int
    layer: int
    projection: str
    setting: Setting


class Search:
    """Ranks all steps down from bfloat16 by their estimated cost, then measures how many of them the budget allows."""

    def __init__(
        self,
        model: Any,
        sites: Sequence[Site],
        identity: Identity,
        passage: Passage,
        mesh: ttnn.MeshDevice,
        numerics: str,
        remember: Remember,
        progress: Progress,
    ) -> None:
        self._model, self._sites, self._identity, self._passage = model, sites, identity, passage
        self._mesh, self._numerics, self._remember, self._progress = mesh, numerics, remember, progress

    def run(self, max_kl: float) -> tuple[Plan, float]:
        """The plan, and its KL in exact numerics on the search's text."""

        def most(counts: range, numerics: str) -> int:
            """Of these counts, the first of which is taken to fit, the last that does."""
            return counts[bisect_right(counts, max_kl, lo=1, key=lambda count: self._kl(count, numerics)) - 1]

        count = most(range(len(self._steps) + 1), self._numerics)
        too_many, stride = count + 1, _FIRST_RETREAT
        while (kl := self._kl(count, "exact")) > max_kl:
            if count == 0:
                raise ValueError(
                    f"--max-kl {max_kl:g} is out of reach: with every weight in bfloat16 the KL is {kl:.3g}, "
                    "from the rounding of activations and sums; give a larger budget"
                )
            too_many, count, stride = count, max(count - stride, 0), 2 * stride
        count = most(range(count, too_many), "exact")
        return self._plan(count), self._kl(count, "exact")

    @cached_property
    def _probes(self) -> list[Probe]:
        self._progress("Taking gradients", 0, 1)
        return probe_layers(self._model, self._sites, self._passage)

    @cached_property
    def _steps(self) -> list[_Step]:
        return sorted(step for step in self._ladders if step.rung)

    @cached_property
    def _ladders(self) -> list[_Step]:
        """Every projection's best setting in each dtype. Rung 0 is where it starts."""
        steps = []
        for layer in range(len(self._sites)):
            for projection, costs in self._costs(layer).items():
                rungs = [_best_fidelity(dtype, costs) for dtype in CANDIDATES]
                steps.append(_Step(0.0, 0, layer, projection, rungs[0]))
                for rung, (before, after) in enumerate(itertools.pairwise(rungs), start=1):
                    saved = BYTES_PER_WEIGHT[before.dtype] - BYTES_PER_WEIGHT[after.dtype]
                    rate = max((costs[str(after)] - costs[str(before)]) / saved, steps[-1].cost_per_byte)
                    steps.append(_Step(rate, rung, layer, projection, after))
        return steps

    def _costs(self, layer: int) -> dict[str, dict[str, float]]:
        def estimate() -> dict[str, dict[str, float]]:
            probe = self._probes[layer]
            self._progress("Trying each layer's settings", layer, len(self._sites))
            with ttnn.numerics(self._numerics):
                return layer_costs(self._sites[layer], probe, self._mesh)

        return self._remember(f"layer {layer}", estimate)

    def _plan(self, count: int) -> Plan:
        layers: list[dict[str, Setting]] = [{} for _ in self._sites]
        for step in (*(step for step in self._ladders if not step.rung), *self._steps[:count]):
            layers[step.layer][step.projection] = step.setting
        return Plan(f"{count} steps down", self._identity, tuple(LayerPrecision(**each) for each in layers))

    def _kl(self, count: int, numerics: str) -> float:
        def measure() -> float:
            variant = Variant(self._plan(count), self._mesh)
            with ttnn.numerics(numerics):
                return evaluate(self._model, self._sites, self._passage, [variant], self._progress).results[0].kl

        return self._remember(f"{count} steps, {numerics}", measure)


def _best_fidelity(dtype: str, costs: dict[str, float]) -> Setting:
    best, *higher = (Setting(dtype, fidelity) for fidelity in CANDIDATES[dtype])
    for setting in higher:
        if costs[str(setting)] < _WORTH_MORE_PHASES * costs[str(best)]:
            best = setting
    return best
