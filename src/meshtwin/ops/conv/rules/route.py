"""The way that a convolution takes: where its input is put, its blocking, and where its result lies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from meshtwin.ops.conv.rules.blocking import Blocking, alignment, input_cores, output_cores
from meshtwin.ops.conv.rules.buffers import (
    Usage,
    automatic_scheme,
    check_reuse,
    check_table,
    circular_buffers,
    estimate,
)
from meshtwin.ops.conv.rules.problem import Problem
from meshtwin.ops.sliding_window.rules.cores import Cores, check_scheme, fill
from meshtwin.ops.sliding_window.rules.strips import strips_of
from meshtwin.ops.sliding_window.rules.tensors import flat, halo_spec, in_rows, in_shards, rows_of
from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.rules.memory import BLOCK, WIDTH, bank_bytes, check_placeable
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    Layout,
    Op2DSliceConfig,
    Refusal,
    TensorMemoryLayout,
    TensorSpec,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, ceil_div
from meshtwin.spec.enums import SliceTypeEnum
from meshtwin.spec.value import Record


@dataclass(frozen=True, eq=False)
class Route(Record):
    problem: Problem
    blocking: Blocking  # of the first strip, if there are several
    image: TensorSpec  # the input, where the convolution takes it from
    moves_input: bool
    ends_in_dram: bool = False
    strip_bytes: int = 0  # of L1 for the largest strip, if there are several

    @cached_property
    def halo(self) -> TensorSpec:
        outputs = None if self.strip_bytes else self.blocking.height * TILE_SIZE
        return halo_spec(self.image, self.problem.window, outputs)

    @property
    def needs_halo(self) -> bool:
        """Whether TTNN makes one. Unpadded rows that are sharded by width serve as their own."""
        is_own = self.blocking.cores.scheme is WIDTH and self.image.layout is Layout.ROW_MAJOR
        return not (is_own and self.problem.window.is_bare) or self.problem.is_transposed

    @cached_property
    def result(self) -> TensorSpec:
        problem, shape = self.problem, (1, 1, self.problem.window.output_pixels, self.problem.filters)
        if self.strip_bytes:
            return TensorSpec(shape, problem.dtype, problem.config.output_layout)
        tiled = TensorSpec(shape, problem.dtype, Layout.TILE, self.blocking.result_memory)
        return tiled.replace(layout=problem.config.output_layout).padded_to(tiled.padded_shape)


def takes_dram(problem: Problem, x: TensorSpec, slices: Op2DSliceConfig | None) -> bool:
    """`x` is the input before any fold."""
    if slices is None:
        return x.memory_config.buffer_type is BufferType.DRAM
    return slices.slice_type is not SliceTypeEnum.L1Full and not (problem.is_transposed and slices.num_slices == 1)


def l1_route(problem: Problem, x: TensorSpec) -> Route:
    config, is_sharded = problem.config, x.memory_config.is_sharded()
    is_automatic = not is_sharded and config.shard_layout is None
    scheme = automatic_scheme(problem, x.layout) if is_automatic else config.shard_layout
    cores = _new_cores(problem, x, scheme)
    if cores is None:
        image = x
    else:
        unit = 1 if cores.scheme is WIDTH and x.layout is Layout.ROW_MAJOR else TILE_SIZE
        rows = fill(rows_of(x), cores.down * unit) // cores.down
        columns = fill(x.shape[-1], cores.across * alignment(problem, cores.scheme, x.layout)) // cores.across
        image = flat(x).replace(layout=Layout.TILE) if problem.is_matmul else flat(x)
        image = in_shards(image, cores.holding(rows, columns))
        check_placeable(image, problem.machine, "core_grid")
    memory = image.memory_config
    blocking = Blocking(problem, Cores.of(memory), alignment(problem, memory.memory_layout, x.layout, memory))
    _check(blocking)
    if not problem.is_matmul:
        return Route(problem, blocking, image, cores is not None)
    image = flat(x if is_automatic else image).replace(layout=Layout.TILE)
    return Route(problem, blocking, image, x.layout is not Layout.TILE or (cores is not None and not is_automatic))


def _new_cores(problem: Problem, x: TensorSpec, scheme: TensorMemoryLayout | None) -> Cores | None:
    """Those to which the input has to move, if it does."""
    config, memory = problem.config, x.memory_config
    unit, own, must_move = alignment(problem, memory.memory_layout, x.layout, memory), None, True
    if config.override_sharding_config and (config.core_grid is None or config.core_grid.empty() or scheme is None):
        raise Refusal("override_sharding_config needs a core_grid and a shard_layout; set both, or leave it out")
    if (shards := memory.shard_spec) is not None:
        own, (rows, columns) = Cores.of(memory), shards.shape
        must_move = bool(columns % unit) or (own.is_turned and own.scheme is not BLOCK)
        if problem.is_matmul and own.scheme is BLOCK and problem.channels != own.across * columns:
            must_move, scheme = True, BLOCK
        must_move |= problem.is_matmul and bool(rows % TILE_SIZE)
    if not (must_move or config.reshard_if_not_optimal or config.override_sharding_config):
        return None
    cores = input_cores(problem, check_scheme("shard_layout", scheme), unit)
    if config.override_sharding_config and config.core_grid is not None:
        cores = replace(cores, grid=config.core_grid)
    return cores if must_move or cores != own else None


def _check(blocking: Blocking) -> None:
    problem, config, scheme = blocking.problem, blocking.problem.config, blocking.cores.scheme
    check_reuse(blocking)
    output_cores(problem, blocking.cores)
    if problem.is_depthwise_line and (problem.is_matmul or scheme is WIDTH):
        raise Refusal(
            "a depthwise convolution of one row without a bias needs HEIGHT_SHARDED, and a kernel or a stride of more "
            "than 1; give it a bias of zeros"
        )
    if problem.is_matmul:
        return
    _check_layout(problem)
    check_table(blocking)
    if blocking.height % blocking.block_height:
        raise Refusal(
            f"act_block_h_override {config.act_block_h_override} makes blocks of {blocking.block_height} tiles, which "
            f"do not divide the {blocking.height} of the output; leave it out"
        )
    if config.enable_activation_reuse and scheme is not WIDTH:
        window = problem.window
        if (
            scheme is BLOCK
            or window.stride != (1, 1)
            or window.dilation != (1, 1)
            or config.force_split_reader is False
        ):
            raise Refusal(
                "enable_activation_reuse needs HEIGHT_SHARDED, a split reader, and no stride or dilation; leave it out"
            )


def _check_layout(problem: Problem) -> None:
    if problem.dtype in BLOCK_FLOATS and problem.config.output_layout is Layout.ROW_MAJOR:
        raise Refusal(f"the result is {problem.dtype}, which exists only in tiles; set output_layout=TILE_LAYOUT")


def dram_route(problem: Problem, x: TensorSpec, slices: Op2DSliceConfig | None, free_l1: int) -> Route:
    if problem.config.override_output_sharding_config and not problem.is_transposed:
        raise Refusal("override_output_sharding_config needs the L1 route; pass slice_config=Conv2dL1FullSliceConfig")
    if problem.is_matmul:
        return l1_route(problem, x)
    _check_layout(problem)
    if x.memory_config != DRAM_MEMORY_CONFIG:
        raise Refusal(
            f"strips are taken from interleaved DRAM, and input_tensor lies in {x.memory_config}; move it there, or "
            "pass Conv2dL1FullSliceConfig"
        )

    def need(strip: Window, is_alone: bool) -> int:
        return _usage(replace(problem, window=strip), x.layout, is_alone).peak

    strips = strips_of(problem.window, slices, problem.config.output_layout, need, free_l1)
    inner = problem.configured(deallocate_activation=True, reallocate_halo_output=True, output_layout=Layout.TILE)
    if len(strips) == 1:
        if problem.is_transposed and slices is not None:
            return l1_route(problem, x)
        return replace(l1_route(inner, x), ends_in_dram=True)
    scheme = problem.config.shard_layout or automatic_scheme(replace(problem, window=strips[0]), x.layout)
    inner = inner.configured(shard_layout=scheme)
    routes = [l1_route(each, _strip_spec(each, x)) for each in (replace(inner, window=strip) for strip in strips)]
    return Route(problem, routes[0].blocking, x, False, strip_bytes=max(map(_bytes, routes)))


def check_folded_in_dram(route: Route, channels: int) -> None:
    """There TTNN folds the image, but pads each tap's own `channels` in the weights."""
    unit = route.blocking.cores.across * TILE_SIZE
    if route.problem.is_matmul and route.image.memory_config.is_sharded() and channels % unit:
        raise Refusal(
            f"patches of {channels} channels from DRAM take a shard_layout only if that is a multiple of {unit}; leave "
            "it out, or pass Conv2dL1FullSliceConfig"
        )


