"""The calls of the ops on heads. They have any number of results, and may read the padding rows of any operand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.programs.moves import Tiles
from meshtwin.programs.values import Stored
from meshtwin.rules.destination import check_destination
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, check_place, common_devices, present
from meshtwin.runtime.padding import ragged_height
from meshtwin.spec import TensorSpec


class Recipe(NamedTuple):
    """Functions, each followed by its options. Equal recipes are lowered once."""

    writes: tuple[Any, ...]  # of the number of the first row, the places and the operands' Tiles
    before: tuple[Any, ...] = ()  # of the builder and those Tiles. It may launch, and gives the Tiles to go on with
    # The results' padding rows are what the recipe makes of those of so many operands. Zeros must stay zeros.
    carried: int = 0
    shows_padding: bool = False  # whether the padding rows that it reads become values
    operands: tuple[int, ...] = ()  # if it takes only these of the call's, for one result


def tiled(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    *recipes: Recipe,
    into: Sequence[Operand | None] = (),
    listed: Sequence[int] = (),
    **more: Any,
) -> Call:
    """One recipe for all results, or one for each. Several results come as a tuple."""
    for spec, each in zip(specs, into, strict=False):
        if each is not None:
            check_place(each.name, each, reads[0].place, common_devices(*reads))
            check_destination(each.name, each.spec, spec)
    taken, builder = present(*into), _launches(recipes, tuple(each.spec for each in reads), tuple(specs))
    apart = [(each, other) for at, each in enumerate(taken) for other in (*reads, *taken[:at])]
    return call_of(op, reads, specs, builder.given(listed), into, apart=apart, returned=tuple, **more)


@lru_cache(maxsize=1024)
def _launches(recipes: Sequence[Recipe], reads: Sequence[TensorSpec], results: Sequence[TensorSpec]) -> Builder:
    builder = Builder(reads, results)
    for number, recipe in enumerate(recipes):
        taken = recipe.operands or range(len(reads))
        places = builder.results[number : number + 1] if recipe.operands else builder.results
        inputs, height = [builder.tiles(builder.inputs[each]) for each in taken], ragged_height(reads[taken[0]])
        _launch(builder, recipe, 0, places, inputs, recipe.shows_padding)
        carried = recipe.carried if height and any(map(ragged_height, results)) else 0
        with builder.carrying(places, [each.own for each in inputs[:carried]]):
            if carried:
                rows = [Tiles(each.padding, each.padding) for each in inputs[:carried]]
                _launch(builder, recipe, height, [*map(builder.padding, places)], [*rows, *inputs[carried:]], False)
    return builder


def _launch(
    builder: Builder, recipe: Recipe, first: int, places: Sequence[Stored], inputs: Sequence[Tiles], shows: bool
) -> None:
    if recipe.before:
        inputs = recipe.before[0](builder, inputs, *recipe.before[1:])
    builder.run(*recipe.writes[0](first, places, inputs, *recipe.writes[1:]), shows_padding=shows)
