"""Rows in which the chip chooses other entries than float32 would, as when a router sends a token to another expert.

Such an error is large, and would hide every rounding after it. So it is counted apart, and the ideal follows the chip.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshtwin.reports.compared_call import ComparedCall
from meshtwin.reports.golden import GoldenValues, Handle, decoded
from meshtwin.reports.places import Place, Stack, site_of
from meshtwin.text import counted

HEADING = "Changed choices. The ideal follows the chip's, so the errors leave them out; a PyTorch model differs more:"
_MOST_ROWS = 12


class Choice(NamedTuple):
    """Of one call, on the device where the most rows changed."""

    changed: int = 0
    tied: int = 0
    gap: float = 0.0
    rows: int = 0


@dataclass(frozen=True)
class ChangedChoice:
    """The calls of `topk` or `argmax` from one line."""

    file: str
    line: int
    op: str
    rows: int
    changed: int  # the rows in which an entry was left out whose ideal is better than that of a chosen one
    tied: int  # those of them in which the two were equal on the chip, so that its order of ties decided
    gap: float  # the largest difference between two such ideals

    def __str__(self) -> str:
        return (
            f"{self.changed:,} of {counted(self.rows, 'row')} chose otherwise than float32, {self.tied:,} of them in a "
            f"tie on the chip. In float32 the scores were up to {self.gap:.2g} apart."
        )


def follow(step: ComparedCall, results: Sequence[Handle], golden: GoldenValues) -> Choice | None:
    """None unless the op chooses. The ideal of the values that it returns becomes that of the entries that it chose."""
    rule = step.declaration.rule
    if rule is None or rule.name not in ("topk", "argmax"):
        return None
    given = rule.by_name(step.given, step.named)
    if given.get("indices_tensor") is not None:
        return None
    x, dim = given["input_tensor"], given.get("dim", -1 if rule.name == "topk" else None)
    sign, indices = 1 if given.get("largest", True) else -1, decoded(results[-1])
    done: dict[tuple[int, ...], tuple[Choice, torch.Tensor]] = {}
    values = {}
    for device in step.devices(results[-1]):
        parts = step.actual[x][device], step.ideal[x][device], indices[device]
        if (key := tuple(map(id, parts))) not in done:
            actual, ideal = (each.flatten() if dim is None else each.movedim(dim, -1) for each in parts[:2])
            chosen = parts[2].movedim(dim or 0, -1) if rule.name == "topk" else parts[2].reshape(*ideal.shape[:-1], 1)
            done[key] = _compared(sign * actual, sign * ideal, chosen), ideal.gather(-1, chosen).movedim(-1, dim or 0)
        values[device] = done[key][1]
    if rule.name == "topk" and values and step.actual[x] is not step.ideal[x]:
        golden.write(results[0], golden.read(results[0])[0], values)
    return max((choice for choice, _ in done.values()), default=Choice())


def _compared(actual: torch.Tensor, ideal: torch.Tensor, chosen: torch.Tensor) -> Choice:
    """Along the last dim, where the largest are the best. Ideals that are equal leave the choice free."""
    best, meant = ideal.topk(chosen.shape[-1])
    gaps = best[..., -1] - ideal.gather(-1, chosen).amin(-1)
    changed = gaps > 0
    tied = changed & (actual.gather(-1, meant).amin(-1) == actual.gather(-1, chosen).amin(-1))
    gap = float(gaps[changed].max().nan_to_num()) if changed.any() else 0.0
    return Choice(int(changed.sum()), int(tied.sum()), gap, changed.numel())


def by_line(calls: Iterable[tuple[str, Stack, Choice]]) -> list[ChangedChoice]:
    """The lines at which any choice changed, in the order of their first calls."""
    groups: dict[object, tuple[str, Place, list[Choice]]] = {}
    for op, stack, choice in calls:
        groups.setdefault((op, site_of(stack)), (op, stack[0], []))[2].append(choice)
    lines = []
    for op, place, choices in groups.values():
        changed, tied, gaps, rows = zip(*choices, strict=True)
        lines.append(ChangedChoice(place.file, place.line, op, sum(rows), sum(changed), sum(tied), max(gaps)))
    return [each for each in lines if each.changed]


def table(lines: Sequence[ChangedChoice]) -> str:
    rows = [f"  {Place(each.file, each.line, '')} {each.op}: {each}" for each in lines[:_MOST_ROWS]]
    return "\n".join([HEADING, *rows, *[f"  and {len(lines) - _MOST_ROWS} more"] * (len(lines) > _MOST_ROWS)])
