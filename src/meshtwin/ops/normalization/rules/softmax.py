"""What softmax accepts, and which of its kernels a row gets."""

from __future__ import annotations

import math

from meshtwin.rules.reductions import check_dtype
from meshtwin.spec import (
    TILE_SIZE,
    Chip,
    DataType,
    Layout,
    Refusal,
    ShardOrientation,
    SoftmaxShardedMultiCoreProgramConfig,
    TensorSpec,
)
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles

_DTYPES = DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32
_GENERAL_L1 = 512 * 1024
LONG_RUN = 80  # tiles of a long row that have a sum of their own
_SHARE_OF_L1 = 0.9  # that a row's buffers may take before it counts as long


def check_softmax(op: str, x: TensorSpec, dim: int, in_place: bool, masked: bool) -> None:
    check_dtype(op, x, _DTYPES)
    if in_place and x.layout is not Layout.TILE:
        raise Refusal(f"input_tensor is {x.layout}, but {op} takes tiles; use to_layout(input_tensor, TILE_LAYOUT)")
    if not masked and x.layout is not Layout.TILE and x.shape and (len(x.shape) != 4 or dim != 3):
        raise Refusal(
            f"input_tensor is {x.layout}, which {op} takes only along the last of 4 dims, not dim {dim} of "
            f"{list(x.shape)}; use to_layout(input_tensor, TILE_LAYOUT)"
        )
    if masked and len(x.shape) > 4:
        raise Refusal(f"input_tensor is {list(x.shape)}, but {op} takes at most 4 dims; reshape it")
    if in_place and not masked and (len(x.shape) != 4 or dim != 3):
        raise Refusal(f"{op} takes only the last of 4 dims, not dim {dim} of {list(x.shape)}; use softmax")


def check_blocks(config: SoftmaxShardedMultiCoreProgramConfig, x: TensorSpec) -> None:
    if (shards := x.memory_config.shard_spec) is None:
        raise Refusal(f"program_config is sharded, but input_tensor is in {x.memory_config}; shard it by HEIGHT")
    if (config.block_h, config.block_w) != (wanted := tuple(map(tiles, shards.shape))):
        raise Refusal(
            f"program_config has block_h={config.block_h} and block_w={config.block_w}, but the input's shards are "
            f"{list(shards.shape)}; use their size in tiles, {wanted}"
        )


def fits_general_kernel(chip: Chip, x: TensorSpec, dim: int, fp32_dest: bool) -> bool:
    """Whether the whole of one of the last two dims stays in L1. Otherwise it is summed tile by tile."""
    count, own = tiles(x.shape[dim]), TILE_BYTES[x.dtype]
    stored, scaler = TILE_BYTES[DataType.FLOAT32 if fp32_dest else DataType.BFLOAT16], TILE_BYTES[DataType.BFLOAT16]
    return chip.l1_reserved + 2 * count * (own + stored) + 3 * stored + 2 * max(own, scaler) <= _GENERAL_L1


def check_mask(x: TensorSpec, mask: TensorSpec | None, scale: float | None, takes_full: bool) -> None:
    if mask is None:
        if scale is not None:
            raise Refusal(f"scale is {scale}, but there is no mask; pass a mask of zeros, or multiply first")
        return
    check_dtype("softmax", mask, (*_DTYPES, DataType.BFLOAT4_B), "mask")
    shapes = f"mask is {list(mask.shape)} and input_tensor is {list(x.shape)}"
    if min(len(mask.shape), len(x.shape)) < 2 or len(mask.shape) > len(x.shape):
        raise Refusal(f"{shapes}; give both at least 2 dims, and the mask no more than the input")
    (*batch, height, width), (*own_batch, own_height, own_width) = mask.shape, x.shape
    if width != own_width or (batch or [1])[0] != (own_batch or [1])[0]:
        raise Refusal(f"{shapes}; give the mask the input's first and last dims")
    if math.prod(batch[1:]) != 1:
        raise Refusal(f"{shapes}, but every head shares one mask; give it 1 in the middle dims, or add it beforehand")
    if height not in (1, TILE_SIZE) and not (takes_full and height == own_height):
        raise Refusal(f"{shapes}; give the mask 1 or 32 rows. Only scale_mask_softmax_in_place takes one for each row")


