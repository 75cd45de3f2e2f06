"""What `fused_rms_minimal` accepts. See section 6 of docs/spec/galaxy.md."""

from __future__ import annotations

import math
from collections.abc import Iterator

from meshtwin.ops.normalization.rules.checks import ACTIVATIONS, Norm
from meshtwin.ops.normalization.rules.shards import Sharing
from meshtwin.rules.memory import WIDTH
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    CoreRangeSet,
    DataType,
    LayerNormShardedMultiCoreProgramConfig,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
)
from meshtwin.spec.cores import core_coord
from meshtwin.spec.dtypes import ceil_div, divisors, tiles


def width_shards(name: str, memory: MemoryConfig) -> ShardSpec:
    shards = memory.shard_spec
    is_in_l1 = memory.memory_layout is WIDTH and memory.buffer_type is BufferType.L1
    if shards is None or not is_in_l1 or shards.orientation is not ShardOrientation.ROW_MAJOR:
        raise Refusal(f"{name} gives {memory}, but fused_rms_minimal needs ROW_MAJOR WIDTH shards in L1; use those")
    return shards


def fused_sharing(
    norm: Norm, config: LayerNormShardedMultiCoreProgramConfig, signalled: CoreRangeSet, register_tiles: int
) -> Sharing:
    """How the input's cores share a row. `signalled` are the semaphore's cores."""
    x, shards = norm.x, width_shards("input_tensor", norm.x.memory_config)
    is_one_row = len(x.shape) == 4 and x.shape[:2] == (1, 1) and x.shape[2] <= TILE_SIZE
    if not is_one_row or x.shape[3] % TILE_SIZE or x.layout is not Layout.TILE or x.dtype not in ACTIVATIONS:
        raise Refusal(
            f"input_tensor is {x}; give tiles of float32, bfloat16 or bfloat8_b, as [1, 1, M, W] with M up to "
            f"{TILE_SIZE} and W a multiple of that"
        )
    if not signalled.contains(shards.grid):
        raise Refusal(f"input_tensor is on {shards.grid}, and global_semaphore on {signalled}; create it on them all")
    box, cores, width = shards.grid.bounding_box(), shards.num_cores(), tiles(shards.shape[1])
    (across, down), (most_x, most_y) = (
        box.grid_size()._xy,
        core_coord("the grid", config.compute_with_storage_grid_size)._xy,
    )
    if across > most_x or down > most_y:
        raise Refusal(f"program_config has a grid of {most_x}x{most_y}; make it hold the input's {across}x{down} cores")
    if cores != across * down or (across == 1 and box.start.x):
        raise Refusal(f"input_tensor is on {shards.grid}; use a full rectangle, and for a single column, column 0")
    even = ceil_div(tiles(norm.width), cores)
    if not config.block_w == width == even:
        raise Refusal(
            f"program_config has block_w={config.block_w}, and the input shards of {width} tiles; on {cores} cores, "
            f"make both {even}"
        )
    if config.subblock_w not in (choices := [each for each in divisors(width) if each <= register_tiles]):
        raise Refusal(
            f"program_config has subblock_w={config.subblock_w}, which must divide block_w and fit the register's "
            f"{register_tiles} tiles; use one of {choices}"
        )
    return Sharing(cores, across if across > 1 and down > 1 else cores, 1, width, True)


def check_others(norm: Norm, fp32_dest: bool) -> None:
    x, weight, stats, residual = norm.x, norm.weight, norm.stats, norm.residual
    rows = norm.width // TILE_SIZE
    if (
        weight is None
        or (weight.layout, weight.shape[-1:], math.prod(weight.shape)) != (Layout.ROW_MAJOR, (TILE_SIZE,), norm.width)
        or weight.dtype not in (DataType.BFLOAT16, DataType.FLOAT32)
    ):
        raise Refusal(f"weight is {weight}; give row-major bfloat16 or float32, as [1, 1, {rows}, {TILE_SIZE}]")
    wanted = DataType.FLOAT32 if fp32_dest else DataType.BFLOAT16
    if stats is None or stats.dtype is not wanted or stats.memory_config.buffer_type is not BufferType.L1:
        raise Refusal(
            f"stats is {stats}; with fp32_dest_acc_en={fp32_dest}, give a tile of {wanted} for each device of the "
            "line, in L1 on the input's first core"
        )
    if residual is not None and residual.replace(dtype=x.dtype) != x:
        raise Refusal(f"residual_input_tensor is {residual}; but for its dtype, make it like input_tensor, {x}")


def fused_hazards(norm: Norm, shared: Sharing, devices: int) -> Iterator[str]:
    garbage = f"so {norm.op} returns garbage or hangs on the chip"
    first, own = norm.x.memory_config.shard_spec, norm.stats and norm.stats.memory_config.shard_spec
    if first and not (own and own.grid.contains(first.grid.bounding_box().start)):
        yield f"stats is not on the input's first core, {garbage}; put it on {first.grid.bounding_box().start}"
    if norm.stats and tiles(norm.stats.shape[-1]) != devices:
        yield f"stats is {list(norm.stats.shape)}, for {devices} devices, {garbage}; make it {devices * TILE_SIZE} wide"
    if shared.cores * shared.width * TILE_SIZE != norm.width:
        yield f"the input's shards overhang its {norm.width} columns, {garbage}; use cores that divide them evenly"
