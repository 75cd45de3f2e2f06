"""A collective's sums, in which partial sums hop from device to device and are packed at each."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine, Program
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value, constant, fold, select
from meshtwin.programs.words import cut
from meshtwin.spec import Chip
from meshtwin.spec.dtypes import tiles


class Terms(NamedTuple):
    """What the sums of one reduce-scatter have in common."""

    chip: Chip
    shape: tuple[int, int, int]  # of a slice: matrices, rows and columns
    format: Format
    wide: bool


class Form(NamedTuple):
    """How many terms each of a sum's two chains has in the even chunks of tiles, and in the odd ones.

    The two counts differ by at most one: the shorter chain lacks the longer one's first term.
    """

    left: tuple[int, int]
    right: tuple[int, int]
    adds_own: bool  # then the chains meet the owner's copy in the register, and an empty one counts as zero


@lru_cache(maxsize=1024)
def chain_sum(terms: Terms, form: Form) -> Program:
    """It is given the terms' array and the result's. A job lists the slots of the result, the owner's copy, the longer
    left chain and the longer right one."""
    t, shape, format = Kernel(terms.chip, terms.wide), terms.shape, terms.format

    def term(entry: Affine) -> Value:
        return Stored(Array(shape, format, 0, entry))

    def hop(a: Value, b: Value) -> Value:
        return pack(t.fadd(a, b), format)

    def chain(first: int, counts: tuple[int, int]) -> Value:
        start, rest = term(Affine(first)) if max(counts) else constant(0), max(counts) - 1
        if counts[0] != counts[1]:
            tile = (start.position(1) >> 5) * tiles(shape[2]) + (start.position(2) >> 5)
            shorter = term(Affine(first + 1)) if rest else constant(0)
            longer, is_odd = hop(start, shorter) if rest else start, tile & t.chip.register_tiles(t.wide)
            start = select(is_odd, longer, shorter) if counts[1] > counts[0] else select(is_odd, shorter, longer)
            first, rest = first + 1, rest - 1
        return fold(rest, start, shape, lambda total, i: hop(total, term(i.plus(first + 1)))) if rest > 0 else start

    left, right = chain(2, form.left), chain(2 + max(form.left), form.right)
    if form.adds_own:
        total = pack(t.accumulate(cut(right), term(Affine(1)), left), format)
    else:
        total = hop(left, right) if max(form.left) and max(form.right) else left if max(form.left) else right
    return lower([Write(Stored(Array(shape, format, 1, Affine(0))), total)], arrays=2)
