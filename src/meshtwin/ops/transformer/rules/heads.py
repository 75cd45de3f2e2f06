"""Splitting a projection into heads, and joining heads again."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.rules.operands import NO_BF4, PLAIN_FLOATS, Named, check_interleaved, check_tiles, per_user_shards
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
    num_cores_to_corerangeset,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import whole_tiles

_MOST_USERS = TILE_SIZE


class HeadSplit(NamedTuple):
    specs: list[TensorSpec]  # of q, k and v
    width: int  # of a head in the input


def split(
    x: Named,
    kv: Named | None,
    heads: int,
    kv_heads: int,
    transposed: bool,
    tied: bool,
    asked: MemoryConfig | None,
    device: CoreCoord,
) -> HeadSplit:
    check_tiles(x, "B, 1, S, W", NO_BF4)
    (batch, _, rows, _), columns, sections = x.shape, x.spec.padded_shape[-1], 1 if tied else 2
    width = _head_width(x, columns, heads + sections * kv_heads if kv is None else heads)
    if tied and kv is None and columns % (heads + 2 * kv_heads) == 0:
        raise Refusal(
            f"the {columns} columns of {x.name} make heads with kv_tied and without, which TTNN takes for a mistake; "
            "give the keys in input_kv"
        )
    if kv is not None:
        check_tiles(kv, f"{batch}, 1, {rows}, W", [x.dtype])
        if (other := _head_width(kv, kv.spec.padded_shape[-1], sections * kv_heads)) != width:
            raise Refusal(f"the heads of {kv.name} are {other} wide and those of {x.name} {width}; make them equal")
        if kv.memory_config.is_sharded() != x.memory_config.is_sharded():
            raise Refusal(
                f"{x.name} is in {x.memory_config} and {kv.name} in {kv.memory_config}; shard both or neither"
            )
    whole = whole_tiles(width)
    q, v = ([batch, count, rows, whole] for count in (heads, kv_heads))
    k = [batch, kv_heads, whole, rows] if transposed else v
    if x.memory_config.is_sharded():
        _check_groups(x, kv, heads, kv_heads, transposed)
        memories = [_a_head_each(each[1], width, asked or x.memory_config, device) for each in (q, k, v)]
    else:
        memories = [_interleaved_result(x, asked)] * 3
    pairs = zip((q, k, v), memories, strict=True)
    return HeadSplit([x.spec.replace(shape=shape, memory_config=memory) for shape, memory in pairs], width)


def _check_groups(x: Named, kv: Named | None, heads: int, kv_heads: int, transposed: bool) -> None:
    """Each core holds one key head, with its queries and its value."""
    if transposed:
        raise Refusal(f"{x.name} is sharded, so its keys cannot be transposed; pass transpose_k_heads=False")
    if not kv_heads or heads % kv_heads:
        raise Refusal(f"{x.name} is sharded, and num_kv_heads is {kv_heads}; make it divide num_heads, {heads}")
    first = x.memory_config.shard_spec
    for each in (x,) if kv is None else (x, kv):
        shards, (batch, _, rows, columns) = each.memory_config.shard_spec, each.spec.padded_shape
        if batch * rows > TILE_SIZE:
            raise Refusal(f"{each.name} is {list(each.shape)} in shards; give it one tile of rows, or interleave it")
        shape = [TILE_SIZE, columns // kv_heads]
        if not (first and shards and shards.num_cores() == kv_heads and shards.grid == first.grid) or (
            (list(shards.shape), shards.orientation) != (shape, ShardOrientation.ROW_MAJOR)
        ):
            raise Refusal(
                f"{each.name} is in {each.memory_config}; give it ROW_MAJOR shards of {shape} on the first {kv_heads} "
                "cores, one for each key head"
            )


def _a_head_each(heads: int, width: int, asked: MemoryConfig, device: CoreCoord) -> MemoryConfig:
    """Only the kind of `asked` counts."""
    if not asked.is_sharded() or asked.memory_layout is WIDTH:
        raise Refusal(f"the input is sharded, so memory_config must be HEIGHT sharded, and not {asked}")
    if width % TILE_SIZE:
        raise Refusal(f"the input is sharded, and its heads are {width} wide; pad each to a multiple of {TILE_SIZE}")
    _first(cores_in_order(rectangle(*device._xy)), heads, "the device")
    grid = num_cores_to_corerangeset(heads, device, row_wise=True)
    return asked._with_shards(ShardSpec(grid, (TILE_SIZE, width), ShardOrientation.ROW_MAJOR))


def stray_groups(x: Named, keys: TensorSpec) -> list[str]:
    """The chip reads a sharded input on the cores of the keys, wherever it lies."""
    own, read = x.memory_config.shard_spec, keys.memory_config.shard_spec
    if own is None or read is None or cores_in_order(own.grid) == cores_in_order(read.grid):
        return []
    return [
        f"{x.name} is on {own.grid}, but the chip reads it on {read.grid}, so its result is garbage; here it is not. "
        "Shard it on those cores"
    ]


def regions(x: Named, heads: int, first: int, asked: MemoryConfig | None, device: CoreCoord) -> list[TensorSpec]:
    check_interleaved(x)
    (whole, *_), width = split(x, None, heads, 0, False, False, asked, device)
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
    if asked is not None and asked.is_sharded():
        raise Refusal(f"{x.name} is interleaved and memory_config is {asked}; shard the result with to_memory_config")
    return asked or x.memory_config
