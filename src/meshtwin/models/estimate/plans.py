"""How long a token would take on silicon under a precision plan, for `tune`. All times are estimates, in seconds."""

from __future__ import annotations

from collections.abc import Iterable

import torch

import meshtwin as ttnn
from meshtwin.models.checkpoint.config_only import ConfigOnly
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.estimate import passes
from meshtwin.models.estimate.whole import HOST_SECONDS, UNFIT
from meshtwin.models.evaluate.scores import Place
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.mesh import placed
from meshtwin.models.precision.plan import Plan
from meshtwin.models.precision.presets import LayerPrecision


class PlanTimes:
    """One user decodes, with `cache_tokens` in the cache, or as many as the model allows."""

    def __init__(self, checkpoint: Checkpoint, place: Place, cache_tokens: int) -> None:
        self._model, self._place, self._cache_tokens = ConfigOnly(checkpoint), place, cache_tokens
        self.unknown: set[str] = set()  # the ops whose time is missing

    @property
    def context(self) -> int:
        return min(self._cache_tokens, Architecture.of(self._model).max_context)

    def token(self, plan: Plan) -> float | None:
        """Of a plan for the MLPs alone, their time. None if the mesh refuses the plan."""
        try:
            if plan.head is None:
                return sum(self.of_groups(plan, [(at, plan) for at in range(len(plan.layers))]))
            with (
                passes.dry_mesh(self._place) as mesh,
                passes.placed(self._model, mesh, plan.whole, 1, self.context) as decoder,
            ):
                found = passes.decode(decoder.transformer, self.context - 1)
        except UNFIT:
            return None
        self.unknown |= found.unknown
        return sum(found.seconds.values()) + HOST_SECONDS

    def of_groups(self, smallest: Plan, trials: Iterable[tuple[int, Plan]]) -> list[float]:
        """The time of each trial's layer, or after the last layer the head's. Elsewhere its plan is `smallest`."""
        with passes.dry_mesh(self._place) as mesh:
            if smallest.head is None:
                return [self._mlp(mesh, layer, plan.layers[layer]) for layer, plan in trials]
            with passes.placed(self._model, mesh, smallest.whole, 1, self.context) as decoder:
                seconds = []
                for layer, plan in trials:
                    decoder.set_precision(plan.whole)
                    seconds.append(passes.decode_alone(decoder.transformer, self.context - 1, layer))
                return seconds

    def _mlp(self, mesh: ttnn.MeshDevice, layer: int, precision: LayerPrecision) -> float:
        mlp = self._model.dense_sites[layer].read()
        with placed(mlp, mesh, precision) as built, ttnn.estimate_time(host_us=0) as estimate:
            built.run_torch(torch.empty(1, mlp.dim, device="meta"))
        return estimate.seconds
