"""The tangent, the hyperbolic functions, and the inverses of both kinds."""

from __future__ import annotations

import math

import torch

from meshtwin.ops.eltwise.activations import unary
from meshtwin.ops.eltwise.vector_unit import (
    EXPM1,
    LN_2,
    ROOT_SEED,
    absolute,
    coarse_root,
    count_of,
    hexadecimal,
    is_below,
    is_over,
    log1p,
    minus,
    octave,
    root_estimate,
    rounded,
    seeded_reciprocal,
    signed_as,
)
from meshtwin.programs.functions import ROUNDER, doubled
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, equal, less, select
from meshtwin.programs.words import (
    EXPONENT,
    INFINITY,
    MAGNITUDE,
    NAN,
    PLACES,
    SIGN,
    is_nan,
    mad,
    nearest_integer,
    plus,
    polynomial,
    significand,
    times,
    to_float,
)
from meshtwin.spec import UnaryOpType as Type

RIGHT_ANGLE = math.pi / 2
_UNIT = -0.95, 0.95
_HUGE = 2.0**28  # from here, x * x + 1 is x * x
_RIGHT_ANGLE_IN_PARTS = hexadecimal("1.92p0 1.fbp-12 1.51p-22 1.0b4612p-34")
_TAN = {
    True: hexadecimal("1.fa9f82p-9 1.2b404p-10 1.4787dp-7 1.620abcp-6 1.ba5716p-5 1.111072p-3 1.555556p-2"),
    False: hexadecimal("1.4f1f4ep-4 1.02b98p-3 1.55953p-2"),
}
ATAN_HEAD = hexadecimal("1.01cp-8 -1.4bcp-6 1.93p-5 -1.48cp-4 1.bd4p-4 -1.24p-3")
_ATAN = *ATAN_HEAD, *hexadecimal("1.999384p-3 -1.555552p-2")
_NARROW_ATAN = -4.4326744973659515e-2, 0.15557900071144104, -0.325808584690094, 0.9997878670692444
_ASIN = hexadecimal("1.9ep-5 1.364p-6 1.7dcp-5 1.329a74p-4 1.55578cp-3")
_ACOS = hexadecimal("1.83p-5 1.cap-8 1.158p-5 1.6acp-5 1.33411ep-4 1.555552p-3")
_NARROW_ASIN = 0.08314884454011917, 0.06381262838840485, 0.1677122563123703, 0.9999786019325256
_ASINH = 4.375355784e-3, -1.484858524e-2, 2.785361186e-2, -4.417778924e-2, 7.495806366e-2, -1.666652262e-1, 1.0
_EXP = {
    True: (1.37805939e-3, 8.37312452e-3, 4.16695364e-2, 1.66664720e-1, 4.99999851e-1, 1.0, 1.0),
    False: (0.038877178, 0.168174848, 0.500122011, 0.999963462, 1.0),
}


@unary(torch.tan, Type.TAN, domain=(-1.3, 1.3), verified="unary")
def tan(t: Kernel, x: Value) -> Value:
    """The tangent of each value, in radians."""
    turns = mad(x, 2 / math.pi, ROUNDER)
    for part in _RIGHT_ANGLE_IN_PARTS:
        x = mad(count_of(turns), -part, x)
    square = times(x, x)
    excess = times(polynomial(square, *_TAN[t.fp32_dest]), square)
    y = mad(excess, x, x)
    # After an odd number of right angles, it is -1 / y.
    m = significand(y) | SIGN
    inverse = polynomial(m, 0.323232501745224, 1.4545459747314453, 2.1212124824523926)
    inverse = times(mad(inverse, mad(m, inverse, 1.0), inverse), times(~y & (SIGN | EXPONENT), 0.5))
    if t.fp32_dest:
        lost = mad(excess, x, minus(x, y))
        inverse = mad(mad(lost, inverse, mad(y, inverse, 1.0)), inverse, inverse)
    return rounded(t, select(turns & 1 | is_nan(turns), inverse, y))  # the chip's NaN is odd


@unary(torch.atan, Type.ATAN, verified="unary")
def atan(t: Kernel, x: Value) -> Value:
    """The angle whose tangent is each value, in radians."""
    size = x & MAGNITUDE
    is_steep = ~less(size, 1.0)
    if t.fp32_dest:
        inverse = select(less(octave(x), 26), seeded_reciprocal(size, wide=True), times(size - 1, 0.0))
        slope = select(is_steep, inverse, size)
        square = times(slope, slope)
        angle = mad(polynomial(square, *_ATAN), times(square, slope), slope)
    else:
        slope = select(is_steep, refined_reciprocal(size, 2), size)
        angle = times(polynomial(times(slope, slope), *_NARROW_ATAN), slope)
    return rounded(t, select(is_nan(x), NAN, signed_as(x, select(is_steep, minus(RIGHT_ANGLE, angle), angle))))


def _narrow_asin(x: Value) -> Value:
    """Near the ends it is worked out from half of the angle's complement."""
    size = absolute(x)
    is_inner = is_below(size, 0.625)
    z = select(is_inner, size, coarse_root(times(minus(1.0, size), 0.5)))
    angle = times(z, polynomial(times(z, z), *_NARROW_ASIN))
    return signed_as(x, select(is_inner, angle, mad(-2.0, angle, RIGHT_ANGLE)))


def _wide_arc(x: Value, series: list[float]) -> tuple[Value, Value, Value]:
    """Whether x is far from the ends; the arcsine of its size, or else half the arccosine; whether it is past them."""
    size = absolute(x)
    is_inner, half_gap = is_below(size, 0.5625), times(minus(1.0, size), 0.5)
    _, root, lack = root_estimate(half_gap)
    z = select(is_inner, size, mad(lack, times(0.5, root), root))
    square = times(z, z)
    return is_inner, mad(times(polynomial(square, *series), square), z, z), less(half_gap, 0)


