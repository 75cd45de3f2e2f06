"""Whether a tensor can be sharded as asked, and how much of each bank it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    Chip,
    Layout,
    Machine,
    MemoryConfig,
    NdShardSpec,
    Refusal,
    ShardDistributionStrategy,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    TensorSpec,
)
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div
from meshtwin.spec.nd_shards import shard_counts
from meshtwin.spec.tensor import in_whole_tiles

WIDTH = TensorMemoryLayout.WIDTH_SHARDED
HEIGHT = TensorMemoryLayout.HEIGHT_SHARDED
BLOCK = TensorMemoryLayout.BLOCK_SHARDED


def matrix(spec: TensorSpec) -> tuple[int, int]:
    """The padded height (all dims but the last) and width that shards divide."""
    *leading, width = (1, *spec.padded_shape)
    return math.prod(leading), width


def check_shards(spec: TensorSpec, name: str = "memory_config") -> None:
    """What holds on any machine, and so on the host too."""
    memory, (height, width) = spec.memory_config, matrix(spec)
    if not memory.is_sharded():
        return
    if memory.nd_shard_spec is not None:
        _check_nd_shards(spec, memory.nd_shard_spec, name)
        if memory.shard_spec is None:
            return
    if (shards := memory.shard_spec) is None:
        raise Refusal(
            f"{name} is {memory}, which has no shard spec, and this call cannot choose one; "
            "make the config with create_sharded_memory_config"
        )
    problem = f"{name} {memory} does not suit a tensor of {list(spec.shape)}, which pads to {height} x {width}"
    kind, (shard_height, shard_width) = memory.memory_layout, shards.shape
    if spec.layout is Layout.TILE and (rounded := in_whole_tiles(shards.shape, spec.tile)) != list(shards.shape):
        raise Refusal(f"{problem}: shards must be whole tiles, such as {rounded}")
    if kind is WIDTH and shard_height != height:
        raise Refusal(f"{problem}: WIDTH shards span the height, so the shard height must be {height}")
    if kind is HEIGHT and (shard_width < width if spec.layout is Layout.ROW_MAJOR else shard_width != width):
        raise Refusal(f"{problem}: HEIGHT shards span the width, so the shard width must be {width}")
    down, across = ceil_div(height, shard_height), ceil_div(width, shard_width)
    if shards.grid.empty() or (kind is not BLOCK and down * across > shards.num_cores()):
        raise Refusal(
            f"{problem}: it makes {down * across} shards for {shards.num_cores()} cores; add cores, or enlarge shards"
        )
    if kind is BLOCK:
        box = shards.grid.bounding_box().grid_size()
        if shards.grid.size() != 1:
            raise Refusal(f"{problem}: the cores of BLOCK shards must be one full rectangle, given as one CoreRange")
        columns, rows = (across, down) if shards.orientation is ShardOrientation.ROW_MAJOR else (down, across)
        if columns > box.x or rows > box.y:
            raise Refusal(
                f"{problem}: its shards need {columns} columns and {rows} rows of cores, and the grid has "
                f"{box.x} and {box.y}; use a larger grid or larger shards"
            )


def _check_nd_shards(spec: TensorSpec, nd: NdShardSpec, name: str) -> None:
    problem, shard = f"{name} {spec.memory_config} does not suit a tensor of {list(spec.shape)}", [*nd.shard_shape]
    if len(shard) > len(spec.padded_shape):
        raise Refusal(f"{problem}: its shards have more dims; give them at most {len(spec.padded_shape)}")
    if spec.layout is Layout.TILE and (rounded := in_whole_tiles([1, *shard][-2:], spec.tile)) != shard[-2:]:
        raise Refusal(f"{problem}: shards must be whole tiles, such as {shard[:-2] + rounded}")
    if nd.grid.empty():
        raise Refusal(f"{problem}: its grid is empty; add cores")
    as_grid = nd.shard_distribution_strategy is ShardDistributionStrategy.GRID_2D
    if as_grid and (len(shard) > 2 or spec.memory_config.shard_spec is None):
        raise Refusal(f"{problem}: GRID_2D needs shards of 2 dims, and one rectangle that has a core for each")


def nd_shards(memory: MemoryConfig) -> NdShardSpec | None:
    """Its ND shards, unless they are ordinary ones."""
    return None if memory.shard_spec else memory.nd_shard_spec


def check_not_nd(op: str, name: str, memory: MemoryConfig) -> None:
    if nd_shards(memory):
        raise Refusal(f"{name} is in {memory}, but {op} takes no ND shards; move it with to_memory_config")


def _on_fullest_core(spec: TensorSpec) -> Sequence[int]:
    """The rows and columns that one core holds; or of an interleaved tensor, all."""
    memory = spec.memory_config
    if memory.shard_spec is not None:
        return memory.shard_spec.shape
    if (nd := memory.nd_shard_spec) is None:
        return matrix(spec)
    *leading, width = shard = (1, *nd.shard_shape)[len(nd.shard_shape) > 1 :]
    count = math.prod(shard_counts((1, *spec.padded_shape), shard))
    return ceil_div(count, nd.num_cores()) * math.prod(leading), width


@lru_cache(maxsize=4096)
def check_placeable(spec: TensorSpec, machine: Machine, name: str = "memory_config") -> None:
    """Refuse a spec that no tensor on `machine` can have, however much memory is free."""
    check_shards(spec, name)
    memory = spec.memory_config
    if (shards := memory.shard_spec or memory.nd_shard_spec) is None:
        return
    in_dram = memory.buffer_type in (BufferType.DRAM, BufferType.TRACE)
    columns, rows = (machine.chip.dram_banks, 1) if in_dram else machine.grid._xy
    end = shards.grid.bounding_box().end
    if end.x >= columns or end.y >= rows:
        raise Refusal(
            f"{name} {memory} reaches ({end.x},{end.y}), but the {memory.buffer_type.name} banks of a {machine.name} "
            f"are (0,0)-({columns - 1},{rows - 1}); keep the shard grid within them"
        )


@lru_cache(maxsize=4096)
def bank_bytes(spec: TensorSpec, machine: Machine) -> int:
    """The bytes that the tensor reserves in every bank of its memory. Refuses as `check_placeable` does."""
    check_placeable(spec, machine)
    memory = spec.memory_config
    in_dram = memory.buffer_type in (BufferType.DRAM, BufferType.TRACE)
    height, width = _on_fullest_core(spec)
    if 0 in spec.shape:
        return 0
    if spec.layout is Layout.TILE:
        pages, page = height * width // math.prod(spec.tile.tile_shape), spec.tile.get_tile_size(spec.dtype)
    else:
        pages, page = height, width * TILE_BYTES[spec.dtype] // TILE_SIZE**2
    if not memory.is_sharded():
        pages = ceil_div(pages, machine.chip.dram_banks if in_dram else machine.cores)
    page = _align(page, machine.chip.dram_alignment if in_dram else machine.chip.l1_alignment)
    return _align(pages * page, machine.chip.allocation_alignment)


def _align(size: int, alignment: int) -> int:
    return ceil_div(size, alignment) * alignment


def room_for_buffers(chip: Chip, lowest_tensor: int) -> str:
    """For a refusal of circular buffers."""
    where = "L1 has" if lowest_tensor == chip.l1_size else f"below the L1 tensor at {lowest_tensor:,} there are"
    return f"{where} {lowest_tensor - chip.l1_reserved:,}"


def refit(memory: MemoryConfig, result: TensorSpec) -> MemoryConfig:
    """`memory` on the same cores, with shards that cover `result`: for a result that inherits its input's config."""
    if (shards := memory.shard_spec) is None:
        return memory
    box = shards.grid.bounding_box().grid_size()
    down, across = {
        WIDTH: (1, shards.num_cores()),
        HEIGHT: (shards.num_cores(), 1),
        BLOCK: (box.y, box.x) if shards.orientation is ShardOrientation.ROW_MAJOR else (box.x, box.y),
    }[memory.memory_layout]
    shape = [max(ceil_div(size, parts), 1) for size, parts in zip(matrix(result), (down, across), strict=True)]
    if result.layout is Layout.TILE:
        shape = in_whole_tiles(shape, result.tile)
    return memory._with_shards(ShardSpec(shards.grid, shape, shards.orientation))
