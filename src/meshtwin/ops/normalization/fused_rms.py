"""An RMSNorm of rows that are split over chips, as one op: both halves, and the gather between them."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import Builder, configured
from meshtwin.ops._define.declaration import ItsMesh, Like, Semaphores, example, op
from meshtwin.ops._define.examples import in_columns
from meshtwin.ops.ccl.call import collective, route_of, through_buffer
from meshtwin.ops.ccl.joins import joined_arrays
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.programs.sharded_mean import sharded_mean
from meshtwin.ops.normalization.rules.checks import ACTIVATIONS, Norm
from meshtwin.ops.normalization.rules.fused import check_others, fused_hazards, fused_sharing, width_shards
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import packed, row_sum
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.destination import check_destination
from meshtwin.rules.memory import check_placeable
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Mesh, Operand, Semaphore, destination, present, spec_of
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    LayerNormShardedMultiCoreProgramConfig,
    Layout,
    MathFidelity,
    MemoryConfig,
    Refusal,
    SubDeviceId,
    TensorSpec,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.norm_configs import NormConfig

_NAME = "fused_rms_minimal"
_X, _WEIGHT = in_columns(512, 8, rows=5), Like((16, 32), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
_CONFIG = LayerNormShardedMultiCoreProgramConfig(
    compute_with_storage_grid_size=(4, 2), subblock_w=2, block_h=1, block_w=2, inplace=False
)
_OTHERS = {"weight": _WEIGHT, "stats": in_columns(128, 1, dtype=DataType.BFLOAT16)}


def _ideal(
    parts: torch.Tensor, weight: torch.Tensor, stats: Any, residual_input_tensor: Any = None, epsilon: float = 1e-12
) -> Any:
    x = parts if residual_input_tensor is None else parts + residual_input_tensor
    y = x * torch.rsqrt(x.square().mean((0, -1), keepdim=True) + epsilon) * weight.reshape(len(x), 1, 1, 1, -1)
    return y if residual_input_tensor is None else [y, x]


@op(
    example(_X, _CONFIG, 1, ItsMesh(), Semaphores(), **_OTHERS),
    example(_X, _CONFIG, 1, ItsMesh(), Semaphores(), residual_input_tensor=_X, **_OTHERS),
    ideal=_ideal,
    verified="galaxy_line",
    across_devices=True,
    error=0.02,
    overwrites=["residual_input_tensor"],
    guesses=["float32", "a negative `epsilon`"],
)
def fused_rms_minimal(
    input_tensor: Operand,
    program_config: NormConfig,
    cluster_axis: int,
    mesh_device: Mesh,
    global_semaphore: Semaphore,
    *,
    persistent_output_tensor: Operand | None = None,
    num_links: int | None = None,
    topology: Topology = Topology.Linear,
    subdevice_id: SubDeviceId | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    memory_config: MemoryConfig | None = None,
    residual_input_tensor: Operand | None = None,
    epsilon: float = 1e-12,
    weight: Operand | None = None,
    stats: Operand | None = None,
    use_noc1_only: bool = False,
) -> Call:
    """`rms_norm` of up to 32 rows that are split over a line of devices, and on each over a rectangle of cores.

    Args:
        input_tensor: Tiles of [1, 1, M, W], in WIDTH shards.
        residual_input_tensor: Added to the input first. The sum is written over it.
        weight: Row-major, with W / 32 rows of 32.
        stats: Where the devices' means meet: a tile for each, on the input's first core.
        memory_config: Any WIDTH shards; by default the input's.

    Returns:
        A tensor of the input's shape.
    """
    x, residual, config = input_tensor, residual_input_tensor, program_config
    if not isinstance(config, LayerNormShardedMultiCoreProgramConfig):
        raise Refusal(f"program_config is {config}; {_NAME} takes only a LayerNormShardedMultiCoreProgramConfig")
    route = route_of(x, CclArgs(cluster_axis, topology, 1 if num_links is None else num_links), mesh_device)
    t = configured(Kernel(route.machine.chip, False, MathFidelity.HiFi4, approximate=True), compute_kernel_config)
    norm = Norm(_NAME, x.spec, spec_of(residual), spec_of(weight), None, spec_of(stats))
    full_sync = compute_kernel_config is not None and compute_kernel_config.dst_full_sync_en
    room = route.machine.chip.register_tiles(t.fp32_dest, full_sync)
    shared = fused_sharing(norm, config, global_semaphore.cores, room)
    check_others(norm, t.fp32_dest)
    into = persistent_output_tensor or (x if config.inplace else None)
    spec, reads = _result_spec(x, into, dtype, memory_config), present(x, weight, residual)
    if x.dtype is DataType.FLOAT32 or not epsilon >= 0:
        t.guess("a float32 input, or an epsilon that is negative or NaN")

    specs = [spec, *(each.spec for each in reads[2:])]
    builder = Builder.of(reads, *specs)
    rows, factors, *added = builder.inputs
    sums = [
        Write(to, pack(t.fadd(program.read(t, rows), program.read(t, added[0])), to.array.format))
        for to in builder.results[1:]
    ]
    values = program.read(t, builder.results[1] if added else rows)
    mean, means = (builder.scratch((*x.shape[:-1], count * TILE_SIZE), t.format) for count in (1, route.size))
    own = sharded_mean(t, shared, t.fmul(values, values), nearest=False)
    builder.run(*sums, Write(mean, packed(own, t.format).resized(TILE_SIZE)))
    builder.launches.append(joined_arrays(_NAME, route, x.mesh_spec.owners, mean, means))
    normalised = program.Normalised(values, row_sum(t, means, bfloat16_bits(1 / route.size, nearest=False)))
    scaled = program.finish(t, normalised, epsilon, program.vector(t, factors, False, norm.width), None)
    builder.run(Write(builder.results[0], pack(scaled, format_of(spec.dtype))))

    statistic = TensorSpec(mean.shape, DataType.FLOAT32 if t.fp32_dest else DataType.BFLOAT16, Layout.TILE)
    return collective(
        _NAME,
        reads,
        specs,
        builder.launches,
        [into, *reads[2:]],
        t,
        [x.topology] * len(specs),
        plan=Transfer(statistic, 3, True, route),
        link_bytes=gather_link_bytes(statistic, route),
        hazards=[*fused_hazards(norm, shared, route.size)],
        returned=itemgetter(0),
        **through_buffer(x, stats or x, global_semaphore, route),
    )


def _result_spec(x: Operand, into: Operand | None, dtype: DataType | None, memory: MemoryConfig | None) -> TensorSpec:
    """A destination has its own dtype and shards, whatever is asked."""
    width_shards("memory_config", memory or x.memory_config)
    if into is not None and (held := destination(into.name, into, x, x.devices)) is not None:
        dtype, memory = held.dtype, held.memory_config
        width_shards(into.name, memory)
        check_destination(into.name, held, x.spec.replace(dtype=dtype, memory_config=memory))
    spec = x.spec.replace(dtype=dtype or x.dtype, memory_config=memory or x.memory_config)
    check_dtype(_NAME, spec, (*ACTIVATIONS, DataType.BFLOAT4_B), "dtype")
    check_placeable(spec, x.mesh_spec.machine)
    return spec
