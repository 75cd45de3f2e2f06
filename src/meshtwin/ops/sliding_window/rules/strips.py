"""The strips in which an image in DRAM passes through L1. Only their sizes matter here: values are computed whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.spec import TILE_SIZE, Layout, Op2DSliceConfig, Refusal
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.enums import SliceTypeEnum

_WIDE = 200  # pixels, from which a tiled result may be cut into columns


def strips_of(
    window: Window, config: Op2DSliceConfig | None, layout: Layout, need: Callable[[Window, bool], int], free: int
) -> list[Window]:
    """Those that `config` asks for, or as few as fit. `need` gives a strip's L1, and is told if it is alone."""
    if config is not None and config.num_slices:
        dim, count = int(config.slice_type is not SliceTypeEnum.DRAMSliceHeight), config.num_slices
        if count > (most := _most(window, dim, layout)):
            raise Refusal(
                f"num_slices is {count}, but an output of {list(window.output)} in {layout} has at most {most} strips "
                f"of its {('height', 'width')[dim]}; ask for fewer"
            )
        return list(_cut(window, dim, count, layout))
    first = _likeliest(window, layout) if config is None else int(config.slice_type is SliceTypeEnum.DRAMSliceWidth)
    for dim in (first, 1 - first) if config is None else (first,):
        for count in range(1, _most(window, dim, layout) + 1):
            if all(need(each, count == 1) <= free for each in _cut(window, dim, count, layout)):
                return list(_cut(window, dim, count, layout))
    raise Refusal(
        f"even the thinnest strips of an image of {list(window.size)} need more than the {free:,} bytes of L1 that are "
        "free on each core; deallocate L1 tensors, or use a smaller batch"
    )


def _likeliest(window: Window, layout: Layout) -> int:
    height, width = window.size
    return int(height <= 3 * width if layout is Layout.ROW_MAJOR else width >= max(height, _WIDE))


def _unit(dim: int, layout: Layout) -> int:
    return TILE_SIZE if dim == 1 and layout is Layout.TILE else 1


def _most(window: Window, dim: int, layout: Layout) -> int:
    return ceil_div(window.output[dim], _unit(dim, layout))


def _cut(window: Window, dim: int, count: int, layout: Layout) -> Iterator[Window]:
    """The first strip, and of the others, one of each kind."""
    if count == 1:
        yield window
        return
    unit, (least, longer) = _unit(dim, layout), divmod(_most(window, dim, layout), count)
    for number in sorted({0, 1, longer, count - 1}):
        start = unit * (number * least + min(number, longer))
        yield _strip(window, dim, start, min(start + unit * (least + (number < longer)), window.output[dim]), layout)


def _strip(window: Window, dim: int, start: int, end: int, layout: Layout) -> Window:
    """The part of the image that these outputs read. A tiled result gets more padding, up to whole tiles of width."""
    before, spacing = window.padding[dim][0], window.spacing[dim]
    low = start * window.stride[dim] - before
    high = (end - 1) * window.stride[dim] + window.reach[dim] if end < window.output[dim] else window.padded[dim]
    first = min(max(ceil_div(low, spacing), 0), window.size[dim] - 1)
    last = max(min((high - before - 1) // spacing, window.size[dim] - 1), first)
    size, padding = list(window.size), list(window.padding)
    size[dim], padding[dim] = last - first + 1, (first * spacing - low, high - before - 1 - last * spacing)
    if layout is Layout.TILE:
        spare = -(end - start if dim == 1 else window.output[1]) % TILE_SIZE
        padding[1] = padding[1][0], padding[1][1] + spare * window.stride[1]
    return replace(window, size=(size[0], size[1]), padding=(padding[0], padding[1]))