@unary(torch.asin, Type.ASIN, domain=_UNIT, verified="unary")
def asin(t: Kernel, x: Value) -> Value:
    """The angle whose sine is each value, in radians."""
    if not t.fp32_dest:
        return rounded(t, select(is_over(absolute(x), 1.0), NAN, _narrow_asin(x)))
    is_inner, angle, is_outside = _wide_arc(x, _ASIN)
    return rounded(t, select(is_outside, NAN, signed_as(x, select(is_inner, angle, mad(-2.0, angle, RIGHT_ANGLE)))))


@unary(torch.acos, Type.ACOS, domain=_UNIT, verified="unary")
def acos(t: Kernel, x: Value) -> Value:
    """The angle whose cosine is each value, in radians."""
    if not t.fp32_dest:
        return rounded(t, select(is_over(absolute(x), 1.0), NAN, minus(RIGHT_ANGLE, _narrow_asin(x))))
    is_inner, angle, is_outside = _wide_arc(x, _ACOS)
    angle = signed_as(x ^ is_inner, angle)
    angle = select((angle | is_inner) & SIGN, plus(angle, RIGHT_ANGLE), angle)
    return rounded(t, select(is_outside, NAN, select(is_inner, angle, plus(angle, angle))))


def _doublings(t: Kernel, size: Value) -> tuple[Value, Value]:
    """How often e^size doubles, up to 255, and the exponent that is left."""
    count = nearest_integer(times(size, 1.442695), most=255)
    whole = to_float(count)
    return count, mad(whole, -1.42860677e-6, mad(whole, -0.693145752, size)) if t.fp32_dest else mad(whole, -LN_2, size)


@unary(torch.cosh, Type.COSH, verified="unary")
def cosh(t: Kernel, x: Value) -> Value:
    """The hyperbolic cosine of each value."""
    size = x & MAGNITUDE
    count, rest = _doublings(t, size)
    quarter = times(polynomial(rest, *_EXP[t.fp32_dest]), count + 125 << PLACES)  # of e^size, which would overflow
    quarter = select(less(count, 130), quarter, times(size, INFINITY))
    half = plus(quarter, quarter)
    both = mad(seeded_reciprocal(quarter, t.fp32_dest), 0.125, half)
    return rounded(t, select(less(octave(quarter), 24), both, half))


@unary(torch.sinh, Type.SINH, verified="unary")
def sinh(t: Kernel, x: Value) -> Value:
    """The hyperbolic sine of each value."""
    size = x & MAGNITUDE
    count, rest = _doublings(t, size)
    scale = (count << PLACES) + 0.25
    quarter = mad(mad(polynomial(rest, *EXPM1[t.fp32_dest]), times(rest, rest), rest), scale, plus(scale, -0.25))
    quarter = select(less(count, 130), quarter, times(size, INFINITY))  # of e^size - 1
    half = plus(quarter, quarter)
    both = mad(half, seeded_reciprocal(mad(4.0, quarter, 1.0), t.fp32_dest), half)
    y = select(less(octave(quarter), -27), x, select(less(octave(quarter), 23), both, half))
    return rounded(t, signed_as(x, y))


def _root(t: Kernel, x: Value) -> Value:
    half, inverse = doubled(x, -1), ROOT_SEED - (x >> 1)
    for _ in range(2 + t.fp32_dest):
        inverse = times(inverse, minus(1.5, times(times(half, inverse), inverse)))
    root = times(x, inverse)
    return select(x, mad(times(0.5, minus(x, times(root, root))), inverse, root), 0)


def _log_of_sum(t: Kernel, less_one: Value, is_huge: Value) -> Value:
    """log(1 + less_one), whose argument passes through the register. A huge one stands for twice as much."""
    y = log1p(t.store(less_one), t.fp32_dest)
    return select(is_huge, plus(y, LN_2), y)


@unary(torch.acosh, Type.ACOSH, domain=(1.1, 9), verified="unary")
def acosh(t: Kernel, x: Value) -> Value:
    """The inverse of the hyperbolic cosine."""
    gap, is_huge = plus(x, -1.0), ~is_below(x, _HUGE)
    y = _log_of_sum(t, select(is_huge, gap, plus(gap, _root(t, times(plus(x, 1.0), gap)))), is_huge)
    return rounded(t, select(gap, select(gap & SIGN, NAN, y), 0))


@unary(torch.asinh, Type.ASINH, verified="unary")
def asinh(t: Kernel, x: Value) -> Value:
    """The inverse of the hyperbolic sine."""
    size, square = absolute(x), times(x, x)
    is_huge = ~is_below(size, _HUGE)
    moderate = mad(square, seeded_reciprocal(plus(1.0, _root(t, mad(x, x, 1.0))), t.fp32_dest), size)
    y = _log_of_sum(t, select(is_huge, plus(size, -1.0), moderate), is_huge)
    return rounded(t, signed_as(x, select(is_below(size, 0.75), times(size, polynomial(square, *_ASINH)), y)))


@unary(torch.atanh, Type.ATANH, domain=_UNIT, verified="unary")
def atanh(t: Kernel, x: Value) -> Value:
    """The inverse of the hyperbolic tangent."""
    size = absolute(x)
    ratio = times(plus(size, size), seeded_reciprocal(minus(1.0, size), t.fp32_dest))
    y = select(equal(size, 1.0), INFINITY, times(0.5, log1p(t.store(ratio), t.fp32_dest)))
    return rounded(t, select(is_over(size, 1.0), NAN, signed_as(x, y)))
