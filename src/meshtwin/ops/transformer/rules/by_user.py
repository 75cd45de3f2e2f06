"""The products in which each user's row meets that user's own matrix."""

from __future__ import annotations

from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.operands import ANY_FLOAT, Named, check_tiles, height_shards
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
    num_cores_to_corerangeset,
)
from meshtwin.spec.dtypes import whole_tiles


def product(a: Named, b: Named, tokens: int | None, turned: bool, dtype: DataType | None) -> TensorSpec:
    """Only padded shapes count. With `tokens`, b is a cache, of which so many rows are read."""
    check_tiles(a, "1, H, B, K", ANY_FLOAT)
    check_tiles(b, f"{a.spec.padded_shape[2]}, H, K, N", ANY_FLOAT)
    (_, heads, users, depth), (_, key_heads, rows, width) = a.spec.padded_shape, b.spec.padded_shape
    if dtype is not None and dtype not in ANY_FLOAT:
        raise Refusal(f"dtype is {dtype}; use a float type")
    if tokens is not None and tokens > rows:
        raise Refusal(f"num_tokens is {tokens}, but {b.name} has {rows} rows; use no more")
    rows = rows if tokens is None else whole_tiles(tokens)
    inner, outer = (width, rows) if turned else (rows, width)
    if depth != inner or heads % key_heads:
        raise Refusal(
            f"{a.name} is {list(a.shape)} and {b.name} gives {key_heads} heads of [{inner}, {outer}]; give the first "
            f"{inner} columns, and a multiple of those heads"
        )
    return TensorSpec((1, heads, users, outer), dtype or a.dtype, Layout.TILE)


def of_one_head(
    a: Named, b: Named, tokens: int | None, turned: bool, dtype: DataType | None, asked: MemoryConfig | None
) -> TensorSpec:
    result = product(a, b, tokens, turned, dtype)
    if b.shape[1] != 1:
        raise Refusal(f"{b.name} is {list(b.shape)}; for several key heads, use group_attn_matmul")
    return result.replace(memory_config=asked or a.memory_config)


def grouped_memory(a: Named, b: Named, result: TensorSpec, asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig:
    """A core has a head of a and of the result, and a user of b."""
    (_, heads, users, width), memory = result.shape, asked or a.memory_config
    if users != TILE_SIZE:
        raise Refusal(f"{b.name} has {users} users; give it {TILE_SIZE}, or use attn_matmul")
    if grid.x * grid.y < (cores := max(heads, users)):
        raise Refusal(f"compute_with_storage_grid_size is {grid.x}x{grid.y}; give it at least {cores} cores")
    given = [each.shard_spec for each in (a.memory_config, b.memory_config, memory) if each.shard_spec]
    orientation = given[0].orientation if given else ShardOrientation.COL_MAJOR
    (_, key_heads, rows, columns), depth = b.spec.padded_shape, a.spec.padded_shape[-1]
    for x, count, shape in (a, heads, (users, depth)), (b, users, (key_heads * rows, columns)):
        own = height_shards(x) if x.memory_config.is_sharded() else None
        if own and (own.num_cores(), tuple(own.shape), own.orientation) != (count, shape, orientation):
            raise Refusal(f"{x.name} is in {x.memory_config}; give it {count} {orientation} shards of {list(shape)}")
    if not memory.is_sharded():
        return memory
    places = num_cores_to_corerangeset(heads, grid, orientation is ShardOrientation.ROW_MAJOR)
    shards = ShardSpec(places, (users, width), orientation)
    if memory.memory_layout is not HEIGHT or memory.shard_spec not in (None, shards):
        raise Refusal(f"the result would be in {memory}; give a memory_config that is interleaved, or has {shards}")
    return memory._with_shards(shards)
