"""The vector unit's functions on the 32-bit register. On the 16-bit one, most are tables in `programs/tables`."""

from __future__ import annotations

from meshtwin.programs.functions import ROUNDER, doubled, series_exponential
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, equal, less, select
from meshtwin.programs.words import (
    BIAS,
    EXPONENT,
    INFINITY,
    MAGNITUDE,
    NAN,
    PLACES,
    SIGN,
    exponent_field,
    flush,
    is_above,
    is_zero,
    mad,
    maximum,
    minimum,
    nearest_integer,
    negated,
    plus,
    polynomial,
    times,
    to_float,
    with_sign_of,
)


def _floats(hexadecimal: str) -> list[float]:
    return [float.fromhex(each) for each in hexadecimal.split()]


# Every polynomial is given from its highest power.
_LOG = _floats("-1.92cp-5 1.b84p-4 -1.0c4p-3 1.274p-3 -1.55p-3 1.998p-3 -1.00001ap-2 1.555572p-2 -1p-1")
_SINE = _floats("1.5dc908p-19 -1.9f70fp-13 1.110edap-7 -1.55554cp-3")
_PI = _floats("1.92p1 1.fbp-11 1.51p-21 1.0b4612p-33")  # in parts, whose products with a count lose little
_EXPM1 = 1.974105835e-4, 1.393318176e-3, 8.331298828e-3, 4.166680202e-2, 1.666667163e-1, 0.5
_ERF_ABOVE = (
    *(-2.8632063387e-10, 2.7384647439e-8, 1.7678321456e-5, 6.1307044234e-4),
    *(5.6230435148e-3, 6.213343516e-2, 2.1477432549e-1, 1.1283791065),
)
_ERF_BELOW = (
    *(-6.7350725691e-12, -3.5153888689e-9, 1.3156344494e-6, 1.3179056987e-4),
    *(1.9545555115e-3, 1.9642570987e-2, 1.2961706519e-1, 5.2367275953e-1, 1.0),
)
_SOFTPLUS = (
    *(-4.8245715334e-7, 2.1285692128e-5, -3.4358495031e-4, 2.7290175203e-3, -1.0528374463e-2),
    *(5.6753782555e-3, 1.2186349183e-1, -4.9926245213e-1, 6.9310557842e-1),
)
_NARROW_SOFTPLUS = (
    *(-3.1273466851e-5, 5.0152968088e-4, -1.8627923291e-3, -1.3000584069e-2),
    *(1.4279095486e-1, -5.0932420424e-1, 6.9423984729e-1),
)
_LN_2, _LOG2_E = 0.6931471805599453, 1.4426950408889634


def _root_estimate(x: Value) -> tuple[Value, Value, Value]:
    """About 1 / sqrt(x), about sqrt(x), and how far their product is below 1."""
    seed = 0x5F1110A0 - (x >> 1)
    c = times(negated(seed), times(x, seed))
    inverse = times(seed, mad(c, plus(2.2533049, c), 2.2825186))
    root = times(x, inverse)
    return inverse, root, mad(negated(inverse), root, 1.0)


def sqrt(x: Value) -> Value:
    inverse, root, lack = _root_estimate(x)
    y = select(less(x, INFINITY), mad(lack, times(0.5, root), root), inverse)
    return flush(select(is_zero(x), 0, select(x & SIGN, NAN, y)))


def rsqrt(x: Value) -> Value:
    inverse, _, lack = _root_estimate(x)
    y = select(x & SIGN, NAN, mad(lack, doubled(inverse, -1), inverse))
    return flush(select(is_zero(x) | equal(x, INFINITY), INFINITY - x, y))


def _octaves(x: Value) -> Value:
    """What to take from x's word to bring it between 0.75 and 1.5."""
    return x - 0.75 & (SIGN | EXPONENT)


def _log_near_one(offset: Value) -> Value:
    return mad(polynomial(offset, *_LOG), times(offset, offset), offset)


def log(x: Value, base_two: bool = False) -> Value:
    x = times(x, 1.0)
    octaves = _octaves(x)
    rest, count = _log_near_one(plus(x - octaves, -1.0)), to_float(octaves)
    y = mad(count, 2.0**-PLACES, times(rest, _LOG2_E)) if base_two else mad(count, _LN_2 * 2.0**-PLACES, rest)
    return select(is_zero(x), SIGN | INFINITY, select(x & SIGN, NAN, select(less(x, INFINITY), y, x)))


