"""Attention from programs and matmuls, for a back end without a kernel. Tasks with like chunks go together."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.lib.recfunctions import append_fields

from meshtwin.backends.attention import EXTRA_PANELS, SPAN, AttentionOperands, AttentionPlan
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_torch
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import NONE, Backend, MatmulFormats, MatmulPlan, every
from meshtwin.ops._define import dense
from meshtwin.ops.transformer.programs.attention import Attention, State, packer_sum
from meshtwin.programs.kernel import FIDELITY_PHASES
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.programs.words import near
from meshtwin.spec.dtypes import whole_tiles

Formats: TypeAlias = tuple[Format, Format, Format, Format]  # of q, k, v and the mask

_MOST_ELEMENTS = 1 << 24  # of the keys that are gathered at once
_F32 = Format.F32


class _KvChunk(NamedTuple):
    how: Attention
    formats: Formats
    fast: bool
    rows: int
    panels: int  # of a head
    masked: bool
    tiles: int
    piece: int  # in tiles
    continues: bool


class _Tasks(NamedTuple):
    tasks: np.ndarray  # of TASK, with the fields of their spans
    table: np.ndarray | None  # [slot, user, entry]
    plan: AttentionPlan


def _integers(backend: Backend, packed: Packed) -> np.ndarray:
    shape = packed.shape[2], packed.shape[1] * PANEL
    return np.array(dense.values(backend, packed, Format.INTEGER, shape, every(len(packed))).tolist(), np.int32)


def chunk_by_chunk(
    backend: Backend, how: Attention, states: Packed, operands: AttentionOperands, plan: AttentionPlan
) -> None:
    spans = _integers(backend, operands.spans)[plan.tasks["span"], 0, : len(SPAN)]
    tasks = append_fields(plan.tasks, SPAN, list(spans.T), usemask=False)
    work = _Tasks(tasks, None if operands.table is None else _integers(backend, operands.table), plan)
    kept, panels, formats, fast = as_torch(states), operands.q.shape[1], plan.formats, plan.fast
    kept.zero_()
    kept.view(torch.int32)[:, -1] = torch.tensor(-np.inf).view(torch.int32)
    starts = tasks["first"].astype(np.int64)
    while len(active := np.flatnonzero(starts < tasks["end"])):
        tiles = np.minimum(tasks["chunk"], tasks["end"] - starts)
        kinds = np.stack([tiles, tasks["piece"], tasks["resumed"] | (starts > tasks["first"])], axis=1)[active]
        for count, most, continues in np.unique(kinds, axis=0).tolist():
            piece = next(size for size in range(most or count, 0, -1) if count % size == 0)
            kv_chunk = _KvChunk(
                how, formats, fast, kept.shape[2], panels, operands.mask is not None, count, piece, continues
            )
            alike = active[(kinds == (count, most, continues)).all(axis=1)]
            for part in np.array_split(
                alike, min(len(alike), 1 + len(alike) * count * panels * PANEL**2 // _MOST_ELEMENTS)
            ):
                index = torch.from_numpy(part).to(kept.device)
                kept[index] = _through_chunk(
                    backend, kv_chunk, kept[index], operands, work._replace(tasks=tasks[part]), starts[part]
                )
        starts += tasks["chunk"]


def _through_chunk(
    backend: Backend,
    kv_chunk: _KvChunk,
    old: torch.Tensor,
    operands: AttentionOperands,
    work: _Tasks,
    starts: np.ndarray,
) -> torch.Tensor:
    tasks, count, width = work.tasks, len(work.tasks), kv_chunk.tiles * PANEL
    keys, row, panels = (
        starts[:, None] * PANEL + np.arange(width),
        np.arange(kv_chunk.rows),
        np.arange(kv_chunk.panels)[None],
    )
    key_rows, jobs, programs = _rows_of_keys(work, keys), every(count)[:, None], _programs(kv_chunk)

    def own_rows(first: np.ndarray) -> np.ndarray:
        return np.where(row < tasks["rows"][:, None], first[:, None] + row, NONE)

    def new(panels: int, rows: int = kv_chunk.rows, format: Format = _F32) -> torch.Tensor:
        return as_torch(backend.empty(count, Geometry(panels, rows, format)))

    def product(a: torch.Tensor, w: torch.Tensor, formats: tuple[Format, Format]) -> torch.Tensor:
        how, depth = kv_chunk.how, a.shape[1]
        plan = MatmulPlan(
            MatmulFormats(_F32, *formats),
            depth * PANEL,
            depth,
            FIDELITY_PHASES[how.fidelity],
            how.fp32_dest,
            False,
            fast=kv_chunk.fast,
            accumulator_bug=how.chip.accumulator_bug,
        )
        backend.matmul(
            out := new(w.shape[1]), a, w, None, np.hstack([jobs, jobs, jobs, np.full_like(jobs, NONE)]), plan
        )
        return out

    turned = new(kv_chunk.tiles, kv_chunk.panels * PANEL, Format.BF16)
    backend.run(programs.transpose, [_gathered(operands.k, tasks["k"], panels, key_rows), turned], jobs)
    queries = _gathered(operands.q, tasks["q"], panels, own_rows(tasks["q_row"]))
    scores = mask = product(queries, turned, (kv_chunk.formats[0], Format.BF16))
    if operands.mask is not None:
        mask = _gathered(operands.mask, tasks["mask"], keys[:, ::PANEL] // PANEL, own_rows(tasks["mask_row"]))
    weights, state = new(kv_chunk.tiles), new(kv_chunk.panels + EXTRA_PANELS)
    bounds = _bounds(tasks, row * (not kv_chunk.how.decode), keys[:, :1], width).to(old.device)
    backend.run(programs.weigh, [scores, mask, bounds, old, weights, state], jobs)
    values = _gathered(operands.v, tasks["v"], panels, key_rows)
    for first in range(0, kv_chunk.tiles, kv_chunk.piece):
        end = first + kv_chunk.piece
        out = product(weights[:, first:end], values[:, :, first * PANEL : end * PANEL], (_F32, kv_chunk.formats[2]))
        backend.run(programs.add_piece if first else programs.first_piece, [out, state], jobs)
    if kv_chunk.continues:
        backend.run(programs.rescale, [old, state], jobs)
    return state


def _rows_of_keys(work: _Tasks, keys: np.ndarray) -> np.ndarray:
    tasks, (heads, rows, entries) = work.tasks[:, None], work.plan[2:5]
    entry, row = np.divmod(keys, whole_tiles(rows))
    page = (
        tasks["user"]
        if work.table is None
        else work.table[tasks["table"], tasks["user"], np.minimum(entry, entries - 1)]
    )
    is_there = (page >= 0) & (entry < entries) & (keys < tasks["keys"])
    return np.where(is_there, (page.astype(np.int64) * heads + tasks["head"]) * rows + row, NONE)


def _gathered(packed: Packed, slots: np.ndarray, panels: np.ndarray, rows: np.ndarray) -> torch.Tensor:
    """For each task, these panels and rows of its slot. What lies outside the array is zeros."""
    data = as_torch(packed)
    index = slots[:, None, None], panels[:, :, None], rows[:, None, :]
    slot, panel, row = (torch.tensor(each, dtype=torch.int64, device=data.device) for each in index)
    inside = (panel < data.shape[1]) & (row != NONE) & (row < data.shape[2])
    return data[slot, panel.clamp(max=data.shape[1] - 1), row.clamp(max=data.shape[2] - 1)] * inside[..., None]


def _bounds(tasks: np.ndarray, row: np.ndarray, first_key: np.ndarray, width: int) -> torch.Tensor:
    """Two panels of integers: each row's first and last visible column."""
    highest = np.minimum(tasks["highest"][:, None] + row, tasks["limit"][:, None] - 1)
    columns = np.stack([tasks["lowest"][:, None] + row - first_key, highest - first_key], axis=1).clip(-1, width)
    return torch.from_numpy(columns.astype(np.int32)[..., None].repeat(PANEL, axis=-1)).view(torch.uint8)


