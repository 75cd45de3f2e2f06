"""For collectives that are programs: the parts of the other devices of a line, and each device's own place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshtwin.backends.protocol import NONE
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.ccl.joins import pooled
from meshtwin.ops.ccl.rules.orders import Chain
from meshtwin.programs.values import ZERO, Stored, Value, indexed
from meshtwin.runtime.launches import Listed
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.resolver import Ref, Resolver


@dataclass(frozen=True)
class FromLine:
    """Each of `parts` stands for `x` on one device of the line. A device on no line sees its own."""

    op: str
    lines: tuple[Chain, ...]
    owners: tuple[int, ...]
    x: Ref
    parts: Sequence[Ref]
    from_own: bool  # whether the line is counted round from each device, and not from its start

    def resolve(self, resolver: Resolver) -> None:
        pool, held = pooled(resolver, self.op, self.x, self.lines, self.owners)
        for number, part in enumerate(self.parts):
            slots = list(resolver.slots(self.x.number))
            for line in self.lines:
                for place, device in enumerate(line):
                    if slots[device] != NONE:
                        slots[device] = held[line[(number + place * self.from_own) % len(line)]]
            resolver.alias(part, pool, tuple(slots))


def from_line(
    builder: Builder, op: str, x: Stored, lines: tuple[Chain, ...], beside: Operand, from_own: bool = False
) -> list[Stored]:
    """`x`, as each device of the line has it. Nothing is copied within a process."""
    parts = [builder.scratch(x.array.shape, x.array.format) for _ in lines[0]]
    builder.launches.append(FromLine(op, lines, beside.mesh_spec.owners, ref(x), [*map(ref, parts)], from_own))
    return [each.reshape(x.shape) for each in parts]


def by_device(builder: Builder, numbers: Sequence[int]) -> Value:
    """An integer that each device has for itself."""
    own, distinct = builder.scratch([1]), sorted(set(numbers))
    builder.launches.append(Listed(ref(own), [[each] for each in distinct], tuple(map(distinct.index, numbers))))
    return own.view((1,), lambda _: (ZERO,))


def place_in_line(builder: Builder, lines: Sequence[Chain]) -> Value:
    places = {device: place for line in lines for place, device in enumerate(line)}
    return by_device(builder, [places[device] for device in sorted(places)])


def slice_at(x: Stored, dim: int, size: int, place: Value) -> Value:
    """The slice of this size that has the number `place`."""
    first, offset = x.window(dim, 0, size), place * (size * math.prod(x.shape[dim + 1 : -1]))
    return indexed(first, 0, offset) if dim == len(x.shape) - 1 else indexed(first, offset)
