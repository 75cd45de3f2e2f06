"""Calls whose rule also says what the result's padding rows hold. Their programs see at least two dims."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, format_of
from meshtwin.backends.program import Access, Affine, Program
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define.programmed import chip_of, written
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.moves import with_padding_rows
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output
from meshtwin.runtime.padding import UNKNOWN, ZEROS, padding_shape, ragged_height
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import TILE_SIZE, Chip, Layout, TensorSpec, Topic, UnverifiedWarning

Writes: TypeAlias = Callable[..., Sequence[Write]]  # of the result's place and the operands


def whole(result: Callable[..., Value]) -> Writes:
    return lambda place, *values: [Write(place, result(*values))]


def rearranged(
    op: str, reads: Sequence[Operand], spec: TensorSpec, writes: Writes, into: Operand | None = None, **facts: Any
) -> Call:
    """No rule gives the padding rows."""
    rows = [each for each in (spec, *(x.spec for x in reads)) if each.layout is Layout.ROW_MAJOR]
    if (chip := chip_of(reads[0])) and any(x.memory_config.is_sharded() or is_unaligned(x, chip) for x in rows):
        facts["guesses"] = [*facts.get("guesses", ()), *chip.guesses(Topic.UNALIGNED_ROWS)]
    return written(op, reads, spec, lambda *values: writes(*map(_matrices, values)), into, **facts)


def is_unaligned(rows: TensorSpec, chip: Chip) -> bool:
    return (1, *rows.shape)[-1] * format_of(rows.dtype).segment_bytes // PANEL % chip.dram_alignment != 0


def zero_padded(
    op: str, reads: Sequence[Operand], spec: TensorSpec, writes: Writes, into: Operand | None = None, **facts: Any
) -> Call:
    call = rearranged(op, reads, spec, writes, into, **facts)

    @repeatable
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots = jobs(call.devices, *[each.slots for each in sources]).slots
        call.work(backend, fabric, sources, targets)
        targets[0].pad(ZEROS, slots)

    return dataclasses.replace(call, work=work) if ragged_height(spec) else call


def row_by_row(
    op: str, reads: Sequence[Operand], spec: TensorSpec, writes: Writes, into: Operand | None = None, **facts: Any
) -> Call:
    """Each row stays the row that it was, so the padding rows go the way of the others. Zeros must stay zeros."""
    call = rearranged(op, reads, spec, writes, into, **facts)

    @cache
    def program() -> Program:
        values = [_operand(padding_shape(x.spec), x.format, number, number) for number, x in enumerate(reads)]
        return lower(writes(_place(padding_shape(spec), spec, len(reads)), *values), len(reads) + 1, chip_of(reads[0]))

    @repeatable
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        before = [each.padding for each in sources]
        slots, size, table = jobs(call.devices, *[each.slots for each in sources])
        call.work(backend, fabric, sources, targets)
        if all(each is ZEROS for each in before):
            targets[0].pad(ZEROS, slots)
        elif all(each is not None for each in before):
            arrays = [_array(backend, each, x.spec) for each, x in zip(before, reads, strict=True)]
            backend.run(program(), [*arrays, padding := _new_padding(backend, spec, size)], table)
            targets[0].pad(padding, slots)

    return dataclasses.replace(call, work=work) if ragged_height(spec) else call


def tile_by_tile(
    op: str,
    x: Operand,
    spec: TensorSpec,
    result: Callable[[Stored, Value], Value],
    into: Operand | None = None,
    shows_padding: bool = False,
    reads_padding: bool = True,
    **facts: Any,
) -> Call:
    """`result(x, x with its padding rows)` has padding rows too. With `shows_padding`, x's reach the result's values.

    Without `reads_padding`, they do not reach its padding rows.
    """
    own = _matrices(_operand(x.shape, x.format, 0, 0))
    tiles: Value = own
    if ragged_height(x.spec):
        tiles = with_padding_rows(own, _operand(padding_shape(x.spec), x.format, 1, 0))
    place = _matrices(_place(spec.shape, spec, 2))
    value = result(own, tiles).resized(place.shape[-1])
    writes, height = [Write(place, value.window(-2, 0, place.shape[-2]))], ragged_height(spec)
    if height:
        writes.append(Write(_place(padding_shape(spec), spec, 3), value.window(-2, height, -height % TILE_SIZE)))
    program = lower(writes, arrays=4)
    reads_padding = reads_padding and _loads(lower(writes[1:], arrays=4), 1)
    needs_padding, geometry = _loads(program, 1), Geometry.of(padding_shape(spec), format_of(spec.dtype))

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        data, before = sources[0].data, sources[0].padding
        if before is None and shows_padding:
            warn(UNKNOWN, UnverifiedWarning)
        slots, size, table = jobs(x.devices, sources[0].slots)
        out, padding = targets[0].claim(backend, slots, size, sources), backend.empty(size, geometry)
        backend.run(program, (data, _array(backend, before, x.spec) if needs_padding else data, out, padding), table)
        if before is not None or not reads_padding:
            targets[0].pad(padding, slots)

    return Call(op, [x], [Output(spec, propagate(x.topology), into)], x.devices, work, **facts)


def _loads(program: Program, array: int) -> bool:
    return any(
        type(step.detail) is Access and step.detail.array == array for each in program.passes for step in each.steps
    )


def _matrices(x: Stored) -> Stored:
    return x if len(x.shape) > 1 else x.reshape((1, *x.shape))


def _operand(shape: Sequence[int], format: Format, number: int, column: int) -> Stored:
    """Array `number`, in the slots that this column of the jobs' table names."""
    return Stored(Array(shape, format, number, Affine(column)))


def _place(shape: Sequence[int], spec: TensorSpec, number: int) -> Stored:
    return Stored(Array(shape, format_of(spec.dtype), number))


def _new_padding(backend: Backend, spec: TensorSpec, size: int) -> Packed:
    return backend.empty(size, Geometry.of(padding_shape(spec), format_of(spec.dtype)))


def _array(backend: Backend, padding: Packed | None, spec: TensorSpec) -> Packed:
    """An array without rows reads as zeros."""
    return _new_padding(backend, spec, 0)[:, :, :0] if padding is None or padding is ZEROS else padding
