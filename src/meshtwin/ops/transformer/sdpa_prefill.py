"""Attention over a prompt: whole, or a chunk at a time through a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from meshtwin.backends.attention import TASK, AttentionOperands, Tasks
from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import NONE, Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.dense import every
from meshtwin.ops._define.indices import integers
from meshtwin.ops._define.programmed import converter
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import Attention, scaled_mask
from meshtwin.ops.transformer.rules.sdpa_common import check_indices
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill, TileRow
from meshtwin.ops.transformer.sdpa_common import (
    Settings,
    buffers,
    missing_page,
    optional_operand,
    pages_of,
    states_by_table,
)
from meshtwin.ops.transformer.sdpa_kernel import attend
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, on_mesh, spec_of
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    PagedCacheGeometryOverride,
    Refusal,
    SDPAProgramConfig,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.value import flag, integer

_Q, _KV = (Like((2, heads, 40, 32), -1, 1, DataType.BFLOAT16) for heads in (4, 2))


@op(
    example(_Q, _KV, _KV),
    example(_Q, _KV, _KV, is_causal=False, sliding_window_size=9, scale=0.5, output_concat_heads=True),
    ideal=ideals.prefill,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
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
    """Prefill. Q is `[users, heads, rows, width]`, and K and V may have fewer heads. Chunk sizes change the bits."""
    arguments.not_implemented(
        attention_sink=attention_sink,
        cu_window_seqlens=cu_window_seqlens,
        windowed_q_token_offset=bool(integer("windowed_q_token_offset", windowed_q_token_offset)),
        windowed_q_token_offset_tensor=windowed_q_token_offset_tensor,
        attn_mask_block_map=attn_mask_block_map,
    )
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config)
    work = _PrefillWork(given, flag("is_causal", is_causal), mask=optional_operand("attn_mask", attn_mask))
    return work.call("scaled_dot_product_attention", memory_config, flag("output_concat_heads", output_concat_heads))


_PAGES = Like((4, 2, 32, 32), -1, 1, DataType.BFLOAT16)


@op(
    example(_Q, _PAGES, _PAGES, Like((2, 3), 0, 3, DataType.INT32, Layout.ROW_MAJOR), 32),
    ideal=ideals.chunked,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
)
def chunked_scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    page_table_tensor: Operand,
    chunk_start_idx: int | None = None,
    *,
    chunk_start_idx_tensor: Operand | None = None,
    scale: float | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    paged_cache_geometry: PagedCacheGeometryOverride | None = None,
    sliding_window_size: int | None = None,
    attention_sink: Operand | None = None,
) -> Call:
    """Causal prefill of the rows from a start on, against a paged cache that holds their keys and the earlier ones."""
    arguments.not_implemented(attention_sink=attention_sink, paged_cache_geometry=paged_cache_geometry)
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config)
    starts = optional_operand("chunk_start_idx_tensor", chunk_start_idx_tensor)
    if (starts is None) == (chunk_start_idx is None):
        raise Refusal("the rows need one start; give either chunk_start_idx or chunk_start_idx_tensor")
    start = 0 if chunk_start_idx is None else integer("chunk_start_idx", chunk_start_idx)
    work = _PrefillWork(given, True, table=on_mesh("page_table_tensor", page_table_tensor), starts=starts, start=start)
    if starts is not None:
        check_indices("chunk_start_idx_tensor", starts.spec)
    if problem := work.problem.start_problem("chunk_start_idx" if starts is None else "the earliest start", start):
        raise Refusal(problem)
    return work.call("chunked_scaled_dot_product_attention", memory_config, joins_heads=False)


class _PrefillWork:
    def __init__(
        self,
        given: Settings,
        causal: bool,
        mask: Operand | None = None,
        table: Operand | None = None,
        starts: Operand | None = None,
        start: int = 0,
    ) -> None:
        self._given, self._mask, self._table, self._starts, self._start = given, mask, table, starts, start
        specs = given.q.spec, given.k.spec, given.v.spec, spec_of(mask), spec_of(table)
        self.problem = Prefill(*specs, causal, given.window, given.config, given.t.fp32_dest, given.machine)
        self._reads = [each for each in (given.q, given.k, given.v, mask, table, starts) if each is not None]

    def call(self, op: str, memory: MemoryConfig | None, joins_heads: bool) -> Call:
        arguments.output_options(None, memory)
        given, mask, (users, heads, rows, width) = self._given, self._mask, self._given.q.shape
        shape = [users, 1, rows, heads * width] if joins_heads else given.q.shape
        spec = given.q.spec.replace(shape=shape, memory_config=memory or DRAM_MEMORY_CONFIG)
        how, devices = given.arithmetic(decode=False), common_devices(*self._reads)
        formats = given.q.format, given.k.format, given.v.format, (mask or given.q).format
        finish, scale_mask = _finish(how, given.q, joins_heads), None
        if mask is not None and given.scale != 1:
            format = mask.format
            scale_mask = converter(
                mask.shape, format, format, lambda x: scaled_mask(how.chip, x, format, how.scale), how.chip
            )
        plain_tasks = lru_cache(maxsize=4)(lambda slots: self._tasks(jobs(devices, *slots).table, ()))

        def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
            operand_slots = tuple(each.slots for each in sources)
            slots, size, table = jobs(devices, *operand_slots)
            tasks = plain_tasks(operand_slots) if self._table is None else self._tasks(table, sources[3:])
            q, k, v, *rest = (each.data for each in sources)
            masks = None if mask is None else scale_mask(backend, rest[0]) if scale_mask else rest[0]
            states = attend(backend, how, formats, AttentionOperands(q, k, v, masks), tasks, PANEL)
            entries = every(len(states)).reshape(size, users * heads * tiles(rows))
            backend.run(finish, (states, targets[0].claim(backend, slots, size)), entries)

        output = Output(spec, propagate(*(each.topology for each in self._reads)))
        needs = buffers(self.problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size")
        needs = needs._replace(doubt=self.problem.doubtful_bytes())
        hazards = [*self.problem.hazards()]
        return Call(
            op, self._reads, [output], devices, work, given.t.guesses, hazards, buffers=needs, config=given.config
        )

    def _tasks(self, slots: Indices, indices: Sequence[Store]) -> Tasks:
        """In the order of jobs, users, heads and rows. `indices` are the page table and the start, if there are any."""
        k, (users, heads, rows, _) = self._given.k, self._given.q.shape
        tasks = np.zeros((len(slots), users, heads, tiles(rows)), TASK)
        job, user, head, tile = np.indices(tasks.shape, sparse=True)
        for column, name in enumerate(("q", "k", "v")):
            tasks[name] = slots[job, column]
        tasks["q_row"], tasks["chunk"] = (user * heads + head) * rows + tile * PANEL, self.problem.chunk_tiles[1]
        tasks["pages"], tasks["mask"] = (job * users + user) * k.shape[1] + head // (heads // k.shape[1]), NONE
        if self._mask is not None:
            count, each = self._mask.shape[:2]
            tasks["mask"], tasks["mask_row"] = slots[job, 3], (user % count * each + head % each) * rows + tile * PANEL
        values = [integers(store, x.shape) for store, x in zip(indices, self._reads[3:], strict=False)]
        pages = np.empty((len(slots), users * k.shape[1], self._table.shape[1] if self._table else 1), np.int32)
        for number, entries in enumerate(slots.tolist()):
            table, start = self._indices([each[slot] for each, slot in zip(values, entries[3:], strict=False)])
            for name, field in zip(TileRow._fields, zip(*self.problem.tile_rows(start), strict=True), strict=True):
                tasks[number][name] = field
            pages[number] = pages_of(k, table, users)
        return Tasks(tasks.reshape(-1), pages.reshape(-1, pages.shape[2]), tiles(k.shape[2]))

    def _indices(self, values: Sequence[Indices]) -> tuple[Indices | None, int]:
        """One device's page table and start."""
        if not values:
            return None, 0
        table, start = values[0], int(values[1].flat[0]) if self._starts else self._start
        if problem := self.problem.start_problem("chunk_start_idx_tensor", start):
            warn(f"{problem}. The chip does not check that, and attends to the wrong keys", HazardWarning)
            return table, self.problem.start_taken(start)
        window, end = self._given.window, start + self._given.q.shape[2]
        for user in range(len(table)):
            if problem := missing_page(
                self._given.k, table, user, max(0, start + 1 - window) if window else 0, end - 1
            ):
                warn(problem, HazardWarning)
        return table, start


def _finish(how: Attention, q: Operand, joins_heads: bool) -> Program:
    """From the states to the result. A head's last task may have fewer rows than the others."""
    users, heads, rows, width = q.shape
    place: Value = Stored(Array(q.shape, q.format, 1))
    if joins_heads:
        joined = Stored(Array((users, rows, heads * width), q.format, 1))
        place = joined.view(q.shape, lambda i: (i[0], i[2], i[1].times(width).plus(i[3])))
    count, writes = tiles(rows), []
    for first, tasks, height in ((0, rows // PANEL, PANEL), (rows // PANEL, 1, rows % PANEL)):
        if tasks and height:
            state = states_by_table(
                (users, heads, tasks, height, width),
                lambda i, first=first: i[0].times(heads).plus(i[1]).times(count).plus(i[2]).plus(first),  # type: ignore[misc]
            )
            part = place.window(2, first * PANEL, tasks * height).split(2, tasks, height)
            writes.append(Write(part, pack(how.result(state), q.format)))
    return lower(writes, 2, how.chip)
