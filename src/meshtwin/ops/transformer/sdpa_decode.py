"""Attention of each user's next token, against a plain or a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS, TASK, AttentionOperands, Tasks
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import NONE, Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments, indices
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import State
from meshtwin.ops.transformer.rules.sdpa_decode import IDLE, Decode, Share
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
from meshtwin.programs.values import Array, Stored
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, on_mesh, spec_of
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Jobs, Store, jobs
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    PagedCacheGeometryOverride,
    SDPAProgramConfig,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles, whole_tiles
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, integer, integers, optional

_Q, _CACHE, _PAGES = (
    Like(shape, -1, 1, DataType.BFLOAT16) for shape in ((1, 2, 6, 32), (2, 2, 96, 32), (4, 2, 32, 32))
)
_POSITIONS, _TABLE = (
    Like(shape, 0, high, DataType.INT32, Layout.ROW_MAJOR) for shape, high in (((2,), 95), ((2, 3), 3))
)


@op(
    example(_Q, _CACHE, _CACHE, cur_pos=[5, 80]),
    example(_Q, _CACHE, _CACHE, cur_pos_tensor=_POSITIONS, sliding_window_size=40),
    ideal=ideals.decode,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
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
    """Q is `[1, users, heads, width]`. The split over cores changes the bits, and so does the number of users. A user
    at position -1 is skipped, and gets zeros here."""
    arguments.not_implemented(attention_sink=attention_sink)
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config)
    listed = integers("cur_pos", cur_pos, low=-MAX_SIZE)
    if min(listed, default=0) < 0:
        raise TypeError(f"cur_pos is {list(listed)}, but a list takes no negative position; use cur_pos_tensor")
    shares = bool(optional("share_cache", share_cache, bool))
    work = _DecodeWork(given, is_causal, attn_mask, cur_pos_tensor, memory_config, None, listed, shares)
    return work.call("scaled_dot_product_attention_decode")


@op(
    example(_Q, _PAGES, _PAGES, _TABLE, cur_pos_tensor=_POSITIONS),
    ideal=ideals.decode,
    error=ideals.ERROR,
    verified="attention",
    within="transformer",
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
    """The same, with K and V as `[pages, heads, rows, width]`. There is one user for each row of the page table."""
    arguments.not_implemented(
        attention_sink=attention_sink,
        paged_cache_geometry=paged_cache_geometry,
        cache_position_modulo=cache_position_modulo,
        spec_multi_pos_tiles=bool(integer("spec_multi_pos_tiles", spec_multi_pos_tiles)),
    )
    tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, sliding_window_size, program_config, compute_kernel_config)
    work = _DecodeWork(
        given, is_causal, attn_mask, cur_pos_tensor, memory_config, on_mesh("page_table_tensor", page_table_tensor)
    )
    return work.call("paged_scaled_dot_product_attention_decode")


class _Schedule(NamedTuple):
    tasks: Tasks
    merges: Sequence[Indices]  # for each round, pairs of tasks: a parent and its child
    roots: Indices  # [jobs, users * heads of K]: the task that ends with the whole state
    hazards: Sequence[str]


class _DecodeWork:
    def __init__(
        self,
        given: Settings,
        causal: bool,
        mask: Operand | None,
        positions: Operand | None,
        memory: MemoryConfig | None,
        table: Operand | None,
        listed: Sequence[int] = (),
        share_cache: bool = False,
    ) -> None:
        arguments.output_options(None, memory)
        mask, positions = optional_operand("attn_mask", mask), optional_operand("cur_pos_tensor", positions)
        specs = given.q.spec, given.k.spec, given.v.spec, spec_of(mask), spec_of(table), spec_of(positions)
        options = flag("is_causal", causal), given.window, share_cache, memory or DRAM_MEMORY_CONFIG, given.config
        self._problem = problem = Decode(*specs, *options, given.t.fp32_dest, given.machine)
        problem.check_listed(listed)
        self._listed = listed if causal else [problem.keys - 1] * problem.users
        self._given, self._mask, self._table, self._positions = given, mask, table, positions if causal else None
        self._indices = [each for each in (table, self._positions) if each is not None]
        self._reads = [given.q, given.k, given.v, *([mask] if mask else ()), *self._indices]
        self._how = given.arithmetic(decode=True, half_tiles=problem.half_tiles)
        self._rows = given.q.shape[2] // given.k.shape[1]  # of each task
        self._last: tuple[object, _Schedule] | None = None  # every layer of a model asks for the same one

    def call(self, op: str) -> Call:
        given, problem, rows = self._given, self._problem, self._rows
        heads, format, devices = given.k.shape[1], given.q.format, common_devices(*self._reads)
        shape = problem.users, heads, rows, given.q.shape[3]
        state = states_by_table(shape, lambda index: index[0].times(heads).plus(index[1]))
        finish = lower(
            [Write(Stored(Array(shape, format, 1)), pack(self._how.result(state), format))], 2, self._how.chip
        )
        formats = format, given.k.format, given.v.format, (self._mask or given.q).format
        first_index = len(self._reads) - len(self._indices)

        def scheduled(sources: Sequence[Store]) -> tuple[Jobs, _Schedule]:
            work, stores = jobs(devices, *[each.slots for each in sources]), sources[first_index:]
            key, last = (work.table.tobytes(), *map(indices.key, stores)), self._last
            if last is None or last[0] != key:
                values = [indices.integers(store, x.shape) for store, x in zip(stores, self._indices, strict=True)]
                last = self._last = key, self._schedule(work.table, values)
            for message in last[1].hazards:
                warn(message, HazardWarning)
            return work, last[1]

        def tables(_: Fabric, sources: Sequence[Store]) -> tuple[None, list[np.ndarray]]:
            tasks, merges, roots, _hazards = scheduled(sources)[1]
            return None, [tasks.tasks, tasks.pages, *merges, roots]

        @partial(repeatable, indices=len(self._indices), tables=tables)
        def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
            (slots, size, _table), (tasks, merges, roots, _hazards) = scheduled(sources)
            operands = AttentionOperands(
                sources[0].data, sources[1].data, sources[2].data, sources[3].data if self._mask else None
            )
            states = attend(backend, self._how, formats, operands, tasks, rows)
            for pairs in merges:
                backend.run(self._merge, (states,), pairs)
            backend.run(finish, (states, targets[0].claim(backend, slots, size)), roots)

        output = Output(problem.result, propagate(*(each.topology for each in self._reads)))
        needs = buffers(
            problem.circular_buffers(), given.machine, "Use a smaller k_chunk_size or max_cores_per_head_batch"
        )
        hazards = [*problem.hazards()]
        return Call(
            op, self._reads, [output], devices, work, given.t.guesses, hazards, buffers=needs, config=given.config
        )

    @cached_property
    def _merge(self) -> Program:
        size = self._rows, whole_tiles(self._given.q.shape[3]) + EXTRA_PANELS * PANEL
        parent, child = (State.of(Stored(Array(size, Format.F32, 0, Affine(entry)))) for entry in range(2))
        return lower(map(Write, parent, self._how.merged(parent, child)), 1, self._how.chip)

    def _schedule(self, slots: Indices, values: Sequence[Indices]) -> _Schedule:
        """A task for each job, user, core and head of K, in that order."""
        problem, k, heads = self._problem, self._given.k, np.arange(self._given.k.shape[1])
        shares: list[tuple[int, ...]] = []
        merges: dict[int, list[tuple[int, int]]] = {}
        hazards: list[str | None] = []
        roots = np.full((len(slots), problem.users, len(heads)), NONE, np.int32)
        pages = np.empty((len(slots), problem.users * len(heads), self._table.shape[1] if self._table else 1), np.int32)
        for job, entries in enumerate(slots.tolist()):
            own = [each[slot] for each, slot in zip(values, entries[len(entries) - len(values) :], strict=True)]
            table = own[0] if self._table else None
            pages[job] = pages_of(k, table, problem.users)
            for user, position in enumerate(
                (own[-1].reshape(-1).tolist() if self._positions else self._listed)[: problem.users]
            ):
                found = problem.shares(min(position, problem.keys - 1)) if position > IDLE else []
                hazards.append(self._hazard(user, position, found, table))
                for merge in problem.merges(len(found)):
                    merges.setdefault(merge.round, []).append((len(shares) + merge.parent, len(shares) + merge.child))
                shares += [(job, user, *each) for each in found]
                if found:
                    roots[job, user] = (len(shares) - 1) * len(heads) + heads
        pairs = [np.array(merges[round])[:, None] * len(heads) + heads[:, None] for round in sorted(merges)]
        return _Schedule(
            Tasks(self._tasks(slots, shares), pages.reshape(-1, pages.shape[2]), tiles(k.shape[2])),
            [each.reshape(-1, 2).astype(np.int32) for each in pairs],
            roots.reshape(len(slots), problem.users * len(heads)),
            [each for each in hazards if each][:1],
        )

    def _tasks(self, slots: Indices, shares: Sequence[Sequence[int]]) -> np.ndarray:
        job, user, *fields = np.array(shares, np.int64).reshape(-1, 2 + len(Share._fields)).T[..., None]
        head, q_heads = np.arange(self._given.k.shape[1]), self._given.q.shape[2]
        tasks = np.zeros((len(job), len(head)), TASK)
        for name, column in zip(Share._fields, fields, strict=True):
            tasks[name] = column
        for number, name in enumerate(("q", "k", "v")):
            tasks[name] = slots[job, number]
        tasks["q_row"], tasks["rows"] = user * q_heads + head * self._rows, self._rows
        tasks["pages"], tasks["mask"] = (job * self._problem.users + user) * len(head) + head, NONE
        tasks["limit"], tasks["keys"] = MAX_SIZE, self._problem.keys
        if self._mask is not None:
            tasks["mask"], tasks["mask_row"] = slots[job, 3], user % self._mask.shape[0] * q_heads + head * self._rows
        return tasks.reshape(-1)

    def _hazard(self, user: int, position: int, shares: Sequence[Share], table: Indices | None) -> str | None:
        keys = self._problem.keys
        if not IDLE <= position < keys:
            return (
                f"cur_pos_tensor[{user}] is {position}, but a user has {keys} keys. The chip does not check that, and "
                f"returns garbage; use 0 to {keys - 1}, or {IDLE} for an idle user"
            )
        if shares and self._problem.sees_ahead(position):
            return (
                f"user {user} at position {position} also attends to the keys up to {shares[0].highest}, as on the "
                "chip: with k_chunk_size 0, a window within one chunk does not hide them. Give a k_chunk_size"
            )
        if shares and table is not None:
            return missing_page(self._given.k, table, user, shares[0].lowest, position)
        return None
