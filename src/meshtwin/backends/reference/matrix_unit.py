"""The matrix unit: every sum and product enters the register by the same step."""

from collections.abc import Iterator

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.backends.reference.rounding import (
    SMALLEST,
    Values,
    away,
    chopped,
    flush,
    nearest_integer_away,
    power,
    rounded_even,
    to_register,
    up,
)

GROUP = 8
HIGH, LOW = 0, 1
FIDELITY_PHASES = (
    (HIGH, HIGH, 0),
    (HIGH, LOW, 5),
    (LOW, HIGH, 7),
    (LOW, LOW, 12),
)  # part of A, part of W, exponent offset
GroupSum = tuple[Values, Values]  # and its power. Both are 0 where the group is absent
_ABSENT: GroupSum = np.zeros(1), np.zeros(1)


def operand(x: Values) -> Values:
    """What the matrix unit reads of a stored value. Only a float32 has more than 11 bits to lose."""
    return chopped(flush(x), 11)


def add(a: Values, b: Values, fp32_dest: bool, register: Values = _ABSENT[0], accumulator_bug: bool = False) -> Values:
    """register + (a + b)."""
    a, b = operand(a), operand(b)
    top = np.maximum(power(a), power(b))
    return _step(
        register, (away(a, top * 2.0**-10) + away(b, top * 2.0**-10), top), _ABSENT, fp32_dest, accumulator_bug
    )


def multiply(a: Values, b: Values, fidelity_phases: int, fp32_dest: bool) -> Values:
    """The first operand is cut as weights are, and the second as activations. Nothing cancels, so no bug shows."""
    return sum_products(
        _ABSENT[0], operand(b)[None], operand(a)[None], fidelity_phases, fp32_dest, accumulator_bug=False
    )


def sum_products(
    register: Values, a: Values, w: Values, fidelity_phases: int, fp32_dest: bool, accumulator_bug: bool
) -> Values:
    """register + the sum of a * w over their first dim, which is at most a tile long."""
    groups = [slice(k, k + GROUP) for k in range(0, max(len(a), len(w)), GROUP)]
    a_powers, w_powers = power(a), power(w)
    tops = [(a_powers[group] * w_powers[group]).max(axis=0) for group in groups]
    for a_part, w_part, offset in _phases(a, w, fidelity_phases):
        sums = [
            _group_sum(a_part[group] * w_part[group], top * 2.0**-offset)
            for group, top in zip(groups, tops, strict=True)
        ]
        for first, second in zip(sums[::2], [*sums[1::2], _ABSENT], strict=False):
            register = _step(register, first, second, fp32_dest, accumulator_bug)
    return register


def multiply_block(
    register: Values, a: Values, w: Values, fidelity_phases: int, fp32_dest: bool, accumulator_bug: bool, fast: bool
) -> Values:
    """register + a @ w, for operands of whole tiles."""
    if fast:
        total = register + sum(a_part @ w_part for a_part, w_part, _ in _phases(a, w, fidelity_phases))
        return to_register(rounded_even(total, 24), fp32_dest)
    for tile in range(0, len(w), PANEL):
        k = slice(tile, tile + PANEL)
        register = sum_products(register, a.T[k, :, None], w[k, None, :], fidelity_phases, fp32_dest, accumulator_bug)
    return register


def _phases(a: Values, w: Values, count: int) -> Iterator[tuple[Values, Values, int]]:
    a_parts, w_parts = _split(a, 7), _split(chopped(w, 10), 5)
    return ((a_parts[i], w_parts[j], offset) for i, j, offset in FIDELITY_PHASES[:count])


def _split(x: Values, high_bits: int) -> tuple[Values, Values]:
    high = chopped(x, high_bits)
    return high, x - high


def _group_sum(products: Values, top: Values) -> GroupSum:
    present = top >= SMALLEST
    grid = np.maximum(top, SMALLEST) * 2.0**-10
    return nearest_integer_away(products / grid).sum(axis=0) * grid * present, top * present


def _step(register: Values, first: GroupSum, second: GroupSum, fp32_dest: bool, accumulator_bug: bool) -> Values:
    (sum0, top0), (sum1, top1) = first, second
    top = np.maximum(np.maximum(top0, top1), power(register))
    for places in (23,) if fp32_dest else (23, 10):
        grid = top * 2.0**-places
        sum0, sum1, register = up(sum0, grid), up(sum1, grid), away(register, grid)
    total = sum0 + sum1 + register
    if fp32_dest and accumulator_bug:  # a sum of exactly minus one unit comes out 2^27 times too large
        total = np.where(total == -grid, -16 * top, total)
    return to_register(total, fp32_dest)
