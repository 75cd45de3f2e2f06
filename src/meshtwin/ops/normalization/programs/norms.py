"""The norms over the last dim. Every intermediate is stored in the register's own format, which rounds nothing.

See docs/spec/norms.md.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import LANE, Affine
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reductions import over_panels, row_sum, tree_sum
from meshtwin.programs.values import ZERO, Index, Stored, Value, Word, equal, fold, keep, less, select
from meshtwin.programs.words import INFINITY, NAN, SIGN, bfloat16_bits, chop, even8, mad, near, negated, plus, times
from meshtwin.spec.dtypes import whole_tiles

Mean = Callable[[Value], Value]  # of each row


class Normalised(NamedTuple):
    """What is to be scaled, and the mean of its squares."""

    x: Value
    mean_square: Value
    on_vector_unit: bool = False  # which scales it, by a factor that has passed the matrix unit


def read(t: Kernel, x: Stored) -> Value:
    """A tensor as the unpacker hands it on."""
    return chop(x, 8) if x.array.format is Format.F32 and not t.fp32_dest else x


def vector(t: Kernel, x: Stored, tiled: bool, width: int) -> Value:
    """A weight or a bias, with its padding: the first row of tiles, or else a panel in each row."""

    def source(index: Index) -> Index:
        return (ZERO, index[0]) if tiled else (_panel_number(index[0]), Affine(0, ((LANE, 1),)))

    return read(t, x.reshape((1, x.shape[-1]))).view((whole_tiles(width),), source)


def _panel_number(column: Affine) -> Affine:
    """Of columns that run over one whole panel."""
    return Affine(column.offset // PANEL, tuple((each, step // PANEL) for each, step in column.terms if each != LANE))


def beside(t: Kernel, stats: Stored, shape: tuple[int, ...]) -> Value:
    """The whole tiles of `stats`, for each row of a tensor of `shape` that has the same tile rows."""
    *rows, _ = shape
    *_, height, width = 1, *stats.shape
    matrices = read(t, stats.reshape((*rows[:-1], height, width))).padded(-2, 0)
    return matrices.view((*rows, whole_tiles(width)), lambda index: index if rows else (ZERO, *index))


def rsqrt(t: Kernel, v: Value) -> Value:
    """An estimate from the bits, and one or two corrections."""
    y = (0x5F0B3892 if t.approximate else 0x5F1110A0) - (v >> 1)
    if t.approximate:
        y = times(y, mad(negated(y), times(v, y), 1.89099014875))
    else:
        error = times(negated(y), times(v, y))
        y = times(y, mad(error, plus(2.2533049, error), 2.2825186))
        y = mad(mad(negated(y), times(v, y), 1.0), times(y, 0.5), y)
    y = select(v & SIGN, NAN, select(equal(v, INFINITY), 0, select(v, y, INFINITY)))
    return y if t.fp32_dest else near(y)


def finish(t: Kernel, rows: Normalised, epsilon: float, weight: Value | None, bias: Value | None) -> Value:
    """The register before the last pack."""
    width = rows.x.shape[-1]
    scale = keep(rsqrt(t, t.fadd(rows.mean_square, bfloat16_bits(epsilon, nearest=False))), t.format)
    x = rows.x.resized(whole_tiles(width))
    return affine(t, times(x, chop(scale, 11)) if rows.on_vector_unit else t.fmul(x, scale), weight, bias, width)


def affine(t: Kernel, y: Value, weight: Value | None, bias: Value | None, width: int) -> Value:
    """`y` has whole tiles."""
    y = y if weight is None else t.fmul(y, weight)
    return (y if bias is None else t.fadd(y, bias)).resized(width)


def _divided(t: Kernel, total: Value, width: int) -> Value:
    return t.store(times(total, 1 / max(width, 1)))


def less_mean(t: Kernel, x: Value, mean: Value) -> Value:
    """The padding too."""
    return t.fadd(x.resized(whole_tiles(x.shape[-1])), keep(negated(mean), t.format)).resized(x.shape[-1])


def mean_on_one_core(t: Kernel, x: Value) -> Value:
    return _divided(t, row_sum(t, x), x.shape[-1])


def resident(t: Kernel, x: Value, residual: Value | None, centred: bool, mean: Mean) -> Normalised:
    """The kernels that hold whole rows, on one core or in shards."""
    x = x if residual is None else t.fadd(x, residual)
    x = less_mean(t, x, mean(x)) if centred else x
    return Normalised(x, mean(t.fmul(x, x)))


def streamed(t: Kernel, x: Value, residual: Value | None, centred: bool, bits: int) -> Normalised:
    """It adds the residual later, to so many `bits` of x, and squares on the vector unit."""
    if centred:
        total = row_sum(t, x) if residual is None else row_sum(t, residual, start=row_sum(t, x))
        x = less_mean(t, x, _divided(t, total, x.shape[-1]))
    else:
        x = chop(x, 11)
    x = x if residual is None else t.fadd(chop(x, bits), residual)
    return Normalised(x, mean_on_one_core(t, times(x, x) if t.fp32_dest else even8(times(x, x))))


def _on_vector_unit(x: Value) -> Value:
    """A tile with the sum in column 0. The packer spares column 16 too, which has that lane's sum over the tiles."""
    lanes = keep(over_panels(x, 0, 0, plus))
    column = lanes.position(-1)
    return select(equal(column, 0), tree_sum(lanes, -1).resized(PANEL), lanes & equal(column, PANEL // 2))


def sum_of_squares(t: Kernel, x: Value, residual: Value | None, on_vector_unit: bool) -> Value:
    if on_vector_unit:
        x = x if residual is None else plus(x, residual)
        return _on_vector_unit(times(x, x))
    x = x if residual is None else t.fadd(x, residual)
    return row_sum(t, t.fmul(x, x))


def sum_of_values(t: Kernel, x: Value, residual: Value | None, on_vector_unit: bool) -> Value:
    if on_vector_unit:
        return _on_vector_unit(x if residual is None else plus(x, residual))
    return row_sum(t, x if residual is None else t.fadd(x, residual))


def two_tiles(first: Value, second: Value) -> Value:
    """Each starts a tile of zeros."""
    first, second = (keep(each.padded(-1, 0).resized(PANEL)) for each in (first, second))
    both = first.resized(2 * PANEL)
    return select(less(both.position(-1), PANEL), both, second.window(-1, -PANEL, 2 * PANEL))


def centred_by(t: Kernel, x: Value, stats: Value, factor: Word, squares: int = 0) -> Normalised:
    """`stats` has two tiles from each chip, of which the one numbered `squares` is of its squares."""

    def mean_of(tile: int) -> Value:
        def add(total: Value, chip: Affine) -> Value:
            return t.add_lanes(total, stats.panel(chip.times(2).plus(tile)), factor)

        return keep(fold(stats.shape[-1] // (2 * PANEL), 0, (*stats.shape[:-1], PANEL), add).resized(1), t.format)

    mean_square, mean = mean_of(squares), mean_of(1 - squares)
    return Normalised(less_mean(t, x, mean), t.fadd(mean_square, negated(t.fmul(mean, mean))))
