"""How far a model's predictions move from float32's when its MLPs are computed in another way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.models.mesh import mesh_name, placed, with_rounded_weights
from meshtwin.models.plan import Plan
from meshtwin.models.precision import LayerPrecision
from meshtwin.models.progress import Progress
from meshtwin.models.sites import Site, model_name, swapped
from meshtwin.models.text import Passage
from meshtwin.models.weights import MLPWeights

_ROWS_AT_ONCE = 32  # of logits, which are compared in float64


class Variant(NamedTuple):
    """A plan on a mesh or, without one, the usual stand-in: its rounded weights, multiplied in float32."""

    plan: Plan
    mesh: ttnn.MeshDevice | None

    @property
    def where(self) -> str:
        return "stand-in" if self.mesh is None else mesh_name(self.mesh)


@dataclass(frozen=True)
class Score:
    precision: str
    mesh: str
    weight_bytes: int
    perplexity: float
    kl: float  # KL(float32 || variant) in nats, the mean over predictions
    top1_agreement: float  # how often both like the same token best
    top5_agreement: float  # the share of float32's five best tokens that are among the variant's five best
    layer_error: list[float]  # of each MLP's output, against float32 on the same input
    accumulated_error: list[float]  # the same against the float32 model's own run


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    context: int
    float32_perplexity: float
    results: list[Score]


def compute(mlp: MLPWeights, x: torch.Tensor, mesh: ttnn.MeshDevice | None, precision: LayerPrecision) -> torch.Tensor:
    """The weights are rounded for this call alone, so that one layer at a time is in memory."""
    if mesh is None:
        return with_rounded_weights(mlp, precision)(x)
    with placed(mlp, mesh, precision) as layer:
        return layer.run_torch(x)


def predict(
    model: Any, sites: Sequence[Site], window: torch.Tensor, mlp: Callable[[int, torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """The logits for each token of the window but the first, with `mlp(layer, x)` in place of the model's MLPs."""
    with swapped(model, sites, [partial(mlp, layer) for layer in range(len(sites))]):
        return model(window[None, :-1], use_cache=False).logits[0]


def check_logits(model: Any, logits: torch.Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            f"{model_name(model)} predicts NaN or infinity in plain float32, so there is nothing to compare with; "
            "check its weights and its config.json"
        )


@torch.no_grad()
def evaluate(
    model: Any, sites: Sequence[Site], passage: Passage, variants: Sequence[Variant], progress: Progress
) -> Evaluation:
    windows = passage.windows()
    tallies = [_Tally(variant, sites) for variant in variants]
    steps = iter(range(total := len(windows) * (1 + len(variants)) * len(sites)))
    outputs: dict[int, torch.Tensor] = {}
    surprise = 0.0

    def in_float32(layer: int, x: torch.Tensor) -> torch.Tensor:
        progress("Running float32", next(steps, total), total)
        outputs[layer] = sites[layer].read()(x)
        return outputs[layer]

    def in_variant(tally: _Tally, layer: int, x: torch.Tensor) -> torch.Tensor:
        progress(f"Running {tally.variant.plan.name} ({tally.variant.where})", next(steps, total), total)
        return tally.run_layer(layer, x, outputs[layer])

    for window in windows:
        expected = predict(model, sites, window, in_float32)
        check_logits(model, expected)
        surprise += _surprise(expected, window[1:])
        for tally in tallies:
            tally.compare(predict(model, sites, window, partial(in_variant, tally)), expected, window[1:])
    count = passage.predictions
    return Evaluation(count, passage.context, _perplexity(surprise, count), [each.score(count) for each in tallies])


class _Tally:
    """One variant's sums over all the predictions so far."""

    def __init__(self, variant: Variant, sites: Sequence[Site]) -> None:
        self.variant, self._sites = variant, sites
        self._surprise = self._kl = 0.0
        self._shared: Counter[int] = Counter()
        self._errors = torch.zeros(2, len(sites), dtype=torch.float64)

    def run_layer(self, layer: int, x: torch.Tensor, in_float32_run: torch.Tensor) -> torch.Tensor:
        mlp = self._sites[layer].read()
        out = compute(mlp, x, self.variant.mesh, self.variant.plan.layers[layer])
        self._errors[:, layer] += torch.stack([_row_errors(out, mlp(x)), _row_errors(out, in_float32_run)])
        return out

    def compare(self, actual: torch.Tensor, expected: torch.Tensor, targets: torch.Tensor) -> None:
        self._surprise += _surprise(actual, targets)
        for ours, theirs in zip(actual.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True):
            log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
            self._kl += float((log_p.exp() * (log_p - log_q)).sum())
        ours, theirs = (logits.topk(min(5, logits.shape[-1])).indices for logits in (actual, expected))
        for best in (1, 5):
            self._shared[best] += int((ours[:, :best, None] == theirs[:, None, :best]).sum())

    def score(self, count: int) -> Score:
        plan = self.variant.plan
        top1, top5 = (self._shared[best] / (best * count) for best in (1, 5))
        perplexity, errors = _perplexity(self._surprise, count), (self._errors / count).tolist()
        return Score(
            plan.name, self.variant.where, plan.weight_bytes, perplexity, self._kl / count, top1, top5, *errors
        )


def _row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The sum of each token's relative error. One norm over all rows would show only the few huge ones."""
    difference = (actual - expected).norm(dim=-1)
    return torch.where(difference == 0, 0, difference / expected.norm(dim=-1)).double().sum()


def _surprise(logits: torch.Tensor, targets: torch.Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits, targets, reduction="none").double().sum())


def _perplexity(surprise: float, count: int) -> float:
    return float(torch.tensor(surprise / count, dtype=torch.float64).exp())  # math.exp raises where this gives inf
