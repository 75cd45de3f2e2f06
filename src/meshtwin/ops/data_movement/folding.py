"""fold, which moves each patch of pixels into the channels of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.sliding_window.rules.cores import Cores, common_divisor
from meshtwin.ops.sliding_window.rules.tensors import check_l1_small, in_rows
from meshtwin.ops.sliding_window.rules.window import Pair, margins, positive
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, constant, entry, indexed, keep, select, within
from meshtwin.rules.memory import HEIGHT, refit
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    L1_MEMORY_CONFIG,
    BufferType,
    CoreGrid,
    CoreRangeSet,
    Layout,
    Machine,
    MemoryConfig,
    Refusal,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import ceil_div, whole_tiles
from meshtwin.spec.value import integers

_ROWS = Like((2, 4, 6, 5), layout=Layout.ROW_MAJOR)
Sides = Sequence[Pair]  # before and after the height, the width and the channels


def _sides(padding: Sequence[int]) -> Sides:
    if len(padding) == 6:
        return *margins(padding[:4]), integers("padding", padding[4:])  # type: ignore[return-value]
    if len(padding) not in (2, 4):
        raise TypeError(f"padding must have 2, 4 or 6 numbers, not {list(padding)}")
    return *margins(padding), (0, 0)


def _ideal(
    x: torch.Tensor,
    stride_h: int,
    stride_w: int,
    use_transpose_as_fold: bool = False,
    output_shape: Any = None,
    padding: Sequence[int] = (0, 0),
    grid_size: Any = None,
    collapse_output: bool = False,
) -> torch.Tensor:
    sides = _sides(padding)
    if use_transpose_as_fold:
        x = x.permute(0, 2, 3, 1)
        sides = _transposed_sides(sides, x.shape, is_sharded=grid_size is not None)
    x = F.pad(x, [each for side in reversed(sides) for each in side])
    x = x[:, : x.shape[1] // stride_h * stride_h, : x.shape[2] // stride_w * stride_w]
    x = x.unflatten(2, (-1, stride_w)).unflatten(1, (-1, stride_h)).transpose(2, 3).flatten(3)
    if use_transpose_as_fold and output_shape is not None:
        return x[tuple(map(slice, output_shape))]
    return x.flatten(0, 2)[None, None] if collapse_output else x


@op(
    example(_ROWS, 2, 3),
    example(_ROWS, 3, 2, padding=[1, 1, 0, 2, 1, 2], collapse_output=True),
    example(Like((1, 3, 30, 30), layout=Layout.ROW_MAJOR), 2, 2, True, padding=[1, 1, 1, 1, 0, 1]),
    ideal=_ideal,
    verified="convolution",
)
def fold(
    input: Operand,
    stride_h: int,
    stride_w: int,
    use_transpose_as_fold: bool = False,
    output_shape: Sequence[int] | None = None,
    padding: Sequence[int] = (0, 0),
    grid_size: CoreRangeSet | CoreGrid | None = None,
    override_memory_config: MemoryConfig | None = None,
    collapse_output: bool = False,
) -> Call:
    """Each patch of `stride_h` by `stride_w` pixels as the channels of one pixel, in rows.

    Args:
        input: [N, H, W, C], or with `use_transpose_as_fold`, [N, C, H, W].
        output_shape: With `use_transpose_as_fold`, the part of the result to keep.
        padding: Zeros around the height and the width; six numbers also pad the channels.
        grid_size: With `use_transpose_as_fold` and a sharded input, the cores of the result.
        override_memory_config: Where the result lies.
        collapse_output: Gives the pixels in one dim.

    Returns:
        [N, H / stride_h, W / stride_w, stride_h * stride_w * C].

    Example:
        >>> ttnn.fold(ttnn.from_torch(torch.ones(1, 4, 6, 8), ttnn.bfloat16, device=device), 2, 3).shape
        Shape([1, 2, 2, 48])
    """
    x, sides, (down, across) = input, _sides(padding), positive(stride_h=stride_h, stride_w=stride_w)
    if len(x.shape) != 4:
        raise Refusal(f"input is {list(x.shape)}; expected an image of 4 dims")
    if use_transpose_as_fold:
        if collapse_output:
            raise Refusal("collapse_output does not go with use_transpose_as_fold; leave out one of them")
        sides = _transposed_sides(sides, (x.shape[0], *x.shape[2:], x.shape[1]), x.memory_config.is_sharded())
        spec = _transposed_spec(x.spec, (down, across), sides, output_shape, grid_size, override_memory_config)
        shape = spec.shape
    else:
        if _is_by_height(x.memory_config) and any(map(any, sides[:2])):
            check_l1_small(x.mesh_spec.has_l1_small)
        spec = folded_spec(x.spec, (down, across), sides, x.mesh_spec.machine)
        shape = spec.shape
        spec = spec.replace(shape=(1, 1, math.prod(shape[:3]), shape[3])) if collapse_output else spec
        if (memory := override_memory_config) is not None:
            spec = spec.replace(memory_config=_completed(memory, spec, x.mesh_spec.machine))
    builder = Builder.of([x], spec)
    patches = _patches(builder.inputs[0], shape, (down, across), sides, use_transpose_as_fold)
    builder.run(Write(builder.results[0].reshape(shape), patches))
    return call_of("fold", [x], [spec], builder.launches)


def _patches(x: Stored, shape: Sequence[int], stride: Pair, sides: Sides, is_planar: bool) -> Value:
    height, width, channels = (*x.shape[2:], x.shape[1]) if is_planar else x.shape[1:]
    places = np.indices((*stride, channels + sum(sides[2]))).reshape(3, -1)
    lanes = constant(0).expand(shape[3:]).position(0)
    down, across, channel = (keep(entry(each - side[0], lanes)) for each, side in zip(places, sides, strict=True))
    origins = x.view(shape, lambda i: (i[0], ZERO, ZERO, i[3]))
    line, place = origins.position(1) * stride[0] + down, origins.position(2) * stride[1] + across
    inside = within(line, height) & within(place, width) & within(channel, channels)
    row, column = (channel * height + line, place) if is_planar else (line * width + place, channel)
    return indexed(origins, select(inside, row, NOWHERE), column - origins.position(3)).padded(-1, 0)


def _is_by_height(memory: MemoryConfig) -> bool:
    return memory.memory_layout is HEIGHT and memory.buffer_type is BufferType.L1


def folded_spec(x: TensorSpec, stride: Pair, sides: Sides, machine: Machine) -> TensorSpec:
    batch, memory, patch = x.shape[0], x.memory_config, stride[0] * stride[1]
    height, width, channels = (size + sum(side) for size, side in zip(x.shape[1:], sides, strict=True))
    if height % stride[0] or width % stride[1]:
        raise Refusal(f"the strides {list(stride)} must divide the padded image, {[height, width]}; add padding")
    if x.layout is Layout.TILE and not _is_by_height(memory) and any(before for before, _ in sides):
        raise Refusal("the input is in tiles, which cannot be padded at the front; convert it to ROW_MAJOR_LAYOUT")
    if (shards := memory.shard_spec) is not None:
        (rows, columns), grid, pixels = shards.shape, shards.grid, batch * height * width
        if _is_by_height(memory):
            rows, columns = ceil_div(pixels, grid.num_cores()) if any(map(any, sides[:2])) else rows, channels
            if pixels and rows % (stride[0] * width):  # so that each core has whole lines of patches
                count = common_divisor(machine.cores, pixels // (stride[0] * width))
                rows, grid = pixels // count, Cores.counted(HEIGHT, count, 1, machine.grid).grid
        elif rows % patch:
            raise Refusal(f"input has shards of {rows} rows, which are no whole patches of {patch}; reshard it")
        memory = memory._with_shards(ShardSpec(grid, (rows // patch, columns * patch), shards.orientation))
    shape = batch, height // stride[0], width // stride[1], channels * patch
    return TensorSpec(shape, in_rows(x.dtype), Layout.ROW_MAJOR, memory)


def _completed(memory: MemoryConfig, result: TensorSpec, machine: Machine) -> MemoryConfig:
    """With a shard spec, if it is sharded and has none."""
    if not memory.is_sharded() or memory.shard_spec is not None:
        return memory
    if memory.memory_layout is result.memory_config.memory_layout:
        return memory._with_shards(result.memory_config.shard_spec)
    everywhere = Cores(memory.memory_layout, rectangle(machine.grid.x, machine.grid.y)).holding(1, 1)
    return refit(memory._with_shards(everywhere.shard_spec), result)


def _transposed_sides(sides: Sides, shape: Sequence[int], is_sharded: bool) -> Sides:
    """This form looks at one number for each dim. Without shards, it pads only at the ends, and up to whole tiles."""
    (top, _), (left, _), (_, back) = sides
    if is_sharded:
        return (top, top), (left, left), (0, back)
    return (0, whole_tiles(shape[1] + top) - shape[1]), (0, whole_tiles(shape[2] + left) - shape[2]), (0, back)


def _transposed_spec(
    x: TensorSpec,
    stride: Pair,
    sides: Sides,
    kept: Sequence[int] | None,
    grid: CoreRangeSet | CoreGrid | None,
    memory: MemoryConfig | None,
) -> TensorSpec:
    sizes = [size + sum(side) for size, side in zip(x.shape[2:], sides, strict=False)]
    if any(whole_tiles(size) % step for size, step in zip(sizes, stride, strict=True)):
        raise Refusal(f"the strides {list(stride)} must divide the padded image, {sizes}, in whole tiles; use others")
    channels = (x.shape[1] + sides[2][1]) * stride[0] * stride[1]
    most = x.shape[0], whole_tiles(sizes[0]) // stride[0], whole_tiles(sizes[1]) // stride[1], channels
    shape = (x.shape[0], sizes[0] // stride[0], sizes[1] // stride[1], channels) if kept is None else kept
    if len(shape) != 4 or any(not 0 < size <= limit for size, limit in zip(shape, most, strict=True)):
        raise Refusal(f"output_shape is {list(shape)}; expected a part of {list(most)}")
    spec = TensorSpec(shape, in_rows(x.dtype), Layout.ROW_MAJOR, L1_MEMORY_CONFIG)
    if (shards := x.memory_config.shard_spec) is None:
        return spec
    if x.memory_config.memory_layout is not HEIGHT:
        raise Refusal(f"input lies in {x.memory_config}, but use_transpose_as_fold takes only HEIGHT shards")
    grid = rectangle(grid.x, grid.y) if isinstance(grid, CoreGrid) else grid or rectangle(2, 2)
    return spec.replace(memory_config=memory or refit(Cores(HEIGHT, grid, shards.orientation).holding(1, 1), spec))
