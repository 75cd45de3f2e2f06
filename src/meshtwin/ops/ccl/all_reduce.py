"""All-reduce: every device of a line gets the sum of the line's parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, Semaphores, declare, example
from meshtwin.ops.ccl import call
from meshtwin.ops.ccl.all_gather import gather
from meshtwin.ops.ccl.joins import copies_work
from meshtwin.ops.ccl.programs.copies import in_pairs, in_turn
from meshtwin.ops.ccl.reduce_scatter import scatter
from meshtwin.ops.ccl.rules.algorithms import BOTH_AXES, gather_link_bytes, is_small, reduced_dim
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route, ccl_args_of, route_on
from meshtwin.ops.ccl.rules.verdicts import Transfer, check_reduction_buffer, plan_copies, topology_after
from meshtwin.ops.ccl.signals import COUNTERS, Signals, of_mesh, races
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value
from meshtwin.rules.memory import bank_bytes
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, Staging, check_place, operand
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.source import warn
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import DataType, HazardWarning, MemoryConfig, ReduceType, Refusal, SubDeviceId, Topology
from meshtwin.spec.value import flag, instance, integer

_ASYNC = "all_reduce_async"
_SPLITS, _RAGGED = Like((2, 33, 256)), Like((1, 33, 70))


class _Stages(NamedTuple):
    """The caller's semaphores for each."""

    scatter: Signals | None = None
    gather: Signals | None = None


def _ideal(parts: torch.Tensor) -> torch.Tensor:
    return parts.sum(0).expand_as(parts)


