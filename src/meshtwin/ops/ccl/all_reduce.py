"""All-reduce: every device of a line gets the sum of the line's parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.all_gather import gather
from meshtwin.ops.ccl.call import COUNTERS, Counters, collective, counted, route_of, through_buffer
from meshtwin.ops.ccl.joins import summed_copies
from meshtwin.ops.ccl.programs.copies import in_pairs, in_turn
from meshtwin.ops.ccl.reduce_scatter import scatter
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules.algorithms import BOTH_AXES, gather_link_bytes, is_small, reduced_dim
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.verdicts import Transfer, check_reduction_buffer, plan_copies, topology_after
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value
from meshtwin.rules.memory import bank_bytes
from meshtwin.runtime.calls import Alias, Signals, Staging, result_of
from meshtwin.runtime.operands import Mesh, Operand, Semaphore
from meshtwin.spec import DataType, MemoryConfig, ReduceType, Refusal, SubDeviceId, Topology

_ASYNC = "all_reduce_async"
_SPLITS, _RAGGED = Like((2, 33, 256)), Like((1, 33, 70))


_Semaphores: TypeAlias = tuple[
    Sequence[Semaphore] | None, Semaphore | None
]  # the counters and the barrier of one stage
_OWN: _Semaphores = None, None  # those of the plain op


def _ideal(parts: torch.Tensor, num_devices: Any = None, math_op: Any = None) -> torch.Tensor:
    return parts.sum(0).expand_as(parts)


@op(
    example(_SPLITS),
    example(_RAGGED),
    ideal=_ideal,
    verified="collectives_generic",
    across_devices=True,
    error=0.001,
    guesses=["what `reduce_scatter` warns for", "tile padding in the dim that would split"],
)
def all_reduce(
    input_tensor: Operand,
    *,
    cluster_axis: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config: MemoryConfig | None = None,
    num_links: int | None = None,
    topology: Topology | None = None,
) -> Operand:
    """Gives every device of a line the sum of the line's parts: a `reduce_scatter` along the last dim that splits into
    whole tiles, and an `all_gather`. Without such a dim, every device sums all the copies.

    Unverified: the same as for `reduce_scatter`, and tile padding in the dim that would split.

    Args:
        input_tensor: A part on each device.
        cluster_axis: 0 for the lines down the mesh's columns, 1 for those along its rows.
        memory_config: Where the result lies; by default, as the input does.
        topology: A ring or a line; by default the fabric's.

    Returns:
        The sum, in the input's shape, on each device.

    Example:
        >>> parts = torch.arange(8.0).repeat_interleave(256)[None]  # device n gets a row of 256 times n
        >>> columns = ttnn.ShardTensorToMesh(mesh, dim=1)
        >>> x = ttnn.from_torch(parts, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=columns)
        >>> total = ttnn.to_torch(ttnn.get_device_tensors(ttnn.all_reduce(x))[0])
        >>> list(total.shape), total[0, 0].item()
        ([1, 256], 28.0)
    """
    x, per_axis = input_tensor, CclArgs(cluster_axis, topology, num_links).in_turn(input_tensor.mesh_spec.shape)
    for ccl_args in per_axis:
        x = _reduce("all_reduce", x, ccl_args, memory_config, guesses=[BOTH_AXES] if len(per_axis) > 1 else [])
    return x


def _along_axis(
    input_tensor: Operand,
    cluster_axis: int | None = None,
    mesh_device: Mesh | None = None,
    barrier_semaphores: Counters | None = None,
    rs_global_semaphores: Counters | None = None,
    ag_global_semaphores: Counters | None = None,
    math_op: ReduceType | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    topology: Topology | None = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
) -> Operand:
    x, ccl_args = input_tensor, CclArgs(cluster_axis, topology, num_links)
    if mesh_device is None or math_op is None:
        raise TypeError(f"{_ASYNC} needs math_op, and either mesh_device or num_devices")
    stages = _stages(barrier_semaphores, rs_global_semaphores, ag_global_semaphores)
    dim, _ = reduced_dim(x.spec, route_of(x, ccl_args, mesh_device).size)
    if cluster_axis is None and stages[1] is not _OWN and dim is not None:
        raise Refusal("with a mesh_device, ag_global_semaphores need an axis to gather along; pass cluster_axis")
    return _reduce(_ASYNC, _summed(x, math_op), ccl_args, memory_config, stages[0], stages[1])


def _into_buffer(
    input_tensor: Operand,
    buffer_tensor: Operand,
    cluster_axis: int,
    mesh_device: Mesh,
    multi_device_global_semaphore: Counters,
    *,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    use_noc1_only: bool = False,
    use_optimal_ccl_for_llama: bool = False,
    fp32_dest_acc: bool = False,
) -> Operand:
    route = route_of(input_tensor, CclArgs(cluster_axis, topology, 1 if num_links is None else num_links), mesh_device)
    (semaphore,) = counted(COUNTERS, multi_device_global_semaphore, 1)
    return reduce_in_buffer(_ASYNC, input_tensor, buffer_tensor, semaphore, route, memory_config, dtype, fp32_dest_acc)


def reduce_in_buffer(
    op: str,
    x: Operand,
    buffer: Operand,
    semaphore: Semaphore,
    route: Route,
    memory: MemoryConfig | None,
    dtype: DataType | None,
    fp32_dest: bool = False,
) -> Operand:
    """Every device adds up the copies in pairs, in the order of the line."""
    fields = through_buffer(x, buffer, semaphore, route)
    plan = plan_copies(x.spec, route, memory, dtype)._replace(whole_tiles=True)
    check_reduction_buffer(x.spec, buffer.spec, plan.output, route)
    t, format = Kernel(route.machine.chip, fp32_dest), format_of(plan.output.dtype)
    guesses = ["a buffer_tensor and a float32 input"] * (x.dtype is DataType.FLOAT32)
    return _copies(op, x, plan, lambda copies: pack(in_pairs(t, copies), format), guesses=guesses, **fields)


@op(
    *(
        example(x, 4, Semaphores(2), Semaphores(3), Semaphores(2), ReduceType.Sum, topology=Topology.Linear)
        for x in (_SPLITS, _RAGGED)
    ),
    ideal=_ideal,
    verified=None,
    within="experimental",
    across_devices=True,
    error=0.001,
    overloads=[_along_axis, _into_buffer],
    guesses=[
        "what `reduce_scatter` warns for",
        "tile padding in the dim that would split",
        "semaphores on a ring, up to 512 KiB",
        "float32 with a `buffer_tensor`",
    ],
)
def all_reduce_async(
    input_tensor: Operand,
    num_devices: int,
    barrier_semaphores: Counters,
    rs_global_semaphores: Counters,
    ag_global_semaphores: Counters,
    math_op: ReduceType,
    *,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
) -> Operand:
    """`all_reduce` with the caller's semaphores, with which it is never direct; or of WIDTH shards, into a buffer.

    After `input_tensor`, TTNN's three forms take:

    - `num_devices, barrier_semaphores, rs_global_semaphores, ag_global_semaphores, math_op`
    - `cluster_axis, mesh_device`, and the same four, of which the semaphores may be left out
    - `buffer_tensor, cluster_axis, mesh_device, multi_device_global_semaphore`, for WIDTH shards, added in pairs
    """
    x, ccl_args = input_tensor, CclArgs(None, topology, num_links)
    if num_devices != (size := route_of(x, ccl_args).size):
        raise Refusal(f"num_devices is {num_devices}, but the sum runs over all of the mesh; pass {size}")
    stages = _stages(barrier_semaphores, rs_global_semaphores, ag_global_semaphores)
    return _reduce(_ASYNC, _summed(x, math_op), ccl_args, memory_config, stages[0], stages[1])


def _stages(barriers: Any, for_scatter: Any, for_gather: Any) -> list[_Semaphores]:
    """Without barriers, or without its own counters, a stage is the plain op."""
    pair = () if barriers is None else counted("barrier_semaphores", barriers, 2)
    scattering = () if for_scatter is None else counted("rs_global_semaphores", for_scatter, 3)
    gathering = () if for_gather is None else counted("ag_global_semaphores", for_gather, 2)
    return [(counters, pair[at]) if pair and counters else _OWN for at, counters in enumerate((scattering, gathering))]


def _summed(x: Operand, math_op: ReduceType) -> Operand:
    hazard = (
        f"{_ASYNC} ignores math_op={math_op!r} and sums, as it does on hardware. Pass ReduceType.Sum, or use "
        "all_gather and a reduction"
    )
    return x if math_op is ReduceType.Sum else result_of(Alias(x, hazards=[hazard]))


def _reduce(
    op: str,
    x: Operand,
    ccl_args: CclArgs,
    memory: MemoryConfig | None,
    scattering: _Semaphores = _OWN,
    gathering: _Semaphores = _OWN,
    guesses: Sequence[str] = (),
) -> Operand:
    route = route_of(x, ccl_args)
    dim, doubts = reduced_dim(x.spec, route.size)
    if dim is not None:
        if scattering is not _OWN and route.ring and is_small(x.spec):
            guesses = [*guesses, "semaphores on a ring, with which slices are taken not to go directly"]
        summed = scatter(op, x, ccl_args, dim, MemoryConfig(), *scattering, guesses=guesses)
        return gather(op, summed, route, dim, memory or x.memory_config, None, *gathering)
    plan = plan_copies(x.spec, route, memory)
    buffer_type, (*batch, rows, columns) = plan.output.memory_config.buffer_type, (1, 1, *x.shape)
    gathered = x.spec.replace(
        shape=(route.size * math.prod(batch), rows, columns), memory_config=MemoryConfig(buffer_type=buffer_type)
    )
    staging = Staging(buffer_type, bank_bytes(gathered, route.machine), "the copies that an all-reduce gathers")
    total = partial(in_turn, route.machine.chip, x.dtype)
    return _copies(op, x, plan, total, guesses=[*guesses, *doubts], staging=staging, signals=Signals(route.axis))


def _copies(op: str, x: Operand, plan: Transfer, total: Callable[[Value], Value], **more: Any) -> Operand:
    launch, link_bytes = summed_copies(op, x, plan, total), gather_link_bytes(x.spec, plan.route)
    topologies = [topology_after(x.topology, plan.route, len(x.shape), None)]
    return result_of(
        collective(
            op,
            [x],
            [plan.output],
            [launch],
            plan=plan,
            link_bytes=link_bytes,
            topologies=topologies,
            cost=partial(costs.gather, plan.route),
            **more,
        )
    )
