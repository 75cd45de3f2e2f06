"""The core on which each shard lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from meshtwin.spec import (
    BufferType,
    CoreRange,
    CoreRangeSet,
    MemoryConfig,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
)
from meshtwin.spec.dtypes import whole_tiles

Core: TypeAlias = tuple[int, int]


def cores_in_order(grid: CoreRangeSet, orientation: ShardOrientation = ShardOrientation.ROW_MAJOR) -> list[Core]:
    """As shards are dealt: one rectangle after another."""
    cores = []
    for each in grid.ranges():
        by_rows = [(x, y) for y in range(each.start.y, each.end.y + 1) for x in range(each.start.x, each.end.x + 1)]
        cores += by_rows if orientation is ShardOrientation.ROW_MAJOR else sorted(by_rows)
    return cores


def on_cores(layout: TensorMemoryLayout, cores: Sequence[Core], height: int, width: int) -> MemoryConfig:
    """L1 shards on these cores, in this order."""
    lines: list[list[int]] = []  # left, top, right, bottom
    for x, y in cores:
        if lines and lines[-1][2:] == [x - 1, y]:
            lines[-1][2] = x
        else:
            lines.append([x, y, x, y])
    boxes = lines[:1]
    for left, top, right, bottom in lines[1:]:
        if boxes[-1] == [left, boxes[-1][1], right, top - 1]:
            boxes[-1][3] = bottom
        else:
            boxes.append([left, top, right, bottom])
    grid = CoreRangeSet([CoreRange((left, top), (right, bottom)) for left, top, right, bottom in boxes])
    shards = ShardSpec(grid, [whole_tiles(height), width], ShardOrientation.ROW_MAJOR)
    return MemoryConfig(layout, BufferType.L1, shards)
