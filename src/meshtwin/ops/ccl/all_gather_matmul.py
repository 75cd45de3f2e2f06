"""all_gather_matmul_async: a matmul that starts on the slices of K that it already has."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.all_gather import ideal_gather
from meshtwin.ops.ccl.call import (
    COUNTERS,
    Counters,
    check_everywhere,
    check_tuning,
    collective,
    first_counters,
    ignored_activation,
    route_of,
    signals_of,
)
from meshtwin.ops.ccl.pipeline import GatherMatmul
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules import fused as rules
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.schedules import by_slices
from meshtwin.ops.ccl.rules.verdicts import plan_gather, topology_after
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.matmul import products
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.plan import plan_matmul
from meshtwin.rules.activations import Activation
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import result_of
from meshtwin.runtime.operands import Operand, Semaphore, destination, present, spec_of
from meshtwin.spec import (
    CoreCoord,
    CoreGrid,
    DataType,
    MatmulMultiCoreReuseMultiCastProgramConfig,
    MemoryConfig,
    ProgramConfig,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord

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


@op(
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
    returns=list[Operand],
    guesses=["a ring of other than 8 devices", "what `matmul` warns for"],
)
def all_gather_matmul_async(
    input_tensor: Operand,
    weight_tensor: Operand,
    persistent_output_buffer: Operand | None = None,
    dim: int | None = None,
    multi_device_global_semaphore: Counters | None = None,
    all_gather_core_grid_offset: CoreCoord | tuple[int, int] | None = None,
    *,
    bias: Operand | None = None,
    num_links: int | None = 1,
    memory_config_ag: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    barrier_semaphore: Semaphore | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config_mm: MemoryConfig | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
) -> list[Operand]:
    """Gathers the input's columns round a ring, multiplies them by each device's weight, and gives [gathered, product].
    Device r sums K's slices in the order r, r-1, r+1, r-2, ..., whenever they arrive. As on hardware, `activation` is
    ignored, and only the program config's `fused_activation` counts."""
    x, weight, into, offset = input_tensor, weight_tensor, persistent_output_buffer, all_gather_core_grid_offset
    if dim is None or multi_device_global_semaphore is None:
        raise TypeError(f"{_OP} needs dim and {COUNTERS}")
    if dim < 0:
        raise TypeError(f"dim is {dim}, but this op takes no negative dim; use dim=3")
    check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    counters = first_counters(multi_device_global_semaphore, 2)
    arguments.not_implemented(transpose_a=transpose_a)
    corner, operands = core_coord("all_gather_core_grid_offset", offset), present(weight, bias)
    route = route_of(x, CclArgs(None, topology, num_links))
    check_everywhere(x, operands)
    memory = memory_config_mm or x.memory_config
    asked = products.request(
        *(x.spec, weight.spec, spec_of(bias), None),
        transpose_b=transpose_b,
        memory_config=rules.unchecked_shards(memory, program_config) if into is None else memory,
        dtype=dtype,
        program_config=program_config,
        compute_kernel_config=compute_kernel_config,
        core_grid=core_grid,
    )
    rules.check_call(x.spec, weight.spec, dim, asked.blocking, topology, route)
    gather = plan_gather(
        x.spec, 3, route, memory_config_ag or x.memory_config, _BUFFER, destination(_BUFFER, into, x, x.devices)
    )
    if into is not None:
        rules.check_buffer(into.spec, route)
    plan = plan_matmul(asked := asked._replace(a=gather.output), route.machine, 0)
    rules.check_pipeline(plan, route, corner, num_workers_per_link or 1)
    multiplier, joined = products.Multiplier(asked, plan), topology_after(x.topology, route, 4, None)
    builder = Builder.of(reads := [x, *operands[: 1 + plan.fused_bias]], gather.output, plan.product)
    arrays = *builder.results, builder.inputs[0], multiplier.weights(builder, builder.inputs[1]), *builder.inputs[2:]
    pipeline = GatherMatmul(
        multiplier.plan, route.lines, x.mesh_spec.owners, by_slices(route.size), [*map(ref, arrays)]
    )
    call = collective(
        _OP,
        reads,
        [gather.output, plan.product],
        [*builder.launches, pipeline],
        [into, None],
        plan=gather._replace(label=str(plan.blocking)),
        link_bytes=gather_link_bytes(x.spec, route),
        topologies=[joined, propagate(joined, weight.topology)],
        guesses=[*multiplier.guesses, *rules.unrecorded_order(route)],
        facts=multiplier.facts,
        cost=partial(costs.gather_matmul, route, MatmulCost(asked, plan)),
        hazards=() if activation is None else [ignored_activation(_OP, activation)],
        apart=[(into, each) for each in operands] if into else (),
        buffers=products.buffers_of(plan),
        signals=signals_of(_OP, gather, counters, barrier_semaphore, 2, persistent=present(into), rereads_result=True),
    )
    gathered, product = result_of(call)
    return [gathered, products.finish(plan, product, bias, None)]
