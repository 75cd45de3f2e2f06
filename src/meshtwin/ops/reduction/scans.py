"""Running sums, products and averages."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, call_of, configured
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.reduction.running import running
from meshtwin.programs.conversions import typecast, wrapped
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import InTurn, Write
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.values import Value, less, select
from meshtwin.programs.words import INFINITY, MAGNITUDE, mad, negated, plus, times
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.rules.reductions import check_dtype, check_interleaved_tiles
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import CoreGrid, DataType, Layout, MemoryConfig, Refusal, TensorSpec, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import INTEGERS


def _ideal_sum(x: torch.Tensor, dim: int, reverse_order: bool = False, disable_compensated_sum: bool = False) -> Any:
    return x.flip(dim).cumsum(dim).flip(dim) if reverse_order else x.cumsum(dim)


@op(
    example(Like(), -1),
    example(Like(), 1, reverse_order=True),
    example(Like(low=-99, high=99, dtype=DataType.INT32), 0),
    ideal=_ideal_sum,
    verified="audit, scans",
)
def cumsum(
    input: Operand,
    dim: int,
    *,
    dtype: DataType | None = None,
    reverse_order: bool = False,
    out: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    disable_compensated_sum: bool = False,
) -> Call:
    """The running sum along `dim`. The total is kept in float32; for a float32 result, with Kahan's compensation."""
    return _scan("cumsum", input, dim, dtype, reverse_order, out, memory_config, not disable_compensated_sum)


@op(example(Like(), 1), ideal=lambda x, dim: x.cumsum(dim), verified="scans")
def moreh_cumsum(
    input: Operand, dim: int, *, output: Operand | None = None, memory_config: MemoryConfig | None = None
) -> Any:
    """`cumsum`, by an older name."""
    return cumsum(input, dim, dtype=input.dtype, out=output, memory_config=memory_config)


def _ideal_product(x: torch.Tensor, dim: int, reverse_order: bool = False) -> torch.Tensor:
    return x.flip(dim).cumprod(dim).flip(dim) if reverse_order else x.cumprod(dim)


@op(
    example(Like(low=0.8, high=1.2), -1),
    example(Like(low=0.8, high=1.2), 1, reverse_order=True),
    example(Like(low=-99, high=99, dtype=DataType.INT32), 0),
    ideal=_ideal_product,
    verified="scans",
)
def cumprod(
    input_tensor: Operand,
    dim: int,
    *,
    dtype: DataType | None = None,
    reverse_order: bool = False,
    out: Operand | None = None,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """The running product along `dim`. It is kept in float32, or for integers, in 32 bits."""
    return _scan("cumprod", input_tensor, dim, dtype, reverse_order, out, memory_config)


def _result(x: Operand, out: Operand | None, dtype: DataType | None, memory: MemoryConfig | None) -> TensorSpec:
    given = destination("out", out, x, x.devices)
    dtype, memory = requested("out", given, dtype, memory)
    spec = x.spec.replace(dtype=dtype or x.dtype, memory_config=memory or x.memory_config)
    if given is not None:
        check_destination("out", given, spec)
    return spec


def _scan(
    name: str,
    x: Operand,
    dim: int,
    dtype: DataType | None,
    backwards: bool,
    out: Operand | None,
    memory: MemoryConfig | None,
    compensates: bool = False,
) -> Call:
    check_interleaved_tiles(name, x.spec, "the input")
    dim, spec = dim_of("dim", dim, x.shape or (1,)), _result(x, out, dtype, memory)
    builder, format = Builder.of([x], spec), format_of(spec.dtype)
    terms: Value = builder.inputs[0]
    terms = terms if spec.dtype is x.dtype else typecast(terms, x.dtype, spec.dtype)
    if spec.dtype in INTEGERS:
        step, initial = (Value.__add__, 0) if name == "cumsum" else (Value.__mul__, 1)
        result = wrapped(running(builder, step, [terms], dim, initial, backwards).padded(-1, 0), spec.dtype)
    else:
        if name == "cumprod":
            totals = running(builder, times, [terms], dim, 1.0, backwards)
        elif compensates and format is Format.F32:
            totals = _compensated(builder, terms, dim, backwards)
        else:
            totals = running(builder, plus, [terms], dim, 0, backwards)
        result = pack(totals.padded(-1, 0), format)
    builder.run(Write(builder.results[0], result))
    return call_of(name, [x], [spec], builder.launches, [out])


def _compensated(builder: Builder, values: Value, dim: int, backwards: bool) -> Value:
    # With `dim` first, what lies before the first turn or after the last is outside the arrays, and reads as zeros.
    terms = with_dim_at(values.expand((1, *values.shape)), dim + 1, 0)
    totals, lost = (builder.scratch(terms.shape, Format.F32) for _ in range(2))

    def add(turn: Affine) -> list[Write]:
        now = turn.times(-1).plus(terms.shape[0] - 1) if backwards else turn
        before = now.plus(1 if backwards else -1)
        total, wanted = totals.window(0, before), plus(terms.window(0, now), negated(lost.window(0, before)))
        added = plus(new := plus(total, wanted), negated(total))
        error = select(less(added & MAGNITUDE, INFINITY), plus(added, negated(wanted)), 0)
        return [Write(totals.window(0, now), new), Write(lost.window(0, now), error)]

    builder.run(InTurn(terms.shape[0], add))
    return with_dim_at(totals, 0, dim + 1).squeeze(0)


def _ideal_average(x: torch.Tensor, alpha: float) -> torch.Tensor:
    result, average = torch.empty_like(x), torch.zeros_like(x[..., 0])
    for at in range(x.shape[-1]):
        result[..., at] = average = alpha * average + (1 - alpha) * x[..., at]
    return result


@op(example(Like((1, 2, 33, 70), dtype=DataType.BFLOAT16), 0.25), ideal=_ideal_average, verified="scans")
def ema(
    input_tensor: Operand,
    alpha: float,
    *,
    out: Operand | None = None,
    core_grid: CoreGrid | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """The exponential moving average along the last dim of a [1, B, C, T]: `alpha` times the one before, plus
    `1 - alpha` times the input. It starts from 0."""
    x = input_tensor
    check_dtype("ema", x.spec, [DataType.BFLOAT16])
    if x.layout is not Layout.TILE or len(x.shape) != 4 or x.shape[0] != 1:
        raise Refusal(f"input_tensor is {x.spec}, but ema takes tiles of [1, B, C, T]; use reshape or to_layout")
    if math.isnan(alpha):
        raise Refusal("alpha is NaN; give a number, usually between 0 and 1")
    spec, t = _result(x, out, None, memory_config), Kernel(x.mesh_spec.machine.chip, fp32_dest=True)
    check_dtype("ema", spec, [DataType.BFLOAT16], "out")
    builder, t = Builder.of([x], spec), configured(t, compute_kernel_config)
    with np.errstate(over="ignore"):
        rest = float(1 - np.float32(alpha))
    averages = running(builder, lambda last, new: mad(rest, new, times(float(alpha), last)), builder.inputs, -1)
    builder.run(Write(builder.results[0], pack(t.store(averages).padded(-1, 0), x.format)))
    return call_of("ema", [x], [spec], builder.launches, [out], t)
