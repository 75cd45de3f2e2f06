"""Where a window lies on an image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from meshtwin.spec import Refusal
from meshtwin.spec.value import Record, integer, integers

Pixels = TypeVar("Pixels", int, np.ndarray)
Pair = tuple[int, int]
Margins = tuple[Pair, Pair]  # top and bottom, left and right
NO_MARGINS: Margins = (0, 0), (0, 0)


def pair(name: str, given: Sequence[int], low: int = 1) -> Pair:
    if len(given) != 2:
        raise TypeError(f"{name} must be (height, width), not {list(given)}")
    height, width = integers(name, given, low)
    return height, width


def margins(padding: Sequence[int]) -> Margins:
    if len(padding) not in (2, 4):
        raise TypeError(f"padding must be (height, width) or (top, bottom, left, right), not {list(padding)}")
    top, bottom, left, right = (each for each in integers("padding", padding) for _ in range(4 // len(padding)))
    return (top, bottom), (left, right)


def positive(**sizes: int) -> list[int]:
    return [integer(name, each, low=1) for name, each in sizes.items()]


def both(sizes: Sequence[int]) -> Pair:
    return sizes[0], sizes[1]


@dataclass(frozen=True, eq=False)
class Window(Record):
    """A kernel's places on a batch of images."""

    batch: int
    size: Pair
    kernel: Pair
    stride: Pair = 1, 1
    padding: Margins = NO_MARGINS  # a negative one crops
    dilation: Pair = 1, 1
    spacing: Pair = 1, 1  # of the image's pixels, with zeros between them

    @cached_property
    def padded(self) -> Pair:
        """The size of the image that the kernel slides over."""
        return both([(self.size[d] - 1) * self.spacing[d] + 1 + sum(self.padding[d]) for d in (0, 1)])

    @cached_property
    def reach(self) -> Pair:
        return both([(self.kernel[d] - 1) * self.dilation[d] + 1 for d in (0, 1)])

    @cached_property
    def output(self) -> Pair:
        return both([(self.padded[d] - self.reach[d]) // self.stride[d] + 1 for d in (0, 1)])

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def input_pixels(self) -> int:
        return self.batch * math.prod(self.size)

    @property
    def output_pixels(self) -> int:
        return self.batch * math.prod(self.output)

    @property
    def is_bare(self) -> bool:
        """Whether the padded image is the image."""
        return self.padding == NO_MARGINS and self.padded == self.size

    def check(self) -> Window:
        if min(self.output) < 1:
            raise Refusal(
                f"kernel_size {list(self.kernel)} with dilation {list(self.dilation)} covers {list(self.reach)} "
                f"pixels, and the padded image has only {list(self.padded)}; use a smaller kernel, or more padding"
            )
        return self

    def corner(self, pixel: Pixels) -> Pixels:
        """The first pixel that an output pixel reads. Both are counted through the whole batch."""
        line, x = divmod(pixel, self.output[1])
        image, y = divmod(line, self.output[0])
        return (image * self.padded[0] + y * self.stride[0]) * self.padded[1] + x * self.stride[1]

    def halo_pixels(self, outputs_per_core: int) -> int:
        """The longest run of the padded, flat image that one core reads."""
        total, overhang = self.output_pixels, (self.reach[0] - 1) * self.padded[1] + self.reach[1]
        return overhang + max(
            self.corner(min(first + outputs_per_core, total) - 1) - self.corner(first)
            for first in range(0, total, outputs_per_core)
        )


def transposed(window: Window, output_padding: Pair) -> Window:
    """The window of the convolution that a transposed one with these arguments amounts to."""
    (top, bottom), (left, right) = ([window.reach[dim] - 1 - each for each in window.padding[dim]] for dim in (0, 1))
    padding = (top, bottom + output_padding[0]), (left, right + output_padding[1])
    return Window(window.batch, window.size, window.kernel, (1, 1), padding, window.dilation, window.stride)


@lru_cache(maxsize=4096)
def window_of(
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Window:
    """Of a caller's arguments."""
    batch, height, width = positive(batch_size=batch_size, input_height=input_height, input_width=input_width)
    kernel, steps = pair("kernel_size", kernel_size), pair("stride", stride)
    return Window(batch, (height, width), kernel, steps, margins(padding), pair("dilation", dilation))
