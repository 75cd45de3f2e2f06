"""From a call of minimal_matmul to a refusal, or to its output spec and the order of its sums. Sizes are in tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshtwin.ops.matmul.rules.buffers import shortage
from meshtwin.ops.matmul.rules.request import Compute, check_float_result
from meshtwin.rules.memory import check_placeable, matrix
from meshtwin.spec import (
    CoreCoord,
    DataType,
    Layout,
    Machine,
    MathFidelity,
    MemoryConfig,
    MinimalMatmulConfig,
    Refusal,
    TensorSpec,
)
from meshtwin.spec.cores import core_coord
from meshtwin.spec.dtypes import FLOATS, TILE_BYTES, ceil_div, divisors, tiles
from meshtwin.spec.value import optional

DEFAULT_COMPUTE = Compute(MathFidelity.HiFi2, fp32_dest=True, packer_l1_acc=True)
_DEFAULT_BLOCK = 8


class Blocks(NamedTuple):
    """A config as a value."""

    m: int
    k: int
    n: int
    grid: CoreCoord

    def __str__(self) -> str:
        return f"minimal blocks={self.m}x{self.k}x{self.n} grid={self.grid.x}x{self.grid.y}"


def output_spec(
    a: TensorSpec,
    b: TensorSpec,
    bias: TensorSpec | None,
    dtype: DataType | None,
    memory_config: MemoryConfig | None,
    machine: Machine,
) -> TensorSpec:
    for name, spec in (("input_tensor", a), ("weight_tensor", b), ("bias_tensor", bias)):
        if spec is not None and spec.layout is not Layout.TILE:
            raise Refusal(f"{name} is {spec.layout}, but a matmul takes tiles; use to_layout({name}, TILE_LAYOUT)")
        if spec is not None and spec.dtype not in FLOATS:
            raise Refusal(f"{name} is {spec.dtype}, but a matmul takes floats; make it with a dtype such as bfloat16")
    shapes = f"input_tensor is {list(a.shape)} and weight_tensor is {list(b.shape)}"
    if min(len(a.shape), len(b.shape)) < 2 or 0 in (*a.shape, *b.shape):
        raise Refusal(f"{shapes}, but minimal_matmul takes no vector and no empty tensor; use matmul")
    if math.prod(b.shape[:-2]) != 1:
        raise Refusal(f"{shapes}, but minimal_matmul takes one matrix of weights; use matmul for a batch")
    if a.shape[-1] != b.shape[-2]:
        raise Refusal(f"{shapes}, so K is {a.shape[-1]} in one and {b.shape[-2]} in the other; make them equal")
    columns = b.shape[-1]
    if bias is not None and (bias.shape[-1:] != (columns,) or math.prod(bias.shape) != columns):
        raise Refusal(f"bias_tensor is {list(bias.shape)}; give one row of {columns}, or add it afterwards")
    check_float_result(dtype or a.dtype)
    result = TensorSpec((*a.shape[:-1], columns), dtype or a.dtype, Layout.TILE, memory_config or a.memory_config)
    check_placeable(result, machine, "memory_config" if memory_config else "the memory config of input_tensor")
    return result


def checked_blocks(config: MinimalMatmulConfig | None, compute: Compute, machine: Machine) -> Blocks:
    if optional("config", config, MinimalMatmulConfig) is None or config is None:
        return Blocks(_DEFAULT_BLOCK, _DEFAULT_BLOCK, _DEFAULT_BLOCK, machine.grid)
    grid, device = core_coord("compute_with_storage_grid_size", config.compute_with_storage_grid_size), machine.grid
    blocks = Blocks(config.M_block_size, config.K_block_size, config.N_block_size, grid)
    height, width, room = (
        config.subblock_h,
        config.subblock_w,
        machine.chip.register_tiles(compute.fp32_dest, compute.full_sync),
    )
    for letter, size in zip("MKN", blocks[:3], strict=True):
        if not size:
            raise Refusal(f"{letter}_block_size is 0; give each block at least one tile")
    for letter, side, block, subblock in (("M", "h", blocks.m, height), ("N", "w", blocks.n, width)):
        if not subblock or block % subblock:
            fitting = [each for each in divisors(block) if each <= room]
            raise Refusal(f"subblock_{side} is {subblock}, but {letter}_block_size is {block}; use one of {fitting}")
    if height * width > room:
        raise Refusal(
            f"subblock_h x subblock_w is {height} x {width}, but the register holds {room} "
            f"tiles{' with fp32_dest_acc_en' * compute.fp32_dest}; use a smaller subblock"
        )
    if not (2 <= grid.x <= device.x and 2 <= grid.y <= device.y):
        raise Refusal(
            f"compute_with_storage_grid_size is {grid.x}x{grid.y}; "
            f"on a {machine.name} it must be from 2x2 to {device.x}x{device.y}"
        )
    return blocks


def runs_backwards(result: TensorSpec, blocks: Blocks, transposes: bool | None = None) -> list[bool]:
    """For each column of tiles, whether it meets K's blocks last to first.

    A core turns round after each of its blocks of N, so that it can use the last block of A twice. N is shared out
    along the grid's y if the op `transposes` it, which by default it does for a tall result.
    """
    height, width = matrix(result)
    share = ceil_div(
        tiles(width), blocks.grid.y if (height > width if transposes is None else transposes) else blocks.grid.x
    )
    return [column % share // blocks.n % 2 == 1 for column in range(tiles(width))]


def circular_buffers(
    a: TensorSpec, b: TensorSpec, bias: TensorSpec | None, result: TensorSpec, blocks: Blocks, fp32_dest: bool
) -> dict[str, int]:
    """Bytes per core, by what they hold."""
    m, k, n, _ = blocks
    return {
        "A": 2 * m * k * TILE_BYTES[a.dtype],
        "B": 2 * k * n * TILE_BYTES[b.dtype],
        "output": 2 * m * n * TILE_BYTES[result.dtype],
        "partial sums": m * n * TILE_BYTES[DataType.FLOAT32 if fp32_dest else DataType.BFLOAT16],
        "bias": 0 if bias is None else n * TILE_BYTES[bias.dtype],
    }


def overflow(sizes: dict[str, int], blocks: Blocks, machine: Machine, lowest_tensor: int) -> Refusal:
    return Refusal(
        f"{shortage(sizes, machine.chip, lowest_tensor)}. The blocking is {blocks}. "
        "Give a config with a smaller M_block_size, which changes no value."
    )
