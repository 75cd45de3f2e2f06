"""Where the result of a move lies, when the caller does not give its shards."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH, matrix, refit
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    L1_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreCoord,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import num_cores_to_corerangeset, rectangle
from meshtwin.spec.dtypes import ceil_div, whole_tiles


def scaled(x: TensorSpec, result: TensorSpec) -> MemoryConfig | None:
    """`x`'s config, with shards that grow or shrink as the tensor does. None unless they come out as whole tiles."""
    if (shards := x.memory_config.shard_spec) is None:
        return x.memory_config
    unit = TILE_SIZE if result.layout is Layout.TILE else 1
    sizes = zip(shards.shape, matrix(result), matrix(x), strict=True)
    shape = [Fraction(size * new, max(old, 1)) for size, new, old in sizes]
    if any(size % unit or not size for size in shape):
        return None
    return x.memory_config._with_shards(ShardSpec(shards.grid, [*map(int, shape)], shards.orientation))


def fresh(memory: MemoryConfig, result: TensorSpec, grid: CoreCoord) -> MemoryConfig:
    """Shards of `memory`'s kind, on as much of the grid as they need."""
    kind, sizes = memory.memory_layout, [max(size, 1) for size in matrix(result)]
    cores = {HEIGHT: (grid.x * grid.y, 1), WIDTH: (1, grid.x * grid.y), BLOCK: (grid.y, grid.x)}[kind]
    shape = [
        whole_tiles(ceil_div(size, count)) if count > 1 else size for size, count in zip(sizes, cores, strict=True)
    ]
    down, across = map(ceil_div, sizes, shape)
    used = rectangle(across, down) if kind is BLOCK else num_cores_to_corerangeset(down * across, grid, row_wise=True)
    return memory._with_shards(ShardSpec(used, shape, ShardOrientation.ROW_MAJOR))


def settled(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig | None:
    """The result's memory, or None if it is to be sharded as `x` is, by the op's own rule."""
    memory = asked or x.memory_config._with_shards(None)
    if memory.shard_spec is not None or not memory.is_sharded():
        return memory
    return None if memory == x.memory_config._with_shards(None) else fresh(memory, result, grid)


def of_slice(x: TensorSpec, result: TensorSpec, whole_tiles: bool) -> MemoryConfig:
    """By way of rows the shards are not rounded, so they seldom suit the tiles that the result is made of."""
    return refit(x.memory_config, result if whole_tiles else result.replace(layout=Layout.ROW_MAJOR))


def of_split(x: TensorSpec, result: TensorSpec, equal: bool) -> MemoryConfig:
    """For a sharded `x`."""
    return (equal and scaled(x, result)) or DRAM_MEMORY_CONFIG


def of_concat(parts: Sequence[TensorSpec], result: TensorSpec, dim: int, asked: MemoryConfig) -> MemoryConfig:
    """`dim` is counted from the end."""
    own = parts[0].memory_config
    grids = [each.memory_config.shard_spec and each.memory_config.shard_spec.grid for each in parts]
    for index, grid in enumerate(grids):
        if grid != grids[0]:
            raise Refusal(
                f"tensors[{index}] is in {parts[index].memory_config} and tensors[0] in {own}; "
                "have all of them interleaved, or all sharded on the same cores"
            )
    if not (own.is_sharded() and asked.is_sharded()):
        return asked
    in_l1 = own.buffer_type is asked.buffer_type is BufferType.L1
    if in_l1 and own.memory_layout not in {-1: (HEIGHT, BLOCK), -2: (WIDTH, BLOCK)}.get(dim, ()):
        raise Refusal(
            f"{own.memory_layout.name} tensors cannot be joined into shards along dim {dim + len(result.shape)}: the "
            "last dim needs HEIGHT or BLOCK shards, and the one before it WIDTH or BLOCK. Ask for an interleaved result"
        )
    return asked if asked.shard_spec else refit(asked._with_shards(own.shard_spec), result)


def of_permute(x: TensorSpec, result: TensorSpec, grid: CoreCoord) -> MemoryConfig:
    return scaled(x, result) or fresh(x.memory_config, result, grid)


def of_transpose(x: TensorSpec, result: TensorSpec, swapped: tuple[int, int], grid: CoreCoord) -> MemoryConfig:
    """`swapped` is in order, and counted from the end."""
    memory, shards = x.memory_config, x.memory_config.shard_spec
    if shards is None or swapped not in ((-2, -1), (-3, -2)) or memory.memory_layout is BLOCK:
        return of_permute(x, result, grid)
    if memory.buffer_type is not BufferType.L1 or any(map(int.__mod__, matrix(x), shards.shape)):
        return of_permute(x, result, grid)
    if swapped == (-2, -1) and matrix(x) == (x.padded_shape[-2], shards.shape[1]):
        return MemoryConfig(WIDTH, BufferType.L1, ShardSpec(shards.grid, shards.shape[::-1], shards.orientation))
    return scaled(x, result) or L1_MEMORY_CONFIG


def of_rows(x: TensorSpec, result: TensorSpec) -> MemoryConfig:
    """For tiles that become rows: a shard that spanned the padding no longer does."""
    memory, (height, width) = x.memory_config, matrix(result)
    if (shards := memory.shard_spec) is None or memory.memory_layout is BLOCK:
        return memory
    shape = (shards.shape[0], width) if memory.memory_layout is HEIGHT else (height, shards.shape[1])
    return memory._with_shards(ShardSpec(shards.grid, shape, shards.orientation))


def of_reshape(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None) -> MemoryConfig:
    """For one that copies."""
    memory, shards = asked or x.memory_config, x.memory_config.shard_spec
    if not memory.is_sharded() or (memory.shard_spec is not None and memory != x.memory_config):
        return memory
    if shards is None:
        raise Refusal(
            f"memory_config is {memory}, which has no shard spec, and the input has no shards whose cores it could "
            "take; make the config with create_sharded_memory_config"
        )
    if memory.memory_layout is not BLOCK:
        kind = WIDTH if shards.num_cores() == 1 else memory.memory_layout
        return refit(MemoryConfig(kind, memory.buffer_type, shards), result)
    box, unit = shards.grid.bounding_box(), TILE_SIZE if result.layout is Layout.TILE else 1
    order = 1 if shards.orientation is ShardOrientation.ROW_MAJOR else -1
    columns, rows = (
        next(count for count in range(most, 0, -1) if size % (count * unit) == 0)
        for most, size in zip(box.grid_size()._xy, matrix(result)[::-order], strict=True)
    )
    cores = ShardSpec(rectangle(columns, rows, (box.start.x, box.start.y)), shards.shape, shards.orientation)
    return refit(memory._with_shards(cores), result)
