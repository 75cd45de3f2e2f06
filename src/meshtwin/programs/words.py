"""Float32 words: their fields, their order, and the roundings that need no unit of the chip.

See docs/spec/formats.md.
"""

from __future__ import annotations

import math

from meshtwin.backends.program import Primitive
from meshtwin.programs.values import Value, Word, bits_of, constant, equal, less, select, smaller, step

SIGN, MAGNITUDE, EXPONENT, FRACTION = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x007FFFFF
PLACES, BIAS = 23, 127
ONE, INFINITY, NAN = 0x3F800000, EXPONENT, 0x7FC00000


def mad(x: Word, y: Word, z: Word) -> Value:
    """x * y + z on the vector unit. Give floats as floats: `1` is the word, and `1.0` the number."""
    return step(Primitive.MAD, x, y, z)


def plus(a: Word, b: Word) -> Value:
    return mad(1.0, a, b)


def times(a: Word, b: Word) -> Value:
    return mad(a, b, 0.0)


def polynomial(x: Value, *coefficients: Word) -> Value:
    """By Horner's rule, from the highest power."""
    total = constant(coefficients[0])
    for each in coefficients[1:]:
        total = mad(total, x, each)
    return total


def to_float(n: Value) -> Value:
    return step(Primitive.TO_FLOAT, n)


def to_integer(x: Value) -> Value:
    """Towards zero, clamped to the signed range."""
    return step(Primitive.TO_INTEGER, x)


def nearest_integer(x: Value, most: int) -> Value:
    """|x|, with ties away, but no more than `most`."""
    doubled = smaller(x & MAGNITUDE, float(most)) + (1 << PLACES)
    return (to_integer(doubled) + 1) >> 1


def negated(x: Value) -> Value:
    return x ^ SIGN


def with_sign_of(x: Value, magnitude: Word) -> Value:
    return x & SIGN | magnitude


def signed_like(x: Value, n: Value) -> Value:
    """The integer n, negated where x has its sign bit."""
    return select(x & SIGN, 0 - n, n)


def exponent_field(x: Value) -> Value:
    return (x & EXPONENT) >> PLACES


def significand(x: Value) -> Value:
    """x with the exponent of 1."""
    return x & (SIGN | FRACTION) | ONE


def is_nan(x: Value) -> Value:
    return less(INFINITY, x & MAGNITUDE)


def flush(x: Value) -> Value:
    """Denormals and -0 become +0."""
    return select(x & EXPONENT, x, 0)


def fit(x: Value) -> Value:
    """Flushed, with NaN as infinity."""
    return step(Primitive.ROUND, x, detail=24)


def scaled(x: Value, power: Value) -> Value:
    """fit(x * 2^power), for a normal x and a small integer."""
    field = exponent_field(x) + power
    return select(less(field, 1), 0, select(less(field, 255), x + (power << PLACES), with_sign_of(x, INFINITY)))


def chop(x: Value, bits: int) -> Value:
    """To so many significant bits, towards zero."""
    return x & -(1 << (24 - bits))


def chop8(x: Value) -> Value:
    return flush(chop(x, 8))


def near(x: Value) -> Value:
    """To bfloat16, with ties away."""
    return step(Primitive.ROUND, x, detail=8)


def even8(x: Value) -> Value:
    """To bfloat16, with ties to even. Of the NaNs, it keeps only those of `mad`."""
    return chop(x + 0x7FFF + (x >> 16 & 1), 8)


def cut(x: Value) -> Value:
    """What the matrix unit reads."""
    return flush(chop(x, 11))


def order(x: Word) -> Value:
    """A signed integer that sorts as the vector unit compares: -0 below +0, and NaN beyond the infinity of its sign.

    It is its own inverse.
    """
    x = constant(x)
    return x ^ (less(x, 0) >> 1)


def is_above(a: Word, b: Word) -> Value:
    return less(order(b), order(a))


def maximum(a: Word, b: Word) -> Value:
    return select(is_above(b, a), b, a)


def minimum(a: Word, b: Word) -> Value:
    return select(is_above(b, a), a, b)


def is_zero(x: Value) -> Value:
    """Of either sign. A denormal is not."""
    return equal(x & MAGNITUDE, 0)


def bfloat16_bits(number: float, nearest: bool = True) -> int:
    """A Python number as the host makes a bfloat16 of it: with ties to even, or chopped."""
    if math.isnan(number):
        return NAN
    bits = bits_of(number)
    return (bits + 0x7FFF + (bits >> 16 & 1) if nearest else bits) & 0xFFFF0000
