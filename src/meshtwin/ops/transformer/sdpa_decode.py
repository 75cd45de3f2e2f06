"""Attention of each user's next token, against a plain or a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS, AttentionOperands
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import Indices, every
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, Finding, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.index_copies import first_copy, unequal_copies
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import HIDDEN, Attention, State
from meshtwin.ops.transformer.programs.heads import a_shard_each
from meshtwin.ops.transformer.programs.spans import Seen, of_decode
from meshtwin.ops.transformer.rules import costs
from meshtwin.ops.transformer.rules.sdpa_decode import IDLE, Decode
from meshtwin.ops.transformer.sdpa_common import (
    Settings,
    buffers,
    missing_pages,
    sink_by_table,
    states_by_table,
    tasks_of,
    widened_values,
)
from meshtwin.ops.transformer.sdpa_kernel import Attend
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import InTurn, Write, lower
from meshtwin.programs.moves import upright
from meshtwin.programs.values import ZERO, Array, Stored, less, select, within
from meshtwin.rules.index_copies import copies
from meshtwin.runtime.calls import Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, present, spec_of
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    PagedCacheGeometryOverride,
    SDPAProgramConfig,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles, whole_tiles
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer, integers

_Q, _CACHE, _PAGES = (
    Like(shape, -1, 1, DataType.BFLOAT16) for shape in ((1, 2, 6, 32), (2, 2, 96, 32), (4, 2, 32, 32))
)
_POSITIONS, _TABLE = (
    Like(shape, 0, high, DataType.INT32, Layout.ROW_MAJOR) for shape, high in (((2,), 95), ((2, 3), 3))
)


@op(
    example(_Q, _CACHE, _CACHE, cur_pos=[5, 80]),
    example(_Q, _CACHE, _CACHE, cur_pos_tensor=_POSITIONS, sliding_window_size=40),
    example(_Q, _CACHE, _CACHE, cur_pos=[5, 80], attention_sink=Like((6, 32), 0, 20, DataType.BFLOAT16)),
    ideal=ideals.decode,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
    guesses=["what `scaled_dot_product_attention` warns for", "causal decode without positions"],
)
def scaled_dot_product_attention_decode(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    *,
    is_causal: bool = True,
    attn_mask: Operand | None = None,
    cur_pos: Sequence[int] = (),
    cur_pos_tensor: Operand | None = None,
    attention_sink: Operand | None = None,
    scale: float | None = None,
    sliding_window_size: int | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    share_cache: bool | None = None,
) -> Call:
    """Attention of each user's next token over a cache. The split over cores changes the bits, and so does the number
    of users. A user at position -1 is skipped, and gets zeros here.

    Args:
        input_tensor_q: Tiles of [1, users, heads, width].
        input_tensor_k: The cache of keys, [users, KV heads, positions, width].
        input_tensor_v: The cache of values, in that shape.
        cur_pos: For each user, the last position that it sees.
        cur_pos_tensor: The same as int32 rows on the mesh, which a trace reads at each replay.
        attention_sink: bfloat16 tiles of [heads, 32]. Column 0 is one more score for each head, without a value.
        scale: What the scores are multiplied by; by default 1 / sqrt(width).
        sliding_window_size: How many keys a query sees.
        program_config: The cores, and the sizes of the chunks.
        compute_kernel_config: The fidelity, HiFi2 by default, and the register's width.

    Returns:
        A tensor of Q's shape and dtype, in DRAM by default.

    Example:
        >>> on = {"dtype": ttnn.bfloat16, "layout": ttnn.TILE_LAYOUT, "device": device}
        >>> q = ttnn.from_torch(torch.randn(1, 2, 4, 32), **on)
        >>> k, v = (ttnn.from_torch(torch.randn(2, 1, 128, 32), **on) for _ in "kv")
        >>> list(ttnn.transformer.scaled_dot_product_attention_decode(q, k, v, cur_pos=[5, 70]).shape)
        [1, 2, 4, 32]
    """
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config, attention_sink)
    where = attn_mask, None, cur_pos_tensor, listed_positions(cur_pos)
    return decode("scaled_dot_product_attention_decode", given, is_causal, memory_config, *where, bool(share_cache))


@op(
    example(_Q, _PAGES, _PAGES, _TABLE, cur_pos_tensor=_POSITIONS),
    ideal=ideals.decode,
    error=ideals.ERROR,
    verified="attention, attention_more",
    within="transformer",
    guesses=["what `scaled_dot_product_attention` warns for", "causal decode without positions"],
)
def paged_scaled_dot_product_attention_decode(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    page_table_tensor: Operand,
    *,
    is_causal: bool = True,
    attn_mask: Operand | None = None,
    cur_pos_tensor: Operand | None = None,
    attention_sink: Operand | None = None,
    scale: float | None = None,
    sliding_window_size: int | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    paged_cache_geometry: PagedCacheGeometryOverride | None = None,
    cache_position_modulo: int | None = None,
    spec_multi_pos_tiles: int = 0,
) -> Call:
    """Attention of each user's next token over a paged cache, with K and V as `[pages, heads, rows, width]`. There is
    one user for each row of the page table. A page's rows are whole tiles, or fewer than 32.

    The positions and the page table may be in HEIGHT shards in L1, with a whole copy on each core that the op uses:
    int32 of [cores, users], and uint16 of [cores * users, pages of each].
    """
    arguments.not_implemented(
        paged_cache_geometry=paged_cache_geometry,
        cache_position_modulo=cache_position_modulo,
        spec_multi_pos_tiles=bool(integer("spec_multi_pos_tiles", spec_multi_pos_tiles)),
    )
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config, attention_sink)
    where = attn_mask, page_table_tensor, cur_pos_tensor
    return decode("paged_scaled_dot_product_attention_decode", given, is_causal, memory_config, *where)


def listed_positions(cur_pos: Sequence[int]) -> Sequence[int]:
    listed = integers("cur_pos", cur_pos, low=-MAX_SIZE)
    if min(listed, default=0) < 0:
        raise TypeError(f"cur_pos is {list(listed)}, but a list takes no negative position; use cur_pos_tensor")
    return listed


def decode(
    op: str,
    given: Settings,
    causal: bool,
    memory: MemoryConfig | None,
    mask: Operand | None,
    table: Operand | None,
    positions: Operand | None,
    listed: Sequence[int] = (),
    share_cache: bool = False,
) -> Call:
    specs = given.q.spec, given.k.spec, given.v.spec, spec_of(mask), spec_of(table), spec_of(positions)
    options = causal, given.window, share_cache, memory or DRAM_MEMORY_CONFIG, given.config
    problem = Decode(*specs, *options, given.t.fp32_dest, given.machine, spec_of(given.sink), given.latent_width)
    problem.check_listed(listed)
    positions, listed = (positions, listed) if causal else (None, [problem.keys - 1] * problem.users)
    reads = present(given.q, given.k, given.v, mask, table, given.sink, positions)
    how, problems = given.arithmetic(True, problem.half_tiles), problem.users * problem.parts * given.k.shape[1]
    builder = _launches(problem, tuple(each.spec for each in reads), how, positions is None)
    return call_of(
        op,
        reads,
        [problem.result],
        builder.given([] if positions else listed[: problem.users]),
        t=given.t,
        facts=Facts(min(problems * problem.cores, given.machine.cores), config=given.config),
        cost=partial(costs.decode, problem, () if positions else tuple(listed[: problem.users])),
        positions=positions,
        hazards=[*problem.hazards()],
        misplaces=problem.users > 1 and problem.rows_per_user != given.q.shape[2],
        buffers=buffers(
            problem.circular_buffers(), given.machine, "Use a smaller k_chunk_size or max_cores_per_head_batch"
        ),
    )


@lru_cache(maxsize=256)
def _launches(problem: Decode, reads: Sequence[TensorSpec], how: Attention, is_listed: bool) -> Builder:
    """A task for each user, core and head of K, in that order."""
    builder, (_, _, q_heads, width), (_, heads, page_rows, _) = (
        Builder(reads, [problem.result], how.chip),
        problem.q.shape,
        problem.k.shape,
    )
    users, cores, rows, others = problem.users, problem.cores, q_heads // heads, iter(builder.inputs[3:])
    mask, table, sink = (None if each is None else next(others) for each in (problem.mask, problem.table, problem.sink))
    positions, spans = builder.listed(users) if is_listed else next(others), builder.scratch((users, cores, PANEL))
    by_core = upright(positions.resized(users), 3)
    builder.run(Write(spans, of_decode(problem, spans, by_core, rows)), findings=_findings(problem, positions, table))
    if problem.small_page:
        mask = _hiding_padding(builder, problem, mask)
    user, core, head = np.indices((users, cores, heads), sparse=True)
    masked_user = user % problem.mask.shape[0] if problem.mask else 0
    tasks = tasks_of(
        user=user,
        head=head,
        span=user * cores + core,
        q_row=user * q_heads + head * rows,
        mask_row=masked_user * q_heads + head * rows,
    )
    numbers = every(len(tasks)).reshape(users, cores, heads)
    shape, format = (users, heads, rows, problem.result.shape[-1]), builder.results[0].array.format
    state = states_by_table(shape, width, lambda index: index[0].times(heads).plus(index[1]))
    scores = sink and sink_by_table(sink, users * heads).resized(1).split(0, heads, rows)
    result = pack(how.result(state, scores), format)
    finish = lower([Write(Stored(Array(shape, format, 1)), result)], 2 + bool(sink), how.chip)
    rounds: dict[int, list[Indices]] = {}
    for number, parent, child in problem.merges():
        rounds.setdefault(number, []).append(np.stack([numbers[:, parent], numbers[:, child]], -1))
    merges = [(_merge(how, rows, width), np.reshape(rounds[number], (-1, 2))) for number in sorted(rounds)]
    operands = AttentionOperands(
        *(each and ref(each) for each in (*builder.inputs[:2], widened_values(builder), mask, spans, table))
    )
    pages = heads, page_rows, table.shape[1] if table else 1
    is_in_place, (stored,) = problem.rows_per_user == q_heads, builder.results
    out = stored if is_in_place else builder.scratch(stored.shape[1:], format)
    chunk, roots = problem.chunk_range[1] // PANEL, numbers[:, -1].reshape(-1)
    builder.launches.append(
        Attend(how, operands, ref(out), tasks, rows, pages, chunk, finish, roots, ref(sink) if sink else None, merges)
    )
    if not is_in_place:
        shards = builder.shards(stored)
        builder.run(*shards.filled(a_shard_each(out, problem.rows_per_user, shards.whole().shape[0])))
    return builder


def _hiding_padding(builder: Builder, problem: Decode, given: Stored | None) -> Stored:
    """A mask that also hides the rest of each small page's tile."""
    mask = builder.scratch(given.shape if given else (problem.q.shape[2], problem.keys), Format.BF16)
    is_key = less(mask.position(-1) & PANEL - 1, problem.small_page)
    builder.run(Write(mask, select(is_key, 0 if given is None else given, HIDDEN)))
    return mask


