"""The orders that decide a collective's last bits, by position along a line of devices."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

Chain = tuple[int, ...]


class Sum(NamedTuple):
    """How the copies of one slice meet: two chains of hops, and on a ring the owner's copy as a third term.

    Where there are two variants, chunks of tiles take them in turn. On each side, the shorter chain is then the end
    of the longer one.
    """

    variants: tuple[tuple[Chain, Chain], ...]
    adds_own: bool


@cache
def lines(rows: int, columns: int, axis: int) -> tuple[Chain, ...]:
    """The devices of each line along a mesh axis."""
    if axis == 0:
        return tuple(tuple(range(column, rows * columns, columns)) for column in range(columns))
    return tuple(tuple(range(row * columns, (row + 1) * columns)) for row in range(rows))


def line_sum(size: int, owner: int) -> Sum:
    """Partial sums run from both ends towards the owner, which is the last of the left chain."""
    return Sum(((tuple(range(owner + 1)), tuple(range(size - 1, owner, -1))),), adds_own=False)


def ring_sum(size: int, owner: int) -> Sum:
    """Partial sums run both ways round a ring of even size. The device opposite the owner joins each side in turn."""
    left = tuple((owner - distance) % size for distance in range(size // 2, 0, -1))
    right = tuple((owner + distance) % size for distance in range(size // 2, 0, -1))
    return Sum(((left, right[1:]), (left[1:], right)), adds_own=True)


@cache
def slice_order(size: int, device: int) -> Chain:
    """The order in which a fused matmul meets the slices of K: its own, then one from each direction in turn."""
    return tuple((device + (position + 1) // 2 * (-1) ** position) % size for position in range(size))