def _axis_only(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """No other argument of `all_reduce_async` has a meaning. By position, the axis is the only number."""
    has_mesh = "mesh_device" in kwargs or any(isinstance(each, MeshDevice) for each in args)
    numbers = [each for each in args[:2] if isinstance(each, int) and has_mesh]
    return {"cluster_axis": numbers[0] if numbers else kwargs.get("cluster_axis")}


@declare(
    example(_SPLITS), example(_RAGGED), ideal=_ideal, verified="collectives_generic", across_devices=True, error=0.001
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
    """`reduce_scatter` along the last dim that splits into whole tiles, and `all_gather`. Without such a dim, every
    device sums all the copies.

    Unverified: the same as for `reduce_scatter`, and tile padding in the dim that would split.
    """
    x, mesh = input_tensor, on_device("input_tensor", input_tensor)
    arguments.output_options(None, memory_config)
    per_axis = ccl_args_of(cluster_axis, topology, num_links, subdevice_id).in_turn(mesh.shape)
    for ccl_args in per_axis:
        x = _reduce("all_reduce", x, ccl_args, memory_config, _Stages(), [BOTH_AXES] if len(per_axis) > 1 else [])
    return x


@declare(
    *(
        example(x, 4, Semaphores(2), Semaphores(3), Semaphores(2), ReduceType.Sum, topology=Topology.Linear)
        for x in (_SPLITS, _RAGGED)
    ),
    ideal=_ideal,
    verified=None,
    within="experimental",
    across_devices=True,
    error=0.001,
    by_name=_axis_only,
)
def all_reduce_async(input_tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`all_reduce` with the caller's semaphores, with which it is never direct; or of WIDTH shards, into a buffer.

    After `input_tensor`, TTNN's three forms take:

    - `num_devices, barrier_semaphores, rs_global_semaphores, ag_global_semaphores, math_op`
    - `cluster_axis, mesh_device`, and the same four, of which the semaphores may be left out
    - `buffer_tensor, cluster_axis, mesh_device, multi_device_global_semaphore`, for WIDTH shards, added in pairs
    """
    has_buffer = isinstance(args[0], Tensor) if args else "buffer_tensor" in kwargs
    has_mesh = "mesh_device" in kwargs or any(isinstance(each, MeshDevice) for each in args)
    form: Callable[..., Tensor] = _into_buffer if has_buffer else _along_axis if has_mesh else _along_mesh
    return arguments.overloaded(_ASYNC, [form], (input_tensor, *args), kwargs)


def _along_mesh(
    input_tensor: Tensor,
    num_devices: int,
    barrier_semaphores: Sequence[GlobalSemaphore],
    rs_global_semaphores: Sequence[GlobalSemaphore],
    ag_global_semaphores: Sequence[GlobalSemaphore],
    math_op: ReduceType,
    *,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
) -> Tensor:
    mesh = on_device("input_tensor", input_tensor)
    ccl_args = ccl_args_of(None, instance("topology", topology, Topology), num_links, subdevice_id)
    if integer("num_devices", num_devices) != (size := _route(mesh, ccl_args).size):
        raise Refusal(f"num_devices is {num_devices}, but the sum runs over all of the mesh; pass {size}")
    stages = _stages(mesh, barrier_semaphores, rs_global_semaphores, ag_global_semaphores)
    return _reduce_async(input_tensor, ccl_args, math_op, memory_config, stages)


def _along_axis(
    input_tensor: Tensor,
    cluster_axis: int | None = None,
    mesh_device: MeshDevice | None = None,
    barrier_semaphores: Sequence[GlobalSemaphore] | None = None,
    rs_global_semaphores: Sequence[GlobalSemaphore] | None = None,
    ag_global_semaphores: Sequence[GlobalSemaphore] | None = None,
    math_op: ReduceType | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    topology: Topology | None = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
) -> Tensor:
    mesh, ccl_args = (
        call.mesh_of(input_tensor, mesh_device),
        ccl_args_of(cluster_axis, topology, num_links, subdevice_id),
    )
    stages = _stages(mesh, barrier_semaphores, rs_global_semaphores, ag_global_semaphores)
    dim, _ = reduced_dim(input_tensor.spec, _route(mesh, ccl_args).size)
    if cluster_axis is None and stages.gather is not None and dim is not None:
        raise Refusal("with a mesh_device, ag_global_semaphores need an axis to gather along; pass cluster_axis")
    return _reduce_async(input_tensor, ccl_args, math_op, memory_config, stages)


def _stages(mesh: MeshDevice, barriers: Any, for_scatter: Any, for_gather: Any) -> _Stages:
    """Without barriers, or without its own counters, a stage is the plain op."""
    pair = () if barriers is None else of_mesh(mesh, "barrier_semaphores", barriers, 2)
    scattering = () if for_scatter is None else of_mesh(mesh, "rs_global_semaphores", for_scatter, 3)
    gathering = () if for_gather is None else of_mesh(mesh, "ag_global_semaphores", for_gather, 2)
    return _Stages(
        Signals(scattering, pair[0]) if pair and scattering else None,
        Signals(gathering, pair[1]) if pair and gathering else None,
    )


def _reduce_async(
    x: Tensor, ccl_args: CclArgs, math_op: Any, memory_config: MemoryConfig | None, stages: _Stages
) -> Tensor:
    arguments.output_options(None, memory_config)
    if instance("math_op", math_op, ReduceType) is not ReduceType.Sum:
        warn(
            f"{_ASYNC} ignores math_op={math_op!r} and sums, as it does on hardware. Pass ReduceType.Sum, or use "
            "all_gather and a reduction",
            HazardWarning,
        )
    return _reduce(_ASYNC, x, ccl_args, memory_config, stages, [])


def _route(mesh: MeshDevice, ccl_args: CclArgs) -> Route:
    return route_on(mesh.machine, mesh.shape, mesh.mesh_spec.fabric_config, ccl_args)


def _reduce(
    op: str, x: Tensor, ccl_args: CclArgs, memory: MemoryConfig | None, stages: _Stages, guesses: list[str]
) -> Tensor:
    mesh = on_device("input_tensor", x)
    route = _route(mesh, ccl_args)
    dim, doubts = reduced_dim(x.spec, route.size)
    if dim is None:
        return apply(_copies, (x, op, ccl_args, memory, guesses + doubts), {}, watch=races(mesh, None, 0, ()))
    if stages.scatter is not None and route.ring and is_small(x.spec):
        guesses = [*guesses, "semaphores on a ring, with which slices are taken not to go directly"]
    summed = scatter(op, x, ccl_args, dim, MemoryConfig(), stages.scatter, guesses=guesses)
    return gather(op, summed, ccl_args, dim, memory or x.memory_config(), stages.gather)


def _copies(
    input_tensor: Operand, op: str, ccl_args: CclArgs, memory: MemoryConfig | None, guesses: Sequence[str]
) -> Call:
    x, route = input_tensor, call.route_of(input_tensor, ccl_args)
    plan = plan_copies(x.spec, route, memory)
    buffer_type = plan.output.memory_config.buffer_type
    *batch, rows, columns = 1, 1, *x.shape
    gathered = x.spec.replace(
        shape=(route.size * math.prod(batch), rows, columns), memory_config=MemoryConfig(buffer_type=buffer_type)
    )
    staging = Staging(buffer_type, bank_bytes(gathered, route.machine), "the copies that an all-reduce gathers")
    return _copies_call(op, x, plan, partial(in_turn, route.machine.chip, x.dtype), guesses=guesses, staging=staging)


def _into_buffer(
    input_tensor: Tensor,
    buffer_tensor: Tensor,
    cluster_axis: int,
    mesh_device: MeshDevice,
    multi_device_global_semaphore: GlobalSemaphore,
    *,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    use_noc1_only: bool = False,
    use_optimal_ccl_for_llama: bool = False,
    fp32_dest_acc: bool = False,
) -> Tensor:
    mesh, links = call.mesh_of(input_tensor, mesh_device), 1 if num_links is None else num_links
    ccl_args = ccl_args_of(
        integer("cluster_axis", cluster_axis), instance("topology", topology, Topology), links, subdevice_id
    )
    arguments.output_options(dtype, memory_config)
    flag("use_noc1_only", use_noc1_only)
    flag("use_optimal_ccl_for_llama", use_optimal_ccl_for_llama)
    signals = Signals(of_mesh(mesh, COUNTERS, multi_device_global_semaphore, 1), None)
    given = input_tensor, buffer_tensor, ccl_args, dtype, memory_config, flag("fp32_dest_acc", fp32_dest_acc)
    return apply(_buffered, given, {}, watch=races(mesh, signals, 1, [buffer_tensor], lambda _: [buffer_tensor]))


def _buffered(
    input_tensor: Operand,
    buffer_tensor: Operand,
    ccl_args: CclArgs,
    dtype: DataType | None,
    memory: MemoryConfig | None,
    fp32_dest: bool,
) -> Call:
    x, route = input_tensor, call.route_of(input_tensor, ccl_args)
    check_place("buffer_tensor", operand("buffer_tensor", buffer_tensor), x.place, x.devices)
    plan = plan_copies(x.spec, route, memory, dtype)._replace(whole_tiles=True)
    check_reduction_buffer(x.spec, buffer_tensor.spec, plan.output, route)

    def total(copies: Value) -> Value:
        return pack(in_pairs(Kernel(route.machine.chip, fp32_dest), copies), format_of(plan.output.dtype))

    guesses = ["a buffer_tensor, whose copies are taken to be added in pairs, in device order"]
    return _copies_call(_ASYNC, x, plan, total, guesses=guesses, apart=[(buffer_tensor, x)])


def _copies_call(op: str, x: Operand, plan: Transfer, total: Callable[[Value], Value], **facts: Any) -> Call:
    output = Output(plan.output, topology_after(x.topology, plan.route, len(x.shape), None))
    work, link_bytes = copies_work(op, x, plan, total), gather_link_bytes(x.spec, plan.route)
    return Call(op, [x], [output], x.devices, work, config=plan, link_bytes=link_bytes, **facts)
