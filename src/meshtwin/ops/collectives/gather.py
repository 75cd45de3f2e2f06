"""All-gather: every device of a line gets all of the line's parts, joined."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from meshtwin.backends.formats import PANEL, Packed, as_torch
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import NONE, Backend
from meshtwin.fabric import Fabric, Parcel
from meshtwin.ops import arguments
from meshtwin.ops.collectives import call
from meshtwin.ops.declaration import Like, Semaphores, declare, example
from meshtwin.programs import moves
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import lower
from meshtwin.programs.values import Array, Stored
from meshtwin.rules.collectives.orders import Chain
from meshtwin.rules.collectives.routes import crosses, gather_route
from meshtwin.rules.collectives.verdicts import Transfer, labels_after, plan_gather
from meshtwin.rules.dims import dim_of
from meshtwin.runtime import exchange
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, destination
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Slots, Store
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import CoreRangeSet, MemoryConfig, Refusal, SubDeviceId, Topology
from meshtwin.spec.value import flag

_POSITIONAL = (
    ("dim", call.COUNTERS),
    ("persistent_output_buffer", "dim", call.COUNTERS),
    ("dim", "cluster_axis", "mesh_device", "topology", call.COUNTERS),
)


def ideal_gather(parts: torch.Tensor, dim: int, *_: Any, **__: Any) -> torch.Tensor:
    return torch.stack([torch.cat(list(parts), dim)] * len(parts))


@declare(
    example(Like((2, 33, 64)), -1, Semaphores(2), barrier_semaphore=Semaphores()),
    ideal=ideal_gather,
    verified="collectives, collectives_ring",
    within="experimental",
    across_devices=True,
)
def all_gather_async(input_tensor: Tensor, *given: Any, **named: Any) -> Tensor:
    """Join the parts along `dim`.

    After `input_tensor`, TTNN's three forms take, by position or by name:

    - `dim, multi_device_global_semaphore`
    - `persistent_output_buffer, dim, multi_device_global_semaphore`
    - `dim, cluster_axis, mesh_device, topology, multi_device_global_semaphore`
    """
    if given:
        starts_with_buffer = given[0] is None or isinstance(given[0], Tensor)
        names = _POSITIONAL[1 if starts_with_buffer else 2 if len(given) > 1 and isinstance(given[1], int) else 0]
        if len(given) > len(names) or not named.keys().isdisjoint(names[: len(given)]):
            raise TypeError(f"all_gather_async takes {', '.join(names)} once each, and other arguments by name")
        named.update(zip(names, given, strict=False))
    return _all_gather_async(input_tensor, **named)


def _all_gather_async(
    input_tensor: Tensor,
    *,
    dim: int,
    multi_device_global_semaphore: Sequence[GlobalSemaphore],
    persistent_output_buffer: Tensor | None = None,
    persistent_output_tensor: Tensor | None = None,
    mesh_device: MeshDevice | None = None,
    num_links: int | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    subdevice_id: SubDeviceId | None = None,
    cluster_axis: int | None = None,
    use_optimal_ccl_for_llama: bool = False,
    use_broadcast: bool = False,
    barrier_semaphore: GlobalSemaphore | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    mesh, way = on_device("input_tensor", input_tensor), (cluster_axis, topology, num_links, subdevice_id)
    if mesh_device is not None and mesh_device is not mesh:
        raise Refusal(f"mesh_device is not the mesh of input_tensor, {mesh} with id {mesh.id()}; pass that one")
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config, sub_core_grids)
    flag("use_optimal_ccl_for_llama", use_optimal_ccl_for_llama)
    flag("use_broadcast", use_broadcast)
    signals = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if persistent_output_tensor is not None and persistent_output_buffer is not None:
        raise TypeError("persistent_output_tensor and persistent_output_buffer are one argument; pass only one")
    name = "persistent_output_buffer" if persistent_output_tensor is None else "persistent_output_tensor"
    into = persistent_output_buffer if persistent_output_tensor is None else persistent_output_tensor
    return gather("all_gather_async", input_tensor, way, dim, memory_config, name, into, signals)


@declare(example(Like(), -1), example(Like(), 1), ideal=ideal_gather, verified=None, across_devices=True)
def all_gather(
    input_tensor: Tensor,
    dim: int,
    *,
    cluster_axis: int | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    subdevice_id: SubDeviceId | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    use_l1_small_for_semaphores: bool = False,
) -> Tensor:
    """`all_gather_async` with semaphores of its own. Without an axis, a 2D mesh is joined in device order."""
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config, sub_core_grids)
    flag("use_l1_small_for_semaphores", use_l1_small_for_semaphores)
    x, ways = input_tensor, call.plain_ways(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    for way in ways[:0:-1]:
        x = gather("all_gather", x, way, dim, MemoryConfig())
    memory = memory_config or (input_tensor.memory_config() if output_tensor is None else None)
    return gather("all_gather", x, ways[0], dim, memory, "output_tensor", output_tensor)


def gather(
    op: str,
    x: Tensor,
    way: call.Way,
    dim: int,
    memory_config: MemoryConfig | None,
    name: str = "output_tensor",
    into: Tensor | None = None,
    signals: call.Signals | None = None,
) -> Tensor:
    watch = call.races(on_device("input_tensor", x), signals, 2, [into])
    return apply(_gather, (x, op, way, dim, memory_config), {name: into}, watch=watch)


def _gather(
    input_tensor: Operand,
    op: str,
    way: call.Way,
    dim: int,
    memory_config: MemoryConfig | None,
    **buffer: Operand | None,
) -> Call:
    x, ((name, into),) = input_tensor, buffer.items()
    route, owners = call.route_of(x, *way), x.site.owners
    plan = plan_gather(
        x.spec, dim_of("dim", dim, x.shape), route, memory_config, name, destination(name, into, x, x.devices)
    )
    whole_panels = plan.dim == len(x.shape) - 1 and x.shape[-1] % PANEL == 0
    join = _join_bytes(x, plan.dim) if whole_panels or plan.dim < len(x.shape) - 1 else _join_columns(x, plan)

    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        source, target, data = sources[0], targets[0], as_torch(sources[0].data)
        pool, slots = _fetch(op, data, source.slots, route.lines, owners, fabric)
        joins = _joins(route.lines, slots, source.slots)
        if whole_panels and joins.in_order and pool.shape[0] == joins.size * route.size and pool.is_contiguous():
            joined = pool.view(joins.size, route.size * pool.shape[1], *pool.shape[2:])
            target.share(source if pool is data else target, joins.slots, joined)
        elif 0 not in (out := target.claim(backend, joins.slots, joins.size, sources)).shape:
            join(backend, out, pool, joins.picks)

    output = Output(plan.output, labels_after(x.labels, route, len(x.shape), None), into)
    return Call(op, [x], [output], x.devices, work, config=plan, link_bytes=plan.link_bytes)


class _Joins(NamedTuple):
    slots: Slots
    size: int
    picks: torch.Tensor  # the pool's slots, line after line
    in_order: bool  # then the pool is the result already


@lru_cache(maxsize=4096)
def _joins(lines: tuple[Chain, ...], pool: Slots, ours: Slots) -> _Joins:
    numbers: dict[Slots, int] = {}
    slots = [NONE] * len(ours)
    for line in lines:
        for device in line:
            if ours[device] != NONE:
                slots[device] = numbers.setdefault(tuple(pool[each] for each in line), len(numbers))
    picks = [slot for line in numbers for slot in line]
    return _Joins(tuple(slots), len(numbers), torch.tensor(picks, dtype=torch.int32), picks == [*range(len(picks))])


def _fetch(
    op: str, data: torch.Tensor, own: Slots, lines: tuple[Chain, ...], owners: tuple[int, ...], fabric: Fabric
) -> tuple[torch.Tensor, Slots]:
    """An array with the parts of all the lines in which this rank has a device."""
    if fabric.size == 1 or not crosses(lines, owners):
        return data, own
    fabric.agree()
    traffic, slots = gather_route(lines, owners, fabric.rank), list(own)
    arrivals = [device for _, devices in traffic.receives for device in devices]
    for slot, device in enumerate(arrivals, start=len(data)):
        slots[device] = slot
    pool = data.new_empty(len(data) + len(arrivals), *data.shape[1:])
    pool[: len(data)] = data
    sends = [Parcel(peer, data[[own[device] for device in devices]]) for peer, devices in traffic.sends]
    counts = [(peer, len(devices)) for peer, devices in traffic.receives]
    exchange.swap(fabric, op, sends, exchange.runs(pool[len(data) :], counts))
    return pool, tuple(slots)


_Join = Callable[[Backend, Packed, torch.Tensor, torch.Tensor], None]  # into an array, the picked slots of a pool


def _join_bytes(x: Operand, dim: int) -> _Join:
    outer, is_last = math.prod(x.shape[:dim]), dim == len(x.shape) - 1

    def join(backend: Backend, out: Packed, pool: torch.Tensor, picks: torch.Tensor) -> None:
        joins, (_, panels, rows, segment), picks = len(out), pool.shape, picks.to(pool.device)
        if is_last:
            torch.index_select(pool, 0, picks, out=as_torch(out).view(-1, panels, rows, segment))
        else:
            parts = pool.index_select(0, picks).view(joins, -1, panels, outer, rows // outer, segment)
            as_torch(out).view(joins, panels, outer, -1, rows // outer, segment).copy_(parts.permute(0, 2, 3, 1, 4, 5))

    return join


def _join_columns(x: Operand, plan: Transfer) -> _Join:
    """Parts that end inside a panel. Block floats are packed once, in their new blocks."""
    size, format = plan.way.size, x.format
    parts = [Stored(Array(x.shape, format, 0, Affine(entry))) for entry in range(size)]
    place = Stored(Array(plan.output.shape, format, 1))
    writes = moves.joined(place, parts, plan.dim)
    program = lower(
        [each._replace(value=pack(each.value, format)) for each in writes] if format.block_bits else writes, 2
    )
    return lambda backend, out, pool, picks: backend.run(program, (pool, out), np.reshape(picks.numpy(), (-1, size)))
