"""The ND shards of a move's result, when the input has such shards and the caller gives none."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.spec import Layout, MemoryConfig, NdShardSpec, TensorSpec
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.tensor import in_whole_tiles


def _with_rank(shape: Sequence[int], rank: int) -> list[int]:
    """With ones in front, or with its first dims joined."""
    sizes = [*[1] * rank, *shape]
    spare = len(sizes) - rank + 1
    return [math.prod(sizes[:spare]), *sizes[spare:]]


def _resized(x: TensorSpec, nd: NdShardSpec, shard: list[int]) -> MemoryConfig:
    if x.layout is Layout.TILE:
        shard[-2:] = in_whole_tiles(shard[-2:], x.tile)
    resized = NdShardSpec(shard, nd.grid, nd.orientation, nd.shard_distribution_strategy)
    return MemoryConfig(x.memory_config.buffer_type, resized)


def reshaped(x: TensorSpec, nd: NdShardSpec, result: TensorSpec) -> MemoryConfig:
    """Each dim keeps its number of shards."""
    whole, shard = (_with_rank([*each], len(result.padded_shape)) for each in (x.padded_shape, nd.shard_shape))
    counts = (max(each, 1) for each in map(ceil_div, whole, shard))
    return _resized(x, nd, [max(each, 1) for each in map(ceil_div, result.padded_shape, counts)])


def permuted(x: TensorSpec, nd: NdShardSpec, order: Sequence[int]) -> MemoryConfig:
    shard = _with_rank([*nd.shard_shape], len(order))
    return _resized(x, nd, [shard[dim] for dim in order])
