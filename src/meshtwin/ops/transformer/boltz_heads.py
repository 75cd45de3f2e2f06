"""The heads of Boltz, whose tokens are the S x S pairs of a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import copy
from meshtwin.ops.data_movement.permuting import permute
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.transformer.heads import nlp_concat_heads, nlp_create_qkv_heads, split_ideal, three_places
from meshtwin.rules.operands import NO_BF4, check_tiles
from meshtwin.runtime.calls import Alias, result_of
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, MemoryConfig, Refusal

_FACTS: dict[str, Any] = {"verified": "model_heads", "within": "experimental"}
_SCRAMBLED = (
    "with transpose_k_heads, the chip writes k as the tiles of a [heads, D, S * S], and calls them [heads, D, S, S], "
    "so its values lie in the wrong places; pass transpose_k_heads=False, and use permute"
)


def _pairs_as_rows(x: Operand, form: str) -> Operand:
    check_tiles(x, form, NO_BF4)
    count, side, rows, width = x.shape
    if side != rows or side % TILE_SIZE:
        raise Refusal(f"{x.name} is {list(x.shape)}; give it the shape [{form}], with S a multiple of {TILE_SIZE}")
    return reshape(x, [1, count, side * side, width])


def _same_tiles(k: Any, side: int, reshaped: Any, permuted: Any) -> Any:
    """The tiles of a [1, heads, D, S * S], in their order, as a [heads, D, S, S]."""
    _, heads, width, count = k.shape
    pages = permuted(reshaped(k, [-1, TILE_SIZE, count // TILE_SIZE, TILE_SIZE]), (0, 2, 1, 3))
    rows = permuted(reshaped(pages, [-1, side // TILE_SIZE, TILE_SIZE, TILE_SIZE]), (0, 2, 1, 3))
    return reshaped(rows, [heads, width, side, side])


def _ideal_split(*inputs: torch.Tensor, transpose_k_heads: bool = True, **counts: Any) -> list[torch.Tensor]:
    side, rows = inputs[0].shape[1], (each.flatten(1, 2)[None] for each in inputs)
    parts = split_ideal(*rows, transpose_k_heads=False, **counts)
    q, k, v = (each[0].unflatten(1, (side, side)) for each in parts)
    return [q, _same_tiles(parts[1].mT, side, torch.reshape, torch.permute) if transpose_k_heads else k, v]


@op(
    example(Like((1, 32, 32, 96)), num_heads=1, transpose_k_heads=False),
    ideal=_ideal_split,
    returns=tuple[Operand, Operand, Operand],
    **_FACTS,
)
def nlp_create_qkv_heads_boltz(
    input: Operand,
    input_kv: Operand | None = None,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_k_heads: bool = True,
    memory_config: MemoryConfig | None = None,
    output_tensors: Sequence[Operand | None] | None = None,
) -> tuple[Operand, ...]:
    """`nlp_create_qkv_heads` of a [1, S, S, W], into [heads, S, S, D]. As on the chip, a transposed k is scrambled."""
    if input.memory_config.is_sharded():
        raise NotImplementedError("a sharded input is not implemented; interleave it with to_memory_config")
    rows = [_pairs_as_rows(each, "1, S, S, W") for each in (input, input_kv) if each is not None]
    options: dict[str, Any] = {"transpose_k_heads": transpose_k_heads, "memory_config": memory_config}
    parts, side = nlp_create_qkv_heads(*rows, num_heads=num_heads, num_kv_heads=num_kv_heads, **options), input.shape[1]
    results = [
        result_of(Alias(_same_tiles(each, side, reshape, permute), hazards=[_SCRAMBLED]))
        if transpose_k_heads and each is parts[1]
        else reshape(each, [each.shape[1], side, side, each.shape[3]])
        for each in parts
    ]
    pairs = zip(results, three_places(output_tensors) or [None] * 3, strict=True)
    return tuple(each if into is None else copy(each, into) for each, into in pairs)


@op(example(Like((2, 32, 32, 32))), ideal=lambda x: x.permute(1, 2, 0, 3).flatten(2)[None], **_FACTS)
def nlp_concat_heads_boltz(
    input_tensor: Operand, *, memory_config: MemoryConfig | None = None, output_tensor: Operand | None = None
) -> Operand:
    """`nlp_concat_heads` of a [heads, S, S, D], into [1, S, S, heads * D]."""
    joined = nlp_concat_heads(_pairs_as_rows(input_tensor, "H, S, S, D"), memory_config=memory_config)
    result = reshape(joined, [1, *input_tensor.shape[1:3], joined.shape[3]])
    return result if output_tensor is None else copy(result, output_tensor)
