"""The forms of attention in PyTorch, without the chip's rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

ERROR = 0.03  # of the fast exponential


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
    **_: Any,
) -> torch.Tensor:
    back = start + torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    visible = back >= 0 if is_causal else torch.ones_like(back, dtype=torch.bool)
    if window := sliding_window_size:
        visible &= back < window if is_causal else back.abs() <= window // 2
    mask = visible if attn_mask is None else attn_mask
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)[:, None] if output_concat_heads else out


def _unpaged(cache: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Each user's keys, in order."""
    return cache[table.long()].transpose(1, 2).flatten(2, 3)


def chunked(*given: Any, chunk_start_idx: Any = None, chunk_start_idx_tensor: Any = None, **options: Any) -> Any:
    q, k, v, table, *start = given
    start = [*start, chunk_start_idx, chunk_start_idx_tensor]
    return prefill(q, _unpaged(k, table), _unpaged(v, table), next(int(x) for x in start if x is not None), **options)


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
    **options: Any,
) -> torch.Tensor:
    if page_table_tensor is not None:
        k, v = (_unpaged(each, page_table_tensor) for each in (k, v))
    listed = torch.tensor(cur_pos) if cur_pos_tensor is None else cur_pos_tensor.flatten()
    positions = listed[: len(k), None, None, None] if is_causal else k.shape[2] - 1
    mask = None if attn_mask is None else attn_mask.transpose(1, 2)
    return prefill(q[0, : len(k), :, None], k, v, positions, attn_mask=mask, **options)[None, :, :, 0]
