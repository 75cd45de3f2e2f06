"""What TTNN's host does for a convolution: fold, shard, prepare, pad, multiply and move."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from meshtwin.host.download import from_device
from meshtwin.host.upload import to_device
from meshtwin.ops._define.builder import Builder, call_of, configured
from meshtwin.ops._define.declaration import applied
from meshtwin.ops.conv import weights
from meshtwin.ops.conv.product import convolve, convolve_depthwise
from meshtwin.ops.conv.rules.buffers import circular_buffers, overflow
from meshtwin.ops.conv.rules.hazards import hazards_of
from meshtwin.ops.conv.rules.problem import Problem, folded, folding
from meshtwin.ops.conv.rules.route import Route, check_folded_in_dram, dram_route, l1_route, takes_dram
from meshtwin.ops.conv.weights import Filters
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.data_movement.folding import fold, folded_spec
from meshtwin.ops.matmul.matmul import linear
from meshtwin.ops.sliding_window.rules.tensors import check_image, check_l1_small, flat
from meshtwin.ops.sliding_window.rules.window import Pair
from meshtwin.ops.sliding_window.steps import haloed, is_in_l1, relocated, viewed
from meshtwin.programs.kernel import Kernel
from meshtwin.rules.memory import HEIGHT, room_for_buffers
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand, present
from meshtwin.runtime.source import warn
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    HazardWarning,
    Layout,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MatmulMultiCoreReuseMultiCastProgramConfig,
    MemoryConfig,
    Op2DSliceConfig,
    PaddingMode,
    ProgramConfig,
    Refusal,
    TensorSpec,
    Topic,
)
from meshtwin.spec.dtypes import INTEGERS


class Plan(NamedTuple):
    route: Route
    filters: Filters
    fold: Pair | None


def planned(problem: Problem, x: TensorSpec, slices: Op2DSliceConfig | None, mesh: MeshDevice, mirrors: bool) -> Plan:
    """For an input of that spec. The number of strips depends on the L1 that is free now."""
    free_l1 = mesh.l1.capacity() - mesh.l1.used() if takes_dram(problem, x, slices) else None
    return _planned(problem, x, slices, free_l1, mirrors)


@lru_cache(maxsize=4096)
def _planned(
    problem: Problem, x: TensorSpec, slices: Op2DSliceConfig | None, free_l1: int | None, mirrors: bool
) -> Plan:
    """Only the DRAM route has `free_l1`."""
    window, in_dram = problem.window, free_l1 is not None
    sides = (problem.channels, problem.filters) if problem.is_transposed else (problem.filters, problem.channels)
    shape, groups = (sides[0], sides[1] // problem.groups, *window.kernel), problem.groups
    stride = folding(problem, x)
    check_image(x, window, problem.channels, exactly=stride is not None or (in_dram and not problem.is_matmul))
    if stride is not None:
        image = x.replace(shape=(window.batch, *window.size, problem.channels))
        x = folded_spec(image, stride, (*window.padding, (0, 0)), problem.machine)
        problem = folded(problem, stride, x.dtype)
    route = l1_route(problem, x) if free_l1 is None else dram_route(problem, x, slices, free_l1)
    if in_dram and stride is not None:
        check_folded_in_dram(route, shape[1] * groups)
    filters = Filters(shape, groups, stride or (1, 1), problem.is_transposed, mirrors, route.blocking.is_depthwise)
    return Plan(route, filters, stride)


class Convolved(NamedTuple):
    result: Tensor
    weights: Tensor
    bias: Tensor | None


def convolved(
    problem: Problem,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    mesh: MeshDevice,
    slices: Op2DSliceConfig | None,
    memory: MemoryConfig | None,
    mirrors: bool = False,
) -> Convolved:
    """Whatever can be refused without the state of L1 is refused before the input is freed."""
    given = x._spec if x.mesh is not None else x._spec.replace(memory_config=DRAM_MEMORY_CONFIG)
    route, filters, stride = planned(problem, given, slices, mesh, mirrors)
    config, spreads_rows = route.problem.config, x.mesh is not None or stride is not None or route.ends_in_dram
    if not (route.problem.is_matmul or config.config_tensors_in_dram):
        check_l1_small(mesh.mesh_spec.has_l1_small, "config_tensors_in_dram")
    w, bias = _prepared(w, bias, filters, route, mesh)
    if not route.problem.is_matmul:
        spreads_rows = spreads_rows and route.moves_input and route.image.layout is Layout.ROW_MAJOR
        for message in hazards_of(route, spreads_rows or bool(route.strip_bytes)):
            warn(message, HazardWarning)
    if stride is not None:
        x = _folded(x, problem, stride, mesh)
    if route.moves_input:
        x = relocated(x, route.image, mesh, config.deallocate_activation)
    elif x.mesh is None:
        x = to_device(x, mesh, DRAM_MEMORY_CONFIG)
    if route.problem.is_matmul:
        result = _multiplied(x, w, bias, route)
        if config.deallocate_activation and is_in_l1(x):
            x.deallocate(force=True)
    else:
        if route.needs_halo:
            taken, fill = [x], None if config.padding_mode is PaddingMode.Replicate else 0.0
            del x
            options = config.deallocate_activation, config.reallocate_halo_output
            x = haloed(taken, route.problem.window, route.halo, fill, *options)
        result = _convolution(x, w, bias, route)
    del x
    if route.ends_in_dram or route.strip_bytes:
        memory = DRAM_MEMORY_CONFIG
    return Convolved(result if memory in (None, result.memory_config()) else to_memory_config(result, memory), w, bias)


def _prepared(
    w: Tensor, bias: Tensor | None, filters: Filters, route: Route, mesh: MeshDevice
) -> tuple[Tensor, Tensor | None]:
    count, dtype = route.problem.filters, route.problem.config.weights_dtype
    for name, each in (("weight_tensor", w), ("bias_tensor", bias)):
        if each is not None and each.dtype in INTEGERS:
            raise Refusal(f"{name} is {each.dtype}, and a convolution takes only floats; use one such as bfloat16")
    is_ready = bias is None or weights.is_prepared(bias, count, dtype)
    if bias is not None and not is_ready:
        weights.check_bias(bias._spec, count)
    if not weights.is_prepared(w, count, dtype):
        w = prepared_weights(w, filters, route, mesh)
    else:
        for message in _mismatches(w._spec, weights.weights_spec(route)):
            warn(message, HazardWarning)
    return w, bias if bias is None or is_ready else prepared_bias(bias, w.dtype, route, mesh)


def _on_host(x: Tensor) -> Tensor:
    return x if x.mesh is None else from_device(x)


def prepared_weights(w: Tensor, filters: Filters, route: Route, mesh: MeshDevice) -> Tensor:
    weights.check_weights(w._spec, filters)
    return to_device(weights.arranged(_on_host(w), weights.weights_spec(route), filters), mesh)


def prepared_bias(bias: Tensor, dtype: DataType, route: Route, mesh: MeshDevice) -> Tensor:
    weights.check_bias(bias._spec, route.problem.filters)
    return to_device(weights.arranged(_on_host(bias), weights.bias_spec(route, dtype), None), mesh)


def _mismatches(given: TensorSpec, wanted: TensorSpec) -> Iterator[str]:
    if given.shape[2] != wanted.shape[2] and not (given.arrangement and wanted.arrangement):
        raise Refusal(
            f"weight_tensor is {list(given.shape)} in tiles on the mesh, so it counts as prepared, but this call needs "
            f"{list(wanted.shape)}; pass the raw weights, or prepare them with this call's arguments"
        )
    if given.arrangement is None and wanted.arrangement:
        yield (
            "weight_tensor is in tiles on the mesh, so TTNN takes its rows in the order of this call's blocks. Here "
            "they go by kernel row, kernel column and channel; prepare the raw weights with prepare_conv_weights"
        )
    elif (given.arrangement or 0) != (wanted.arrangement or 0):
        yield (
            "weight_tensor was prepared for another sharding or input layout, so TTNN reads its rows in the wrong "
            "order and returns garbage. The result here is what the call means; prepare it with this call's arguments"
        )


def _folded(x: Tensor, problem: Problem, stride: Pair, mesh: MeshDevice) -> Tensor:
    window, (vertical, horizontal) = problem.window, problem.window.padding
    if problem.config.padding_mode is PaddingMode.Replicate and not window.is_bare:
        warn("TTNN pads with zeros when it folds, whatever padding_mode says; turn folding off", HazardWarning)
    if window.dilation != (1, 1):
        warn("TTNN dilates the folded kernel, which makes another convolution; turn folding off", HazardWarning)
    image = x if x.mesh is not None else to_device(x, mesh, DRAM_MEMORY_CONFIG)
    image = viewed(image, image._spec.replace(shape=(window.batch, *window.size, problem.channels)))
    result = fold(image, *stride, padding=(*vertical, *horizontal))
    if problem.config.deallocate_activation and is_in_l1(x):
        x.deallocate(force=True)
    return result


def _multiplied(x: Tensor, w: Tensor, bias: Tensor | None, route: Route) -> Tensor:
    problem, is_sharded = route.problem, route.image.memory_config.is_sharded()
    return linear(  # type: ignore[no-any-return]
        viewed(x, flat(x._spec)),
        viewed(w, weights.plain(w._spec)),
        bias=bias and viewed(bias, weights.plain(bias._spec)),
        memory_config=route.blocking.result_memory if is_sharded else None,
        dtype=problem.dtype,
        program_config=_program_config(route) if is_sharded else None,
        activation=None if is_sharded else problem.config.activation,
        compute_kernel_config=problem.compute,
    )


@lru_cache(maxsize=4096)
def _program_config(route: Route) -> ProgramConfig:
    blocking = route.blocking
    shared = {
        "compute_with_storage_grid_size": blocking.cores.grid.bounding_box().grid_size(),
        "in0_block_w": blocking.block_width,
        **dict(zip(("out_subblock_h", "out_subblock_w"), blocking.subblock(), strict=True)),
        **dict.fromkeys(("out_block_h", "per_core_M"), blocking.height),
        **dict.fromkeys(("out_block_w", "per_core_N"), blocking.width),
        "fused_activation": route.problem.config.activation,
    }
    if blocking.cores.scheme is HEIGHT:
        return MatmulMultiCoreReuseMultiCast1DProgramConfig(**shared, fuse_batch=True, mcast_in0=False)  # type: ignore[arg-type]
    return MatmulMultiCoreReuseMultiCastProgramConfig(**shared, transpose_mcast=blocking.cores.is_turned)  # type: ignore[arg-type]


@applied
def _convolution(image: Operand, w: Operand, bias: Operand | None, route: Route) -> Call:
    problem, blocking, reads = route.problem, route.blocking, present(image, w, bias)
    t = configured(Kernel(problem.machine.chip), problem.compute)
    t.recorded_on_wormhole(Topic.WINDOWS)
    builder = Builder.of(reads, route.result)
    builder.inputs[0] = builder.inputs[0].reshape((problem.window.batch, *problem.window.padded, image.shape[-1]))
    (convolve_depthwise if blocking.is_depthwise else convolve)(builder, t, problem, blocking)
    if route.strip_bytes:
        buffers = Buffers(route.strip_bytes, partial(_strips_overflow, route))
    else:
        buffers = Buffers(sum(circular_buffers(blocking).values()), partial(overflow, blocking))
    cores = max(blocking.cores.grid.num_cores(), blocking.result_cores.grid.num_cores())
    return call_of(
        "conv2d",
        reads,
        [route.result],
        builder.launches,
        t=t,
        topologies=[propagate(image.topology, w.topology)],
        facts=Facts(cores, config=blocking),
        buffers=buffers,
    )


def _strips_overflow(route: Route, lowest_tensor: int) -> Refusal:
    return Refusal(
        f"the largest strip of the convolution needs {route.strip_bytes:,} bytes of L1 on each core, but "
        f"{room_for_buffers(route.problem.machine.chip, lowest_tensor)}; raise num_slices, or deallocate L1 tensors"
    )
