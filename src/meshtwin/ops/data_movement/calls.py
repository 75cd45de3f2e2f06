"""The calls of the ops that move values, which also say what their padding rows hold. Programs see two dims or more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

from meshtwin.backends.formats import PANEL, format_of
from meshtwin.backends.program import Access
from meshtwin.ops._define.builder import Builder, call_of, chip_of
from meshtwin.ops.data_movement.rules import costs
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.moves import with_padding_rows
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.costs import CostRule
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.padding import ragged_height
from meshtwin.spec import TILE_SIZE, Chip, Layout, TensorSpec, Topic

Writes: TypeAlias = Callable[..., Sequence[Write]]  # of the result's place and the operands


class Padding(Enum):
    """What a result's padding rows hold."""

    UNKNOWN = auto()
    ZEROS = auto()
    CARRIED = auto()  # each row stays the row that it was, so the operands' go the way of the others


def whole(result: Callable[..., Value]) -> Writes:
    return lambda place, *values: [Write(place, result(*values))]


def rearranged(
    op: str,
    reads: Sequence[Operand],
    spec: TensorSpec,
    writes: Writes,
    into: Operand | None = None,
    padding: Padding = Padding.UNKNOWN,
    guesses: Sequence[str] = (),
    cost: CostRule | None = costs.whole_tiles,
    **more: Any,
) -> Call:
    rows = [each for each in (spec, *(x.spec for x in reads)) if each.layout is Layout.ROW_MAJOR]
    if (chip := chip_of(reads[0])) and any(x.memory_config.is_sharded() or is_unaligned(x, chip) for x in rows):
        guesses = [*guesses, *chip.guesses(Topic.UNALIGNED_ROWS)]
    builder = Builder.of(reads, spec)
    arrays = *builder.results, *builder.inputs
    builder.run(*writes(*map(_matrices, arrays)))
    if padding is Padding.ZEROS:
        builder.pad(builder.results)
    elif padding is Padding.CARRIED and ragged_height(spec):
        with builder.carrying(builder.results, builder.inputs):
            builder.run(*writes(*map(builder.padding, arrays)))
    return call_of(op, reads, [spec], builder.launches, [into], guesses=guesses, cost=cost, **more)


def is_unaligned(rows: TensorSpec, chip: Chip) -> bool:
    return (1, *rows.shape)[-1] * format_of(rows.dtype).segment_bytes // PANEL % chip.dram_alignment != 0


def tile_by_tile(
    op: str,
    x: Operand,
    spec: TensorSpec,
    result: Callable[[Stored, Value], Value],
    into: Operand | None = None,
    shows_padding: bool = False,
    reads_padding: bool = True,
    cost: CostRule | None = costs.whole_tiles,
    **more: Any,
) -> Call:
    """`result(x, x with its padding rows)` has padding rows too. With `shows_padding`, x's reach the result's values.

    Without `reads_padding`, they do not reach its padding rows.
    """
    builder = Builder.of([x], spec)
    own, place, below = _matrices(builder.inputs[0]), _matrices(builder.results[0]), builder.padding(builder.inputs[0])
    value = result(own, with_padding_rows(own, below) if ragged_height(x.spec) else own).resized(place.shape[-1])
    writes, height = [Write(place, value.window(-2, 0, place.shape[-2]))], ragged_height(spec)
    if height:
        writes.append(Write(builder.padding(builder.results[0]), value.window(-2, height, -height % TILE_SIZE)))
    builder.run(*writes, shows_padding=shows_padding)
    accesses = [
        step.detail for each in lower(writes[1:], 2).passes for step in each.steps if type(step.detail) is Access
    ]
    follows = reads_padding and any(each.array == below.array.number for each in accesses)
    builder.pad(builder.results, builder.inputs if follows else ())
    return call_of(op, [x], [spec], builder.launches, [into], cost=cost, **more)


def _matrices(x: Stored) -> Stored:
    return x if len(x.shape) > 1 else x.reshape((1, *x.shape))
