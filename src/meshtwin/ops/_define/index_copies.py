"""Reading positions and page tables that have a copy on each core. The first copy stands for all."""

from __future__ import annotations

from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Finding
from meshtwin.programs.values import Stored, Value, equal, fold, select
from meshtwin.spec import HazardWarning


def first_copy(x: Stored, copies: int) -> Stored:
    return x if copies == 1 else x.reshape((x.shape[0] // copies, x.shape[1]))


def unequal_copies(name: str, x: Stored, copies: int) -> list[Finding]:
    if copies == 1:
        return []
    first = first_copy(x, copies)

    def last_unequal(found: Value, turn: Affine) -> Value:
        start = turn.plus(1).times(first.shape[0])
        is_same = equal(first, x.window(0, start, first.shape[0]))
        return select(is_same, found, x.position(0).window(0, start, first.shape[0]))

    row = fold(copies - 1, 0, first.shape, last_unequal)
    message = (
        f"each core reads its own copy of {name}, and [{{value}}, {{column}}] differs from [{{row}}, {{column}}], so "
        "the chip's cores disagree. Here all read the first copy; repeat the same rows for each core"
    )
    return [Finding(~equal(row, 0), row, message, HazardWarning)]
