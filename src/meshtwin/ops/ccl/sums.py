"""Carrying out the plan of a reduce-scatter, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL, Geometry, format_of
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import NONE, Indices, every
from meshtwin.ops._define.builder import ref
from meshtwin.ops.ccl.programs.chains import Form, Terms, chain_sum
from meshtwin.ops.ccl.rules.algorithms import Algorithm
from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.ccl.rules.orders import Chain, Order
from meshtwin.ops.ccl.rules.routes import Job, Relay, crosses, sum_route
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.runtime.commands import Exchange, RunCopy, RunProgram
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.results import geometry
from meshtwin.runtime.store import Slots
from meshtwin.spec import DataType, TensorSpec

_Batch = list[tuple[Program, Indices]]  # sums, grouped by their form


class _Summing(NamedTuple):
    """All that decides a reduce-scatter's sums, whatever slots its input has."""

    lines: tuple[Chain, ...]
    owners: tuple[int, ...]
    order: Order
    terms: Terms
    result: DataType
    forward: tuple[bytes, ...] = ()  # for each slice, as in a Form


@dataclass(frozen=True)
class Sum:
    """The slices of all parts are summed from one pool, in which slot s · count + j is slice j of slot s."""

    op: str
    summing: _Summing
    x: Ref
    out: Ref
    slicer: Program | None  # for slices that are not whole tiles, which get tiles of their own
    matrices: int | None  # how many runs of rows a part has, or None if slices are whole panels

    def resolve(self, resolver: Resolver) -> None:
        if crosses(self.summing.lines, self.summing.owners):
            resolver.issue(Exchange(self.op, (), (), is_first=True), self.x, self.x)
        for hop in self.hops(resolver):
            resolver.issue(*hop)

    def hops(self, resolver: Resolver, band: range | None = None) -> Iterator[tuple[Exchange, Ref, Ref]]:
        """Issues the sums, of all or of a `band` of each slice's panels. The caller issues each exchange among them."""
        summing, count, x = self.summing, len(self.summing.lines[0]), self.x
        held, terms = resolver.size(x), summing.terms
        width, rows, _ = Geometry.of(terms.shape, x.geometry.format)
        columns = np.s_[:, :width] if band is None else np.s_[:, band.start : band.stop]
        if band is not None:
            terms = terms._replace(shape=(*terms.shape[:3], len(band) * PANEL), band=(band.start, width))
            summing = summing._replace(terms=terms)
        shape = Geometry.of(summing.terms.shape, format_of(summing.terms.dtype))
        sums = _sums(summing, resolver.fabric.rank, resolver.slots(x.number), filled := held * count)
        pool = panels = resolver.reshaped(x, (filled, width, rows), columns)
        if self.slicer is not None or self.matrices is not None or sums.arrivals:
            pool = resolver.scratch(filled + sums.arrivals, shape)
            self._slice(resolver, resolver.part(pool, 0, filled), panels, held, count)
        for relay, leaving in sums.relays:
            partial = resolver.scratch(len(relay.jobs), shape)
            for program, table in leaving:
                resolver.issue(RunProgram(program, table), pool, partial)
            arrivals = resolver.part(pool, filled) if sums.arrivals else partial
            yield Exchange(self.op, relay.sends, relay.receives, is_first=False), partial, arrivals
            filled += sum(count for _, count in relay.receives)
        out = resolver.write(self.out, sums.slots)
        out = out if band is None else resolver.reshaped(out, (resolver.size(out), width, rows), columns)
        for program, table in sums.last:
            resolver.issue(RunProgram(program, table), pool, out)

    def _slice(self, resolver: Resolver, pool: Ref, panels: Ref, held: int, count: int) -> None:
        if self.slicer is not None:
            resolver.issue(RunProgram(self.slicer, every(held * count).reshape(-1, count)), self.x, pool)
        elif self.matrices is None:
            resolver.issue(RunCopy(every(held * count)), pool, panels)
        elif self.matrices:
            runs, height = pool.geometry.panels * self.matrices, pool.geometry.rows // self.matrices
            for place in range(count):
                part = resolver.reshaped(self.x, (held, runs, count, height), np.s_[:, :, place])
                resolver.issue(
                    RunCopy(every(held)), resolver.reshaped(pool, (held, count, runs, height), np.s_[:, place]), part
                )


