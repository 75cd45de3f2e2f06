"""The chip's bitonic networks. Any sort gives the same values; these also put equal values in the chip's order.

A list is an array of places in a row. Each step looks up the keys at those places, so only the places are stored.
"""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder
from meshtwin.programs.lowering import InTurn, Write
from meshtwin.programs.moves import along
from meshtwin.programs.values import Stored, Value, Word, constant, equal, less, select, swap
from meshtwin.spec.dtypes import tiles

PAIR = 2 * PANEL  # what the register holds of a row
_FLIPS_FROM = 16  # a flipped network reverses only the merges of this size and more


class Entries(NamedTuple):
    keys: Value  # signed integers
    places: Value

    def replaced(self, where: Value, other: Entries) -> Entries:
        return Entries(select(where, other.keys, self.keys), select(where, other.places, self.places))


def _entries(keys: Stored, places: Value) -> Entries:
    return Entries(along(keys, -1, places), places)


def _has(number: Value, bit: int) -> Value:
    return ~equal(number & bit, 0)


def _changes(own: Value, other: Value, is_second: Word, rising: Word, moves_equals: bool = False) -> Value:
    """Whether a pair changes places, as either of its two sees it."""
    wants_lower = constant(is_second) ^ rising
    changes = less(own ^ wants_lower, other ^ wants_lower)
    return changes | equal(own, other) & rising if moves_equals else changes


def _merged(x: Entries, size: int, flipped: Word) -> Entries:
    """The stages of one merge that stay within a tile."""
    position = x.places.position(-1)
    rising = _has(position, size % PAIR) ^ (flipped if size >= _FLIPS_FROM else 0)
    for gap in (each for each in (16, 8, 4, 2, 1) if each < size):
        other = Entries(swap(x.keys, gap), swap(x.places, gap))
        x = x.replaced(_changes(x.keys, other.keys, _has(position, gap), rising, size > 2 and gap < 16), other)
    return x


def _tiles_sorted(x: Entries, flipped: Word, last_flipped: Word = 0) -> Entries:
    """Tiles fall and rise in turn, so that each pair of them can be merged."""
    for size in (2, 4, 8, 16):
        x = _merged(x, size, flipped)
    return _merged(x, PANEL, constant(flipped) ^ last_flipped)


def stored(builder: Builder, x: Value) -> Stored:
    """Unlike `keep`, at once, so that a long network does not nest."""
    builder.run(Write(array := builder.scratch(x.shape), x))
    return array


def _across(keys: Stored, places: Stored, gap: int, rising: Word, moves_equals: bool = False) -> Entries:
    """A stage between tiles."""
    position = places.position(-1)
    own, other = _entries(keys, places), _entries(keys, along(places, -1, position ^ gap))
    return own.replaced(_changes(own.keys, other.keys, _has(position, gap), rising, moves_equals), other)


def sorted_places(builder: Builder, keys: Stored, descending: bool) -> Value:
    """`sort` on one core, of rows whose length is a power of two from 64."""
    position, width, size = keys.position(-1), keys.shape[-1], PAIR
    x = Entries(keys, position)
    while size <= width:
        rising, gap = _has(position, size) ^ (0 if descending else -1), size // 2
        while gap > PANEL:
            x, gap = _across(keys, stored(builder, x.places), gap, rising, moves_equals=True), gap // 2
        places = stored(builder, _tiles_sorted(x, rising).places)
        x, size = _merged(_across(keys, places, PANEL, rising), PAIR, rising), size * 2
    return x.places


def best_on_one_core(builder: Builder, keys: Stored, count: int, largest: bool) -> Value:
    """Each tile of the result meets all later tiles in turn, keeps the better half, and leaves them the other."""
    places, flipped = builder.scratch(keys.shape), 0 if largest else -1

    def meetings(kept: int) -> InTurn:
        def meet(turn: Affine) -> list[Write]:
            homes = places.window(-1, kept * PANEL, PANEL), places.panel(turn.plus(kept + 1))
            first, second = (_tiles_sorted(_entries(keys, x), flipped, -n) for n, x in enumerate(homes))
            changes = _changes(first.keys, second.keys, 0, flipped)
            halves = first.replaced(changes, second), second.replaced(changes, first)
            return [Write(home, _merged(x, PAIR, flipped).places) for home, x in zip(homes, halves, strict=True)]

        return InTurn(tiles(keys.shape[-1]) - kept - 1, meet)

    builder.run(Write(places, places.position(-1)), *map(meetings, range(tiles(count))))
    return places


def best_by_tournament(builder: Builder, keys: Stored, cores: int, largest: bool) -> Value:
    """The best tile. Each core halves its run of tiles until one is left, and then the winners meet likewise."""
    flipped, run = 0 if largest else -1, keys.shape[-1] // cores
    x = _tiles_sorted(Entries(keys, keys.position(-1)), flipped)
    while (width := x.places.shape[-1]) > PANEL:
        places, run = stored(builder, x.places), run // 2
        position = places.resized(width // 2).position(-1)
        left = position + (position & -PANEL)
        first, second = (_entries(keys, along(places, -1, left + offset)) for offset in (0, PANEL))
        # Survivors fall and rise in turn; within a core's run, starting the other way on every second core.
        rising = _has(position, run * (run > PANEL)) ^ flipped
        x = _merged(first.replaced(_changes(first.keys, second.keys, 0, flipped), second), PANEL, rising)
    return x.places
