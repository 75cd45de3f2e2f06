"""An evaluation as tables and as a plot."""

from __future__ import annotations

from pathlib import Path

from meshtwin.cli.charts import chart, plain
from meshtwin.cli.display import megabytes, print_table
from meshtwin.models.evaluate import Evaluation, Score


def print_scores(evaluation: Evaluation) -> None:
    rows = [
        [
            *(each.precision, each.mesh, megabytes(each.weight_bytes), f"{each.perplexity:.3f}", f"{each.kl:.5f}"),
            *(f"{each.top1_agreement:.1%}", f"{each.top5_agreement:.1%}"),
        ]
        for each in evaluation.results
    ]
    baseline = ["float32", "", "", f"{evaluation.float32_perplexity:.3f}", "", "", ""]
    print_table(
        ["precision", "mesh", "MLP MB", "perplexity", "KL", "top-1", "top-5"], [baseline, *rows], text_columns=2
    )


def print_layer_errors(evaluation: Evaluation) -> None:
    by_layer = zip(*(each.layer_error for each in evaluation.results), strict=True)
    rows = ([str(layer), *(f"{error:.2%}" for error in errors)] for layer, errors in enumerate(by_layer))
    print_table(["layer", *map(_label, evaluation.results)], rows)


def plot(evaluation: Evaluation, title: str, path: Path) -> None:
    with chart(path, title, panels=3) as (overall, own, accumulated):
        for index, each in enumerate(evaluation.results):
            style = {"color": f"C{index}", "linestyle": ":" if each.mesh == "stand-in" else "-"}
            overall.bar_label(overall.barh(index, each.kl, color=style["color"]), fmt="%.4f", padding=2)
            own.plot(each.layer_error, **style)
            accumulated.plot(each.accumulated_error, **style)
        overall.set_yticks(range(len(evaluation.results)), [plain(_label(each)) for each in evaluation.results])
        overall.set(xlabel="KL from float32 (nats per token)")
        overall.invert_yaxis()
        overall.margins(x=0.25)
        overall.locator_params(axis="x", nbins=4)
        own.set(xlabel="layer", ylabel="relative error of the MLP alone", ylim=(0, None))
        accumulated.set(xlabel="layer", ylabel="relative error, with that of earlier layers", ylim=(0, None))


def _label(score: Score) -> str:
    return f"{score.precision} ({score.mesh})"