def _strip_spec(problem: Problem, x: TensorSpec) -> TensorSpec:
    """A strip arrives in rows, already sharded."""
    cores, channels = _strip_cores(problem, x.layout, Layout.ROW_MAJOR)
    shape, unit = (1, 1, problem.window.input_pixels, problem.channels), 1 if cores.scheme is WIDTH else TILE_SIZE
    spec = TensorSpec(shape, in_rows(x.dtype), Layout.ROW_MAJOR)
    return in_shards(spec, cores.holding(fill(ceil_div(shape[2], cores.down), unit), channels))


def _strip_cores(problem: Problem, given: Layout, taken: Layout) -> tuple[Cores, int]:
    """With the channels of each. The input is `given` in one layout, and `taken` into L1 in another."""
    scheme = check_scheme("shard_layout", problem.config.shard_layout or automatic_scheme(problem, given))
    cores = input_cores(problem, scheme, unit := alignment(problem, scheme, taken), heeds_override=False)
    return cores, fill(problem.channels, cores.across * unit) // cores.across


def _usage(problem: Problem, layout: Layout, is_alone: bool) -> Usage:
    cores, channels = _strip_cores(
        problem, layout, layout if is_alone and not problem.is_transposed else Layout.ROW_MAJOR
    )
    return estimate(problem, cores, Layout.TILE if problem.is_transposed else layout, channels)


def _bytes(route: Route) -> int:
    halo, machine = bank_bytes(route.halo, route.problem.machine), route.problem.machine
    work = bank_bytes(route.result, machine) + sum(circular_buffers(route.blocking).values())
    return halo + max(work, bank_bytes(route.image, machine))
