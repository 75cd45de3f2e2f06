"""What each binary operation leaves in the register. Which unit does the work depends on the operands' formats.

See section 5 of docs/spec/formats.md, and section 3 of docs/spec/vector.md.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import Format
from meshtwin.ops.eltwise.vector_unit import (
    absolute,
    chopped,
    is_below,
    is_over,
    minus,
    rounded,
    signed_as,
    truncated,
)
from meshtwin.programs import functions
from meshtwin.programs.conversions import integer_to_float
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import bfloat16_reciprocal, refined_reciprocal
from meshtwin.programs.values import Value, constant, equal, less, select, within
from meshtwin.programs.words import (
    INFINITY,
    MAGNITUDE,
    NAN,
    SIGN,
    even8,
    flush,
    is_nan,
    is_zero,
    mad,
    near,
    negated,
    order,
    plus,
    signed_like,
    times,
    to_float,
    to_integer,
    with_sign_of,
)
from meshtwin.spec import DataType, Topic


class Pair(NamedTuple):
    """Two float operands as the kernel reads them."""

    a: Value
    b: Value
    formats: tuple[Format, Format]
    fast: bool  # fast_and_approximate_mode

    def both(self, format: Format) -> bool:
        return self.formats == (format, format)


class Relation(NamedTuple):
    """Masks. Where neither is set, a is above b, or one of them is NaN."""

    below: Value
    same: Value
    ordered: Value | int = -1


def add(t: Kernel, x: Pair) -> Value:
    if x.both(Format.F32):
        return plus(x.a, x.b)
    return t.fadd(x.a, x.b) if x.fast else even8(plus(x.a, x.b))


def subtract(t: Kernel, x: Pair) -> Value:
    return add(t, x._replace(b=negated(x.b)))


def multiply(t: Kernel, x: Pair) -> Value:
    if not x.both(Format.F32) and (x.fast or any(each.block_bits for each in x.formats)):
        return t.fmul(x.a, x.b)
    return times(x.a, x.b) if t.fp32_dest else select(x.a, select(x.b, even8(times(x.a, x.b)), 0), 0)


def divide(t: Kernel, x: Pair) -> Value:
    if t.fp32_dest:
        return functions.wide_quotient(x.a, x.b)
    if x.fast:
        return t.fmul(x.a, pack(bfloat16_reciprocal(x.b), x.formats[1]))
    return select(x.b, even8(times(x.a, refined_reciprocal(x.b, 2))), with_sign_of(x.a, INFINITY))


def compare(t: Kernel, x: Pair) -> Relation:
    if not (x.both(Format.BF16) or x.both(Format.F32)):
        difference = t.fadd(x.a, negated(x.b))
        return Relation(less(difference, 0), equal(difference, 0))
    ordered = ~(is_nan(x.a) | is_nan(x.b))
    same = equal(flush(x.a), flush(x.b))
    return Relation(less(order(x.a), order(x.b)) & ~same & ordered, same & ordered, ordered)


def compare_integers(a: Value, b: Value, dtype: DataType) -> Relation:
    return Relation(less(a, b) if dtype is DataType.INT32 else less(a ^ SIGN, b ^ SIGN), equal(a, b))


def integer_quotient(a: Value, b: Value, floor: bool) -> Value:
    """Of int32, exactly: two estimates in float32 come within one of it. A divisor of 0 gives what the chip's does."""
    top, bottom = signed_like(a, a), signed_like(b, b)
    divisor = integer_to_float(bottom, DataType.UINT32)
    quotient = to_integer(functions.wide_quotient(integer_to_float(top, DataType.UINT32), divisor))
    quotient += to_integer(functions.wide_quotient(to_float(top - quotient * bottom), divisor))
    quotient += less(top - quotient * bottom, 0)
    quotient -= ~less(top - quotient * bottom ^ SIGN, bottom ^ SIGN)
    by_zero = select(top >> 1, 65536, 3) - (within(top - 1, 2) & 2048) - (less(top, 0) & 2)
    quotient = select(b, quotient, by_zero)
    if floor:
        quotient -= less(a ^ b, 0) & ~equal(quotient * bottom, top)
    return signed_like(a ^ b, quotient)


def true_quotient(t: Kernel, x: Pair) -> Value:
    """Of int32 that have been made floats: a product with the reciprocal, mended once."""
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    inverse = refined_reciprocal(x.b, 2)
    estimate = times(x.a, inverse)
    mended = select(is_zero(x.b), estimate, mad(minus(x.a, times(estimate, x.b)), inverse, estimate))
    return select(equal(x.a, x.b) & ~equal(x.a, 0), 1.0, flush(mended))


