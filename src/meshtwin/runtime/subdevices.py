"""Sub-device managers: ways to split a chip's cores into groups. They change no value, but a wait for one can hang."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.source import warn
from meshtwin.spec import CoreRangeSet, HazardWarning, Machine, Refusal, SubDevice, SubDeviceId, SubDeviceManagerId
from meshtwin.spec.cores import cores_of, rectangle
from meshtwin.spec.value import instance, integer, items


class _Manager(NamedTuple):
    workers: tuple[CoreRangeSet, ...]  # of each sub-device
    local_l1_size: int


class SubDevices:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._ids = itertools.count(1)
        self._managers: dict[SubDeviceManagerId, _Manager] = {}
        self._default = self._loaded = _Manager((rectangle(*machine.grid._xy),), 0)
        self.stall_group: Sequence[int] | None = None  # what the host's transfers wait for, if not all
        self.busy: dict[object, tuple[int | None, str]] = {}  # ops that end only once later ones have run

    def create(self, sub_devices: Sequence[SubDevice], local_l1_size: int) -> SubDeviceManagerId:
        groups = [instance("each of sub_devices", each, SubDevice) for each in items("sub_devices", sub_devices)]
        if not 1 <= len(groups) <= (most := self._machine.chip.sub_devices):
            raise Refusal(f"sub_devices has {len(groups)} entries; a manager takes 1 to {most}")
        size = integer("local_l1_size", local_l1_size, high=self._machine.chip.l1_usable)
        grid, taken = self._machine.grid, set[tuple[int, int]]()
        for workers in (each.cores[0] for each in groups if each.cores):
            cores = cores_of(workers)
            if any(x >= grid.x or y >= grid.y for x, y in cores):
                raise Refusal(f"sub-device {workers} reaches past the chip's grid of {grid.x}x{grid.y} cores")
            if not taken.isdisjoint(cores):
                raise Refusal(f"sub-device {workers} overlaps an earlier one; give each core to one sub-device")
            taken |= cores
        key = SubDeviceManagerId(next(self._ids))
        self._managers[key] = _Manager(
            tuple(each.cores[0] if each.cores else CoreRangeSet([]) for each in groups), size
        )
        return key

    def load(self, key: SubDeviceManagerId, l1: Allocator) -> None:
        self._switch(self._manager(key), l1)

    def clear(self, l1: Allocator) -> None:
        self._switch(self._default, l1)

    def _switch(self, manager: _Manager, l1: Allocator) -> None:
        self.check_wait("a change of the sub-device manager", range(len(self.workers)))
        l1.keep_clear(manager.local_l1_size, "the manager's local_l1_size")
        self._loaded, self.stall_group = manager, None

    def remove(self, key: SubDeviceManagerId) -> None:
        if self._manager(key) is self._loaded:
            raise Refusal(f"{key} is loaded; call clear_loaded_sub_device_manager() before removing it")
        del self._managers[key]

    @property
    def workers(self) -> tuple[CoreRangeSet, ...]:
        """The cores of each loaded sub-device."""
        return self._loaded.workers

    def numbers(self, name: str, sub_device_ids: Sequence[SubDeviceId]) -> list[int]:
        given = [instance(f"each of {name}", each, SubDeviceId) for each in items(name, sub_device_ids)]
        for each in given:
            check_id(f"an entry of {name}", each, len(self.workers))
        return [each.id for each in given]

    def holder_of(self, cores: CoreRangeSet) -> int | None:
        return next((number for number, each in enumerate(self.workers) if each.contains(cores)), None)

    def occupy(self, key: object, cores: CoreRangeSet, op: str) -> None:
        self.busy[key] = self.holder_of(cores), op

    def vacate(self, key: object) -> None:
        self.busy.pop(key, None)

    def check_wait(self, waiter: str, numbers: Sequence[int | None] | None = None) -> None:
        """Warn once of a wait for a prefetcher that has weights left. Without `numbers`, it is for the stall group."""
        numbers = numbers or self.stall_group or range(len(self.workers))
        for key, (number, op) in list(self.busy.items()):
            if number in numbers:
                self.vacate(key)
                warn(
                    f"{waiter} waits for sub-device {number}, where {op} still has weights that no matmul has taken, "
                    "so the chip hangs. Run a matmul for every weight first, and keep the senders in a sub-device of "
                    "their own, which set_sub_device_stall_group leaves out meanwhile",
                    HazardWarning,
                )

    def _manager(self, key: SubDeviceManagerId) -> _Manager:
        if instance("sub_device_manager_id", key, SubDeviceManagerId) not in self._managers:
            raise Refusal(f"this mesh has no {key}; use an id from its create_sub_device_manager")
        return self._managers[key]


def check_id(name: str, sub_device_id: SubDeviceId | None, loaded: int) -> None:
    if sub_device_id is not None and instance(name, sub_device_id, SubDeviceId).id >= loaded:
        raise Refusal(
            f"{name} is {sub_device_id}, but the loaded ids end at {loaded - 1}; "
            "load a manager that has it with load_sub_device_manager"
        )
