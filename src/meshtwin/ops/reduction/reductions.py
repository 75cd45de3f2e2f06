"""sum, mean, max and min."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import Builder, call_of, configured, programmed
from meshtwin.ops._define.declaration import SUB_CORE_GRIDS, Like, example, keyword, op
from meshtwin.ops.reduction import costs
from meshtwin.ops.reduction import programs as totals
from meshtwin.programs.conversions import integer_to_float, typecast
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import over_runs, packed
from meshtwin.programs.values import Value, keep
from meshtwin.programs.words import times
from meshtwin.rules.destination import check_destination
from meshtwin.rules.reductions import check_dtype, reduced_dims, reduction_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.value import integers

_OPTIONS = (
    keyword("memory_config", MemoryConfig),
    keyword("compute_kernel_config", WormholeComputeKernelConfig),
    keyword("scalar", float, 1.0),
    keyword("correction", bool),
    SUB_CORE_GRIDS,
    keyword("fast_and_approximate_mode", bool, False),
)
_X = Like((2, 3, 33, 70), low=-1)
_EXAMPLES = example(_X, -1), example(_X, 2, True), example(_X, [0, 1]), example(_X), example(Like((700, 40), low=-1), 0)
_SUM_GUESSES = (
    "`uint32`",
    "a row-major input that is tall, or float32 but along the last dim, or reduced over several dims",
    "tall columns on the 16-bit register",
    "an outer sum of float32 in the fast mode",
    "all of a single tile that is not bfloat16",
)
_EXTREME_GUESSES = "`uint32`", "a `scalar`", "float32 in the fast mode or on the 16-bit register"


def _reduction(name: str, ideal: Callable[..., torch.Tensor], doc: str) -> Callable[..., Any]:
    def rule(
        input_tensor: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, **options: Any
    ) -> Call:
        return _reduce(name, input_tensor, dim, keepdim, **options)

    def meaning(
        x: torch.Tensor, dim: Any = None, keepdim: bool = False, scalar: float = 1.0, correction: Any = None
    ) -> torch.Tensor:
        return ideal(x * scalar, tuple(range(x.ndim)) if dim is None or dim == [] else dim, keepdim)

    whole = [] if name == "mean" else [example(Like(low=-99, high=99, dtype=DataType.INT32), [1, 2])]
    options = *_OPTIONS, *[keyword("output_layout", Layout)] * (name in ("sum", "mean"))
    guesses = _SUM_GUESSES if name in ("sum", "mean") else _EXTREME_GUESSES
    return op(
        *_EXAMPLES, *whole, ideal=meaning, verified="reductions", guesses=guesses, name=name, doc=doc, options=options
    )(rule)


def _reduce(
    name: str,
    x: Operand,
    dim: Any,
    keepdim: bool,
    memory_config: Any,
    compute_kernel_config: Any,
    scalar: Any,
    correction: Any,
    sub_core_grids: Any,
    fast_and_approximate_mode: Any,
    output_layout: Any = None,
) -> Call:
    fast = fast_and_approximate_mode
    dims, machine, format = reduced_dims(dim, x.shape), x.mesh_spec.machine, x.format
    spec = reduction_spec(name, x.spec, dims, keepdim, fast, memory_config, output_layout)
    t = configured(Kernel(machine.chip, True, machine.chip.accurate_fidelity), compute_kernel_config)

    smallest = (name == "min") != (scalar < 0)

    def total(value: Value) -> Value:
        if format is Format.INTEGER:
            if x.dtype is not DataType.INT32 or scalar != 1:
                t.guess("uint32, or integers with a scalar")
            kind = name if name == "sum" else "min" if smallest else "max"
            exact = totals.of_integers(value, dims, kind, signed=x.dtype is DataType.INT32)
            if scalar == 1:
                return exact
            return typecast(times(integer_to_float(exact, x.dtype), scalar), DataType.FLOAT32, x.dtype)
        if name in ("sum", "mean"):
            with np.errstate(all="ignore"):
                count = np.float32(math.prod(value.shape[each] for each in dims) if name == "mean" else 1)
                factor = float(np.float32(scalar) / count)
            cores = machine.cores if sub_core_grids is None else sub_core_grids.num_cores()
            how = totals.Summation(t, format, cores, fast, x.layout is Layout.ROW_MAJOR, name == "mean")
            return how.over(value, dims, factor)
        best = totals.extreme(t, value, dims, format, smallest, exact=t.fp32_dest and not fast)
        if format is Format.F32 and (fast or not t.fp32_dest):
            t.guess("float32 in the fast mode, or on the 16-bit register")
        if scalar != 1:
            t.guess("a scalar")
        return best if scalar == 1 else packed(times(best, scalar), format)

    def result(value: Value) -> Value:
        value = total(value)
        if len(x.shape) - 1 in dims and value.shape[-1:] != (spec.shape or (1,))[-1:]:
            return packed(keep(value, format).reshape(spec.shape), format)
        return totals.without(value, () if keepdim else dims) if x.shape else value

    return programmed(name, [x], spec, result, None, t, cost=costs.reduction)


_DOC = """{}

