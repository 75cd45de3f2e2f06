"""Values that only change places. See section 1 of docs/spec/movement.md."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.backends.formats import PANEL, Format
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, Word, indexed, keep, less, select, within
from meshtwin.programs.words import fit


class Tiles(NamedTuple):
    """An operand's rows, and its padding rows."""

    own: Stored
    padding: Stored

    def rows(self, start: int, count: int) -> Value:
        """Of each matrix. Past its last tile they are zeros."""
        x: Value = self.own
        if start + count > x.shape[-2] and self.padding.shape[-2]:
            x = with_padding_rows(x, self.padding)
        if start + count > x.shape[-2]:
            x = select(less(x.position(-2), x.shape[-2]), x, 0)
        return x.window(-2, start, count)


class Shards(NamedTuple):
    """A sharded tensor and its overhang, both as matrices. Side by side or one below the other, they are its shards."""

    own: Stored
    overhang: Stored
    dim: int  # along which the overhang follows

    @property
    def _start(self) -> int:
        return -(-self.own.shape[1] // PANEL) * PANEL if self.dim else self.own.shape[0]

    def whole(self) -> Value:
        if 0 in self.overhang.shape:
            return self.own
        dim, size = self.dim, self._start + self.overhang.shape[self.dim]
        own = self.own.window(dim, 0, size)
        return select(less(own.position(dim), self._start), own, self.overhang.window(dim, -self._start, size))

    def filled(self, whole: Value) -> list[Write]:
        places = (self.own, 0), (self.overhang, self._start)
        return [Write(x, whole.window(self.dim, at, x.shape[self.dim])) for x, at in places if 0 not in x.shape]


def through_register(x: Value, format: Format) -> Value:
    """Only 32-bit values pass it unharmed."""
    return x if format.is_32_bit else fit(x)


def with_padding_rows(rows: Value, padding: Value) -> Value:
    height, whole = rows.shape[-2], rows.shape[-2] + padding.shape[-2]
    rows = rows.window(-2, 0, whole)
    return select(less(rows.position(-2), height), rows, padding.window(-2, -height, whole))


def filled(x: Value, size: Sequence[int], fill: Word, format: Format) -> Value:
    """With `fill` outside matrices of `size`. The tiles that have padding pass the register."""
    rows, columns = x.position(-2), x.position(-1)

    def inside(height: int, width: int) -> Value:
        return less(rows, height) & less(columns, width)

    kept = select(inside(*(each // PANEL * PANEL for each in size)), x, through_register(x, format))
    return select(inside(*size), kept, fill)


def repeated(place: Stored, x: Stored, counts: Sequence[int], format: Format) -> Write:
    """Each dim so many times over. If the last is among them, the padding means nothing."""
    copies = x.reshape([each for size in x.shape for each in (1, size)]).expand(
        [each for pair in zip(counts, x.shape, strict=True) for each in pair]
    )
    if counts[-1] == 1:
        return Write(place.reshape(copies.shape), copies)
    return Write(place, keep(copies, Format.BF16 if format.block_bits else format).reshape(place.shape))


def each_repeated(x: Stored, dim: int, count: int) -> Value:
    """With a new dim after `dim`, along which each element stands `count` times."""
    before, after = x.shape[: dim + 1], x.shape[dim + 1 :]
    return x.reshape([*before, 1, *after]).expand([*before, count, *after])


def sliced(x: Value, kept: Sequence[range]) -> Value:
    """Of the last dims."""
    for dim, each in enumerate(kept, start=-len(kept)):
        if each != range(x.shape[dim]):
            x = x.window(dim, each.start, len(each), each.step)
    return x


def along(x: Stored, dim: int, index: Value) -> Value:
    """The elements of x at `index` along `dim`, and at their own places along the others. Outside the dim, zeros.

    With `dim` any but the last, it can also be the place of a write, which skips what lies outside.
    """
    dim %= len(x.shape)
    first, inside = (
        x.view(index.shape, lambda i: (*i[:dim], ZERO, *i[dim + 1 :])),
        within(index, x.shape[dim]).padded(-1, 0),
    )
    if dim == len(x.shape) - 1:
        return indexed(first, select(inside, 0, NOWHERE), index)
    return indexed(first, select(inside, index * math.prod(x.shape[dim + 1 : -1]), NOWHERE))


def with_dim_at(x: Value, dim: int, place: int) -> Value:
    """The other dims keep their order."""
    order = [each for each in range(len(x.shape)) if each != dim % len(x.shape)]
    order.insert(place % len(x.shape), dim % len(x.shape))
    return x.permute(order)


def upright(vector: Value, rank: int = 2) -> Value:
    """A row's elements along the first of so many dims."""
    return vector.view((vector.shape[-1], *[1] * (rank - 1)), lambda i: (*[ZERO] * (len(vector.shape) - 1), i[0]))


def surrounded(x: Value, margins: Sequence[Sequence[int]], fill: Word) -> Value:
    """With so many elements of `fill` before and after each of the last dims, and in the padding."""
    for dim, (before, after) in enumerate(margins, start=-len(margins)):
        if before or after:
            position = x.position(dim)
            x = select(less(position, x.shape[dim]) & less(-1, position), x, fill)
            x = x.window(dim, -before, before + x.shape[dim] + after)
    return x.padded(-1, fill)


def joined(place: Value, parts: Sequence[Value], dim: int) -> list[Write]:
    """The writes that put the parts one after another along `dim`, with zeros in new padding."""
    dim %= len(place.shape)
    starts = [0, *itertools.accumulate(each.shape[dim] for each in parts)]
    if dim < len(place.shape) - 1:
        return [Write(place.window(dim, start, x.shape[dim]), x) for start, x in zip(starts, parts, strict=False)]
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
        writes.append(Write(target, value.padded(dim, 0)))
    return writes