def unsigned_quotient(a: Value, b: Value) -> Value:
    """Twice that of half of a, which is an int32, and then at most one more."""
    quotient = select(b & SIGN, 0, integer_quotient(a >> 1, b, floor=False) << 1)
    return select(b, quotient - ~less(a - quotient * b ^ SIGN, b ^ SIGN), 0)


def integer_power(n: Value, exponent: int) -> Value:
    """Modulo 2^32, by squaring."""
    result = constant(1)
    for bit in f"{exponent:b}":
        result = result * result * n if bit == "1" else result * result
    return result


def whole_part(x: Value, towards: int = 0) -> Value:
    """The next whole number towards zero, or with -1 or 1, towards that infinity. Denormals count."""
    n = to_integer(x)
    if towards:
        outward = less(x, 0) if towards < 0 else less(0, x)
        n += ~(equal(to_float(n), x) | is_zero(x)) & outward & towards
    return select(less(x & MAGNITUDE, 2.0**23), to_float(n), x)


def remainder(t: Kernel, x: Pair) -> Value:
    """With b's sign. The quotient is an estimate, so the result may need one more b added, or one taken away."""
    rest = minus(x.a, times(whole_part(times(x.a, refined_reciprocal(x.b, 2)), -1), x.b))
    rest = select(less(rest ^ x.b, 0) & ~equal(rest, 0), plus(rest, x.b), rest)
    fewer = minus(rest, x.b)
    too_far = is_over(x.a, 0) & is_over(x.b, 0) & ~less(fewer, 0) | less(x.a & x.b, 0) & ~is_over(fewer, 0)
    return rounded(t, select(x.b, select(too_far, fewer, rest), NAN))


def float32_reciprocal(number: float) -> float:
    """As the host works it out for a kernel."""
    with np.errstate(all="ignore"):
        return float(1 / np.float32(number))


def scalar_over(t: Kernel, value: float, x: Value, rounding_mode: str | None) -> Value:
    """value / x, as the value times a rounded reciprocal."""
    y = times(refined_reciprocal(x, 2) if t.fp32_dest else near(refined_reciprocal(x, 1)), float(value))
    return chopped(t, y if rounding_mode is None else whole_part(y, -(rounding_mode == "floor")))


def scalar_remainder(t: Kernel, x: Value, divisor: float) -> Value:
    """Of the sizes, by the divisor's reciprocal; then turned to the divisor's side. It is chopped to the register."""
    size = abs(float(divisor))
    rest = minus(x & MAGNITUDE, times(whole_part(times(x & MAGNITUDE, float32_reciprocal(size))), size))
    rest = select(less(x, 0) & ~is_zero(rest), plus(negated(rest), size), rest)
    rest = select(rest, plus(rest, -size), 0) | SIGN if divisor < 0 else rest & MAGNITUDE
    for _ in range(10):  # as often as the chip tries
        rest = select(less(rest, size), rest, plus(rest, -size))
    return t.store(select(equal(rest & MAGNITUDE, size), 0, rest)) if size else constant(NAN)


def fmod(t: Kernel, x: Pair) -> Value:
    """With a's sign. The quotient is an estimate, so the result may be mended by one b."""
    size = absolute(x.b)
    rest = minus(x.a, times(truncated(times(x.a, refined_reciprocal(x.b, 2))), x.b))
    rest = select(is_below(absolute(rest), size), rest, select(rest & SIGN, plus(rest, size), minus(rest, size)))
    rest = select(
        x.a & SIGN, select(is_over(rest, 0), minus(rest, size), rest), select(rest & SIGN, plus(rest, size), rest)
    )
    return rounded(t, select(x.b, select(equal(x.a, x.b), 0, rest), NAN))


def scalar_fmod(t: Kernel, x: Value, divisor: float) -> Value:
    """Of the sizes, by the divisor's reciprocal. It is chopped to the register."""
    size, top = abs(float(divisor)), absolute(x)
    estimate = times(top, float32_reciprocal(size))
    quotient = truncated(estimate)
    too_many = less(estimate & MAGNITUDE, 2.0**23) & is_over(times(quotient, size), top)
    rest = (
        signed_as(x, minus(top, times(select(too_many, plus(quotient, -1.0), quotient), size)))
        if size
        else constant(NAN)
    )
    for _ in range(10):  # as often as the chip tries
        rest = select(is_below(rest, size), rest, plus(rest, -size))
    return chopped(t, select(equal(minus(absolute(rest), size), 0), 0, rest))


def integer_remainder(a: Value, b: Value, dtype: DataType) -> Value:
    return a - b * (integer_quotient(a, b, floor=True) if dtype is DataType.INT32 else unsigned_quotient(a, b))
