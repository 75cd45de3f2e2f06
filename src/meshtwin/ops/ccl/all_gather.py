"""All-gather: every device of a line gets all of the line's parts, joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.call import COUNTERS, Counters, check_tuning, collective, counted, route_of, signals_of
from meshtwin.ops.ccl.joins import joined, joined_arrays
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.llama import is_llamas_gather
from meshtwin.ops.ccl.rules.verdicts import Transfer, check_reversible, plan_gather, topology_after
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import result_of
from meshtwin.runtime.operands import Mesh, Operand, Semaphore, destination, present
from meshtwin.runtime.resolver import Launch
from meshtwin.spec import CoreRangeSet, MemoryConfig, SubDeviceId, Topology

_NOT_REVERSED = (
    "all_gather_async_reversed joins the parts from first to last unless they are whole tiles along dim, as TTNN does; "
    "pad them to whole tiles, in TILE_LAYOUT"
)
_POSITIONAL = (
    ("dim", COUNTERS),
    ("persistent_output_buffer", "dim", COUNTERS),
    ("dim", "cluster_axis", "mesh_device", "topology", COUNTERS),
)


def ideal_gather(
    parts: torch.Tensor, dim: int, persistent_output_tensor_spec: Any = None, persistent_output_buffer_spec: Any = None
) -> torch.Tensor:
    buffer = persistent_output_tensor_spec or persistent_output_buffer_spec
    joined = torch.cat(list(parts), dim)[..., : buffer and buffer.shape[-1]]
    return joined.expand(len(parts), *joined.shape)


def _async_rule(name: str, doc: str, reverse: bool) -> Callable[..., Operand]:
    def rule(
        input_tensor: Operand,
        *,
        dim: int,
        multi_device_global_semaphore: Counters,
        persistent_output_buffer: Operand | None = None,
        persistent_output_tensor: Operand | None = None,
        mesh_device: Mesh | None = None,
        num_links: int | None = None,
        memory_config: MemoryConfig | None = None,
        topology: Topology = Topology.Ring,
        subdevice_id: SubDeviceId | None = None,
        cluster_axis: int | None = None,
        use_optimal_ccl_for_llama: bool = False,
        use_broadcast: bool = False,
        barrier_semaphore: Semaphore | None = None,
        chunks_per_sync: int | None = None,
        num_workers_per_link: int | None = None,
        num_buffers_per_channel: int | None = None,
        sub_core_grids: CoreRangeSet | None = None,
    ) -> Operand:
        route = route_of(input_tensor, CclArgs(cluster_axis, topology, num_links), mesh_device)
        check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
        if persistent_output_tensor is not None and persistent_output_buffer is not None:
            raise TypeError("persistent_output_tensor and persistent_output_buffer are one argument; pass only one")
        into, semaphores = (
            persistent_output_tensor or persistent_output_buffer,
            (multi_device_global_semaphore, barrier_semaphore),
        )
        placing = subdevice_id, sub_core_grids, num_workers_per_link, use_broadcast
        return gather(name, input_tensor, route, dim, memory_config, into, *semaphores, reverse, placing)

    rule.__name__, rule.__doc__ = name, doc
    return rule


_ASYNC_DOC = """Gives every device of a line all of the line's parts, joined along `dim`, under the
caller's semaphores.

After `input_tensor`, TTNN's three forms take, by position or by name:

- `dim, multi_device_global_semaphore`
- `persistent_output_buffer, dim, multi_device_global_semaphore`
- `dim, cluster_axis, mesh_device, topology, multi_device_global_semaphore`

