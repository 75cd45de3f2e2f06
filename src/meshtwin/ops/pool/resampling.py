"""An image's values at given points: the nearest pixel, or four pixels weighed by the matrix unit.

What belongs to the points is a value of [images, points], so that they fill the lanes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, Word, equal, indexed, keep, select, within
from meshtwin.programs.words import chop8
from meshtwin.runtime.launches import Multiply

CORNERS = (0, 0), (0, 1), (1, 0), (1, 1)  # down and across from the first


def is_inside(image: Value, y: Value, x: Value) -> Value:
    return within(y, image.shape[1]) & within(x, image.shape[2])


def _upright(of_points: Value) -> Value:
    return keep(of_points).view((*of_points.shape, 1), lambda i: i[:2])


def pixels_at(image: Stored, y: Value, x: Value, fill: Word = 0) -> Value:
    """[images, points, channels], with `fill` outside the image."""
    rows = _upright(select(is_inside(image, y, x), y * image.shape[2] + x, NOWHERE))
    origins = image.view((*y.shape, image.shape[3]), lambda i: (i[0], ZERO, ZERO, i[2]))
    pixels = indexed(origins, rows)
    return select(equal(rows, NOWHERE), fill, pixels) if fill else pixels


def interpolated(
    builder: Builder, t: Kernel, image: Stored, y: Value, x: Value, weights: Sequence[Value], fill: Word = 0
) -> Stored:
    """Like `pixels_at`, of the four `CORNERS` from each point on. Their weights are bfloat16."""
    format, channels = image.array.format, image.shape[3]
    factors, pixels = builder.scratch((*y.shape, 4), Format.BF16), builder.scratch((*y.shape, 4, channels), format)
    sums, lane = builder.scratch((*y.shape, channels), format), factors.position(-1)
    row: Word = 0
    for at, weight in enumerate(weights):
        row = select(equal(lane, at), _upright(weight), row)
    corners = []
    for at, (down, across) in enumerate(CORNERS):
        corner = pixels_at(image, y + down, x + across, fill)
        is_chopped = format is Format.F32 and not t.fp32_dest
        corners.append(Write(pixels.window(2, at).squeeze(2), chop8(corner) if is_chopped else corner))
    builder.run(Write(factors, row), *corners)  # type: ignore[arg-type]
    arithmetic, count = (FIDELITY_PHASES[t.fidelity], t.fp32_dest, False), math.prod(y.shape)
    formats = MatmulFormats(format, Format.BF16, format)
    plan = MatmulPlan(formats, 4, 1, *arithmetic, count, count, accumulator_bug=t.chip.accumulator_bug)
    builder.launches.append(Multiply(plan, ref(sums), ref(factors), ref(pixels)))
    return sums


def write_points(builder: Builder, values: Value) -> None:
    """Into the result, whose rows may hold several points each."""
    result = builder.results[0]
    if result.shape[-1] == values.shape[-1]:
        builder.run(Write(result.reshape(values.shape), values.padded(-1, 0)))
    else:
        builder.run(Write(result, keep(values, result.array.format).reshape(result.shape)))
