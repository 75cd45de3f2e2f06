"""The arithmetic of conv3d: a matmul for each block of input channels, and the sum of their results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.conv.bands import InBands, band_shape
from meshtwin.ops.conv.volume.rules import Blocks, Volume
from meshtwin.ops.conv.windows import listed
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import joined, surrounded
from meshtwin.programs.values import NOWHERE, ZERO, Index, Stored, Value, constant, indexed, larger, smaller
from meshtwin.programs.words import chop8, cut, even8, negated, plus
from meshtwin.runtime.launches import Multiply
from meshtwin.spec.dtypes import tiles, whole_tiles

Part = Callable[[Value], Value]


def _padded(image: Stored, volume: Volume, replicates: bool) -> Value:
    if not replicates:
        return surrounded(image, [*((each, each) for each in volume.padding), (0, 0)], 0)
    origins = image.view((volume.batch, *volume.padded, image.shape[4]), lambda i: (i[0], ZERO, ZERO, ZERO, i[4]))
    rows = constant(0)
    for dim, (size, margin) in enumerate(zip(volume.size, volume.padding, strict=True)):
        rows = rows * size + larger(smaller(origins.position(1 + dim) - margin, size - 1), 0)
    return indexed(origins, rows).padded(-1, 0)


class _Windows:
    """Copies a band's windows, of one block of channels, into rows of a matrix."""

    def __init__(self, builder: Builder, image: Stored, blocks: Blocks, band: Sequence[int]) -> None:
        self._image, self._blocks, self._band, volume = image, blocks, tuple(band), blocks.volume
        if blocks.channels % PANEL:
            tap, channel = np.divmod(k := np.arange(whole_tiles(blocks.depth)), blocks.channels)
            places = np.unravel_index(tap % volume.taps, volume.kernel) * np.array(volume.dilation)[:, None]
            rows = np.where(k < blocks.depth, np.ravel_multi_index(tuple(places), volume.padded), NOWHERE)
            self._offsets = listed(builder, rows), listed(builder, channel - k)

    def write(self, matrix: Value, block: int, part: Part) -> Write:
        volume, channels = self._blocks.volume, self._blocks.channels

        def corner(i: Index) -> Index:
            return i[0], *(i[1 + d].times(volume.stride[d]) for d in range(3)), i[-1].plus(block * channels)

        def tap(i: Index) -> Index:
            image, *place, channel = corner(i)
            return image, *(place[d].plus(i[4 + d].times(volume.dilation[d])) for d in range(3)), channel

        def along_k(i: Index) -> Index:
            number = i[4].times(volume.kernel[1]).plus(i[5]).times(volume.kernel[2]).plus(i[6])
            return *i[:4], number.times(channels).plus(i[7])

        if channels % PANEL:
            return Write(matrix, part(indexed(self._image.view(matrix.shape, corner), *self._offsets)))
        shape = *self._band, *volume.kernel, channels
        return Write(matrix.view(shape, along_k), part(self._image.view(shape, tap)))


def _rest(x: Value) -> Value:
    return plus(x, negated(even8(x)))


def convolve(
    builder: Builder, t: Kernel, blocks: Blocks, weights: Sequence[Stored], bias: Value | None, replicates: bool
) -> None:
    """The builder's first input is the volume. A second of `weights` holds what bfloat16 leaves of the first."""
    x, (result,), volume, depth = builder.inputs[0], builder.results, blocks.volume, whole_tiles(blocks.depth)
    format, filters = x.array.format, result.shape[-1]
    read: Part = chop8 if format is Format.F32 and not t.fp32_dest else lambda x: x
    parts: list[Part] = [even8, even8, _rest] if len(weights) > 1 else [read]
    partial, k = Format.F32 if t.fp32_dest and blocks.count > 1 else format, len(parts) * depth
    image = builder.scratch((volume.batch, *volume.padded, x.shape[4]), format)
    builder.run(Write(image, _padded(x, volume, replicates)))
    matrices = [builder.scratch((k, filters), format) for _ in range(blocks.count)]
    for block, matrix in enumerate(matrices):
        rows = [read(each).window(0, block * blocks.depth, depth) for each in (*weights, weights[0])[: len(parts)]]
        builder.run(*joined(matrix, rows, 0))
    band = band_shape(volume, tiles(k) * format.segment_bytes + blocks.count * tiles(filters) * partial.segment_bytes)
    copier, windows = _Windows(builder, image, blocks, band), builder.scratch((*band, k), format)
    sums = [builder.scratch(shape := (math.prod(band), filters), partial) for _ in matrices]

    before, builder.launches = builder.launches, []
    arithmetic = FIDELITY_PHASES[t.fidelity], t.fp32_dest, False
    formats = MatmulFormats(partial, format, format)
    plan = MatmulPlan(formats, k, tiles(k), *arithmetic, accumulator_bug=t.chip.accumulator_bug)
    for block, matrix in enumerate(matrices):
        builder.run(*(copier.write(windows.window(-1, at * depth, depth), block, x) for at, x in enumerate(parts)))
        builder.launches.append(Multiply(plan, ref(sums[block]), ref(windows), ref(matrix)))
    is_exact = t.fp32_dest and format is Format.F32
    terms: list[Value] = [*sums, *([] if bias is None else [read(bias)])]
    total = reduce(plus if is_exact else lambda a, b: pack(t.fadd(a, b), partial), terms)
    total = total if is_exact or partial is not Format.F32 else cut(total)
    builder.run(Write(result.reshape(shape), pack(total, format).padded(-1, 0)))
    numbers = [each.array.number for each in (windows, *sums)]
    in_bands = InBands(builder.launches, volume, band, image.array.number, 1, result.array.number, numbers)
    builder.launches = [*before, in_bands]
