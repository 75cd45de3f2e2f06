"""Values of which each follows from the one before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder
from meshtwin.programs.lowering import InTurn, Write
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.values import Stored, Value, Word, equal, select


def running(
    builder: Builder,
    step: Callable[..., Value],
    terms: Sequence[Value],
    dim: int,
    initial: Word = 0,
    backwards: bool = False,
) -> Value:
    """`step(the value before, *the terms)` at each place along `dim`, from `initial`."""
    dim %= len(terms[0].shape)
    turned = [with_dim_at(each.expand((1, *each.shape)), dim + 1, 0) for each in terms]
    totals: Stored = builder.scratch(turned[0].shape, Format.F32)
    count = totals.shape[0]

    def take(turn: Affine) -> list[Write]:
        now = turn.times(-1).plus(count - 1) if backwards else turn
        is_first = equal(totals.position(0).window(0, turn), 0)
        before = select(is_first, initial, totals.window(0, now.plus(1 if backwards else -1)))
        return [Write(totals.window(0, now), step(before, *(each.window(0, now) for each in turned)))]

    builder.run(InTurn(count, take))
    return with_dim_at(totals, 0, dim + 1).squeeze(0)
