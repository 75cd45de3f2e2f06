"""Attention's arithmetic around its two products: a running softmax, over chunks of keys and over cores.

A row's *state* is its output o, its sums l and its maximum m. Each KV chunk moves it on.

See docs/spec/attention.md.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP, Primitive
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import bfloat16_reciprocal, refined_reciprocal, rough_reciprocal
from meshtwin.programs.reductions import largest, over_panels, row_sum
from meshtwin.programs.values import Value, equal, keep, larger, less, select, step
from meshtwin.programs.words import (
    INFINITY,
    SIGN,
    bfloat16_bits,
    chop,
    cut,
    even8,
    fit,
    mad,
    maximum,
    near,
    nearest_integer,
    negated,
    plus,
    polynomial,
    scaled,
    signed_like,
    times,
    to_float,
)
from meshtwin.spec import Chip, MathFidelity

HIDDEN = SIGN | INFINITY  # the score of a key that a row may not see
_WIDE_SERIES = 0.04195944, 0.16792157983, 0.49998365705, 0.99996228117, 1.00000015108
_NARROW_SERIES = 0.50628367057, 1.01508760099, 0.99984879292
_MOST_DOUBLINGS = 127


class State(NamedTuple):
    out: Value
    sums: Value  # one panel. Prefill has a sum for each lane, and decode the same one in all
    maximum: Value  # one panel, with the same in all lanes

    @staticmethod
    def of(panels: Value) -> State:
        width = panels.shape[-1] - 2 * PANEL
        return State(panels.resized(width), panels.window(-1, width, PANEL), panels.window(-1, width + PANEL, PANEL))


def packer_sum(a: Value, b: Value, fp32_dest: bool) -> Value:
    """The packer adding into memory. That is the same on every chip, and the first multiply-add gives its bits."""
    total = fit(step(Primitive.MAD, 1.0, a, b, detail=False))
    return total if fp32_dest else even8(total)


def _across(x: Value, like: Value) -> Value:
    """A row's one value, in every column."""
    return x.resized(1).expand(like.shape)


