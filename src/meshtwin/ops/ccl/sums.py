"""Carrying out the plan of a reduce-scatter, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import Geometry, Packed, as_torch, format_of
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import NONE, Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops._define.dense import every
from meshtwin.ops.ccl.programs.chains import Form, Terms, chain_sum
from meshtwin.ops.ccl.rules.algorithms import Algorithm
from meshtwin.ops.ccl.rules.orders import Chain, Order
from meshtwin.ops.ccl.rules.routes import Job, Relay, crosses, sum_route
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.runtime import exchange
from meshtwin.runtime.calls import Operand, Work
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Slots, Store
from meshtwin.spec import DataType

_Batch = list[tuple[Program, Indices]]  # sums, grouped by their form


class _Summing(NamedTuple):
    """All that decides a reduce-scatter's sums, whatever slots its input has."""

    lines: tuple[Chain, ...]
    owners: tuple[int, ...]
    order: Order
    terms: Terms
    result: DataType


def scatter_work(op: str, x: Operand, plan: Transfer, algorithm: Algorithm) -> Work:
    first, *batch, rows, columns = (1, 1, *plan.output.shape)[-max(len(x.shape), 3) :]
    shape = first, math.prod(batch), rows, columns
    terms = Terms(plan.route.machine.chip, shape, algorithm.dtype, algorithm.fp32_dest, algorithm.workers)
    summing = _Summing(plan.route.lines, x.mesh_spec.owners, algorithm.order, terms, x.dtype)
    geometry = Geometry.of(shape, format_of(terms.dtype))
    sliced = _tile_slicer(plan, geometry) if plan.whole_tiles else _padding_slicer(x, plan, geometry)

    @repeatable
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        pool = sliced(backend, sources[0].data)
        filled = len(pool)
        sums = _sums(summing, fabric.rank, sources[0].slots, filled)
        if fabric.size > 1 and crosses(summing.lines, summing.owners):
            fabric.agree()
            own, pool = as_torch(pool), as_torch(backend.empty(filled + sums.arrivals, geometry))
            pool[:filled] = own
        for relay, leaving in sums.relays:
            partial = as_torch(backend.empty(len(relay.jobs), geometry))
            _run(backend, leaving, pool, partial)
            exchange.swap(fabric, op, exchange.runs(partial, relay.sends), exchange.runs(pool[filled:], relay.receives))
            filled += sum(count for _, count in relay.receives)
        _run(backend, sums.last, pool, targets[0].claim(backend, sums.slots, max(sums.slots) + 1))

    return work


_Slicer = Callable[[Backend, Packed], Packed]  # makes an array in which slot s · count + j is slice j of slot s


def _tile_slicer(plan: Transfer, geometry: Geometry) -> _Slicer:
    count, dim, part = plan.route.size, plan.dim, plan.output.shape
    if dim == len(part) - 1:
        return lambda _, data: data.reshape(geometry.shape(len(data) * count))
    sizes = math.prod(part[:dim]), count, math.prod(part[dim:-1]), geometry.format.segment_bytes

    def of_rows(_: Backend, data: Packed) -> Packed:
        parts = as_torch(data).reshape(*data.shape[:2], *sizes).permute(0, 3, 1, 2, 4, 5)
        return parts.reshape(geometry.shape(len(data) * count))

    return of_rows


def _padding_slicer(x: Operand, plan: Transfer, geometry: Geometry) -> _Slicer:
    """Each slice gets tiles of its own, in a format that has no blocks."""
    count, dim, part = plan.route.size, plan.dim, plan.output.shape
    whole = Stored(Array(x.shape, x.format, 0))
    values = (whole.window(dim, j * part[dim], part[dim]).padded(-1, 0) for j in range(count))
    writes = (Write(Stored(Array(part, geometry.format, 1, Affine(j))), value) for j, value in enumerate(values))
    program = lower(writes, arrays=2)

    def padded(backend: Backend, data: Packed) -> Packed:
        pool = backend.empty(len(data) * count, geometry)
        backend.run(program, (data, pool), every(len(pool)).reshape(-1, count))
        return pool

    return padded


def _run(backend: Backend, batch: _Batch, pool: Packed, out: Packed) -> None:
    for program, table in batch:
        backend.run(program, (pool, out), table)


class _Sums(NamedTuple):
    relays: list[tuple[Relay, _Batch]]
    arrivals: int  # partial sums from other ranks
    slots: Slots
    last: _Batch


@lru_cache(maxsize=1024)
def _sums(summing: _Summing, rank: int, slots: Slots, pool_size: int) -> _Sums:
    """The route with its terms as slots of the pool. Devices whose sums have the same terms share a slot."""
    lines, owners, order, terms, dtype = summing
    route, size = sum_route(lines, order, owners, rank), len(lines[0])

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
    relays = [(relay, _batch(map(in_slots, relay.jobs), terms, Order.LINE, terms.dtype)) for relay in route.relays]
    arrivals = sum(count for relay in route.relays for _, count in relay.receives)
    return _Sums(relays, arrivals, tuple(result), _batch(numbers, terms, order, dtype))


def _batch(jobs: Iterable[Job], terms: Terms, order: Order, result: DataType) -> _Batch:
    """Job i fills slot i."""
    tables: dict[Form, list[list[int]]] = {}
    for number, job in enumerate(jobs):
        left, right = zip(job.variants[0], job.variants[-1], strict=True)
        form = Form((len(left[0]), len(left[1])), (len(right[0]), len(right[1])), order, result)
        own = NONE if job.own is None else job.own
        tables.setdefault(form, []).append([number, own, *max(left, key=len), *max(right, key=len)])
    return [(chain_sum(terms, form), np.array(table, np.int32)) for form, table in tables.items()]
