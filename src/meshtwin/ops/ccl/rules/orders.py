"""The orders that decide a collective's last bits, by position along a line of devices."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

Chain = tuple[int, ...]


class Order(Enum):
    """The orders of a reduce-scatter. Each has a left and a right chain of terms, and its own end for them."""

    LINE = auto()  # the chains meet in one more hop
    RING = auto()  # they meet the owner's copy in the register
    ROUND = auto()  # both go all the way round, and each tile takes one of them
    DIRECT = auto()  # there are no hops: the owner adds up the terms on the left, in pairs
    PAIRS = auto()  # the same, but its own copy does not come first


class Sum(NamedTuple):
    """The left and right chains of one slice, and whether the owner's copy is a term beside them.

    Where there are two variants, chunks of tiles take them in turn. On each side, the shorter chain is then the end
    of the longer one.
    """

    variants: tuple[tuple[Chain, Chain], ...]
    adds_own: bool = False


@cache
def lines(rows: int, columns: int, axis: int) -> tuple[Chain, ...]:
    """The devices of each line along a mesh axis."""
    if axis == 0:
        return tuple(tuple(range(column, rows * columns, columns)) for column in range(columns))
    return tuple(tuple(range(row * columns, (row + 1) * columns)) for row in range(rows))


def sum_of(order: Order, size: int, owner: int) -> Sum:
    if order is Order.LINE:
        return Sum(((tuple(range(owner + 1)), tuple(range(size - 1, owner, -1))),))
    if order is Order.DIRECT:
        return Sum((((owner, *range(owner), *range(owner + 1, size)), ()),))
    if order is Order.PAIRS:
        return Sum(((tuple(range(size)), ()),))
    distances = range(size - 1, -1, -1) if order is Order.ROUND else range(size // 2, 0, -1)
    left, right = (tuple((owner + side * distance) % size for distance in distances) for side in (-1, 1))
    if order is Order.ROUND:
        return Sum(((left, right),))
    return Sum(((left, right[1:]), (left[1:], right)), adds_own=True)  # the device opposite joins each side in turn


def goes_forward(tiles: int, workers: int, chunk: int) -> list[bool]:
    """In Order.ROUND, which tiles take the left chain. Each worker sends chunks of its share in the two directions."""
    forward: list[bool] = []
    workers = min(workers, tiles)  # any more would have no tile
    for worker in range(1, workers + 1):
        while left := worker * tiles // workers - len(forward):
            count = min(left // 2, chunk)
            forward += [True] * count + [False] * min(left - count, chunk)
    return forward


def goes_forward_in_stripes(
    rows: int, columns: range, share: tuple[int, int], chunk: tuple[int, int], workers: int
) -> bytes:
    """The same for a slice of a strided reduce-scatter, with all sizes in tiles.

    Each core of the matmul makes a `share` of the product, a `chunk` at a time. The tiles of that chunk, through a
    column of cores, are dealt to the backward workers and then to the forward ones.
    """

    def is_forward(row: int, column: int) -> bool:
        (core, down), across = divmod(row, share[0]), column % share[1]
        (y, height), (x, width) = (
            (at % step, min(step, whole - at // step * step))
            for at, step, whole in zip((down, across), chunk, share, strict=True)
        )
        return ((core * height + y) * width + x) // workers % 2 == 1

    return bytes(is_forward(row, column) for row in range(rows) for column in columns)


@cache
def slice_order(size: int, device: int) -> Chain:
    """The order in which a fused matmul meets the slices of K: its own, then one from each direction in turn."""
    return tuple((device + (position + 1) // 2 * (-1) ** position) % size for position in range(size))
