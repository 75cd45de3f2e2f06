"""Where conv3d's kernel lies on a volume, its blocks, its refusals, and the L1 that it needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from meshtwin.rules.memory import room_for_buffers
from meshtwin.rules.operands import check_not_empty
from meshtwin.rules.reductions import check_dtype
from meshtwin.spec import TILE_SIZE, Chip, Conv3dConfig, CoreCoord, DataType, Layout, Refusal, TensorSpec
from meshtwin.spec.cores import core_coord
from meshtwin.spec.dtypes import TILE_BYTES, tiles, whole_tiles
from meshtwin.spec.value import Record, integer, integers

Sides = tuple[int, ...]  # depth, height and width
_ALIGNMENT = 16  # of a block of input channels


def sides(name: str, given: Sequence[int], low: int = 1) -> Sides:
    if len(given) != 3:
        raise TypeError(f"{name} must be (depth, height, width), not {list(given)}")
    return tuple(integers(name, given, low))


def channel_block(given: int, taps: int) -> int:
    """By default, the fewest input channels whose taps fill whole tiles."""
    return integer("C_in_block", given) or math.lcm(_ALIGNMENT, TILE_SIZE // math.gcd(taps, TILE_SIZE))


@dataclass(frozen=True, eq=False)
class Volume(Record):
    """A kernel's places on a batch of volumes."""

    batch: int
    size: Sides
    kernel: Sides
    stride: Sides
    padding: Sides
    dilation: Sides

    @cached_property
    def padded(self) -> Sides:
        return tuple(size + 2 * margin for size, margin in zip(self.size, self.padding, strict=True))

    @cached_property
    def output(self) -> Sides:
        reach = [(self.kernel[d] - 1) * self.dilation[d] + 1 for d in range(3)]
        return tuple((self.padded[d] - reach[d]) // self.stride[d] + 1 for d in range(3))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def corner(self, pixel: int) -> int:
        """The first pixel that an output pixel reads. Both are counted through the whole batch."""
        place = np.multiply(np.unravel_index(pixel, (self.batch, *self.output)), (1, *self.stride))
        return int(np.ravel_multi_index(tuple(place), (self.batch, *self.padded)))


def volume_of(x: TensorSpec, kernel: Sides, stride: Sides, padding: Sides, dilation: Sides) -> Volume:
    check_dtype("conv3d", x, (DataType.BFLOAT16, DataType.FLOAT32))
    check_not_empty("input_tensor", x.shape)
    if len(x.shape) != 5 or x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"input_tensor is {x}; give [N, D, H, W, C] in ROW_MAJOR_LAYOUT")
    volume = Volume(x.shape[0], x.shape[1:4], kernel, stride, padding, dilation)
    if min(volume.output) < 1:
        raise Refusal(
            f"kernel_size {list(kernel)} with dilation {list(dilation)} does not fit the padded volume of "
            f"{list(volume.padded)}; use a smaller kernel, or more padding"
        )
    return volume


def dilation_of(given: Sequence[int], config: Conv3dConfig) -> Sides:
    chosen = {sides("dilation", given), sides("config.dilation", config.dilation)} - {(1, 1, 1)}
    if len(chosen) > 1:
        raise Refusal(f"dilation is {list(given)}, but config has {list(config.dilation)}; give only one of them")
    return chosen.pop() if chosen else (1, 1, 1)


def check_matrix(name: str, given: TensorSpec, shape: tuple[int, int], dtype: DataType) -> None:
    if given.shape != shape or given.dtype is not dtype or given.layout is not Layout.TILE:
        raise Refusal(f"{name} is {given}, but this call needs tiles of {list(shape)} in the input's dtype, {dtype}")


@dataclass(frozen=True, eq=False)
class Blocks(Record):
    """What one core multiplies at a time."""

    volume: Volume
    channels: int
    filters: int
    pixels: int
    count: int  # of the blocks of input channels, which each take a core

    @property
    def depth(self) -> int:
        return self.volume.taps * self.channels

    def check_register(self, fp32_dest: bool) -> None:
        if self.filters > (most := TILE_SIZE * (4 if fp32_dest else 8)) and self.filters % most:
            raise Refusal(f"a block has {self.filters} filters; give a C_out_block up to {most}, or a multiple of that")

    def hazards(self) -> list[str]:
        message = (
            f"C_in_block {self.channels} has {self.depth} rows of weights, which are not whole tiles, so TTNN reads "
            f"later blocks from the wrong rows. The result here is what the call means; use a multiple of {TILE_SIZE}"
        )
        return [message] if self.count > 1 and self.depth % TILE_SIZE else []

    def buffer_bytes(self, dtype: DataType, fp32_dest: bool, has_bias: bool, splits: bool) -> int:
        """The least that its circular buffers take. TTNN adds others only where they fit."""
        tile, (m, k, n) = TILE_BYTES[dtype], map(tiles, (self.pixels, self.depth, self.filters))
        partial = TILE_BYTES[DataType.FLOAT32] if fp32_dest and self.count > 1 else tile
        rows = min(self.pixels, TILE_SIZE * (2 if self.pixels % TILE_SIZE else 1))
        operands = rows * k * tile // TILE_SIZE + (k * (1 + 2 * splits) + k * n * (1 + splits) + n * has_bias) * tile
        return operands + m * n * (partial + tile) + (self.count > 1) * (m * n * partial + tile)

    def overflow(self, size: int, chip: Chip, lowest_tensor: int) -> Refusal:
        return Refusal(
            f"conv3d needs {size:,} bytes of L1 on each core for blocks of {self.channels} channels and {self.filters} "
            f"filters, but {room_for_buffers(chip, lowest_tensor)}; lower C_in_block or C_out_block"
        )


def blocks_of(volume: Volume, channels: int, filters: int, config: Conv3dConfig, chip: CoreCoord) -> Blocks:
    grid = core_coord("compute_with_storage_grid_size", config.compute_with_storage_grid_size)
    if not (0 < grid.x <= chip.x and 0 < grid.y <= chip.y):
        raise Refusal(f"config asks for {grid.x} x {grid.y} cores; give at most the chip's {chip.x} x {chip.y}")
    taken, made = channel_block(config.C_in_block, volume.taps), config.C_out_block or whole_tiles(filters)
    if made % TILE_SIZE or whole_tiles(filters) % made:
        raise Refusal(f"C_out_block is {made}; give a multiple of {TILE_SIZE} that divides {whole_tiles(filters)}")
    if taken % _ALIGNMENT or channels % taken:
        raise Refusal(
            f"C_in_block is {taken}, and must be a multiple of {_ALIGNMENT} that divides the input's {channels} "
            "channels; choose another, or pad the channels"
        )
    if (count := channels // taken) > grid.x * grid.y:
        raise Refusal(
            f"C_in_block {taken} gives {count} blocks, and config has {grid.x * grid.y} cores, one for each; raise "
            "C_in_block or compute_with_storage_grid_size"
        )
    outputs = integers("the config's out blocks", (config.T_out_block, config.H_out_block, config.W_out_block), 1)
    return Blocks(volume, taken, made, math.prod(outputs), count)
