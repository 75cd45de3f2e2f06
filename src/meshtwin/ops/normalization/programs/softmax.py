"""Softmax: the kernel for attention's rows, and the general one. See section 5 of docs/spec/vector.md."""

from __future__ import annotations

from meshtwin.backends.formats import PANEL, Format
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import full_reciprocal, reciprocal
from meshtwin.programs.reductions import largest, matrix_sum, over_runs, row_sum
from meshtwin.programs.values import Value, keep
from meshtwin.programs.words import INFINITY, SIGN, bfloat16_bits, cut, negated, plus

_LONG_RUN = 80 * PANEL  # values of a long row that have a sum of their own


def softmax(t: Kernel, x: Value, mask: Value | None, scale: float, between: Format, stable: bool, long: bool) -> Value:
    """The register before the last pack. Intermediates are stored in `between`."""
    stored = mask is not None or x.shape[-1] % PANEL != 0
    if mask is not None:
        x = t.fadd(pack(t.fmul(x, bfloat16_bits(scale, nearest=False)), between), mask)
    x = x.padded(-1, SIGN | INFINITY)
    if stable:
        x = keep(pack(x, between), between) if stored else x
        x = t.fadd(x, negated(largest(x, -1)))
    elif mask is None:
        x = t.store(cut(x))
    powers = keep(pack(t.store(functions.exponential(t, x)), between), between)
    total = _long_sum(t, powers) if long else row_sum(t, powers.resized(-(-x.shape[-1] // PANEL) * PANEL))
    return t.fmul(powers, t.store(full_reciprocal(total) if t.fp32_dest else reciprocal(t, total)))


def general_softmax(t: Kernel, x: Value, dim: int) -> Value:
    """Always stable, with the exact exponential. It keeps every step in the register's format."""
    shifted = t.store(cut(t.fadd(x, negated(keep(largest(x, dim))))))
    exact = functions.full_exponential if t.fp32_dest else functions.bfloat16_exponential
    powers = keep(t.store(exact(shifted)), t.format)
    is_batch = dim < len(x.shape) - 2
    total = cut(over_runs(powers, dim, 1, 0, 0, t.fadd)) if is_batch else matrix_sum(t, powers, dim, 1.0)
    return t.fmul(powers, keep(t.store(reciprocal(t, total))))


def _long_sum(t: Kernel, x: Value) -> Value:
    return over_runs(x, -1, _LONG_RUN, 0, 0, lambda total, run: cut(t.store(plus(row_sum(t, run), total))))
