"""A convolution as the tuned matmul of its windows. They are copied a band at a time, so their memory stays small."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from meshtwin.backends.formats import Packed
from meshtwin.backends.protocol import Backend, Indices, MatmulPlan, Slices, every
from meshtwin.fabric import Fabric
from meshtwin.runtime.launches import Multiply, by_numerics, product_jobs
from meshtwin.runtime.resolver import Launch, Ref, Resolver
from meshtwin.runtime.settings import get_numerics
from meshtwin.spec.dtypes import ceil_div

BAND_BYTES = 8 << 20
_LEAST_PIXELS = 256  # so that every thread has rows


class Sliding(Protocol):
    """A kernel's places on images of any number of sides."""

    @property
    def batch(self) -> int: ...
    @property
    def output(self) -> tuple[int, ...]: ...
    def corner(self, pixel: int) -> int: ...


def band_shape(window: Sliding, pixel_bytes: int) -> list[int]:
    """The images, lines and columns of one band of outputs. Its pixels follow each other."""
    sizes, room = [window.batch, *window.output], max(BAND_BYTES // pixel_bytes, _LEAST_PIXELS)
    dim = next(dim for dim in range(len(sizes)) if math.prod(sizes[dim + 1 :]) <= room)
    bands = ceil_div(sizes[dim], room // math.prod(sizes[dim + 1 :]))
    return [*[1] * dim, ceil_div(sizes[dim], bands), *sizes[dim + 1 :]]


@dataclass(frozen=True)
class Blocks:
    """Some blocks of a product. The partial sums before and after them are in `carry`."""

    product: Multiply
    carry: Ref
    span: tuple[int, int]

    def resolve(self, resolver: Resolver) -> None:
        product, plan = self.product, self.product.plan
        numbers = [each.number for each in (product.a, product.w, product.bias) if each is not None]
        work = resolver.jobs(*numbers, *resolver.operands)
        for each in (product.out, self.carry):
            resolver.write(each, work.slots)
        order, span = every(plan.k // (32 * plan.block_tiles)), np.array(self.span, np.int32)
        jobs = product_jobs(work.table[:, : len(numbers)]).astype(np.int32)
        command = _RunBlocks(by_numerics(plan), jobs, np.tile(order, (work.size, 1)), np.tile(span, (work.size, 1)))
        resolver.issue(command, product.out, product.a, product.w, product.bias, self.carry)


class _RunBlocks(NamedTuple):
    plans: Mapping[str, MatmulPlan]
    jobs: Indices
    order: Indices
    spans: Indices

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        out, a, w, bias, carry = arrays
        backend.matmul(out, a, w, bias, self.jobs, self.plans[get_numerics()], Slices(self.order, self.spans, carry))


@dataclass(frozen=True)
class InBands:
    """Launches that are written for the first band, for each band in turn. Arrays are given by their numbers."""

    launches: Sequence[Launch]
    window: Sliding
    band: Sequence[int]
    image: int
    row_pixels: int  # of the padded image, in each row of that array
    result: int
    scratch: Sequence[int]  # those that have a row for each pixel of a band

    def resolve(self, resolver: Resolver) -> None:
        sizes = self.window.batch, *self.window.output
        for start in itertools.product(*map(range, [0] * len(sizes), sizes, self.band)):
            first = int(np.ravel_multi_index(start, sizes))
            count = math.prod(min(step, size - at) for step, size, at in zip(self.band, sizes, start, strict=True))
            rows = dict.fromkeys(self.scratch, slice(count))
            rows |= {
                self.image: slice(self.window.corner(first) // self.row_pixels, None),
                self.result: slice(first, first + count),
            }
            with resolver.narrowed(rows if tuple(self.band) != sizes else {}):
                for launch in self.launches:
                    launch.resolve(resolver)
