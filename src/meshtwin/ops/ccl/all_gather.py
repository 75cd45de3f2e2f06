"""All-gather: every device of a line gets all of the line's parts, joined."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, Semaphores, declare, example
from meshtwin.ops.ccl import call
from meshtwin.ops.ccl.joins import gather_work
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, ccl_args_of
from meshtwin.ops.ccl.rules.verdicts import plan_gather, topology_after
from meshtwin.ops.ccl.signals import COUNTERS, Signals, races, semaphores
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, destination
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import CoreRangeSet, MemoryConfig, SubDeviceId, Topology
from meshtwin.spec.value import flag, instance

_POSITIONAL = (
    ("dim", COUNTERS),
    ("persistent_output_buffer", "dim", COUNTERS),
    ("dim", "cluster_axis", "mesh_device", "topology", COUNTERS),
)


def ideal_gather(parts: torch.Tensor, dim: int) -> torch.Tensor:
    joined = torch.cat(list(parts), dim)
    return joined.expand(len(parts), *joined.shape)


def _by_name(*args: Any, **kwargs: Any) -> dict[str, Any]:
    if args:
        starts_with_buffer = not isinstance(args[0], Integral)
        names = _POSITIONAL[1 if starts_with_buffer else 2 if len(args) > 1 and isinstance(args[1], int) else 0]
        if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
            raise TypeError(f"all_gather_async takes {', '.join(names)} once each, and other arguments by name")
        kwargs.update(zip(names, args, strict=False))
    return kwargs


@declare(
    example(Like((2, 33, 64)), -1, Semaphores(2), barrier_semaphore=Semaphores()),
    ideal=ideal_gather,
    verified="collectives, collectives_ring",
    within="experimental",
    across_devices=True,
    by_name=_by_name,
)
def all_gather_async(input_tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Join the parts along `dim`.

    After `input_tensor`, TTNN's three forms take, by position or by name:

    - `dim, multi_device_global_semaphore`
    - `persistent_output_buffer, dim, multi_device_global_semaphore`
    - `dim, cluster_axis, mesh_device, topology, multi_device_global_semaphore`
    """
    return _all_gather_async(input_tensor, **_by_name(*args, **kwargs))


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
    mesh = call.mesh_of(input_tensor, mesh_device)
    ccl_args = ccl_args_of(cluster_axis, instance("topology", topology, Topology), num_links, subdevice_id)
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    arguments.output_options(None, memory_config, sub_core_grids)
    flag("use_optimal_ccl_for_llama", use_optimal_ccl_for_llama)
    flag("use_broadcast", use_broadcast)
    signals = semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if persistent_output_tensor is not None and persistent_output_buffer is not None:
        raise TypeError("persistent_output_tensor and persistent_output_buffer are one argument; pass only one")
    name = "persistent_output_buffer" if persistent_output_tensor is None else "persistent_output_tensor"
    into = persistent_output_buffer if persistent_output_tensor is None else persistent_output_tensor
    return gather("all_gather_async", input_tensor, ccl_args, dim, memory_config, signals, **{name: into})


@declare(
    example(Like(), -1), example(Like(), 1), ideal=ideal_gather, verified="collectives_generic", across_devices=True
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
    x, mesh = input_tensor, on_device("input_tensor", input_tensor)
    last, *first = ccl_args_of(cluster_axis, topology, num_links, subdevice_id).in_turn(mesh.shape)
    for ccl_args in first:
        x = gather("all_gather", x, ccl_args, dim, MemoryConfig())
    memory = memory_config or (input_tensor.memory_config() if output_tensor is None else None)
    return gather("all_gather", x, last, dim, memory, output_tensor=output_tensor)


def gather(
    op: str,
    x: Tensor,
    ccl_args: CclArgs,
    dim: int,
    memory_config: MemoryConfig | None,
    signals: Signals | None = None,
    **buffer: Tensor | None,
) -> Tensor:
    """A destination goes under the name that the caller knows it by."""
    watch = races(on_device("input_tensor", x), signals, 2, buffer.values())
    return apply(_gather, (x, op, ccl_args, dim, memory_config), buffer, watch=watch)


def _gather(
    input_tensor: Operand,
    op: str,
    ccl_args: CclArgs,
    dim: int,
    memory_config: MemoryConfig | None,
    **buffer: Operand | None,
) -> Call:
    x, route, (name, into) = input_tensor, call.route_of(input_tensor, ccl_args), next(iter(buffer.items()), ("", None))
    given = destination(name, into, x, x.devices)
    plan = plan_gather(x.spec, dim_of("dim", dim, x.shape), route, memory_config, name, given)
    output, work = (
        Output(plan.output, topology_after(x.topology, route, len(x.shape), None), into),
        gather_work(op, x, plan),
    )
    return Call(op, [x], [output], x.devices, work, config=plan, link_bytes=gather_link_bytes(x.spec, route))
