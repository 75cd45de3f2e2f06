"""Reduce-scatter: each device of a line gets one slice of the sum of the line's parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, Semaphores, declare, example
from meshtwin.ops.ccl import call
from meshtwin.ops.ccl.rules.algorithms import BOTH_AXES, Asked, scatter_algorithm
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, ccl_args_of
from meshtwin.ops.ccl.rules.orders import Order
from meshtwin.ops.ccl.rules.verdicts import check_staging, plan_scatter, staging_bytes, topology_after
from meshtwin.ops.ccl.signals import Signals, races, semaphores
from meshtwin.ops.ccl.sums import scatter_work
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, Staging, destination
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import MemoryConfig, Refusal, SubDeviceId, Topology, WormholeComputeKernelConfig
from meshtwin.spec.value import flag, instance, items, optional

_BUFFERS = "persistent_output_buffers"
_STAGING = "the reduce-scatter's staging tensor (see intermediate_memory_config)"
_X = Like((2, 33, 256))


def _ideal(parts: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack(parts.sum(0).chunk(len(parts), dim))


@declare(
    example(_X, dim=-1, multi_device_global_semaphore=Semaphores(3), barrier_semaphore=Semaphores()),
    ideal=_ideal,
    verified="collectives, collectives_ring, collectives_generic",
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
    """Sum the parts, rounding at every hop, and split the sum along `dim`. The buffers are [staging, output].

    Unverified: slices that are not whole tiles, rings of other than 8, and on a ring, a batch dim of a rank other than
    4, or dim 0 with the 32-bit register or without `num_links` and `num_workers_per_link`, which set its order.
    """
    x, mesh = input_tensor, on_device("input_tensor", input_tensor)
    ccl_args = ccl_args_of(cluster_axis, instance("topology", topology, Topology), num_links, subdevice_id)
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config)
    signals = semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    buffers = () if persistent_output_buffers is None else items(_BUFFERS, persistent_output_buffers)
    if len(buffers) > 2:
        raise Refusal(f"{_BUFFERS} has {len(buffers)} tensors; give [staging, output]")
    for index, each in enumerate(buffers):
        instance(f"{_BUFFERS}[{index}]", each, Tensor)
    if len({id(each.buffer) for each in (x, *buffers)}) <= len(buffers):
        raise Refusal(f"input_tensor and {_BUFFERS} share a buffer, and would overwrite each other; allocate each anew")
    memory = memory_config or x.memory_config() if len(buffers) == 2 else memory_config
    return scatter(
        "reduce_scatter_minimal_async",
        x,
        ccl_args,
        dim,
        memory,
        signals,
        persistent_output_buffers=buffers,
        staging_memory=intermediate_memory_config,
        compute=compute_kernel_config,
        workers_per_link=num_workers_per_link,
    )


@declare(
    example(_X, -1),
    example(Like((4, 8, 40)), 1),
    example(Like((4, 8, 40)), 2),
    ideal=_ideal,
    verified="collectives_generic",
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
    """`reduce_scatter_minimal_async` with semaphores of its own and the fabric's topology. On a ring, up to 512 KiB
    of whole tiles go directly to their owners and are rounded once, unless an argument tunes the ring.

    Unverified: over 32 KiB of those, both axes of a 2D mesh, row-major inputs, ragged bfloat4_b, and the same rings as
    for the async op.
    """
    tuning = chunks_per_sync, num_workers_per_link, num_buffers_per_channel
    call.check_tuning(*tuning)
    arguments.output_options(None, memory_config)
    small_l1 = flag("use_l1_small_for_semaphores", use_l1_small_for_semaphores)
    x, mesh = input_tensor, on_device("input_tensor", input_tensor)
    *first, last = ccl_args_of(cluster_axis, topology, num_links, subdevice_id).in_turn(mesh.shape)
    options: dict[str, Any] = {
        "staging_memory": intermediate_memory_config,
        "compute": compute_kernel_config,
        "workers_per_link": num_workers_per_link,
        "tuned": small_l1 or any(tuning),
        "guesses": [BOTH_AXES] if first else [],
    }
    memory = memory_config or (x.memory_config() if output_tensor is None else None)
    for ccl_args in first:
        x = scatter("reduce_scatter", x, ccl_args, dim, MemoryConfig(), **options)
    return scatter("reduce_scatter", x, last, dim, memory, output_tensor=output_tensor, **options)


def scatter(
    op: str,
    x: Tensor,
    ccl_args: CclArgs,
    dim: int | None,
    memory_config: MemoryConfig | None,
    signals: Signals | None = None,
    **options: Any,
) -> Tensor:
    """With `signals` it is the async op. `options` are the keywords of `_scatter`."""
    buffers = options.get(_BUFFERS, ())
    watch = races(on_device("input_tensor", x), signals, 3, buffers, lambda results: buffers[:1])
    return apply(_scatter, (x, op, ccl_args, dim, memory_config, signals is not None), options, watch=watch)


def _scatter(
    input_tensor: Operand,
    op: str,
    ccl_args: CclArgs,
    dim: int,
    memory_config: MemoryConfig | None,
    is_async: bool,
    *,
    persistent_output_buffers: Sequence[Operand] = (),
    output_tensor: Operand | None = None,
    staging_memory: MemoryConfig | None = None,
    compute: WormholeComputeKernelConfig | None = None,
    workers_per_link: int | None = None,
    tuned: bool = False,
    guesses: Sequence[str] = (),
) -> Call:
    x, route = input_tensor, call.route_of(input_tensor, ccl_args)
    optional("intermediate_memory_config", staging_memory, MemoryConfig)
    optional("compute_kernel_config", compute, WormholeComputeKernelConfig)
    staging, into = (*persistent_output_buffers, None, None)[:2] if output_tensor is None else (None, output_tensor)
    name = "output_tensor" if output_tensor is not None else f"{_BUFFERS}[1]"
    staged, given = destination(f"{_BUFFERS}[0]", staging, x, x.devices), destination(name, into, x, x.devices)
    memory = memory_config or (given and given.memory_config)
    plan = plan_scatter(x.spec, dim_of("dim", dim, x.shape), route, memory, name, given)
    if staged is not None and plan.whole_tiles:
        check_staging(x.spec, route, staged)
    tuned, fp32_dest = (
        tuned or staging_memory is not None or compute is not None,
        bool(compute and compute.fp32_dest_acc_en),
    )
    algorithm = scatter_algorithm(x.spec, plan, Asked(is_async, tuned, fp32_dest, ccl_args.num_links, workers_per_link))
    size = staging_bytes(x.spec, route, staging_memory) if staged is None and plan.whole_tiles else 0
    return Call(
        op,
        [x],
        [Output(plan.output, topology_after(x.topology, route, len(x.shape), plan.dim), into)],
        x.devices,
        scatter_work(op, x, plan, algorithm),
        [*guesses, *algorithm.guesses],
        staging=Staging((staging_memory or x.memory_config).buffer_type, size, _STAGING),
        config=plan._replace(label=f"{plan}, direct") if algorithm.order is Order.DIRECT else plan,
        link_bytes=algorithm.link_bytes,
    )
