"""The two matmuls that are fused with a reduce-scatter of their product's columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.call import check_everywhere, check_tuning, collective, ignored_activation, route_of, signals_of
from meshtwin.ops.ccl.rules import costs
from meshtwin.ops.ccl.rules import fused as rules
from meshtwin.ops.ccl.rules.algorithms import Algorithm, Asked, scatter_algorithm
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.orders import Order, goes_forward_in_stripes
from meshtwin.ops.ccl.rules.verdicts import Transfer, check_staging, plan_scatter, staging_bytes, topology_after
from meshtwin.ops.ccl.scatter_pipeline import MatmulScatter
from meshtwin.ops.ccl.sums import scattered_sum
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.matmul import products
from meshtwin.ops.matmul.minimal_matmul import MinimalProduct, one_input
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.minimal import Blocks
from meshtwin.ops.matmul.rules.plan import plan_matmul
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Staging
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand, Semaphore, check_place, destination, present, spec_of
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    CoreCoord,
    CoreGrid,
    DataType,
    MathFidelity,
    MatmulMultiCoreReuseMultiCastProgramConfig,
    MemoryConfig,
    MinimalMatmulConfig,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    TensorSpec,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord, rectangle
from meshtwin.spec.dtypes import ceil_div, tiles
from meshtwin.spec.value import integer

_OFFSET, _INSTEAD = "reduce_scatter_core_grid_offset", "a matmul and reduce_scatter"
_X, _WEIGHT = Like((1, 1, 33, 40), dtype=DataType.BFLOAT16), Like((1, 1, 40, 256))
_FACTS: dict[str, Any] = {"error": 0.03, "within": "experimental", "across_devices": True, "returns": list[Operand]}
_SYNCHRONIZED = {
    "dim": 3,
    "multi_device_global_semaphore": Semaphores(3),
    "barrier_semaphore": Semaphores(),
    _OFFSET: (0, 4),
}


def _ideal(
    x: torch.Tensor,
    weight: torch.Tensor,
    dim: int,
    bias: Any = None,
    transpose_b: bool = False,
    program_config: Any = None,
    activation: Any = None,
    fused_activation: Any = None,
) -> list[torch.Tensor]:
    """`activation` does not count."""
    each = [a @ (b.mT if transpose_b else b) for a, b in zip(x, weight, strict=True)]
    product = torch.stack([y if bias is None else y + bias[at] for at, y in enumerate(each)])
    fused = fused_activation and binary_activation_of("fused_activation", fused_activation)
    fused = fused or getattr(program_config, "fused_activation", None)
    product = ideal_activated([fused] if fused else [], product)
    return [product, torch.stack(product.sum(0).chunk(len(product), dim))]


@op(
    example(
        *(_X, _WEIGHT, _X._replace(shape=(1, 1, 33, 256)), _X._replace(shape=(1, 1, 33, 64))),
        program_config=MatmulMultiCoreReuseMultiCastProgramConfig(
            compute_with_storage_grid_size=(8, 4),
            transpose_mcast=False,
            **dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1),  # type: ignore[arg-type]
        ),
        **_SYNCHRONIZED,
    ),
    ideal=_ideal,
    verified="galaxy_ring",
    **_FACTS,
    guesses=["what `reduce_scatter` warns for", "what `matmul` warns for"],
)
def matmul_reduce_scatter_async(
    input_tensor: Operand,
    weight_tensor: Operand,
    persistent_intermediate_buffer: Operand,
    persistent_output_buffer: Operand,
    dim: int,
    multi_device_global_semaphore: Sequence[Semaphore],
    reduce_scatter_core_grid_offset: CoreCoord | tuple[int, int],
    *,
    barrier_semaphore: Semaphore | None = None,
    bias: Operand | None = None,
    num_links: int | None = None,
    memory_config_rs: MemoryConfig | None = None,
    intermediate_memory_config_rs: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    subdevice_id: SubDeviceId | None = None,
    memory_config_mm: MemoryConfig | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
) -> Call:
    """Gives [each device's product, its slice of their sum], with the bits of `linear` and of
    `reduce_scatter_minimal_async` on a ring. It needs a 2D `program_config`. As on hardware, `activation` is ignored,
    and the two buffers lie where they lie, whatever `memory_config_rs` and `intermediate_memory_config_rs` say.

    Args:
        persistent_intermediate_buffer: For the partial sums; as large as the product, in its dtype.
        persistent_output_buffer: The second result.
        multi_device_global_semaphore: Three semaphores.
        reduce_scatter_core_grid_offset: The first core of the reduce-scatter, outside those of the matmul.
    """
    name, x, weight = "matmul_reduce_scatter_async", input_tensor, weight_tensor
    buffers = staging, into = persistent_intermediate_buffer, persistent_output_buffer
    arguments.not_implemented(transpose_a=transpose_a)
    if not isinstance(program_config, MatmulMultiCoreReuseMultiCastProgramConfig):
        raise Refusal("the fused op needs a MatmulMultiCoreReuseMultiCastProgramConfig as its program_config; give one")
    route = route_of(x, CclArgs(None, topology, num_links))
    rules.check_ring(topology, route, _INSTEAD)
    asked = products.request(
        *(x.spec, weight.spec, spec_of(bias), None),
        transpose_b=transpose_b,
        memory_config=memory_config_mm or x.memory_config,
        dtype=dtype,
        program_config=program_config,
        compute_kernel_config=compute_kernel_config,
        core_grid=core_grid,
    )
    plan = plan_matmul(asked, route.machine, 0)
    if bias is not None and not plan.fused_bias:
        raise Refusal(f"bias is {list(bias.shape)}, which the matmul cannot fuse; give it one row")
    rules.check_scattered_product(plan.product, dim, route)
    busy = plan.blocking.output_cores(plan.problem).bounding_box()
    rules.check_offset(
        _OFFSET, core_coord(_OFFSET, reduce_scatter_core_grid_offset), busy, route, rules.link_cores(route, 1)
    )
    for each in buffers:
        check_place(each.name, each, x.place, x.devices)
    scatter = plan_scatter(plan.product, 3, route, into.memory_config, into.name, into.spec)
    check_staging(plan.product, route, staging.spec, staging.name)
    multiplier, algorithm = products.Multiplier(asked, plan), _algorithm(plan.product, scatter)
    builder = Builder.of(reads := present(x, weight, bias), plan.product, scatter.output)
    a, w, *row = builder.inputs
    arrays = ref(builder.results[0]), ref(a), ref(multiplier.weights(builder, w))
    return _call(
        *(name, reads, plan.product, scatter._replace(label=str(plan.blocking)), algorithm, builder),
        [Multiply(multiplier.plan, *arrays, ref(row[0]) if row else None)],
        into,
        guesses=[*multiplier.guesses, *algorithm.guesses],
        facts=multiplier.facts,
        cost=partial(costs.matmul_scatter, route, MatmulCost(asked, plan)),
        hazards=() if activation is None else [ignored_activation(name, activation)],
        apart=[(each, other) for at, each in enumerate(buffers) for other in (*reads, *buffers[:at])],
        buffers=products.buffers_of(plan),
        signals=signals_of(
            name,
            scatter,
            multi_device_global_semaphore,
            barrier_semaphore,
            3,
            persistent=buffers,
            rereads=[staging],
            result=1,
        ),
    )


@op(
    example(
        *(_X, _WEIGHT),
        bias=Like((256,)),
        config=MinimalMatmulConfig(compute_with_storage_grid_size=CoreCoord(3, 2)),
        compute_kernel_config=WormholeComputeKernelConfig(math_fidelity=MathFidelity.HiFi2, fp32_dest_acc_en=True),
        **_SYNCHRONIZED,
    ),
    ideal=_ideal,
    verified=None,
    **_FACTS,
    guesses=["any input"],
)
def minimal_matmul_strided_reduce_scatter_async(
    input_tensor: Operand | Sequence[Operand],
    weight_tensor: Operand,
    dim: int,
    multi_device_global_semaphore: Sequence[Semaphore],
    reduce_scatter_core_grid_offset: CoreCoord | tuple[int, int],
    *,
    compute_kernel_config: WormholeComputeKernelConfig,
    num_links: int = 1,
    memory_config_mm: MemoryConfig | None = None,
    rs_output_mem_config: MemoryConfig | None = None,
    rs_intermediate_mem_config: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    cluster_axis: int | None = None,
    bias: Operand | None = None,
    fused_activation: Activation | None = None,
    config: MinimalMatmulConfig | None = None,
    barrier_semaphore: Semaphore | None = None,
    using_persistent_buffers: bool = False,
    sub_device_id: SubDeviceId | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    chunk_width_in_mm_blocks: int | None = None,
    optional_rs_output_tensor: Operand | None = None,
    fused_ternary_scalar: float | None = None,
    addcmul_input_tensor1: Operand | None = None,
    addcmul_input_tensor2: Operand | None = None,
    dtype: DataType | None = None,
    mm_progress_counters: Operand | None = None,
    mm_window_blocks: int | None = None,
    mm_credit_counters: Operand | None = None,
) -> Call:
    """Gives [each device's `minimal_matmul`, its slice of their sum]. Each tile of the sum goes all the way round the
    ring, in the direction of its worker, so the blocks, links and workers change the bits. `config` is required. A pair
    of inputs, the addcmul and a product in L1, with `mm_window_blocks`, are not implemented."""
    name, x, into = "minimal_matmul_strided_reduce_scatter_async", one_input(input_tensor), optional_rs_output_tensor
    arguments.not_implemented(
        fused_ternary_scalar=fused_ternary_scalar,
        addcmul_input_tensor1=addcmul_input_tensor1,
        addcmul_input_tensor2=addcmul_input_tensor2,
        mm_window_blocks=mm_window_blocks,
    )
    check_tuning(None, num_workers_per_link, num_buffers_per_channel)
    rules.check_one_matrix(x.spec, dim)
    if config is None:
        raise Refusal("this op has no default config; give a MinimalMatmulConfig")
    route, workers = route_of(x, CclArgs(cluster_axis, topology, num_links)), num_workers_per_link or 1
    rules.check_ring(topology, route, _INSTEAD)
    options = fused_activation, config, memory_config_mm, dtype, compute_kernel_config
    product = MinimalProduct(x.spec, weight_tensor, bias, *options)
    result, busy = product.result, rectangle(*product.blocks.grid._xy).bounding_box()
    if result.memory_config.buffer_type is not BufferType.DRAM:
        raise Refusal(f"the product would lie in {result.memory_config}; pass memory_config_mm=DRAM_MEMORY_CONFIG")
    rules.check_scattered_product(result, dim, route)
    rules.check_offset(
        _OFFSET, core_coord(_OFFSET, reduce_scatter_core_grid_offset), busy, route, rules.link_cores(route, workers)
    )
    memory = into.memory_config if into else rs_output_mem_config or x.memory_config
    given = destination("optional_rs_output_tensor", into, x, x.devices)
    scatter = plan_scatter(result, 3, route, memory, "optional_rs_output_tensor", given)
    forward = _stripes(scatter, product.blocks, chunk_width_in_mm_blocks, route.links * workers)
    algorithm = _algorithm(result, scatter)._replace(order=Order.ROUND, forward=forward)
    builder = Builder.of(reads := present(x, weight_tensor, bias), result, scatter.output)
    staging = rs_intermediate_mem_config or DRAM_MEMORY_CONFIG
    barrier = None if using_persistent_buffers else barrier_semaphore  # as on the chip, which then does not wait
    return _call(
        *(name, reads, result, scatter._replace(label=str(product.blocks)), algorithm, builder),
        product.multiplies(builder, transposes=False),
        into,
        guesses=[*product.guesses, LastBits("any input")],
        facts=product.facts,
        cost=partial(costs.matmul_scatter, route, product.cost),
        apart=[(into, each) for each in reads] if into else (),
        buffers=product.buffers,
        staging=Staging(staging.buffer_type, staging_bytes(result, route, staging), "the partial sums"),
        signals=signals_of(
            name, scatter, multi_device_global_semaphore, barrier, 3, persistent=present(into), result=1
        ),
    )


def _algorithm(product: TensorSpec, scatter: Transfer) -> Algorithm:
    """The matmul's compute config does not reach the sums."""
    return scatter_algorithm(product, scatter, Asked(True, False, False, scatter.route.links, 1))


def _stripes(scatter: Transfer, blocks: Blocks, chunk_blocks: int | None, workers: int) -> tuple[bytes, ...]:
    (rows, width), size = map(tiles, scatter.output.shape[2:]), scatter.route.size
    share = ceil_div(rows, blocks.grid.y), ceil_div(size * width, blocks.grid.x)
    across = share[1] if chunk_blocks is None else integer("chunk_width_in_mm_blocks", chunk_blocks, low=1) * blocks.n
    slices = (range(first, first + width) for first in range(0, size * width, width))
    return tuple(goes_forward_in_stripes(rows, each, share, (blocks.m, across), workers) for each in slices)


def _call(
    op: str,
    reads: Sequence[Operand],
    product: TensorSpec,
    scatter: Transfer,
    algorithm: Algorithm,
    builder: Builder,
    multiplies: Sequence[Multiply],
    into: Operand | None,
    **more: Any,
) -> Call:
    """The builder's results are the product and its sum."""
    x, topology = reads[0], propagate(reads[0].topology, reads[1].topology)
    check_everywhere(x, reads[1:])
    total = scattered_sum(op, product, x.mesh_spec.owners, scatter, algorithm)
    total = replace(total, x=ref(builder.results[0]), out=ref(builder.results[1]))
    return collective(
        op,
        reads,
        [product, scatter.output],
        [*builder.launches, MatmulScatter(multiplies, total)],
        [None, into],
        plan=scatter,
        link_bytes=algorithm.link_bytes,
        topologies=[topology, topology_after(topology, scatter.route, 4, 3)],
        **more,
    )
