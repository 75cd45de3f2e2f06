"""Rotary embeddings: x * cos + t * sin, where t is x turned by a quarter.

The functions that take `places` give the writes of an op of `tiled.py`.

See sections 1 and 2 of docs/spec/heads.md.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from meshtwin.backends.formats import PANEL, Format
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import Tiles
from meshtwin.programs.values import Stored, Value, keep, less, select, swap
from meshtwin.programs.words import chop, exponent_field, fit, negated
from meshtwin.spec import Chip, MathFidelity
from meshtwin.spec.dtypes import whole_tiles

Setting = tuple[Chip, bool, MathFidelity]  # a Kernel's, in a form that can be a key

_FACE = PANEL // 2  # a tile is stored as four square faces
_HIGH_BITS = 7  # of an activation, which the first two phases multiply
_LOWEST_FIELD_WITH_LOW_BITS = 8


def rotated(t: Kernel, x: Value, turned: Value, cos: Value, sin: Value, tables: Format, result: Format) -> Value:
    return pack(t.fadd(pack(t.fmul(x, cos), tables), pack(t.fmul(turned, sin), tables)), result)


def runs(*numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and the length of each stretch over which all these sequences count up by one."""
    count = len(numbers[0])
    starts = [i for i in range(count) if not i or any(each[i] != each[i - 1] + 1 for each in numbers)]
    return ((start, end - start) for start, end in itertools.pairwise([*starts, count]))


def by_position(first: int, places: Sequence[Stored], inputs: Sequence[Tiles], setting: Setting) -> list[Write]:
    """The last input is t."""
    place, x = places[0], inputs[0].own
    cos, sin = (each.rows(first, place.shape[-2]) for each in inputs[1:3])
    return [Write(place, rotated(Kernel(*setting), x, inputs[3].own, cos, sin, Format.BF16, Format.BF16))]


def by_user(
    _: int,
    places: Sequence[Stored],
    inputs: Sequence[Tiles],
    setting: Setting,
    held: Sequence[Sequence[int]],
    rows: int,
) -> list[Write]:
    """The last input is t. `held` says which matrix of cos, and which of sin, each user meets. It reads so many `rows`
    of them: one for all heads, or one for each."""
    writes = []
    for start, count in runs(*held):
        place, x, turned = (each.window(1, start, count) for each in (places[0], inputs[0].own, inputs[3].own))
        cos, sin = (
            table.rows(0, rows).window(1, at[start], count) for table, at in zip(inputs[1:], held, strict=False)
        )
        writes.append(Write(place, rotated(Kernel(*setting), x, turned, cos, sin, Format.BF16, Format.BF16)))
    return writes


def read_as_tiles(x: Stored) -> Stored:
    """The tiles that the chip sees in the bytes of row-major matrices of 1024 values."""
    faces = x.reshape([x.shape[1], 2, 2, _FACE, _FACE])
    return keep(faces.permute([0, 1, 3, 2, 4]), Format.BF16).reshape([1, x.shape[1], PANEL, PANEL])


def read_as_rows(tiles: Stored, shape: Sequence[int]) -> Stored:
    """The inverse of `read_as_tiles`."""
    halves = tiles.reshape([shape[1], 2, _FACE, 2, _FACE])
    return keep(halves.permute([0, 1, 3, 2, 4]), Format.BF16).reshape(shape)


def by_halves(
    _: int, places: Sequence[Stored], inputs: Sequence[Tiles], asked: Setting, obeyed_from: int | None, one_row: bool
) -> list[Write]:
    """Rows from `obeyed_from` on, counted through all matrices, use the `asked` kernel."""
    heads, rows, width = places[0].shape[1:]
    width, result, tables = whole_tiles(width), inputs[0].own.array.format, inputs[1].own.array.format
    place, x = places[0].resized(width), inputs[0].rows(0, rows).resized(width)
    cos, sin = (each.rows(0, 1 if one_row else rows).resized(width) for each in inputs[1:])

    def part(t: Kernel, start: int, size: int) -> Value:
        if width == PANEL:
            turned = _turned_in_one_tile(t, x, result)
        else:
            turned = x.window(-1, 0, size) if start else pack(t.fmul(x.window(-1, size, size), -1.0), result)
        own, *angles = (each.window(-1, start, size) for each in (x, cos, sin))
        return rotated(t, own, turned, angles[0], angles[1], tables, result)

    writes, size = [], max(width // 2, PANEL)
    for start in range(0, width, size):
        value = part(Kernel(*asked) if obeyed_from == 0 else Kernel(asked[0]), start, size)
        if obeyed_from:
            row = (value.position(0) * heads + value.position(1)) * rows + value.position(2)
            value = select(less(row, obeyed_from), value, part(Kernel(*asked), start, size))
        writes.append(Write(place.window(-1, start, size), value))
    return writes


def halves_swapped(_: int, places: Sequence[Stored], inputs: Sequence[Tiles], chip: Chip) -> list[Write]:
    """Only the half that changes its sign passes the register."""
    half, format = whole_tiles(places[0].shape[-1]) // 2, places[0].array.format
    first, second = (inputs[0].own.window(-1, start, half) for start in (0, half))
    negative = pack(Kernel(chip).fmul(chop(second, 8), -1.0), format)
    return [Write(places[0].window(-1, 0, half), negative), Write(places[0].window(-1, half, half), first)]


def _turned_in_one_tile(t: Kernel, x: Value, format: Format) -> Value:
    """Of bfloat16, this is what the matrix unit makes of a product with a signed permutation."""
    first_half, other = less(x.position(-1), PANEL // 2), swap(x, PANEL // 2)
    if format is not Format.BF16:
        return select(first_half, pack(t.fmul(other, -1.0), format), other)
    turned = fit(select(first_half, negated(other), other))
    high = chop(turned, _HIGH_BITS)
    if FIDELITY_PHASES[t.fidelity] <= 2:
        return high
    return select(less(exponent_field(turned), _LOWEST_FIELD_WITH_LOW_BITS), high, turned)
