"""Weights and biases in the form that the kernel reads.

TTNN stores the rows of prepared weights in the order of the sums, with rows of zeros between blocks. Here they always
go by kernel row, kernel column and channel. Their spec has TTNN's padded shape, and a checksum of TTNN's order.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.backends.formats import Packed, stored_format
from meshtwin.backends.protocol import Backend, every
from meshtwin.fabric import Fabric
from meshtwin.ops._define import dense
from meshtwin.ops._define.builder import Builder, call_of, ref
from meshtwin.ops._define.declaration import applied
from meshtwin.ops.conv.rules.blocking import Blocking
from meshtwin.ops.conv.rules.route import Route
from meshtwin.ops.sliding_window.rules.window import Pair
from meshtwin.rules.memory import BLOCK, WIDTH
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import AnyOperand
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal, TensorSpec
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.value import Record


@dataclass(frozen=True, eq=False)
class Filters(Record):
    """What a call's raw weights hold."""

    shape: tuple[int, ...]  # PyTorch's
    groups: int = 1
    fold: Pair = 1, 1
    is_transposed: bool = False
    is_mirrored: bool = False
    is_depthwise: bool = False

    def matrix(self, weights: torch.Tensor) -> torch.Tensor:
        """`[..., rows, filters]`, of weights that may have leading dims."""
        if self.is_depthwise:
            return weights.flatten(-3).mT
        w = weights.reshape(-1, self.groups, self.shape[0] // self.groups, *self.shape[1:])
        w = w.transpose(2, 3) if self.is_transposed else w
        w = w.flip(-2, -1) if self.is_mirrored else w
        (count, groups, filters, channels, height, width), (down, across) = w.shape, self.fold
        whole = w.new_zeros(count, height, width, groups, channels, groups, filters)
        whole.diagonal(0, 3, 5).copy_(w.permute(0, 4, 5, 3, 2, 1))
        whole = F.pad(whole.flatten(3), (0, 0, 0, -width % across, 0, -height % down))
        whole = whole.unflatten(2, (-1, across)).unflatten(1, (-1, down)).transpose(2, 3)
        return whole.reshape(*weights.shape[:-4], -1, groups * filters)


@dataclass(frozen=True)
class _Arrange:
    """A launch, and its command. It converts as the host does, and leaves zeros in rows beyond the matrix."""

    source: TensorSpec
    filters: Filters | None  # or else it is a bias
    arrays: tuple[Ref, Ref]

    on_host = True  # a replay returns to Python for it

    def resolve(self, resolver: Resolver) -> None:
        x, out = self.arrays
        resolver.issue(self, resolver.part(x, 0), resolver.write(out, resolver.slots(0)))
        resolver.padded.add(1)

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        x, out = arrays
        if len(x):
            values = dense.values(backend, x, stored_format(self.source), self.source.shape, every(len(x)))
            if self.filters is not None:
                values = self.filters.matrix(values.view(len(x), *self.filters.shape))
                values = F.pad(values, (0, 0, 0, out.shape[2] - values.shape[1]))
            dense.fill(backend, out, self.arrays[1].geometry.format, values.contiguous())


@applied
def arranged(x: AnyOperand, spec: TensorSpec, filters: Filters | None) -> Call:
    builder = Builder.of([x], spec)
    launch = _Arrange(x.spec, filters, (ref(builder.inputs[0]), ref(builder.results[0])))
    return call_of("prepare_conv_weights", [x], [spec], [launch], topologies=[x.topology])


def _arrangement(blocking: Blocking) -> int:
    """A checksum of the order in which TTNN stores the rows, or 0 if that is the one here."""
    if blocking.is_depthwise:
        return blocking.block_height
    rows, cores, channels = blocking.weight_rows(), blocking.cores, blocking.problem.channels
    if cores.scheme is BLOCK:
        rows = rows.reshape(-1, cores.across, blocking.block_width * TILE_SIZE).swapaxes(0, 1).ravel()
    elif cores.scheme is WIDTH:
        rows = np.arange(blocking.problem.window.taps * channels).reshape(-1, channels)
        rows = np.pad(rows, [(0, 0), (0, cores.across * blocking.channels - channels)], constant_values=-1).ravel()
    rows = rows[: np.flatnonzero(rows >= 0)[-1] + 1]
    return 0 if np.array_equal(rows, np.arange(len(rows))) else zlib.crc32(rows.astype(np.int32).tobytes()) | 1 << 32


def _padded_filters(route: Route) -> int:
    if route.problem.is_matmul and not route.image.memory_config.is_sharded():
        return whole_tiles(route.problem.filters)
    return route.blocking.result_cores.across * route.blocking.width * TILE_SIZE


@lru_cache(maxsize=4096)
def weights_spec(route: Route) -> TensorSpec:
    problem, blocking = route.problem, route.blocking
    rows, padded = problem.channels * problem.window.taps, blocking.blocks * blocking.block_width * TILE_SIZE
    if blocking.is_depthwise:
        rows = padded = blocking.block_height * TILE_SIZE * problem.window.taps
    elif problem.is_matmul and not route.image.memory_config.is_sharded():
        padded = whole_tiles(rows)
    spec = TensorSpec((1, 1, rows, problem.filters), problem.weights_dtype, Layout.TILE)
    return spec.padded_to((1, 1, padded, _padded_filters(route)), _arrangement(blocking))


@lru_cache(maxsize=4096)
def plain(spec: TensorSpec) -> TensorSpec:
    """Prepared weights, or a bias, as a matmul takes them."""
    return TensorSpec(spec.shape, spec.dtype, spec.layout, spec.memory_config)


def is_prepared(x: Tensor, filters: int, dtype: DataType | None) -> bool:
    """Whether TTNN trusts it. `dtype` is the config's `weights_dtype`."""
    spec = x._spec
    is_matrix = spec.layout is Layout.TILE and len(spec.shape) == 4 and spec.shape[:2] == (1, 1)
    return x.mesh is not None and is_matrix and spec.shape[3] >= filters and dtype in (None, spec.dtype)


def check_weights(spec: TensorSpec, filters: Filters) -> None:
    if spec.layout is not Layout.ROW_MAJOR:
        raise Refusal("weight_tensor is in tiles, but not prepared for this call; pass it in ROW_MAJOR_LAYOUT")
    shape = tuple(spec.shape)
    if shape != filters.shape and not (filters.shape[2] == 1 and shape == filters.shape[:2] + filters.shape[3:]):
        form = "in_channels, out_channels / groups" if filters.is_transposed else "out_channels, in_channels / groups"
        raise Refusal(f"weight_tensor is {list(shape)}; expected [{form}, *kernel_size], here {list(filters.shape)}")


def bias_spec(route: Route, dtype: DataType) -> TensorSpec:
    spec = TensorSpec((1, 1, 1, route.problem.filters), dtype, Layout.TILE)
    return spec.padded_to((1, 1, TILE_SIZE, _padded_filters(route)))


def check_bias(spec: TensorSpec, filters: int) -> None:
    if spec.layout is not Layout.ROW_MAJOR or tuple(spec.shape) != (1, 1, 1, filters):
        raise Refusal(
            f"bias_tensor is {list(spec.shape)} in {spec.layout}; expected [1, 1, 1, {filters}] in ROW_MAJOR_LAYOUT"
        )
