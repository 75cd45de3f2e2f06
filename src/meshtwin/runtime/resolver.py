"""From a call's launches, which hold for any slots, to commands for the slots that its operands have now."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from meshtwin.backends.formats import Geometry, Packed
from meshtwin.backends.protocol import HOST, Backend, Indices, every
from meshtwin.fabric import Fabric
from meshtwin.runtime.commands import Command
from meshtwin.runtime.overhang import overhang_of, owner_of
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.store import Devices, Jobs, Slots, Store, jobs


class Ref(NamedTuple):
    """An array of a call, by number: the operands, then the results, then scratch. `~n` is the padding rows of n,
    and `overhang_of(n)` its overhang."""

    number: int
    geometry: Geometry
    view: tuple[int, tuple[int, ...], Any] | None = None  # so many of its slots, in this shape, and then indexed


class Launch(Protocol):
    """One piece of an op's work, as data."""

    def resolve(self, resolver: Resolver) -> None: ...


class Claim(NamedTuple):
    slots: Slots
    size: int
    picks: Indices | None = None  # for a result that keeps its values, the old slot of each new one


Issued = tuple[Command, Sequence[tuple[int | None, Any]] | None]  # with the place and view of each array, unless all


class Resolved(NamedTuple):
    """Commands on a list of arrays: the operands, `constants`, `margins`, `scratch`, and last the results."""

    claims: Sequence[Claim]
    commands: Sequence[Issued]
    only: tuple[Command, Slots, int] | None  # of the usual call: which is no more than a command and a claim
    first_commands: Sequence[Issued]  # they touch no result, so a refusal among them leaves a destination whole
    constants: Sequence[Packed]
    margins: Sequence[int]  # the numbers of the operands' padding rows and overhangs that are read
    scratch: Sequence[tuple[int, Geometry]]
    result_paddings: Sequence[tuple[int, int | None]]  # a result, and the place of its padding rows, or None for ZEROS
    result_overhangs: Sequence[tuple[int, int]]  # the same for an overhang
    still_read: Sequence[int]  # the operands that a result may not overwrite
    shared: tuple[Slots, Any] | None  # if the one result is only a view of the first operand: its slots, and the view


