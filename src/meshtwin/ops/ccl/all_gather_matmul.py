"""all_gather_matmul_async: a matmul that starts on the slices of K that it already has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, Semaphores, declare, example
from meshtwin.ops.ccl import call
from meshtwin.ops.ccl.all_gather import ideal_gather
from meshtwin.ops.ccl.pipeline import pipeline_work
from meshtwin.ops.ccl.rules import fused as rules
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, ccl_args_of
from meshtwin.ops.ccl.rules.verdicts import plan_gather, topology_after
from meshtwin.ops.ccl.signals import COUNTERS, races, semaphores
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.matmul import products
from meshtwin.ops.matmul.rules.plan import plan_matmul
from meshtwin.rules.activations import activation_of
from meshtwin.rules.placement import propagate
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh, spec_of, tensor_of
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import (
    CoreCoord,
    CoreGrid,
    DataType,
    MatmulMultiCoreReuseMultiCastProgramConfig,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord
from meshtwin.spec.value import instance, optional

_OP, _BUFFER = "all_gather_matmul_async", "persistent_output_buffer"


def _ideal(
    x: torch.Tensor,
    weight: torch.Tensor,
    dim: int,
    bias: Any = None,
    transpose_b: bool = False,
    program_config: Any = None,
    activation: Any = None,
) -> list[torch.Tensor]:
    """Only the config's activation counts, and only for the product."""
    gathered, fused = ideal_gather(x, dim), getattr(program_config, "fused_activation", None)
    products = [gathered[0] @ (each.mT if transpose_b else each) for each in weight]
    product = torch.stack([each if bias is None else each + bias[at] for at, each in enumerate(products)])
    return [gathered, ideal_activated([fused] if fused else [], product)]


@declare(
    example(
        Like((1, 1, 33, 32)),
        Like((1, 1, 128, 40)),
        dim=3,
        multi_device_global_semaphore=Semaphores(2),
        all_gather_core_grid_offset=(0, 4),
        barrier_semaphore=Semaphores(),
        program_config=MatmulMultiCoreReuseMultiCastProgramConfig(
            compute_with_storage_grid_size=(8, 4),
            transpose_mcast=False,
            **dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1),  # type: ignore[arg-type]
        ),
    ),
    ideal=_ideal,
    verified="fused",
    error=0.03,
    within="experimental",
    across_devices=True,
)
def all_gather_matmul_async(
    input_tensor: Tensor,
    weight_tensor: Tensor,
    persistent_output_buffer: Tensor | None = None,
    dim: int | None = None,
    multi_device_global_semaphore: Sequence[GlobalSemaphore] | None = None,
    all_gather_core_grid_offset: CoreCoord | tuple[int, int] | None = None,
    *,
    bias: Tensor | None = None,
    num_links: int = 1,
    memory_config_ag: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    barrier_semaphore: GlobalSemaphore | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config_mm: MemoryConfig | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: str | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
) -> list[Tensor]:
    """[gathered, product]. Device r sums K's slices in the order r, r-1, r+1, r-2, ..., whenever they arrive.
    As on hardware, `activation` is ignored, and only the program config's `fused_activation` counts."""
    mesh = on_device("input_tensor", input_tensor)
    ccl_args = ccl_args_of(None, instance("topology", topology, Topology), num_links, subdevice_id)
    if instance("dim", dim, int) < 0:
        raise TypeError(f"dim is {dim}, but this op takes no negative dim; use dim=3")
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    signals = semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if len(signals.counters) < 2:
        raise IndexError(f"{COUNTERS} has {len(signals.counters)} semaphores; give 2, one for each direction")
    arguments.not_implemented(transpose_a=transpose_a)
    options = {
        "dim": dim,
        "workers": num_workers_per_link,
        "offset": core_coord("all_gather_core_grid_offset", all_gather_core_grid_offset),
        "memory_config_ag": memory_config_ag,
        "memory_config_mm": memory_config_mm,
        "activation": activation,
        "transpose_b": transpose_b,
        "dtype": dtype,
        "program_config": program_config,
        "compute_kernel_config": compute_kernel_config,
        "core_grid": core_grid,
    }
    signals = signals._replace(counters=signals.counters[:2])
    watch = races(mesh, signals, 2, [persistent_output_buffer], lambda results: results[:1])
    return apply(_fused, (input_tensor, weight_tensor, bias, persistent_output_buffer, ccl_args), options, watch=watch)


def _fused(
    input_tensor: Operand,
    weight_tensor: Operand,
    bias: Operand | None,
    persistent_output_buffer: Operand | None,
    ccl_args: CclArgs,
    *,
    dim: int,
    workers: int | None,
    offset: CoreCoord,
    memory_config_ag: MemoryConfig | None,
    memory_config_mm: MemoryConfig | None,
    activation: str | None,
    **product: Any,
) -> Call:
    x, into, route = input_tensor, persistent_output_buffer, call.route_of(input_tensor, ccl_args)
    operands = [on_mesh("weight_tensor", weight_tensor), *([] if bias is None else [on_mesh("bias", bias)])]
    for each in operands:
        if common_devices(x, each) != x.devices:
            raise Refusal(f"{each.name} is on {len(each.devices)} devices; put it on all of {x.place}")
    gather_memory = optional("memory_config_ag", memory_config_ag, MemoryConfig) or x.memory_config
    product_memory = optional("memory_config_mm", memory_config_mm, MemoryConfig) or x.memory_config
    if into is None:
        product_memory = rules.unchecked_shards(product_memory, product.get("program_config"))
    asked = products.request(x.spec, weight_tensor.spec, spec_of(bias), None, memory_config=product_memory, **product)
    rules.check_call(x.spec, weight_tensor.spec, dim, asked.blocking, ccl_args.topology, route)
    gather = plan_gather(x.spec, 3, route, gather_memory, _BUFFER, destination(_BUFFER, into, x, x.devices))
    if into is not None:
        rules.check_buffer(into.spec, route)
    plan = plan_matmul(asked := asked._replace(a=gather.output), route.machine, 0)
    rules.check_pipeline(plan, route, offset, workers or 1)
    multiplier, topology = products.Multiplier(asked, plan), topology_after(x.topology, route, 4, None)
    return Call(
        _OP,
        [x, *operands[: 1 + plan.fused_bias]],
        [Output(gather.output, topology, into), Output(plan.product, propagate(topology, weight_tensor.topology))],
        x.devices,
        pipeline_work(multiplier, x.mesh_spec.owners),
        [*multiplier.guesses, *rules.unrecorded_order(route)],
        hazards=() if activation is None else [_ignored(activation)],
        apart=[(into, each) for each in operands] if into else (),
        buffers=products.buffers_of(plan),
        then=lambda tensors, made: [made[0], products.finish(plan, made[1], tensor_of(bias, tensors), None)],
        config=gather._replace(label=str(plan.blocking)),
        link_bytes=gather_link_bytes(x.spec, route),
    )


def _ignored(activation: Any) -> str:
    return (
        f"{_OP} ignores activation={activation!r}, as it does on hardware, so the product has none. Leave it out, "
        f"and set the program_config's fused_activation to {activation_of('activation', activation)}"
    )
