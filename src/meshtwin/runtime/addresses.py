"""A trace remembers addresses, as on hardware, and keeps none allocated. This works out who lies there at a replay."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import NamedTuple

from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.buffer import UNWRITTEN, Buffer
from meshtwin.runtime.overhang import MISPLACED
from meshtwin.runtime.padding import ragged_height
from meshtwin.runtime.source import Line, warn
from meshtwin.runtime.store import Store
from meshtwin.spec import HazardWarning


class Region:
    """Where one of the captured tensors lay. Its values are in `store`, and in the peers of that which ops use."""

    def __init__(self, buffer: Buffer, line: Line, is_input: bool) -> None:
        self.store, self.stores = buffer.store, {buffer.store}
        self.last_written: Store | None = None
        self.holder = weakref.ref(buffer)  # that tensor, or a later one that lies there in the same form
        self.address, self.form, self.line = buffer.address, _form(buffer), line
        self.is_input = is_input  # read before the trace writes it
        self.is_carried = is_input  # its earlier values matter: also if the trace first writes only some devices
        self.is_temporary = False  # made and freed during the capture

    def live_holder(self) -> Buffer | None:
        buffer = self.holder()
        return buffer if buffer is not None and buffer.freed_at is None else None

    def suits(self, buffer: Buffer) -> bool:
        return (self.address, self.form) == (buffer.address, _form(buffer)) and self.live_holder() in (None, buffer)


def _form(buffer: Buffer) -> object:
    """Tensors of one form read each other's bytes as the same values."""
    spec = buffer.spec
    return spec and (buffer.store.geometry, ragged_height(spec), spec.dtype, spec.layout, spec.tile, spec.memory_config)


class _Write(NamedTuple):
    line: Line
    what: str
    region: Region | None


class Addresses:
    def __init__(self) -> None:
        self.regions: dict[Store, Region] = {}
        self.arrivals: weakref.WeakSet[Buffer] = weakref.WeakSet()  # allocated or written anew since the last replay
        self.spoils: weakref.WeakKeyDictionary[Buffer, str] = weakref.WeakKeyDictionary()  # by the next replay, and how
        self.kept: dict[Region, None] = {}  # those whose values outlast a replay
        self._writes: dict[tuple[Allocator | None, int, int], _Write] = {}  # by memory, start and end, the latest last
        self._inputs: defaultdict[int, list[Region]] = defaultdict(list)  # by address

    def use(self, buffer: Buffer, store: Store, line: Line, writes: bool) -> Region:
        if (region := self.regions.get(buffer.store)) is None:
            region = self.regions[buffer.store] = Region(buffer, line, is_input=not writes)
            if region.is_input:
                self._inputs[buffer.address].append(region)
                self.kept[region] = None
        region.stores.add(store)
        if writes:
            region.last_written = store
            self.overwrite(buffer.memory, buffer.address, buffer.size, line, "a temporary", region)
        return region

    def overwrite(
        self, memory: Allocator | None, start: int, size: int, line: Line, what: str, region: Region | None = None
    ) -> None:
        if size:
            self._writes.pop((memory, start, start + size), None)
            self._writes[memory, start, start + size] = _Write(line, what, region)

    def keep_for(self, other: Addresses) -> None:
        """What another trace uses too must outlast a replay, even once its tensor has been freed."""
        self.kept |= {region: None for store, region in self.regions.items() if store in other.regions}

    def settle(self) -> dict[Region, Buffer]:
        """Ahead of a replay, find the later tensors that stand in for freed ones, and those that it will spoil."""
        while self.arrivals:
            if (buffer := self.arrivals.pop()).freed_at is None and (how := self._place(buffer)):
                self.spoils[buffer] = how
        stand_ins = {}
        for region in self.kept:
            if (holder := region.holder()) is None or holder.freed_at is not None:
                problem: str | None = (
                    "has been freed since, and none of its form lies there; keep it while the trace is in use"
                )
            else:
                problem = holder.spoiled
                if holder.store is not region.store:
                    stand_ins[region] = holder
            if problem is not None and problem is not MISPLACED and region.is_input and not region.is_temporary:
                warn(f"the op traced at {region.line} reads a tensor that {problem}", HazardWarning)
        return stand_ins

    def _place(self, buffer: Buffer) -> str | None:
        for each in self._inputs.get(buffer.address, ()):
            if each.suits(buffer):
                each.holder = weakref.ref(buffer)
        if (own := self.regions.get(buffer.store)) is not None and own.last_written is not None:
            return None
        start, end = buffer.address, buffer.address + buffer.size
        over = (
            x
            for (memory, low, high), x in reversed(self._writes.items())
            if memory is buffer.memory and low < end and start < high
        )
        if (last := next(over, None)) is None:
            return None
        line, what, region = last
        if region is not None and region.suits(buffer):
            region.holder, self.kept[region] = weakref.ref(buffer), None
            region.is_temporary &= buffer.spoiled is not UNWRITTEN  # it was allocated only to get at that address
            if not region.is_temporary:
                return None
        return (
            f"lies where the op traced at {line} puts {what}, so executing that trace overwrites it on hardware. "
            "Allocate it before the capture, or write it again after the trace"
        )