def log1p(x: Value) -> Value:
    whole = plus(x, 1.0)
    octaves = _octaves(whole)
    offset = plus(x - octaves, mad(-0.25, -4.0 - octaves, -1.0))
    y = mad(to_float(octaves), _LN_2 * 2.0**-PLACES, _log_near_one(offset))
    return select(whole & SIGN, NAN, select(less(whole, INFINITY), y, whole))


def sine(x: Value, cosine: bool = False) -> Value:
    """After taking away whole half turns, or for the cosine, an odd number of quarter turns."""
    rounded = plus(mad(x, 0.31830987334251404, 0.5), ROUNDER) if cosine else mad(x, 0.31830987334251404, ROUNDER)
    turns = plus(rounded, -ROUNDER)
    turns = mad(turns, 2.0, -1.0) if cosine else turns
    for part in _PI:
        x = mad(turns, -part / (1 + cosine), x)
    square, x = times(x, x), x ^ rounded << 31
    return mad(polynomial(square, *_SINE), times(x, square), x)


def tanh(x: Value) -> Value:
    """h / (h + 1), where h is half of expm1(2 |x|)."""
    doublings, twice = nearest_integer(times(x, 2 * 1.442695), most=255), plus(x, x) & MAGNITUDE
    rest = mad(to_float(doublings), -_LN_2, twice)
    scale = doublings + (BIAS - 1) << PLACES & EXPONENT
    above = mad(mad(polynomial(rest, *_EXPM1), times(rest, rest), rest), scale, plus(scale, -0.5))
    below = plus(above, 1.0)
    seed = 0xFEF30000 - below  # about -1 / below
    error = mad(below, seed, 1.0)
    inverse = mad(seed, mad(error, error, error), seed)
    quotient = times(above, inverse)
    y = select(less(exponent_field(x), BIAS - 12), x, mad(mad(below, quotient, above), inverse, quotient))
    return flush(with_sign_of(x, select(less(doublings, 61), y, mad(twice - 1, 0.0, 1.0)) & MAGNITUDE))


def erf(x: Value) -> Value:
    x = with_sign_of(x, minimum(x & MAGNITUDE, 10.0))
    square = times(x, x)
    y = times(times(polynomial(square, *_ERF_ABOVE), x), refined_reciprocal(polynomial(square, *_ERF_BELOW), 2))
    return minimum(maximum(y, -1.0), 1.0)


def gelu(x: Value) -> Value:
    error = erf(times(x, 0.5**0.5))
    y = times(x, select(equal(error, -1.0), 2.0**-25, mad(0.5, error, 0.5)))
    return select(is_above(x, -5.54259443), y, plus(x, negated(x)))


def tanh_gelu(x: Value) -> Value:
    half = times(0.5, x)
    return mad(half, tanh(times(0.7978845608028654, times(x, mad(0.044715, times(x, x), 1.0)))), half)


def softplus_of_scaled(x: Value, wide: bool) -> Value:
    """max(x, 0) and a polynomial in |x|. Beyond 5 that is a series in exp(-|x|), or unless `wide`, nothing."""
    size = x & MAGNITUDE
    tail: Value | int = 0
    if wide:
        rounded = mad(size | SIGN, _LOG2_E, ROUNDER)
        count = plus(rounded, -ROUNDER)
        series = series_exponential(mad(count, -3.19461832987e-5, mad(count, -0.693115234375, size | SIGN)))
        # As on the chip, the count of doublings is right only within 2^22, and the exponent wraps round.
        field = exponent_field(series) + (rounded - ROUNDER)
        power = select(less(0, field), series & ~EXPONENT | field << PLACES & EXPONENT, 0)
        tail = times(power, polynomial(power, 0.333333343, -0.5, 1.0))
    near_zero = polynomial(size, *(_SOFTPLUS if wide else _NARROW_SOFTPLUS))
    return plus(maximum(x, 0.0), select(less(5.0, size), tail, near_zero))
