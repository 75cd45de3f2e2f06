"""The values of a tensor: one packed array, and which of its slots each device uses."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from meshtwin.backends.dry import DRY, NOWHERE, is_blank
from meshtwin.backends.formats import Geometry, Packed, as_torch
from meshtwin.backends.protocol import HOST, NONE, Indices, Memory
from meshtwin.runtime.alive import Alive, joined
from meshtwin.runtime.padding import UNKNOWN, ZEROS, recut, rewrap
from meshtwin.runtime.source import warn
from meshtwin.spec import UnverifiedWarning

Slots: TypeAlias = tuple[int, ...]  # per device of the mesh: a slot, or NONE
Devices: TypeAlias = tuple[int, ...]  # indices into the mesh, row by row


class Jobs(NamedTuple):
    """The distinct combinations of operand slots. Job i fills slot i of the result."""

    slots: Slots  # of the result
    size: int  # how many jobs
    table: Indices  # [jobs, operands]

    def of(self, operand: int) -> Slots:
        """An operand's slots, for only the devices that have a job."""
        column = [*self.table[:, operand].tolist(), NONE]
        return tuple(column[job] for job in self.slots)


@lru_cache(maxsize=4096)
def jobs(devices: Devices, *operands: Slots) -> Jobs:
    """The work of `devices`, numbered by first appearance. A device where an operand has no slot has none."""
    numbers: dict[tuple[int, ...], int] = {}
    slots = [NONE] * len(operands[0])
    for device in devices:
        job = tuple(operand[device] for operand in operands)
        if NONE not in job:
            slots[device] = numbers.setdefault(job, len(numbers))
    return Jobs(tuple(slots), len(numbers), np.array(list(numbers), dtype=np.int32).reshape(-1, len(operands)))


@lru_cache(maxsize=1024)
def replicas(devices: Devices, owners: tuple[int, ...], rank: int) -> Slots:
    """Slot 0 for each of `devices` that `rank` owns."""
    covered = set(devices)
    return tuple(0 if device in covered and owner == rank else NONE for device, owner in enumerate(owners))


@lru_cache(maxsize=4096)
def _distinct(slots: Slots) -> tuple[Slots, Indices]:
    """The same slots, numbered without gaps, and the old number of each."""
    work = jobs(tuple(range(len(slots))), slots)
    return work.slots, work.table[:, 0].copy()


def copy_of(memory: Memory, array: Packed, picks: Indices, geometry: Geometry) -> Packed:
    memory.copy(copy := memory.empty(len(picks), geometry._replace(rows=array.shape[2])), array, picks)
    return copy


