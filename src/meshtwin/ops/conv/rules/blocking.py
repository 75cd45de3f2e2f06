"""The cores of a convolution, and the blocks in which each takes its sums. See docs/spec/convolution.md."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshtwin.ops.conv.rules.problem import Problem
from meshtwin.ops.sliding_window.rules.cores import Cores, common_divisor, fill, limits, sides, spread
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, TensorMemoryLayout
from meshtwin.spec.dtypes import ceil_div, tiles
from meshtwin.spec.value import Record

_ROW_ALIGNMENT = 8  # channels


def alignment(problem: Problem, scheme: TensorMemoryLayout, layout: Layout, memory: MemoryConfig | None = None) -> int:
    """A core has a multiple of so many channels. `memory` is where the input lies."""
    if problem.is_matmul or scheme is WIDTH or layout is Layout.TILE:
        return TILE_SIZE
    if memory is None or memory.shard_spec is None:
        return _ROW_ALIGNMENT
    return next((each for each in (32, 16, 8) if memory.shard_spec.shape[1] % each == 0), TILE_SIZE)


def input_cores(problem: Problem, scheme: TensorMemoryLayout, unit: int, heeds_override: bool = True) -> Cores:
    config, grid = problem.config, problem.machine.grid
    most_down, most_across = limits(scheme, grid, config.transpose_shards)
    block = config.act_block_h_override // TILE_SIZE if heeds_override else 0
    down = spread(tiles(problem.window.output_pixels), most_down, block or 1)
    units = ceil_div(problem.channels, TILE_SIZE if scheme is WIDTH else unit)
    if problem.is_matmul:
        across = common_divisor(most_across, units, *[tiles(problem.filters)] * (scheme is BLOCK))
    else:
        across = spread(units, most_across)
    return Cores.counted(scheme, down, across, grid, config.transpose_shards)


def output_cores(problem: Problem, cores: Cores) -> Cores:
    config, grid = problem.config, problem.machine.grid
    if config.override_output_sharding_config:
        if config.core_grid is None or config.core_grid.empty() or cores.scheme is not BLOCK:
            raise Refusal("override_output_sharding_config needs a core_grid and BLOCK_SHARDED; set both, or drop it")
        box = config.core_grid.bounding_box().grid_size()
        if box.x > grid.x or box.y > grid.y or sides(box, cores.is_turned)[0] != cores.down:
            raise Refusal(
                f"core_grid is {box.x}x{box.y}, but must fit the chip's {grid.x}x{grid.y}, and share the pixels among "
                f"{cores.down} cores as the input does; change core_grid"
            )
        grid = box
    if problem.is_matmul or cores.scheme is HEIGHT:
        return cores
    across = spread(tiles(problem.filters), limits(cores.scheme, grid, cores.is_turned)[1])
    return Cores.counted(cores.scheme, cores.down, across, grid, cores.is_turned)


@dataclass(frozen=True, eq=False)
class Blocking(Record):
    """Heights and widths are in tiles."""

    problem: Problem
    cores: Cores  # of the input
    unit: int  # the alignment of its channels

    def __repr__(self) -> str:
        return (
            f"{self.cores.scheme.name} on {self.cores.down}x{self.cores.across} cores, with {self.blocks} blocks of "
            f"{self.block_height}x{self.block_width} tiles for {self.height}x{self.width} of the output"
        )

    @cached_property
    def result_cores(self) -> Cores:
        return output_cores(self.problem, self.cores)

    @cached_property
    def channels(self) -> int:
        """Of one core, with their padding."""
        return fill(self.problem.channels, self.cores.across * self.unit) // self.cores.across

    @cached_property
    def height(self) -> int:
        """Of a shard of the result."""
        return ceil_div(tiles(self.problem.window.output_pixels), self.cores.down)

    @cached_property
    def width(self) -> int:
        return ceil_div(tiles(self.problem.filters), self.result_cores.across)

    @cached_property
    def result_memory(self) -> MemoryConfig:
        return self.result_cores.holding(self.height * TILE_SIZE, self.width * TILE_SIZE)

    @cached_property
    def block_height(self) -> int:
        if not (most := self.problem.config.act_block_h_override // TILE_SIZE):
            return self.height
        whole = self.problem.window.output_pixels // TILE_SIZE if self.cores.scheme is WIDTH else self.height
        return common_divisor(min(most, whole), whole) if whole else most

    @cached_property
    def reads_taps_together(self) -> bool:
        """Of a depthwise line: whether all taps fit one transfer, and so enter one register."""
        window, chip = self.problem.window, self.problem.machine.chip
        size = self.channels * window.kernel[1] * (4 if self.problem.input_dtype is DataType.FLOAT32 else 2)
        is_dense = window.kernel[1] > 1 and window.dilation[1] == 1 and self.channels % TILE_SIZE == 0
        return is_dense and size <= 256 * chip.dram_alignment

    @property
    def is_depthwise(self) -> bool:
        return self.problem.is_depthwise_line and self.cores.scheme is HEIGHT and not self.problem.is_matmul

    @cached_property
    def block(self) -> tuple[int, int, int]:
        """The kernel's rows and columns, and the channels, that one block holds."""
        (rows, columns), config, scheme = self.problem.window.kernel, self.problem.config, self.cores.scheme
        if self.is_depthwise:
            return 1, columns if self.reads_taps_together else 1, self.channels
        if scheme is not WIDTH:
            is_whole = config.enable_activation_reuse if scheme is HEIGHT else config.full_inner_dim
            return rows if is_whole else 1, columns, self.channels
        if not config.act_block_w_div or tiles(self.channels) % config.act_block_w_div:
            raise Refusal(
                f"act_block_w_div is {config.act_block_w_div}, and must divide the {tiles(self.channels)} tiles of "
                "each core's channels; leave it at 1"
            )
        return rows, columns, self.channels // config.act_block_w_div

    @property
    def block_width(self) -> int:
        rows, columns, channels = self.block
        return tiles(rows * columns * channels)

    @property
    def blocks(self) -> int:
        rows, columns, channels = self.block
        return self.problem.window.taps // (rows * columns) * self.cores.across * self.channels // channels

    def accumulates_in_l1(self, blocks: int | None = None) -> bool:
        return self.problem.compute.packer_l1_acc and (blocks or self.blocks) > (1 if self.problem.has_bias else 2)

    def order(self) -> np.ndarray:
        """For each place of K, its kernel row, kernel column and channel. The places that fill up a block have -1."""
        (height, width), (rows, _, channels) = self.problem.window.kernel, self.block
        sizes = height // rows, self.channels // channels, self.cores.across, rows, width, channels
        band, part, core, row, column, channel = np.indices(sizes, np.int32).reshape(len(sizes), self.blocks, -1)
        places = np.stack([band * rows + row, column, core * self.channels + part * channels + channel])
        return np.pad(places, [(0, 0), (0, 0), (0, -places.shape[2] % TILE_SIZE)], constant_values=-1).reshape(3, -1)

    def weight_rows(self) -> np.ndarray:
        """For each place of K, the row of weights that go by kernel row, kernel column and channel; or -1 for zeros."""
        (row, column, channel), problem = self.order(), self.problem
        rows = (row * problem.window.kernel[1] + column) * problem.channels + channel
        return np.where((channel >= 0) & (channel < problem.channels), rows, -1)

    def subblock(self) -> tuple[int, int]:
        """The tiles that are in the register at once: as many as fit, in whole rows of the block or a part of one."""
        most = 4 if self.problem.compute.fp32_dest_acc_en else 8
        fitting = [
            (height, width)
            for height in range(1, most + 1)
            for width in range(1, most // height + 1)
            if not self.block_height % height and not self.width % width and (height == 1 or width == self.width)
        ]
        return max(fitting, key=lambda each: (each[0] * each[1], min(each), each[1]))
