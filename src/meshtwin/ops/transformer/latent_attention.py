"""DeepSeek's multi-head latent attention: the plain forms, with a narrower V, which is usually a part of K."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshtwin.ops._define.declaration import Like, example, keyword, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.data_movement.joining import repeat
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.sdpa_common import Settings
from meshtwin.ops.transformer.sdpa_decode import decode, listed_positions
from meshtwin.ops.transformer.sdpa_prefill import prefill
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig, Refusal, SDPAProgramConfig, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.value import integer

_CONFIGS = (
    keyword("scale", float),
    keyword("memory_config", MemoryConfig),
    keyword("program_config", SDPAProgramConfig),
    keyword("compute_kernel_config", WormholeComputeKernelConfig),
)
_PREFILL = keyword("attn_mask", Operand), keyword("is_causal", bool, True), *_CONFIGS
_DECODE = (
    keyword("cur_pos_tensor", Operand),
    keyword("attention_sink", Operand),
    keyword("sliding_window_size", int),
    *_PREFILL,
)
_ABOUT: dict[str, Any] = {"error": ideals.ERROR, "verified": "experts_attention, latent_heads", "within": "transformer"}
_ROWS, _KEYS, _VALUES, _TOKENS, _PAGES = (
    Like(shape, -1, 1, DataType.BFLOAT16)
    for shape in ((2, 2, 64, 64), (2, 1, 64, 64), (2, 1, 64, 32), (1, 2, 6, 64), (4, 1, 32, 64))
)
_TABLE = indices(2, 3, below=3)


def _settings(q: Operand, k: Operand, v: Operand | None, width: int, options: dict[str, Any]) -> Settings:
    configs = (options.get(name) for name in ("sliding_window_size", "program_config", "compute_kernel_config"))
    window, config, compute = configs
    return Settings((q, k, v or k), options["scale"], window, config, compute, options.get("attention_sink"), width)


def _prefill(q: Operand, k: Operand, v: Operand | None, width: int, options: dict[str, Any]) -> Call:
    given, where = _settings(q, k, v, width, options), (options["memory_config"], False, options["attn_mask"])
    return prefill("flash_mla_prefill", given, options["is_causal"], *where)


def _prefill_with_values(
    input_tensor_q: Operand, input_tensor_k: Operand, input_tensor_v: Operand, **options: Any
) -> Any:
    q, k, v = input_tensor_q, input_tensor_k, input_tensor_v
    if all(len(each.shape) == 4 and 0 not in each.shape for each in (q, k, v)) and k.shape[1] != v.shape[1]:
        if q.shape[1] % (heads := math.lcm(k.shape[1], v.shape[1])):
            raise Refusal(
                f"input_tensor_q has {q.shape[1]} heads, input_tensor_k {k.shape[1]} and input_tensor_v {v.shape[1]}; "
                "make the first a multiple of both others"
            )
        return flash_mla_prefill(q, _with_heads(k, heads), _with_heads(v, heads), **options)
    return _prefill(q, k, v, (1, *v.shape)[-1], options)


def _with_heads(x: Operand, heads: int) -> Operand:
    """Each head, repeated where it stands."""
    if x.shape[1] == heads:
        return x
    apart = reshape(x, [x.shape[0] * x.shape[1], 1, *x.shape[2:]])
    return reshape(repeat(apart, [1, heads // x.shape[1], 1, 1]), [x.shape[0], heads, *x.shape[2:]])


@op(
    example(_ROWS, _KEYS, 32),
    example(_ROWS, _KEYS, _VALUES, is_causal=False),
    example(_ROWS, _KEYS, Like((2, 2, 64, 32), -1, 1, DataType.BFLOAT16)),
    ideal=ideals.latent_prefill,
    options=_PREFILL,
    overloads=[_prefill_with_values],
    **_ABOUT,
    guesses=["what `scaled_dot_product_attention` warns for", "a `head_dim_v` that is not whole tiles"],
)
def flash_mla_prefill(input_tensor_q: Operand, input_tensor_k: Operand, head_dim_v: int, **options: Any) -> Call:
    """Latent attention over a whole prompt. V is the first `head_dim_v` columns of K, or a tensor in that argument's
    place, and the result has its width. If that tensor has other heads than K, meshtwin repeats heads in copies of
    the two, for which TTNN needs no memory."""
    return _prefill(input_tensor_q, input_tensor_k, None, head_dim_v, options)


@op(
    example(_ROWS, _PAGES, 32, _TABLE, 32),
    ideal=ideals.latent_chunked,
    options=_CONFIGS,
    **_ABOUT,
    guesses=["what `scaled_dot_product_attention` warns for", "a `head_dim_v` that is not whole tiles"],
)
def chunked_flash_mla_prefill(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    head_dim_v: int,
    page_table_tensor: Operand,
    chunk_start_idx: int,
    **options: Any,
) -> Call:
    """Causal latent attention of the rows from a start on, against a paged cache of keys."""
    given = _settings(input_tensor_q, input_tensor_k, None, head_dim_v, options)
    where = None, page_table_tensor, None, integer("chunk_start_idx", chunk_start_idx)
    return prefill("chunked_flash_mla_prefill", given, True, options["memory_config"], False, *where)


def _decode(
    name: str,
    tensors: tuple[Operand, Operand, Operand | None],
    width: int | None,
    table: Operand | None,
    listed: Sequence[int],
    options: dict[str, Any],
) -> Call:
    if width is None:
        raise TypeError(f"{name} needs head_dim_v, the width of V")
    given, v = _settings(*tensors, width, options), tensors[2]
    if v is not None and whole_tiles((1, *v.shape)[-1]) != width:
        raise Refusal(f"input_tensor_v is {list(v.shape)} and head_dim_v is {width}; make that its last dim")
    if v is not None or given.sink is not None:
        given.t.guess("input_tensor_v or attention_sink")
    where = options["attn_mask"], table, options["cur_pos_tensor"], listed
    return decode(name, given, options["is_causal"], options["memory_config"], *where)


@op(
    example(_TOKENS, _KEYS, head_dim_v=32, cur_pos=[5, 60]),
    ideal=ideals.latent_decode,
    options=_DECODE,
    **_ABOUT,
    guesses=[
        "what `scaled_dot_product_attention` warns for",
        "a `head_dim_v` that is not whole tiles",
        "`input_tensor_v` or `attention_sink`",
    ],
)
def flash_multi_latent_attention_decode(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand | None = None,
    head_dim_v: int | None = None,
    *,
    cur_pos: Sequence[int] = (),
    **options: Any,
) -> Call:
    """Latent attention of each user's next token. Without `input_tensor_v`, V is the first `head_dim_v` columns of K.
    A sharded Q may spread a user's heads over several cores, which leaves fewer for its keys, and changes the bits."""
    tensors, listed = (input_tensor_q, input_tensor_k, input_tensor_v), listed_positions(cur_pos)
    return _decode("flash_multi_latent_attention_decode", tensors, head_dim_v, None, listed, options)


@op(
    example(_TOKENS, _PAGES, head_dim_v=32, page_table_tensor=_TABLE, cur_pos_tensor=indices(2, below=95)),
    ideal=ideals.latent_decode,
    options=_DECODE,
    **_ABOUT,
    guesses=[
        "what `scaled_dot_product_attention` warns for",
        "a `head_dim_v` that is not whole tiles",
        "`input_tensor_v` or `attention_sink`",
    ],
)
def paged_flash_multi_latent_attention_decode(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand | None = None,
    head_dim_v: int | None = None,
    page_table_tensor: Operand | None = None,
    **options: Any,
) -> Call:
    """Latent attention of each user's next token over a paged cache. Unlike the plain op, it spreads the keys over all
    cores by default."""
    name, tensors = "paged_flash_multi_latent_attention_decode", (input_tensor_q, input_tensor_k, input_tensor_v)
    if page_table_tensor is None:
        raise TypeError(f"{name} needs page_table_tensor")
    return _decode(name, tensors, head_dim_v, page_table_tensor, (), options)
