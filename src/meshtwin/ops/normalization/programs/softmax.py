"""Softmax: the kernel for attention's rows, and the general one. See section 5 of docs/spec/vector.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.backends.formats import PANEL, Format
from meshtwin.ops.normalization.programs.norms import read
from meshtwin.ops.normalization.rules.softmax import LONG_RUN
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import full_reciprocal, reciprocal
from meshtwin.programs.reductions import largest, matrix_sum, over_runs, row_sum
from meshtwin.programs.values import NOWHERE, Stored, Value, constant, divided, indexed, keep, less, select
from meshtwin.programs.words import INFINITY, SIGN, bfloat16_bits, chop8, cut, negated, plus
from meshtwin.spec.dtypes import whole_tiles


def softmax(
    t: Kernel,
    scores: Stored,
    mask: Value | None,
    scale: float,
    between: Format,
    stable: bool,
    long: bool,
    hides_padding: bool = True,
) -> Value:
    """The register before the last pack. Intermediates are stored in `between`."""
    x, is_float32 = read(t, scores), scores.array.format is Format.F32
    if not hides_padding:
        x, mask = x.resized(width := whole_tiles(x.shape[-1])), mask and mask.resized(width)
    stored = mask is not None or x.shape[-1] % PANEL != 0
    if mask is not None:
        x = t.fmul(x, bfloat16_bits(scale, nearest=False))
        x = t.fadd(pack(x if long else _last_tile_again(t, x, is_float32), between), mask)
        x = _last_tile_again(t, x, False) if long else x
    x = x.padded(-1, SIGN | INFINITY)
    if stable:
        x = keep(pack(x, between), between) if stored else x
        x = t.fadd(x, negated(largest(x, -1) if is_float32 else chop8(largest(x, -1))))
    elif mask is None:
        x = t.store(cut(x))
    powers = keep(pack(t.store(functions.exponential(t, x)), between), between)
    total = _long_sum(t, powers) if long else row_sum(t, powers.resized(-(-x.shape[-1] // PANEL) * PANEL))
    inverse = t.store(full_reciprocal(total) if t.fp32_dest else reciprocal(t, total))
    return t.fmul(powers, inverse).resized(scores.shape[-1])


def _last_tile_again(t: Kernel, x: Value, as_float32: bool) -> Value:
    """To hide its padding, a last tile goes from the register back to the matrix unit, which shortens it."""
    whole, rest = divmod(x.shape[-1], PANEL)
    return select(less(x.position(-1), whole * PANEL), x, t.fadd(x if as_float32 else chop8(x), 0)) if rest else x


def general_softmax(t: Kernel, x: Value, dim: int, by_tile: bool) -> Value:
    """Always stable, with the exact exponential. It keeps every step in the register's format. A dim that is too long
    for L1 is added up `by_tile` first."""
    shifted = t.store(cut(t.fadd(x, negated(keep(largest(x, dim))))))
    exact = functions.full_exponential if t.fp32_dest else functions.bfloat16_exponential
    powers = keep(t.store(exact(shifted)), t.format)
    is_batch = dim < len(x.shape) - 2
    terms = keep(over_runs(powers, dim, PANEL, 0, 0, t.fadd, PANEL), t.format) if by_tile else powers
    total = cut(over_runs(powers, dim, 1, 0, 0, t.fadd)) if is_batch else matrix_sum(t, terms, dim, 1.0)
    return t.fmul(powers, keep(t.store(reciprocal(t, total))))


def cyclic_rows(mask: Stored, shape: Sequence[int]) -> Value:
    """For each row of a tensor of `shape`, the mask's next, and after the last its first. Padding rows count."""
    height, width = mask.shape[-2:]
    first, period = mask.reshape((math.prod(mask.shape[:-1]), width)).window(0, 0, height), whole_tiles(height)
    if len(shape) > 1 and height == shape[-2]:
        return first.resized(shape[-1])
    anywhere, row, padded = constant(0).expand(shape), constant(0), [*shape[:-2], *map(whole_tiles, shape[-2:-1])]
    for dim, size in enumerate(padded):
        row = row * size + anywhere.position(dim)
    row = divided(row, period, math.prod(padded))[1]
    return indexed(first.window(0, 0).resized(shape[-1]), select(less(row, height), row, NOWHERE))


def joined_rows(mask: Stored, shape: Sequence[int]) -> Value:
    """Of a [B, 1, W / 32, 32], as [B, 1, 1, W]."""
    return mask.reshape((shape[0], 1, 1, whole_tiles(shape[-1]))).resized(shape[-1])


def _long_sum(t: Kernel, x: Value) -> Value:
    return over_runs(x, -1, LONG_RUN * PANEL, 0, 0, lambda total, run: cut(t.store(plus(row_sum(t, run), total))))
