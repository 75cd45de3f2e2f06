"""The numbers that each element of a tiled tensor gets from the generator of the core that makes its tile."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.programs.values import Value, constant, entry
from meshtwin.programs.words import MAGNITUDE, mad, times, to_float
from meshtwin.spec import TILE_SIZE, TensorSpec
from meshtwin.spec.dtypes import ceil_div

WORD = 2**32 - 1
_HEAD_START = 96  # the steps by which seeding puts lane 0 ahead of the seed. Each further lane has two fewer
_FACES, _VECTORS = 4, 8  # of a tile, and of a face
_GOLDEN_RATIO = 0x9E3779B9  # by which a core's first tile moves its seed


def _states(seed: int, count: int) -> list[int]:
    """A shift register, into which goes the complement of the parity of bits 31, 21, 1 and 0."""
    states = [seed]
    for _ in range(count - 1):
        states.append(seed := seed >> 1 | (~(seed & 0x80200003).bit_count() & 1) << 31)
    return states


def _shares(spec: TensorSpec, cores: int) -> list[int]:
    """The tiles of each core that has any."""
    tiles = math.prod(spec.padded_shape) // TILE_SIZE**2
    return [tiles // cores + (core < tiles % cores) for core in range(min(cores, tiles))] or [1]


def _lane(x: Value) -> Value:
    """A vector is the even or the odd columns of four rows of a face."""
    return (x.position(-2) & 3) << 3 | (x.position(-1) & 15) >> 1


def _tile(x: Value) -> Value:
    tile = constant(0)
    for dim, size in enumerate(x.shape[:-2]):
        tile = tile * size + x.position(dim)
    for dim in (-2, -1):
        tile = tile * ceil_div(x.shape[dim], TILE_SIZE) + (x.position(dim) >> 5)
    return tile


def _step(x: Value, per_face: int) -> Value:
    """How many steps each element's number lies beyond the state with which its tile starts."""
    row, column = x.position(-2), x.position(-1)
    face, vector = row >> 3 & 2 | column >> 4 & 1, row >> 1 & 6 | column & 1
    return face * per_face + vector + _HEAD_START - (_lane(x) << 1)


def raw(x: Value, seeds: Sequence[int], which: Value) -> Value:
    """The generator's own words, where each tile starts again from the seed whose number is `which`."""
    length = _HEAD_START + _FACES * _VECTORS
    return entry([state for seed in seeds for state in _states(seed, length)], _step(x, _VECTORS) + which * length)


def uniform(x: Value, spec: TensorSpec, cores: int, seed: int, low: float, span: float) -> Value:
    """Float32 from `low` to `low + span`. Each core has its own seed, and each face takes one spare step."""
    stream: list[int] = []
    starts: list[int] = []
    per_tile = _FACES * (_VECTORS + 1)
    for core, tiles in enumerate(_shares(spec, cores)):
        own = min(seed + core + len(starts) * _GOLDEN_RATIO & WORD, WORD - 1)  # all ones would never change
        starts += range(len(stream), len(stream) + tiles * per_tile, per_tile)
        stream += _states(own, _HEAD_START + tiles * per_tile)
    salt = (_lane(x) << 1) - 151
    salt ^= salt << 20
    word = entry(stream, entry(starts, _tile(x)) + _step(x, _VECTORS + 1)) + (salt ^ salt << 5)
    word ^= word >> 16
    word += word << 10
    word ^= word >> 6
    word += word << 13
    word ^= word >> 16
    return mad(times(to_float(word & MAGNITUDE), 2.0**-31), span, low)
