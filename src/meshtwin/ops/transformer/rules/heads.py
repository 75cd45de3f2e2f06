"""Splitting a projection into heads, and joining heads again."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.rules.operands import NO_BF4, PLAIN_FLOATS, Named, check_tiles, per_user_shards
from meshtwin.rules.shard_cores import Core, cores_in_order, on_cores
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    CoreRangeSet,
    DataType,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import whole_tiles

_MOST_USERS = TILE_SIZE


class HeadSplit(NamedTuple):
    specs: list[TensorSpec]  # of q, k and v
    width: int  # of a head in the input


def split(
    x: Named, kv: Named | None, heads: int, kv_heads: int, transposed: bool, asked: MemoryConfig | None
) -> HeadSplit:
    check_tiles(x, "B, 1, S, W", NO_BF4)
    batch, _, rows, _ = x.shape
    width = _head_width(x, x.spec.padded_shape[-1], heads + 2 * kv_heads if kv is None else heads)
    if kv is not None:
        check_tiles(kv, f"{batch}, 1, {rows}, W", [x.dtype])
        if (other := _head_width(kv, kv.spec.padded_shape[-1], 2 * kv_heads)) != width:
            raise Refusal(f"the heads of {kv.name} are {other} wide and those of {x.name} {width}; make them equal")
        _interleaved_result(kv, asked)
    memory, whole = _interleaved_result(x, asked), whole_tiles(width)
    q, v = ([batch, count, rows, whole] for count in (heads, kv_heads))
    k = [batch, kv_heads, whole, rows] if transposed else v
    return HeadSplit([x.spec.replace(shape=shape, memory_config=memory) for shape in (q, k, v)], width)


def regions(x: Named, heads: int, first: int, asked: MemoryConfig | None) -> list[TensorSpec]:
    (whole, *_), width = split(x, None, heads, 0, False, asked)
    if width % TILE_SIZE or first % TILE_SIZE or not 0 < first < width:
        raise Refusal(
            f"split_head_dim is {first}, and the heads of {x.name} are {width} wide; make both parts whole tiles"
        )
    return [whole.replace(shape=[*whole.shape[:3], each]) for each in (first, width - first)]


def split_by_user(
    x: Named, heads: int, kv_heads: int, overlap: bool, asked: MemoryConfig | None, device: CoreCoord, users: int | None
) -> HeadSplit:
    check_tiles(x, "1, 1, B, W", PLAIN_FLOATS)
    users, shards = some_users(x, users), x.memory_config.shard_spec
    if kv_heads > heads:
        raise Refusal(f"num_kv_heads is {kv_heads}; use at most num_heads, which is {heads}")
    width = _head_width(x, x.shape[-1], heads + 2 * kv_heads)
    if width % TILE_SIZE:
        raise Refusal(f"the heads of {x.name} are {width} wide; pad each to a multiple of {TILE_SIZE}")
    if shards and (x.memory_config.memory_layout is not WIDTH or shards.orientation is not ShardOrientation.ROW_MAJOR):
        raise Refusal(f"{x.name} is in {x.memory_config}; interleave it, or shard it by WIDTH and ROW_MAJOR")
    apart = shards is not None and not overlap
    if shards and apart and width % shards.shape[1]:
        raise Refusal(
            f"the shards of {x.name} are {shards.shape[1]} wide, which does not divide a head of {width}; make them "
            "divide it, or pass overlap_qk_coregrid=True"
        )
    grid = asked.shard_spec.grid if asked and asked.shard_spec else rectangle(*device._xy)
    cores = _first(cores_in_order(grid), users * (1 + apart), "memory_config")
    places = (heads, cores[:users]), (kv_heads, cores[-users:]), (kv_heads, cores[:users])
    specs = [
        x.spec.replace(shape=[1, users, count, width], memory_config=on_cores(HEIGHT, own, count, width))
        for count, own in places
    ]
    return HeadSplit(specs, width)


def some_users(x: Named, slice_size: int | None) -> int:
    users = _users(x, 2)
    if slice_size is not None and not 0 < slice_size <= users:
        raise Refusal(f"slice_size is {slice_size}, but {x.name} {list(x.shape)} has {users} users; use 1 to that")
    return users if slice_size is None else slice_size


def check_batch_offset(offset: Named) -> None:
    if offset.dtype not in (DataType.INT32, DataType.UINT32) or offset.shape[:1] != (1,):
        raise Refusal(f"batch_offset is {offset.spec}; give each device one int32, in a shape that starts with 1")


def joined(x: Named, asked: MemoryConfig | None) -> TensorSpec:
    check_tiles(x, "B, H, S, D", NO_BF4)
    batch, heads, rows, width = x.shape
    shards = x.memory_config.shard_spec
    memory = _interleaved_result(x, asked) if shards is None else _side_by_side(x, shards, asked or x.memory_config)
    if heads * whole_tiles(width) > whole_tiles(heads * width):
        raise Refusal(
            f"the heads of {x.name} are {width} wide, and the chip copies whole tiles, past the end of the result; "
            f"pad them to {whole_tiles(width)}, or use permute and reshape"
        )
    return x.spec.replace(shape=[batch, 1, rows, heads * width], memory_config=memory)


def _side_by_side(x: Named, shards: ShardSpec, asked: MemoryConfig) -> MemoryConfig:
    """Each core joins the heads that it holds. Only the kind of `asked` counts."""
    _, heads, rows, width = x.spec.padded_shape
    each, rest = divmod(shards.shape[0], rows)
    if x.memory_config.memory_layout is WIDTH or shards.shape[1] != width or rest or heads % each:
        raise Refusal(
            f"{x.name} {list(x.shape)} is in {x.memory_config}; give each core the same number of whole heads of one "
            "batch entry, or interleave it"
        )
    if asked.memory_layout is HEIGHT or not asked.is_sharded():
        raise Refusal(f"{x.name} is sharded, so memory_config must be WIDTH or BLOCK sharded, and not {asked}")
    return asked._with_shards(ShardSpec(shards.grid, (rows, width * each), shards.orientation))


def joined_by_user(x: Named, heads: int, sub_grid: CoreRangeSet | None, device: CoreCoord) -> TensorSpec:
    check_tiles(x, "1, B, H, D", PLAIN_FLOATS)
    _users(x, 1)
    own, (*_, most, width) = per_user_shards(x).grid, x.spec.padded_shape
    if heads > most:
        raise Refusal(f"num_heads is {heads}, but {x.name} {list(x.shape)} has room for {most}; use no more")
    if sub_grid is None:
        box = own.bounding_box().end
        if own != rectangle(box.x + 1, box.y + 1):
            raise Refusal(f"{x.name} is on {own}; put it on one rectangle from (0, 0), or pass sub_core_grids")
        cores = _first(cores_in_order(rectangle(*device._xy)), heads, "the device")
    else:
        cores, start = cores_in_order(sub_grid), cores_in_order(own)[0]
        if start not in cores:
            raise Refusal(f"sub_core_grids is {sub_grid}; include {start}, the first core of {x.name}")
        cores = _first(cores[cores.index(start) :], heads, f"sub_core_grids, from {start} on,")
    memory = on_cores(WIDTH, cores, _MOST_USERS, width)
    return x.spec.replace(shape=[1, 1, _MOST_USERS, heads * width], memory_config=memory)


def _head_width(x: Named, columns: int, heads: int) -> int:
    if columns % heads:
        raise Refusal(f"the {columns} columns of {x.name} do not make {heads} heads; check num_heads and num_kv_heads")
    return columns // heads


def _users(x: Named, dim: int) -> int:
    if x.shape[dim] > _MOST_USERS:
        raise Refusal(f"{x.name} {list(x.shape)} has {x.shape[dim]} users; decode at most {_MOST_USERS} at a time")
    return x.shape[dim]


def _first(cores: list[Core], count: int, where: str) -> list[Core]:
    if len(cores) < count:
        raise Refusal(f"the results need {count} cores, and {where} has {len(cores)}; offer more, or ask for fewer")
    return cores[:count]


def _interleaved_result(x: Named, asked: MemoryConfig | None) -> MemoryConfig:
    if x.memory_config.is_sharded():
        raise NotImplementedError(f"a sharded {x.name} is not implemented; interleave it with to_memory_config")
    if asked is not None and asked.is_sharded():
        raise Refusal(f"{x.name} is interleaved and memory_config is {asked}; shard the result with to_memory_config")
    return asked or x.memory_config
