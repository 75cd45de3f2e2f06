"""The reduce-scatter of Galaxy's Llama, alone and beside a ring matmul. Its copies are added in pairs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import ItsMesh, Like, Semaphores, example, op
from meshtwin.ops._define.examples import in_columns
from meshtwin.ops.ccl.call import collective, ignored_activation, route_of, through_buffer
from meshtwin.ops.ccl.rules.algorithms import direct_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.llama import plan_llama_scatter, slice_width
from meshtwin.ops.ccl.rules.verdicts import topology_after
from meshtwin.ops.ccl.sums import summed_in_pairs
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.matmul.matmul import multiply
from meshtwin.programs.lowering import Write
from meshtwin.rules.activations import Activation
from meshtwin.rules.shard_cores import Core
from meshtwin.runtime.calls import Alias, result_of
from meshtwin.runtime.operands import GlobalCb, Mesh, Operand, Semaphore
from meshtwin.spec import (
    CoreGrid,
    DataType,
    MathFidelity,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    TensorSpec,
    Tile,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import cores_of

_X, _PACKETS = in_columns(512, 4), in_columns(1024, 4, first_row=1, dtype=DataType.FLOAT32)
_RING = MatmulMultiCoreReuseMultiCast1DProgramConfig(
    compute_with_storage_grid_size=(4, 1),
    in0_block_w=4,
    out_subblock_h=1,
    out_subblock_w=2,
    per_core_M=1,
    per_core_N=4,
    fuse_batch=True,
    fused_activation=None,
    mcast_in0=False,
    gather_in0=True,
)


def _ideal(parts: torch.Tensor, dim: int, input_tensor_spec: TensorSpec | None = None) -> torch.Tensor:
    count, width = len(parts), parts.shape[-1]
    each = width // count if input_tensor_spec is None else slice_width(input_tensor_spec, count)
    return torch.stack(F.pad(parts.sum(0), (0, each * count - width)).split(each, -1))


@op(
    example(_X, _PACKETS, 3, Semaphores(), SubDeviceId(0), 1, ItsMesh()),
    ideal=_ideal,
    verified="galaxy_line",
    within="experimental",
    across_devices=True,
    error=0.001,
    guesses=["float32"],
)
def llama_reduce_scatter(
    input_tensor: Operand,
    intermediate_packet_buffer: Operand,
    dim: int,
    cross_device_semaphore: Semaphore,
    subdevice_id: SubDeviceId,
    cluster_axis: int,
    mesh_device: Mesh,
    *,
    num_links: int | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    use_noc1_only: bool = False,
) -> Operand:
    """Gives device j of a line of 2 or 4 slice j of the sum of [1, 1, M, W], which is in WIDTH shards.

    Slices are whole shards. So 3584 columns on 24 cores give slices of 960, and the last 256 columns are the sum of
    the shards' overhang: garbage on the chip, and zeros here.
    """
    route = route_of(input_tensor, CclArgs(cluster_axis, topology, num_links), mesh_device)
    arguments = intermediate_packet_buffer, dim, cross_device_semaphore, route, memory_config
    return _scatter("llama_reduce_scatter", input_tensor, *arguments)


def _matmul_ideal(
    x: torch.Tensor,
    w: torch.Tensor,
    dim: int,
    second_weight_tensor: Any = None,
    rs_tensor: Any = None,
    rs_tensor_spec: TensorSpec | None = None,
    memory_config_mm: MemoryConfig | None = None,
    program_config: Any = None,
    activation: Any = None,
    input_tensor_spec: TensorSpec | None = None,
) -> list[torch.Tensor]:
    """`activation` does not count."""
    fused = [] if getattr(program_config, "fused_activation", None) is None else [program_config.fused_activation]

    def times(weight: torch.Tensor) -> torch.Tensor:
        return ideal_activated(fused, x @ weight.reshape(len(w), 1, 1, *w.shape[-2:]))

    product, spec = times(w), input_tensor_spec
    if rs_tensor is not None:
        return [product, _ideal(rs_tensor, dim, rs_tensor_spec)]
    spec = spec and spec.replace(shape=product.shape[1:], memory_config=memory_config_mm or spec.memory_config)
    return [product, times(second_weight_tensor), _ideal(product, dim, spec)]


@op(
    example(
        *(_X, Like((512, 512)), _PACKETS, 3, Semaphores(), 1, ItsMesh(), 1, SubDeviceId(0)),
        rs_tensor=_X,
        program_config=_RING,
        memory_config_mm=_X.memory_config,
        compute_kernel_config=WormholeComputeKernelConfig(math_fidelity=MathFidelity.HiFi4, fp32_dest_acc_en=True),
    ),
    ideal=_matmul_ideal,
    verified="galaxy_line",
    within="experimental",
    across_devices=True,
    error=0.005,
    returns=list[Operand],
    guesses=["float32", "what `matmul` warns for"],
)
def llama_rs_matmul(
    input_tensor: Operand,
    weight_tensor: Operand,
    intermediate_packet_buffer: Operand,
    dim: int,
    cross_device_semaphore: Semaphore,
    cluster_axis: int,
    mesh_device: Mesh,
    num_links: int | None,
    subdevice_id: SubDeviceId,
    *,
    second_weight_tensor: Operand | None = None,
    rs_tensor: Operand | None = None,
    topology: Topology = Topology.Linear,
    memory_config_rs: MemoryConfig | None = None,
    memory_config_mm: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    global_cb: GlobalCb | None = None,
    core_grid: CoreGrid | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    use_noc1_only: bool = False,
    free_l1: int,
) -> list[Operand]:
    """A ring matmul and a `llama_reduce_scatter`, with the bits of each.

    With `rs_tensor`, it returns the product and the scatter of that tensor. With `second_weight_tensor`, which needs a
    `global_cb`, it returns both products and the scatter of the first. As in TTNN, `memory_config_mm` is the input's by
    default, and `activation`, `optional_output_tensor` and the config's `untilize_out` have no effect.
    """
    name, x = "llama_rs_matmul", input_tensor
    if (rs_tensor is None) == (second_weight_tensor is None):
        raise Refusal(f"{name} takes exactly one of rs_tensor and second_weight_tensor; pass one")
    if not getattr(program_config, "gather_in0", False):
        raise Refusal(f"program_config is {program_config}, but {name} is a ring matmul; give a 1D one with gather_in0")
    if second_weight_tensor is not None and (global_cb is None or second_weight_tensor.spec != weight_tensor.spec):
        raise Refusal("second_weight_tensor needs a global_cb, and the spec of weight_tensor; or pass rs_tensor")
    hazards = [] if activation is None else [ignored_activation(name, activation)]
    if optional_output_tensor is not None:
        hazards.append(f"{name} leaves optional_output_tensor as it was, as it does on hardware; use what it returns")
    x = result_of(Alias(x, hazards=hazards)) if hazards else x
    options = {
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "memory_config": memory_config_mm or x.memory_config,
        "dtype": dtype,
        "program_config": program_config,
        "compute_kernel_config": compute_kernel_config,
        "core_grid": core_grid,
        "output_tile": output_tile,
        "global_cb": global_cb,
    }
    products = [multiply(name, x, weight_tensor, None, subdevice_id, free_l1, None, **options)]
    if second_weight_tensor is not None:
        products.append(multiply(name, x, second_weight_tensor, None, subdevice_id, free_l1, None, **options))
    route = route_of(x, CclArgs(cluster_axis, topology, num_links), mesh_device)
    ring = cores_of(x.memory_config.shard_spec.grid) if x.memory_config.shard_spec else frozenset()
    arguments = intermediate_packet_buffer, dim, cross_device_semaphore, route, memory_config_rs, ring
    return [*products, _scatter(name, rs_tensor or products[0], *arguments)]


def _scatter(
    op: str,
    x: Operand,
    packets: Operand,
    dim: int,
    semaphore: Semaphore,
    route: Route,
    memory: MemoryConfig | None,
    busy: frozenset[Core] = frozenset(),
) -> Operand:
    plan, adders = plan_llama_scatter(x.spec, packets.spec, dim, route, memory)
    if shared := busy.intersection(adders):
        raise Refusal(f"the ring and intermediate_packet_buffer both need the cores {sorted(shared)}; move the buffer")
    builder = Builder.of([x], plan.output)
    (whole,), (result,), width = builder.inputs, builder.results, plan.output.shape[-1] * route.size
    if width != x.shape[-1]:
        shards = builder.shards(whole).whole().resized(width)
        builder.run(Write(whole := builder.scratch(shards.shape, x.format), shards))
    builder.launches.append(summed_in_pairs(op, route, x.mesh_spec.owners, x.dtype, whole, result))
    call = collective(
        op,
        [x],
        [plan.output],
        builder.launches,
        plan=plan,
        link_bytes=direct_link_bytes(plan.output, route),
        topologies=[topology_after(x.topology, route, len(x.shape), plan.dim)],
        guesses=["float32, which is taken to use the 32-bit register"] * (x.dtype is DataType.FLOAT32),
        overhung=[0],
        **through_buffer(x, packets, semaphore, route),
    )
    return result_of(call)
