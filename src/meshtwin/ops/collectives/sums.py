"""Carrying out the plan of a reduce-scatter, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.protocol import NONE, PANEL, Backend, Format, Packed, ReducePlan
from meshtwin.ops import dense
from meshtwin.rules.collectives.orders import Chain
from meshtwin.rules.collectives.routes import Job, Relay, crosses, sum_route
from meshtwin.runtime import exchange
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.store import Slots, Store
from meshtwin.spec import Shape


def slices(backend: Backend, data: Packed, shape: Shape, dim: int, count: int) -> Packed:
    """An array in which slot s · count + j is slice j of slot s."""
    slots, panels, rows, segment = data.shape
    if dim < len(shape) - 1:
        outer, inner = math.prod(shape[:dim]), math.prod(shape[dim:-1]) // count
        parts = data.reshape(slots, panels, outer, count, inner, segment).permute(0, 3, 1, 2, 4, 5)
        return parts.reshape(slots * count, panels, rows // count, segment)
    if shape[-1] % (count * PANEL) == 0:
        return data.reshape(slots * count, panels // count, rows, segment)
    values = dense.values(backend, data, (rows, shape[-1])).unflatten(2, (count, -1))
    return dense.packed(backend, values.transpose(1, 2).flatten(0, 1), segment)


def sum_slices(
    op: str,
    backend: Backend,
    target: Store,
    pool: Packed,
    slots: Slots,
    mesh: MeshDevice,
    lines: tuple[Chain, ...],
    ring: bool,
    wide: bool,
    matrix_rows: int,
) -> None:
    fabric, filled = mesh.fabric, pool.shape[0]
    sums = _sums(lines, ring, mesh.owners, fabric.rank, slots, filled, wide, max(matrix_rows, 1))
    if fabric.size > 1 and crosses(lines, mesh.owners):
        fabric.agree()
        own, pool = pool, pool.new_empty(filled + sums.arrivals, *pool.shape[1:])
        pool[:filled] = own
    for relay, plan in sums.relays:
        partial = backend.empty(len(relay.jobs), pool.shape[1], pool.shape[2], Format(pool.shape[3]))
        backend.reduce(partial, pool, plan)
        exchange.swap(fabric, op, exchange.runs(partial, relay.sends), exchange.runs(pool[filled:], relay.receives))
        filled += sum(count for _, count in relay.receives)
    backend.reduce(target.claim(backend, sums.slots, len(sums.plan.own)), pool, sums.plan)


class _Sums(NamedTuple):
    relays: list[tuple[Relay, ReducePlan]]
    arrivals: int  # partial sums from other ranks
    slots: Slots
    plan: ReducePlan


@lru_cache(maxsize=1024)
def _sums(
    lines: tuple[Chain, ...],
    ring: bool,
    owners: tuple[int, ...],
    rank: int,
    slots: Slots,
    pool_size: int,
    wide: bool,
    matrix_rows: int,
) -> _Sums:
    """The route with its terms as slots of the pool. Devices whose sums have the same terms share a slot."""
    route, size = sum_route(lines, ring, owners, rank), len(lines[0])

    def slot_of(term: int) -> int:
        device, slice_ = divmod(term, size)
        return slots[device] * size + slice_ if device < len(slots) else pool_size + term - len(slots) * size

    def in_slots(job: Job) -> Job:
        variants = tuple((tuple(map(slot_of, left)), tuple(map(slot_of, right))) for left, right in job.variants)
        return Job(variants, None if job.own is None else slot_of(job.own))

    def plan(jobs: Sequence[Job]) -> ReducePlan:
        chains = np.full((len(jobs), 2 if ring else 1, 2, size + 1), NONE, dtype=np.int32)
        for index, job in enumerate(jobs):
            for variant, sides in enumerate(job.variants):
                for side, chain in enumerate(sides):
                    chains[index, variant, side, : len(chain)] = chain
        own = np.array([NONE if job.own is None else job.own for job in jobs], dtype=np.int32)
        return ReducePlan(chains, own, wide, matrix_rows)

    numbers: dict[Job, int] = {}
    result = [NONE] * len(slots)
    for device, job in route.results:
        result[device] = numbers.setdefault(in_slots(job), len(numbers))
    relays = [(relay, plan([in_slots(job) for job in relay.jobs])) for relay in route.relays]
    arrivals = sum(count for relay in route.relays for _, count in relay.receives)
    return _Sums(relays, arrivals, tuple(result), plan(list(numbers)))
