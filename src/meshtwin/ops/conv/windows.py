"""A band of a convolution's windows as rows of a matrix, in the order of K."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.conv.rules.blocking import Blocking
from meshtwin.ops.sliding_window.programs import corners
from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import NOWHERE, ZERO, Index, Stored, Value, indexed
from meshtwin.runtime.launches import Listed


class Windows(NamedTuple):
    source: Stored  # the padded image that they are read from
    row_pixels: int  # how many of its pixels each of its rows holds
    place: Value
    pixels: Value


def listed(builder: Builder, entries: np.ndarray) -> Stored:
    builder.launches.append(Listed(ref(table := builder.scratch([len(entries)])), [entries.tolist()]))
    return table


def windows_of(builder: Builder, image: Stored, band: Stored, window: Window, blocking: Blocking) -> Windows:
    """The launches that it adds come before all bands."""
    if blocking.block[2] % PANEL == 0 and image.shape[-1] >= blocking.cores.across * blocking.channels:
        return _by_panels(image, band, window, blocking)
    reads_runs = blocking.block[0] == blocking.cores.across == window.dilation[1] == 1
    if reads_runs and blocking.block[2] == blocking.channels and band.shape[2] == window.output[1]:
        return _by_lines(builder, image, band, window, blocking.channels)
    row, column, channel = blocking.order()
    is_real = (channel >= 0) & (channel < image.shape[-1])
    offsets = row * window.dilation[0] * window.padded[1] + column * window.dilation[1]
    down = listed(builder, np.where(is_real, offsets, NOWHERE))
    across = listed(builder, np.where(is_real, channel - np.arange(len(channel)), 0))
    return Windows(image, 1, band, indexed(corners(image, window, band.shape), down, across))


def _by_panels(image: Stored, band: Stored, window: Window, blocking: Blocking) -> Windows:
    """Where each tap's channels are whole panels, no index needs a table."""
    (height, width), (rows, _, channels) = window.kernel, blocking.block
    sizes = height // rows, blocking.channels // channels, blocking.cores.across, rows, width, channels
    shape = *band.shape[:3], *sizes

    def along_k(i: Index) -> Index:
        place = ZERO
        for position, size in zip(i[3:], sizes, strict=True):
            place = place.times(size).plus(position)
        return *i[:3], place

    def in_image(i: Index) -> Index:
        number, line, pixel, turn, part, core, row, column, channel = i
        y = line.times(window.stride[0]).plus(turn.times(rows).plus(row).times(window.dilation[0]))
        x = pixel.times(window.stride[1]).plus(column.times(window.dilation[1]))
        return number, y, x, core.times(blocking.channels).plus(part.times(channels)).plus(channel)

    return Windows(image, 1, band.view(shape, along_k), image.view(shape, in_image))


def _by_lines(builder: Builder, image: Stored, band: Stored, window: Window, channels: int) -> Windows:
    """With each line of the image as one row, a row of the kernel reads columns that follow each other."""
    lines = builder.scratch((*image.shape[:2], window.padded[1] * channels), image.array.format)
    first, (pixel, channel) = (
        image.view(lines.shape, lambda i: (*i[:2], ZERO, ZERO)),
        np.divmod(np.arange(lines.shape[2]), channels),
    )
    down, across = listed(builder, np.where(channel < image.shape[3], pixel, NOWHERE)), listed(builder, channel)
    builder.run(Write(lines, indexed(first, down, across)))
    shape, block = (*band.shape[:3], window.kernel[0], window.kernel[1] * channels), band.shape[3] // window.kernel[0]

    def in_lines(i: Index) -> Index:
        y = i[1].times(window.stride[0]).plus(i[3].times(window.dilation[0]))
        return i[0], y, i[2].times(window.stride[1] * channels).plus(i[4])

    place = band.view(shape, lambda i: (*i[:3], i[3].times(block).plus(i[4])))
    return Windows(lines, window.padded[1], place, lines.view(shape, in_lines).padded(-1, 0))
