"""A padded image, and the pixels that a window reads of it."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.backends.program import Affine
from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.programs.moves import surrounded
from meshtwin.programs.values import (
    NOWHERE,
    ZERO,
    Stored,
    Value,
    divided,
    equal,
    indexed,
    larger,
    select,
    smaller,
    within,
)


def padded_image(image: Stored, window: Window, fill: float | None) -> Value:
    image = image.reshape((window.batch, *window.size, image.shape[-1]))
    if fill is not None and window.spacing == (1, 1):
        return surrounded(image, [*window.padding, (0, 0)], fill)
    origins = image.view((window.batch, *window.padded, image.shape[-1]), lambda i: (i[0], ZERO, ZERO, i[3]))
    (y, has_y), (x, has_x) = (_source(origins.position(1 + dim), window, dim, fill is None) for dim in (0, 1))
    return indexed(origins, select(has_y & has_x, y * window.size[1] + x, NOWHERE)).padded(-1, 0)


def _source(position: Value, window: Window, dim: int, replicates: bool) -> tuple[Value, Value]:
    """Along one side: the image's pixel that lies at a place of the padded image, and whether one does."""
    last, place = (window.size[dim] - 1) * window.spacing[dim], position - window.padding[dim][0]
    nearest = larger(smaller(place, last), 0)
    pixel, between = divided(nearest, window.spacing[dim], last)
    return pixel, equal(between, 0) if replicates else equal(between, 0) & within(place, last + 1)


def corners(image: Value, window: Window, shape: Sequence[int], row: Affine = ZERO, column: Affine = ZERO) -> Value:
    """The pixel of the padded image that one tap reads, for outputs of `shape`: images, lines, columns and channels."""
    top, left = row.times(window.dilation[0]), column.times(window.dilation[1])
    return image.view(
        shape, lambda i: (i[0], i[1].times(window.stride[0]).plus(top), i[2].times(window.stride[1]).plus(left), i[3])
    )
