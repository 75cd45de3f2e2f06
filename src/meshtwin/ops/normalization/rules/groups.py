"""How group_norm shares an image's rows and channels among cores. See section 8 of docs/spec/convolution.md."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.rules.memory import HEIGHT, WIDTH, matrix
from meshtwin.spec import TILE_SIZE, CoreGrid, Machine, Refusal, ShardOrientation, TensorSpec
from meshtwin.spec.dtypes import tiles

_BLOCK_VALUES, _MOST_RUNS = 256 * 256, 256  # of TTNN's choice of num_out_blocks


class Sharing(NamedTuple):
    groups: int
    group_size: int
    core_channels: int
    cores: int  # that share the rows of one image
    run_tiles: int | None  # for an input in DRAM, the rows of tiles that are summed at once

    @property
    def offsets(self) -> list[int]:
        """Of each group, among its core's channels."""
        return [group * self.group_size % self.core_channels for group in range(self.groups)]


def widest_span(channels: int, group_size: int) -> int:
    """The most tiles that one group touches."""
    return max(tiles(start % TILE_SIZE + group_size) for start in range(0, channels, group_size))


def virtual_columns(columns: int, groups: int, channels: int) -> int:
    """The most cores that each have whole tiles and whole groups, or 0."""
    counts = range(min(columns, groups), 0, -1)
    return next((n for n in counts if channels // n % TILE_SIZE == 0 and groups % n == 0), 0)


def virtual_rows(grid: CoreGrid, channels: int, groups: int, height: int, batch: int) -> int:
    """The cores that share `height` rows of tiles, or 0 if this grid cannot."""
    across = virtual_columns(grid.x, groups, channels)
    rows = across and grid.x // across * grid.y
    return rows if rows and height % rows == 0 and (rows < batch or rows % batch == 0) else 0


def dram_grid(most: CoreGrid, channels: int, groups: int, height: int, batch: int) -> CoreGrid:
    """The widest and then the highest that works, and of those, one that leaves no column idle."""
    grids = [CoreGrid(x=x, y=y) for x in range(most.x, 0, -1) for y in range(most.y, 0, -1)]
    grids = [each for each in grids if virtual_rows(each, channels, groups, height, batch)]
    if not grids:
        raise Refusal(f"no cores can each take whole tiles and whole groups of {channels} channels; pad them to tiles")
    return next((each for each in grids if each.x % virtual_columns(each.x, groups, channels) == 0), grids[0])


def sharing(x: TensorSpec, groups: int, grid: CoreGrid | None, runs: int | None, machine: Machine) -> Sharing:
    if len(x.shape) != 4 or x.shape[1] != 1 or x.padded_shape[2] % TILE_SIZE or 0 in x.shape:
        raise Refusal(f"input_tensor is {list(x.shape)}; expected [N, 1, H * W, C], with H * W a multiple of 32")
    if groups < 1 or x.shape[3] % groups:
        raise Refusal(f"num_groups is {groups}, and must divide the {x.shape[3]} channels")
    if grid is not None and not (0 < grid.x <= machine.grid.x and 0 < grid.y <= machine.grid.y):
        raise Refusal(f"core_grid is {grid}, and the chip has {machine.grid.x}x{machine.grid.y} cores; use fewer")
    return _in_shards(x, groups, grid) if x.memory_config.is_sharded() else _in_dram(x, groups, grid, runs, machine)


def _in_shards(x: TensorSpec, groups: int, grid: CoreGrid | None) -> Sharing:
    shards, scheme, batch, size = (
        x.memory_config.shard_spec,
        x.memory_config.memory_layout,
        x.shape[0],
        x.shape[3] // groups,
    )
    if shards is None or scheme is WIDTH:
        raise Refusal(f"input_tensor lies in {x.memory_config}; shard it by HEIGHT or BLOCK")
    (height, width), (rows, columns), box = matrix(x), shards.shape, shards.grid.bounding_box().grid_size()
    if shards.num_cores() != box.x * box.y or (grid is not None and (grid.x, grid.y) != (box.x, box.y)):
        raise Refusal(
            f"input_tensor is sharded on {shards.grid}, which must be one rectangle, and that of core_grid {grid}"
        )
    down, across = (box.y, box.x) if shards.orientation is ShardOrientation.ROW_MAJOR else (box.x, box.y)
    down, across = (down * across, 1) if scheme is HEIGHT else (down, across)
    if (down * rows, across * columns) != (height, width) or rows % TILE_SIZE or columns % size:
        raise Refusal(
            f"input_tensor has {down}x{across} shards of {list(shards.shape)}, which must cover its {height}x{width} "
            f"exactly, with whole tiles of rows and whole groups of {size} channels; choose another grid"
        )
    if max(down, batch) % min(down, batch):
        raise Refusal(f"{down} cores share {batch} images, and one count must divide the other; choose another grid")
    return Sharing(groups, size, columns, max(down // batch, 1), None)


def _in_dram(x: TensorSpec, groups: int, grid: CoreGrid | None, runs: int | None, machine: Machine) -> Sharing:
    batch, _, rows, channels = x.padded_shape
    if grid is None and runs is not None:
        raise Refusal("num_out_blocks needs a core_grid; pass both, or neither")
    runs, height = -1 if grid is None else 1 if runs is None else runs, batch * rows // TILE_SIZE
    grid = grid or dram_grid(CoreGrid(x=machine.grid.x, y=machine.grid.y), channels, groups, height, batch)
    if not (down := virtual_rows(grid, channels, groups, height, batch)) or channels != x.shape[3]:
        raise Refusal(
            f"core_grid {grid} cannot share {batch} images of {list(x.shape[2:])} in whole tiles and whole groups; "
            "leave it out, or ask determine_expected_group_norm_dram_grid_size"
        )
    across, cores = virtual_columns(grid.x, groups, channels), max(down // batch, 1)
    own = rows // TILE_SIZE // cores
    if runs == -1:
        blocks = max(rows * channels // (_BLOCK_VALUES * across * down), 1)
        runs = min(1 << (blocks - 1).bit_length(), _MOST_RUNS, own)
    if not 0 < runs <= own:
        raise Refusal(f"num_out_blocks is {runs}, and each core has {own} rows of tiles; give from 1 to {own}, or -1")
    return Sharing(groups, x.shape[3] // groups, channels // across, cores, own // runs)
