"""How shards of any rank cut a tensor, and when they are ordinary shards of its rows and columns."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.enums import ShardDistributionStrategy, ShardOrientation, TensorMemoryLayout
from meshtwin.spec.memory import MemoryConfig, NdShardSpec, ShardSpec


def shard_counts(shape: Sequence[int], shard: Sequence[int]) -> list[int]:
    """Along each of the shard's dims. The first of them runs through all the dims that it lacks."""
    spare = len(shape) - len(shard) + 1
    return list(map(ceil_div, (math.prod(shape[:spare]), *shape[spare:]), shard))


def as_reported(memory: MemoryConfig, nd: NdShardSpec, padded_shape: Sequence[int]) -> MemoryConfig:
    """The config of a tensor that was asked to lie in `memory`, which has `nd`."""
    rows, width = _run_of_rows(padded_shape, tuple(nd.shard_shape)), nd.shard_shape[-1]
    layout = _plain_layout(nd, math.prod(padded_shape[:-1]), padded_shape[-1], rows) if rows else None
    if layout is None:
        return MemoryConfig(memory.buffer_type, nd)
    return MemoryConfig(layout, memory.buffer_type, ShardSpec(nd.grid, (rows, width), nd.orientation))._given_as(nd)


def _run_of_rows(shape: Sequence[int], shard: Sequence[int]) -> int:
    """How many consecutive rows each shard has, or 0 if they are not consecutive."""
    cut = next((dim for dim in range(-2, -len(shard) - 1, -1) if shard[dim] != shape[dim]), None)
    if cut is not None:
        is_even = cut == -len(shard) or shape[cut] % shard[cut] == 0 or math.prod(shape[:cut]) == 1
        if math.prod(shard[:cut]) != 1 or not is_even:
            return 0
    return math.prod(shard[:-1])


def _plain_layout(nd: NdShardSpec, height: int, width: int, rows: int) -> TensorMemoryLayout | None:
    strategy, columns = nd.shard_distribution_strategy, nd.shard_shape[-1]
    down, across = ceil_div(height, rows), ceil_div(width, columns)
    if strategy is ShardDistributionStrategy.CONTIGUOUS_1D or down * across > nd.num_cores():
        return None
    in_turn = strategy is ShardDistributionStrategy.ROUND_ROBIN_1D
    if in_turn and (rows == height or columns == width):
        return TensorMemoryLayout.WIDTH_SHARDED if rows == height else TensorMemoryLayout.HEIGHT_SHARDED
    if nd.grid.size() != 1:
        return None
    box = nd.grid.bounding_box().grid_size()
    x, y = (across, down) if nd.orientation is ShardOrientation.ROW_MAJOR else (down, across)
    fits = y <= box.y and (x == box.x if in_turn else x <= box.x)
    return TensorMemoryLayout.BLOCK_SHARDED if fits else None
