"""The output spec of reshape, and whether the result shares its input's buffer."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from meshtwin.rules.memory import refit
from meshtwin.spec import TILE_SIZE, Layout, MemoryConfig, Refusal, Shape, TensorSpec


class Reshape(NamedTuple):
    spec: TensorSpec
    is_view: bool


@lru_cache(maxsize=4096)
def plan_reshape(spec: TensorSpec, shape: tuple[int, ...], memory_config: MemoryConfig | None = None) -> Reshape:
    """`shape` may have one -1."""
    result, own = spec.replace(shape=_complete(shape, spec.shape)), spec.memory_config
    memory = memory_config or own
    (old_rows, old_width), (rows, width) = ((1, 1, *each.shape)[-2:] for each in (spec, result))
    whole_tile_rows = (
        spec.layout is Layout.ROW_MAJOR or rows == old_rows or not (rows % TILE_SIZE or old_rows % TILE_SIZE)
    )
    if memory == own and width == old_width and whole_tile_rows:
        return Reshape(result, is_view=True)
    if memory == own or (memory.shard_spec is None and memory.memory_layout is own.memory_layout):
        memory = refit(memory.with_shard_spec(own.shard_spec), result)
    return Reshape(result.replace(memory_config=memory), is_view=False)


def _complete(shape: tuple[int, ...], old: Shape) -> Shape:
    if shape.count(-1) > 1 or any(size < -1 for size in shape):
        raise Refusal(f"shape {list(shape)} may have one -1 and no other negative size; give the other sizes")
    volume, known = math.prod(old), math.prod(size for size in shape if size != -1)
    if -1 in shape and not known:
        raise Refusal(f"shape {list(shape)} has a 0, so its -1 could be any size; give that size")
    complete = [volume // known if size == -1 else size for size in shape]
    if math.prod(complete) != volume:
        raise Refusal(f"shape {list(shape)} cannot hold the {volume:,} elements of {list(old)}; keep their number")
    return Shape(complete)
