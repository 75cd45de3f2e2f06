"""The vector unit's functions on the 32-bit register. On the 16-bit one, most are tables in `programs/tables`."""

from __future__ import annotations

from meshtwin.ops.eltwise.vector_unit import (
    EXPM1,
    LN_2,
    LOG2_E,
    absolute,
    between,
    count_of,
    hexadecimal,
    is_below,
    minus,
    root_estimate,
)
from meshtwin.programs.functions import ROUNDER, doubled, fast_exponential, power_of_two, series_exponential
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
    signed_like,
    times,
    to_float,
    with_sign_of,
)

# Every polynomial is given from its highest power.
_SINE = hexadecimal("1.5dc908p-19 -1.9f70fp-13 1.110edap-7 -1.55554cp-3")
_PI = hexadecimal("1.92p1 1.fbp-11 1.51p-21 1.0b4612p-33")  # in parts, whose products with a count lose little
_TANH_EXPM1 = 1.974105835e-4, 1.393318176e-3, 8.331298828e-3, 4.166680202e-2, 1.666667163e-1, 0.5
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
_NARROW_ERF_ABOVE = 7.4481184425e-4, 4.5400281738e-2, 2.7609212279e-1, 1.1280932447
_NARROW_ERF_BELOW = 2.4813862145e-5, 8.2844606784e-3, 1.367576481e-1, 5.7439188334e-1, 1.0
_EXP2 = hexadecimal("1.41cp-13 1.5f4p-10 1.3b4p-7 1.c6afd8p-5 1.ebfbap-3 1.62e42ep-1 1p0")
_LOG_SIGMOID = (
    *(7.4961114648886e-8, 7.1853546614875086e-6, 5.3185409342404455e-5, -2.8794066747650504e-4),
    *(-0.00330807245336473, 0.0031102809589356184, 0.12142381817102432, 0.49275708198547363, 0.6924354434013367),
)
COARSE_ONE = 1.0017248  # what the short exponential of several kernels gives at 0


def sqrt(x: Value, fast: bool = False) -> Value:
    """The `fast` one makes no exception of a negative value."""
    inverse, root, lack = root_estimate(x)
    y = select(less(x - INFINITY, 0), mad(lack, times(0.5, root), root), inverse)
    return flush(y if fast else select(is_zero(x), 0, select(x & SIGN, NAN, y)))


def rsqrt(x: Value, fast: bool = False) -> Value:
    inverse, _, lack = root_estimate(x)
    y = mad(lack, doubled(inverse, -1), inverse)
    return flush(select(is_zero(x) | equal(x, INFINITY), INFINITY - x, y if fast else select(x & SIGN, NAN, y)))


def coarse_exponential(x: Value) -> Value:
    """Off by up to 0.2%, and not yet rounded to the register."""
    return power_of_two(mad(x, 1.4426950216293335, float(BIAS)), COARSE_ONE)


def exp2(x: Value) -> Value:
    count = signed_like(x, nearest_integer(x, most=32767))
    rest = minus(x, to_float(count))
    y = polynomial(rest, *_EXP2)
    field, beyond = exponent_field(y) + count, times(polynomial(rest, *_EXP2[:4]), INFINITY)
    return select(less(field, 255) & ~less(absolute(x), 0), select(less(field, 1), 0, doubled(y, count)), beyond)


def expm1(x: Value) -> Value:
    """Half of it is worked out, which cannot overflow early."""
    doublings = mad(1.442695, x, ROUNDER)
    count = count_of(doublings)
    rest = mad(count, -1.42860677e-6, mad(count, -0.693145752, x))
    doubles_once = equal(count, 1.0)
    y = mad(polynomial(rest, *EXPM1[True]), times(rest, rest), select(doubles_once, plus(rest, 0.5), rest))
    scale = (doublings << PLACES) + 0.5
    offset, distance = plus(scale, -0.5), plus(plus(count, -1.0), -1.0)
    half = plus(mad(y, scale, plus(minus(scale, offset), -0.5)), offset)
    half = select(less(absolute(distance), 126.5), half, select(distance & SIGN, -0.5, times(distance, INFINITY)))
    return select(count, times(select(doubles_once, y, half), 2.0), y)


def log_sigmoid(x: Value) -> Value:
    """x below -4, a polynomial up to 4, and from there on the fast exponential."""
    middle = select(is_below(negated(x), 4.0), negated(polynomial(negated(x), *_LOG_SIGMOID)), x)
    return flush(select(is_below(negated(x), -4.0), negated(flush(fast_exponential(flush(negated(x))))), middle))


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
    rest = mad(to_float(doublings), -LN_2, twice)
    scale = doublings + (BIAS - 1) << PLACES & EXPONENT
    above = mad(mad(polynomial(rest, *_TANH_EXPM1), times(rest, rest), rest), scale, plus(scale, -0.5))
    below = plus(above, 1.0)
    seed = 0xFEF30000 - below  # about -1 / below
    error = mad(below, seed, 1.0)
    inverse = mad(seed, mad(error, error, error), seed)
    quotient = times(above, inverse)
    y = select(less(exponent_field(x), BIAS - 12), x, mad(mad(below, quotient, above), inverse, quotient))
    return flush(with_sign_of(x, select(less(doublings, 61), y, mad(twice - 1, 0.0, 1.0)) & MAGNITUDE))


def erf(x: Value, wide: bool = True, steps: int = 2) -> Value:
    """A quotient of polynomials, with a reciprocal of so many steps."""
    x = with_sign_of(x, minimum(absolute(x), 10.0))
    series = (_ERF_ABOVE, _ERF_BELOW) if wide else (_NARROW_ERF_ABOVE, _NARROW_ERF_BELOW)
    above, below = (polynomial(times(x, x), *each) for each in series)
    return between(times(times(above, x), refined_reciprocal(below, steps)), -1.0, 1.0)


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
        rounded = mad(size | SIGN, LOG2_E, ROUNDER)
        count = plus(rounded, -ROUNDER)
        series = series_exponential(mad(count, -3.19461832987e-5, mad(count, -0.693115234375, size | SIGN)))
        # As on the chip, the count of doublings is right only within 2^22, and the exponent wraps round.
        field = exponent_field(series) + (rounded - ROUNDER)
        power = select(less(0, field), series & ~EXPONENT | field << PLACES & EXPONENT, 0)
        tail = times(power, polynomial(power, 0.333333343, -0.5, 1.0))
    near_zero = polynomial(size, *(_SOFTPLUS if wide else _NARROW_SOFTPLUS))
    return plus(maximum(x, 0.0), select(less(5.0, size), tail, near_zero))
