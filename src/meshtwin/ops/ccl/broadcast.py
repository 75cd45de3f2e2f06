"""One device's part, for all of its line."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.ccl.call import copying, route_of
from meshtwin.ops.ccl.neighbours import from_line
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route, route_on
from meshtwin.ops.ccl.rules.verdicts import topology_after
from meshtwin.programs.lowering import Write
from meshtwin.rules.memory import check_placeable
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import MemoryConfig, MeshCoordinate, MeshShape, Refusal, SubDeviceId, Topology

_OTHER_LINES = "a mesh of several lines, where the chip's lines without the sender may hang"


def _ideal(
    parts: torch.Tensor, sender: Sequence[int], cluster_axis: int | None = None, mesh_shape: MeshShape | None = None
) -> torch.Tensor:
    grid = parts.unflatten(0, (mesh_shape[0] if mesh_shape and len(parts) > mesh_shape[1] else 1, -1))
    axis = int(len(grid) == 1) if cluster_axis is None else cluster_axis
    return grid.narrow(axis, sender[axis], 1).expand_as(grid).flatten(0, 1)


@op(example(Like(), MeshCoordinate(0, 2)), ideal=_ideal, verified=None, across_devices=True, guesses=[_OTHER_LINES])
def broadcast(
    input_tensor: Operand,
    sender_coord: MeshCoordinate,
    *,
    num_links: int | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
) -> Call:
    """Gives every device of a line the part of the one at `sender_coord`. Here any other line of the mesh gets the
    part of its own device at that place."""
    x, (rows, columns) = input_tensor, input_tensor.mesh_spec.shape
    route = _route(x, CclArgs(cluster_axis, topology, num_links))
    if (
        sender_coord.dims() != 2
        or sender_coord[1] >= columns
        or sender_coord[0] * columns + sender_coord[1] not in x.devices
    ):
        raise Refusal(
            f"sender_coord is {sender_coord}, but input_tensor is on {len(x.devices)} devices of a {rows}x{columns} "
            "mesh, so the chip would wait for ever; give the row and the column of one of them"
        )
    spec = x.spec.replace(memory_config=memory_config or x.memory_config)
    check_placeable(spec, x.mesh_spec.machine, "memory_config")
    builder = Builder.of([x], spec)
    parts = from_line(builder, "broadcast", builder.inputs[0], route.lines, x)
    builder.run(Write(builder.results[0], parts[sender_coord[route.axis]]))
    sent = gather_link_bytes(x.spec, route._replace(size=2, ring=False))
    placement, guesses = topology_after(x.topology, route, len(x.shape), None), [_OTHER_LINES] * (len(route.lines) > 1)
    return copying("broadcast", [x], [spec], builder, route, sent, topology=placement, guesses=guesses)


def _route(x: Operand, ccl_args: CclArgs) -> Route:
    """The tensor may also cover just the start of the mesh's first row."""
    mesh, count = x.mesh_spec, len(x.devices)
    if not 1 < count <= mesh.shape[1] or x.devices != tuple(range(count)) or ccl_args.cluster_axis not in (None, 1):
        return route_of(x, ccl_args)
    route = route_on(mesh.machine, mesh.shape, mesh.fabric_config, ccl_args._replace(cluster_axis=1))
    return route._replace(size=count, ring=route.ring and count == route.size, lines=(x.devices,))
