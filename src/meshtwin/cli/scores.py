"""An evaluation as tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from meshtwin.cli.display import megabytes, print_table, say
from meshtwin.models.evaluate.scores import Evaluation, PartScore, Score

MARGINS = "± gives 95% confidence intervals. Phases are the matrix unit's, in the weights' matmuls for 32 tokens."
_BY_LAYER = "attention", "mlp"  # the norms and sums are alike in every layer


def label(score: Score) -> str:
    return f"{score.precision} ({_where(score)})"


def print_scores(evaluation: Evaluation, on_mesh: str) -> None:
    def costs(score: Score) -> list[str]:
        cache = [f"{score.cache_bytes_per_token / 1e3:.3g}"] * (on_mesh == "all")
        return [megabytes(score.weight_bytes), *cache, f"{score.phases:,}"]

    sizes = ["weights MB", "cache kB/token", "phases"] if on_mesh == "all" else ["MLP MB", "phases"]
    rows = [
        [
            *(each.precision, _where(each), *costs(each), f"{each.perplexity:.3f}"),
            _spread(each.extra_surprise, each.extra_surprise_margin, ".4f"),
            _spread(each.kl, each.kl_margin, ".5f"),
            _spread(each.top1_agreement, each.top1_agreement_margin, ".1%"),
            _spread(each.top5_agreement, each.top5_agreement_margin, ".1%"),
        ]
        for each in evaluation.results
    ]
    baseline = ["float32", "", *[""] * len(sizes), f"{evaluation.float32_perplexity:.3f}", "", "", "", ""]
    headings = ["precision", "mesh", *sizes, "perplexity", "log of its rise", "KL", "top-1", "top-5"]
    print_table(headings, [baseline, *rows], text_columns=2)


def print_parts(evaluation: Evaluation) -> None:
    scores, labels = evaluation.results, [label(each) for each in evaluation.results]

    def error(part: PartScore) -> str:
        return _spread(part.error, part.error_margin, ".2%")

    def share(part: PartScore) -> str:
        return _spread(part.kl_share, part.kl_share_margin, ".1%")

    def by_part(title: str, show: Callable[[PartScore], str]) -> None:
        say("", title, "")
        print_table(
            ["part", *labels], ([part, *(show(each.parts[part]) for each in scores)] for part in scores[0].parts)
        )

    if len(scores[0].parts) > 1:
        by_part("The share of the KL that each part causes", share)
        by_part("Relative error of each part. Attention includes the KV cache, and residual is the sums.", error)
    rows = (
        [str(layer), part, *(error(each.layers[layer][part]) for each in scores)]
        for part in _BY_LAYER
        for layer in range(len(scores[0].layers))
        if part in scores[0].parts
    )
    say("", "Relative error of each layer's parts, against float32 on the same input", "")
    print_table(["layer", "part", *labels], rows, text_columns=2)
    if scores[0].rerouted:
        _print_routing(scores, labels)


def _print_routing(scores: Sequence[Score], labels: Sequence[str]) -> None:
    def cells(layer: int) -> Iterator[str]:
        for each in scores:
            yield _spread(each.rerouted[layer], each.rerouted_margin[layer], ".1%")
            yield _spread(each.layers[layer]["routing"].kl_share, each.layers[layer]["routing"].kl_share_margin, ".1%")

    say(
        "",
        "The tokens that go to other experts than in float32's own run, and the share of the KL that this causes",
        "",
    )
    headings = [heading for each in labels for heading in (each, "KL share")]
    print_table(["layer", *headings], ([str(layer), *cells(layer)] for layer in scores[0].rerouted))


def _where(score: Score) -> str:
    return score.mesh if score.machine is None else f"{score.machine} {score.mesh}"


def _spread(value: float | None, margin: float | None, style: str) -> str:
    return f"{value:{style}}" if margin is None or math.isnan(margin) else f"{value:{style}} ±{margin:{style}}"