Args:
    input_tensor: A tensor on a device.
    dim: One dim or several; by default, all.
    keepdim: Whether the reduced dims stay, with size 1.
    memory_config: Where the result lies; by default, as the input does.
    compute_kernel_config: The fidelity and the register.
    scalar: A factor for every value.

Returns:
    A tensor of the input's dtype.

Example:
    >>> x = ttnn.from_torch(torch.tensor([[1.0, 2.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
    >>> ttnn.to_torch(ttnn.{}(x, dim=-1)).tolist()
    [{}]
"""
_SUM = "The sum over `dim`. By default it adds at HiFi3 (on Blackhole, HiFi4), in the 32-bit register."
_MEAN = "The mean over `dim`. In bfloat16 it is up to 0.8% low, unless the count is a power of two."
sum = _reduction("sum", torch.sum, _DOC.format(_SUM, "sum", 3.0))
mean = _reduction("mean", torch.mean, _DOC.format(_MEAN, "mean", 1.5))
max = _reduction("max", torch.amax, _DOC.format("The largest value over `dim`.", "max", 2.0))
min = _reduction("min", torch.amin, _DOC.format("The smallest value over `dim`.", "min", 1.0))


@op(
    example(Like((3, 4, 64, 32), low=-1), dims=[1]),
    example(Like((3, 4, 64, 32), low=-1), dims=[0, 1]),
    ideal=lambda x, dims: x.sum(dims, keepdim=True),
    verified="audit, galaxy_chip",
    within="experimental",
    error=0.005,
    guesses=["float32"],
)
def fast_reduce_nc(
    input: Operand,
    *,
    dims: Sequence[int] = (),
    output: Operand | None = None,
    memory_config: MemoryConfig | None = DRAM_MEMORY_CONFIG,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Sums tiles along batch dims, which stay with size 1; the result includes the tiles' padding. By default it
    adds in the 16-bit register."""
    x = input
    check_dtype("fast_reduce_nc", x.spec, (DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32))
    order = sorted(set(integers("dims", dims)), reverse=True)
    if x.layout is not Layout.TILE or not order or order[0] >= len(x.shape) - 2:
        raise Refusal(f"dims is {list(dims)} for {x.spec}, but fast_reduce_nc takes batch dims of tiles; use sum")
    shape = [1 if dim in order else size for dim, size in enumerate(x.spec.padded_shape)]
    spec = x.spec.replace(shape=shape, memory_config=memory_config)
    if (given := destination("output", output, x, x.devices)) is not None:
        check_destination("output", given, spec := spec.replace(memory_config=given.memory_config))
    t = configured(Kernel(x.mesh_spec.machine.chip, x.dtype is DataType.FLOAT32), compute_kernel_config)
    if x.dtype is DataType.FLOAT32:
        t.guess("float32")
    builder = Builder.of([x], spec)
    value = builder.tiles(builder.inputs[0]).rows(0, shape[-2]).resized(shape[-1])
    for dim in order:
        value = packed(over_runs(value, dim, 1, 0, 0, t.accumulate), x.format)
        value = value if dim == order[-1] else keep(value, x.format)
    builder.run(Write(builder.results[0], value), shows_padding=True)
    return call_of("fast_reduce_nc", [x], [spec], builder.launches, [output], t, cost=costs.reduction)
