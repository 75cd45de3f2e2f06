"""Sharding one slice of a tensor's rows at a time, for work that does not fit L1 at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import conversion, slicing
from meshtwin.ops.data_movement.joining import concat
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreCoord,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    num_cores_to_corerangeset,
)
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.value import integer, integers

_X = Like((1, 2, 64, 64))


def _rows(name: str, x: Operand, count: int, index: int) -> tuple[Operand, int]:
    """The tensor as one matrix, with its padding, and the rows of one of its slices."""
    if x.layout is not Layout.TILE or x.memory_config.is_sharded() or len(x.shape) != 4:
        raise Refusal(
            f"{name} is {list(x.shape)} in {x.layout} and {x.memory_config}; give 4 dims of interleaved tiles"
        )
    padded = x.spec.padded_shape
    rows, count = math.prod(padded[:3]), integer("num_slices", count, low=1)
    if not 0 <= index < count or rows % count or not rows:
        raise Refusal(f"slice_index is {index} of {count}, for {rows} rows; give one of slices that are all as high")
    if rows % (count * TILE_SIZE):
        raise NotImplementedError("slices that are not whole tiles are not implemented; choose another num_slices")
    return reshape(x if padded == x.shape else reshape(x, padded, padded), [1, 1, rows, padded[3]]), rows // count


def _between(x: Operand, start: int, end: int) -> Operand:
    return slicing.slice(x, [0, 0, start, 0], [1, 1, end, x.shape[3]], memory_config=DRAM_MEMORY_CONFIG)


def _ideal_slice(x: torch.Tensor, grid: Any, shard: Any, count: int, index: int, *_: Any) -> torch.Tensor:
    return x.flatten(0, 2).chunk(count)[index][None, None]


@op(example(_X, (2, 1), [32, 64], 2, 1, HEIGHT, ShardOrientation.ROW_MAJOR), ideal=_ideal_slice, verified=None)
def interleaved_to_sharded_partial(
    input_tensor: Operand,
    grid: CoreRangeSet | CoreCoord | tuple[int, int],
    shard_shape: Sequence[int],
    num_slices: int,
    slice_index: int,
    shard_scheme: TensorMemoryLayout,
    shard_orientation: ShardOrientation,
    *,
    output_dtype: DataType | None = None,
) -> Operand:
    """One of `num_slices` equal runs of the rows, as a [1, 1, rows, W] in shards on as much of `grid` as they need."""
    if isinstance(grid, CoreRangeSet):
        raise Refusal("grid is a CoreRangeSet, which this op does not take; give the grid's size")
    matrix, rows = _rows("input_tensor", input_tensor, num_slices, slice_index)
    if len(shard := integers("shard_shape", shard_shape, low=1)) != 2:
        raise TypeError(f"shard_shape must be (height, width), not {list(shard)}")
    down = 1 if shard_scheme is WIDTH else ceil_div(rows, shard[0])
    across = 1 if shard_scheme is HEIGHT else ceil_div(matrix.shape[3], shard[1])
    cores = num_cores_to_corerangeset(down * across, grid, shard_orientation is ShardOrientation.ROW_MAJOR)
    part = _between(matrix, slice_index * rows, (slice_index + 1) * rows)
    return conversion.interleaved_to_sharded(part, cores, shard, shard_scheme, shard_orientation, output_dtype)


def _ideal_written(x: torch.Tensor, cache: torch.Tensor, count: int, index: int) -> torch.Tensor:
    parts = list(cache.flatten(0, 2).chunk(count))
    parts[index] = x.flatten(0, -2)
    return torch.cat(parts).view(cache.shape)


_ON_ONE_CORE = MemoryConfig(
    HEIGHT, BufferType.L1, ShardSpec(num_cores_to_corerangeset(1, (1, 1)), (64, 64), ShardOrientation.ROW_MAJOR)
)


@op(
    example(Like((1, 1, 64, 64), memory_config=_ON_ONE_CORE), _X, 2, 1),
    ideal=_ideal_written,
    verified=None,
    overwrites=["cache_tensor"],
)
def sharded_to_interleaved_partial(
    input_tensor: Operand,
    cache_tensor: Operand,
    num_slices: int,
    slice_index: int,
    *,
    memory_config: MemoryConfig | None = None,
    output_dtype: DataType | None = None,
) -> Operand:
    """Writes a sharded tensor over one of `num_slices` equal runs of the rows of `cache_tensor`, and returns that."""
    x, cache = input_tensor, cache_tensor
    matrix, rows = _rows("cache_tensor", cache, num_slices, slice_index)
    shape = (1, 1, rows, matrix.shape[3])
    if not x.memory_config.is_sharded() or x.layout is not Layout.TILE or math.prod(x.shape) != math.prod(shape):
        raise Refusal(f"input_tensor is {list(x.shape)} in {x.memory_config}; give a {list(shape)} of sharded tiles")
    if (output_dtype or x.dtype) is not cache.dtype or cache.spec.padded_shape != cache.shape:
        raise NotImplementedError("a cache_tensor with padding or of another dtype is not implemented; use concat")
    new = reshape(conversion.sharded_to_interleaved(x, DRAM_MEMORY_CONFIG, output_dtype), shape)
    parts = [new if n == slice_index else _between(matrix, n * rows, (n + 1) * rows) for n in range(num_slices)]
    return conversion.copy(reshape(concat(parts, 2), cache.shape), cache)
