"""The two gathers that are fused with minimal_matmul. They differ in the order of K's blocks, and so in their bits."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.all_gather import ideal_gather
from meshtwin.ops.ccl.call import check_everywhere, check_tuning, collective, first_counters, route_of
from meshtwin.ops.ccl.pipeline import GatherMatmul
from meshtwin.ops.ccl.rules import costs, schedules
from meshtwin.ops.ccl.rules import fused as rules
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.verdicts import Transfer, plan_gather, topology_after
from meshtwin.ops.data_movement.slicing import split
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.matmul.minimal_matmul import MinimalProduct
from meshtwin.ops.matmul.rules.minimal import runs_backwards
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.rules.memory import matrix
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Signals, result_of
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand, Semaphore, destination, present
from meshtwin.spec import (
    CoreCoord,
    DataType,
    MathFidelity,
    MemoryConfig,
    MinimalMatmulConfig,
    MMSignalAggregatorMode,
    Refusal,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord, rectangle
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.value import integer, integers

_BUFFER = "persistent_output_buffer"
_X, _WEIGHT = Like((1, 1, 33, 64), dtype=DataType.BFLOAT16), Like((1, 1, 256, 128))
_CONFIG = MinimalMatmulConfig(K_block_size=2, compute_with_storage_grid_size=CoreCoord(2, 2))
_FACTS: dict[str, Any] = {"error": 0.01, "within": "experimental", "across_devices": True, "returns": list[Operand]}


def _ideal_products(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    bias_tensor: torch.Tensor | None = None,
    fused_activation: Any = None,
    chunks: int = 1,
    chunk_sizes: Sequence[int] = (),
) -> list[torch.Tensor]:
    gathered = ideal_gather(x, -1)[0]
    products = [gathered @ each.reshape(each.shape[-2:]) for each in weight]
    product = torch.stack(
        [y if bias_tensor is None else y + bias_tensor[at].flatten() for at, y in enumerate(products)]
    )
    if fused_activation is not None:
        product = ideal_activated([binary_activation_of("fused_activation", fused_activation)], product)
    return list(product.split([*chunk_sizes] or product.shape[-1] // chunks, -1))


@op(
    example(
        *(_X, _WEIGHT),
        bias_tensor=Like((128,)),
        config=_CONFIG,
        multi_device_global_semaphore=Semaphores(2),
        barrier_semaphore=Semaphores(),
        num_workers_per_link=2,
        chunks=2,
    ),
    ideal=_ideal_products,
    verified="galaxy_ring",
    **_FACTS,
    guesses=["a ring of other than 8 devices", "a line", "another `dtype` than the input's, without a buffer"],
)
def all_gather_minimal_matmul_async(
    input_tensor: Operand,
    weight_tensor: Operand,
    *,
    bias_tensor: Operand | None = None,
    scalar: float | None = None,
    addcmul_input_tensor1: Operand | None = None,
    addcmul_input_tensor2: Operand | None = None,
    fused_activation: Activation | None = None,
    config: MinimalMatmulConfig | None = None,
    multi_device_global_semaphore: Sequence[Semaphore],
    topology: Topology = Topology.Ring,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    persistent_output_buffer: Operand | None = None,
    num_links: int = 1,
    cluster_axis: int | None = None,
    barrier_semaphore: Semaphore | None = None,
    force_transpose: bool = True,
    num_workers_per_link: int = 1,
    num_buffers_per_channel: int = 1,
    chunks: int = 1,
    dim: int = -1,
    fsdp_cluster_axis: int | None = None,
    fsdp_multi_device_global_semaphore: Sequence[Semaphore] = (),
    persistent_weight_buffer: Operand | None = None,
    fsdp_topology: Topology | None = None,
    fuse_swiglu: bool = False,
    chunk_sizes: Sequence[int] = (),
) -> list[Operand]:
    """`minimal_matmul` of the input's gathered columns, as a list of `chunks` parts. On a ring, each block of K has
    half of its tiles from each direction. The addcmul, the gather of weights and `fuse_swiglu` are not implemented.

    Args:
        input_tensor: [..., M, a device's part of K], in whole tiles of K.
        weight_tensor: [K, N].
        config: Its `K_block_size` must divide a device's tiles of K, or on a line, not exceed them.
        persistent_output_buffer: Where the gathered input lands.
        force_transpose: Whether N is shared out along the grid's y whatever the product's shape, which changes bits.
        num_workers_per_link: With `num_links`, it must cover the side of the grid along which M is shared out.
        chunk_sizes: The widths of the parts, if they are not equal.
    """
    x, into = input_tensor, persistent_output_buffer
    arguments.not_implemented(
        scalar=scalar,
        addcmul_input_tensor1=addcmul_input_tensor1,
        addcmul_input_tensor2=addcmul_input_tensor2,
        fsdp_cluster_axis=fsdp_cluster_axis,
        fsdp_multi_device_global_semaphore=fsdp_multi_device_global_semaphore,
        persistent_weight_buffer=persistent_weight_buffer,
        fsdp_topology=fsdp_topology,
        fuse_swiglu=fuse_swiglu,
    )
    if dim != -1:
        raise Refusal(f"dim is {dim}, but the product is cut into chunks only along its columns; use dim=-1")
    check_tuning(None, num_workers_per_link, num_buffers_per_channel)
    route = route_of(x, CclArgs(cluster_axis, topology, num_links))
    gather = _gather(x, route, memory_config, into)
    options = fused_activation, config, memory_config or x.memory_config, dtype, compute_kernel_config
    product = MinimalProduct(gather.output, weight_tensor, bias_tensor, *options)
    result, blocks, width = product.result, product.blocks, tiles(x.shape[-1])
    widths = rules.chunk_widths(
        result.shape[-1], integer("chunks", chunks, low=1), integers("chunk_sizes", chunk_sizes)
    )
    rules.check_block(blocks.k, width, must_divide=route.ring)
    transposes = force_transpose or matrix(result)[0] > matrix(result)[1]
    rules.check_senders(blocks.grid, transposes, num_workers_per_link, route)
    product.guesses += rules.unrecorded_order(route) if route.ring else ["a line"]
    if into is None and result.dtype is not x.dtype:
        product.guesses.append(f"a dtype other than the input's, in which TTNN also gathers, without a {_BUFFER}")
    work = _Work(
        "all_gather_minimal_matmul_async",
        present(x, weight_tensor, bias_tensor),
        gather,
        product,
        schedules.by_halves(route.size, width, blocks.k, route.ring),
        runs_backwards(result, blocks, transposes) if route.ring else (),
    )
    return _results(work, into, first_counters(multi_device_global_semaphore, 2), barrier_semaphore, widths)[1:]


def _ideal_strided(
    x: torch.Tensor, weight: torch.Tensor, dim: int, bias: Any = None, fused_activation: Any = None, chunks: int = 1
) -> list[torch.Tensor]:
    products = _ideal_products(x, weight, bias_tensor=bias, fused_activation=fused_activation, chunks=chunks)
    return [ideal_gather(x, dim), *products]


@op(
    example(
        *(_X, _WEIGHT),
        persistent_output_buffer=Like((1, 1, 33, 256), dtype=DataType.BFLOAT16),
        dim=3,
        multi_device_global_semaphore=Semaphores(6),
        strided_all_gather_core_grid_offset=(0, 4),
        config=_CONFIG,
        compute_kernel_config=WormholeComputeKernelConfig(math_fidelity=MathFidelity.HiFi2, fp32_dest_acc_en=True),
    ),
    ideal=_ideal_strided,
    verified=None,
    **_FACTS,
    guesses=["any input"],
)
def strided_all_gather_minimal_matmul_async(
    input_tensor: Operand,
    weight_tensor: Operand,
    persistent_output_buffer: Operand | None,
    dim: int,
    multi_device_global_semaphore: Sequence[Semaphore],
    strided_all_gather_core_grid_offset: CoreCoord | tuple[int, int],
    *,
    num_links: int = 1,
    memory_config_ag: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    cluster_axis: int | None = None,
    bias: Operand | None = None,
    fused_activation: Activation | None = None,
    config: MinimalMatmulConfig | None = None,
    memory_config_mm: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
    read_local_slice_from_input: bool | None = None,
    fused_ternary_input_a: Operand | None = None,
    fused_ternary_input_b: Operand | None = None,
    fused_ternary_scalar: float | None = None,
    chunks: int = 1,
    mm_signal_aggregator_mode: MMSignalAggregatorMode = MMSignalAggregatorMode.Auto,
    fuse_swiglu: bool = False,
) -> list[Operand]:
    """Gathers the input's columns, and gives [gathered, their `minimal_matmul` in `chunks` parts]. A device takes its
    own blocks of K first, and on an even ring, then one from each direction in turn. `config` and
    `compute_kernel_config` are required. The addcmul and `fuse_swiglu` are not implemented.

    It takes two semaphores, and unless `mm_signal_aggregator_mode` is Off or its two cores do not fit, two more for
    each worker of each link.
    """
    x, into = input_tensor, persistent_output_buffer
    arguments.not_implemented(
        fused_ternary_input_a=fused_ternary_input_a,
        fused_ternary_input_b=fused_ternary_input_b,
        fused_ternary_scalar=fused_ternary_scalar,
        fuse_swiglu=fuse_swiglu,
    )
    check_tuning(None, num_workers_per_link, num_buffers_per_channel)
    rules.check_one_matrix(x.spec, dim)
    if config is None or compute_kernel_config is None:
        raise Refusal("this op has no default config or compute_kernel_config; give both")
    route = route_of(x, CclArgs(cluster_axis, topology, num_links))
    gather = _gather(x, route, memory_config_ag, into)
    options = fused_activation, config, memory_config_mm or x.memory_config, None, compute_kernel_config
    product = MinimalProduct(gather.output, weight_tensor, bias, *options)
    result, blocks, width = product.result, product.blocks, tiles(x.shape[-1])
    widths = rules.chunk_widths(result.shape[-1], integer("chunks", chunks, low=1))
    rules.check_block(blocks.k, width, must_divide=False)
    busy = rectangle(*blocks.grid._xy).bounding_box()
    offset = core_coord("strided_all_gather_core_grid_offset", strided_all_gather_core_grid_offset)
    count = rules.strided_gather_signals(x.spec, route, offset, busy, num_workers_per_link, mm_signal_aggregator_mode)
    product.guesses.append(LastBits("any input"))
    if read_local_slice_from_input:
        product.guesses.append("read_local_slice_from_input, with which the chip may not gather a device's own slice")
    work = _Work(
        "strided_all_gather_minimal_matmul_async",
        present(x, weight_tensor, bias),
        gather,
        product,
        schedules.strided(route.size, width, blocks.k, route.ring),
        runs_backwards(result, blocks),
    )
    return _results(work, into, first_counters(multi_device_global_semaphore, count), None, widths)


class _Work(NamedTuple):
    op: str
    reads: Sequence[Operand]  # the input, the weights and any bias
    gather: Transfer
    product: MinimalProduct
    schedule: schedules.Schedule
    backwards: Sequence[bool]


def _gather(x: Operand, route: Route, memory: MemoryConfig | None, into: Operand | None) -> Transfer:
    """The caller's buffer lies where it lies."""
    gather = plan_gather(x.spec, -1, route, None if into else memory, _BUFFER, destination(_BUFFER, into, x, x.devices))
    rules.check_whole_tiles(x.spec)
    return gather


def _results(
    work: _Work, into: Operand | None, counters: Sequence[Semaphore], barrier: Semaphore | None, widths: Sequence[int]
) -> list[Operand]:
    """The gathered input, and then the product in parts of these widths."""
    (x, weight, *bias), gather, product, route = work.reads, work.gather, work.product, work.gather.route
    check_everywhere(x, [weight, *bias])
    builder, joined = (
        Builder.of(work.reads, gather.output, product.result),
        topology_after(x.topology, route, len(x.shape), None),
    )
    arrays = [*map(ref, (*builder.results, *builder.inputs[:2], product.bias(builder)))]
    pipeline = GatherMatmul(product.plan, route.lines, x.mesh_spec.owners, work.schedule, arrays, work.backwards)
    call = collective(
        work.op,
        work.reads,
        [gather.output, product.result],
        [*builder.launches, pipeline],
        [into, None],
        plan=gather._replace(label=str(product.blocks)),
        link_bytes=gather_link_bytes(x.spec, route),
        topologies=[joined, propagate(joined, weight.topology)],
        guesses=product.guesses,
        facts=product.facts,
        cost=partial(costs.gather_minimal_matmul, route, product.cost),
        apart=[(into, each) for each in work.reads] if into else (),
        buffers=product.buffers,
        signals=Signals(route.axis, counters, barrier, persistent=present(into), rereads_result=True),
    )
    gathered, whole = result_of(call)
    return [gathered, *(split(whole, widths, -1) if len(widths) > 1 else [whole])]
