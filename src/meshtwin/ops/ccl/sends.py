"""Collectives that only copy: between all devices of a line, or from one device to another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.ccl.call import LINKS, copying, route_by, route_of
from meshtwin.ops.ccl.neighbours import by_device, from_line, place_in_line, slice_at
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.verdicts import plan_exchange, topology_after
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import select
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination, present
from meshtwin.spec import MemoryConfig, MeshCoordinate, MeshShape, Refusal, SubDeviceId, Topology


def _ideal_exchange(parts: torch.Tensor, in_dim: int, out_dim: int) -> torch.Tensor:
    slices = [each.chunk(len(parts), out_dim) for each in parts]
    return torch.stack([torch.cat(each, in_dim) for each in zip(*slices, strict=True)])


@op(
    example(Like((1, 8, 32, 40)), 2, 1),
    example(Like((2, 3, 5, 128)), 0, 3),
    ideal=_ideal_exchange,
    verified="experts_mesh",
    within="experimental",
    across_devices=True,
    options=LINKS,
)
def all_to_all_async_generic(
    input_tensor: Operand, in_dim: int, out_dim: int, *, persistent_output_buffer: Operand | None = None, **options: Any
) -> Call:
    """The n-th device of a line gets everyone's n-th slice along `out_dim`, joined along `in_dim`."""
    x, name, route, into = (
        input_tensor,
        "all_to_all_async_generic",
        route_by(input_tensor, options),
        persistent_output_buffer,
    )
    joined, cut = dim_of("in_dim", in_dim, x.shape), dim_of("out_dim", out_dim, x.shape)
    given = destination("persistent_output_buffer", into, x, x.devices)
    spec = plan_exchange(x.spec, joined, cut, route, options["memory_config"], given)
    builder = Builder.of([x], spec)
    place, parts = place_in_line(builder, route.lines), from_line(builder, name, builder.inputs[0], route.lines, x)
    slices, size = (
        [slice_at(each, cut, x.shape[cut] // route.size, place) for each in parts],
        spec.shape[joined] // route.size,
    )
    builder.run(*(Write(builder.results[0].window(joined, n * size, size), each) for n, each in enumerate(slices)))
    return copying(name, [x], [spec], builder, route, gather_link_bytes(x.spec, route) // 2, [into])


@op(
    example(Like()),
    ideal=lambda parts: [each.expand_as(parts) for each in parts],
    verified="experts_mesh",
    across_devices=True,
    returns=list[Operand],
)
def all_broadcast(
    input_tensor: Operand,
    *,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config: MemoryConfig | None = None,
    num_links: int | None = 1,
    topology: Topology | None = Topology.Linear,
    use_l1_small_for_semaphores: bool = False,
) -> Call | list[Operand]:
    """Gives every device of a line a list of tensors, of which the n-th is the part of the line's n-th device. Without
    `cluster_axis`, the line is the whole mesh, row by row."""
    if cluster_axis is None and min(input_tensor.mesh_spec.shape) > 1:
        options: dict[str, Any] = {"memory_config": memory_config, "num_links": num_links, "topology": topology}
        options["subdevice_id"] = subdevice_id
        rows = all_broadcast(input_tensor, cluster_axis=0, **options)
        return [each for row in rows for each in all_broadcast(row, cluster_axis=1, **options)]
    x, route = input_tensor, route_of(input_tensor, CclArgs(cluster_axis, topology, num_links))
    specs = [x.spec.replace(memory_config=memory_config or x.memory_config)] * route.size
    builder = Builder.of([x], *specs)
    builder.run(*map(Write, builder.results, from_line(builder, "all_broadcast", builder.inputs[0], route.lines, x)))
    placement = topology_after(x.topology, route, len(x.shape), None)
    return copying("all_broadcast", [x], specs, builder, route, gather_link_bytes(x.spec, route), topology=placement)


def _ideal_send(
    parts: torch.Tensor,
    sender: Sequence[int],
    receiver: Sequence[int],
    output_tensor: torch.Tensor | None = None,
    intermediate_tensor: object = None,
    mesh_shape: MeshShape | None = None,
) -> torch.Tensor:
    out = torch.zeros_like(parts) if output_tensor is None else output_tensor.clone()
    source, target = (row * (mesh_shape[1] if mesh_shape else 0) + column for row, column in (sender, receiver))
    out[target] = parts[source]
    return out


@op(
    example(Like(), MeshCoordinate(0, 3), MeshCoordinate(0, 1)),
    ideal=_ideal_send,
    verified="experts_mesh",
    across_devices=True,
)
def point_to_point(
    input_tensor: Operand,
    sender_coord: MeshCoordinate,
    receiver_coord: MeshCoordinate,
    *,
    output_tensor: Operand | None = None,
    intermediate_tensor: Operand | None = None,
    topology: Topology = Topology.Linear,
) -> Call:
    """Sends one device's part to another in its row or column. The other devices' parts of the result are not written:
    they keep what `output_tensor` held, and are zeros here without one."""
    x, (rows, columns) = input_tensor, input_tensor.mesh_spec.shape
    for name, each in (("sender_coord", sender_coord), ("receiver_coord", receiver_coord)):
        if each.dims() != 2 or each[0] >= rows or each[1] >= columns:
            raise Refusal(f"{name} is {each}, which is not on a {rows}x{columns} mesh; give a row and a column of it")
    axes = [axis for axis in (0, 1) if sender_coord[axis] != receiver_coord[axis]]
    if len(axes) > 1:
        raise Refusal(f"{sender_coord} and {receiver_coord} share neither a row nor a column; send in two steps")
    if x.memory_config.is_sharded():
        raise Refusal(f"input_tensor is in {x.memory_config}, but point_to_point takes no shards; interleave it first")
    route = route_of(x, CclArgs(axes[0] if axes else int(columns > 1), topology, 1))
    if (given := destination("output_tensor", output_tensor, x, x.devices)) is not None:
        check_destination("output_tensor", given, x.spec)
    sender, receiver = (each[0] * columns + each[1] for each in (sender_coord, receiver_coord))
    builder = Builder.of(reads := present(x, output_tensor), x.spec)
    sent = from_line(builder, "point_to_point", builder.inputs[0], ((sender, receiver),), x)[0]
    receives = by_device(builder, [int(device == receiver) for device in range(rows * columns)])
    builder.run(
        Write(builder.results[0], select(receives, sent, builder.inputs[1].reshape(sent.shape) if given else 0))
    )
    link_bytes = gather_link_bytes(x.spec, route._replace(size=2, ring=False)) * len(axes)
    return copying("point_to_point", reads, [x.spec], builder, route, link_bytes, [output_tensor])
