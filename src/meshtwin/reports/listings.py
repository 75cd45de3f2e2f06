"""The program's source files, with what the page says beside each line."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.reports.accuracy import ComparedLine
from meshtwin.reports.places import Place
from meshtwin.text import printable

_MOST_FILES = 40
_CONTEXT = 5  # lines that stay open around one that has an error
_SHORTEST_FOLD = 10


class Row(NamedTuple):
    number: int
    text: str
    own: ComparedLine | None  # the worst op that the line calls itself
    below: tuple[float, str] | None  # the worst own error in what it calls, and that op


class Listing(NamedTuple):
    file: str
    name: str
    error: float
    stretches: list[tuple[bool, list[Row]]]  # whether each is folded


def listings(lines: Sequence[ComparedLine]) -> list[Listing]:
    """The user's files before meshtwin's, and of each kind the worst first."""
    own: dict[str, dict[int, ComparedLine]] = {}
    below: dict[str, dict[int, tuple[float, str]]] = {}
    for line in lines:
        own.setdefault(line.file, {}).setdefault(line.line, line)
        worst = {call.callers: call.own_error for call in sorted(line.calls, key=lambda each: each.own_error)}
        for callers, error in worst.items():
            for file, _, number in (each.rpartition(":") for each in callers):
                marks = below.setdefault(file, {})
                marks[int(number)] = max(marks.get(int(number), (0.0, "")), (error, line.op))
    found = [_listing(file, own.get(file, {}), below.get(file, {})) for file in own | below]
    readable = [each for each in found if each.stretches]
    return sorted(readable, key=lambda each: (Place(each.file, 0, "").in_layer, -each.error))[:_MOST_FILES]


def _listing(file: str, own: dict[int, ComparedLine], below: dict[int, tuple[float, str]]) -> Listing:
    rows = [
        Row(number, printable(text.rstrip().expandtabs(4)), own.get(number), below.get(number))
        for number, text in enumerate(linecache.getlines(file), 1)
    ]
    marked = [row.number for row in rows if (row.own and row.own.own_error) or (row.below and row.below[0])]
    near = {number + step for number in marked for step in range(-_CONTEXT, _CONTEXT + 1)}
    runs = [(is_far, list(run)) for is_far, run in itertools.groupby(rows, lambda row: row.number not in near)]
    error = max([*(each.own_error for each in own.values()), *(error for error, _ in below.values())])
    stretches = [(is_far and len(run) >= _SHORTEST_FOLD, run) for is_far, run in runs]
    return Listing(file, Place(file, 0, "").short_file, error, stretches)
