"""Between planes of pixels and pixels of channels, for sharded images of at most 32 channels."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.data_movement.padding import pad
from meshtwin.ops.data_movement.permuting import permute
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    num_cores_to_corerangeset,
)
from meshtwin.spec.dtypes import ceil_div

_ALIGNED = 8  # channels of bfloat16


def _on_two_cores(scheme: TensorMemoryLayout, *shard: int) -> MemoryConfig:
    return MemoryConfig(
        scheme, BufferType.L1, ShardSpec(num_cores_to_corerangeset(2, (2, 1)), shard, ShardOrientation.ROW_MAJOR)
    )


def _shards(x: Operand, scheme: TensorMemoryLayout, layout: Layout, dim: int, dtype: DataType | None) -> ShardSpec:
    """The input's, whose channels are in `dim`."""
    shards = x.memory_config.shard_spec
    if shards is None or x.memory_config.memory_layout is not scheme or x.layout is not layout:
        raise Refusal(f"input is in {x.layout} and {x.memory_config}; give {layout} and {scheme}")
    if len(x.shape) != 4 or x.shape[0] != 1 or x.shape[dim] > TILE_SIZE:
        raise Refusal(f"input is {list(x.shape)}; give 4 dims, of which the first is 1 and dim {dim} at most 32")
    if (dtype or x.dtype) is not DataType.BFLOAT16 or x.dtype not in (DataType.BFLOAT16, DataType.BFLOAT8_B):
        raise NotImplementedError(f"only bfloat16 from bfloat16 or bfloat8_b is implemented, and input is {x.dtype}")
    return shards


@op(
    example(Like((1, 1, 64, 3), dtype=DataType.BFLOAT16, memory_config=_on_two_cores(HEIGHT, 32, 32))),
    ideal=lambda x: x.mT,
    verified=None,
    within="experimental",
)
def convert_to_chw(input: Operand, *, dtype: DataType | None = None) -> Operand:
    """From tiles of [1, 1, HW, C], sharded by height, to rows of [1, 1, C, HW] on the same cores."""
    x, shards = input, _shards(input, HEIGHT, Layout.TILE, 3, dtype)
    if x.shape[1] != 1 or x.shape[2] % TILE_SIZE:
        raise Refusal(f"input is {list(x.shape)}; give [1, 1, HW, C] with whole tiles of pixels")
    planes = permute(to_layout(to_memory_config(x, DRAM_MEMORY_CONFIG), Layout.ROW_MAJOR), (0, 1, 3, 2))
    spec = ShardSpec(shards.grid, (x.shape[3], shards.shape[0]), shards.orientation)
    return to_memory_config(planes, MemoryConfig(WIDTH, x.memory_config.buffer_type, spec))


def _ideal_pixels(x: torch.Tensor) -> torch.Tensor:
    return F.pad(x.mT.flatten(1, 2)[None], (0, -x.shape[2] % _ALIGNED))


@op(
    example(
        Like((1, 1, 3, 64), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR, memory_config=_on_two_cores(WIDTH, 3, 32))
    ),
    ideal=_ideal_pixels,
    verified=None,
    within="experimental",
)
def convert_to_hwc(
    input: Operand, *, memory_config: MemoryConfig | None = None, dtype: DataType | None = None
) -> Operand:
    """From rows of [1, B, C, HW], sharded by width, to [1, 1, B * HW, C], sharded by height. C is padded to 8s."""
    x, shards = input, _shards(input, WIDTH, Layout.ROW_MAJOR, 2, dtype)
    _, batch, channels, pixels = x.shape
    width = ceil_div(channels, _ALIGNED) * _ALIGNED
    if memory_config is None and x.memory_config.buffer_type is BufferType.L1:
        spec = ShardSpec(shards.grid, (batch * shards.shape[1], width), shards.orientation)
        memory_config = MemoryConfig(HEIGHT, BufferType.L1, spec)
    if memory_config is None or memory_config.memory_layout is not HEIGHT:
        raise Refusal(f"memory_config is {memory_config}; give one sharded by height, as an input in DRAM must")
    rows = reshape(permute(to_memory_config(x, DRAM_MEMORY_CONFIG), (0, 1, 3, 2)), [1, 1, batch * pixels, channels])
    return to_memory_config(pad(rows, [(0, 0), (0, 0), (0, 0), (0, width - channels)], 0), memory_config)
