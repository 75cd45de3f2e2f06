"""An evaluation as a chart. Bars and bands are 95% confidence intervals."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshtwin.cli.charts import chart, plain
from meshtwin.cli.scores import label
from meshtwin.models.evaluate.scores import Score

_PART_COLOURS = "#bbbbbb", "#332288", "#88ccee", "#ddcc77", "#117733", "#aa4499"  # none is a variant's


def plot(scores: Sequence[Score], title: str, path: Path) -> None:
    whole = len(scores[0].parts) > 1
    with chart(path, title, panels=3 if scores[0].parts else 2, rows=1 + whole) as panels:
        _totals(panels[0], scores)
        if not scores[0].parts:
            _agreement(panels[1], scores)
        elif whole:
            _shares(panels[1], scores)
            _growth(panels[2], scores)
            _errors(panels[3], scores, "attention", "attention alone")
            _errors(panels[4], scores, "mlp", "the MLP alone")
            _drift(panels[5], scores, "the layer's output")
        else:
            _errors(panels[1], scores, "mlp", "the MLP alone")
            _drift(panels[2], scores, "the MLP's output")
        handles = panels[-1].lines if scores[0].parts else panels[0].patches
        names = [plain(label(each)) for each in scores]
        panels[0].figure.legend(handles, names, loc="outside lower center", ncols=min(4, len(scores)), frameon=False)


def _bars(axes: Any, scores: Sequence[Score], values: list[tuple[float, float]], xlabel: str, style: str) -> None:
    for index, (value, margin) in enumerate(values):
        axes.bar_label(axes.barh(index, value, xerr=margin, color=f"C{index}"), [f"{value:{style}}"], padding=2)
    _name_rows(axes, scores, xlabel)
    axes.margins(x=0.3)
    axes.locator_params(axis="x", nbins=4)


def _name_rows(axes: Any, scores: Sequence[Score], xlabel: str) -> None:
    axes.set_yticks(range(len(scores)), [plain(label(each)) for each in scores])
    axes.set(xlabel=xlabel)
    axes.invert_yaxis()


def _totals(axes: Any, scores: Sequence[Score]) -> None:
    _bars(axes, scores, [(each.kl, each.kl_margin) for each in scores], "KL from float32 (nats per token)", ".4f")


def _agreement(axes: Any, scores: Sequence[Score]) -> None:
    values = [(each.top1_agreement, each.top1_agreement_margin) for each in scores]
    _bars(axes, scores, values, "agreement on the likeliest token", ".1%")


def _shares(axes: Any, scores: Sequence[Score]) -> None:
    """Shares below zero stack to the left."""
    ends = [[0.0, 0.0] for _ in scores]
    for part, colour in zip(scores[0].parts, _PART_COLOURS, strict=True):
        shares = [each.parts[part].kl_share or 0.0 for each in scores]
        starts = [end[share < 0] for end, share in zip(ends, shares, strict=True)]
        axes.barh(range(len(scores)), shares, left=starts, color=colour, label=part)
        for end, share in zip(ends, shares, strict=True):
            end[share < 0] += share
    _name_rows(axes, scores, "share of the KL, by part")
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")


def _growth(axes: Any, scores: Sequence[Score]) -> None:
    shares = ([sum(part.kl_share or 0.0 for part in layer.values()) for layer in each.layers] for each in scores)
    lines = [[(share, 0.0) for share in itertools.accumulate(each)] for each in shares]
    _lines(axes, scores, lines, "share of the KL, from the layers so far")


def _errors(axes: Any, scores: Sequence[Score], part: str, what: str) -> None:
    lines = [[(layer[part].error, layer[part].error_margin) for layer in each.layers] for each in scores]
    _lines(axes, scores, lines, f"relative error of {what}")


def _drift(axes: Any, scores: Sequence[Score], what: str) -> None:
    lines = [list(zip(each.accumulated_error, each.accumulated_error_margin, strict=True)) for each in scores]
    _lines(axes, scores, lines, f"relative error of {what},\nwith that of earlier layers")


def _lines(axes: Any, scores: Sequence[Score], lines: list[list[tuple[float, float]]], ylabel: str) -> None:
    for index, (score, line) in enumerate(zip(scores, lines, strict=True)):
        axes.plot([value for value, _ in line], color=f"C{index}", linestyle=":" if score.mesh == "stand-in" else "-")
        edges = ([value + side * margin for value, margin in line] for side in (-1, 1))
        axes.fill_between(range(len(line)), *edges, color=f"C{index}", alpha=0.25, linewidth=0)
    axes.set(xlabel="layer", ylabel=ylabel, ylim=(min(0, axes.dataLim.y0), None))
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
