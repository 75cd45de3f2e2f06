"""Reduce-scatter: each device of a line gets one slice of the sum of the line's parts."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import ref

from meshtwin.backends.protocol import Backend
from meshtwin.ops import arguments
from meshtwin.ops.collectives import call
from meshtwin.ops.collectives.gather import gather
from meshtwin.ops.collectives.sums import slices, sum_slices
from meshtwin.ops.movement import concat, reshape
from meshtwin.rules.collectives.verdicts import Route, check_staging, labels_after, plan_scatter, staging_bytes
from meshtwin.runtime import results
from meshtwin.runtime.launch import launch
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    MemoryConfig,
    Refusal,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, instance, integer, items, optional

_BUFFERS = "persistent_output_buffers"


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
    mesh, way = call.route_of(x, cluster_axis, topology, num_links, subdevice_id)
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config)
    counters = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    buffers = () if persistent_output_buffers is None else items(_BUFFERS, persistent_output_buffers)
    if len(buffers) > 2:
        raise Refusal(f"{_BUFFERS} has {len(buffers)} tensors; give [staging, output]")
    for index, each in enumerate(buffers):
        results.destination(f"{_BUFFERS}[{index}]", instance(f"{_BUFFERS}[{index}]", each, Tensor), mesh, x.devices)
    if len({id(each.buffer) for each in (x, *buffers)}) <= len(buffers):
        raise Refusal(f"input_tensor and {_BUFFERS} share a buffer, and would overwrite each other; allocate each anew")
    staging, into = (*buffers, None, None)[:2]
    return _scatter(
        "reduce_scatter_minimal_async",
        x,
        mesh,
        way,
        dim,
        memory_config or x.memory_config() if into is not None else memory_config,
        intermediate_memory_config,
        compute_kernel_config,
        f"{_BUFFERS}[1]",
        into,
        staging,
        counters,
        barrier_semaphore,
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
    x, routes = input_tensor, call.plain_routes(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    options = intermediate_memory_config, compute_kernel_config
    memory = memory_config or (x.memory_config() if output_tensor is None else None)
    for mesh, way in routes[:-1]:
        x = _scatter("reduce_scatter", x, mesh, way, dim, MemoryConfig(), *options)
    return _scatter("reduce_scatter", x, *routes[-1], dim, memory, *options, "output_tensor", output_tensor)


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
    x, routes = input_tensor, call.plain_routes(input_tensor, cluster_axis, topology, num_links, subdevice_id)
    arguments.output_options(None, memory_config)
    memory, shape = memory_config or x.memory_config(), x.shape
    for mesh, way in routes:
        units = [size / TILE_SIZE if dim >= len(shape) - 2 else size for dim, size in enumerate(shape)]
        dim = max((dim for dim, count in enumerate(units) if count % way.size == 0), default=None)
        if dim is None:  # the first device sums whole copies
            copies = concat([reshape(x, (1, *shape), memory_config=MemoryConfig())] * way.size)
            summed = _scatter("all_reduce", copies, mesh, way._replace(ring=False), 0, None)
            x = reshape(gather("all_reduce", summed, mesh, way, 0, None)[:1], shape, memory_config=memory)
        else:
            x = gather("all_reduce", _scatter("all_reduce", x, mesh, way, dim, MemoryConfig()), mesh, way, dim, memory)
    return x


def _scatter(
    op: str,
    x: Tensor,
    mesh: MeshDevice,
    way: Route,
    dim: int | None,
    memory_config: MemoryConfig | None,
    staging_memory: MemoryConfig | None = None,
    compute: WormholeComputeKernelConfig | None = None,
    name: str = "",
    into: Tensor | None = None,
    staging: Tensor | None = None,
    counters: Sequence[GlobalSemaphore] | None = None,
    barrier: GlobalSemaphore | None = None,
) -> Tensor:
    optional("intermediate_memory_config", staging_memory, MemoryConfig)
    optional("compute_kernel_config", compute, WormholeComputeKernelConfig)
    destination = results.destination(name, into, mesh, x.devices)
    memory = memory_config or (destination and destination.memory_config)
    plan = plan_scatter(x.spec, integer("dim", dim, low=-MAX_SIZE), way, memory, name, destination)
    if not plan.whole_tiles:
        counters = None
    elif counters is not None:
        call.check_count(op, counters, 3)
    if staging is not None and plan.whole_tiles:
        check_staging(x.spec, way, staging.spec)
    check_races = call.race_check(op, mesh, way, counters, barrier, [t for t in (staging, into) if t is not None])
    source, shape = x.buffer.store, x.shape
    wide = x.dtype is DataType.FLOAT32 or (compute is not None and compute.fp32_dest_acc_en)
    ring_order = way.ring and way.size % 2 == 0 and plan.whole_tiles and plan.dim >= len(shape) - 2
    matrix_rows = (1, *plan.output.shape)[-2]

    def work(backend: Backend) -> None:
        check_races(*watched)
        pool = slices(backend, source.data, shape, plan.dim, way.size)
        sum_slices(op, backend, target, pool, source.slots, mesh, way.lines, ring_order, wide, matrix_rows)

    # The staging tensor lies above the output while the op runs, and leaves a hole there.
    size = staging_bytes(x.spec, way, staging_memory) if staging is None and plan.whole_tiles else 0
    allocator = mesh.memories[(staging_memory or x.spec.memory_config).buffer_type]
    address = allocator.allocate(size, "the reduce-scatter's staging tensor (see intermediate_memory_config)")
    try:
        result = results.result(plan.output, mesh, labels_after(x.labels, way, len(shape), plan.dim), x.devices, into)
        target, watched = result.buffer.store, [ref(each.buffer) for each in (result, staging) if each is not None]
        launch(op, mesh, work, (x,), (result,), config=plan, link_bytes=plan.link_bytes)
    finally:
        allocator.release(address, size)
    return result
