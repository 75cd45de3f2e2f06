"""What the formulas of the elementwise functions share: the vector unit's habits, and its logarithms."""

from __future__ import annotations

from meshtwin.programs.functions import ROUNDER
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, Word, constant, equal, less, select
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
    is_nan,
    mad,
    maximum,
    minimum,
    near,
    negated,
    plus,
    polynomial,
    significand,
    times,
    to_float,
    with_sign_of,
)
from meshtwin.spec import Topic

LN_2, LOG2_E = 0.6931471805599453, 1.4426950408889634
ROOT_SEED = 0x5F1110A0  # less half of x's word, this is about 1 / sqrt(x)


def hexadecimal(numbers: str) -> list[float]:
    return [float.fromhex(each) for each in numbers.split()]


# Every polynomial is given from its highest power. A dict of them is by whether the register has 32 bits.
_LOG = {
    True: hexadecimal("-1.92cp-5 1.b84p-4 -1.0c4p-3 1.274p-3 -1.55p-3 1.998p-3 -1.00001ap-2 1.555572p-2 -1p-1"),
    False: hexadecimal("-1p-2 1.744p-2 -1.008p-1"),
}
EXPM1 = {
    True: (1.974105835e-4, 1.393107930e-3, 8.333439939e-3, 4.166680202e-2, 1.666667163e-1, 4.999999702e-1),
    False: (8.361816406e-3, 4.177856445e-2, 1.666259766e-1, 0.5),
}
_COARSE_LOG = hexadecimal("2.44734p-4 -d.e712ap-4 2.4f5388p0 -1.952992p0")


def rounded(t: Kernel, y: Value) -> Value:
    """The end of a kernel that rounds to its register."""
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    return flush(y) if t.fp32_dest else near(y)


def chopped(t: Kernel, y: Value) -> Value:
    """The end of one that just stores."""
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    return t.store(y)


def minus(a: Word, b: Word) -> Value:
    return mad(b, -1.0, a)


def is_below(a: Word, b: Word) -> Value:
    """A kernel's a < b, which is the sign of a difference. So a NaN lies beyond the infinity of its sign."""
    return less(minus(a, b), 0)


def is_over(a: Word, b: Word) -> Value:
    """A kernel's a > b."""
    return is_below(b, a)


def absolute(x: Value) -> Value:
    """The instruction, which leaves a NaN its sign."""
    return select(is_nan(x), x, x & MAGNITUDE)


def signed_as(x: Value, y: Word) -> Value:
    """y, with the sign of x in place of its own."""
    return with_sign_of(x, constant(y) & MAGNITUDE)


def between(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, float(low)), float(high))


def octave(x: Value) -> Value:
    """The exponent, as a signed integer."""
    return exponent_field(x) - BIAS


def truncated(x: Value) -> Value:
    """The whole part, by a mask, so that it keeps the sign."""
    places = octave(x)
    return x & select(less(places, 0), SIGN, select(less(places, PLACES), constant(-1) << PLACES - places, -1))


def seeded_reciprocal(x: Value, wide: bool) -> Value:
    """Of a positive x, from a first estimate that its word gives."""
    estimate = 0xFEF392E0 - x  # about -1 / x
    error = mad(x, estimate, 1.0)
    if wide:
        estimate = mad(estimate, error, estimate)
        error = mad(x, estimate, 1.0)
    return mad(negated(estimate), mad(error, error, error), negated(estimate))


def root_estimate(x: Value) -> tuple[Value, Value, Value]:
    """About 1 / sqrt(x), about sqrt(x), and how far their product is below 1."""
    seed = ROOT_SEED - (x >> 1)
    c = times(negated(seed), times(x, seed))
    inverse = times(seed, mad(c, plus(2.2533049, c), 2.2825186))
    root = times(x, inverse)
    return inverse, root, mad(negated(inverse), root, 1.0)


def coarse_root(x: Value) -> Value:
    """Two of Newton's steps towards 1 / sqrt(x), times x."""
    inverse, half = 0x5F370000 - (x >> 1), times(x, -0.5)
    for _ in range(2):
        inverse = times(mad(times(inverse, inverse), half, 1.5), inverse)
    return select(equal(x, 0) | equal(x & EXPONENT, EXPONENT), x, times(inverse, x))


def split_by_ln_2(x: Value, count: Value) -> Value:
    """x - count * log(2), with the constant in two parts."""
    return mad(count, -3.19461832987e-5, mad(count, -0.693115234375, x))


def count_of(biased: Value) -> Value:
    """The whole number that a sum with ROUNDER has left, as a float."""
    return plus(biased, -ROUNDER)


def _octaves(x: Value) -> Value:
    """What to take from x's word to bring it between 0.75 and 1.5."""
    return x - 0.75 & (SIGN | EXPONENT)


def _log_near_one(offset: Value, wide: bool) -> Value:
    return mad(polynomial(offset, *_LOG[wide]), times(offset, offset), offset)


def log(x: Value, wide: bool = True, base: int | None = None, fast: bool = False) -> Value:
    """To the base e, 2 or 10. The `fast` one does not take -0 and denormals as 0 first."""
    x = x if fast else times(x, 1.0)
    octaves = _octaves(x)
    rest, count = _log_near_one(plus(x - octaves, -1.0), wide), to_float(octaves)
    y = mad(count, 2.0**-PLACES, times(rest, LOG2_E)) if base == 2 else mad(count, LN_2 * 2.0**-PLACES, rest)
    y = times(y, 0.4342944819032518) if base == 10 else y
    unbounded = select(equal(x & EXPONENT, 0), select(x, NAN | SIGN, INFINITY | SIGN), x)
    return select(x & SIGN, NAN, select(less(x, INFINITY) & ~equal(x & EXPONENT, 0), y, unbounded))


def log1p(x: Value, wide: bool = True) -> Value:
    whole = plus(x, 1.0)
    octaves = _octaves(whole)
    offset = plus(x - octaves, mad(-0.25, -4.0 - octaves, -1.0))
    y = mad(to_float(octaves), LN_2 * 2.0**-PLACES, _log_near_one(offset, wide))
    return select(whole & SIGN, NAN, select(less(whole, INFINITY), y, whole))


def coarse_log(x: Value, cubic: list[float] = _COARSE_LOG, ln_2: float = 0.692871) -> Value:
    """A cubic in the significand, off by about 0.001."""
    return select(x, mad(to_float(octave(x)), ln_2, polynomial(significand(x), *cubic)), INFINITY | SIGN)
