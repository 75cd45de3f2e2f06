"""Reduce-scatter: each device of a line gets one slice of the sum of the line's parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops import arguments
from meshtwin.ops.collectives import call
from meshtwin.ops.collectives.gather import gather
from meshtwin.ops.collectives.sums import slicer, sum_slices
from meshtwin.ops.declaration import Like, Semaphores, declare, example
from meshtwin.ops.movement import concat, reshape
from meshtwin.programs.chains import Terms
from meshtwin.rules.collectives.verdicts import check_staging, labels_after, plan_scatter, staging_bytes
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, Staging, destination
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Store
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    MemoryConfig,
    Refusal,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.value import flag, instance, items, optional

_BUFFERS = "persistent_output_buffers"


_X = Like((2, 33, 256))


def _ideal(parts: torch.Tensor, dim: int, **_: Any) -> torch.Tensor:
    return torch.stack(parts.sum(0).chunk(len(parts), dim))


@declare(
    example(_X, dim=-1, multi_device_global_semaphore=Semaphores(3), barrier_semaphore=Semaphores()),
    ideal=_ideal,
    verified="collectives, collectives_ring",
    within="experimental",
    across_devices=True,
    error=0.001,
)
def reduce_scatter_minimal_async(
    input_tensor: Tensor,
    persistent_output_buffers: Sequence[Tensor] | None = None,
    dim: int | None = None,
    multi_device_global_semaphore: Sequence[GlobalSemaphore] | None = None,
    *,
    barrier_semaphore: GlobalSemaphore | None = None,
    num_links: int | None = None,
    memory_config: MemoryConfig | None = None,
    intermediate_memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    subdevice_id: SubDeviceId | None = None,
    cluster_axis: int | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Tensor:
    """Sum the parts, rounding at every hop, and split the sum along `dim`. The buffers are [staging, output]."""
    x = input_tensor
    mesh, way = on_device("input_tensor", x), (cluster_axis, topology, num_links, subdevice_id)
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config)
    signals = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    buffers = () if persistent_output_buffers is None else items(_BUFFERS, persistent_output_buffers)
    if len(buffers) > 2:
        raise Refusal(f"{_BUFFERS} has {len(buffers)} tensors; give [staging, output]")
    for index, each in enumerate(buffers):
        instance(f"{_BUFFERS}[{index}]", each, Tensor)
    if len({id(each.buffer) for each in (x, *buffers)}) <= len(buffers):
        raise Refusal(f"input_tensor and {_BUFFERS} share a buffer, and would overwrite each other; allocate each anew")
    memory = memory_config or x.memory_config() if len(buffers) == 2 else memory_config
    options = way, dim, memory, intermediate_memory_config, compute_kernel_config
    watch = call.races(mesh, signals, 3, buffers, lambda results: buffers[:1])
    return apply(_scatter_rule, (x, "reduce_scatter_minimal_async", *options), {_BUFFERS: buffers}, watch=watch)


@declare(
    example(_X, -1),
    example(Like((4, 8, 40)), 1),
    example(Like((4, 8, 40)), 2),
    ideal=_ideal,
    verified=None,
    across_devices=True,
    error=0.001,
)
def reduce_scatter(
    input_tensor: Tensor,
    dim: int,
    *,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config: MemoryConfig | None = None,
    intermediate_memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    use_l1_small_for_semaphores: bool = False,
) -> Tensor:
    """`reduce_scatter_minimal_async` with semaphores of its own. Without an axis, a 2D mesh sums over both."""
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    flag("use_l1_small_for_semaphores", use_l1_small_for_semaphores)
    arguments.output_options(None, memory_config)
    x, ways = input_tensor, call.plain_ways(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    options = intermediate_memory_config, compute_kernel_config
    memory = memory_config or (x.memory_config() if output_tensor is None else None)
    for way in ways[:-1]:
        x = _scatter("reduce_scatter", x, way, dim, MemoryConfig(), *options)
    return _scatter("reduce_scatter", x, ways[-1], dim, memory, *options, output_tensor)


@declare(
    example(_X),
    example(Like()),
    ideal=lambda parts: parts.sum(0).expand_as(parts),
    verified=None,
    across_devices=True,
    error=0.001,
)
def all_reduce(
    input_tensor: Tensor,
    *,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config: MemoryConfig | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
) -> Tensor:
    """The sum on every device: a reduce-scatter and a gather, along the last dim that splits into whole tiles."""
    x, ways = input_tensor, call.plain_ways(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    arguments.output_options(None, memory_config)
    memory, shape = memory_config or x.memory_config(), x.shape
    for way in ways:
        count = call.route_of(Operand("input_tensor", 0, x), *way).size
        units = [size / TILE_SIZE if dim >= len(shape) - 2 else size for dim, size in enumerate(shape)]
        dim = max((dim for dim, each in enumerate(units) if each % count == 0), default=None)
        if dim is None:  # the first device sums whole copies
            copies = concat([reshape(x, (1, *shape), memory_config=MemoryConfig())] * count)
            summed = _scatter("all_reduce", copies, (way[0], Topology.Linear, *way[2:]), 0, None)
            x = reshape(gather("all_reduce", summed, way, 0, None)[:1], shape, memory_config=memory)
        else:
            x = gather("all_reduce", _scatter("all_reduce", x, way, dim, MemoryConfig()), way, dim, memory)
    return x


def _scatter(
    op: str,
    x: Tensor,
    way: call.Way,
    dim: int,
    memory_config: MemoryConfig | None,
    staging_memory: MemoryConfig | None = None,
    compute: WormholeComputeKernelConfig | None = None,
    into: Tensor | None = None,
) -> Tensor:
    watch = call.races(on_device("input_tensor", x), None, 3, [into])
    options = way, dim, memory_config, staging_memory, compute
    return apply(_scatter_rule, (x, op, *options), {"output_tensor": into}, watch=watch)


def _scatter_rule(
    input_tensor: Operand,
    op: str,
    way: call.Way,
    dim: int,
    memory_config: MemoryConfig | None,
    staging_memory: MemoryConfig | None,
    compute: WormholeComputeKernelConfig | None,
    persistent_output_buffers: Sequence[Operand] = (),
    output_tensor: Operand | None = None,
) -> Call:
    x, route, site = input_tensor, call.route_of(input_tensor, *way), input_tensor.site
    optional("intermediate_memory_config", staging_memory, MemoryConfig)
    optional("compute_kernel_config", compute, WormholeComputeKernelConfig)
    staging, into = (*persistent_output_buffers, None, None)[:2] if output_tensor is None else (None, output_tensor)
    name = "output_tensor" if output_tensor is not None else f"{_BUFFERS}[1]"
    staged, given = destination(f"{_BUFFERS}[0]", staging, x, x.devices), destination(name, into, x, x.devices)
    plan = plan_scatter(
        x.spec, dim_of("dim", dim, x.shape), route, memory_config or (given and given.memory_config), name, given
    )
    if staged is not None and plan.whole_tiles:
        check_staging(x.spec, route, staged)
    *batch, rows, columns = 1, *plan.output.shape
    wide = x.dtype is DataType.FLOAT32 or (compute is not None and compute.fp32_dest_acc_en)
    terms, sliced = Terms(site.machine.chip, (math.prod(batch), rows, columns), x.format, wide), slicer(x, plan)
    ring_order = route.ring and route.size % 2 == 0 and plan.whole_tiles and plan.dim >= len(x.shape) - 2

    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        pool, lines = sliced(backend, sources[0].data), route.lines
        sum_slices(op, backend, fabric, targets[0], pool, sources[0].slots, site.owners, lines, ring_order, terms)

    size = staging_bytes(x.spec, route, staging_memory) if staged is None and plan.whole_tiles else 0
    purpose = "the reduce-scatter's staging tensor (see intermediate_memory_config)"
    return Call(
        op,
        [x],
        [Output(plan.output, labels_after(x.labels, route, len(x.shape), plan.dim), into)],
        x.devices,
        work,
        staging=Staging((staging_memory or x.memory_config).buffer_type, size, purpose),
        config=plan,
        link_bytes=plan.link_bytes,
    )
