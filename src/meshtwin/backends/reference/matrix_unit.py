"""How the matrix unit adds one block of products to its register."""

import numpy as np

from meshtwin.backends.protocol import PANEL, MatmulPlan
from meshtwin.backends.reference.elementwise import split
from meshtwin.backends.reference.rounding import (
    SMALLEST,
    Values,
    away,
    chopped,
    nearest_integer_away,
    power,
    rounded_even,
    to_register,
    up,
)

GROUP = 8
HIGH, LOW = 0, 1
PHASES = ((HIGH, HIGH, 0), (HIGH, LOW, 5), (LOW, HIGH, 7), (LOW, LOW, 12))  # part of A, part of W, exponent offset


def accumulate(register: Values, a: Values, w: Values, plan: MatmulPlan) -> Values:
    """register + a @ w, for operands of whole tiles."""
    a_parts, w_parts = split(a, 7), split(chopped(w, 10), 5)
    phases = [(a_parts[i], w_parts[j], offset) for i, j, offset in PHASES[: plan.phases]]
    if plan.fast:
        total = register + sum(a_part @ w_part for a_part, w_part, _ in phases)
        return to_register(rounded_even(total, 24), plan.wide)
    a_powers, w_powers = power(a), power(w)
    for tile in range(0, len(w), PANEL):
        groups = [slice(k, k + GROUP) for k in range(tile, tile + PANEL, GROUP)]
        tops = [_products(a_powers, w_powers, group).max(axis=0) for group in groups]
        for a_part, w_part, offset in phases:
            sums = [
                _group_sum(_products(a_part, w_part, group), top * 2.0**-offset)
                for group, top in zip(groups, tops, strict=True)
            ]
            register = _step(register, sums[0], sums[1], plan.wide)
            register = _step(register, sums[2], sums[3], plan.wide)
    return register


def _products(a: Values, w: Values, group: slice) -> Values:
    """`[k, row, column]`."""
    return a.T[group, :, None] * w[group, None, :]


def _group_sum(products: Values, top: Values) -> tuple[Values, Values]:
    """The sum of a group's rounded products, and its power. Both are 0 where the group is absent."""
    present = top >= SMALLEST
    grid = np.maximum(top, SMALLEST) * 2.0**-10
    return nearest_integer_away(products / grid).sum(axis=0) * grid * present, top * present


def _step(register: Values, first: tuple[Values, Values], second: tuple[Values, Values], wide: bool) -> Values:
    (sum0, top0), (sum1, top1) = first, second
    top = np.maximum(np.maximum(top0, top1), power(register))
    for places in (23,) if wide else (23, 10):
        grid = top * 2.0**-places
        sum0, sum1, register = up(sum0, grid), up(sum1, grid), away(register, grid)
    total = sum0 + sum1 + register
    if wide:  # silicon's quirk: a sum of exactly minus one unit comes out 2^27 times too large
        total = np.where(total == -grid, -16 * top, total)
    return to_register(total, wide)
