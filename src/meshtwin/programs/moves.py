"""Values that only change places."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from meshtwin.backends.formats import PANEL
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Value, Word, less, select


def sliced(x: Value, kept: Sequence[range]) -> Value:
    for dim, each in enumerate(kept):
        if each != range(x.shape[dim]):
            x = x.window(dim, each.start, len(each), each.step)
    return x


def surrounded(x: Value, margins: Sequence[Sequence[int]], fill: Word) -> Value:
    """With so many elements of `fill` before and after each dim, and in the padding."""
    for dim, (before, after) in enumerate(margins):
        if before or after:
            position = x.position(dim)
            x = select(less(position, x.shape[dim]) & less(-1, position), x, fill)
            x = x.window(dim, -before, before + x.shape[dim] + after)
    return x.padded(-1, fill)


def joined(place: Value, parts: Sequence[Value], dim: int, finish: Callable[[Value], Value]) -> list[Write]:
    """The writes that put `finish` of the parts one after another along `dim`, with zeros in new padding."""
    starts = [0, *itertools.accumulate(each.shape[dim] for each in parts)]
    if dim < len(place.shape) - 1:
        return [
            Write(place.window(dim, start, x.shape[dim]), finish(x)) for start, x in zip(starts, parts, strict=False)
        ]
    # Each run of panels takes from one part, or is a single panel in which parts meet.
    total = starts[-1]
    cuts = {cut for start in starts for cut in (start // PANEL * PANEL, min(-(-start // PANEL) * PANEL, total))}
    writes, first = [], 0
    for left, right in itertools.pairwise(sorted(cuts)):
        while starts[first + 1] <= left:
            first += 1
        target = place.window(dim, left, right - left)
        value = parts[first].window(dim, left - starts[first], right - left)
        for number in itertools.takewhile(lambda n, end=right: starts[n] < end, range(first + 1, len(parts))):  # type: ignore[misc]
            following = parts[number].window(dim, left - starts[number], right - left)
            value = select(less(value.position(dim), starts[number] - left), value, following)
        writes.append(Write(target, finish(value.padded(dim, 0))))
    return writes