@dataclass(frozen=True)
class Attention:
    """All the settings that decide the bits."""

    chip: Chip
    fp32_dest: bool
    fidelity: MathFidelity
    approximate: bool  # math_approx_mode
    approximate_exp: bool  # exp_approx_mode
    scale: float  # a float32. Scores are never scaled: the exponentials apply it
    decode: bool
    half_tiles: bool = False
    bfloat16_sums: bool = False  # the 32-bit register's prefill, in either register, storing only bfloat16

    @cached_property
    def t(self) -> Kernel:
        return Kernel(self.chip, self.fp32_dest, self.fidelity, self.approximate)

    @property
    def _stores_bfloat16(self) -> bool:
        """Scores, weights and sums, whatever the register."""
        return self.decode or self.bfloat16_sums

    def weight(self, x: Value) -> Value:
        """The softmax's numerator, of a score less the maximum."""
        t = self.t
        if self.approximate_exp or self.half_tiles or not (self.fp32_dest or self._stores_bfloat16):
            line = mad(float(np.float32(functions.FAST_SLOPE) * np.float32(self.scale)), x, functions.FAST_OFFSET)
            weight = t.store(nearest_integer(larger(line, 0), most=32767) << 15)
        elif self.fp32_dest:
            weight = functions.full_exponential(times(x, self.scale))
        else:
            weight = functions.bfloat16_exponential(t.store(times(x, self.scale)))
        return near(weight) if self._stores_bfloat16 else weight

    def _decay(self, x: Value) -> Value:
        x = times(x, bfloat16_bits(self.scale, nearest=False))
        return functions.full_exponential(x) if self.fp32_dest else functions.bfloat16_exponential(x, at_zero=1.0017248)

    def factor(self, x: Value) -> Value:
        """What rescales earlier sums, of the old maximum less the new."""
        if self.approximate_exp:
            return near(self._decay(x))
        x = times(x, bfloat16_bits(self.scale, nearest=False))
        doublings = times(x, 1.442695)
        power = signed_like(doublings, nearest_integer(doublings, most=_MOST_DOUBLINGS))
        series = polynomial(mad(to_float(power), -0.69314718, x), *(_WIDE_SERIES if self.fp32_dest else _NARROW_SERIES))
        return select(equal(power, -_MOST_DOUBLINGS), 0, near(scaled(series, power)))

    def scores(self, products: Value, mask: Value | None, lowest: Value, highest: Value) -> Value:
        """Each row sees the columns from its `lowest` to its `highest`."""
        s = near(products) if self._stores_bfloat16 else products
        if mask is not None:
            s = self.t.fadd(s, mask) if self.fp32_dest or self.decode else packer_sum(s, mask, fp32_dest=False)
            s = near(s) if self.decode else s
        column = s.position(-1)
        return keep(select(less(column, lowest) | less(highest, column), HIDDEN, s))

    def new_maximum(self, old: Value, scores: Value) -> Value:
        return maximum(old, chop(largest(scores, -1), 8))

    def weights(self, scores: Value, maximum: Value) -> Value:
        return self.weight(self.t.fadd(scores, negated(_across(maximum, scores))))

    def sums(self, weights: Value) -> Value:
        if not self.decode:
            in_float32 = self.fp32_dest and not self.bfloat16_sums
            return over_panels(weights, 0, 0, lambda total, panel: packer_sum(total, panel, in_float32))
        if not self.half_tiles:
            return near(row_sum(self.t, weights))

        def by_halves(total: Value, panel: Value) -> Value:
            is_first = less(panel.position(-1), ROWS_PER_STEP)
            return self.t.add_lanes(self.t.add_lanes(total, panel & is_first, 1.0), panel & ~is_first, 1.0)

        return near(over_panels(weights, 0, 0, by_halves).resized(1))

    def continued(self, old: State, kv_chunk: State) -> State:
        """After any chunk but the first."""
        t = self.t
        factor = keep(self.factor(t.fadd(old.maximum, negated(kv_chunk.maximum))))
        out, sums = near(t.fmul(old.out, _across(factor, old.out))), t.fmul(old.sums, factor)
        if self._stores_bfloat16:
            sums = near(t.fadd(kv_chunk.sums, near(sums)))
        else:
            sums = t.fadd(kv_chunk.sums, sums) if self.fp32_dest else packer_sum(kv_chunk.sums, sums, fp32_dest=False)
        out = near(t.fadd(kv_chunk.out, out)) if self.decode else packer_sum(kv_chunk.out, out, fp32_dest=False)
        return State(out, sums, kv_chunk.maximum)

    def merged(self, parent: State, child: State) -> State:
        """The states of two cores, with one panel of their outputs. No lane reads another."""
        t, top = self.t, maximum(parent.maximum, child.maximum)
        ours, theirs = (self._decay(mad(top, -1.0, each.maximum)) for each in (parent, child))
        if self.fp32_dest:
            sums = near(mad(theirs, child.sums, times(ours, parent.sums)))
        else:
            sums = t.store(plus(t.store(times(theirs, child.sums)), t.store(times(ours, parent.sums))))
        parts = [near(t.fmul(x.out, near(a))) for x, a in ((parent, ours), (child, theirs))]
        return State(near(t.fadd(*parts)), sums, top)

    def result(self, state: State, sink: Value | None = None) -> Value:
        """The register before the last pack. `sink` has one more score for each row, which has no value."""
        t, out = self.t, state.out
        total = state.sums.resized(1) if self.decode else row_sum(t, state.sums)
        if sink is not None:
            out, total = self._with_sink(out, total, state.maximum.resized(1), sink)
        if self.decode:
            return near(t.fmul(out, near(self._inverse(total))))
        return t.fmul(out, keep(near(self._inverse(near(total))) if self.bfloat16_sums else self._inverse(cut(total))))

    def _with_sink(self, out: Value, total: Value, old: Value, sink: Value) -> tuple[Value, Value]:
        t = self.t
        if not (self.decode or self.fp32_dest):  # the maximum stays, so this factor can exceed 1
            return out, t.store(plus(total, self.factor(t.fadd(sink, negated(old)))))
        below = negated(maximum(old, sink))
        factor, gap = keep(self.factor(t.fadd(old, below))), t.fadd(sink, below)
        if self.decode:
            total = near(t.fadd(near(t.fmul(total, factor)), self.factor(gap)))
        else:
            total = t.fadd(self.weight(gap), t.fmul(cut(total), factor))
        return near(t.fmul(out, factor)), total

    def _inverse(self, x: Value) -> Value:
        if self.approximate:
            return self.t.store(rough_reciprocal(x))
        if self.fp32_dest:
            return refined_reciprocal(x, 2)
        return near(refined_reciprocal(x, 1)) if self.decode else bfloat16_reciprocal(x)


def scaled_mask(chip: Chip, mask: Value, format: Format, scale: float) -> Value:
    """Prefill divides a mask by the scale that the exponentials will apply."""
    with np.errstate(all="ignore"):
        factor = bfloat16_bits(float(np.float32(1) / np.float32(scale)))
    product = Kernel(chip).fmul(mask, factor) if format.block_bits else even8(times(mask, factor))
    return pack(product, format)
