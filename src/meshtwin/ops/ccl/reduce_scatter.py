"""Reduce-scatter: each device of a line gets one slice of the sum of the line's parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.call import COUNTERS, Counters, check_tuning, collective, route_of, signals_of
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules.algorithms import BOTH_AXES, Asked, scatter_algorithm
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.orders import Order
from meshtwin.ops.ccl.rules.verdicts import check_staging, plan_scatter, staging_bytes, topology_after
from meshtwin.ops.ccl.sums import scattered_sum
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Staging, result_of
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, Semaphore, destination
from meshtwin.spec import MemoryConfig, Refusal, SubDeviceId, Topology, WormholeComputeKernelConfig

_BUFFERS = "persistent_output_buffers"
_STAGING = "the reduce-scatter's staging tensor (see intermediate_memory_config)"
_X = Like((2, 33, 256))


def _ideal(parts: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack(parts.sum(0).chunk(len(parts), dim))


@op(
    example(_X, dim=-1, multi_device_global_semaphore=Semaphores(3), barrier_semaphore=Semaphores()),
    ideal=_ideal,
    verified="collectives, collectives_ring, collectives_generic",
    within="experimental",
    across_devices=True,
    error=0.001,
    guesses=["what `reduce_scatter` warns for", "slices that are not whole tiles"],
)
def reduce_scatter_minimal_async(
    input_tensor: Operand,
    persistent_output_buffers: Sequence[Operand] | None = None,
    dim: int | None = None,
    multi_device_global_semaphore: Counters | None = None,
    *,
    barrier_semaphore: Semaphore | None = None,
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
) -> Operand:
    """Sum the parts, rounding at every hop, and split the sum along `dim`. The buffers are [staging, output].

    Unverified: slices that are not whole tiles, rings of other than 8, and on a ring, a batch dim of a rank other than
    4, or dim 0 with the 32-bit register or without `num_links` and `num_workers_per_link`, which set its order.
    """
    x, buffers = input_tensor, persistent_output_buffers or ()
    check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    if len(buffers) > 2:
        raise Refusal(f"{_BUFFERS} has {len(buffers)} tensors; give [staging, output]")
    if dim is None or multi_device_global_semaphore is None:
        raise TypeError(f"reduce_scatter_minimal_async needs dim and {COUNTERS}")
    return scatter(
        "reduce_scatter_minimal_async",
        x,
        CclArgs(cluster_axis, topology, num_links),
        dim,
        memory_config or x.memory_config if len(buffers) == 2 else memory_config,
        multi_device_global_semaphore,
        barrier_semaphore,
        buffers=buffers,
        staging_memory=intermediate_memory_config,
        compute=compute_kernel_config,
        workers_per_link=num_workers_per_link,
    )


@op(
    example(_X, -1),
    example(Like((4, 8, 40)), 1),
    example(Like((4, 8, 40)), 2),
    ideal=_ideal,
    verified="collectives_generic",
    across_devices=True,
    error=0.001,
    guesses=[
        "a ring of other than 8 devices, which if odd takes a line's order unless it goes directly",
        "on a ring, over 32 KiB of whole tiles that no argument tunes",
        "on a ring, a batch dim of a rank other than 4",
        "on a ring, dim 0 with the 32-bit register, or without both `num_links` and `num_workers_per_link`",
        "both axes of a 2D mesh",
        "a row-major input",
        "bfloat4_b that is summed as bfloat16",
    ],
)
def reduce_scatter(
    input_tensor: Operand,
    dim: int,
    *,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config: MemoryConfig | None = None,
    intermediate_memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    use_l1_small_for_semaphores: bool = False,
) -> Operand:
    """Sums the parts of a line, and gives each device one slice of the sum. It is `reduce_scatter_minimal_async` with
    semaphores of its own and the fabric's topology. On a ring, up to 512 KiB of whole tiles go directly to their owners
    and are rounded once, unless an argument tunes the ring.

    Unverified: over 32 KiB of those, both axes of a 2D mesh, row-major inputs, ragged bfloat4_b, and the same rings as
    for the async op.

    Args:
        input_tensor: A part on each device.
        dim: The dim that is split, whose size the number of devices must divide.
        cluster_axis: 0 for the lines down the mesh's columns, 1 for those along its rows.
        memory_config: Where the result lies; by default, as the input does.
        topology: A ring or a line; by default the fabric's.
        output_tensor: A tensor to write into.

    Returns:
        On the line's n-th device, the n-th slice of the sum.

    Example:
        >>> parts = torch.arange(8.0).repeat_interleave(256)[None]  # device n gets a row of 256 times n
        >>> columns = ttnn.ShardTensorToMesh(mesh, dim=1)
        >>> x = ttnn.from_torch(parts, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=columns)
        >>> piece = ttnn.to_torch(ttnn.get_device_tensors(ttnn.reduce_scatter(x, dim=1))[0])
        >>> list(piece.shape), piece[0, 0].item()
        ([1, 32], 28.0)
    """
    check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    x, (*first, last) = input_tensor, CclArgs(cluster_axis, topology, num_links).in_turn(input_tensor.mesh_spec.shape)
    options: dict[str, Any] = {
        "staging_memory": intermediate_memory_config,
        "compute": compute_kernel_config,
        "workers_per_link": num_workers_per_link,
        "tuned": any((use_l1_small_for_semaphores, chunks_per_sync, num_workers_per_link, num_buffers_per_channel)),
        "guesses": [BOTH_AXES] if first else [],
    }
    memory = memory_config or (x.memory_config if output_tensor is None else None)
    for ccl_args in first:
        x = scatter("reduce_scatter", x, ccl_args, dim, MemoryConfig(), **options)
    return scatter("reduce_scatter", x, last, dim, memory, output_tensor=output_tensor, **options)


def scatter(
    op: str,
    x: Operand,
    ccl_args: CclArgs,
    dim: int,
    memory_config: MemoryConfig | None,
    counters: Counters | None = None,
    barrier: Semaphore | None = None,
    *,
    buffers: Sequence[Operand] = (),
    output_tensor: Operand | None = None,
    staging_memory: MemoryConfig | None = None,
    compute: WormholeComputeKernelConfig | None = None,
    workers_per_link: int | None = None,
    tuned: bool = False,
    guesses: Sequence[str] = (),
) -> Operand:
    """With `counters` it is the async op."""
    route, is_async = route_of(x, ccl_args), counters is not None
    staging, into = (*buffers, None, None)[:2] if output_tensor is None else (None, output_tensor)
    name = "output_tensor" if output_tensor is not None else f"{_BUFFERS}[1]"
    staged, given = destination(f"{_BUFFERS}[0]", staging, x, x.devices), destination(name, into, x, x.devices)
    memory = memory_config or (given and given.memory_config)
    plan = plan_scatter(x.spec, dim_of("dim", dim, x.shape), route, memory, name, given)
    if staged is not None and plan.whole_tiles:
        check_staging(x.spec, route, staged, f"{_BUFFERS}[0], the staging buffer,")
    tuned, fp32_dest = (
        tuned or staging_memory is not None or compute is not None,
        bool(compute and compute.fp32_dest_acc_en),
    )
    algorithm = scatter_algorithm(x.spec, plan, Asked(is_async, tuned, fp32_dest, ccl_args.num_links, workers_per_link))
    size = staging_bytes(x.spec, route, staging_memory) if staged is None and plan.whole_tiles else 0
    call = collective(
        op,
        [x],
        [plan.output],
        [scattered_sum(op, x.spec, x.mesh_spec.owners, plan, algorithm)],
        [into],
        plan=plan._replace(label=f"{plan}, direct") if algorithm.order is Order.DIRECT else plan,
        link_bytes=algorithm.link_bytes,
        cost=partial(costs.scatter, route),
        topologies=[topology_after(x.topology, route, len(x.shape), plan.dim)],
        guesses=[*guesses, *algorithm.guesses],
        facts=Facts(fp32_dest=algorithm.fp32_dest),
        apart=[(each, other) for at, each in enumerate(buffers) for other in (x, *buffers[:at])],
        staging=Staging((staging_memory or x.memory_config).buffer_type, size, _STAGING),
        signals=signals_of(op, plan, counters, barrier, 3, persistent=buffers, rereads=buffers[:1]),
    )
    return result_of(call)
