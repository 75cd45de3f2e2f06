"""Activations and the binary operations, from stored values to the destination register."""

import numpy as np

from meshtwin.backends.activations import table
from meshtwin.backends.protocol import Activation, Arithmetic
from meshtwin.backends.reference.rounding import (
    INFINITY,
    SMALLEST,
    Values,
    away,
    chopped,
    fit,
    flush,
    from_bits,
    power,
    rounded_even,
    to_bits,
    to_register,
    up,
)


def activate(x: Values, activation: Activation) -> Values:
    if activation is Activation.NONE:
        return x
    if activation is Activation.RELU:
        return np.where(np.signbit(x), 0.0, fit(x))
    return from_bits(table(activation)[to_bits(x) >> 16].astype(np.uint32) << 16)


def operand(x: Values) -> Values:
    """What the matrix unit reads of a stored value. Only a float32 has more than 11 bits to lose."""
    return chopped(flush(x), 11)


def split(x: Values, high_bits: int) -> tuple[Values, Values]:
    high = chopped(x, high_bits)
    return high, x - high


def combine(a: Values, b: Values, arithmetic: Arithmetic) -> Values:
    if arithmetic is Arithmetic.MUL_VECTOR:
        return _multiply_on_vector_unit(a, b)
    if arithmetic is Arithmetic.MUL_MATRIX:
        return _multiply_on_matrix_unit(operand(a), operand(b))
    if arithmetic is Arithmetic.MUL_EXACT:
        return fit(rounded_even(flush(a) * flush(b), 24))
    if arithmetic is Arithmetic.ADD_EXACT:
        return fit(rounded_even(flush(a) + flush(b), 24))
    if arithmetic is Arithmetic.ADD_VECTOR:
        return fit(rounded_even(rounded_even(operand(a) + operand(b), 24), 8))
    return add(a, b, wide=arithmetic is Arithmetic.ADD_WIDE)


def add(a: Values, b: Values, wide: bool) -> Values:
    total, _ = aligned_sum(operand(a), operand(b))
    return to_register(total, wide)


def aligned_sum(a: Values, b: Values) -> tuple[Values, Values]:
    """The matrix unit's sum of two operands, and the larger of their powers."""
    top = np.maximum(power(a), power(b))
    grid = top * 2.0**-10
    return away(a, grid) + away(b, grid), top


def _multiply_on_vector_unit(a: Values, b: Values) -> Values:
    product = flush(operand(a) * operand(b))
    not_finite = np.maximum(np.abs(a), np.abs(b)) >= INFINITY
    plus_zero = (to_bits(a) == 0) | (to_bits(b) == 0)
    product = np.where(not_finite & ~plus_zero, np.copysign(INFINITY, a * b), product)
    return fit(rounded_even(product, 8))


def _multiply_on_matrix_unit(a: Values, b: Values) -> Values:
    (a_high, a_low), (b_high, b_low) = split(a, 5), split(b, 7)
    register = np.zeros_like(a)
    for term, offset in (a_high * b_high, 0), (a_low * b_high, 5), (a_high * b_low, 7), (a_low * b_low, 12):
        nominal = power(a) * power(b) * 2.0**-offset
        grid = np.maximum(nominal, power(register)) * 2.0**-10
        total = to_register(up(term, grid) + away(register, grid), wide=False)
        register = np.where(nominal < SMALLEST, register, total)
    return register
