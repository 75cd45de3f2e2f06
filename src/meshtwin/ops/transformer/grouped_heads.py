"""Splitting heads where each core of a block-sharded projection holds its own queries, keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.data_movement.joining import concat
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.transformer.heads import head_counts, nlp_create_qkv_heads, split_ideal, three_places
from meshtwin.programs.words import cut
from meshtwin.rules.memory import BLOCK, HEIGHT
from meshtwin.rules.operands import NO_BF4, check_tiles
from meshtwin.runtime.calls import result_of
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


def _cores_across(x: Operand, counts: Sequence[int], memory: MemoryConfig) -> tuple[ShardSpec, int]:
    """The shards of a [B, 1, S, W] that holds so many heads of each kind, and the cores that share a sequence."""
    shards = x.memory_config.shard_spec
    if shards is None or x.memory_config.memory_layout is not BLOCK or x.layout is not Layout.TILE:
        raise Refusal(f"{x.name} is in {x.memory_config}; give tiles that are sharded in blocks")
    if memory.memory_layout is not HEIGHT:
        raise Refusal(f"memory_config is {memory}, but a sharded input's heads are sharded by height; give one that is")
    batch, _, rows, width = x.spec.padded_shape
    across = width // shards.shape[1]
    is_even = shards.shape[0] == rows and shards.num_cores() == batch * across and across * shards.shape[1] == width
    if not is_even or any(each % across for each in counts) or width % (sum(counts) * TILE_SIZE):
        raise Refusal(
            f"{x.name} is {list(x.shape)} in shards of {list(shards.shape)}; give each core one sequence of whole "
            f"groups of its {' + '.join(map(str, counts))} heads"
        )
    return shards, across


def _sorted_by_kind(x: Operand, counts: Sequence[int], groups: int) -> Operand:
    """In DRAM, with all heads of one kind before those of the next."""
    whole, (batch, _, rows, width) = to_memory_config(x, DRAM_MEMORY_CONFIG), x.shape
    sizes = [each // groups * (width // sum(counts)) for each in counts]
    starts = [(n * sum(sizes) + sum(sizes[:part]), size) for part, size in enumerate(sizes) for n in range(groups)]
    return concat([slicing.slice(whole, [0, 0, 0, at], [batch, 1, rows, at + size]) for at, size in starts], 3)


def _as_turned(k: Operand, transposes: bool) -> Operand:
    """The transposition of shards reads float32 as the matrix unit does."""
    return result_of(programmed("transpose", [k], k.spec, cut)) if transposes and k.dtype is DataType.FLOAT32 else k


def _by_height(parts: Sequence[Operand], like: ShardSpec, memory: MemoryConfig) -> tuple[Operand, ...]:
    def sharded(part: Operand) -> Operand:
        *rows, width = part.spec.padded_shape
        spec = ShardSpec(like.grid, (math.prod(rows) // like.num_cores(), width), like.orientation)
        return to_memory_config(part, MemoryConfig(HEIGHT, memory.buffer_type, spec))

    return tuple(map(sharded, parts))


def _delivered(parts: Sequence[Operand], output_tensors: Sequence[Operand | None] | None) -> tuple[Operand, ...]:
    pairs = zip(parts, three_places(output_tensors) or [None] * 3, strict=True)
    return tuple(part if into is None else copy(part, into) for part, into in pairs)


def split_groups(
    x: Operand, heads: int, kv_heads: int, groups: int | None, transposes: bool, memory: MemoryConfig | None
) -> tuple[Operand, ...]:
    """Of a [B, 1, S, W] whose columns are `groups` times q, k and v. By default each core has one group."""
    memory, counts = memory or x.memory_config, (heads, kv_heads, kv_heads)
    shards, across = _cores_across(x, counts, memory)
    if heads % kv_heads:
        raise Refusal(f"num_heads is {heads}; make it a multiple of num_kv_heads, which is {kv_heads}")
    whole = _sorted_by_kind(x, counts, groups or across)
    q, k, v = nlp_create_qkv_heads(whole, num_heads=heads, num_kv_heads=kv_heads, transpose_k_heads=transposes)
    return _by_height((q, _as_turned(k, transposes), v), shards, memory)


def _on_one_core(width: int) -> Like:
    shards = ShardSpec(num_cores_to_corerangeset(1, (1, 1)), (TILE_SIZE, width), ShardOrientation.ROW_MAJOR)
    memory = MemoryConfig(BLOCK, BufferType.L1, shards)
    return Like((1, 1, TILE_SIZE, width), dtype=DataType.BFLOAT16, memory_config=memory)


_BY_HEIGHT = MemoryConfig(HEIGHT, BufferType.L1)
_THREE: dict[str, Any] = {"returns": tuple[Operand, Operand, Operand], "within": "experimental"}


def _ideal_parts(x: torch.Tensor, counts: Sequence[int], groups: int) -> list[torch.Tensor]:
    whole = torch.nn.functional.pad(x[:, 0], (0, 0, 0, -x.shape[2] % TILE_SIZE))
    heads = whole.unflatten(-1, (groups, sum(counts) // groups, -1))
    return [each.flatten(2, 3).transpose(1, 2) for each in heads.split([each // groups for each in counts], 3)]


def _ideal_groups(
    x: torch.Tensor, num_heads: int, num_kv_heads: int | None = None, transpose_k_heads: bool = True
) -> list[torch.Tensor]:
    groups = num_kv_heads or num_heads
    q, k, v = _ideal_parts(x, (num_heads, groups, groups), groups)
    return [q, k.mT if transpose_k_heads else k, v]


@op(
    example(_on_one_core(256), num_heads=4, num_kv_heads=2, memory_config=_BY_HEIGHT),
    ideal=_ideal_groups,
    verified="model_heads",
    **_THREE,
)
def create_qkv_heads(
    input: Operand,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_k_heads: bool = True,
    memory_config: MemoryConfig | None = None,
    output_tensors: Sequence[Operand] | None = None,
) -> tuple[Operand, ...]:
    """Splits a [B, 1, S, W] in BLOCK shards, with its padding rows, into (q, k, v) in HEIGHT shards. Its columns go by
    key head: the queries, the key, the value. A transposed float32 key keeps 11 bits."""
    check_tiles(input, "B, 1, S, W", NO_BF4)
    heads, kv_heads = head_counts(num_heads, num_kv_heads, 1)
    whole = reshape(input, input.spec.padded_shape)
    return _delivered(split_groups(whole, heads, kv_heads, kv_heads, transpose_k_heads, memory_config), output_tensors)


def _ideal_separate(
    x: torch.Tensor, kv: torch.Tensor, num_heads: int, num_kv_heads: int | None = None, transpose_k_heads: bool = True
) -> list[torch.Tensor]:
    groups = num_kv_heads or num_heads
    k, v = _ideal_parts(kv, (groups, groups), groups)
    return [*_ideal_parts(x, [num_heads], 1), k.mT if transpose_k_heads else k, v]


@op(
    example(_on_one_core(64), _on_one_core(128), num_heads=2, memory_config=_BY_HEIGHT),
    ideal=_ideal_separate,
    verified="model_heads",
    **_THREE,
)
def create_qkv_heads_from_separate_tensors(
    input: Operand,
    input_kv: Operand,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_k_heads: bool = True,
    memory_config: MemoryConfig | None = None,
    output_tensors: Sequence[Operand] | None = None,
) -> tuple[Operand, ...]:
    """`create_qkv_heads` with q in one tensor, and in another of any length, each key beside its value."""
    check_tiles(input, "B, 1, S, W", NO_BF4)
    check_tiles(input_kv, f"{input.shape[0]}, 1, S, W", [input.dtype])
    (heads, kv_heads), memory = head_counts(num_heads, num_kv_heads, 1), memory_config or input.memory_config
    (shards, _), (other, _) = _cores_across(input, [heads], memory), _cores_across(input_kv, [kv_heads] * 2, memory)
    if (other.grid, other.orientation) != (shards.grid, shards.orientation):
        raise Refusal(f"input_kv is in {input_kv.memory_config}; shard it on the cores of input, {shards.grid}")
    if (width := input.shape[3] // heads) * 2 * kv_heads != input_kv.shape[3]:
        raise Refusal(f"input_kv is {list(input_kv.shape)}; for heads of {width}, make it {width * 2 * kv_heads} wide")
    x, kv = (reshape(each, each.spec.padded_shape) for each in (input, input_kv))
    q, *_ = nlp_create_qkv_heads(to_memory_config(x, DRAM_MEMORY_CONFIG), num_heads=heads, num_kv_heads=0)
    kv = _sorted_by_kind(kv, [kv_heads] * 2, kv_heads)
    keys = slicing.slice(kv, [0] * 4, [*kv.shape[:3], kv_heads * width])  # they stand in for queries of that length
    _, k, v = nlp_create_qkv_heads(keys, kv, num_heads=kv_heads, transpose_k_heads=transpose_k_heads)
    return _delivered(_by_height((q, _as_turned(k, transpose_k_heads), v), shards, memory), output_tensors)


@op(
    example(
        _on_one_core(192),
        CoreCoord(8, 8),
        memory_config=_BY_HEIGHT,
        num_heads=2,
    ),
    ideal=lambda x, grid, num_heads=16: split_ideal(x, num_heads=num_heads),
    returns=tuple[Operand, Operand, Operand],
    verified="heads_more",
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
        across, grid = x.spec.padded_shape[2] // TILE_SIZE, x.mesh_spec.machine.grid
        if across > grid.x or x.shape[0] > grid.y:
            raise Refusal(
                f"input_tensor is {list(x.shape)}, which takes {across}x{x.shape[0]} cores, and the device has "
                f"{grid.x}x{grid.y}; use the op in ttnn.transformer"
            )
        return tuple(
            nlp_create_qkv_heads(x, num_heads=heads, memory_config=memory_config, output_tensors=output_tensors)
        )
    return _delivered(split_groups(x, heads, heads, None, True, memory_config), output_tensors)
