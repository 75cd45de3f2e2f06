"""The forms of attention in PyTorch, without the chip's rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.spec.dtypes import ceil_div

ERROR = 0.03  # of the fast exponential
_MASK_VALUES = 4 << 20  # of one band of rows. A whole mask would grow with the square of the sequence


def prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    start: int | torch.Tensor = 0,
    *,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    sliding_window_size: int | None = None,
    output_concat_heads: bool = False,
    attention_sink: torch.Tensor | None = None,
    cu_window_seqlens: torch.Tensor | None = None,
    windowed_q_token_offset: int = 0,
    windowed_q_token_offset_tensor: torch.Tensor | None = None,
) -> torch.Tensor:
    if cu_window_seqlens is not None:
        first = windowed_q_token_offset_tensor
        start = windowed_q_token_offset if first is None else int(first)
    length, keys = q.shape[2], torch.arange(k.shape[2])
    if attention_sink is not None:  # a key and a value of zeros, whose score comes from the mask
        attention_sink = attention_sink * (q.shape[-1] ** -0.5 if scale is None else scale)
        k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))

    def attended(band: slice) -> torch.Tensor:
        own, rows = q[:, :, band], start + torch.arange(length)[band, None]
        back = rows - keys
        visible = back >= 0 if is_causal else torch.ones_like(back, dtype=torch.bool)
        if cu_window_seqlens is not None:
            visible &= torch.eq(*(torch.bucketize(each, cu_window_seqlens.long(), right=True) for each in (rows, keys)))
        if window := sliding_window_size:
            visible &= back < window if is_causal else back.abs() <= window // 2
        mask = visible if attn_mask is None else attn_mask[..., band, : len(keys)].masked_fill(~visible, -torch.inf)
        if attention_sink is not None:
            mask = mask if attn_mask is not None else q.new_zeros(()).masked_fill(~visible, -torch.inf)
            mask = torch.cat([each.expand(*own.shape[:3], -1).to(q.dtype) for each in (mask, attention_sink)], -1)
        return torch.nn.functional.scaled_dot_product_attention(own, k, v, mask, scale=scale, enable_gqa=True)

    step = max(_MASK_VALUES // len(keys), 1)
    out = torch.cat([attended(slice(at, at + step)) for at in range(0, length, step)], 2)
    return out.transpose(1, 2).flatten(2)[:, None] if output_concat_heads else out


def _unpaged(cache: torch.Tensor, table: torch.Tensor, length: int) -> torch.Tensor:
    """Each user's first keys, in order. Its table may hold anything after its last page."""
    pages = table[:, : ceil_div(length, cache.shape[2])].long().clamp(0, len(cache) - 1)
    return cache[pages].transpose(1, 2).flatten(2, 3)


def chunked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: torch.Tensor,
    chunk_start_idx: int = 0,
    chunk_start_idx_tensor: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    start = chunk_start_idx if chunk_start_idx_tensor is None else int(chunk_start_idx_tensor)
    k, v = (_unpaged(each, table, start + q.shape[2]) for each in (k, v))
    return prefill(q, k, v, start, **options)


def ring_distributed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    ring_size: int,
    place: int,
    page_table: torch.Tensor | None = None,
    chunk_start_idx: int | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """Of one device."""
    if chunk_start_idx is not None and page_table is not None:
        k, v = (_unpaged(each, page_table, chunk_start_idx + q.shape[2]) for each in (k, v))
    parts, first = q.chunk(2 * ring_size, 2), chunk_start_idx or 0
    own = place, 2 * ring_size - 1 - place
    return torch.cat([prefill(parts[n], k, v, first + n * parts[n].shape[2], scale=scale) for n in own], 2)


def decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    page_table_tensor: torch.Tensor | None = None,
    *,
    cur_pos: Sequence[int] = (),
    cur_pos_tensor: torch.Tensor | None = None,
    attn_mask: torch.Tensor | None = None,
    is_causal: bool = True,
    share_cache: bool = False,
    attention_sink: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    table = None if page_table_tensor is None else page_table_tensor[: q.shape[1]]  # a sharded one has many copies
    users = q.shape[1] if share_cache else len(k if table is None else table)
    if is_causal:
        positions = (torch.tensor(cur_pos) if cur_pos_tensor is None else cur_pos_tensor.flatten())[:users]
    else:
        positions = torch.full([users], k.shape[2] * (1 if table is None else table.shape[1]) - 1)
    length = max(int(positions.max()), 0) + 1
    k, v = (x[:, :, :length].expand(users, -1, -1, -1) if table is None else _unpaged(x, table, length) for x in (k, v))
    mask = None if attn_mask is None else attn_mask.transpose(1, 2)[:, : q.shape[2]]
    if attention_sink is not None:
        missing = q.shape[2] - len(attention_sink)
        options["attention_sink"] = torch.nn.functional.pad(attention_sink[:, 0], (0, missing))[:, None, None]
    out = prefill(q[0, :users, :, None], k, v, positions[:, None, None, None], attn_mask=mask, **options)
    return out[None, :, :, 0]


def latent_prefill(
    q: torch.Tensor,
    input_tensor_k: torch.Tensor,
    head_dim_v: int | None = None,
    input_tensor_v: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    v = input_tensor_k[..., :head_dim_v] if input_tensor_v is None else input_tensor_v
    return prefill(q, input_tensor_k, v, **options)


def latent_chunked(
    q: torch.Tensor, k: torch.Tensor, head_dim_v: int, table: torch.Tensor, start: int, **options: Any
) -> torch.Tensor:
    return chunked(q, k, k[..., :head_dim_v], table, start, **options)


def latent_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    input_tensor_v: torch.Tensor | None = None,
    head_dim_v: int | None = None,
    page_table_tensor: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    return decode(q, k, k[..., :head_dim_v] if input_tensor_v is None else input_tensor_v, page_table_tensor, **options)
