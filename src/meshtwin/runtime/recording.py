"""One replay of a trace, kept as commands on pinned arrays, so that later replays only run those again."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from meshtwin.backends.formats import Format, Geometry, Packed
from meshtwin.backends.protocol import Backend, Indices, KernelSequence
from meshtwin.fabric import Fabric
from meshtwin.runtime.commands import Command, Inspect, RunCopy, report_later
from meshtwin.runtime.store import Store

_DATA, _SLOTS, _PADDING, _OVERHANG = map(attrgetter, ("data", "slots", "padding", "overhang"))
_SEGMENT = Format.F32.segment_bytes


class Recording:
    """While it is made, it lends the arrays. One that no store holds is lent again, so temporaries share memory.

    It stands for the trace whenever the `pinned` stores have the arrays and slots with which it began, and the
    `inputs` among them the same padding rows and overhang.
    """

    def __init__(self, backend: Backend, fabric: Fabric, pinned: Sequence[Store], inputs: Sequence[Store]) -> None:
        self.device, self._backend, self._fabric = backend.device, backend, fabric
        self._pinned, self._inputs = pinned, inputs
        self._beginning = self._state()
        self._held = [
            *map(_DATA, pinned),
            *map(_PADDING, inputs),
            *map(_OVERHANG, inputs),
        ]  # so that their ids stay theirs
        self._commands: list[tuple[Command, Sequence[Packed]]] = []
        self._free: defaultdict[int, list[Packed]] = defaultdict(list)  # by their bytes
        self._loans: list[weakref.ref[Packed]] = []
        self._inspections: list[Inspect] = []  # that are reported later
        self._findings: list[Packed] = []  # theirs, which are not lent again
        self._sequence: KernelSequence | None = None
        self._stops: dict[int, tuple[Command, Sequence[Packed]]] = {}

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        size = math.prod(shape := geometry.shape(slots))
        step = max(1 << max(size.bit_length() - 3, 0), _SEGMENT)  # there are four sizes of block to an octave
        free = self._free[room := -(-size // step) * step]
        block = free.pop() if free else self._backend.empty(1, Geometry(1, room // _SEGMENT, Format.F32)).reshape(-1)
        self._loans.append(weakref.ref(array := block[:size].reshape(shape), lambda _: free.append(block)))
        return array

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        self._backend.copy(out, source, picks)
        self.add(RunCopy(picks), (out, source))

    def add(self, command: Command, arrays: Sequence[Packed]) -> None:
        """It keeps views of its own, which do not count as holding a loan."""
        if type(command) is Inspect and self._backend.is_asynchronous:
            self._inspections.append(command)
            self._findings.append(arrays[0])
            return
        self._commands.append((command, [None if each is None else each[...] for each in arrays]))

    def end(self, outputs: Sequence[Store]) -> None:
        self._ending = [(each, each.slots, each.padding, each.overhang) for each in outputs]
        self._loans.clear()
        self._free.clear()

    def holds(self) -> bool:
        return self._state() == self._beginning

    def play(self) -> None:
        backend, fabric, first = self._backend, self._fabric, 0
        if backend.sequence is None:
            for command, arrays in self._commands:
                command.run(backend, fabric, arrays)
        else:
            sequence = self._sequence = self._sequence or self._filled(backend.sequence())
            while (stop := sequence.play(first)) is not None:
                (command, arrays), first = self._stops[stop], stop + 1
                command.run(backend, fabric, arrays)
        if self._inspections:
            report_later(fabric, self._inspections, self._findings)
        for store, slots, padding, overhang in self._ending:
            store.slots, store.padding = slots, padding
            if store.peers is not None:
                store.take(store.data, slots, padding)
            store.overhang = overhang

    def _filled(self, sequence: KernelSequence) -> KernelSequence:
        for command, arrays in self._commands:
            if getattr(command, "on_host", False):
                self._stops[sequence.add_stop(arrays[0] if isinstance(command, Inspect) else None)] = command, arrays
            else:
                command.run(sequence, self._fabric, arrays)
        return sequence

    def _state(self) -> list[Any]:
        pinned, inputs = self._pinned, self._inputs
        return [*map(id, (*map(_DATA, pinned), *map(_PADDING, inputs), *map(_OVERHANG, inputs))), *map(_SLOTS, pinned)]
