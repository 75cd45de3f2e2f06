"""The order in which each device of a line meets K in a matmul that is fused with a gather. Sizes are in tiles."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshtwin.ops.ccl.rules.orders import Chain, slice_order
from meshtwin.spec.dtypes import ceil_div

ZEROS = -1  # in the place of a tile of K


class Schedule(NamedTuple):
    """A device takes K in equal *steps* of whole blocks. Each field has a row for each place on the line."""

    orders: tuple[Chain, ...]  # the steps, as the numbers of the equal parts of K
    # For each number of slices that have landed, in `slice_order`, how many steps they allow.
    allowed: tuple[Chain, ...]
    # If some step is no run of K's own tiles: K's tiles in the order of the steps, which are then taken from a copy.
    tiles: tuple[Chain, ...] | None


def _schedule(size: int, width: int, length: int, steps_of: Callable[[int], Sequence[Sequence[int]]]) -> Schedule:
    """Of `size` slices that are `width` long. `steps_of` a place lists each step's tiles, at most `length`."""
    places, allowed = [steps_of(place) for place in range(size)], []
    for place, steps in enumerate(places):
        landing = {slice_: count for count, slice_ in enumerate(slice_order(size, place), start=1)}
        needs = [*itertools.accumulate((max(landing[tile // width] for tile in step) for step in steps), max)]
        allowed.append(tuple(sum(need <= count for need in needs) for count in range(size + 1)))
    runs = {tuple(range(start, min(start + length, size * width))) for start in range(0, size * width, length)}
    if all(tuple(step) in runs for steps in places for step in steps):
        return Schedule(tuple(tuple(step[0] // length for step in steps) for steps in places), tuple(allowed), None)
    filled = (tuple(tile for step in steps for tile in (*step, *[ZEROS] * (length - len(step)))) for steps in places)
    return Schedule((tuple(range(len(places[0]))),) * size, tuple(allowed), tuple(filled))


def by_slices(size: int, order: Callable[[int, int], Sequence[int]] = slice_order) -> Schedule:
    """A step is a whole slice."""
    return _schedule(size, 1, 1, lambda place: [[each] for each in order(size, place)])


def one_way(size: int, place: int) -> Chain:
    """An order of slices: a device's own, and then those of the devices before it."""
    return tuple((place - distance) % size for distance in range(size))


def by_halves(size: int, width: int, block: int, ring: bool) -> Schedule:
    """That of all_gather_minimal_matmul_async. On a ring, each block has its halves from the two directions."""

    def steps_of(place: int) -> list[list[int]]:
        steps = []
        for distance, (number, start) in itertools.product(range(size), enumerate(range(0, width, block))):
            ahead, behind = ((place + side * distance) % size * width for side in (1, -1))
            middle = start + ((block + number % 2) // 2 if ring else block)
            steps.append([(ahead if at < middle else behind) + at for at in range(start, min(start + block, width))])
        return steps

    return _schedule(size, width, block, steps_of)


def strided(size: int, width: int, block: int, ring: bool) -> Schedule:
    """That of strided_all_gather_minimal_matmul_async. A block that two slices share comes with the later of them."""

    def blocks_of(slice_: int) -> range:
        first = slice_ % size * width
        return range(first // block, ceil_div(first + width, block))

    def alternating(place: int) -> list[int]:
        """A block from each direction in turn. Each brings one half of the slice opposite."""
        opposite, near = blocks_of(place + size // 2), range(1, size // 2)
        ahead, behind = ([each for far in near for each in blocks_of(place + side * far)] for side in (1, -1))
        half = len(opposite) // 2
        pairs = itertools.zip_longest([*ahead, *opposite[half:]], [*behind, *opposite[:half]])
        return [*blocks_of(place), *(each for pair in pairs for each in pair if each is not None)]

    def slice_by_slice(place: int) -> list[int]:
        order = slice_order(size, place) if ring else sorted(range(size), key=lambda each: (abs(each - place), each))
        missing, blocks = Counter(each for slice_ in order for each in blocks_of(slice_)), []
        for each in (each for slice_ in order for each in blocks_of(slice_)):
            missing[each] -= 1
            if not missing[each]:
                blocks.append(each)
        return blocks

    def steps_of(place: int) -> list[range]:
        blocks = (alternating if ring and size % 2 == 0 and width % block == 0 else slice_by_slice)(place)
        return [range(each * block, min((each + 1) * block, size * width)) for each in blocks]

    return _schedule(size, width, block, steps_of)
