"""Tokens on their way to the devices that hold their experts, and the experts' answers on their way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshtwin.ops._define.builder import Builder, Finding
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.ccl.call import LINKS, copying, route_by
from meshtwin.ops.ccl.neighbours import by_device, from_line, place_in_line
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.moe import ideals, programs, rules
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import NOWHERE, Stored, Value, constant, equal, indexed, less, select, within
from meshtwin.rules.destination import check_destination
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination, present, spec_of
from meshtwin.spec import DataType, HazardWarning, Layout, Refusal

_VERIFIED = "experts_mesh, experts_grid, experts_ring"
MAPPING = indices(1, 1, 8, 4, below=2, dtype=DataType.UINT16)


def tokens(*shape: int) -> Like:
    return Like(shape, dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)


def choices(*shape: int) -> Like:
    return indices(*shape, below=MAPPING.shape[2], dtype=DataType.UINT16)


def as_rows(x: Stored) -> Stored:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def local_numbers(builder: Builder, mapping: Stored, beside: Operand) -> Stored:
    return programs.local_numbers(mapping, by_device(builder, range(len(beside.mesh_spec.owners))))


@op(
    example(tokens(3, 1, 2, 40), choices(3, 1, 2, 2), MAPPING, cluster_axis=1),
    example(tokens(2, 1, 3, 64), choices(2, 1, 3, 1), MAPPING, output_concat_dim=2),
    ideal=ideals.dispatch,
    verified=_VERIFIED,
    across_devices=True,
    options=LINKS,
    returns=list[Operand],
)
def all_to_all_dispatch(
    input_tensor: Operand,
    expert_indices_tensor: Operand,
    expert_mapping_tensor: Operand,
    *,
    output_tensors: Sequence[Operand] | None = None,
    output_concat_dim: int | None = 1,
    **options: Any,
) -> Call:
    """Sends each token to the devices of its line that hold one of its experts. Elsewhere its row is not written: it
    keeps what `output_tensors` held, and is zeros here without them.

    Args:
        input_tensor: bfloat16 rows, [users, 1, rows, width].
        expert_indices_tensor: uint16 rows, [users, 1, rows, k], with each token's experts.
        expert_mapping_tensor: uint16 rows, [1, 1, experts, devices of the whole mesh], with 1 where a device holds one.
        output_concat_dim: Which of dims 1 and 2 grows. The rows are in the order of devices either way.
        cluster_axis: The axis of the lines; without one, the whole mesh is a line.

    Returns:
        The tokens of the whole line, and their experts, which every device gets.
    """
    x, name, into = input_tensor, "all_to_all_dispatch", output_tensors or ()
    route, devices = route_by(x, options, whole_mesh=True), len(x.mesh_spec.owners)
    if output_tensors is not None and len(into) != 2:
        raise TypeError(f"output_tensors has {len(into)} tensors; give two, for the tokens and the metadata")
    rules.check_mapping(expert_mapping_tensor.spec)
    where = (
        1 if output_concat_dim is None else output_concat_dim,
        options["memory_config"],
        into[0].spec if into else None,
    )
    specs = rules.of_dispatch(x.spec, expert_indices_tensor.spec, route.size, *where)
    for each, spec in zip(into, specs, strict=False):
        check_destination(each.name, destination(each.name, each, x, x.devices), spec)

    builder = Builder.of(reads := [x, expert_indices_tensor, expert_mapping_tensor, *into[:1]], *specs)
    (own, experts), (arrived, metadata) = map(as_rows, builder.inputs[:2]), map(as_rows, builder.results)
    count, numbers = own.shape[0], local_numbers(builder, builder.inputs[2], x)
    stray = (
        f"expert_indices_tensor holds {{value}}, but there are {numbers.shape[-1]} experts; the chip sends it anywhere"
    )
    builder.run(findings=[Finding(~within(experts, numbers.shape[-1]), experts, stray, HazardWarning)])
    parts, lists = (from_line(builder, name, each, route.lines, x) for each in (own, experts))
    writes = [Write(metadata.window(0, n * count, count), each) for n, each in enumerate(lists)]
    arrives = programs.kept(programs.any_in_row(less(programs.ABSENT, programs.numbers_of(numbers, metadata))))
    for n, part in enumerate(parts):
        before = as_rows(builder.inputs[3]).window(0, n * count, count) if into else 0
        writes.append(
            Write(arrived.window(0, n * count, count), select(arrives.window(0, n * count, count), part, before))
        )
    builder.run(*writes)
    hazards = rules.mapping_hazards(expert_mapping_tensor.spec, devices)
    return copying(name, reads, specs, builder, route, gather_link_bytes(x.spec, route), into, hazards=hazards)


@op(
    example(tokens(2, 8, 1, 40), choices(1, 8, 1, 3), MAPPING, cluster_axis=1),
    example(tokens(1, 2, 4, 64), choices(1, 2, 4, 3), MAPPING, local_reduce=True, output_shard_dim=2, cluster_axis=1),
    ideal=ideals.combine,
    verified=_VERIFIED,
    across_devices=True,
    options=LINKS,
)
def all_to_all_combine(
    input_tensor: Operand,
    expert_metadata_tensor: Operand,
    expert_mapping_tensor: Operand,
    *,
    local_reduce: bool = False,
    output_shard_dim: int | None = 1,
    output_tensor: Operand | None = None,
    **options: Any,
) -> Call:
    """Sends the experts' answers back to the devices whose tokens they are. The rows of experts on other lines, and
    of an expert that a token has twice, are zeros, or keep what `output_tensor` held.

    Args:
        input_tensor: bfloat16 rows, [local experts, users, rows, width], for the tokens of the whole line.
        expert_metadata_tensor: The second result of `all_to_all_dispatch`.
        expert_mapping_tensor: As for `all_to_all_dispatch`.
        local_reduce: Whether the input has one answer for each token, which goes in the place of its lowest expert.
        output_shard_dim: Which of dims 1 and 2 shrinks.
        cluster_axis: The axis of the lines, which must be given.

    Returns:
        [k, users, rows, width], for the device's own tokens.
    """
    x, name, mapping = input_tensor, "all_to_all_combine", expert_mapping_tensor.spec
    if options["cluster_axis"] is None:
        raise Refusal("all_to_all_combine needs a cluster_axis; pass 0 or 1")
    route, devices = route_by(x, options), len(x.mesh_spec.owners)
    rules.check_mapping(mapping)
    sizes = mapping.shape[2], devices, route.size
    where = 1 if output_shard_dim is None else output_shard_dim, options["memory_config"], spec_of(output_tensor)
    spec = rules.of_combine(x.spec, expert_metadata_tensor.spec, *sizes, local_reduce, *where)
    if (given := destination("output_tensor", output_tensor, x, x.devices)) is not None:
        check_destination("output_tensor", given, spec)

    builder = Builder.of(reads := present(x, expert_metadata_tensor, expert_mapping_tensor, output_tensor), spec)
    (answers, metadata), numbers = map(as_rows, builder.inputs[:2]), local_numbers(builder, builder.inputs[2], x)
    rows, count = builder.scratch(metadata.shape), metadata.shape[0] // route.size
    builder.run(Write(rows, programs.rows_to_return(numbers, metadata, x.shape[0], local_reduce)))
    first, shape = place_in_line(builder, route.lines) * count, (spec.shape[0], count, spec.shape[-1])
    value: Value = builder.inputs[3].reshape(shape) if given else constant(0)
    for part, listed in zip(*(from_line(builder, name, each, route.lines, x) for each in (answers, rows)), strict=True):
        below = programs.kept(indexed(listed.view((*shape[:2], 1), lambda i: (i[1], i[0])), first))
        value = select(equal(below, NOWHERE), value, indexed(part.view(shape, lambda i: i[1:]), below + first))
    builder.run(Write(builder.results[0].reshape(shape), value))
    link_bytes, hazards = gather_link_bytes(spec, route) // route.size, rules.mapping_hazards(mapping, devices)
    return copying(name, reads, [spec], builder, route, link_bytes, [output_tensor], hazards=hazards)
