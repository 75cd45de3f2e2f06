"""The sums of a reduce-scatter, which round at every hop."""

import functools

import numpy as np

from meshtwin.backends.protocol import NONE, PANEL, Format, Indices, Packed, ReducePlan
from meshtwin.backends.reference.conversion import pack
from meshtwin.backends.reference.elementwise import add, aligned_sum, operand
from meshtwin.backends.reference.rounding import Values, away, power, to_register, up
from meshtwin.backends.reference.storage import format_of, read


def reduce(pool: Packed, plan: ReducePlan, job: int) -> Values:
    variants = [_sum(pool, chains, int(plan.own[job]), plan.wide) for chains in plan.chains[job]]
    if len(variants) == 1:
        return variants[0]
    _, panels, rows, _ = pool.shape
    row, column = np.ogrid[:rows, : panels * PANEL]
    tile = row % plan.matrix_rows // PANEL * panels + column // PANEL
    return np.where(tile // (4 if plan.wide else 8) % 2 == 0, variants[0], variants[1])


def _sum(pool: Packed, chains: Indices, own: int, wide: bool) -> Values:
    format = format_of(pool)

    def hop(a: Values, b: Values) -> Values:
        return pack(add(a, b, wide), format)

    def chain(slots: Indices) -> Values | None:
        members = [read(pool[slot]) for slot in slots.tolist() if slot != NONE]
        return functools.reduce(hop, members) if members else None

    sides = [chain(slots) for slots in chains]
    if own == NONE:
        return functools.reduce(hop, [side for side in sides if side is not None])
    mine = read(pool[own])
    left, right = (np.zeros_like(mine) if side is None else side for side in sides)
    return _three_way(mine, left, right, format, wide)


def _three_way(own: Values, left: Values, right: Values, format: Format, wide: bool) -> Values:
    """The ring's last step: `right` is in the register, and the two others are added on top of it."""
    total, top = aligned_sum(operand(own), operand(left))
    right = operand(right)
    grid = np.maximum(top, power(right)) * (2.0**-23 if wide else 2.0**-10)
    return pack(to_register(up(total, grid) + away(right, grid), wide), format)