@lru_cache(maxsize=64)
def _merge(how: Attention, rows: int, width: int) -> Program:
    """One pass, in which a point reads its lane of every panel before it writes any."""
    size = rows, whole_tiles(width) + EXTRA_PANELS * PANEL
    parent, child = (State.of(Stored(Array(size, Format.F32, 0, Affine(entry)))) for entry in range(2))
    writes = []
    for panel in map(Affine, range(tiles(width))):
        ours, theirs = (each._replace(out=each.out.panel(panel)) for each in (parent, child))
        merged = how.merged(ours, theirs)
        writes.append(Write(ours.out, merged.out))
    writes += map(Write, parent[1:], merged[1:])
    return replace(lower([InTurn(1, lambda _: writes)], 2, how.chip), when=(1, 2))


def _findings(problem: Decode, positions: Stored, table: Stored | None) -> list[Finding]:
    keys, row = (
        problem.length,
        positions.view((1, problem.users), lambda i: (*[ZERO] * (len(positions.shape) - 1), i[1])),
    )
    outside = (
        f"cur_pos_tensor[{{column}}] is {{value}}, but a user has {keys} keys. The chip does not check that, and "
        f"returns garbage; use 0 to {keys - 1}, or {IDLE} for an idle user"
    )
    ahead = (
        "user {column} at position {value} also attends to the keys up to the end of its chunk, as on the chip: with "
        "k_chunk_size 0, a window within one chunk does not hide them. Give a k_chunk_size"
    )
    findings = [Finding(~within(row + 1, keys + 1), row, outside, HazardWarning)]
    if problem.positions and problem.causal:
        findings += unequal_copies("cur_pos_tensor", positions, copies(problem.positions))
    if problem.table and table is not None:
        findings += unequal_copies("page_table_tensor", table, copies(problem.table))
        table = first_copy(table, copies(problem.table))
    if problem.window and table is not None:
        findings.append(Finding(Seen.at(problem, row).sees_ahead.expand(row.shape), row, ahead, HazardWarning))
    if table is not None:
        seen = Seen.at(problem, upright(row).expand(table.shape))
        findings.append(missing_pages(problem.padded_k, table, seen.lowest, select(seen.is_active, seen.position, -1)))
    return findings
