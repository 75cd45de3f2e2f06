"""The values of a tensor: one packed array, and which of its slots each device uses."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from meshtwin.backends.formats import Geometry, Packed, as_torch
from meshtwin.backends.protocol import HOST, NONE, Backend, Indices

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


class Store:
    """Ops close over stores, not over their arrays or slots, so that a replayed trace sees the values of the day.

    `owners` gives each device's rank, or is None if every rank holds everything.
    `data` and `slots` exist from the first `claim` or `share` on.
    """

    __slots__ = ("__weakref__", "_sharers", "data", "device", "geometry", "owners", "slots")
    data: Packed
    device: torch.device  # where `data` lies

    def __init__(self, geometry: Geometry, owners: tuple[int, ...] | None = None) -> None:
        self.geometry, self.owners = geometry, owners
        self.slots: Slots = ()
        self._sharers: list[weakref.ref[Store]] | None = None

    def claim(self, backend: Backend, slots: Slots, size: int, operands: Sequence[Store] = ()) -> Packed:
        """The array of `size` slots into which an op writes its result, for the devices that `slots` names.

        This is the one way to write a store. It is the store's own array wherever that is safe. Take the `data` and
        `slots` of the `operands` first: if this store is one of them, it may be given a new array.
        """
        before = self.slots
        if before:
            if before != slots and self._holds_others(slots):
                return self._claim_part(backend, slots, size)
            if self.data.shape[0] == size and (before == slots or self not in operands) and self._is_private(backend):
                self.slots = slots
                return self.data
            self._leave_sharers()
        self.data = data = backend.empty(size, self.geometry)
        self.slots, self.device = slots, backend.device
        return data

    def clear(self, backend: Backend, slots: Slots) -> None:
        """Zeros, in one slot for the devices that `slots` names."""
        self.claim(backend, slots, int(max(slots) != NONE))[...] = 0

    def share(self, source: Store, slots: Slots, data: Packed | None = None) -> None:
        """Take the array of `source`, or the view of it in `data`, until either store is written."""
        self.data, self.slots = source.data if data is None else data, slots
        self.device = self.data.device if isinstance(self.data, torch.Tensor) and self.data.is_cuda else HOST
        if source is self:
            return
        self._leave_sharers()
        sharers = source._sharers
        if sharers is None:
            sharers = source._sharers = [weakref.ref(source)]
        else:
            sharers[:] = [each for each in sharers if each() is not None]
        sharers.append(weakref.ref(self))
        self._sharers = sharers

    def assign(self, backend: Backend, source: Store, slots: Slots) -> None:
        """Give each device that `slots` names the values in that slot of `source`, by sharing if it can."""
        if self.slots and self._holds_others(slots):
            data, work = as_torch(source.data), jobs(tuple(range(len(slots))), slots)
            self._claim_part(backend, work.slots, work.size).copy_(data[work.table[:, 0].tolist()])
        else:
            self.share(source, slots)

    def bring(self, backend: Backend) -> None:
        """Move the array to where this back end computes."""
        if self.device != backend.device:
            self.data = as_torch(self.data).to(backend.device)
        self.device = backend.device

    def _holds_others(self, slots: Slots) -> bool:
        return NONE in slots and any(new == NONE != old for new, old in zip(slots, self.slots, strict=True))

    def _is_private(self, backend: Backend) -> bool:
        if self._sharers is not None and sum(each() is not None for each in self._sharers) > 1:
            return False
        return self.device == backend.device and as_torch(self.data).is_contiguous()

    def _leave_sharers(self) -> None:
        if self._sharers is not None:
            self._sharers[:] = [each for each in self._sharers if each() is not self]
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
