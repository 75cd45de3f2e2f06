"""The random numbers of `sampling`. A core's state is the seed that would put its generators where they are."""

from __future__ import annotations

from meshtwin.programs.values import Value, constant, fold, smaller
from meshtwin.programs.words import MAGNITUDE, times, to_float, to_integer

_HEAD_START = 96  # the steps by which seeding puts lane 0 ahead of the seed. Each further lane has two fewer
_STEPS_OF_A_TILE = 4 * 9  # for each face, one for each of its 8 vectors and one more


def _advanced(state: Value, steps: int) -> Value:
    """A shift register, into which goes the complement of the parity of bits 31, 21, 1 and 0."""
    return fold(steps, state, state.shape, lambda s, _: s >> 1 | ~(s >> 31 ^ s >> 21 ^ s >> 1 ^ s) << 31)


def _digit(state: Value, lane: int) -> Value:
    """From 0 to 255."""
    salt = constant(2 * lane - 151)
    salt ^= salt << 20
    x = _advanced(state, _HEAD_START - 2 * lane) + (salt ^ salt << 5)
    x ^= x >> 16
    x += x << 10
    x ^= x >> 6
    x += x << 13
    x ^= x >> 16
    return smaller(to_integer(times(to_float(x & MAGNITUDE), 2.0**-23)), 255)


def draw(state: Value) -> Value:
    """A multiple of 2^-16, from 0 up to 1."""
    return times(to_float(_digit(state, 0) << 8 | _digit(state, 1)), 2.0**-16)


def after_a_draw(state: Value) -> Value:
    """If nothing else on the core takes a random number."""
    return _advanced(state, _STEPS_OF_A_TILE)
