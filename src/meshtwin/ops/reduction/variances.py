"""var and std. The vector unit takes one dim; of several, a data mover merges its columns' results in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define.builder import configured, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise.activations import applying
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.moments import mean_and_variance
from meshtwin.programs.reductions import over_runs, packed
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, constant, entry, indexed, keep, larger
from meshtwin.programs.words import negated, plus, times
from meshtwin.rules.reductions import check_dtype, reduced_dims, reduction_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    Topic,
    UnaryOpType,
    WormholeComputeKernelConfig,
)


class _Part(NamedTuple):
    """Of so many `columns` each: their mean, and the sum of their variances about it. Each result has a lane."""

    mean: Value
    spread: Value
    columns: int

    def window(self, start: int, size: int = 1, step: int = 1) -> _Part:
        return _Part(self.mean.window(0, start, size, step), self.spread.window(0, start, size, step), self.columns)


def _blocks(columns: _Part, start: int, number: int, size: int) -> _Part:
    """So many runs of `size` columns, each measured from its first."""
    means, variances = (each.window(0, start, number * size).split(0, number, size) for each in columns[:2])
    distances = plus(means, negated(first := means.window(1, 0)))
    total, squares, spread = (
        keep(over_runs(each, 1, 1, 0, 0, plus)) for each in (distances, times(distances, distances), variances)
    )
    shift = times(total, 1 / size)
    spread = plus(spread, larger(plus(squares, negated(times(total, shift))), 0))  # type: ignore[assignment]
    return _Part(keep(plus(first, shift).squeeze(1)), keep(spread.squeeze(1)), size)


def _merged(a: _Part, b: _Part) -> _Part:
    each, distance = np.float32(1 / (a.columns + b.columns)), plus(b.mean, negated(a.mean))
    share, weight = float(np.float32(b.columns) * each), float(np.float32(a.columns * b.columns) * each)
    spread = plus(plus(a.spread, b.spread), times(times(distance, distance), weight))
    return _Part(keep(plus(a.mean, times(distance, share))), keep(spread), a.columns + b.columns)


def _tiles(columns: _Part) -> _Part:
    """Runs of 32 columns, as the vector unit merges them."""

    def total(x: Value) -> Value:
        terms = [x.window(1, at) for at in range(PANEL)]
        for bit in (8, 4, 2):
            terms = [plus(each, terms[at ^ bit]) for at, each in enumerate(terms)]
        return keep(reduce(plus, (terms[at] for at in (0, 1, 16, 17))))

    means, variances = (each.split(0, each.shape[0] // PANEL, PANEL) for each in columns[:2])
    distances = plus(means, negated(first := means.window(1, 0)))
    centred = plus(distances, negated(shift := times(total(distances), 1 / PANEL)))
    spread = plus(total(times(centred, centred)), total(variances))
    return _Part(keep(plus(shift, first).squeeze(1)), keep(spread.squeeze(1)), PANEL)


def _picked(part: _Part, rows: np.ndarray) -> _Part:
    """These of its rows, with zeros for -1."""
    if not len(rows) or not part.mean.shape[0]:
        return _Part(zeros := constant(0).expand((len(rows), part.mean.shape[1])), zeros, part.columns)

    def picked(x: Value) -> Value:
        first = x.view((len(rows), x.shape[1]), lambda i: (ZERO, i[1]))
        return keep(indexed(first, entry(np.where(rows < 0, NOWHERE, rows), first.position(0))))

    return _Part(picked(part.mean), picked(part.spread), part.columns)


def _total_spread(columns: _Part, width: int, merges_tiles: bool) -> Value:
    """Blocks are merged in pairs, in the order in which they fill up. What each round leaves over is merged from the
    smallest on, and then the columns that fill no block."""
    numbers = np.arange(columns.mean.shape[0])
    in_a_tile = numbers % width < width // PANEL * PANEL * merges_tiles
    tiled, loose = numbers[in_a_tile], numbers[~in_a_tile]
    (whole, rest), parts = divmod(len(loose), PANEL), []
    order = np.argsort(np.concatenate([tiled[PANEL - 1 :: PANEL], loose[PANEL - 1 :: PANEL]]))
    others, count = _picked(columns, loose), len(tiled) // PANEL
    level = _picked(_blocks(others, 0, whole, PANEL), np.maximum(order - count, -1))
    if count:
        merged = _picked(_tiles(_picked(columns, tiled)), np.where(order < count, order, -1))
        level = _Part(level.mean | merged.mean, level.spread | merged.spread, PANEL)
    while number := level.mean.shape[0]:
        parts += [level.window(number - 1)] * (number % 2)
        level = _merged(level.window(0, number // 2, 2), level.window(1, number // 2, 2))
    return reduce(_merged, [*parts, _blocks(others, whole * PANEL, 1, rest)] if rest else parts).spread


def _variance(t: Kernel, x: Stored, dims: Sequence[int], correction: bool) -> Value:
    """What the register holds, with the results in their order."""
    rank, format, size = len(x.shape), x.array.format, x.shape[dims[0]]
    if dims == [rank - 1]:
        return t.store(
            mean_and_variance(x.reshape((math.prod(x.shape[:-1]), size)).permute((1, 0)), 0, size - correction)[1]
        )
    if len(dims) == 1:
        return t.store(mean_and_variance(x, dims[0], size - correction)[1])
    order = [*(dim for dim in range(rank) if dim not in dims), *dims]
    if order != sorted(order):
        x = keep(x.permute(order) if dims[-1] == rank - 1 else packed(x.permute(order), format), format)
    height, count = x.shape[-2], math.prod(x.shape[-len(dims) :]) // x.shape[-2]
    mean, variance = (
        (each if t.fp32_dest else keep(t.store(each)))
        .reshape((math.prod(x.shape[: -len(dims)]), count))
        .permute((1, 0))
        for each in mean_and_variance(x, rank - 2, height)
    )
    scale = np.float32(height) / np.float32(count * height - 1) if correction else 1 / count
    return t.store(times(_total_spread(_Part(keep(mean), keep(variance), 1), x.shape[-1], t.fp32_dest), float(scale)))


def _spread(name: str, ideal: Callable[..., torch.Tensor], doc: str) -> Callable[..., Any]:
    def rule(
        input_tensor: Operand,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        memory_config: MemoryConfig | None = None,
        compute_kernel_config: WormholeComputeKernelConfig | None = None,
        scalar: float = 1.0,
        correction: bool = True,
        sub_core_grids: CoreRangeSet | None = None,
    ) -> Call:
        x, dims = input_tensor, reduced_dims(dim, input_tensor.shape)
        check_dtype(name, x.spec, (DataType.BFLOAT16, DataType.FLOAT32, DataType.BFLOAT8_B))
        t = configured(Kernel(x.mesh_spec.machine.chip, fp32_dest=True), compute_kernel_config)
        t.recorded_on_wormhole(Topic.VARIANCES)
        if x.dtype is DataType.FLOAT32 and not t.fp32_dest:
            raise Refusal(f"{name} of float32 needs fp32_dest_acc_en; turn it on in compute_kernel_config")
        spec = reduction_spec(name, x.spec, dims, keepdim, False, memory_config, Layout.TILE)
        count = math.prod(x.shape[each] for each in dims if x.shape)

        def result(values: Stored) -> Value:
            if count < 2 or 0 in x.shape:
                return constant(math.nan if count <= correction else 0.0).expand(spec.shape).padded(-1, 0)
            value = _variance(t, values, dims, correction)
            value = applying(t, UnaryOpType.SQRT, value) if name == "std" else value
            with np.errstate(over="ignore"):
                factor = float(np.abs(scalar) if name == "std" else np.square(np.float32(scalar)))
            value = value if factor == 1 else t.store(times(value, factor))
            return packed(keep(value).reshape(spec.shape), x.format)

        return programmed(name, [x], spec, result, None, t)

    def exact(
        x: torch.Tensor, dim: Any = None, keepdim: bool = False, scalar: float = 1, correction: bool = True
    ) -> Any:
        return ideal(x * scalar, dim, keepdim=keepdim, correction=int(correction))

    examples = example(Like(), -1), example(Like(), 1, True, correction=False), example(Like(), [1, 2])
    return op(*examples, ideal=exact, verified="reductions_more", name=name, doc=doc)(rule)


var = _spread("var", torch.var, "The variance along `dim`, or of all. With `correction` it divides by one less.")
std = _spread("std", torch.std, "The square root of `var`.")
