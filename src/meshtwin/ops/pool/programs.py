"""The largest value and the average of each window of a padded image. See section 7 of docs/spec/convolution.md."""

from __future__ import annotations

import numpy as np

from meshtwin.backends.formats import Format
from meshtwin.backends.program import ROWS_PER_STEP, Affine
from meshtwin.ops.pool.rules import Pool
from meshtwin.ops.sliding_window.programs import corners
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import (
    NOWHERE,
    Stored,
    Value,
    Word,
    constant,
    entry,
    equal,
    fold,
    indexed,
    keep,
    larger,
    select,
    smaller,
    within,
)
from meshtwin.programs.words import SIGN, bfloat16_bits, fit, order
from meshtwin.spec.dtypes import ceil_div


def _shape(pool: Pool) -> tuple[int, ...]:
    return pool.window.batch, *pool.window.output, pool.channels


def _offsets(pool: Pool, count: int) -> Value:
    """Of so many taps' pixels from the first, in reading order. Those beyond the kernel read zeros."""
    window = pool.window
    row, column = np.indices(window.kernel).reshape(2, -1)
    offsets = row * window.dilation[0] * window.padded[1] + column * window.dilation[1]
    taps = constant(0).expand((count,)).position(0)
    return keep(entry(np.pad(offsets, (0, count - window.taps), constant_values=NOWHERE), taps))


def largest(image: Stored, pool: Pool) -> Value:
    first, offsets = corners(image, pool.window, _shape(pool)), _offsets(pool, pool.window.taps)

    def take(best: Value, tap: Affine) -> Value:
        return larger(best, order(indexed(first, offsets.window(0, tap))))

    return fit(order(fold(pool.window.taps, SIGN, first.shape, take)))


def index_of(best: Value, image: Stored, pool: Pool) -> Value:
    """Of the first of the image's own pixels in each window that has this value, counted through that image."""
    window, shape = pool.window, _shape(pool)
    (top, _), (left, _) = window.padding

    def in_row(found: Value, row: Affine) -> Value:
        def take(found: Value, column: Affine) -> Value:
            y, x = (corners(image.position(dim), window, shape, row, column) for dim in (1, 2))
            inside = within(y - top, window.size[0]) & within(x - left, window.size[1])
            is_first = inside & equal(fit(corners(image, window, shape, row, column)), best) & equal(found, -1)
            return select(is_first, (y - top) * window.size[1] + x - left, found)

        return fold(window.kernel[1], found, shape, take)

    return larger(fold(window.kernel[0], -1, shape, in_row), 0)


def average(t: Kernel, image: Stored, pool: Pool) -> Value:
    steps = ceil_div(pool.window.taps, ROWS_PER_STEP)
    first, offsets = corners(image, pool.window, _shape(pool)), _offsets(pool, steps * ROWS_PER_STEP)
    factor = _factor(first, pool)

    def add(total: Value, step: Affine) -> Value:
        taps = [step.times(ROWS_PER_STEP).plus(row) for row in range(min(ROWS_PER_STEP, pool.window.taps))]
        rows = [indexed(first, offsets.window(0, tap)) for tap in taps]
        return t.add_rows(total, rows + [constant(0)] * (ROWS_PER_STEP - len(rows)), factor)

    return pack(fold(steps, 0, first.shape, add), Format.BF16)


def _factor(outputs: Value, pool: Pool) -> Word:
    """One over the count of each window, chopped."""
    window = pool.window
    if pool.divisor is not None or pool.counted is None:
        return bfloat16_bits(1 / (pool.divisor or window.taps), nearest=False)
    lengths = []
    for dim, (before, after) in enumerate(pool.counted):
        start = outputs.position(1 + dim) * window.stride[dim] - window.padding[dim][0]
        lengths.append(
            larger(smaller(start + window.kernel[dim], window.size[dim] + after) - larger(start, -before), 0)
        )
    factors = [0, *(bfloat16_bits(1 / count, nearest=False) for count in range(1, window.taps + 1))]
    return entry(factors, lengths[0] * lengths[1])
