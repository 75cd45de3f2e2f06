"""The overhang of a sharded tensor: the part of its shards that lies outside its shape.

Ops that walk whole shards read and write it. Like padding rows, it is an array of its own in the store, which exists
only while a rule says what it holds. Otherwise it is garbage on the chip, and reads as zeros here.
"""

from __future__ import annotations

import math
from typing import Final

from meshtwin.spec import TensorMemoryLayout, TensorSpec
from meshtwin.spec.dtypes import whole_tiles

_APART: Final = 1 << 15  # between the numbers of a call's padding rows and of its overhangs

MISPLACED = (
    "has each user at the start of a shard, and not where its shape says, so on hardware it reads as garbage after "
    "the first. Only all_gather_concat takes it; or make Q tiled"
)


def overhang_of(number: int) -> int:
    """Among a call's arrays, where `~number` is the padding rows."""
    return ~(number + _APART)


def owner_of(number: int) -> int:
    """The operand or result that an array is, or whose padding rows or overhang it is."""
    return number if number >= 0 else ~number % _APART


def is_overhang(number: int) -> bool:
    return number <= ~_APART


def overhang_shape(spec: TensorSpec) -> tuple[int, int]:
    """The columns beside WIDTH shards' last panel, or the rows below HEIGHT shards' last."""
    *leading, width = (1, *spec.shape)
    rows, memory = math.prod(leading), spec.memory_config
    if (shards := memory.shard_spec) is not None and memory.memory_layout is TensorMemoryLayout.WIDTH_SHARDED:
        return rows, max(shards.num_cores() * shards.shape[1] - whole_tiles(width), 0)
    if shards is not None and memory.memory_layout is TensorMemoryLayout.HEIGHT_SHARDED:
        return shards.num_cores() * shards.shape[0] - math.prod(spec.padded_shape[:-1]), width
    return 0, width
