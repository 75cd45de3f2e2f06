"""One call of an op, from its operands before it runs to its distances afterwards."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from meshtwin.backends.protocol import NONE
from meshtwin.ops._define.declaration import Declaration, Rows
from meshtwin.ops._define.ideals import Meaning, found, mapped
from meshtwin.reports.distances import Distance, distance
from meshtwin.reports.golden import GoldenValues, Handle, Parts, decoded, each_once
from meshtwin.runtime import exchange
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Devices, Store
from meshtwin.runtime.tensor import Tensor
from meshtwin.runtime.weight_queue import GlobalCircularBuffer
from meshtwin.spec import CoreRangeSet
from meshtwin.spec.configs import Config, snapshot
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.global_cb import GlobalCbSpec

Values = dict[Handle, Parts]
_CALLS_IN_FULL = 100
_KINDS = Tensor, Config, GlobalSemaphore, GlobalCircularBuffer


class Signal:
    """In the place of a semaphore or a global circular buffer, whose L1 a trace must not keep."""

    def __init__(self, of: GlobalSemaphore | GlobalCircularBuffer) -> None:
        self.place: CoreRangeSet | GlobalCbSpec = of.cores if isinstance(of, GlobalSemaphore) else of.layout


class Outcome(NamedTuple):
    """Of one result."""

    own: Distance
    accumulated: Distance


def detached(argument: Any) -> Any:
    """Arguments that the caller's later steps cannot change, and that hold no memory of the mesh."""
    handles: dict[int, Handle] = {}

    def detach(each: Any) -> Any:
        if isinstance(each, Tensor):
            return handles.setdefault(id(each), Handle(each))
        return snapshot(each) if isinstance(each, Config) else Signal(each)

    return mapped(argument, _KINDS, detach)


class Record:
    """Of a line, to spare a long run half of its ideals. After its first calls, own error is measured on one device in
    turn, and on all only if that may be the line's worst."""

    def __init__(self) -> None:
        self._calls, self._worst = 0, 0.0

    def measured(
        self, own_on: Callable[[Devices], list[Distance]], devices: Devices, as_a_whole: bool
    ) -> list[Distance]:
        self._calls += 1
        if self._calls > _CALLS_IN_FULL and len(devices) > 1 and not as_a_whole:
            turn = self._calls * 2654435761 >> 16  # scrambled, so that no layer always meets the same device
            sample = own_on((devices[turn % len(devices)],))
            if all(each.error <= self._worst and each.ii for each in sample):
                return sample
        whole = own_on(devices)
        self._worst = max(self._worst, *(each.error for each in whole))
        return whole


class ComparedCall:
    """It can run many times, as a trace does."""

    def __init__(self, declaration: Declaration, args: Any, kwargs: Any, mesh: MeshDevice | None) -> None:
        self.declaration, self.mesh = declaration, mesh
        self._as_called = detached((args, kwargs))
        self._take(*self._as_called)
        self.lowest_in_l1 = 0 if mesh is None else mesh.l1.lowest()
        self.actual: Values = {}
        self.ideal: Values = {}
        self.unactivated: list[torch.Tensor] = []  # the ideal's distinct parts, before a fused activation

    def _take(self, given: Any, named: Any) -> None:
        self.given, self.named, self.meaning = given, named, Meaning(self.declaration, given, named)
        self.operands: list[Handle] = list(dict.fromkeys(self.meaning.operands(Handle)))

    def substitute(self, argument: str, store: Store, golden: GoldenValues) -> None:
        """The op has begun, and reads this store in the place of the argument."""
        given, named = list(self.given), dict(self.named)
        if argument in named:
            named[argument] = named[argument].with_values_of(store)
        else:
            at = list(inspect.signature(self.declaration.function).parameters).index(argument)
            given[at] = given[at].with_values_of(store)
        self._take(given, named)
        known = {each: (self.actual[each], self.ideal[each]) for each in self.actual}
        self.end()
        for each in self.operands:
            self.actual[each], self.ideal[each] = known.get(each) or golden.read(each)

    def begin(self, golden: GoldenValues) -> None:
        """Before the op, which may overwrite an operand."""
        if self.given is not self._as_called[0]:  # the last replay's weights may be gone
            self._take(*self._as_called)
        for each in self.operands:
            self.actual[each], self.ideal[each] = golden.read(each)

    def end(self) -> None:
        self.actual, self.ideal, self.unactivated = {}, {}, []

    def finish(
        self, golden: GoldenValues, results: Sequence[Handle], written: Sequence[bool], line: Record
    ) -> list[Outcome]:
        """Give the results their ideals. `written` tells them from views of an operand, which have one already."""
        if self.declaration.across_devices and self.mesh is not None and self.mesh.fabric.size > 1:
            for each in self.operands:
                self._fetch(each, self.mesh)
        if not (devices := self.devices(results[0])):
            return []
        self.meaning.unactivated = None if self.declaration.across_devices else self.unactivated
        ideals = self.evaluate(self.ideal, devices)
        self.meaning.unactivated = None
        is_exact = all(self.actual[each] is self.ideal[each] for each in self.operands)
        numbers = [at for at, x in enumerate(results) if written[at] and x.spec.dtype not in INTEGERS]
        edits = isinstance(ideals[numbers[0]][devices[0]], Rows)
        borrowed = not edits and any(map(golden.is_edited, self.operands))
        actuals, accumulated = {}, []
        for at, x in enumerate(results):
            if at not in numbers:
                if written[at]:
                    golden.forget(x.key)
                continue
            actuals[at] = golden.edit(x, ideals[at]) if edits else decoded(x)
            ideal = fitted(ideals[at], actuals[at])
            if not edits:
                golden.write(x, actuals[at], each_once(ideal, torch.clone) if borrowed else ideal)
            accumulated.append(between(actuals[at], ideal))

        def own_on(some: Devices) -> list[Distance]:
            made = self.evaluate(self.actual, some)
            return [between(actuals[at], fitted(made[at], actuals[at])) for at in numbers]

        own = accumulated if is_exact else line.measured(own_on, devices, self.declaration.across_devices)
        return list(map(Outcome, own, accumulated))

    def untouched(self) -> set[Store]:
        """The operands that still have their values, whatever the op wrote into their padding."""
        return {x.key for x, before in self.actual.items() if not between(decoded(x), before).error}

    def devices(self, result: Handle) -> Devices:
        """Those of this rank on which the op ran."""
        everywhere = set(result.devices).intersection(*(each.devices for each in self.operands))
        return tuple(device for device in sorted(everywhere) if result.store.slots[device] != NONE)

    def evaluate(self, values: Values, devices: Devices) -> list[dict[int, Any]]:
        """Each result's ideal on these devices. Devices that have the same operands get the same object."""
        if self.declaration.across_devices and self.mesh is not None:
            made = self.meaning.of(Handle, lambda x: _stacked(values[x], self.mesh), self.mesh.shape)
            return [_by_device(each, devices) for each in ([made] if isinstance(made, torch.Tensor) else made)]
        done: dict[tuple[int, ...], list[Any]] = {}
        results, operands = [], [values[each] for each in self.operands]
        for device in devices:
            if (key := tuple([id(each[device]) for each in operands])) not in done:
                made = self.meaning.of(Handle, _on(values, device))
                done[key] = [made] if type(made) is torch.Tensor else found(made, (torch.Tensor, Rows))
            results.append(done[key])
        return [dict(zip(devices, each, strict=True)) for each in zip(*results, strict=True)]

    def _fetch(self, x: Handle, mesh: MeshDevice) -> None:
        """A collective needs the other ranks' parts: of its weights too, if it sums products."""
        self.actual[x], self.ideal[x] = of_every_rank(x, self.actual[x], self.ideal[x], mesh.owners)


