"""How far a model's predictions move from float32's when it, or its MLPs, are computed in another way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.models.evaluate.blame import PARTS
from meshtwin.models.evaluate.intervals import Estimate, Sums
from meshtwin.models.evaluate.text import Passage
from meshtwin.models.evaluate.under_test import ModelUnderTest, Outcome, divergences
from meshtwin.models.mesh import opened
from meshtwin.models.precision.costs import cost_of
from meshtwin.models.precision.plan import Plan, chip_of
from meshtwin.models.progress import Progress

_ENOUGH_TOKENS = 2000
_WIDEST_MARGIN = 0.2  # of a KL, as a share of it


class Place(NamedTuple):
    shape: tuple[int, int]
    machine: str  # "auto" lets the shape choose

    @property
    def mesh(self) -> str:
        return "x".join(map(str, self.shape))

    @contextmanager
    def opened(self) -> Iterator[ttnn.MeshDevice]:
        with ttnn.machine(self.machine), opened(self.shape) as mesh:
            yield mesh

    def chip(self) -> str:
        with self.opened() as mesh:
            return chip_of(mesh)


class Variant(NamedTuple):
    """A plan in a place or, without one, the usual stand-in: its rounded weights, multiplied in float32."""

    plan: Plan
    place: Place | None

    @property
    def mesh(self) -> str:
        return "stand-in" if self.place is None else self.place.mesh


@dataclass(frozen=True)
class PartScore:
    """Here and in `Score`, a margin is half the width of a 95% confidence interval."""

    error: float  # relative, against float32 on the same input: the mean over tokens
    error_margin: float
    kl_share: float | None  # None when only the MLPs run on the mesh
    kl_share_margin: float | None


@dataclass(frozen=True)
class Score:
    precision: str
    mesh: str
    machine: str | None  # if one was named
    chip: str | None
    weight_bytes: int
    cache_bytes_per_token: int
    phases: int
    perplexity: float
    extra_surprise: float  # the logarithm of the perplexity's ratio to float32's
    extra_surprise_margin: float
    kl: float  # KL(float32 || variant) in nats, the mean over predictions
    kl_margin: float
    top1_agreement: float  # how often both like the same token best
    top1_agreement_margin: float
    top5_agreement: float  # the share of float32's five best tokens that are among the variant's five best
    top5_agreement_margin: float
    layer_error: list[float]  # of each MLP's output, against float32 on the same input
    accumulated_error: list[float]  # against float32's own run: of each layer's output, or its MLP's if only those ran
    accumulated_error_margin: list[float]
    parts: dict[str, PartScore]
    layers: list[dict[str, PartScore]]
    kl_explained: float | None  # what the parts add up to, as a share of the KL, before their shares are scaled to 1
    rerouted: dict[int, float]  # by layer with experts: the share of tokens that go to others than in float32's own run
    rerouted_margin: dict[int, float]


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    context: int
    float32_perplexity: float
    results: list[Score]
    notice: str | None  # if the text is too short to trust


def check_fit(under_test: ModelUnderTest, variant: Variant) -> None:
    if variant.place is not None:
        with variant.place.opened() as mesh:
            under_test.check_fit(variant.plan, mesh)


def fits(under_test: ModelUnderTest, variant: Variant) -> bool:
    try:
        check_fit(under_test, variant)
    except ValueError:
        return False
    return True


@torch.no_grad()
def evaluate(
    under_test: ModelUnderTest, passage: Passage, variants: Sequence[Variant], progress: Progress, by_part: bool = False
) -> Evaluation:
    for variant in variants:
        check_fit(under_test, variant)
    windows, layers = passage.windows(), under_test.checkpoint.layers
    tallies = [_Tally(passage.predictions) for _ in variants]
    steps, total = itertools.count(), len(windows) * (1 + len(variants)) * layers

    def tick(task: str) -> None:
        progress(task, min(next(steps), total - 1), total)

    at_once = max(1, under_test.tokens_at_once // passage.context)
    for first in range(0, len(windows), at_once):
        batch = windows[first : first + at_once]
        references = under_test.references(batch, by_part, partial(tick, "Running float32"))
        for variant, tally in zip(variants, tallies, strict=True):
            task = partial(tick, f"Running {variant.plan.name} ({variant.mesh})")
            place = nullcontext() if variant.place is None else variant.place.opened()
            with place as mesh, under_test.running(variant.plan, mesh, by_part, task) as run:
                for window, reference in zip(batch, references, strict=True):
                    tally.add(run(reference), window[1:])
    scores = [tally.score(under_test, variant) for variant, tally in zip(variants, tallies, strict=True)]
    float32 = _perplexity(tallies[0].mean("float32 surprise"))
    return Evaluation(passage.predictions, passage.context, float32, scores, _notice(passage.predictions, scores))


class _Tally:
    """One variant's sums over all the predictions so far."""

    def __init__(self, tokens: int) -> None:
        self._sums, self._seen = Sums(tokens), 0

    def add(self, outcome: Outcome, targets: torch.Tensor) -> None:
        def add(name: object, values: torch.Tensor) -> None:
            self._sums.add(name, self._seen, values)

        both, ones = (outcome.logits, outcome.expected), torch.ones(len(targets))
        surprise, float32 = (torch.nn.functional.cross_entropy(each, targets, reduction="none") for each in both)
        add("tokens", ones)
        add("surprise", surprise)
        add("float32 surprise", float32)
        add("extra surprise", surprise - float32)
        add("kl", divergences(*both))
        ours, theirs = (logits.topk(min(5, logits.shape[-1])).indices for logits in both)
        for best in (1, 5):
            add(f"top {best}", (ours[:, :best, None] == theirs[:, None, :best]).sum((1, 2)).double() / best)
        for index, errors in enumerate(outcome.drift):
            add(("drift", index), errors)
        for layer, part, errors, blame, rerouted in outcome.findings:
            if rerouted is not None:
                add(("rerouted", layer), rerouted.double())
            for scope in {layer, None}:
                add(("tokens", part, scope), ones)
                add(("error", part, scope), errors)
                if blame is not None:
                    add(("blame", part, scope), blame)
            if blame is not None:
                add("blame", blame)
        self._seen += len(targets)

    def mean(self, name: object) -> Estimate:
        return self._sums.ratio(name, "tokens")

    def score(self, under_test: ModelUnderTest, variant: Variant) -> Score:
        place, indices = (
            variant.place,
            [each for each in range(len(variant.plan.layers)) if ("drift", each) in self._sums],
        )
        layers, drift = [self._parts(each) for each in indices], [self.mean(("drift", each)) for each in indices]
        rerouted = {each: self.mean(("rerouted", each)) for each in indices if ("rerouted", each) in self._sums}
        return Score(
            variant.plan.name,
            variant.mesh,
            None if place is None or place.machine == "auto" else place.machine,
            None if place is None else place.chip(),
            *cost_of(variant.plan, under_test.sizes),
            _perplexity(self.mean("surprise")),
            *self.mean("extra surprise"),
            *self.mean("kl"),
            *self.mean("top 1"),
            *self.mean("top 5"),
            layer_error=[each["mlp"].error for each in layers],
            accumulated_error=[each.value for each in drift],
            accumulated_error_margin=[each.margin for each in drift],
            parts=self._parts(None),
            layers=layers,
            kl_explained=self._sums.ratio("blame", "kl").value if "blame" in self._sums else None,
            rerouted={layer: each.value for layer, each in rerouted.items()},
            rerouted_margin={layer: each.margin for layer, each in rerouted.items()},
        )

    def _parts(self, layer: int | None) -> dict[str, PartScore]:
        sums, parts = self._sums, {}
        for part in (each for each in PARTS if ("error", each, layer) in sums):
            error = sums.ratio(("error", part, layer), ("tokens", part, layer))
            share = sums.ratio(("blame", part, layer), "blame") if "blame" in sums else (None, None)
            parts[part] = PartScore(*error, *share)
        return parts


def _perplexity(surprise: Estimate) -> float:
    return float(torch.tensor(surprise.value, dtype=torch.float64).exp())  # math.exp raises where this gives inf


def _notice(tokens: int, scores: Sequence[Score]) -> str | None:
    advice = "Give a longer one with --text-file."
    if tokens < _ENOUGH_TOKENS:
        return f"The text is too short to trust: it has {tokens} tokens, and should have {_ENOUGH_TOKENS}. {advice}"
    if vague := [each for each in scores if each.kl_margin > _WIDEST_MARGIN * each.kl]:
        known = (
            f"the KL of {vague[0].precision} ({vague[0].mesh}) is known only to ±{vague[0].kl_margin / vague[0].kl:.0%}"
        )
        return f"The text is too short to trust: {known}. {advice}"
    return None
