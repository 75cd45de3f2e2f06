"""All-gather: every device of a line gets all of the line's parts, joined."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import ref

import torch

from meshtwin.backends.protocol import NONE, PANEL, Backend, Packed
from meshtwin.fabric import Fabric, Parcel
from meshtwin.ops import arguments, dense
from meshtwin.ops.collectives import call
from meshtwin.rules.collectives.orders import Chain
from meshtwin.rules.collectives.routes import crosses, gather_route
from meshtwin.rules.collectives.verdicts import Route, labels_after, plan_gather
from meshtwin.runtime import exchange, results
from meshtwin.runtime.launch import launch
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Slots, Store
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import CoreRangeSet, MemoryConfig, Refusal, Shape, SubDeviceId, Topology
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, integer

_POSITIONAL = (
    ("dim", call.COUNTERS),
    ("persistent_output_buffer", "dim", call.COUNTERS),
    ("dim", "cluster_axis", "mesh_device", "topology", call.COUNTERS),
)


def all_gather_async(input_tensor: Tensor, *given: Any, **named: Any) -> Tensor:
    """Join the parts along `dim`. After `input_tensor`, TTNN's three forms take, by position or by name:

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
    mesh, way = call.route_of(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    if mesh_device is not None and mesh_device is not mesh:
        raise Refusal(f"mesh_device is not the mesh of input_tensor, {mesh} with id {mesh.id()}; pass that one")
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config, sub_core_grids)
    flag("use_optimal_ccl_for_llama", use_optimal_ccl_for_llama)
    flag("use_broadcast", use_broadcast)
    counters = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if persistent_output_tensor is not None and persistent_output_buffer is not None:
        raise TypeError("persistent_output_tensor and persistent_output_buffer are one argument; pass only one")
    name = "persistent_output_buffer" if persistent_output_tensor is None else "persistent_output_tensor"
    into = persistent_output_buffer if persistent_output_tensor is None else persistent_output_tensor
    return gather(
        "all_gather_async", input_tensor, mesh, way, dim, memory_config, name, into, counters, barrier_semaphore
    )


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
    x, routes = input_tensor, call.plain_routes(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    for mesh, way in routes[:0:-1]:
        x = gather("all_gather", x, mesh, way, dim, MemoryConfig())
    memory = memory_config or (input_tensor.memory_config() if output_tensor is None else None)
    return gather("all_gather", x, *routes[0], dim, memory, "output_tensor", output_tensor)


def gather(
    op: str,
    x: Tensor,
    mesh: MeshDevice,
    way: Route,
    dim: int,
    memory_config: MemoryConfig | None,
    name: str = "",
    into: Tensor | None = None,
    counters: Sequence[GlobalSemaphore] | None = None,
    barrier: GlobalSemaphore | None = None,
) -> Tensor:
    destination = results.destination(name, into, mesh, x.devices)
    plan = plan_gather(x.spec, integer("dim", dim, low=-MAX_SIZE), way, memory_config, name, destination)
    if not plan.whole_tiles:
        counters = None
    elif counters is not None:
        call.check_count(op, counters, 2)
    check_races = call.race_check(op, mesh, way, counters, barrier, () if into is None else (into,))
    result = results.result(plan.output, mesh, labels_after(x.labels, way, len(x.shape), None), x.devices, into)
    source, target, shape, watched = x.buffer.store, result.buffer.store, x.shape, ref(result.buffer)

    def work(backend: Backend) -> None:
        check_races(watched)
        pool, slots = _fetch(op, source, way.lines, mesh.owners, mesh.fabric)
        joins = _joins(way.lines, slots, source.slots)
        whole_panels = plan.dim == len(shape) - 1 and shape[-1] % PANEL == 0
        if whole_panels and joins.in_order and pool.shape[0] == joins.size * way.size and pool.is_contiguous():
            sharer = source if pool is source.data else target
            target.share(sharer, joins.slots, pool.view(joins.size, way.size * pool.shape[1], *pool.shape[2:]))
        elif (out := target.claim(backend, joins.slots, joins.size)).numel():
            _join(backend, out, pool, joins.picks, shape, plan.dim)

    launch(op, mesh, work, (x,), (result,), config=plan, link_bytes=plan.link_bytes)
    return result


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
    op: str, source: Store, lines: tuple[Chain, ...], owners: tuple[int, ...], fabric: Fabric
) -> tuple[Packed, Slots]:
    """An array with the parts of all the lines in which this rank has a device."""
    if fabric.size == 1 or not crosses(lines, owners):
        return source.data, source.slots
    fabric.agree()
    traffic, data, slots = gather_route(lines, owners, fabric.rank), source.data, list(source.slots)
    arrivals = [device for _, devices in traffic.receives for device in devices]
    for slot, device in enumerate(arrivals, start=len(data)):
        slots[device] = slot
    pool = data.new_empty(len(data) + len(arrivals), *data.shape[1:])
    pool[: len(data)] = data
    sends = [Parcel(peer, data[[source.slots[device] for device in devices]]) for peer, devices in traffic.sends]
    counts = [(peer, len(devices)) for peer, devices in traffic.receives]
    exchange.swap(fabric, op, sends, exchange.runs(pool[len(data) :], counts))
    return pool, tuple(slots)


def _join(backend: Backend, out: Packed, pool: Packed, picks: torch.Tensor, shape: Shape, dim: int) -> None:
    (joins, _, _, segment), (_, panels, rows, _) = out.shape, pool.shape
    size = picks.shape[0] // joins
    if dim < len(shape) - 1:
        outer = math.prod(shape[:dim])
        parts = pool.index_select(0, picks.to(pool.device)).view(joins, size, panels, outer, -1, segment)
        out.view(joins, panels, outer, size, -1, segment).copy_(parts.permute(0, 2, 3, 1, 4, 5))
    elif shape[-1] % PANEL == 0:
        torch.index_select(pool, 0, picks.to(pool.device), out=out.view(joins * size, panels, rows, segment))
    else:
        parts = dense.values(backend, pool, (rows, shape[-1]), picks.numpy())
        dense.fill(backend, out, parts.view(joins, size, rows, -1).transpose(1, 2))
