"""Sub-device managers: ways to split a chip's cores into groups. They change no value, so they are only checked."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.runtime.allocator import Allocator
from meshtwin.spec import Machine, Refusal, SubDevice, SubDeviceId, SubDeviceManagerId
from meshtwin.spec.cores import cores_of
from meshtwin.spec.value import instance, integer, items


class _Manager(NamedTuple):
    sub_devices: int
    local_l1_size: int


_DEFAULT = _Manager(1, 0)


class SubDevices:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._ids = itertools.count(1)
        self._managers: dict[SubDeviceManagerId, _Manager] = {}
        self._loaded = _DEFAULT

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
        self._managers[key] = _Manager(len(groups), size)
        return key

    def load(self, key: SubDeviceManagerId, l1: Allocator) -> None:
        manager = self._manager(key)
        l1.keep_clear(manager.local_l1_size, "the manager's local_l1_size")
        self._loaded = manager

    def clear(self, l1: Allocator) -> None:
        l1.keep_clear(0, "nothing")
        self._loaded = _DEFAULT

    def remove(self, key: SubDeviceManagerId) -> None:
        if self._manager(key) is self._loaded:
            raise Refusal(f"{key} is loaded; call clear_loaded_sub_device_manager() before removing it")
        del self._managers[key]

    @property
    def count(self) -> int:
        return self._loaded.sub_devices

    def check_all(self, name: str, sub_device_ids: Sequence[SubDeviceId]) -> None:
        for each in items(name, sub_device_ids):
            check_id(f"an entry of {name}", instance(f"each of {name}", each, SubDeviceId), self.count)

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
