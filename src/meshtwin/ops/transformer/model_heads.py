"""Moves of heads that were written for one model each: Falcon, ViT, SegFormer and Grok."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.creation.creation import zeros_like
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.transformer.heads import nlp_create_qkv_heads, split_ideal
from meshtwin.rules.operands import NO_BF4, check_tiles
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    num_cores_to_corerangeset,
)
from meshtwin.spec.value import integer


def _check_tiles(name: str, x: Operand) -> None:
    if x.layout is not Layout.TILE or len(x.shape) != 4:
        raise Refusal(f"{x.name} is {x.spec}, but {name} takes tiles in 4 dims; use to_layout and unsqueeze_to_4D")


def _three_or_none(output_tensors: Sequence[Operand | None] | None) -> list[Operand]:
    given = [each for each in output_tensors or () if each is not None]
    if output_tensors and (len(given), len(output_tensors)) != (3, 3):
        raise Refusal(f"output_tensors has {len(given)} tensors in {len(output_tensors)} places; give three, or none")
    return given


def _ideal_heads_of_64(heads: int, kv_heads: int, x: torch.Tensor) -> list[torch.Tensor]:
    whole = torch.nn.functional.pad(x, (0, -x.shape[3] % TILE_SIZE, 0, -x.shape[2] % TILE_SIZE))
    return split_ideal(whole, num_heads=heads, num_kv_heads=kv_heads, transpose_k_heads=False)


def _heads_of_64(
    heads: int, kv_heads: int, x: Operand, memory: MemoryConfig | None, into: Sequence[Operand] = ()
) -> tuple[Operand, ...]:
    check_tiles(x, "B, 1, S, W", NO_BF4)
    if x.spec.padded_shape[3] != (width := (heads + 2 * kv_heads) * 2 * TILE_SIZE):
        raise Refusal(f"{x.name} is {list(x.shape)}; give it {width} columns, or use nlp_create_qkv_heads")
    if (memory := memory or x.memory_config).is_sharded():
        raise Refusal(f"the results would be in {memory}; give an interleaved memory_config")
    whole = reshape(to_memory_config(x, memory) if x.memory_config.is_sharded() else x, x.spec.padded_shape)
    counts = {"num_heads": heads, "num_kv_heads": kv_heads}
    return tuple(
        nlp_create_qkv_heads(whole, **counts, transpose_k_heads=False, memory_config=memory, output_tensors=into)
    )


@op(
    example(Like((1, 1, 32, 4672))),
    ideal=partial(_ideal_heads_of_64, 71, 1),
    verified="model_heads",
    within="experimental",
    returns=tuple[Operand, Operand, Operand],
)
def nlp_create_qkv_heads_falcon7b(input: Operand, *, memory_config: MemoryConfig | None = None) -> tuple[Operand, ...]:
    """Splits [B, 1, S, 4672], with its padding rows, into 71 heads of q, one of k and one of v."""
    return _heads_of_64(71, 1, input, memory_config)


@op(
    example(Like((1, 1, 32, 2304))),
    ideal=partial(_ideal_heads_of_64, 12, 12),
    verified="model_heads",
    within="experimental",
    returns=tuple[Operand, Operand, Operand],
)
def nlp_create_qkv_heads_vit(
    input: Operand, *, memory_config: MemoryConfig | None = None, output_tensors: Sequence[Operand | None] | None = None
) -> tuple[Operand, ...]:
    """Splits [B, 1, S, 2304], with its padding rows, into 12 heads each of q, k and v."""
    return _heads_of_64(12, 12, input, memory_config, _three_or_none(output_tensors))


def _ideal_heads_of_32(x: torch.Tensor) -> list[torch.Tensor]:
    whole = torch.nn.functional.pad(x[:, 0], (0, -x.shape[3] % TILE_SIZE, 0, -x.shape[2] % TILE_SIZE))
    heads = whole.unflatten(-1, (-1, TILE_SIZE)).transpose(1, 2)
    return [heads, torch.zeros_like(heads), torch.zeros_like(heads)]


@op(
    example(Like((2, 1, 64, 96))),
    ideal=_ideal_heads_of_32,
    verified="model_steps",
    within="experimental",
    returns=tuple[Operand, Operand, Operand],
)
def nlp_create_qkv_heads_segformer(
    input: Operand, memory_config: MemoryConfig | None = None, output_tensors: Sequence[Operand | None] | None = None
) -> tuple[Operand, Operand, Operand]:
    """Splits [B, 1, S, W], with its padding, into heads of 32 as the first of three results. The chip never writes the
    other two; new ones hold zeros here."""
    given = _three_or_none(output_tensors)
    _check_tiles("nlp_create_qkv_heads_segformer", input)
    if input.memory_config.is_sharded():
        raise NotImplementedError("a sharded input is not implemented; interleave it with to_memory_config")
    whole = reshape(input, input.spec.padded_shape)
    heads, *_ = nlp_create_qkv_heads(
        whole, num_heads=whole.shape[3] // TILE_SIZE, num_kv_heads=0, memory_config=memory_config
    )
    return (copy(heads, given[0]), given[1], given[2]) if given else (heads, zeros_like(heads), zeros_like(heads))


@op(
    example(Like((2, 3, 96, 64)), 32, 96),
    ideal=lambda x, seq_len_start, seq_len_end: x[:, :, seq_len_start:seq_len_end],
    verified="model_steps",
    within="experimental",
)
def nlp_kv_cache_load_slice(
    input_tensor: Operand,
    seq_len_start: int,
    seq_len_end: int,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
) -> Operand:
    """Whole tile rows of a cache [B, H, S, D], with a user's head on each core, whatever `memory_config` says."""
    x, start, end = input_tensor, integer("seq_len_start", seq_len_start), integer("seq_len_end", seq_len_end)
    _check_tiles("nlp_kv_cache_load_slice", x)
    (users, heads, rows, width), grid = x.spec.padded_shape, x.mesh_spec.machine.grid
    if not start < end <= rows or start % TILE_SIZE or end % TILE_SIZE:
        raise Refusal(
            f"seq_len_start is {start} and seq_len_end {end}, for {rows} rows; give rising multiples of {TILE_SIZE} "
            "within them"
        )
    if not 0 < users * heads <= grid.x * grid.y:
        raise Refusal(
            f"input_tensor has {users} x {heads} heads, but each needs one of {grid.x * grid.y} cores; use slice"
        )
    cores = num_cores_to_corerangeset(users * heads, grid, row_wise=True)
    shards = ShardSpec(cores, (end - start, width), ShardOrientation.ROW_MAJOR)
    memory = MemoryConfig(TensorMemoryLayout.HEIGHT_SHARDED, BufferType.L1, shards)
    whole = reshape(x, x.spec.padded_shape)
    result = slicing.slice(whole, [0, 0, start, 0], [users, heads, end, width], memory_config=memory)
    return result if output_tensor is None else copy(result, output_tensor)
