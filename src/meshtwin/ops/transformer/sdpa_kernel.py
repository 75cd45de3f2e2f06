"""Attention's launch: tasks go through their keys, the states of cores are merged, and a program makes the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS, AttentionOperands, AttentionPlan
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import NONE, Backend, Indices, every
from meshtwin.fabric import Fabric
from meshtwin.ops.transformer.programs.attention import Attention
from meshtwin.ops.transformer.sdpa_chunks import chunk_by_chunk
from meshtwin.programs.kernel import FIDELITY_PHASES
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.runtime.commands import RunProgram
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.settings import get_numerics


@dataclass(frozen=True)
class Attend:
    """Tasks are numbered within a job, and so are the spans that they name."""

    how: Attention
    operands: AttentionOperands  # as Refs
    out: Ref
    tasks: np.ndarray
    rows: int  # of a state
    pages: tuple[int, int, int]  # the heads and the rows of each, and how many a user has
    longest_chunk: int  # in tiles
    finish: Program  # from the states to `out`. Its third array is the sink
    roots: Indices  # the tasks that it reads, by entry. The entry after them is the sink's
    sink: Ref | None
    # For each round, a program and pairs of tasks. It merges the second into the first, if the second's span has rows.
    merges: Sequence[tuple[Program, Indices]] = ()

    def resolve(self, resolver: Resolver) -> None:
        how, (q, k, v, mask, spans, table) = self.how, self.operands
        named = {name: x for name, x in zip(("q", "k", "v", "mask", "span", "table"), self.operands, strict=True) if x}
        work, tasks = resolver.jobs(*(each.number for each in named.values()), *resolver.operands), self.tasks
        tasks, firsts = np.tile(tasks, (work.size, 1)), every(work.size)[:, None] * len(tasks)
        tasks["mask"] = tasks["table"] = NONE
        for name, slots in zip(named, work.table.T[..., None], strict=False):
            tasks[name] = tasks[name] + slots * spans.geometry.rows if name == "span" else slots
        spans, tasks = resolver.reshaped(spans, (resolver.size(spans) * spans.geometry.rows, 1, 1)), tasks.reshape(-1)
        states = resolver.scratch(len(tasks), Geometry(q.geometry.panels + EXTRA_PANELS, self.rows, Format.F32))
        weights, factors = _tables(resolver.backend, how)
        plan = AttentionPlan(
            (q.geometry.format, k.geometry.format, v.geometry.format, (mask or q).geometry.format),
            tasks,
            *self.pages,
            FIDELITY_PHASES[how.fidelity],
            how.fp32_dest,
            how.chip.accumulator_bug,
            False,
            how.decode,
            how.half_tiles,
            how.bfloat16_sums,
            weights,
            factors,
            self.longest_chunk,
        )
        if len(tasks):
            resolver.issue(
                _RunAttention(how, plan, resolver.backend.attend is None), states, q, k, v, mask, spans, table
            )
        for merge, pairs in self.merges:
            pairs = (firsts[..., None] + pairs).reshape(-1, 2)
            resolver.issue(RunProgram(merge, np.column_stack([pairs, tasks["span"][pairs[:, 1]]])), states, spans)
        entries, sinks = firsts + self.roots, [self.sink] if self.sink else []
        if self.sink:
            entries = np.column_stack([entries, work.table[:, len(named) + self.sink.number]])
        resolver.issue(RunProgram(self.finish, entries), states, resolver.write(self.out, work.slots), *sinks)


class _RunAttention(NamedTuple):
    how: Attention
    plan: AttentionPlan
    on_host: bool  # if the back end has no kernel for it

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        plan = self.plan._replace(fast=True) if get_numerics() == "fast" else self.plan
        if backend.attend is None:
            chunk_by_chunk(backend, self.how, arrays[0], AttentionOperands(*arrays[1:]), plan)
        else:
            backend.attend(arrays[0], AttentionOperands(*arrays[1:]), plan)


@lru_cache(maxsize=8)
def _tables(backend: Backend, how: Attention) -> list[Packed]:
    """A difference of two scores has so few bits that each function of it is a table."""
    shift = 12 if how.fp32_dest else 16
    shape = (1 << 32 - shift) // PANEL, PANEL
    places = [Stored(Array(shape, Format.F32, number)) for number in range(2)]
    x = (places[0].position(0) * PANEL + places[0].position(1)) << shift
    tables = [backend.empty(1, Geometry.of(shape, Format.F32)) for _ in places]
    if backend.attend is not None:
        program = lower(map(Write, places, (how.weight(x), how.factor(x))), len(places), how.chip)
        backend.run(program, tables, np.zeros((1, 1), np.int32))
    return tables
