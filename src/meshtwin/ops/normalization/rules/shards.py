"""How the cores of a sharded input share its rows, which decides the order of a norm's sums."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.ops.normalization.rules.checks import Norm
from meshtwin.rules.memory import HEIGHT, WIDTH, matrix
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.spec import (
    TILE_SIZE,
    CoreRangeSet,
    LayerNormShardedMultiCoreProgramConfig,
    Machine,
    Refusal,
    ShardOrientation,
    ShardSpec,
)
from meshtwin.spec.cores import core_coord, cores_of
from meshtwin.spec.dtypes import ceil_div, divisors, tiles


class Sharing(NamedTuple):
    cores: int  # that share each row
    line: int  # how many of them the first stage sums; all, if there is no second
    height: int  # of a shard, in tiles, as is the next
    width: int
    is_rectangle: bool

    @property
    def rows_per_worker(self) -> int:
        """The cores of a line divide a shard's tile rows among them, and each starts its sums with its own part."""
        return ceil_div(self.height, self.line)


def sharing(norm: Norm, machine: Machine) -> Sharing | None:
    """None for an interleaved input."""
    memory, (rows, columns) = norm.x.memory_config, matrix(norm.x)
    if (shards := memory.shard_spec) is None:
        return None
    where = f"input_tensor is {list(norm.x.shape)} in {memory}"
    if memory.memory_layout is HEIGHT:
        raise Refusal(f"{where}, but {norm.op} takes no HEIGHT shards; shard it by WIDTH or BLOCK, or interleave it")
    box, by_rows = shards.grid.bounding_box().grid_size(), shards.orientation is ShardOrientation.ROW_MAJOR
    along, lines = (box.x, box.y) if by_rows else (box.y, box.x)
    is_rectangle, has_all_rows = shards.num_cores() == along * lines, shards.shape[0] >= rows
    if not is_rectangle and not (has_all_rows and _lacks_only_the_last(shards)):
        raise Refusal(f"{where}; its cores must fill a rectangle in their own order, and only the last may be missing")
    if cores_in_order(shards.grid, shards.orientation)[0] != min(cores_of(shards.grid)):
        raise Refusal(f"{where}, but {norm.op} needs the first shard on the top left core; list that core first")
    cores, (height, width) = shards.num_cores() if has_all_rows else along, map(tiles, shards.shape)
    if width != ceil_div(tiles(columns), cores) or (cores - 1) * width >= tiles(columns):
        even = ceil_div(tiles(columns), cores)
        raise Refusal(
            f"{where}, but the {cores} cores of a row must each hold a part of it, in the narrowest shards that cover "
            f"it; use shards {even * TILE_SIZE} wide, on {ceil_div(tiles(columns), max(even, 1))} cores"
        )
    if not has_all_rows and height != (even := ceil_div(tiles(rows), lines)):
        raise Refusal(
            f"{where}, but its rows must be spread evenly over the {lines} lines of cores; use shards "
            f"{even * TILE_SIZE} high, or a smaller grid"
        )
    whole_columns = memory.memory_layout is WIDTH and not by_rows and box.y == machine.grid.y
    if whole_columns and not machine.chip.norms_take_whole_columns:
        raise Refusal(
            f"{where}, but on a {machine.name}, {norm.op} takes no COL_MAJOR grid that is {box.y} cores high; use "
            "ROW_MAJOR, or fewer rows of cores"
        )
    two_stages = has_all_rows and is_rectangle and box.x > 1 and (box.y > 1 if by_rows else box.y == machine.grid.y)
    return Sharing(cores, along if two_stages else cores, height, width, is_rectangle)


def _lacks_only_the_last(shards: ShardSpec) -> bool:
    whole = cores_in_order(CoreRangeSet([shards.grid.bounding_box()]), shards.orientation)
    return cores_of(shards.grid) == set(whole[: shards.num_cores()])


def check_blocks(
    config: LayerNormShardedMultiCoreProgramConfig, shards: ShardSpec, machine: Machine, register_tiles: int
) -> None:
    (height, width), box = map(tiles, shards.shape), shards.grid.bounding_box().grid_size()
    if (config.block_h, config.block_w) != (height, width):
        raise Refusal(
            f"program_config has block_h={config.block_h} and block_w={config.block_w}, but the input's shards are "
            f"{list(shards.shape)}; use their size in tiles, block_h={height} and block_w={width}"
        )
    if config.subblock_w not in (choices := [each for each in divisors(width) if each <= register_tiles]):
        raise Refusal(
            f"program_config has subblock_w={config.subblock_w}, which must divide block_w={width} and fit the "
            f"register's {register_tiles} tiles; use one of {choices}"
        )
    x, y = core_coord("the grid", config.compute_with_storage_grid_size)._xy
    if not (box.x <= x <= machine.grid.x and box.y <= y <= machine.grid.y):
        raise Refusal(
            f"program_config has a compute_with_storage_grid_size of {x}x{y}; it must hold the input's {box.x}x{box.y} "
            f"cores, and fit the device's {machine.grid.x}x{machine.grid.y}"
        )


def check_sharded_half(norm: Norm, shared: Sharing, has_config: bool) -> None:
    where = f"input_tensor is {list(norm.x.shape)} in {norm.x.memory_config}"
    if not has_config:
        raise Refusal(f"{where}, so {norm.op} needs a program_config; pass a LayerNormShardedMultiCoreProgramConfig")
    if matrix(norm.x)[0] > TILE_SIZE:
        raise Refusal(f"{where}, but sharded, {norm.op} takes only one tile of rows; interleave the input")
    if not shared.is_rectangle:
        raise Refusal(f"{where}, but {norm.op} needs its cores to be a full rectangle; choose another grid")
