"""Bringing the parts of each line together, within a process and between ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshtwin.backends.formats import PANEL, format_of
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import NONE, Indices, every
from meshtwin.ops._define.builder import ref
from meshtwin.ops.ccl.programs.copies import listed
from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.ccl.rules.orders import Chain
from meshtwin.ops.ccl.rules.routes import crosses, gather_route
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.programs import moves
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.runtime.commands import Exchange, RunCopy, RunProgram
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.results import geometry
from meshtwin.runtime.store import Slots


@dataclass(frozen=True)
class Join:
    """Each device's result is made of the parts of its line: by a program, or else by putting their bytes in a row."""

    op: str
    lines: tuple[Chain, ...]
    owners: tuple[int, ...]
    x: Ref
    out: Ref
    program: Program | None = None  # its table names the line's slots
    matrices: int | None = None  # how many runs of rows a part has, or None to join whole panels
    is_whole_call: bool = True  # from the operand to the result, which may then be a view

    def resolve(self, resolver: Resolver) -> None:
        pool, slots = pooled(resolver, self.op, self.x, self.lines, self.owners)
        size, (panels, rows, _) = len(self.lines[0]), self.x.geometry
        joins, picks = _joins(self.lines, slots, resolver.slots(self.x.number))
        is_in_order = self.is_whole_call and pool is self.x and np.array_equal(picks.reshape(-1), every(picks.size))
        if self.program is None and self.matrices is None and is_in_order:
            resolver.share(joins, (picks.size, self.out.geometry.shape(len(picks)), ...))
            return
        out = resolver.write(self.out, joins)
        if self.program is not None:  # a sum may read a whole tile's worth of copies
            resolver.issue(
                RunProgram(self.program, np.pad(picks, ((0, 0), (0, -size % PANEL)), constant_values=NONE)), pool, out
            )
        elif self.matrices is None:
            resolver.issue(RunCopy(picks.reshape(-1)), resolver.reshaped(out, (picks.size, panels, rows)), pool)
        elif self.matrices:
            runs, height = panels * self.matrices, rows // self.matrices
            parts = resolver.reshaped(pool, (resolver.size(pool), runs, height))
            for place in range(size):
                part = resolver.reshaped(out, (len(picks), runs, size, height), np.s_[:, :, place])
                resolver.issue(RunCopy(picks[:, place].copy()), part, parts)


def pooled(resolver: Resolver, op: str, x: Ref, lines: tuple[Chain, ...], owners: tuple[int, ...]) -> tuple[Ref, Slots]:
    """An array with the parts of all the lines in which this rank has a device."""
    own = resolver.slots(x.number)
    if not crosses(lines, owners):
        return x, own
    traffic, slots, held = gather_route(lines, owners, resolver.fabric.rank), list(own), resolver.size(x)
    leaving, arriving = ([device for _, devices in side for device in devices] for side in traffic)
    for slot, device in enumerate(arriving, start=held):
        slots[device] = slot
    pool, parcels = resolver.scratch(held + len(arriving), x.geometry), resolver.scratch(len(leaving), x.geometry)
    resolver.issue(RunCopy(every(held)), resolver.part(pool, 0, held), x)
    resolver.issue(RunCopy(np.array([own[device] for device in leaving], np.int32)), parcels, x)
    sends, receives = ([(peer, len(devices)) for peer, devices in side] for side in traffic)
    resolver.issue(Exchange(op, sends, receives, is_first=True), parcels, resolver.part(pool, held))
    return pool, tuple(slots)


def joined(op: str, x: Operand, plan: Transfer) -> Join:
    if plan.dim < len(x.shape) - 1:
        return _join(op, x, plan, matrices=math.prod(x.shape[: plan.dim]))
    if x.shape[-1] % PANEL == 0:
        return _join(op, x, plan)
    # The parts end inside a panel. Block floats are packed once, in their new blocks.
    parts = [Stored(Array(x.shape, x.format, 0, Affine(entry))) for entry in range(plan.route.size)]
    writes = moves.joined(Stored(Array(plan.output.shape, x.format, 1)), parts, plan.dim)
    if x.format.block_bits:
        writes = [each._replace(value=pack(each.value, x.format)) for each in writes]
    return _join(op, x, plan, program=lower(writes, arrays=2))


def joined_arrays(op: str, route: Route, owners: tuple[int, ...], x: Stored, out: Stored) -> Join:
    """A step of a call: the line's matrices `x`, side by side in whole panels, or else one below the other."""
    matrices = 1 if x.shape[-1] == out.shape[-1] else None
    return Join(op, route.lines, owners, ref(x), ref(out), matrices=matrices, is_whole_call=False)


def summed_copies(op: str, x: Operand, plan: Transfer, total: Callable[[Value], Value]) -> Join:
    """Every device stores `total(the copies of its line, along a new first dim)`."""
    place = Stored(Array(x.shape, format_of(plan.output.dtype), 1))
    write = Write(place, total(listed(plan.route.size, place.shape, x.format)))
    return _join(op, x, plan, program=lower([write], 2, plan.route.machine.chip))


def _join(op: str, x: Operand, plan: Transfer, **how: Any) -> Join:
    return Join(
        op, plan.route.lines, x.mesh_spec.owners, Ref(0, geometry(x.spec)), Ref(1, geometry(plan.output)), **how
    )


def _joins(lines: tuple[Chain, ...], pool: Slots, ours: Slots) -> tuple[Slots, Indices]:
    """The result's slots, and for each, the pool's slots along its line."""
    numbers: dict[Slots, int] = {}
    slots = [NONE] * len(ours)
    for line in lines:
        for device in line:
            if ours[device] != NONE:
                slots[device] = numbers.setdefault(tuple(pool[each] for each in line), len(numbers))
    return tuple(slots), np.array(list(numbers), np.int32).reshape(-1, len(lines[0]))
