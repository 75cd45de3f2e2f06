"""Attention over a prompt: whole, or a chunk at a time through a paged cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import Attention, scaled_mask
from meshtwin.ops.transformer.programs.spans import is_bad_start, of_prefill, start_taken
from meshtwin.ops.transformer.rules import costs
from meshtwin.ops.transformer.rules.sdpa_common import check_indices
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.ops.transformer.sdpa_common import (
    Settings,
    buffers,
    missing_pages,
)
from meshtwin.ops.transformer.sdpa_tasks import attend
from meshtwin.ops.transformer.sdpa_windows import windowed
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, keep
from meshtwin.runtime.calls import Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, present, spec_of
from meshtwin.spec import (
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    PagedCacheGeometryOverride,
    Refusal,
    SDPAProgramConfig,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.value import integer, number

_Q, _KV = (Like((2, heads, 40, 32), -1, 1, DataType.BFLOAT16) for heads in (4, 2))


@op(
    example(_Q, _KV, _KV),
    example(_Q, _KV, _KV, is_causal=False, sliding_window_size=9, scale=0.5, output_concat_heads=True),
    example(_Q, _KV, _KV, attention_sink=Like((1, 4, 1, 1), 0, 20, DataType.BFLOAT16)),
    ideal=ideals.prefill,
    error=ideals.ERROR,
    verified="attention, heads_more",
    within="transformer",
    guesses=[
        "a `scale` that is not positive",
        "`dst_full_sync_en`",
        "rows outside `cu_window_seqlens`",
        "`max_k_splits`, `matmul_math_fidelity` or `segmented_accumulation`",
    ],
)
def scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    *,
    attn_mask: Operand | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    sliding_window_size: int | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    attention_sink: Operand | None = None,
    cu_window_seqlens: Operand | None = None,
    windowed_q_token_offset: int = 0,
    windowed_q_token_offset_tensor: Operand | None = None,
    output_concat_heads: bool = False,
    attn_mask_block_map: Operand | None = None,
) -> Call:
    """Attention over a whole prompt: softmax(Q @ K.T * scale + mask) @ V, causal by default. Chunk sizes change the
    bits.

    Args:
        input_tensor_q: Tiles of [users, heads, rows, width].
        input_tensor_k: [users, KV heads, keys, width]. Several heads of Q may share a KV head.
        input_tensor_v: In the shape of K.
        attn_mask: Added to the scores. It needs `is_causal=False`.
        is_causal: Whether a row sees only the keys up to its own.
        scale: What the scores are multiplied by; by default 1 / sqrt(width).
        sliding_window_size: How many keys a query sees.
        program_config: The cores, and the sizes of the chunks.
        compute_kernel_config: The fidelity, HiFi2 by default, and the register's width.
        attention_sink: Tiles of [1, heads, 1, 1]: one more score for each head, without a value. It is scaled too.
        cu_window_seqlens: Int32 or uint32 rows of [0, ..., keys]. A row sees only the keys between the same two.
        windowed_q_token_offset: Among those, the position of Q's first row, a multiple of 32.
        windowed_q_token_offset_tensor: The same as one integer on each device.

    Returns:
        A tensor of Q's shape and dtype, in DRAM by default.

    Example:
        >>> on = {"dtype": ttnn.bfloat16, "layout": ttnn.TILE_LAYOUT, "device": device}
        >>> q, k, v = (ttnn.from_torch(torch.randn(1, heads, 64, 32), **on) for heads in (4, 2, 2))
        >>> list(ttnn.transformer.scaled_dot_product_attention(q, k, v).shape)
        [1, 4, 64, 32]
    """
    arguments.not_implemented(attn_mask_block_map=attn_mask_block_map)
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config, attention_sink)
    offset = integer("windowed_q_token_offset", windowed_q_token_offset)
    if cu_window_seqlens is not None:
        if attn_mask is not None:
            raise Refusal("attn_mask is given with cu_window_seqlens; put the windows into the mask, or leave it out")
        first = windowed_q_token_offset_tensor
        return windowed(given, is_causal, memory_config, output_concat_heads, cu_window_seqlens, offset, first)
    return prefill("scaled_dot_product_attention", given, is_causal, memory_config, output_concat_heads, attn_mask)


_PAGES = Like((4, 2, 32, 32), -1, 1, DataType.BFLOAT16)


@op(
    example(_Q, _PAGES, _PAGES, Like((2, 3), 0, 3, DataType.INT32, Layout.ROW_MAJOR), 32),
    ideal=ideals.chunked,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
    guesses=["what `scaled_dot_product_attention` warns for"],
)
def chunked_scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    page_table_tensor: Operand,
    chunk_start_idx: int | None = None,
    *,
    chunk_start_idx_tensor: Operand | None = None,
    scale: Any = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    paged_cache_geometry: PagedCacheGeometryOverride | None = None,
    sliding_window_size: int | None = None,
    attention_sink: Operand | None = None,
) -> Call:
    """Causal attention of the rows from a start on, against a paged cache that holds their keys and the earlier ones.
    `scale` must be exactly a float32."""
    arguments.not_implemented(paged_cache_geometry=paged_cache_geometry)
    if scale is not None:
        check_exact(scale)
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config, attention_sink)
    starts = chunk_start_idx_tensor
    if (starts is None) == (chunk_start_idx is None):
        raise Refusal("the rows need one start; give either chunk_start_idx or chunk_start_idx_tensor")
    start = 0 if chunk_start_idx is None else integer("chunk_start_idx", chunk_start_idx)
    where = None, page_table_tensor, starts, start
    return prefill("chunked_scaled_dot_product_attention", given, True, memory_config, False, *where)


def check_exact(scale: Any) -> None:
    """TTNN's binding of this one argument converts nothing."""
    nearest = torch.tensor(number("scale", scale), dtype=torch.float32, device="cpu").item()
    if type(scale) is not float or not (scale == nearest or math.isnan(scale)):
        raise TypeError(
            f"scale is {scale!r}, but this op takes only a Python float that is exactly a float32; pass {nearest!r}, "
            "which torch.tensor(scale, dtype=torch.float32).item() gives"
        )


