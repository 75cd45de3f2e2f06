"""Calls with any number of results, whose programs may read the padding rows of any operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from meshtwin.backends.formats import Geometry, Packed, format_of
from meshtwin.backends.program import Access, Affine, Program
from meshtwin.backends.protocol import Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops.transformer.programs.heads import Tiles
from meshtwin.programs.lowering import lower
from meshtwin.programs.values import Array, Stored
from meshtwin.rules.destination import check_destination
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, check_place, common_devices, operand
from meshtwin.runtime.padding import UNKNOWN, ZEROS, padding_shape, ragged_height
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import TensorSpec, UnverifiedWarning

# `(writes, *options)`, for `writes(the number of the first row, the places, the operands' Tiles, *options)`.
# Equal recipes are lowered once.
Recipe: TypeAlias = tuple[Any, ...]
# It runs ahead of the program, and may write to its arrays or replace them: the operands', and then the results'.
Prelude: TypeAlias = Callable[[Backend, list[Packed], Indices], None]


def tiled(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    recipe: Recipe,
    into: Sequence[Operand | None] = (),
    carried: int = 0,
    shows_padding: bool = False,
    prelude: Prelude | None = None,
    **facts: Any,
) -> Call:
    """Several results come as a tuple.

    Their padding rows are what the recipe makes of those of the first `carried` operands, and zeros must stay zeros.
    Padding rows that no rule gives are read as zeros: with a warning if it `shows_padding`.
    """
    devices, given, wanted = common_devices(*reads), tuple(each.spec for each in reads), tuple(specs)
    topology = propagate(*(each.topology for each in reads))
    outputs = [Output(spec, topology, each) for spec, each in zip(specs, into or [None] * len(specs), strict=True)]
    taken = [each for each in into if each is not None]
    for spec, _, each in outputs:
        if each is not None:
            check_place(operand("each destination", each).name, each, reads[0].place, devices)
            check_destination(each.name, each.spec, spec)
    program, loaded = _lowered(recipe, given, wanted, 0)
    carried = carried if any(map(ragged_height, specs)) and ragged_height(given[0]) else 0

    def run(backend: Backend, program: Program, arrays: list[Packed], table: Indices) -> None:
        if prelude is not None:
            prelude(backend, arrays, table)
        backend.run(program, arrays, table)

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        data, before = [each.data for each in sources], [each.padding for each in sources]
        if shows_padding and any(before[each] is None for each in loaded):
            warn(UNKNOWN, UnverifiedWarning)
        slots, size, table = jobs(devices, *[each.slots for each in sources])
        results = [each.claim(backend, slots, size, sources) for each in targets]
        run(backend, program, data + results + (_paddings(data, before) if loaded else data), table)
        paddings: Sequence[Packed] = [ZEROS] * len(targets)
        if carried and any(each is not ZEROS for each in before[:carried]):
            if any(each is None for each in before[:carried]):
                return
            rows, geometries = _paddings(data, before), [Geometry.of(*_form(each, True)) for each in specs]
            paddings = [backend.empty(size, each) for each in geometries]
            arrays = [*rows[:carried], *data[carried:], *paddings, *rows]
            run(backend, _lowered(recipe, given, wanted, carried)[0], arrays, table)
        for target, padding in zip(targets, paddings, strict=True):
            target.pad(padding, slots)

    apart = [(each, other) for at, each in enumerate(taken) for other in (*reads, *taken[:at])]
    return Call(op, reads, outputs, devices, work, apart=apart, then=as_tuple if len(specs) > 1 else None, **facts)


def as_tuple(_: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(results)


def _paddings(data: Sequence[Packed], paddings: Sequence[Packed | None]) -> list[Packed]:
    """An array without rows reads as zeros."""
    return [x[:, :, :0] if rows is None or rows is ZEROS else rows for x, rows in zip(data, paddings, strict=True)]


def _form(spec: TensorSpec, padding: bool) -> tuple[Any, Any]:
    return padding_shape(spec) if padding else spec.shape, format_of(spec.dtype)


@lru_cache(maxsize=1024)
def _lowered(
    recipe: Recipe, reads: tuple[TensorSpec, ...], results: tuple[TensorSpec, ...], carried: int
) -> tuple[Program, list[int]]:
    """With the operands whose padding rows it loads. If any are `carried`, it makes the results' padding rows."""
    (writes, *options), first_padding = recipe, len(reads) + len(results)
    operands = [
        Tiles(
            Stored(Array(*_form(spec, number < carried), number, Affine(number))),
            Stored(Array(*_form(spec, True), first_padding + number, Affine(number))),
        )
        for number, spec in enumerate(reads)
    ]
    places = [Stored(Array(*_form(spec, carried > 0), number)) for number, spec in enumerate(results, len(reads))]
    first_row = reads[0].shape[-2] if carried else 0
    program = lower(writes(first_row, places, operands, *options), first_padding + len(reads))
    arrays = {step.detail.array for each in program.passes for step in each.steps if type(step.detail) is Access}
    return program, [number for number in range(len(reads)) if first_padding + number in arrays]