class Store:
    """`owners` gives each device's rank, or is None if every rank holds everything.

    `data` and `slots` exist from the first `claim` or `assign` on. `padding` holds the padding rows in the same slots:
    an array, ZEROS, or None if no rule gives them. `overhang` holds the rest of its shards, or is None.

    A copy that changes no value shares the array until either side is written. A store that a trace has *pinned*
    shares with none, so that it keeps its array.

    Views that hide or show rows, or change their width, have a store each. These are *peers*: after a write to one,
    the others are *stale*, and take their values from it when they are next read.
    """

    __slots__ = (
        "__weakref__",
        "_sharers",
        "_whole",
        "data",
        "device",
        "geometry",
        "newer",
        "overhang",
        "owners",
        "padding",
        "peers",
        "pins",
        "slots",
    )

    newer: Store | None  # among peers, the one that was written last, if this one is stale

    def __init__(self, geometry: Geometry, owners: tuple[int, ...] | None = None) -> None:
        self.geometry, self.owners, self.pins = geometry, owners, 0
        self.data: Packed = None
        self.device: torch.device | None = None  # where `data` lies, unless it is stale
        self.slots: Slots = ()
        self.padding: Packed | None = None
        self.overhang: Packed | None = None
        self._sharers: Alive | None = None
        self._whole: Packed = None  # of which a shared `data` may be a view. A trace lends it again once none holds it
        self.peers: weakref.WeakKeyDictionary[Store, int] | None = None  # each with its ragged height

    def claim(self, memory: Memory, slots: Slots, size: int, operands: Sequence[Store] = ()) -> Packed:
        """The array of `size` slots into which an op writes its result, for the devices that `slots` names.

        It is the store's own array wherever that is safe. Take the `data` and `slots` of the `operands` first: if this
        store is one of them, it may be given a new array.
        """
        if self.data is None and self.peers is None:
            self.data = data = memory.empty(size, self.geometry)
            self.slots, self.device = slots, memory.device
            return data
        if self._holds_others(slots):
            return self._claim_part(memory, slots, size)
        stays = self._is_private(memory) and len(self.data) == size and (self.slots == slots or self not in operands)
        return self.take(self.data if stays else memory.empty(size, self.geometry), slots)

    def edit(self, memory: Memory, slots: Slots, picks: Indices) -> Packed:
        """The array, with its values, for an op that writes a part of them. Slot i is to hold what `picks[i]` did.

        It is copied only if another store shares it, or if the slots change.
        """
        stays = slots == self.slots and self._is_private(memory)
        return self.take(self.data if stays else copy_of(memory, self.data, picks, self.geometry), slots)

    def take(self, data: Packed, slots: Slots, padding: Packed | None = None) -> Packed:
        """Hold this array from now on, as the newest among the peers."""
        if data is not self.data:
            self._leave_sharers()
        self.data, self.slots, self.padding, self.overhang = data, slots, padding, None
        self.device = HOST if type(data) is np.ndarray or data.is_cpu else data.device
        if self.peers is not None:
            for each in self.peers:
                if each is not self:
                    each.newer, each.device, each.overhang = self, None, None
            self.newer = None
        return data

    def clear(self, memory: Memory, slots: Slots) -> None:
        """Zeros, in one slot for the devices that `slots` names."""
        if memory is DRY:
            self.go_blank(slots)
            return
        self.claim(memory, slots, int(max(slots) != NONE))[...] = 0
        self.pad(ZEROS, slots)

    def go_blank(self, slots: Sequence[int], like: Packed | None = None) -> Packed | None:
        """A dry run's write. Values from an ordinary run stay, and then the answer is None, and not the new array."""
        newest = (self.peers is not None and self.newer) or self
        if newest.data is not None and not is_blank(newest.data):
            return None
        held = tuple(min(max(pair), 0) for pair in zip(slots, newest.slots or slots, strict=True))
        return self.take(like if is_blank(like) else DRY.empty(1, self.geometry), held, ZEROS)

    def pad(self, padding: Packed | None, slots: Slots) -> None:
        """Follows a `claim` of `slots`. If that left devices out, the rows stay unknown."""
        if slots == self.slots:
            self.padding = padding

    def assign(self, memory: Memory, source: Store, slots: Slots, view: Packed | None = None) -> None:
        """Give each device that `slots` names the values in that slot of `source`, or of this `view` of its array."""
        if memory is DRY:
            self.go_blank(slots, source.data)
            return
        if source.device is not memory.device:
            source.bring(memory)
        padding = source.padding if view is None or source.padding is ZEROS else None
        if self.pins or source.pins or self._holds_others(slots):
            data, (slots, picks) = source.data if view is None else view, _distinct(slots)
            if padding is not None and padding is not ZEROS:
                padding = copy_of(memory, source.padding, picks, self.geometry)
            memory.copy(self.claim(memory, slots, len(picks), [source]), data, picks)
            self.pad(padding, slots)
        elif source is not self:
            whole = source.data if source._whole is None else source._whole
            self._leave_sharers()
            self.take(source.data if view is None else view, slots, padding)
            self._sharers = source._sharers = joined(source._sharers, source, self)
            self._whole = whole

    def bring(self, memory: Memory) -> None:
        """Make the arrays current, and move them to where a back end computes."""
        if memory is DRY:
            self.slots = ((self.peers is not None and self.newer) or self).slots
            return
        if self.peers is not None and self.newer is not None:
            self._refresh(memory, self.peers, self.newer)
        elif self.device == NOWHERE:
            warn("a tensor that a dry run made is used outside it. It has no values, and counts as zeros")
            self.clear(memory, self.slots)
        elif self.device != memory.device:
            data, padding = as_torch(self.data).to(memory.device), self.padding  # which may run out of memory
            if padding is not None and padding is not ZEROS:
                padding = as_torch(padding).to(memory.device)
            overhang = None if self.overhang is None else as_torch(self.overhang).to(memory.device)
            self._leave_sharers()
            self.data, self.padding, self.overhang = data, padding, overhang
        self.device = memory.device

    def peer(self, height: int, geometry: Geometry, peer_height: int) -> Store:
        """A new store for the same tiles. The heights are those of `cut_of`: this store's, and the new one's."""
        if self.peers is None:
            self.peers, self.newer = weakref.WeakKeyDictionary({self: height}), None
        peer = Store(geometry, self.owners)
        peer.peers, self.peers[peer] = self.peers, peer_height
        peer.slots, peer.newer = self.slots, self.newer or self
        return peer

    def drop(self) -> None:
        """Give up the values, with those of the peers."""
        for each in list(self.peers or (self,)):
            each._leave_sharers()
            each.data = each.padding = each.overhang = each.newer = None
            each.slots = ()

    def _refresh(self, memory: Memory, heights: weakref.WeakKeyDictionary[Store, int], newer: Store) -> None:
        newer.bring(memory)
        unknown, size = heights[newer] > 0 and newer.padding is None, len(newer.data)
        if unknown and self.geometry.rows > newer.geometry.rows:
            warn(UNKNOWN, UnverifiedWarning)
        data = self.data if self._is_private(memory) and len(self.data) == size else memory.empty(size, self.geometry)
        if heights[self] < 0:
            rewrap(memory, newer.data, data)
            padding = ZEROS
        else:
            padding = recut(
                memory, self.geometry.format, newer.data, newer.padding, heights[newer], data, heights[self]
            )
        if data is not self.data:
            self._leave_sharers()
        self.data, self.padding, self.slots, self.newer = data, None if unknown else padding, newer.slots, None

    def _holds_others(self, slots: Slots) -> bool:
        own = ((self.peers is not None and self.newer) or self).slots
        return NONE in slots and any(new == NONE != old for new, old in zip(slots, own, strict=False))

    def _is_private(self, memory: Memory) -> bool:
        if (data := self.data) is None or (self._sharers is not None and len(self._sharers) > 1):
            return False
        if type(data) is np.ndarray:
            return memory.device == HOST
        if data.is_inference() and not torch.is_inference_mode_enabled():
            return False  # PyTorch would refuse the write
        return data.device == memory.device

    def _leave_sharers(self) -> None:
        if self._sharers is not None:
            self._sharers.discard(weakref.ref(self))
            self._sharers = self._whole = None

    def _claim_part(self, memory: Memory, slots: Slots, size: int) -> Packed:
        """Devices that the op leaves out keep their values, in slots after the op's own."""
        self.bring(memory)
        kept, picks = _distinct(tuple(old if new == NONE else NONE for new, old in zip(slots, self.slots, strict=True)))
        data = memory.empty(size + len(picks), self.geometry)
        memory.copy(data[size:], self.data, picks)
        return self.take(data, tuple(new if old == NONE else size + old for new, old in zip(slots, kept, strict=True)))[
            :size
        ]
