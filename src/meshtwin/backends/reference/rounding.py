"""Exact arithmetic in float64, in which float32's exponent field 255 is an exponent like any other.

Infinity is then the number 2^128 and the usual NaN is 1.5 * 2^128. An exponent e is handled as the number 2^e, its
*power*, so that zero, which has no exponent, needs no case of its own: its power is 0.
"""

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Values: TypeAlias = npt.NDArray[np.float64]
Bits: TypeAlias = npt.NDArray[np.uint32]

SMALLEST = 2.0**-126  # normal number
INFINITY = 2.0**128
_FINEST = 2.0**-600  # a grid that every value lies on


def from_bits(bits: Bits) -> Values:
    field, fraction = (bits >> 23 & 255).astype(np.int32), bits & 0x7FFFFF
    significand = np.where(field > 0, fraction | 1 << 23, fraction).astype(np.float64)
    return np.ldexp(np.where(bits >> 31, -significand, significand), np.maximum(field, 1) - 150)


def to_bits(x: Values) -> Bits:
    """The inverse of `from_bits`."""
    size = np.abs(x)
    beyond = size >= INFINITY
    magnitude = np.where(beyond, size / 2, size).astype(np.float32).view(np.uint32) + (beyond.astype(np.uint32) << 23)
    return magnitude | np.signbit(x).astype(np.uint32) << 31


def power(x: Values) -> Values:
    """2^e(x), where e(x) = floor(log2 |x|); and 0 for 0."""
    return (x.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)


def even(x: Values, grid: Values) -> Values:
    """The nearest multiple of `grid`, ties to even."""
    grid = np.maximum(grid, _FINEST)
    return np.rint(x / grid) * grid


def nearest_integer_away(x: Values) -> Values:
    return np.trunc(x + np.copysign(0.5, x))


def away(x: Values, grid: Values) -> Values:
    """The nearest multiple of `grid`, ties away from zero."""
    grid = np.maximum(grid, _FINEST)
    return nearest_integer_away(x / grid) * grid


def up(x: Values, grid: Values) -> Values:
    """The nearest multiple of `grid`, ties towards plus infinity."""
    grid = np.maximum(grid, _FINEST)
    return np.floor(x / grid + 0.5) * grid


def chop(x: Values, grid: Values) -> Values:
    """The next multiple of `grid` towards zero."""
    grid = np.maximum(grid, _FINEST)
    return np.trunc(x / grid) * grid


def last_place(x: Values, bits: int) -> Values:
    """The grid on which `x` has this many significant bits."""
    return power(x) * 2.0 ** (1 - bits)


def rounded(x: Values, bits: int) -> Values:
    return away(x, last_place(x, bits))


def rounded_even(x: Values, bits: int) -> Values:
    return even(x, last_place(x, bits))


def chopped(x: Values, bits: int) -> Values:
    return chop(x, last_place(x, bits))


def flush(x: Values) -> Values:
    """Denormals and -0 become +0."""
    return np.where(np.abs(x) < SMALLEST, 0.0, x)


def fit(x: Values) -> Values:
    return np.clip(flush(x), -INFINITY, INFINITY)


def to_register(x: Values, fp32_dest: bool) -> Values:
    """What the 32-bit or the 16-bit destination register keeps of a sum."""
    return fit(rounded(x, 24 if fp32_dest else 8))
