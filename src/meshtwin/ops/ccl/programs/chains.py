"""A collective's sums, in which partial sums hop from device to device and are packed at each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import format_of
from meshtwin.backends.program import Affine, Program
from meshtwin.ops.ccl.programs.copies import in_pairs, listed
from meshtwin.ops.ccl.rules.orders import Order, goes_forward
from meshtwin.programs.conversions import typecast
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value, constant, fold, look_up, select
from meshtwin.programs.words import cut
from meshtwin.spec import Chip, DataType
from meshtwin.spec.dtypes import tiles


class Terms(NamedTuple):
    """What the sums of one reduce-scatter have in common."""

    chip: Chip
    shape: tuple[int, int, int, int]  # of a slice
    dtype: DataType  # in which they travel
    fp32_dest: bool
    workers: int  # for Order.ROUND
    band: tuple[int, int] | None = None  # if the shape is only some of a slice's panels: the first, and how many it has


class Form(NamedTuple):
    """How many terms each of a sum's two chains has in the even chunks of tiles, and in the odd ones.

    The two counts differ by at most one: the shorter chain lacks the longer one's first term.
    """

    left: tuple[int, int]
    right: tuple[int, int]
    order: Order
    result: DataType
    forward: bytes = b""  # for Order.ROUND, if not by the workers: for each tile, whether it takes the left chain


@lru_cache(maxsize=1024)
def chain_sum(terms: Terms, form: Form) -> Program:
    """It is given the terms' array and the result's. A job lists the slots of the result, the owner's copy, the longer
    left chain and the longer right one."""
    t, shape, format = Kernel(terms.chip, terms.fp32_dest), terms.shape, format_of(terms.dtype)
    chunk, (_, matrices, rows, columns) = t.chip.register_tiles(t.fp32_dest), shape

    def term(entry: Affine) -> Value:
        return Stored(Array(shape, format, 0, entry))

    def hop(a: Value, b: Value) -> Value:
        return pack(t.fadd(a, b), format)

    own = term(Affine(1))
    first_panel, panels = terms.band or (0, tiles(columns))
    tile = (own.position(2) >> 5) * panels + (own.position(3) >> 5) + first_panel  # within its matrix

    def chain(first: int, counts: tuple[int, int]) -> Value:
        start, rest = term(Affine(first)) if max(counts) else constant(0), max(counts) - 1
        if counts[0] != counts[1]:
            shorter = term(Affine(first + 1)) if rest else constant(0)
            longer, is_odd = hop(start, shorter) if rest else start, tile & chunk
            start = select(is_odd, longer, shorter) if counts[1] > counts[0] else select(is_odd, shorter, longer)
            first, rest = first + 1, rest - 1
        return fold(rest, start, shape, lambda total, i: hop(total, term(i.plus(first + 1)))) if rest > 0 else start

    left, right = chain(2, form.left), chain(2 + max(form.left), form.right)
    match form.order:
        case Order.LINE:
            total = hop(left, right) if max(form.left) and max(form.right) else left if max(form.left) else right
        case Order.RING:
            total = pack(t.accumulate(cut(right), own, left), format)
        case Order.ROUND:
            per_matrix = tiles(rows) * panels
            forward = _table([*form.forward] or goes_forward(matrices * per_matrix, terms.workers, chunk))
            total = select(look_up(forward, own.position(1) * per_matrix + tile), left, right)
        case Order.DIRECT | Order.PAIRS:
            total = pack(in_pairs(t, listed(form.left[0], shape, format, first=2)), format)
    if form.result is not terms.dtype:
        total = typecast(total, terms.dtype, form.result)
    return lower([Write(Stored(Array(shape, format_of(form.result), 1, Affine(0))), total)], arrays=2)


def _table(flags: Sequence[int]) -> np.ndarray:
    return np.pad(np.array(flags, np.uint32), (0, (1 << len(flags).bit_length()) - len(flags)))