class _Programs(NamedTuple):
    transpose: Program
    weigh: Program
    first_piece: Program
    add_piece: Program
    rescale: Program


@lru_cache(maxsize=256)
def _programs(kv_chunk: _KvChunk) -> _Programs:
    how, width, depth = kv_chunk.how, kv_chunk.tiles * PANEL, kv_chunk.panels * PANEL

    def array(number: int, columns: int, format: Format = _F32, rows: int = kv_chunk.rows) -> Stored:
        return Stored(Array((rows, columns), format, number))

    def state(number: int) -> State:
        return State.of(array(number, depth + EXTRA_PANELS * PANEL))

    keys, bounds, weights = (
        array(0, depth, kv_chunk.formats[1], width),
        array(2, 2 * PANEL, Format.INTEGER),
        array(4, width),
    )
    mask = array(1, width, kv_chunk.formats[3]) if kv_chunk.masked else None
    scores, fresh = how.scores(array(0, width), mask, bounds.window(-1, 0), bounds.window(-1, PANEL)), state(5)
    weigh = [
        Write(fresh.maximum, how.new_maximum(state(3).maximum, scores)),
        Write(weights, how.weights(scores, fresh.maximum)),
        Write(fresh.sums, how.sums(weights)),
    ]
    piece, out = near(array(0, depth)), state(1).out
    return _Programs(
        lower([Write(array(1, width, Format.BF16, depth), keys.permute([1, 0]))], 2),
        lower(weigh, 6, how.chip),
        lower([Write(out, piece)], 2),
        lower([Write(out, packer_sum(out, piece, fp32_dest=False))], 2),
        lower(map(Write, state(1)[:2], how.continued(state(0), state(1))), 2, how.chip),
    )
