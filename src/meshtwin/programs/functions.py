"""The vector unit's quotients, exponentials and powers, which several kernels share.

See sections 1 to 3 of docs/spec/vector.md.
"""

from __future__ import annotations

import math

from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, Word, constant, equal, larger, less, select, smaller
from meshtwin.programs.words import (
    BIAS,
    EXPONENT,
    FRACTION,
    INFINITY,
    MAGNITUDE,
    NAN,
    PLACES,
    SIGN,
    exponent_field,
    flush,
    is_nan,
    is_zero,
    mad,
    maximum,
    near,
    nearest_integer,
    negated,
    plus,
    polynomial,
    scaled,
    signed_like,
    significand,
    times,
    to_float,
    to_integer,
    with_sign_of,
)

_LOG2_E = 1.442695
_INVERSE_FACTORIALS = [1 / math.factorial(n) for n in reversed(range(8))]
ROUNDER = 1.5 * 2.0**PLACES  # a sum with it is a whole number, whose word counts from its own
FAST_SLOPE, FAST_OFFSET = 369.3299255371094, 32500.818359375


def wide_quotient(a: Value, b: Value) -> Value:
    """a / b. Zeros, infinities and NaN act as in IEEE, and denormals as zeros."""
    top, bottom = significand(a), significand(b)
    r = refined_reciprocal(bottom, 1)
    q = times(top, r)
    finite = scaled(mad(mad(q, negated(bottom), top), r, q), exponent_field(a) - exponent_field(b))
    (a_zero, a_endless), (b_zero, b_endless) = ((equal(x & EXPONENT, 0), equal(x & EXPONENT, EXPONENT)) for x in (a, b))
    undefined = is_nan(a) | is_nan(b) | a_zero & b_zero | a_endless & b_endless
    defined = select(a_endless | b_zero, with_sign_of(a ^ b, INFINITY), select(a_zero | b_endless, 0, finite))
    return select(undefined, with_sign_of(select(is_nan(b), b, a ^ b), NAN), defined)


def exponential(t: Kernel, x: Value) -> Value:
    """The kind that a kernel's settings choose."""
    return fast_exponential(x) if t.approximate else full_exponential(x) if t.fp32_dest else bfloat16_exponential(x)


def fast_exponential(x: Value) -> Value:
    """A straight line to the result's bits, off by up to 3%."""
    return nearest_integer(mad(FAST_SLOPE, maximum(x, -88.5), FAST_OFFSET), most=65535) << 15


def bfloat16_exponential(x: Value, at_zero: float = 1.001953125) -> Value:
    return near(power_of_two(mad(x, 1.4426950216293335, float(BIAS)), at_zero))


def power_of_two(field: Value, at_zero: float) -> Value:
    """2^(field - 127). The whole part is the result's exponent field, and a parabola in the rest its fraction."""
    fixed_point = to_integer(smaller(larger(field, 0), 255.0) + (PLACES << PLACES))
    y = polynomial(to_float(fixed_point & FRACTION), 4.791750143340323e-15, 7.839635491371155e-8, at_zero)
    return y & FRACTION | fixed_point & EXPONENT


def full_exponential(x: Value) -> Value:
    beyond = 512  # so many doublings leave float32's range, either way
    doublings = times(_LOG2_E, x)
    count = nearest_integer(doublings, most=beyond)
    j = to_float(power := signed_like(doublings, count))
    f = mad(j, -1.42860677e-6, mad(j, -0.693145752, x))
    r = polynomial(f, 1.37805939e-3, 8.37312452e-3, 4.16695364e-2, 0.166664720, 0.499999851, 1.0, 1.0)
    return select(equal(count, beyond), select(is_nan(x), x, select(x & SIGN, 0, INFINITY)), scaled(r, power))


def power(a: Value, b: Value) -> Value:
    """a^b as 2^(b * log2 |a|), both by short polynomials."""
    series = map(float.fromhex, ("0x2.44734p-4", "-0xd.e712ap-4", "0x2.4f5388p0", "-0x1.952992p0"))
    logarithm = mad(polynomial(significand(a & MAGNITUDE), *series), _LOG2_E, to_float(exponent_field(a) - BIAS))
    z = maximum(times(b, logarithm), -float(BIAS))
    shifted = select(equal(z & EXPONENT, EXPONENT), z, doubled(z, PLACES))  # from 2^105 on, it wraps round
    n = to_integer(plus(shifted, BIAS * 2.0**PLACES))
    u = times(times(0.40196114e-7, to_float((n & FRACTION) + 16338663)), to_float((n & FRACTION) + 22030))
    return _with_signs(a, b, n & EXPONENT | to_integer(u) & FRACTION)


