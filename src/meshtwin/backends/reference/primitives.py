"""The arithmetic of each primitive, on arrays of words whose last dim is the lane."""

from collections.abc import Callable
from typing import Any

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Accumulation, Primitive
from meshtwin.backends.reference import conversion, matrix_unit, vector_unit
from meshtwin.backends.reference.rounding import Bits, Values, flush, from_bits, to_bits


def _on_integers(function: Callable[..., Any]) -> Callable[..., Bits]:
    return lambda _, *words: function(*(each.view(np.int32) for each in words)).astype(np.int32).view(np.uint32)


def _on_floats(function: Callable[..., Values]) -> Callable[..., Bits]:
    return lambda detail, *words: to_bits(function(detail, *map(from_bits, words)))


def _all_lanes(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x, (*x.shape[:-1], PANEL))


def _row_sum(how: Accumulation, d: Values, s: Values, x: Values) -> Values:
    lanes = np.moveaxis(matrix_unit.operand(_all_lanes(x))[..., None], -2, 0)
    factors = np.broadcast_to(matrix_unit.operand(s[..., :1]), (PANEL, *s.shape[:-1], 1))
    return matrix_unit.sum_products(flush(d[..., :1]), lanes, factors, *how)


def _column_sum(how: Accumulation, d: Values, s: Values, *rows: Values) -> Values:
    factors = np.broadcast_to(matrix_unit.operand(s), (len(rows), *s.shape))
    return matrix_unit.sum_products(flush(d), factors, matrix_unit.operand(np.stack(np.broadcast_arrays(*rows))), *how)


# Each takes the step's detail, and then its operands.
ARITHMETIC: dict[Primitive, Callable[..., Bits]] = {
    Primitive.AND: _on_integers(np.bitwise_and),
    Primitive.OR: _on_integers(np.bitwise_or),
    Primitive.XOR: _on_integers(np.bitwise_xor),
    Primitive.ADD: _on_integers(np.add),
    Primitive.SUBTRACT: _on_integers(np.subtract),
    Primitive.MULTIPLY: _on_integers(np.multiply),
    Primitive.SHIFT_LEFT: lambda _, a, b: a << (b & 31),
    Primitive.SHIFT_RIGHT: lambda _, a, b: a >> (b & 31),
    Primitive.MINIMUM: _on_integers(np.minimum),
    Primitive.MAXIMUM: _on_integers(np.maximum),
    Primitive.LESS: _on_integers(lambda a, b: np.where(a < b, -1, 0)),
    Primitive.EQUAL: _on_integers(lambda a, b: np.where(a == b, -1, 0)),
    Primitive.SELECT: _on_integers(np.where),
    Primitive.SWAP: lambda bit, x: _all_lanes(x)[..., np.arange(PANEL) ^ bit],
    Primitive.MAD: _on_floats(lambda revised, x, y, z: vector_unit.mad(x, y, z, revised)),
    Primitive.TO_FLOAT: _on_integers(lambda x: x.astype(np.float32).view(np.int32)),
    Primitive.TO_INTEGER: lambda _, x: np.clip(from_bits(x), -(2**31), 2**31 - 1).astype(np.int32).view(np.uint32),
    Primitive.ROUND: _on_floats(lambda bits, x: conversion.packer_round(x, bits)),
    Primitive.SHARE: _on_floats(lambda format, x: conversion.share(_all_lanes(x), format)),
    Primitive.FADD: _on_floats(lambda how, a, b: matrix_unit.add(a, b, how.fp32_dest)),
    Primitive.ACCUMULATE: _on_floats(
        lambda how, d, a, b: matrix_unit.add(a, b, how.fp32_dest, flush(d), how.accumulator_bug)
    ),
    Primitive.FMUL: _on_floats(lambda how, a, b: matrix_unit.multiply(a, b, how.fidelity_phases, how.fp32_dest)),
    Primitive.ROW_SUM: _on_floats(_row_sum),
    Primitive.COLUMN_SUM: _on_floats(_column_sum),
}
