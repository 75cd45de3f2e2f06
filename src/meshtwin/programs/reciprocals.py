"""The vector unit's reciprocals. A chip starts them from an instruction of its own, or else from a polynomial.

See section 1 of docs/spec/vector.md, and docs/spec/blackhole.md.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, by_chip, larger, look_up, select
from meshtwin.programs.words import (
    BIAS,
    EXPONENT,
    INFINITY,
    PLACES,
    SIGN,
    chop8,
    mad,
    minimum,
    near,
    negated,
    polynomial,
    significand,
    times,
    with_sign_of,
)

_POLYNOMIAL = 0.323232501745224, 1.4545459747314453, 2.1212124824523926
_BFLOAT16_POLYNOMIAL = 0.32133400440216064, 1.4514148235321045, 2.120088338851929
# The instruction's fraction field, by the top 7 bits of its operand's.
_FRACTIONS = (np.rint(2**15 / (128.5 + np.arange(128))).astype(np.uint32) - 128) << 16


def reciprocal(t: Kernel, x: Value) -> Value:
    """The kind that a kernel's settings choose."""
    return rough_reciprocal(x) if t.approximate else full_reciprocal(x) if t.fp32_dest else bfloat16_reciprocal(x)


def rough_reciprocal(x: Value) -> Value:
    return _either(x, _estimate, lambda x: _by_polynomial(x, 1))


def full_reciprocal(x: Value) -> Value:
    return _either(x, _by_series, lambda x: _by_polynomial(x, 2))


def bfloat16_reciprocal(x: Value) -> Value:
    return _either(x, _nudged, lambda x: _with_exponent(x, near(_of_significand(x, _BFLOAT16_POLYNOMIAL, 1))))


def refined_reciprocal(x: Value, steps: int) -> Value:
    """For kernels that take so many of Newton's steps, whatever their settings."""
    return _either(x, lambda x: _by_newton(x, steps), lambda x: _by_polynomial(x, steps))


def _either(x: Value, with_instruction: Callable[[Value], Value], without: Callable[[Value], Value]) -> Value:
    return by_chip(x.shape, lambda chip: (with_instruction if chip.reciprocal_instruction else without)(x))


def _estimate(x: Value) -> Value:
    """The instruction, which is off by up to 0.6%."""
    field = larger((2 * BIAS - 1 << PLACES) - (x & EXPONENT), 0)
    return with_sign_of(x, select(x & EXPONENT, select(field, field | look_up(_FRACTIONS, x >> 16), 0), INFINITY))


def _nudged(x: Value) -> Value:
    """The residual's top bits carry into the estimate's last place if it is negative."""
    halfway = _estimate(x) | 0x8000
    return chop8(halfway + (mad(x, halfway, -1.0) >> 16))


def _by_series(x: Value) -> Value:
    y = _estimate(x)
    error = mad(negated(x), y, 1.0)
    return mad(minimum(mad(mad(error, error, error), error, error), 1.0), y, y)


def _by_newton(x: Value, steps: int) -> Value:
    """Zeros and infinities make the first residual a NaN, which is positive, and so keep their estimate."""
    y = estimate = _estimate(x)
    for _ in range(steps):
        y = mad(y, negated(mad(x, y, -2.0)), -0.0)
    return select(mad(x, estimate, -2.0) & SIGN, y, estimate)


def _by_polynomial(x: Value, steps: int) -> Value:
    return _with_exponent(x, _of_significand(x, _POLYNOMIAL, steps))


def _of_significand(x: Value, coefficients: tuple[float, ...], steps: int) -> Value:
    m = significand(x) | SIGN
    y = polynomial(m, *coefficients)
    for _ in range(steps):
        y = mad(y, mad(m, y, 1.0), y)
    return y


def _with_exponent(x: Value, y: Value) -> Value:
    inverse_power = larger((2 * BIAS << PLACES) - (x & EXPONENT), 0)
    return with_sign_of(x, select(x & EXPONENT, times(y, inverse_power), INFINITY))
