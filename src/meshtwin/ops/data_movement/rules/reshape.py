"""The output spec of reshape, and whether the result shares its input's buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.ops.data_movement.rules import shards
from meshtwin.rules.memory import check_shards, matrix
from meshtwin.spec import TILE_SIZE, BufferType, Layout, MemoryConfig, Refusal, ShardSpec, TensorSpec
from meshtwin.spec.memory import ND
from meshtwin.spec.shapes import Sizes


class Reshape(NamedTuple):
    spec: TensorSpec
    is_view: bool


def plan_reshape(spec: TensorSpec, shape: tuple[int, ...], memory_config: MemoryConfig | None = None) -> Reshape:
    """`shape` may have one -1."""
    result, own = spec.replace(shape=_complete(shape, spec.shape)), spec.memory_config
    (old_rows, old_width), (rows, width) = ((1, 1, *each.shape)[-2:] for each in (spec, result))
    whole_tile_rows = (
        spec.layout is Layout.ROW_MAJOR or rows == old_rows or not (rows % TILE_SIZE or old_rows % TILE_SIZE)
    )
    ignored = result.shape != spec.shape and _kind(memory_config or own) == _kind(own)
    stays_cut = own.memory_layout is not ND or result.padded_shape == spec.padded_shape
    if (ignored or _stays(own, memory_config)) and stays_cut and width == old_width and whole_tile_rows:
        return Reshape(result, is_view=True)
    return Reshape(result.replace(memory_config=shards.of_reshape(spec, result, memory_config)), is_view=False)


def plan_any_view(spec: TensorSpec, shape: tuple[int, ...]) -> tuple[TensorSpec, str | None]:
    """For `experimental.view`, which checks little. With what the chip gets wrong, if anything."""
    result, memory = spec.replace(shape=_complete(shape, spec.shape)), spec.memory_config
    shards, (_, old_width), (_, width) = memory.shard_spec, matrix(spec), matrix(result)
    problem = f"{list(result.shape)} is no view of {spec}"
    if memory.memory_layout is ND and result.padded_shape != spec.padded_shape:
        raise Refusal(f"{problem}, whose shards have several dims; use reshape")
    if shards is not None and width != old_width:
        height, rest = divmod(math.prod(shards.shape), width)
        if spec.layout is Layout.TILE or shards.shape[1] != old_width or rest:
            raise Refusal(f"{problem}: the last dim can change only within shards of whole rows; use reshape")
        memory = memory._with_shards(ShardSpec(shards.grid, (height, width), shards.orientation))
        check_shards(result := result.replace(memory_config=memory), "the view's memory config")
        return result, None
    if plan_reshape(spec, shape).is_view:
        return result, None
    if math.prod(result.padded_shape) > math.prod(spec.padded_shape):
        raise Refusal(f"{problem}, because it has more tiles; use reshape")
    return result, f"{problem}: the chip reads its pages in the wrong places. Here it is a copy; use reshape"


def same_tiles(
    spec: TensorSpec, shape: Sequence[int], padded_shape: Sequence[int] | None, memory_config: MemoryConfig | None
) -> TensorSpec | None:
    """A view with another number of elements: one that hides some as padding, or shows padding. Else None."""
    if spec.layout is not Layout.TILE or min(shape, default=0) < 1 or math.prod(shape) == math.prod(spec.shape):
        return None
    result = spec.replace(shape=shape)
    if padded_shape is None:
        same = result.padded_shape == spec.padded_shape and result.shape[-1:] == spec.padded_shape[-1:]
        return result if same and _stays(spec.memory_config, memory_config) else None
    wanted = f"padded_shape {list(padded_shape)}"
    if any(size % TILE_SIZE for size in padded_shape[-2:]) or math.prod(padded_shape) > math.prod(spec.padded_shape):
        raise Refusal(
            f"{wanted} must be whole tiles, and no more than the {list(spec.padded_shape)} of the tensor's buffer; "
            "use slice or pad to change the tiles"
        )
    if (
        result.padded_shape != padded_shape
        or matrix(result) != matrix(spec)
        or not _stays(spec.memory_config, memory_config)
    ):
        raise NotImplementedError(
            f"a view of {spec} as {list(shape)} with {wanted} is not implemented, because it changes more than the "
            "padding of each matrix's last tiles; use slice"
        )
    return result


def _stays(own: MemoryConfig, asked: MemoryConfig | None) -> bool:
    return asked is None or asked in (own, own._with_shards(None))


def _kind(memory: MemoryConfig) -> tuple[bool, BufferType]:
    """All of a config that TTNN looks at before it makes a view."""
    return memory.is_sharded(), memory.buffer_type


def _complete(shape: tuple[int, ...], old: Sizes) -> Sizes:
    if shape.count(-1) > 1 or any(size < -1 for size in shape):
        raise Refusal(f"shape {list(shape)} may have one -1 and no other negative size; give the other sizes")
    volume, known = math.prod(old), math.prod(size for size in shape if size != -1)
    if -1 in shape and not known:
        raise Refusal(f"shape {list(shape)} has a 0, so its -1 could be any size; give that size")
    complete = [volume // known if size == -1 else size for size in shape]
    if math.prod(complete) != volume:
        raise Refusal(f"shape {list(shape)} cannot hold the {volume:,} elements of {list(old)}; keep their number")
    return Sizes(complete)
