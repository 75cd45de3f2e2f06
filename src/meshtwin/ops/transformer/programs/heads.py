"""Heads: cut from the columns of a projection, and put back side by side.

Each function gives the writes of an op of `tiled.py`.

See section 3 of docs/spec/heads.md.
"""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.backends.formats import PANEL
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import Tiles, through_register
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, constant, divided, indexed, less, select
from meshtwin.spec.dtypes import whole_tiles


def heads_of(x: Value, first: int, count: int, width: int) -> Value:
    """From [B, 1, S, W], so many heads from head `first` on, as [B, count, S, width]."""
    shape = x.shape[0], count, x.shape[2], width
    return x.view(shape, lambda i: (i[0], ZERO, i[2], i[1].plus(first).times(width).plus(i[3])))


def split(
    _: int, places: Sequence[Stored], inputs: Sequence[Tiles], width: int, transposed: bool, tied: bool
) -> list[Write]:
    """The kernel counts a head in whole tiles, rounded down, and leaves the rest of it unwritten."""
    (q, k, v), x, kv, taken = places, inputs[0], inputs[-1], width // PANEL * PANEL
    first_k = q.shape[1] if len(inputs) == 1 else 0

    def heads(source: Value, first: int, count: int) -> Value:
        cut = heads_of(source, first, count, taken).resized(q.shape[-1])
        return cut if taken == width else select(less(cut.position(-1), taken), cut, 0)

    keys = heads(kv.rows(0, whole_tiles(k.shape[-1])) if transposed else kv.own, first_k, k.shape[1])
    if transposed:
        format = k.array.format
        keys = pack(through_register(keys.permute([0, 1, 3, 2]).resized(k.shape[-1]), format), format)
    values = heads(kv.own, first_k if tied else first_k + k.shape[1], v.shape[1])
    return [Write(q, heads(x.own, 0, q.shape[1])), Write(k, keys), Write(v, values)]


def split_shards(_: int, places: Sequence[Stored], inputs: Sequence[Tiles], tied: bool) -> list[Write]:
    """The columns go by key head: its queries, its key, its value."""
    (q, k, v), (_, groups, _, width) = places, places[1].shape
    first_k = q.shape[1] // groups if len(inputs) == 1 else 0

    def part(place: Stored, x: Value, first: int) -> Write:
        heads, count = x.shape[-1] // width, place.shape[1] // groups
        by_group = heads_of(x, 0, heads, width).split(1, groups, heads // groups)
        return Write(place.split(1, groups, count), by_group.window(2, first, count))

    kv = inputs[-1].own
    return [part(q, inputs[0].own, 0), part(k, kv, first_k), part(v, kv, first_k if tied else first_k + 1)]


def regions(_: int, places: Sequence[Stored], inputs: Sequence[Tiles]) -> list[Write]:
    first, second = (each.shape[-1] for each in places)
    heads = heads_of(inputs[0].own, 0, places[0].shape[1], first + second)
    return [Write(places[0], heads.window(-1, 0, first)), Write(places[1], heads.window(-1, first, second))]


def split_by_user(_: int, places: Sequence[Stored], inputs: Sequence[Tiles]) -> list[Write]:
    """A second input starts with the number of the first user."""
    x: Value = inputs[0].own.window(2, 0, places[0].shape[1])
    if inputs[1:]:
        x = indexed(x, first_integer(inputs[1].own))
    writes, first = [], 0
    for place in places:
        writes.append(Write(place, heads_of(x, first, *place.shape[2:]).permute([0, 2, 1, 3])))
        first += place.shape[2]
    return writes


def first_integer(x: Stored) -> Value:
    return x.view((1, 1), lambda _: (ZERO,) * len(x.shape))


def joined(_: int, places: Sequence[Stored], inputs: Sequence[Tiles]) -> list[Write]:
    x = inputs[0].own
    width = whole_tiles(x.shape[-1])
    return [Write(heads_of(places[0], 0, x.shape[1], width), x.resized(width))]


def joined_by_user(_: int, places: Sequence[Stored], inputs: Sequence[Tiles], heads: int) -> list[Write]:
    place, x = places[0], inputs[0].rows(0, heads)
    users, width = x.shape[1], place.shape[-1] // heads
    written = heads_of(place.window(-2, 0, users), 0, heads, width).permute([0, 2, 1, 3])
    return [Write(written, x.resized(width)), Write(place.window(-2, users, place.shape[-2] - users), constant(0))]


def a_shard_each(users: Stored, height: int, rows: int) -> Value:
    """From [users, heads, width], so many rows, in which each user starts a shard of `height`. The rest is zeros."""
    count, heads, width = users.shape
    matrix = users.reshape((count * heads, width))
    user, head = divided(matrix.window(0, 0, rows).position(0), height, rows)
    is_written = less(user, count) & less(head, heads)
    return indexed(matrix.window(0, 0), select(is_written, user * heads + head, NOWHERE))
