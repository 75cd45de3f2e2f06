"""A gather over four chips that is fused with the ring matmul: section 10 of docs/spec/galaxy.md."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops._define.declaration import ItsMesh, Semaphores, example, op
from meshtwin.ops._define.examples import in_columns
from meshtwin.ops.ccl.all_gather import ideal_gather
from meshtwin.ops.ccl.call import check_everywhere, collective, route_of, through_buffer
from meshtwin.ops.ccl.pipeline import GatherMatmul
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.fused import check_whole_tiles
from meshtwin.ops.ccl.rules.schedules import by_slices, one_way
from meshtwin.ops.ccl.rules.verdicts import plan_gather, topology_after
from meshtwin.ops.matmul import products
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.plan import plan_matmul
from meshtwin.ops.matmul.rules.ring import Ring
from meshtwin.rules.memory import WIDTH, matrix
from meshtwin.rules.operands import ANY_FLOAT, check_tiles
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import result_of
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import GlobalCb, Mesh, Operand, Semaphore
from meshtwin.spec import (
    BufferType,
    CoreRange,
    CoreRangeSet,
    DataType,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    SubDeviceId,
    TensorSpec,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles

_OP, _LINE = "llama_all_gather_matmul_async", 4
_RECEIVERS = CoreRange((1, 0), (6, 9))  # each of which gets a copy of the gathered input
_HUBS = in_columns(256, 4, first_row=2)


def _ideal(x: torch.Tensor, weight: torch.Tensor, dim: int) -> torch.Tensor:
    return ideal_gather(x, dim) @ weight


@op(
    example(
        *(in_columns(64, 2), in_columns(128, 4, rows=256), _HUBS, 3, 1, ItsMesh(), Topology.Linear, Semaphores()),
        ag_memory_config=_HUBS.memory_config,
        mm_memory_config=in_columns(128, 4).memory_config,
        program_config=MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(4, 1),
            fuse_batch=True,
            mcast_in0=False,
            gather_in0=True,
            **dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1),  # type: ignore[arg-type]
        ),
    ),
    ideal=_ideal,
    verified=None,
    error=0.03,
    within="experimental",
    across_devices=True,
    guesses=["any input"],
)
def llama_all_gather_matmul_async(
    input_tensor0: Operand,
    input_tensor1: Operand,
    intermediate_tensor: Operand,
    dim: int,
    cluster_axis: int,
    mesh_device: Mesh,
    topology: Topology,
    multi_device_global_semaphore: Semaphore,
    *,
    num_links: int | None = None,
    ag_memory_config: MemoryConfig | None = None,
    mm_memory_config: MemoryConfig | None = None,
    subdevice_id: SubDeviceId | None = None,
    program_config: ProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    dtype: DataType | None = None,
    global_cb: GlobalCb | None = None,
) -> Operand:
    """The ring matmul of an input that is gathered from a line of 4 chips with 7 x 10 cores. Device r takes K in four
    blocks, which are the slices r, r-1, r-2 and r-3. `global_cb` is not implemented.

    Args:
        input_tensor0: [1, 1, M, K / 4], in WIDTH shards in L1.
        input_tensor1: The weights, [1, 1, K, N], in WIDTH shards in L1. Their cores do the work.
        intermediate_tensor: [1, 1, M, K] in WIDTH shards, where the slices land.
        ag_memory_config: That of `intermediate_tensor`.
        mm_memory_config: The product's, on the weights' cores and in their order.
        program_config: A 1D config with `gather_in0`.
    """
    x, weight, hubs = input_tensor0, input_tensor1, intermediate_tensor
    arguments.not_implemented(global_cb=global_cb)
    route = route_of(x, CclArgs(cluster_axis, topology, 1 if num_links is None else num_links), mesh_device)
    check_everywhere(x, [weight])
    _, cores, _ = map(_width_shards, (x, weight, hubs))
    _check_call(x.spec, dim, route)
    gather = plan_gather(x.spec, 3, route, ag_memory_config or x.memory_config, hubs.name, hubs.spec)
    (rows, width), gathered = (
        matrix(x.spec),
        x.spec.replace(shape=[*x.shape[:3], x.shape[3] * _LINE], memory_config=MemoryConfig()),
    )
    asked = products.request(
        *(_sharded(gathered, cores.grid, rows, width * _LINE), weight.spec, None, None),
        memory_config=mm_memory_config or x.memory_config,
        dtype=dtype,
        program_config=program_config,
        compute_kernel_config=compute_kernel_config,
    )
    if not isinstance(ring := asked.blocking, Ring):
        raise Refusal(f"program_config is {program_config}; {_OP} needs a 1D config with gather_in0")
    # This kernel reads neither of the two fields.
    asked = asked._replace(blocking=replace(ring, untilize_out=False, num_global_cb_receivers=1))
    plan = plan_matmul(asked, route.machine, 0)
    copies, multiplier = (
        _sharded(gathered, CoreRangeSet([_RECEIVERS]), rows, width * _LINE),
        products.Multiplier(asked, plan),
    )
    builder, joined = Builder.of([x, weight], copies, plan.product), topology_after(x.topology, route, 4, None)
    arrays = [*map(ref, (*builder.results, builder.inputs[0], multiplier.weights(builder, builder.inputs[1])))]
    by_slice = replace(multiplier.plan, block_tiles=tiles(width))
    call = collective(
        _OP,
        [x, weight],
        [copies, plan.product],
        [*builder.launches, GatherMatmul(by_slice, route.lines, x.mesh_spec.owners, by_slices(_LINE, one_way), arrays)],
        plan=gather._replace(label=str(plan.blocking)),
        link_bytes=gather_link_bytes(x.spec, route),
        topologies=[joined, propagate(joined, weight.topology)],
        guesses=[*multiplier.guesses, LastBits("any input")],
        facts=multiplier.facts,
        cost=partial(costs.gather_matmul, route, MatmulCost(asked, plan)),
        hazards=plan.blocking.hazards(plan.problem),
        **through_buffer(x, hubs, multi_device_global_semaphore, route),
    )
    return result_of(call)[1]


def _check_call(x: TensorSpec, dim: int, route: Route) -> None:
    grid, (right, bottom) = route.machine.grid, _RECEIVERS.end._xy
    if dim not in (3, -1) or route.size != _LINE:
        raise Refusal(f"dim is {dim}, on a line of {route.size}; {_OP} gathers dim 3 from {_LINE} devices")
    if grid.x <= right or grid.y <= bottom:
        raise Refusal(
            f"{_OP} sends its input to the cores {_RECEIVERS}, and the chip has {grid.x}x{grid.y}; open a Galaxy with "
            "DispatchCoreAxis.COL"
        )
    check_whole_tiles(x)


def _width_shards(x: Operand) -> ShardSpec:
    check_tiles(x, "1, 1, rows, columns", ANY_FLOAT)
    memory = x.memory_config
    if memory.shard_spec is None or memory.memory_layout is not WIDTH or memory.buffer_type is not BufferType.L1:
        raise Refusal(f"{x.name} is in {memory}; shard it by WIDTH in L1 with to_memory_config")
    return memory.shard_spec


def _sharded(x: TensorSpec, cores: CoreRangeSet, *shape: int) -> TensorSpec:
    return x.replace(
        memory_config=MemoryConfig(WIDTH, BufferType.L1, ShardSpec(cores, shape, ShardOrientation.ROW_MAJOR))
    )
