"""A model whose MLPs alone are computed in another way, one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.weights import MLPWeights
from meshtwin.models.evaluate.under_test import Finding, Outcome, Tick, check_logits, row_errors
from meshtwin.models.mesh import placed, with_rounded_weights
from meshtwin.models.mlps.sites import swapped
from meshtwin.models.precision.costs import mlp_sizes
from meshtwin.models.precision.plan import Plan, Precision, identify
from meshtwin.models.precision.presets import LayerPrecision


class _Reference(NamedTuple):
    window: torch.Tensor
    logits: torch.Tensor
    outputs: list[torch.Tensor]  # of the MLPs


class MLPsAlone:
    tokens_at_once = 1  # no weights stay on the mesh, so there is nothing to gain from more than a window

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.check_finite()
        self.checkpoint, self.sites = checkpoint, checkpoint.dense_sites
        self.identity = identify(checkpoint.name, self.sites)
        self.sizes = [mlp_sizes(self.identity.dim, self.identity.hidden_dim)] * len(self.sites)

    @cached_property
    def model(self) -> Any:
        return self.checkpoint.load_model()

    def plan(self, precision: Precision, chip: str) -> Plan:
        return precision.plan_for(self.identity, chip)

    def check_fit(self, plan: Plan, mesh: ttnn.MeshDevice) -> None:
        """The mesh holds one MLP at a time."""

    def predict(self, window: torch.Tensor, mlp: Callable[[int, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The logits for each token of the window but the first, with `mlp(layer, x)` in place of the MLPs."""
        with swapped(self.model, self.sites, [partial(mlp, layer) for layer in range(len(self.sites))]):
            return self.model(window[None, :-1], use_cache=False).logits[0]

    def references(self, windows: Sequence[torch.Tensor], by_part: bool, tick: Tick) -> list[_Reference]:
        def in_float32(outputs: list[torch.Tensor], layer: int, x: torch.Tensor) -> torch.Tensor:
            tick()
            outputs.append(self.sites[layer].read()(x))
            return outputs[-1]

        references = []
        for window in windows:
            outputs: list[torch.Tensor] = []
            references.append(_Reference(window, self.predict(window, partial(in_float32, outputs)), outputs))
            check_logits(self.model, references[-1].logits)
        return references

    @contextmanager
    def running(
        self, plan: Plan, mesh: ttnn.MeshDevice | None, by_part: bool, tick: Tick
    ) -> Iterator[Callable[[_Reference], Outcome]]:
        def run(reference: _Reference) -> Outcome:
            findings, drift = [], []

            def in_variant(layer: int, x: torch.Tensor) -> torch.Tensor:
                tick()
                mlp = self.sites[layer].read()
                out = _compute(mlp, x, mesh, plan.layers[layer])
                if by_part:
                    findings.append(Finding(layer, "mlp", row_errors(out, mlp(x))))
                    drift.append(row_errors(out, reference.outputs[layer]))
                return out

            return Outcome(self.predict(reference.window, in_variant), reference.logits, findings, drift)

        yield run


def _compute(mlp: MLPWeights, x: torch.Tensor, mesh: ttnn.MeshDevice | None, precision: LayerPrecision) -> torch.Tensor:
    """The weights are rounded for this call alone, so that one layer at a time is in memory."""
    if mesh is None:
        return with_rounded_weights(mlp, precision)(x)
    with placed(mlp, mesh, precision) as layer:
        return layer.run_torch(x)
