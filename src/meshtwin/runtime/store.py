"""The values of a tensor: one packed array, and which of its slots each device uses."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from meshtwin.backends.formats import Geometry, Packed, as_numpy, as_torch
from meshtwin.backends.protocol import HOST, NONE, Backend, Indices
from meshtwin.backends.recorder import perform
from meshtwin.runtime.alive import Alive, joined
from meshtwin.runtime.padding import UNKNOWN, ZEROS, recut
from meshtwin.runtime.source import warn
from meshtwin.spec import UnverifiedWarning

Slots: TypeAlias = tuple[int, ...]  # per device of the mesh: a slot, or NONE
Devices: TypeAlias = tuple[int, ...]  # indices into the mesh, row by row
STATE = operator.attrgetter("data", "slots", "padding", "device", "_peers")  # all that an op's work asks of a Store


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
def _parted(own: Slots, slots: Slots) -> tuple[Jobs, Slots | None, Slots]:
    """A store's slots, split so that each has one job or none. With each job's slot: as it is, if none is split, and
    as it will be.
    """
    parts = jobs(tuple(range(len(own))), own, tuple(job + 1 for job in slots))
    devices = [slots.index(job) for job in range(max(slots) + 1)]
    is_split = parts.size > len(set(own) - {NONE})
    return parts, None if is_split else tuple(own[each] for each in devices), tuple(parts.slots[d] for d in devices)


class Store:
    """Ops close over stores, not over their arrays or slots, so that a replayed trace sees the values of the day.

    `owners` gives each device's rank, or is None if every rank holds everything.
    `data` and `slots` exist from the first `claim` or `share` on. `padding` holds the padding rows in the same slots:
    an array that is never written again, ZEROS, or None if no rule gives them.

    Views that hide or show rows have a store each. These are *peers*: after a write to one, the others are *stale*,
    and take their values from it when they are next read.
    """

    __slots__ = (
        "__weakref__",
        "_peers",
        "_sharers",
        "data",
        "device",
        "geometry",
        "newer",
        "owners",
        "padding",
        "slots",
    )
    data: Packed
    device: torch.device | None  # where `data` lies, unless it is stale
    newer: Store | None  # among peers, the one that was written last, if this one is stale

    def __init__(self, geometry: Geometry, owners: tuple[int, ...] | None = None) -> None:
        self.geometry, self.owners = geometry, owners
        self.slots: Slots = ()
        self.padding: Packed | None = None
        self._sharers: Alive | None = None
        self._peers: weakref.WeakKeyDictionary[Store, int] | None = None  # each with its ragged height

    def claim(self, backend: Backend, slots: Slots, size: int, operands: Sequence[Store] = ()) -> Packed:
        """The array of `size` slots into which an op writes its result, for the devices that `slots` names.

        Only `edit` also writes a store. It is the store's own array wherever that is safe. Take the `data` and
        `slots` of the `operands` first: if this store is one of them, it may be given a new array.
        """
        if self._peers is not None:
            self._outdate_peers(slots)
        before = self.slots
        if before:
            self.padding = None
            if before != slots and self._holds_others(slots):
                return self._claim_part(backend, slots, size)
            if self._is_private(backend) and self.data.shape[0] == size and (before == slots or self not in operands):
                self.slots = slots
                return self.data
            self._leave_sharers()
        self.data = data = backend.empty(size, self.geometry)
        self.slots, self.device = slots, backend.device
        return data

    def edit(self, backend: Backend, slots: Slots) -> tuple[Packed, Slots]:
        """The contiguous array, with its values, for an op that writes a part of them; and the slot of each job.

        `slots` gives each device's job, from `jobs` with this store among the operands. The array is copied only if
        another store shares it, or if devices that shared a slot have different jobs.
        """
        self.bring(backend)
        if self._peers is not None:
            self._outdate_peers(slots)
        self.padding = None
        parts, in_place, in_copy = _parted(self.slots, slots)
        if in_place is not None and self._is_private(backend):
            return self.data, in_place
        before, self.data = as_torch(self.data), backend.empty(parts.size, self.geometry)
        for place, slot in zip(as_torch(self.data), parts.table[:, 0].tolist(), strict=True):
            perform(backend, partial(place.copy_, before[slot]))
        self._leave_sharers()
        self.slots = parts.slots
        return self.data, in_copy

    def places(self, slots: Slots) -> Slots:
        """The slot that `edit` would give each job."""
        _, in_place, in_copy = _parted(self.slots, slots)
        return in_copy if in_place is None else in_place

    def clear(self, backend: Backend, slots: Slots) -> None:
        """Zeros, in one slot for the devices that `slots` names."""
        self.claim(backend, slots, int(max(slots) != NONE))[...] = 0
        self.pad(ZEROS, slots)

    def pad(self, padding: Packed | None, slots: Slots) -> None:
        """Follows a `claim` of `slots`. If that left devices out, the rows stay unknown."""
        if slots == self.slots:
            self.padding = padding

    def share(self, source: Store, slots: Slots, data: Packed | None = None) -> None:
        """Take the array of `source`, or the view of it in `data`, until either store is written."""
        if self._peers is not None:
            self._outdate_peers(slots)
        self.data, self.padding = (source.data, source.padding) if data is None else (data, ZEROS)
        self.slots = slots
        self.device = self.data.device if isinstance(self.data, torch.Tensor) and self.data.is_cuda else HOST
        if source is self:
            return
        self._leave_sharers()
        self._sharers = source._sharers = joined(source._sharers, source, self)

    def assign(self, backend: Backend, source: Store, slots: Slots) -> None:
        """Give each device that `slots` names the values in that slot of `source`, by sharing if it can."""
        if self.slots and self._holds_others(slots):
            data, work = as_torch(source.data), jobs(tuple(range(len(slots))), slots)
            self.claim(backend, work.slots, work.size).copy_(data[work.table[:, 0].tolist()])
        else:
            self.share(source, slots)

    def bring(self, backend: Backend) -> None:
        """Move the arrays to where this back end computes."""
        self.refresh()
        if self.device != backend.device:
            self.data = as_torch(self.data).to(backend.device)
            if self.padding is not None and self.padding is not ZEROS:
                self.padding = as_torch(self.padding).to(backend.device)
        self.device = backend.device

    def peer(self, height: int, geometry: Geometry, peer_height: int) -> Store:
        """A new store for the same tiles. The heights are ragged heights: this store's, and the new one's."""
        if self._peers is None:
            self._peers, self.newer = weakref.WeakKeyDictionary({self: height}), None
        peer = Store(geometry, self.owners)
        peer._peers, self._peers[peer] = self._peers, peer_height
        peer.slots, peer.newer, peer.device = self.slots, self.newer or self, None
        return peer

    def refresh(self) -> None:
        """Take over the values of a newer peer."""
        if self._peers is None or (newer := self.newer) is None:
            return
        height, own_height = self._peers[newer], self._peers[self]
        unknown = height and newer.padding is None
        if unknown and self.geometry.rows > newer.geometry.rows:
            warn(UNKNOWN, UnverifiedWarning)
        self._leave_sharers()
        self.data, padding = recut(newer.data, newer.padding, height, own_height)
        self.padding, self.slots, self.device = None if unknown else padding, newer.slots, newer.device
        self.newer = None

    @property
    def has_peers(self) -> bool:
        return self._peers is not None

    @contextmanager
    def on_copies(self) -> Iterator[tuple[Packed, Packed | None, Slots]]:
        """Meanwhile it is read from copies of its arrays, which `copy_into` can bring up to date."""
        self.refresh()
        own = self.data, self.padding, self._sharers, self.device
        self.data, self._sharers, self.device = as_torch(self.data).cpu().numpy().copy(), None, HOST
        if self.padding is not None and self.padding is not ZEROS:
            self.padding = as_torch(self.padding).cpu().numpy().copy()
        try:
            yield self.data, self.padding, self.slots
        finally:
            self._leave_sharers()
            self.data, self.padding, self._sharers, self.device = own

    def fits(self, data: Packed, padding: Packed | None, slots: Slots) -> bool:
        """Whether the store still has the form of these copies."""
        if self.has_peers or self.device != HOST or self.slots != slots or self.data.shape != data.shape:
            return False
        return padding is self.padding or not any(each is None or each is ZEROS for each in (padding, self.padding))

    def copy_into(self, data: Packed, padding: Packed | None) -> None:
        data[...] = as_numpy(self.data)
        if padding is not self.padding:
            as_numpy(padding)[...] = as_numpy(self.padding)

    @staticmethod
    def shared_only(stores: Sequence[Store], among: Alive) -> bool:
        """Whether all that share an array with one of `stores` are `among` these."""
        return not [x for x in stores if x._sharers and len(x._sharers) > 1 and not x._sharers <= among]

    def drop(self) -> None:
        """Give up the values for good, with those of the peers."""
        for each in list(self._peers or (self,)):
            each._leave_sharers()
            each.data = each.padding = None

    def _outdate_peers(self, slots: Slots) -> None:
        if self._holds_others(slots):
            self.refresh()
        for each in self._peers or ():
            if each is not self:
                each.newer, each.device = self, None
        self.newer = None

    def _holds_others(self, slots: Slots) -> bool:
        return NONE in slots and any(new == NONE != old for new, old in zip(slots, self.slots, strict=True))

    def _is_private(self, backend: Backend) -> bool:
        if self._sharers is not None and len(self._sharers) > 1:
            return False
        if type(data := self.data) is np.ndarray:
            return self.device == backend.device and data.flags.c_contiguous
        if data.is_inference() and not torch.is_inference_mode_enabled():
            return False  # PyTorch would refuse the write
        return self.device == backend.device and data.is_contiguous()

    def _leave_sharers(self) -> None:
        if self._sharers is not None:
            self._sharers.discard(weakref.ref(self))
            self._sharers = None

    def _claim_part(self, backend: Backend, slots: Slots, size: int) -> torch.Tensor:
        """Devices that the op leaves out keep their values, in slots after the op's own."""
        kept = jobs(tuple(device for device, slot in enumerate(slots) if slot == NONE), self.slots)
        data = as_torch(backend.empty(size + kept.size, self.geometry))
        data[size:] = as_torch(self.data)[kept.table[:, 0].tolist()]
        self._leave_sharers()
        self.data, self.device = data, backend.device
        self.slots = tuple(new if old == NONE else size + old for new, old in zip(slots, kept.slots, strict=True))
        return data[:size]