def prefill(
    op: str,
    given: Settings,
    causal: bool,
    memory: MemoryConfig | None,
    joins_heads: bool,
    mask: Operand | None,
    table: Operand | None = None,
    starts: Operand | None = None,
    start: int = 0,
) -> Call:
    specs = given.q.spec, given.k.spec, given.v.spec, spec_of(mask), spec_of(table)
    options = causal, given.window, given.config, given.t.fp32_dest, given.machine
    problem = Prefill(*specs, *options, spec_of(given.sink), given.latent_width)
    if starts is not None:
        check_indices("chunk_start_idx_tensor", starts.spec)
    if table and (wrong := problem.start_problem("chunk_start_idx" if starts is None else "the earliest start", start)):
        raise Refusal(wrong)
    reads = present(given.q, given.k, given.v, mask, table, given.sink, starts)
    spec = problem.result(memory, joins_heads)
    builder = _launches(
        problem, tuple(each.spec for each in reads), spec, given.arithmetic(decode=False), starts is None
    )
    needs = buffers(problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size")
    return call_of(
        op,
        reads,
        [spec],
        builder.given([] if starts else [start]),
        t=given.t,
        cost=partial(costs.prefill, problem, start),
        positions=starts,
        facts=Facts(problem.cores, config=given.config),
        hazards=[*problem.hazards()],
        buffers=needs._replace(doubt=problem.doubtful_bytes()),
    )


@lru_cache(maxsize=256)
def _launches(
    problem: Prefill, reads: Sequence[TensorSpec], result: TensorSpec, how: Attention, is_listed: bool
) -> Builder:
    builder, rows = Builder(reads, [result], how.chip), problem.q.shape[2]
    others, spans, findings = iter(builder.inputs[3:]), builder.scratch((tiles(rows), PANEL)), []
    mask, table, sink = (None if each is None else next(others) for each in (problem.mask, problem.table, problem.sink))
    asked = builder.listed(1) if is_listed else next(others)
    start = asked.view((1, 1), lambda _: (ZERO,) * len(asked.shape))
    if not is_listed:
        message = (
            f"chunk_start_idx_tensor is {{value}}; make it a multiple of both chunk sizes, {problem.chunk_sizes}, that "
            f"leaves {rows} of the table's {problem.reach} keys, or add pages. The chip does not check that, and "
            "attends to the wrong keys"
        )
        findings.append(Finding(is_bad_start(problem, start), start, message, HazardWarning))
        start = keep(start_taken(problem, start))
    if table is not None:
        first = start.expand(table.shape)
        findings.append(
            missing_pages(
                problem.k, table, first + 1 - problem.window if problem.window else first & 0, first + (rows - 1)
            )
        )
    builder.run(Write(spans, of_prefill(problem, spans, start)), findings=findings)
    if mask and how.scale != 1:
        given, mask = mask, builder.scratch(mask.shape, mask.array.format)
        builder.run(Write(mask, scaled_mask(how.chip, given, mask.array.format, how.scale)))
    attend(builder, problem, how, builder.inputs[0], spans, table, mask, sink)
    return builder
