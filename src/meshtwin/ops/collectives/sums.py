"""Carrying out the plan of a reduce-scatter, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL, Geometry, Packed, as_torch
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import NONE, Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops.dense import every
from meshtwin.programs.chains import Form, Terms, chain_sum
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.rules.collectives.orders import Chain
from meshtwin.rules.collectives.routes import Job, Relay, crosses, sum_route
from meshtwin.rules.collectives.verdicts import Transfer
from meshtwin.runtime import exchange
from meshtwin.runtime.calls import Operand
from meshtwin.runtime.store import Slots, Store

_Batch = list[tuple[Program, Indices]]  # sums, grouped by their form


def slicer(x: Operand, plan: Transfer) -> Callable[[Backend, Packed], Packed]:
    """What makes an array in which slot s · count + j is slice j of slot s."""
    count, dim, part, format = plan.way.size, plan.dim, plan.output.shape, x.format
    geometry = Geometry.of(part, format)

    def of_rows(_: Backend, data: Packed) -> Packed:
        sizes = math.prod(part[:dim]), count, math.prod(part[dim:-1]), format.segment_bytes
        parts = as_torch(data).reshape(*data.shape[:2], *sizes).permute(0, 3, 1, 2, 4, 5)
        return parts.reshape(geometry.shape(len(data) * count))

    if dim < len(part) - 1:
        return of_rows
    if part[-1] % PANEL == 0:
        return lambda _, data: data.reshape(geometry.shape(len(data) * count))
    whole = Stored(Array(x.shape, format, 0))
    values = (whole.window(-1, j * part[-1], part[-1]).padded(-1, 0) for j in range(count))
    writes = (
        Write(Stored(Array(part, format, 1, Affine(j))), pack(value, format) if format.block_bits else value)
        for j, value in enumerate(values)
    )
    program = lower(writes, arrays=2)

    def of_columns(backend: Backend, data: Packed) -> Packed:
        pool = backend.empty(len(data) * count, geometry)
        backend.run(program, (data, pool), every(len(pool)).reshape(-1, count))
        return pool

    return of_columns


def sum_slices(
    op: str,
    backend: Backend,
    fabric: Fabric,
    target: Store,
    pool: Packed,
    slots: Slots,
    owners: tuple[int, ...],
    lines: tuple[Chain, ...],
    ring: bool,
    terms: Terms,
) -> None:
    filled = len(pool)
    sums = _sums(lines, ring, owners, fabric.rank, slots, filled, terms)
    if fabric.size > 1 and crosses(lines, owners):
        fabric.agree()
        own, pool = as_torch(pool), as_torch(backend.empty(filled + sums.arrivals, target.geometry))
        pool[:filled] = own
    for relay, batch in sums.relays:
        partial = as_torch(backend.empty(len(relay.jobs), target.geometry))
        _run(backend, batch, pool, partial)
        exchange.swap(fabric, op, exchange.runs(partial, relay.sends), exchange.runs(pool[filled:], relay.receives))
        filled += sum(count for _, count in relay.receives)
    _run(backend, sums.last, pool, target.claim(backend, sums.slots, max(sums.slots) + 1))


def _run(backend: Backend, batch: _Batch, pool: Packed, out: Packed) -> None:
    for program, table in batch:
        backend.run(program, (pool, out), table)


class _Sums(NamedTuple):
    relays: list[tuple[Relay, _Batch]]
    arrivals: int  # partial sums from other ranks
    slots: Slots
    last: _Batch


@lru_cache(maxsize=1024)
def _sums(
    lines: tuple[Chain, ...], ring: bool, owners: tuple[int, ...], rank: int, slots: Slots, pool_size: int, terms: Terms
) -> _Sums:
    """The route with its terms as slots of the pool. Devices whose sums have the same terms share a slot."""
    route, size = sum_route(lines, ring, owners, rank), len(lines[0])

    def slot_of(term: int) -> int:
        device, slice_ = divmod(term, size)
        return slots[device] * size + slice_ if device < len(slots) else pool_size + term - len(slots) * size

    def in_slots(job: Job) -> Job:
        variants = tuple((tuple(map(slot_of, left)), tuple(map(slot_of, right))) for left, right in job.variants)
        return Job(variants, None if job.own is None else slot_of(job.own))

    numbers: dict[Job, int] = {}
    result = [NONE] * len(slots)
    for device, job in route.results:
        result[device] = numbers.setdefault(in_slots(job), len(numbers))
    relays = [(relay, _batch([in_slots(job) for job in relay.jobs], terms)) for relay in route.relays]
    arrivals = sum(count for relay in route.relays for _, count in relay.receives)
    return _Sums(relays, arrivals, tuple(result), _batch(list(numbers), terms))


def _batch(jobs: Sequence[Job], terms: Terms) -> _Batch:
    """Job i fills slot i."""
    tables: dict[Form, list[list[int]]] = {}
    for number, job in enumerate(jobs):
        left, right = zip(job.variants[0], job.variants[-1], strict=True)
        form = Form((len(left[0]), len(left[1])), (len(right[0]), len(right[1])), job.own is not None)
        own = NONE if job.own is None else job.own
        tables.setdefault(form, []).append([number, own, *max(left, key=len), *max(right, key=len)])
    return [(chain_sum(terms, form), np.array(table, np.int32)) for form, table in tables.items()]