A persistent buffer of one row of tiles may be too narrow, if the rest fits into the overhang of its WIDTH shards.
"""
_REVERSED_DOC = """`all_gather_async` with the parts joined from the last device to the first. The result has
4 dims, and a last dim of whole tiles for each device, whatever `dim` is."""
_ASYNC_FACTS: dict[str, Any] = {"within": "experimental", "across_devices": True, "positional": _POSITIONAL}

all_gather_async = op(
    example(Like((2, 33, 64)), -1, Semaphores(2), barrier_semaphore=Semaphores()),
    ideal=ideal_gather,
    verified="collectives, collectives_ring",
    **_ASYNC_FACTS,
)(_async_rule("all_gather_async", _ASYNC_DOC, reverse=False))

all_gather_async_reversed = op(
    example(Like((1, 2, 33, 64)), -1, Semaphores(2), barrier_semaphore=Semaphores()),
    ideal=lambda parts, dim: ideal_gather(parts.flip(0), dim),
    verified="galaxy_line, galaxy_ring",
    **_ASYNC_FACTS,
)(_async_rule("all_gather_async_reversed", _REVERSED_DOC, reverse=True))


@op(example(Like(), -1), example(Like(), 1), ideal=ideal_gather, verified="collectives_generic", across_devices=True)
def all_gather(
    input_tensor: Operand,
    dim: int,
    *,
    cluster_axis: int | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    subdevice_id: SubDeviceId | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    use_l1_small_for_semaphores: bool = False,
) -> Operand:
    """Gives every device of a line all of the line's parts, joined along `dim`. It is `all_gather_async` with
    semaphores of its own. Without an axis, a 2D mesh is joined in device order.

    Args:
        input_tensor: A part on each device.
        dim: The dim that grows.
        cluster_axis: 0 for the lines down the mesh's columns, 1 for those along its rows.
        memory_config: Where the result lies; by default, as the input does.
        topology: A ring or a line; by default the fabric's.
        output_tensor: A tensor to write into.

    Returns:
        The joined tensor, on each device.

    Example:
        >>> parts = torch.arange(8.0).repeat_interleave(32)[None]  # device n gets a row of 32 times n
        >>> columns = ttnn.ShardTensorToMesh(mesh, dim=1)
        >>> x = ttnn.from_torch(parts, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=columns)
        >>> first = ttnn.get_device_tensors(ttnn.all_gather(x, dim=1))[0]
        >>> ttnn.to_torch(first)[0, ::32].tolist()
        [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    """
    check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    x, (last, *first) = input_tensor, CclArgs(cluster_axis, topology, num_links).in_turn(input_tensor.mesh_spec.shape)
    for each in first:
        x = gather("all_gather", x, route_of(x, each), dim, MemoryConfig())
    memory = memory_config or (input_tensor.memory_config if output_tensor is None else None)
    return gather("all_gather", x, route_of(x, last), dim, memory, output_tensor)


def gather(
    op: str,
    x: Operand,
    route: Route,
    dim: int,
    memory: MemoryConfig | None,
    into: Operand | None = None,
    counters: Counters | None = None,
    barrier: Semaphore | None = None,
    reverse: bool = False,
    placing: object = None,
) -> Operand:
    """`placing` has the arguments that choose its worker cores, beside the route and the size."""
    name = into.name if into else ""
    plan = plan_gather(x.spec, dim_of("dim", dim, x.shape), route, memory, name, destination(name, into, x, x.devices))
    if reverse and plan.whole_tiles:
        check_reversible(plan, is_llamas_gather(x.spec, plan.output))
        plan = plan._replace(route=route._replace(lines=tuple(line[::-1] for line in route.lines)))
    count, link_bytes = 2, gather_link_bytes(x.spec, route)
    workers = placing and (placing, route, link_bytes)
    if counters and is_llamas_gather(x.spec, plan.output):
        counters, count, workers = counted(COUNTERS, counters)[:1], 1, None
    call = collective(
        op,
        [x],
        [plan.output],
        _launches(op, x, plan),
        [into],
        plan=plan,
        cost=partial(costs.gather, route),
        link_bytes=link_bytes,
        topologies=[topology_after(x.topology, route, len(x.shape), None)],
        hazards=[_NOT_REVERSED] if reverse and not plan.whole_tiles else (),
        signals=signals_of(op, plan, counters, barrier, count, persistent=present(into), workers=workers),
    )
    return result_of(call)


def _launches(op: str, x: Operand, plan: Transfer) -> list[Launch]:
    if plan.output.shape[plan.dim] == (size := x.shape[plan.dim] * plan.route.size):
        return [joined(op, x, plan)]
    builder = Builder.of([x], plan.output)
    shards = builder.shards(builder.results[0])
    whole = builder.scratch((shards.own.shape[0], size), x.format)
    builder.launches.append(joined_arrays(op, plan.route, x.mesh_spec.owners, builder.inputs[0], whole))
    builder.run(*shards.filled(whole))
    return builder.launches