def check_mask_of_shards(x: TensorSpec, mask: TensorSpec, causal: bool) -> None:
    """The kinds that only a sharded config takes."""
    check_dtype("softmax", mask, (*_DTYPES, DataType.BFLOAT4_B), "mask")
    if mask.memory_config.is_sharded():
        if (mask.padded_shape, mask.layout, mask.memory_config) != (x.padded_shape, x.layout, x.memory_config):
            raise Refusal(f"mask is {mask} and input_tensor is {x}; give a sharded mask the input's shape and shards")
        if not causal:
            raise NotImplementedError("a sharded mask without is_causal_mask is not implemented; interleave it")
        return
    wanted = [(1, *x.shape)[min(len(x.shape), 1)], 1, tiles((1, *x.shape)[-1]), TILE_SIZE]
    if list(mask.shape) != wanted or len(x.shape) != 4 or causal:
        raise Refusal(
            f"mask is {list(mask.shape)} and row-major, for {list(x.shape)}; give it in tiles, or for 4 dims and "
            f"without is_causal_mask, as {wanted}"
        )


def check_cyclic_mask(x: TensorSpec, mask: TensorSpec, scale: float | None, has_config: bool) -> None:
    shards, width = x.memory_config.shard_spec, (1, *x.padded_shape)[-1]
    check_dtype("softmax", mask, (*_DTYPES, DataType.BFLOAT4_B), "mask")
    if not has_config or not shards or shards.orientation is not ShardOrientation.ROW_MAJOR or shards.shape[1] != width:
        raise Refusal(
            f"input_tensor is in {x.memory_config}; give ROW_MAJOR shards of whole rows and a sharded program_config, "
            "or use scale_mask_softmax_in_place"
        )
    if scale is None:
        raise Refusal("scale is None, but this op needs one with its mask; pass 1.0")
    is_one = len(mask.shape) > 1 and math.prod(mask.shape[1:-2]) == 1 and 0 not in mask.shape
    if (
        mask.layout is not Layout.TILE
        or mask.memory_config.is_sharded()
        or not is_one
        or mask.padded_shape[-1] != width
    ):
        raise Refusal(f"mask is {mask}; give interleaved tiles of [1, 1, H, {width}]")


def is_long(
    chip: Chip, x: TensorSpec, mask: TensorSpec | None, between: DataType, fp32_dest: bool, stable: bool
) -> bool:
    """Whether a row's circular buffers would not fit, so that it is summed in runs."""
    width, block = (1, *x.shape)[-1], chip.register_tiles(fp32_dest)
    count, own, stored = ceil_div(tiles(width), block) * block, TILE_BYTES[x.dtype], TILE_BYTES[between]
    if stable and mask is None and width % TILE_SIZE == 0:
        needed = (count + 2 * block) * own + (count + 5) * stored
    else:
        needed = 4 * block * own + ((2 if stable else 1) * count + 5) * stored
    if mask is not None:
        needed += (count + block) * stored + count * TILE_BYTES[mask.dtype] + TILE_BYTES[DataType.BFLOAT16]
    return needed > int(_SHARE_OF_L1 * chip.l1_size)


def long_buffers(
    chip: Chip, x: TensorSpec, mask: TensorSpec | None, between: DataType, fp32_dest: bool, stable: bool
) -> int:
    """The bytes that the kernel for long rows takes."""
    own, stored = TILE_BYTES[x.dtype], TILE_BYTES[between]
    column = own + 2 * stored + (0 if mask is None else stored + TILE_BYTES[mask.dtype])
    return LONG_RUN * column + 2 * chip.register_tiles(fp32_dest) * own + (7 + stable) * stored