class Resolver:
    """What a launch may ask and do. It alone knows slots, and whether padding rows and overhangs are known."""

    def __init__(
        self,
        devices: Devices,
        results: int,
        ragged: Sequence[int],
        backend: Backend,
        fabric: Fabric,
        sources: Sequence[Store],
    ) -> None:
        self.devices, self.backend, self.fabric = devices, backend, fabric
        self.operands, self._results = range(len(sources)), range(len(sources), len(sources) + results)
        self._slots = {number: each.slots for number, each in enumerate(sources)}
        self._present = tuple(min(slot, 0) for slot in sources[0].slots)
        self._margins = {~n: each.padding if n in ragged else ZEROS for n, each in enumerate(sources)}
        self._margins |= {overhang_of(n): each.overhang for n, each in enumerate(sources)}
        self._claims: dict[int, Claim] = {}
        self._scratch: dict[int, tuple[int, Geometry]] = {}
        self._aliases: dict[int, Ref] = {}
        self._constants: dict[int, Packed] = {}
        self.padded: set[int] = set()  # the results whose padding rows are known: zeros, unless a launch wrote them
        self._commands: list[tuple[Command, Sequence[Ref | None]]] = []
        self._first_write: int | None = None
        self._still_read: set[int] = set()
        self._shared: tuple[Slots, Any] | None = None
        self._numbers = itertools.count(1 << 16)
        self._rows: Mapping[int, slice] = {}

    def slots(self, number: int) -> Slots:
        return self._slots[owner_of(number)]

    def size(self, ref: Ref) -> int:
        """The slots of an array that are in use."""
        return self._scratch[ref.number][0] if ref.number in self._scratch else max(self.slots(ref.number)) + 1

    def jobs(self, *numbers: int) -> Jobs:
        """The distinct combinations of these arrays' slots, on this rank's devices."""
        work = jobs(self.devices, self._present, *map(self.slots, numbers))
        return work._replace(table=np.ascontiguousarray(work.table[:, 1:]))

    def write(self, ref: Ref, slots: Slots) -> Ref:
        """Give a result or a scratch array these slots."""
        if ref.number >= 0:
            self._slots[ref.number] = slots
        if ref.number in self._results:
            self._claims[ref.number] = Claim(slots, max(slots) + 1)
        else:
            self._scratch[ref.number] = max(slots) + 1, ref.geometry
        return ref

    def edit(self, result: Ref, operand: int, work: Jobs) -> Indices:
        """A result that is this operand, of which the jobs write a part. Returns the slot of each job.

        Devices that shared a slot get one each if their jobs differ.
        """
        own = self.slots(operand)
        parts = jobs(tuple(range(len(own))), own, tuple(job + 1 for job in work.slots))
        is_split = parts.size > len({slot for slot in own if slot >= 0})
        slots, picks = (parts.slots, parts.table[:, 0].copy()) if is_split else (own, every(max(own) + 1))
        self._slots[result.number], self._claims[result.number] = slots, Claim(slots, len(picks), picks)
        return np.array([slots[work.slots.index(job)] for job in range(work.size)], np.int32)

    def share(self, slots: Slots, view: Any = None) -> None:
        self._shared = slots, view

    def scratch(self, size: int, geometry: Geometry) -> Ref:
        """An array whose slots belong to no device."""
        self._scratch[number := next(self._numbers)] = size, geometry
        return Ref(number, geometry)

    def alias(self, ref: Ref, of: Ref, slots: Slots) -> None:
        """Let `ref` stand for another array, of which the devices read these slots."""
        self._aliases[ref.number], self._slots[ref.number] = of, slots

    def constant(self, ref: Ref, array: np.ndarray, slots: Slots | None = None) -> None:
        """Without `slots`, every device has the array's only one."""
        self._constants[ref.number] = (
            array if self.backend.device == HOST else torch.tensor(array).to(self.backend.device)
        )
        if ref.number >= 0:
            self._slots[ref.number] = slots or self._present

    def reshaped(self, ref: Ref, shape: Sequence[int], index: Any = ...) -> Ref:
        """The same bytes in another shape, to which the segment's size is added, and then indexed."""
        size = self.size(ref) if ref.view is None else ref.view[0]
        return ref._replace(view=(size, (*shape, ref.geometry.format.segment_bytes), index))

    def part(self, ref: Ref, start: int, stop: int | None = None) -> Ref:
        """Some of its slots. Those from 0 on can be reshaped."""
        stop = self.size(ref) if stop is None else stop
        return ref._replace(view=(stop, ref.geometry.shape(stop), slice(start, None)))

    @contextmanager
    def narrowed(self, rows: Mapping[int, slice]) -> Iterator[None]:
        """The commands that are issued inside see only these rows of the arrays with these numbers."""
        self._rows = rows
        yield
        self._rows = {}

    def _narrow(self, ref: Ref | None) -> Ref | None:
        if ref is None or ref.number not in self._rows:
            return ref
        return self.reshaped(ref, (self.size(ref), *ref.geometry[:2]), np.s_[:, :, self._rows[ref.number]])

    def padding_of(self, operand: int) -> Packed | None:
        return self._margins[~operand]

    def knows_overhang(self, operand: int) -> bool:
        return self._margins[overhang_of(operand)] is not None

    def issue(self, command: Command, *arrays: Ref | None, in_place: bool = False) -> None:
        """With `in_place`, the command reads no element of an operand after it has written that of a result."""
        if any(each is not None and each.number in self._aliases for each in arrays):
            arrays, in_place = tuple(each and self._aliases.get(each.number, each) for each in arrays), False
        numbers = {each.number for each in arrays if each is not None}
        is_first_write = self._first_write is None and not numbers.isdisjoint(self._results)
        if is_first_write:
            self._first_write = len(self._commands)
        if self._first_write is not None and not (is_first_write and in_place):
            self._still_read |= numbers.intersection(self.operands)
        for each in arrays:
            if each is not None and each.number in self._margins and not _is_array(self._margins[each.number]):
                self.constant(each, np.empty(each.geometry._replace(rows=0).shape(0), np.uint8))  # it reads as zeros
        self._commands.append((command, tuple(map(self._narrow, arrays))))

    def finish(self, has_destination: bool) -> Resolved:
        used = {each.number for _, arrays in self._commands for each in arrays if each is not None}
        margins = [number for number in self._margins if number in used and number not in self._constants]
        order = [*self.operands, *self._constants, *margins, *self._scratch, *self._results]
        places = {number: place for place, number in enumerate(order)}
        commands: list[Issued] = []
        for command, arrays in self._commands:
            taken = [(None, None) if each is None else (places[each.number], each.view) for each in arrays]
            commands.append((command, None if taken == [(place, None) for place in range(len(order))] else taken))
        unwritten, first = self.jobs(*self.operands), self._first_write or 0
        claims = [self._claims.get(number, Claim(unwritten.slots, unwritten.size)) for number in self._results]
        result_paddings = [(n - len(self.operands), places.get(~n)) for n in self._results if n in self.padded]
        overhangs = [(n - len(self.operands), places[at]) for n in self._results if (at := overhang_of(n)) in places]
        extras = commands[:first], [*self._constants.values()], margins, [*self._scratch.values()]
        still_read = sorted(self._still_read) if has_destination else []
        is_usual = len(claims) == len(commands) == 1 and claims[0].picks is commands[0][1] is None
        is_usual = is_usual and not (any(extras) or result_paddings or still_read or self._shared)
        only = (commands[0][0], claims[0].slots, claims[0].size) if is_usual else None
        return Resolved(claims, commands[first:], only, *extras, result_paddings, overhangs, still_read, self._shared)


def _is_array(padding: Packed | None) -> bool:
    return padding is not None and padding is not ZEROS
