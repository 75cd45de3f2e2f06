"""Each tensor's ideal, kept beside its store for as long as that lives."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.backends.formats import Format, Packed, as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.ops._define.declaration import Rows
from meshtwin.rules.memory import HEIGHT
from meshtwin.runtime.padding import ragged_height
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.store import Store
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import DataType, TensorSpec

Parts: TypeAlias = dict[int, torch.Tensor]  # by device, for those of this rank. Copies are one object.

_MOST_KEPT = 2**25  # values of a tensor whose actual values are kept too, so that each use need not unpack them


class Handle:
    """A tensor that does not keep its address, so that a trace may hold it."""

    __slots__ = ("devices", "key", "spec", "store", "topology")

    def __init__(self, tensor: Tensor) -> None:
        self.spec, self.topology, self.devices = tensor._spec, tensor.topology, tensor.devices
        self.store, self.key = tensor.store, tensor.buffer.store

    def with_values_of(self, store: Store) -> Handle:
        other = copy.copy(self)
        other.store = other.key = store
        return other


@dataclass
class _Golden:
    spec: TensorSpec  # of the view that was written
    ideal: Parts
    actual: Parts | None  # the same object, if no part differs
    edited: bool = False  # whether rows are written into these arrays, which nothing else may then hold


def each_once(parts: Parts, function: Callable[[torch.Tensor], torch.Tensor]) -> Parts:
    done = {key: function(part) for key, part in {id(each): each for each in parts.values()}.items()}
    return {device: done[id(part)] for device, part in parts.items()}


def decoded(x: Handle, rows: torch.Tensor | None = None) -> Parts:
    """What the chips hold, in float32 or int64: all of it, or some rows."""
    store = x.store
    store.bring(current_backend())
    slots = {device: slot for device, slot in enumerate(store.slots) if slot != NONE}
    used = sorted(set(slots.values()))
    data = _as_written(x) if rows is None else as_torch(store.data)[:, :, rows].contiguous()
    shape = tuple(x.spec.shape) if rows is None else (len(rows), x.spec.shape[-1])
    values = unpacked(data, store.geometry.format, shape, used)
    if x.spec.dtype is DataType.UINT32:
        values &= 0xFFFFFFFF
    by_slot = dict(zip(used, values.unbind(), strict=True))
    return {device: by_slot[slot] for device, slot in slots.items()}


def _as_written(x: Handle) -> Packed:
    """Decode attention of rows starts each user on a shard, so most of them lie in the overhang."""
    store, memory = x.store, x.spec.memory_config
    if store.overhang is None or memory.shard_spec is None or memory.memory_layout is not HEIGHT:
        return store.data
    rows = torch.cat([as_torch(store.data), as_torch(store.overhang)], 2)
    shards = rows.unflatten(2, (-1, memory.shard_spec.shape[0]))
    return shards[:, :, : x.spec.shape[1], : x.spec.shape[2]].flatten(2, 3).contiguous()


def unpacked(data: Packed, format: Format, shape: tuple[int, ...], slots: list[int]) -> torch.Tensor:
    backend, is_whole = current_backend(), format is Format.INTEGER
    size = len(slots), data.shape[2], shape[-1] if shape else 1
    values = torch.empty(size, dtype=torch.int32 if is_whole else torch.float32, device=backend.device)
    if 0 not in size:
        backend.decode(values, data, format, np.array(slots, dtype=np.int32))
    return (values.long() if is_whole else values).cpu().view(len(slots), *shape)


class GoldenValues:
    """A tensor that has no golden value, as one of integers or one that was there before, is its own ideal."""

    def __init__(self) -> None:
        self._of: WeakKeyDictionary[Store, _Golden] = WeakKeyDictionary()

    def read(self, x: Handle) -> tuple[Parts, Parts]:
        """Its actual values and its ideal."""
        kept = self._of.get(x.key)
        if kept is None:
            actual = decoded(x)
            self.write(x, actual, actual)
            return actual, actual
        shape, ideal = tuple(x.spec.shape), kept.ideal
        if kept.spec.shape == x.spec.shape:
            return kept.actual or decoded(x), ideal
        if not _has_same_values(kept.spec, x.spec):
            actual = decoded(x)
            return actual, _recut(kept, x.spec, actual)
        ideal = each_once(ideal, lambda part: part.reshape(shape))
        if kept.actual is kept.ideal:
            return ideal, ideal
        return each_once(kept.actual, lambda part: part.reshape(shape)) if kept.actual else decoded(x), ideal

    def write(self, x: Handle, actual: Parts, ideal: Parts) -> None:
        """Devices that `ideal` leaves out keep theirs."""
        if len(ideal) < len(actual):
            ideal = actual | (self.read(x)[1] if x.key in self._of else {}) | ideal
        is_kept = actual is ideal or math.prod(x.spec.shape) * len({*map(id, actual.values())}) <= _MOST_KEPT
        self._of[x.key] = _Golden(x.spec, ideal, actual if is_kept else None)

    def edit(self, x: Handle, changes: dict[int, Rows]) -> Parts:
        """Follow an op that wrote some rows, at the cost of those alone. Returns what the chips hold in them."""
        kept = self._of[x.key]
        if kept.spec.shape != x.spec.shape:
            kept = self._of[x.key] = _Golden(x.spec, self.read(x)[1], None)
        actual = decoded(x) if kept.actual is None else kept.actual
        ideal, actual = (_parted(each, changes, kept.edited) for each in (kept.ideal, actual))
        kept.ideal, kept.actual, kept.edited = ideal, actual, True
        seen: dict[bytes, Parts] = {}
        written, done = {}, {}
        for device, rows in changes.items():
            if (key := (id(ideal[device]), id(actual[device]))) not in done:
                at = rows.at if rows.spoilt is None else torch.cat([rows.at, rows.spoilt])
                if (name := at.numpy().tobytes()) not in seen:
                    seen[name] = decoded(x, at)
                now, count = seen[name][device], len(rows.at)
                actual[device].flatten(0, -2).index_copy_(0, at, now)
                ideal[device].flatten(0, -2).index_copy_(0, at, torch.cat([rows.values, now[count:]]))
                done[key] = now[:count]
            written[device] = done[key]
        return written

    def is_edited(self, x: Handle) -> bool:
        return (kept := self._of.get(x.key)) is not None and kept.edited

    def copy(self, source: Handle, target: Handle, devices: Iterable[int]) -> None:
        """A host tensor that was not split goes to every device."""
        kept = self._of.get(source.key)
        if kept is None and target.key not in self._of:
            return
        actual, ideal = self.read(source)
        if self.is_edited(source):
            actual, ideal = (each_once(each, torch.clone) for each in (actual, ideal))
        local = [device for device, slot in enumerate(target.store.slots) if slot != NONE]
        picks = {device: device if len(source.store.slots) > 1 else 0 for device in set(devices).intersection(local)}
        new = {device: ideal[pick] for device, pick in picks.items()}
        same = new if actual is ideal else {device: actual[pick] for device, pick in picks.items()}
        self.write(target, same if len(picks) == len(local) else decoded(target), new)

    def share(self, source: Store, target: Store) -> None:
        """Two stores that a trace takes for one."""
        if (kept := self._of.get(source)) is None:
            self.forget(target)
        else:
            kept.edited = False  # so that the next to edit takes a copy
            self._of[target] = _Golden(kept.spec, kept.ideal, kept.actual)

    def forget(self, key: Store) -> None:
        self._of.pop(key, None)

    def drop_closed(self) -> None:
        """Tensors outlive their mesh, but their values do not."""
        for store in [each for each in self._of if getattr(each, "data", 0) is None]:
            self.forget(store)


def _parted(parts: Parts, changes: dict[int, Rows], is_own: bool) -> Parts:
    """Arrays to write into: devices share one only if they shared it before, and get the same rows."""
    keys = {device: (id(part), id(changes.get(device))) for device, part in parts.items()}
    users = Counter(array for array, _ in set(keys.values()))
    made: dict[tuple[int, int], torch.Tensor] = {}
    for device, key in keys.items():
        if key not in made:
            alone = is_own and users[key[0]] == 1
            made[key] = parts[device] if alone else parts[device].clone(memory_format=torch.contiguous_format)
    return {device: made[key] for device, key in keys.items()}


def _has_same_values(one: TensorSpec, other: TensorSpec) -> bool:
    return math.prod(one.shape) == math.prod(other.shape) and ragged_height(one) == ragged_height(other)


def _recut(kept: _Golden, spec: TensorSpec, actual: Parts) -> Parts:
    """For a view that hides or shows padding. Where it shows some, that is its own ideal."""
    (*_, height, width), (*batch, rows, columns) = (1, 1, *kept.spec.padded_shape), (1, 1, *spec.shape)

    def shown(part: torch.Tensor) -> torch.Tensor:
        part = torch.atleast_2d(part)
        tiles = F.pad(part, (0, width - part.shape[-1], 0, height - part.shape[-2]))
        return tiles.reshape(*batch, -1, width)[..., :rows, :columns].reshape(tuple(spec.shape))

    known, ideal = shown(torch.ones(tuple(kept.spec.shape), dtype=torch.bool)), each_once(kept.ideal, shown)
    pairs = {(id(part), id(actual[device])): (part, actual[device]) for device, part in ideal.items()}
    done = {key: torch.where(known, *pair) for key, pair in pairs.items()}
    return {device: done[id(part), id(actual[device])] for device, part in ideal.items()}
