"""The older forms of attention's steps, which encoders such as BERT call."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.reshaping import squeeze, unsqueeze
from meshtwin.ops.eltwise import binary
from meshtwin.ops.normalization import softmax
from meshtwin.ops.transformer.grouped_heads import split_groups
from meshtwin.ops.transformer.heads import nlp_concat_heads, nlp_create_qkv_heads, split_ideal
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, MemoryConfig, Refusal, SoftmaxDefaultProgramConfig
from meshtwin.spec.value import integer

_FACTS: dict[str, Any] = {"verified": "heads_more", "within": "transformer"}
_SCORES, _MASK = Like((2, 2, 64, 70)), Like((2, 1, 1, 70))
_FALCON = 4672, 71, 1  # its width, heads and key heads
_DEFAULT = SoftmaxDefaultProgramConfig()


def _with_rank(name: str, tensor: Operand, rank: int) -> Operand:
    if len(tensor.shape) != rank:
        raise Refusal(f"{name} is {list(tensor.shape)}; reshape it to {rank} dims")
    return tensor


def _check_heads(width: int, heads: int) -> None:
    if width % (heads * TILE_SIZE):
        raise Refusal(f"input_tensor's heads are {width / heads:g} wide; pad each to a multiple of {TILE_SIZE}")


@op(
    example(Like((2, 40, 192)), num_heads=2),
    example(Like((1, 33, 128)), Like((1, 33, 64)), num_heads=4, num_kv_heads=1, transpose_key=False),
    ideal=lambda *x, num_heads, num_kv_heads=None, transpose_key=True: split_ideal(
        *(each[:, None] for each in x),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        transpose_k_heads=transpose_key,
    ),
    **_FACTS,
    returns=tuple[Operand, Operand, Operand],
)
def split_query_key_value_and_split_heads(
    input_tensor: Operand,
    kv_input_tensor: Operand | None = None,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_key: bool = True,
    memory_config: MemoryConfig | None = None,
    use_falcon7b_backend: bool = False,
) -> tuple[Operand, ...]:
    """`nlp_create_qkv_heads` of [B, S, W]. In shards, the columns go by key head: its queries, its key, its value."""
    x, heads = _with_rank("input_tensor", input_tensor, 3), integer("num_heads", num_heads, low=1)
    kv = None if kv_input_tensor is None else unsqueeze(_with_rank("kv_input_tensor", kv_input_tensor, 3), 1)
    kv_heads = heads if num_kv_heads is None else integer("num_kv_heads", num_kv_heads, low=1)
    _check_heads(x.shape[-1], heads + 2 * kv_heads * (kv is None))
    if use_falcon7b_backend and (transpose_key or kv is not None or (x.shape[-1], heads, num_kv_heads) != _FALCON):
        raise Refusal(
            f"use_falcon7b_backend takes one input of {_FALCON[0]} columns, num_heads={_FALCON[1]}, num_kv_heads=1 and "
            f"transpose_key=False, not {list(x.shape)}, {heads}, {num_kv_heads} and {transpose_key}; leave it out"
        )
    if x.memory_config.is_sharded():
        if kv is not None:
            raise Refusal("a sharded input_tensor takes no kv_input_tensor; use sharded_to_interleaved")
        return split_groups(unsqueeze(x, 1), heads, kv_heads, kv_heads, transpose_key, memory_config)
    options = {"transpose_k_heads": transpose_key, "memory_config": memory_config}
    return tuple(nlp_create_qkv_heads(unsqueeze(x, 1), kv, num_heads=heads, num_kv_heads=kv_heads, **options))


@op(example(Like((2, 3, 40, 64))), ideal=lambda x: x.transpose(1, 2).flatten(2), **_FACTS)
def concatenate_heads(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """`nlp_concat_heads`, as [B, S, H * D]."""
    _check_heads(_with_rank("input_tensor", input_tensor, 4).shape[-1], 1)
    return squeeze(nlp_concat_heads(input_tensor, memory_config=memory_config), 1)


def _softmax_ideal(x: torch.Tensor, head_size: int | None = None, attention_mask: Any = 0, **_: Any) -> torch.Tensor:
    return torch.softmax(x * (head_size or 1) ** -0.5 + attention_mask, -1)


def _scale(head_size: int | None) -> float:
    return 1.0 if head_size is None else float(np.float32(integer("head_size", head_size, low=1) ** -0.5))


@op(
    example(_SCORES, head_size=4),
    example(_SCORES, head_size=16, attention_mask=_MASK),
    ideal=_softmax_ideal,
    error=softmax.FAST_EXP,
    **_FACTS,
    guesses=["what `softmax` warns for"],
)
def attention_softmax(
    tensor: Operand,
    *,
    head_size: int | None = None,
    attention_mask: Operand | None = None,
    program_config: softmax.ProgramConfig = _DEFAULT,
    causal_mask: bool | None = False,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """`scale_mask_softmax` by 1 / sqrt(`head_size`); without a mask, `mul` and `softmax`. As in TTNN,
    `program_config` has no effect."""
    scale, memory = _scale(head_size), memory_config
    if attention_mask is None:
        return softmax.softmax(binary.mul(tensor, scale), memory_config=memory)
    causal = bool(causal_mask)
    return softmax.scale_mask_softmax(tensor, scale, attention_mask, memory_config=memory, is_causal_mask=causal)


@op(
    example(_SCORES, head_size=16, attention_mask=_MASK),
    ideal=_softmax_ideal,
    error=softmax.FAST_EXP,
    **_FACTS,
    guesses=["what `softmax` warns for"],
)
def attention_softmax_(
    tensor: Operand,
    *,
    head_size: int | None = None,
    attention_mask: Operand | None = None,
    program_config: softmax.ProgramConfig = _DEFAULT,
    causal_mask: bool | None = False,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """`attention_softmax`, written into `tensor`. It needs a mask, and `memory_config` has no effect."""
    scale = _scale(head_size)
    if attention_mask is None:
        raise Refusal("attention_softmax_ needs an attention_mask; give one, or use attention_softmax")
    causal = bool(causal_mask)
    return softmax.scale_mask_softmax_in_place(
        tensor, scale, attention_mask, is_causal_mask=causal, numeric_stable=True
    )