def of_every_rank(x: Handle, actual: Parts, ideal: Parts, owners: tuple[int, ...]) -> tuple[Parts, Parts]:
    """Every rank must call this."""
    local = [device for device in actual if device in x.devices]
    kind = torch.int64 if x.spec.dtype in INTEGERS else torch.float32
    pairs = [torch.stack([actual[device], ideal[device]]) for device in local]
    data = torch.stack(pairs) if pairs else torch.empty(0, 2, *x.spec.shape, dtype=kind)
    slots = tuple(local.index(device) if device in local else NONE for device in range(len(owners)))
    data, slots = exchange.whole("a tensor and its ideal", data, slots, x.devices, owners)
    return {d: data[slots[d], 0] for d in x.devices}, {d: data[slots[d], 1] for d in x.devices}


def _on(values: Values, device: int) -> Callable[[Handle], torch.Tensor]:
    return lambda x: values[x][device]


def _stacked(parts: Parts, mesh: Any) -> torch.Tensor:
    """Where another rank has the part, any will do: that device's result is not used."""
    spare = next(iter(parts.values()))
    return torch.stack([parts.get(device, spare) for device in mesh.devices])


def _by_device(result: Any, devices: Devices) -> Parts:
    distinct: dict[int, torch.Tensor] = {}
    parts = result.unbind() if isinstance(result, torch.Tensor) else result
    return {device: distinct.setdefault(parts[device].data_ptr(), parts[device]) for device in devices}


def fitted(ideal: dict[int, Any], actual: Parts) -> Parts:
    """In float32, and in the result's shape. Padding that the result shows is its own ideal."""
    device, first = next(iter(ideal.items()))
    if isinstance(first, Rows):
        return each_once(ideal, lambda rows: rows.values)  # type: ignore[arg-type,return-value]
    if (shape := actual[device].shape) == first.shape and first.dtype is torch.float32:
        return ideal

    def fit(part: torch.Tensor) -> torch.Tensor:
        part = part if part.dtype is torch.float32 else part.float()
        return part if part.shape == shape or part.numel() != shape.numel() else part.reshape(shape)

    parts = each_once(ideal, fit)
    for device, part in parts.items():
        if part.shape != shape:
            if part.ndim != len(shape) or any(a > b for a, b in zip(part.shape, shape, strict=True)):
                raise ValueError(f"its ideal has the shape {list(part.shape)}, and its result {list(shape)}")
            parts[device] = actual[device].clone()
            parts[device][tuple(map(slice, part.shape))] = part
    return parts


def between(actual: Parts, ideal: Parts) -> Distance:
    pairs = {(id(actual[device]), id(part)): (actual[device], part) for device, part in ideal.items()}
    return distance(*zip(*pairs.values(), strict=True)) if pairs else Distance()