def doubled(x: Value, times: Word) -> Value:
    """x * 2^times, by its exponent alone, which wraps round."""
    return x & ~EXPONENT | x + (constant(times) << PLACES) & EXPONENT


def series_exponential(x: Value) -> Value:
    """Near 0, by the first eight terms."""
    return polynomial(x, *_INVERSE_FACTORIALS)


def wide_power(a: Value, b: Value) -> Value:
    """The same on the 32-bit register, for a scalar b."""
    total, lost = _exponent_of_two(a, b, 1.003, 0.244)
    count, rest = _split(maximum(total, -126.99999237060547), lost)
    r = mad(rest, 0.693359375, times(rest, -2.1219444e-4))
    tail = plus(times(r, polynomial(r, *_INVERSE_FACTORIALS[:5])), 0.5)  # the compiler leaves this one step unfused
    series = polynomial(r, tail, 1.0, 1.0)
    return _with_signs(a, b, select(less(total, 128.0), flush(doubled(series, count)), INFINITY))


def wide_tensor_power(a: Value, b: Value) -> Value:
    """For a tensor b. This kernel follows IEEE where the base is zero; the others give NaN or +0."""
    total, lost = _exponent_of_two(a, b, 1.0, 0.2426406871192851)
    vanishes = plus(total, float(BIAS)) & SIGN
    count, rest = _split(select(vanishes, -float(BIAS), total), select(vanishes, 0, lost))
    y = full_exponential(times(rest, math.log(2)))
    y = select(less(exponent_field(y) + count - 255, 0), doubled(y, count), INFINITY)
    whole = nearest_integer(b, most=32767)
    y = select(a & SIGN, select(equal(to_float(whole), b & MAGNITUDE), y & MAGNITUDE | whole << 31, NAN), y)
    of_zero = select(is_nan(b), NAN, y & SIGN | select(b & SIGN, INFINITY, 0))
    return flush(select(is_zero(a) & ~is_zero(b), of_zero, y))


def _exponent_of_two(a: Value, b: Value, intercept: float, slope: float) -> tuple[Value, Value]:
    """b * log2 |a|, and what its rounding lost. A reciprocal on the way starts from the given line."""
    m = significand(select(is_nan(a), a, a & MAGNITUDE))  # the instruction leaves a NaN its sign
    is_high = ~less(m, 2**0.5)
    m, octaves = select(is_high, doubled(m, -1), m), to_float(exponent_field(a) - BIAS - is_high)
    below = plus(m, 1.0)
    inverse = plus(intercept, negated(times(slope, below)))
    for _ in range(3):
        inverse = times(
            inverse, plus(2.0, negated(times(below, inverse)))
        )  # the chip rounds a product that it subtracts
    z = times(plus(m, -1.0), inverse)
    logarithm = times(2.0, times(z, polynomial(times(z, z), *(1 / n for n in range(11, 0, -2)))))
    spread = times(b, 4097.0)
    b_high = mad(mad(b, -1.0, spread), -1.0, spread)
    low = mad(mad(b_high, -1.0, b), octaves, times(b, times(logarithm, 1 / math.log(2))))
    high = times(b_high, octaves)
    total = plus(high, low)
    return total, mad(mad(high, -1.0, total), -1.0, low)


def _split(total: Value, lost: Value) -> tuple[Value, Value]:
    """The nearest whole number, and the rest."""
    rounded = plus(total, ROUNDER)
    return rounded - ROUNDER, plus(mad(plus(rounded, -ROUNDER), -1.0, total), lost)


def _with_signs(a: Value, b: Value, y: Value) -> Value:
    """a^b, from |a|^b."""
    whole = signed_like(b, nearest_integer(b, most=32767))
    y = select(a & SIGN, select(equal(to_float(whole), b), y | whole << 31, NAN), y)
    return select(is_zero(a) & ~equal(b, 0), select(less(b, 0), NAN, 0), y)
