"""Bringing the parts of each line together, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from meshtwin.backends.formats import PANEL, Packed, as_torch, format_of
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import NONE, Backend
from meshtwin.backends.recorder import perform
from meshtwin.fabric import Fabric, Parcel
from meshtwin.ops.ccl.programs.copies import listed
from meshtwin.ops.ccl.rules.orders import Chain
from meshtwin.ops.ccl.rules.routes import crosses, gather_route
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.programs import moves
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.runtime import exchange
from meshtwin.runtime.calls import Operand, Work
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Slots, Store
from meshtwin.spec.dtypes import whole_tiles

_Join = Callable[[Backend, Packed, torch.Tensor, torch.Tensor], None]  # into an array, the picked slots of a pool


def gather_work(op: str, x: Operand, plan: Transfer) -> Work:
    is_last = plan.dim == len(x.shape) - 1
    if is_last and x.shape[-1] % PANEL:
        return _work(op, x, plan, _join_columns(x, plan))
    return _work(op, x, plan, _join_bytes(x, plan.dim), may_share=is_last)


def copies_work(op: str, x: Operand, plan: Transfer, total: Callable[[Value], Value]) -> Work:
    """Every device stores `total(the copies of its line, along a new first dim)`."""
    size, place = plan.route.size, Stored(Array(x.shape, format_of(plan.output.dtype), 1))
    program = lower([Write(place, total(listed(size, place.shape, x.format)))], 2, plan.route.machine.chip)

    def join(backend: Backend, out: Packed, pool: torch.Tensor, picks: torch.Tensor) -> None:
        table = np.full((len(out), whole_tiles(size)), NONE, np.int32)  # a sum may read a whole tile's worth of copies
        table[:, :size] = picks.numpy().reshape(-1, size)
        backend.run(program, (pool, out), table)

    return _work(op, x, plan, join)


def _work(op: str, x: Operand, plan: Transfer, join: _Join, may_share: bool = False) -> Work:
    """With `may_share`, parts that lie one after another are the result already."""
    route, owners = plan.route, x.mesh_spec.owners

    @repeatable
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        source, target, data = sources[0], targets[0], as_torch(sources[0].data)
        pool, slots = _fetch(op, data, source.slots, route.lines, owners, fabric)
        joins = _joins(route.lines, slots, source.slots)
        if may_share and joins.in_order and pool.shape[0] == joins.size * route.size and pool.is_contiguous():
            joined = pool.view(joins.size, route.size * pool.shape[1], *pool.shape[2:])
            target.share(source if pool is data else target, joins.slots, joined)
        elif 0 not in (out := target.claim(backend, joins.slots, joins.size, sources)).shape:
            join(backend, out, pool, joins.picks)

    return work


class _Joins(NamedTuple):
    slots: Slots
    size: int
    picks: torch.Tensor  # the pool's slots, line after line
    in_order: bool  # then the pool is the result already


@lru_cache(maxsize=4096)
def _joins(lines: tuple[Chain, ...], pool: Slots, ours: Slots) -> _Joins:
    numbers: dict[Slots, int] = {}
    slots = [NONE] * len(ours)
    for line in lines:
        for device in line:
            if ours[device] != NONE:
                slots[device] = numbers.setdefault(tuple(pool[each] for each in line), len(numbers))
    picks = [slot for line in numbers for slot in line]
    return _Joins(tuple(slots), len(numbers), torch.tensor(picks, dtype=torch.int32), picks == [*range(len(picks))])


def _fetch(
    op: str, data: torch.Tensor, own: Slots, lines: tuple[Chain, ...], owners: tuple[int, ...], fabric: Fabric
) -> tuple[torch.Tensor, Slots]:
    """An array with the parts of all the lines in which this rank has a device."""
    if fabric.size == 1 or not crosses(lines, owners):
        return data, own
    fabric.agree()
    traffic, slots = gather_route(lines, owners, fabric.rank), list(own)
    arrivals = [device for _, devices in traffic.receives for device in devices]
    for slot, device in enumerate(arrivals, start=len(data)):
        slots[device] = slot
    pool = data.new_empty(len(data) + len(arrivals), *data.shape[1:])
    pool[: len(data)] = data
    sends = [Parcel(peer, data[[own[device] for device in devices]]) for peer, devices in traffic.sends]
    counts = [(peer, len(devices)) for peer, devices in traffic.receives]
    exchange.swap(fabric, op, sends, exchange.runs(pool[len(data) :], counts))
    return pool, tuple(slots)


def _join_bytes(x: Operand, dim: int) -> _Join:
    outer, is_last = math.prod(x.shape[:dim]), dim == len(x.shape) - 1

    def join(backend: Backend, out: Packed, pool: torch.Tensor, picks: torch.Tensor) -> None:
        joins, (_, panels, rows, segment), picks = len(out), pool.shape, picks.to(pool.device)
        if is_last:
            perform(backend, partial(torch.index_select, pool, 0, picks, out=as_torch(out).view(-1, *pool.shape[1:])))
            return
        places = as_torch(out).view(joins, panels, outer, -1, rows // outer, segment).permute(0, 3, 1, 2, 4, 5)
        perform(backend, lambda: places.copy_(pool.index_select(0, picks).view(places.shape)))

    return join


def _join_columns(x: Operand, plan: Transfer) -> _Join:
    """Parts that end inside a panel. Block floats are packed once, in their new blocks."""
    size, format = plan.route.size, x.format
    parts = [Stored(Array(x.shape, format, 0, Affine(entry))) for entry in range(size)]
    place = Stored(Array(plan.output.shape, format, 1))
    writes = moves.joined(place, parts, plan.dim)
    if format.block_bits:
        writes = [each._replace(value=pack(each.value, format)) for each in writes]
    program = lower(writes, arrays=2)
    return lambda backend, out, pool, picks: backend.run(program, (pool, out), np.reshape(picks.numpy(), (-1, size)))
