"""Splitting heads where each core of a block-sharded projection holds its own queries, keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.data_movement.joining import concat
from meshtwin.ops.transformer.heads import nlp_create_qkv_heads, split_ideal
from meshtwin.rules.memory import BLOCK, HEIGHT
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreCoord,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    num_cores_to_corerangeset,
)
from meshtwin.spec.value import integer


def split_groups(
    x: Operand, heads: int, kv_heads: int, groups: int | None, transposes: bool, memory: MemoryConfig | None
) -> tuple[Operand, ...]:
    """Of a [B, 1, S, W] whose columns are `groups` times q, k and v. By default each core has one group."""
    shards, memory = x.memory_config.shard_spec, memory or x.memory_config
    if shards is None or x.memory_config.memory_layout is not BLOCK or x.layout is not Layout.TILE:
        raise Refusal(f"input_tensor is in {x.memory_config}; give tiles that are interleaved or sharded in blocks")
    if memory.memory_layout is not HEIGHT:
        raise Refusal(f"memory_config is {memory}, but a sharded input's heads are sharded by height; give one that is")
    batch, _, rows, width = x.shape
    across = width // shards.shape[1]
    is_even = shards.shape[0] == rows and shards.num_cores() == batch * across and across * shards.shape[1] == width
    if not is_even or kv_heads % across or heads % kv_heads or width % ((heads + 2 * kv_heads) * TILE_SIZE):
        raise Refusal(
            f"input_tensor is {list(x.shape)} in shards of {list(shards.shape)}; give each core one sequence of whole "
            f"groups of its {heads} and {kv_heads} heads"
        )
    count, head = groups or across, width // (heads + 2 * kv_heads)
    sizes = [each // count * head for each in (heads, kv_heads, kv_heads)]
    whole = to_memory_config(x, DRAM_MEMORY_CONFIG)
    starts = [(n * sum(sizes) + sum(sizes[:part]), sizes[part]) for part in range(3) for n in range(count)]
    pieces = [slicing.slice(whole, [0, 0, 0, at], [batch, 1, rows, at + size]) for at, size in starts]
    parts = nlp_create_qkv_heads(
        concat(pieces, 3), num_heads=heads, num_kv_heads=kv_heads, transpose_k_heads=transposes
    )

    def sharded(part: Operand) -> Operand:
        shape = math.prod(part.shape[:3]) // shards.num_cores(), part.shape[3]
        spec = ShardSpec(shards.grid, shape, shards.orientation)
        return to_memory_config(part, MemoryConfig(HEIGHT, memory.buffer_type, spec))

    return tuple(map(sharded, parts))


_ONE_CORE = ShardSpec(num_cores_to_corerangeset(1, (1, 1)), (32, 192), ShardOrientation.ROW_MAJOR)


@op(
    example(
        Like((1, 1, 32, 192), dtype=DataType.BFLOAT16, memory_config=MemoryConfig(BLOCK, BufferType.L1, _ONE_CORE)),
        CoreCoord(8, 8),
        memory_config=MemoryConfig(HEIGHT, BufferType.L1),
        num_heads=2,
    ),
    ideal=lambda x, grid, num_heads=16: split_ideal(x, num_heads=num_heads),
    returns=tuple[Operand, Operand, Operand],
    verified=None,
    within="experimental",
)
def split_query_key_value_and_split_heads(
    input_tensor: Operand,
    compute_with_storage_grid_size: CoreCoord,
    *,
    memory_config: MemoryConfig | None = None,
    num_heads: int = 16,
    output_tensors: Sequence[Operand | None] | None = None,
) -> tuple[Operand, ...]:
    """BERT's split of a [B, 1, S, W] into (q, transposed k, v). In shards, each core holds its q, then k, then v."""
    x, heads = input_tensor, integer("num_heads", num_heads, low=1)
    if x.dtype not in (DataType.BFLOAT16, DataType.BFLOAT8_B) or len(x.shape) != 4 or x.shape[1] != 1:
        raise Refusal(f"input_tensor is {list(x.shape)} of {x.dtype}; give [B, 1, S, W] of bfloat16 or bfloat8_b")
    if not x.memory_config.is_sharded():
        if x.shape[0] not in range(7, 10):
            raise Refusal(f"input_tensor has a batch of {x.shape[0]}, not 7 to 9; use the op in ttnn.transformer")
        return tuple(
            nlp_create_qkv_heads(x, num_heads=heads, memory_config=memory_config, output_tensors=output_tensors)
        )
    parts = split_groups(x, heads, heads, None, True, memory_config)
    if output_tensors and len(output_tensors) != len(parts):
        raise Refusal(f"output_tensors has {len(output_tensors)} entries; give 3, or leave it out")
    pairs = zip(parts, output_tensors or (None, None, None), strict=True)
    return tuple(part if into is None else copy(part, into) for part, into in pairs)
