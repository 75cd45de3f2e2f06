"""The one place where a call's work is done: slots are resolved, stores claimed, and margins carried."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshtwin.backends.dry import DRY
from meshtwin.backends.formats import Packed
from meshtwin.backends.protocol import Backend, every
from meshtwin.fabric import Fabric
from meshtwin.runtime import dry
from meshtwin.runtime.calls import Call
from meshtwin.runtime.overhang import is_overhang, owner_of
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.recording import Recording
from meshtwin.runtime.resolver import Issued, Resolved, Resolver
from meshtwin.runtime.store import Store, copy_of

_MOST_KEPT = 32  # resolutions of one call


def execute(
    call: Call,
    backend: Backend,
    fabric: Fabric,
    sources: Sequence[Store],
    targets: Sequence[Store],
    recording: Recording | None = None,
) -> None:
    """The sources lie on the back end. A `recording` lends the arrays, and keeps the commands."""
    if backend is DRY:
        return dry.skip(call, sources, targets)
    memory, arrays = recording or backend, []
    key: list[Any] = [backend, fabric]
    for each in sources:
        arrays.append(each.data)
        key.append(each.slots)
    for number in call.ragged:  # launches depend on whether the padding rows are unknown, an array or zeros
        key.append((padding := sources[number].padding) is not None and 1 + (padding is ZEROS))
    for number in call.overhung:
        key.append(sources[number].overhang is None)
    resolved = call.resolved.get(whole := tuple(key)) or _resolve(call, whole, backend, fabric, sources)
    if recording is None and resolved.only is not None:
        command, slots, size = resolved.only
        arrays.append(targets[0].claim(backend, slots, size, sources))
        return command.run(backend, fabric, arrays)
    if resolved.shared is not None:
        slots, view = resolved.shared
        return targets[0].assign(memory, sources[0], slots, view and _viewed(arrays[0], view))
    for number in resolved.still_read:
        if sources[number] in targets:
            arrays[number] = copy_of(memory, arrays[number], every(len(arrays[number])), sources[number].geometry)
    arrays += resolved.constants
    for number in resolved.margins:
        owner = sources[owner_of(number)]
        arrays.append(owner.overhang if is_overhang(number) else owner.padding)
    for size, geometry in resolved.scratch:
        arrays.append(memory.empty(size, geometry))
    if resolved.first_commands:
        _run(resolved.first_commands, backend, fabric, arrays, recording)
    for target, (slots, size, picks) in zip(targets, resolved.claims):  # noqa: B905
        array = target.claim(memory, slots, size, sources) if picks is None else target.edit(memory, slots, picks)
        arrays.append(array)
    _run(resolved.commands, backend, fabric, arrays, recording)
    for number, place in resolved.result_paddings:
        targets[number].pad(ZEROS if place is None else arrays[place], resolved.claims[number].slots)
    for number, place in resolved.result_overhangs:
        if targets[number].slots == resolved.claims[number].slots:
            targets[number].overhang = arrays[place]
    return None


def _run(
    commands: Sequence[Issued], backend: Backend, fabric: Fabric, arrays: list[Packed], recording: Recording | None
) -> None:
    for command, places in commands:
        taken = arrays
        if places is not None:
            taken = []
            for place, view in places:
                taken.append(None if place is None else arrays[place] if view is None else _viewed(arrays[place], view))
        command.run(backend, fabric, taken)
        if recording is not None:
            recording.add(command, taken)


def _viewed(array: Packed, view: tuple[int, tuple[int, ...], Any]) -> Packed:
    size, shape, index = view
    return array[:size].reshape(shape)[index]


def _resolve(call: Call, key: tuple[Any, ...], backend: Backend, fabric: Fabric, sources: Sequence[Store]) -> Resolved:
    resolver = Resolver(call.devices, len(call.outputs), call.ragged, backend, fabric, sources)
    for launch in call.launches:
        launch.resolve(resolver)
    if len(call.resolved) >= _MOST_KEPT:
        call.resolved.clear()
    resolved = call.resolved[key] = resolver.finish(any(each.into is not None for each in call.outputs))
    return resolved
