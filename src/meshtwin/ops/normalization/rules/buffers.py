"""The bytes of circular buffers that each of the norms' kernels keeps on a core."""

from __future__ import annotations

from meshtwin.ops.normalization.rules.checks import Norm
from meshtwin.ops.normalization.rules.shards import Sharing
from meshtwin.rules.memory import room_for_buffers
from meshtwin.spec import Chip, DataType, Layout, Refusal, TensorSpec
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles

_CONSTANT = TILE_BYTES[DataType.BFLOAT16]  # a tile of epsilon, or of a sum's factor
_SHARE_OF_L1 = 0.95  # that a resident row's buffers may take


def _tile(*specs: TensorSpec | None) -> int:
    return sum(TILE_BYTES[each.dtype] for each in specs if each is not None)


def _register_tile(fp32_dest: bool) -> int:
    return TILE_BYTES[DataType.FLOAT32 if fp32_dest else DataType.BFLOAT16]


def resident(norm: Norm, chip: Chip, fp32_dest: bool) -> int:
    block, own, between = chip.register_tiles(fp32_dest), _tile(norm.x), _register_tile(fp32_dest)
    count = ceil_div(tiles(norm.width), block) * block
    total = 2 * block * own + (count + 10) * between + 4 * _CONSTANT
    total += count * own if norm.residual is None else 2 * block * _tile(norm.x, norm.residual) + count * between
    if norm.vectors:
        total += count * _tile(norm.weight, norm.bias) + 2 * block * between
    return total + ((count + 2) * between if norm.is_centred else 0)


def streams(norm: Norm, resident_bytes: int, free_l1: int) -> bool:
    """Whether TTNN takes the kernel that reads a row piece by piece, which has other bits."""
    can_stream = all(each.layout is Layout.TILE for each in norm.vectors.values())
    return can_stream and resident_bytes >= int(_SHARE_OF_L1 * free_l1)


def sharded(norm: Norm, shared: Sharing, fp32_dest: bool) -> int:
    """Those of rms_norm. layer_norm has these and more, which are not known."""
    height, width, line = shared.height, shared.width, shared.line
    count = 2 * height * width + 3 * height + shared.rows_per_worker + line + shared.cores // line
    return count * _register_tile(fp32_dest) + width * _tile(norm.weight, norm.bias) + 2 * _CONSTANT


def first_half(norm: Norm, result: TensorSpec, chip: Chip, fp32_dest: bool) -> int:
    count, between = tiles(norm.width), _register_tile(fp32_dest)
    total = count * sum(2 * _tile(each) + between for each in (norm.x, norm.residual) if each is not None)
    total += between + _tile(result)
    doubled = total + count * between
    return doubled if doubled <= chip.l1_usable else total


def second_half(norm: Norm, stats: TensorSpec, result: TensorSpec, fp32_dest: bool) -> int:
    count, between = tiles(norm.width), _register_tile(fp32_dest)
    row = _tile(norm.x, norm.weight, norm.bias, result) + len(norm.vectors) * between
    return count * row + tiles(stats.shape[-1]) * _tile(stats) + 2 * between + 2 * _CONSTANT


def centred_second_half(norm: Norm, stats: TensorSpec, result: TensorSpec, fp32_dest: bool) -> int:
    """It also keeps a row less its mean, the mean, its square and the variance."""
    return second_half(norm, stats, result, fp32_dest) + (tiles(norm.width) + 3) * _register_tile(fp32_dest)


def overflow(op: str, chip: Chip, size: int, remedy: str, lowest_tensor: int) -> Refusal:
    return Refusal(
        f"the circular buffers of {op} need {size:,} bytes of L1 on each core, but "
        f"{room_for_buffers(chip, lowest_tensor)}. Deallocate L1 tensors, turn fp32_dest_acc_en off, or {remedy}"
    )
