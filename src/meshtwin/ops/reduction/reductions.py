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
from meshtwin.programs.reductions import packed
from meshtwin.programs.values import Value, keep
from meshtwin.programs.words import times
from meshtwin.rules.destination import check_destination
from meshtwin.rules.reductions import adds_matrices, check_dtype, reads_rows, reduced_dims, reduction_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    TensorSpec,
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
_BLOCK = 16  # values that share an exponent
_X, _TALL = Like((2, 3, 33, 70), low=-1), Like((700, 40), low=-1)
_WHOLE_BLOCKS = Like((2, 3, 48, 80), low=-1)
_SUM_GUESSES = ("`uint32`, or integers with a `scalar`",)
_EXTREME_GUESSES = *_SUM_GUESSES, "`bfloat8_b` over several dims with a `scalar`"


def _reduction(name: str, ideal: Callable[..., torch.Tensor], doc: str) -> Callable[..., Any]:
    def rule(
        input_tensor: Operand, dim: int | Sequence[int] | None = None, keepdim: bool = False, **options: Any
    ) -> Call:
        return _reduce(name, input_tensor, dim, keepdim, **options)

    def meaning(
        x: torch.Tensor, dim: Any = None, keepdim: bool = False, scalar: float = 1.0, correction: Any = None
    ) -> torch.Tensor:
        return ideal(x * scalar, tuple(range(x.ndim)) if dim is None or dim == [] else dim, keepdim)

    x, tall = (_X, _TALL) if name in ("sum", "mean") else (_WHOLE_BLOCKS, _WHOLE_BLOCKS)
    examples = example(x, -1), example(x, 2, True), example(x, [0, 1]), example(x), example(tall, 0)
    whole = [] if name == "mean" else [example(Like(low=-99, high=99, dtype=DataType.INT32), [1, 2])]
    options = *_OPTIONS, *[keyword("output_layout", Layout)] * (name in ("sum", "mean"))
    guesses = _SUM_GUESSES if name in ("sum", "mean") else _EXTREME_GUESSES
    return op(
        *examples,
        *whole,
        ideal=meaning,
        verified="reductions, reductions_more" + ", reductions_blocks" * (name in ("max", "min")),
        guesses=guesses,
        name=name,
        doc=doc,
        options=options,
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
    by_rows = reads_rows(name, x.spec, dims, scalar)
    layout = output_layout or (Layout.ROW_MAJOR if by_rows else Layout.TILE)
    spec = reduction_spec(name, x.spec, dims, keepdim, fast, memory_config, layout)
    if by_rows and totals.keeps_float32(format, len(x.shape), dims) and dims[-1] == len(x.shape) - 1:
        raise Refusal(
            f"input_tensor is {x.spec} and dim is {dims}, for which TTNN's {name} returns zeros; use "
            "to_layout(input_tensor, TILE_LAYOUT), or reduce one dim at a time"
        )
    t = configured(Kernel(machine.chip, True, machine.chip.accurate_fidelity), compute_kernel_config)
    cores = machine.cores if sub_core_grids is None else sub_core_grids.num_cores()
    how = totals.Summation(t, format, cores, fast, by_rows, name == "mean", adds_matrices(name, x.spec, dims, scalar))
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
            return how.over(value, dims, factor)
        if format.block_bits and len(dims) > 1 and scalar != 1:
            t.guess(LastBits("bfloat8_b over several dims with a scalar"))
        return totals.extreme(t, value, dims, format, smallest, t.fp32_dest and not fast, scalar)

    def result(value: Value) -> Value:
        value = total(value)
        if len(x.shape) - 1 in dims and value.shape[-1:] != (spec.shape or (1,))[-1:]:
            return packed(keep(value, format).reshape(spec.shape), format)
        return totals.without(value, () if keepdim else dims) if x.shape else value

    hazards = _lost_to_padding(name, x, dims, smallest) if name in ("max", "min") and format.block_bits else []
    if by_rows and how.by_tree and dims[-1] == len(x.shape) - 1 and x.shape[-1] > totals.ROW_MAJOR_RUN:
        hazards.append(
            f"{name} of row-major float32 with {x.shape[-1]} columns counts some of them several times, as on TTNN, "
            f"since they are more than {totals.ROW_MAJOR_RUN}. Use to_layout(input_tensor, TILE_LAYOUT)"
        )
    return programmed(name, [x], spec, result, None, t, cost=costs.reduction, hazards=hazards)


def _lost_to_padding(name: str, x: Operand, dims: Sequence[int], smallest: bool) -> list[str]:
    """An extreme fills the padding with infinities, and a block that holds one keeps no other value."""
    height, width = (1, 1, *x.shape)[-2:]
    sides = {"columns": width, "rows": height if smallest and dims[-1] == len(x.shape) - 1 else 0}
    return [
        f"{name} of {x.dtype} {list(x.shape)} is wrong in its last {size % _BLOCK} {side}, as on TTNN: they share an "
        f"exponent with the infinities in the padding. Use typecast to bfloat16, or a multiple of {_BLOCK} {side}"
        for side, size in sides.items()
        if size % _BLOCK
    ]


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
    verified="audit, galaxy_chip, reductions_more",
    within="experimental",
    error=0.005,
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
    x, order = input, sorted(set(integers("dims", dims)), reverse=True)
    spec = _batch_sum_spec("fast_reduce_nc", x, order, memory_config)
    if (given := destination("output", output, x, x.devices)) is not None:
        check_destination("output", given, spec := spec.replace(memory_config=given.memory_config))
    return _batch_sum("fast_reduce_nc", x, order, [spec], [output], compute_kernel_config)


@op(
    example(Like((3, 4, 32, 96), low=-1), dim=1, split_output_width=32),
    ideal=lambda x, dim, split_output_width: x.sum(dim, keepdim=True).tensor_split([split_output_width], -1),
    verified="reductions_more",
    within="experimental",
    error=0.01,
    returns=list[Operand],
)
def fast_reduce_nc_split(
    input: Operand,
    *,
    dim: int,
    split_output_width: int,
    memory_config: MemoryConfig | None = DRAM_MEMORY_CONFIG,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """`fast_reduce_nc` along dim 0 or 1 of four. It returns the first `split_output_width` columns, and the rest."""
    x, name, first = input, "fast_reduce_nc_split", split_output_width
    if len(x.shape) != 4 or dim not in (0, 1):
        raise Refusal(f"dim is {dim} for {list(x.shape)}, but {name} takes dim 0 or 1 of four; use sum and split")
    if not 0 < first < (width := x.shape[-1]) or first % TILE_SIZE or width % TILE_SIZE:
        raise Refusal(f"split_output_width is {first} of {width} columns; leave whole tiles on both sides")
    whole = _batch_sum_spec(name, x, [dim], memory_config)
    specs = [whole.replace(shape=(*whole.shape[:-1], each)) for each in (first, width - first)]
    return _batch_sum(name, x, [dim], specs, [], compute_kernel_config)


def _batch_sum_spec(name: str, x: Operand, dims: Sequence[int], memory: MemoryConfig | None) -> TensorSpec:
    check_dtype(name, x.spec, (DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32), x.name)
    if x.layout is not Layout.TILE or not dims or dims[0] >= len(x.shape) - 2:
        raise Refusal(f"dims is {sorted(dims)} for {x.spec}, but {name} takes batch dims of tiles; use sum")
    shape = [1 if dim in dims else size for dim, size in enumerate(x.spec.padded_shape)]
    return x.spec.replace(shape=shape, memory_config=memory)


def _batch_sum(
    name: str,
    x: Operand,
    dims: Sequence[int],
    specs: Sequence[TensorSpec],
    into: Sequence[Operand | None],
    config: WormholeComputeKernelConfig | None,
) -> Call:
    """The results share out the columns."""
    t, builder = configured(Kernel(x.mesh_spec.machine.chip), config), Builder.of([x], *specs)
    height, width = x.spec.padded_shape[-2:]
    value = builder.tiles(builder.inputs[0]).rows(0, height).resized(width)
    for dim in dims:
        value = packed(totals.matrices_added(t, value, dim), x.format)
        value = value if dim == dims[-1] else keep(value, x.format)
    starts = 0, specs[0].shape[-1]
    parts = [Write(to, value.window(-1, at, to.shape[-1])) for to, at in zip(builder.results, starts, strict=False)]
    builder.run(*parts, shows_padding=True)
    return call_of(name, [x], specs, builder.launches, into, t, cost=costs.reduction)