def scattered_sum(op: str, x: TensorSpec, owners: tuple[int, ...], plan: Transfer, algorithm: Algorithm) -> Sum:
    count, dim, part, slicer = plan.route.size, plan.dim, plan.output.shape, None
    first, *batch, rows, columns = (1, 1, *part)[-max(len(x.shape), 3) :]
    shape = first, math.prod(batch), rows, columns
    terms = Terms(plan.route.machine.chip, shape, algorithm.dtype, algorithm.fp32_dest, algorithm.workers)
    if not plan.whole_tiles:  # their format has no blocks
        whole, format = Stored(Array(x.shape, format_of(x.dtype), 0)), format_of(terms.dtype)
        values = (whole.window(dim, j * part[dim], part[dim]).padded(-1, 0) for j in range(count))
        slicer = lower((Write(Stored(Array(part, format, 1, Affine(j))), value) for j, value in enumerate(values)), 2)
    summing = _Summing(plan.route.lines, owners, algorithm.order, terms, x.dtype, algorithm.forward)
    arrays = Ref(0, geometry(x)), Ref(1, geometry(plan.output))
    return Sum(op, summing, *arrays, slicer, None if dim == len(part) - 1 else math.prod(part[:dim]))


def summed_in_pairs(op: str, route: Route, owners: tuple[int, ...], dtype: DataType, x: Stored, out: Stored) -> Sum:
    """Device j of a line gets slice j of the sum of the line's `x`. They are whole panels, or else runs of rows."""
    *_, rows, columns = out.shape
    terms = Terms(route.machine.chip, (1, 1, rows, columns), dtype, dtype is DataType.FLOAT32, 0)
    summing = _Summing(route.lines, owners, Order.PAIRS, terms, dtype)
    return Sum(op, summing, ref(x), ref(out), None, 1 if columns == x.shape[-1] else None)


class _Sums(NamedTuple):
    relays: list[tuple[Relay, _Batch]]
    arrivals: int  # partial sums from other ranks
    slots: Slots
    last: _Batch


@lru_cache(maxsize=1024)
def _sums(summing: _Summing, rank: int, slots: Slots, pool_size: int) -> _Sums:
    """The route with its terms as slots of the pool. Devices whose sums have the same terms share a slot."""
    lines, owners, order, terms, dtype, forward = summing
    route, size = sum_route(lines, order, owners, rank), len(lines[0])

    def slot_of(term: int) -> int:
        device, slice_ = divmod(term, size)
        return slots[device] * size + slice_ if device < len(slots) else pool_size + term - len(slots) * size

    def in_slots(job: Job) -> Job:
        variants = tuple((tuple(map(slot_of, left)), tuple(map(slot_of, right))) for left, right in job.variants)
        return Job(variants, None if job.own is None else slot_of(job.own))

    places = {device: place for line in lines for place, device in enumerate(line)}
    numbers: dict[tuple[Job, bytes], int] = {}
    result = [NONE] * len(slots)
    for device, job in route.results:
        directions = forward[places[device]] if forward else b""
        result[device] = numbers.setdefault((in_slots(job), directions), len(numbers))
    relays = [
        (relay, _batch([(in_slots(job), b"") for job in relay.jobs], terms, Order.LINE, terms.dtype))
        for relay in route.relays
    ]
    arrivals = sum(count for relay in route.relays for _, count in relay.receives)
    return _Sums(relays, arrivals, tuple(result), _batch(numbers, terms, order, dtype))


def _batch(jobs: Iterable[tuple[Job, bytes]], terms: Terms, order: Order, result: DataType) -> _Batch:
    """Job i fills slot i."""
    tables: dict[Form, list[list[int]]] = {}
    for number, (job, forward) in enumerate(jobs):
        left, right = zip(job.variants[0], job.variants[-1], strict=True)
        form = Form((len(left[0]), len(left[1])), (len(right[0]), len(right[1])), order, result, forward)
        own = NONE if job.own is None else job.own
        tables.setdefault(form, []).append([number, own, *max(left, key=len), *max(right, key=len)])
    return [(chain_sum(terms, form), np.array(table, np.int32)) for form, table in tables.items()]
