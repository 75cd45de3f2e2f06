"""The elementwise ops that TTNN composes of others, each of which rounds its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.declaration import WHOLE_BLOCKS, Like, example, op
from meshtwin.ops.creation.creation import full_like, zeros_like
from meshtwin.ops.data_movement.conversion import to_memory_config, typecast
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.data_movement.reshaping import reshape, unsqueeze
from meshtwin.ops.data_movement.slicing import slice as part_of
from meshtwin.ops.eltwise import unary
from meshtwin.ops.eltwise.binary import FULL_OPTIONS, add, divide, for_float_scalars, mul, second_operand, subtract
from meshtwin.ops.eltwise.chains import unary_chain
from meshtwin.ops.eltwise.operands import FLOATS, check_same_dtype
from meshtwin.ops.eltwise.programs import float32_reciprocal
from meshtwin.ops.eltwise.ternary import where
from meshtwin.ops.matmul.matmul import matmul
from meshtwin.ops.reduction import reductions
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    GeluVariant,
    Layout,
    MemoryConfig,
    Refusal,
    TensorMemoryLayout,
    UnaryWithParam,
)
from meshtwin.spec import UnaryOpType as Type

_X, _MATRICES = Like(), Like((1, 2, 32, 64))
_MATRIX = [2, 3]
_WORDS = DataType.INT32, DataType.UINT32


def _check_four_dims(name: str, x: Operand) -> None:
    if len(x.shape) != 4:
        raise Refusal(f"input_tensor is {list(x.shape)}, but {name} takes 4 dims; use reshape or unsqueeze_to_4D")


def _gated(
    name: str, x: Operand, dim: int, gate: Callable[..., Operand], memory_config: MemoryConfig | None
) -> Operand:
    _check_four_dims(name, x)
    if dim not in (-1, 3):
        raise Refusal(f"dim is {dim}, but {name} halves only the last dim; transpose the input")
    *outer, width = x.spec.padded_shape
    if width % (2 * TILE_SIZE):
        raise Refusal(
            f"input_tensor is {list(x.shape)}, but {name} needs halves of whole tiles; pad each to {TILE_SIZE}"
        )
    whole = reshape(x, [*outer, width], [*outer, width])  # TTNN slices the padded shape
    a, b = (
        part_of(whole, [0, 0, 0, start], [*outer, start + width // 2], memory_config=memory_config)
        for start in (0, width // 2)
    )
    return mul(a, gate(b, memory_config=memory_config), memory_config=memory_config)


def _ideal_gated(x: torch.Tensor, gate: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return a * gate(b)


def _gate(name: str, gate: Callable[..., Operand], ideal: Callable[[torch.Tensor], torch.Tensor]) -> None:
    def rule(input_tensor: Operand, dim: int = -1, *, memory_config: MemoryConfig | None = None) -> Operand:
        return _gated(name, input_tensor, dim, gate, memory_config)

    doc = f"The first half of the last dim, times `{gate.__name__}` of the second half."
    op(example(_MATRICES), ideal=lambda x, dim=-1: _ideal_gated(x, ideal), verified="unary", name=name, doc=doc)(rule)


_gate("glu", unary.sigmoid, torch.sigmoid)
_gate("reglu", unary.relu, torch.relu)
_gate("swiglu", unary.silu, F.silu)


def _ideal_geglu(x: torch.Tensor, dim: int = -1, variant: GeluVariant = GeluVariant.Accurate) -> torch.Tensor:
    return _ideal_gated(x, lambda b: F.gelu(b, approximate="tanh" if variant is GeluVariant.Tanh else "none"))


@op(example(_MATRICES), ideal=_ideal_geglu, verified="unary")
def geglu(
    input_tensor: Operand,
    dim: int = -1,
    *,
    memory_config: MemoryConfig | None = None,
    variant: GeluVariant = GeluVariant.Accurate,
) -> Operand:
    """The first half of the last dim, times `gelu` of the second half."""
    return _gated("geglu", input_tensor, dim, lambda b, **place: unary.gelu(b, variant=variant, **place), memory_config)


@op(
    example(_X, _X, 1.5),
    ideal=lambda gate, up, limit: F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit),
    verified="binary",
    options=[FULL_OPTIONS[1], *FULL_OPTIONS[-2:]],
)
def clamped_silu_glu(gate: Operand, up: Operand, limit: float, **options: Any) -> Operand:
    """silu(`gate`) * `up`, where `gate` is first held below `limit`, and `up` within it on both sides."""
    if not limit > 0:
        raise Refusal(f"limit is {limit}; give clamped_silu_glu a positive one")
    return mul(
        gate,
        up,
        input_tensor_a_activations=[UnaryWithParam(Type.MINIMUM, limit), UnaryWithParam(Type.SILU)],
        input_tensor_b_activations=[UnaryWithParam(Type.CLAMP_TSS, -limit, limit)],
        **options,
    )


def _spread(name: str, x: Operand, memory_config: MemoryConfig | None) -> tuple[Operand, Operand]:
    """Each value less its matrix's mean, and the matrix's variance, which TTNN divides by the padded size."""
    _check_four_dims(name, x)
    centred = subtract(x, reductions.mean(x, _MATRIX, True))
    share = 1 / max(math.prod(x.spec.padded_shape[2:]), 1)
    return centred, reductions.sum(unary.square(centred, memory_config=memory_config), _MATRIX, True, scalar=share)


def _ideal_variance(x: torch.Tensor) -> torch.Tensor:
    return x.var(_MATRIX, correction=0, keepdim=True)


@op(example(_MATRICES), ideal=_ideal_variance, verified="unary", error=0.005)
def var_hw(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """The variance of each matrix. As in TTNN, tile padding counts towards the divisor."""
    return _spread("var_hw", input_tensor, memory_config)[1]


@op(example(_MATRICES), ideal=lambda x: _ideal_variance(x).sqrt(), verified="unary", error=0.005)
def std_hw(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """The square root of `var_hw`."""
    return unary.sqrt(_spread("std_hw", input_tensor, memory_config)[1])


def _ideal_normalized(x: torch.Tensor, dims: list[int] = _MATRIX) -> torch.Tensor:
    return (x - x.mean(dims, keepdim=True)) / x.std(dims, correction=0, keepdim=True)


@op(example(_MATRICES), ideal=_ideal_normalized, verified="unary", error=0.005)
def normalize_hw(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """Each matrix, less its mean and over its `std_hw`."""
    centred, variance = _spread("normalize_hw", input_tensor, memory_config)
    return mul(centred, variance, memory_config=memory_config, input_tensor_b_activations=[Type.RSQRT])


@op(example(_MATRICES), ideal=lambda x: _ideal_normalized(x, [0, 1, 2, 3]), verified="unary", error=0.005)
def normalize_global(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """`normalize_hw` of the whole tensor as one matrix."""
    x = input_tensor
    _check_four_dims("normalize_global", x)
    check_dtype("normalize_global", x.spec, (DataType.BFLOAT16, DataType.FLOAT32))
    matrix = reshape(x, [1, 1, x.shape[2], x.shape[0] * x.shape[1] * x.shape[3]])
    return reshape(normalize_hw(matrix, memory_config=memory_config), x.shape)


def _ideal_div_no_nan(a: torch.Tensor, b: Any = None, value: Any = None) -> torch.Tensor:
    b = torch.as_tensor(value if b is None else b)
    return torch.where(b == 0, 0, a / b)


@op(example(Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS, low=0.5)), ideal=_ideal_div_no_nan, verified="binary")
def div_no_nan(
    input_tensor_a: Operand,
    input_tensor_b: Operand | float | None = None,
    *,
    value: float | None = None,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """a / b, or 0 where b is 0. With a number, it is a product with the reciprocal."""
    a, b, place = (
        input_tensor_a,
        second_operand("div_no_nan", input_tensor_b, value, "value"),
        {"memory_config": memory_config},
    )
    if isinstance(b, Operand):
        check_dtype("div_no_nan", a.spec, [each for each in DataType if each in FLOATS or each is DataType.INT32])
        quotient, is_zero = divide(a, b, **place), unary_chain(b, [Type.EQZ], **place)
        return where(is_zero if b.dtype in FLOATS else typecast(is_zero, quotient.dtype), 0.0, quotient)
    check_dtype("div_no_nan", a.spec, [each for each in DataType if each in FLOATS or each in _WORDS])
    return mul(for_float_scalars(a), float32_reciprocal(b), **place) if b else zeros_like(a, **place)


def _ideal_prelu(x: torch.Tensor, weight: Any) -> torch.Tensor:
    return F.prelu(x, torch.as_tensor(weight, dtype=x.dtype).flatten())


@op(example(_X, Like((33,))), example(_X, 0.25), ideal=_ideal_prelu, verified="binary")
def prelu(
    input_tensor_a: Operand, weight: Operand | float | Sequence[float], *, memory_config: MemoryConfig | None = None
) -> Operand:
    """x where it is positive, and x * `weight` elsewhere. A tensor has one weight for each index of dim 1."""
    x = input_tensor_a
    if not isinstance(weight, Operand):
        slopes = weight if isinstance(weight, Sequence) else [weight]
        if len(slopes) != 1:
            raise TypeError(f"weight lists {len(slopes)} numbers; give prelu one, or a tensor")
        return unary_chain(x, [UnaryWithParam(Type.PRELU_SFPU, slopes[0])], memory_config=memory_config)
    if len(x.shape) < 2 or math.prod(weight.shape) != x.shape[1]:
        raise Refusal(f"weight is {list(weight.shape)} and the input {list(x.shape)}; give one for each index of dim 1")
    if len(x.shape) > 2:
        weight = reshape(weight, [1, x.shape[1], *[1] * (len(x.shape) - 2)])
    return where(unary_chain(x, [Type.LTZ], memory_config=memory_config), mul(x, weight), x)


def _ideal_polyval(x: torch.Tensor, coeffs: Sequence[float]) -> torch.Tensor:
    return reduce(lambda total, each: total * x + each, coeffs, torch.zeros_like(x))


@op(example(_X, [0.5, -1.0, 2.0]), ideal=_ideal_polyval, verified="binary")
def polyval(input_tensor_a: Operand, coeffs: Sequence[float], *, memory_config: MemoryConfig | None = None) -> Operand:
    """A polynomial of each value, by Horner's rule. `coeffs` start at the highest power."""
    x, place = input_tensor_a, {"memory_config": memory_config}
    if not coeffs:
        raise Refusal("coeffs is empty; give polyval at least one coefficient")
    if len(coeffs) == 1:
        return full_like(x, coeffs[0], **place)
    x = for_float_scalars(x)
    total = mul(x, coeffs[0], **place)
    for each in coeffs[1:-1]:
        total = mul(x, add(total, each, **place), **place)
    return add(total, coeffs[-1], **place)


@op(example(Like((33,)), Like((70,))), ideal=lambda a, b: a[..., None] * b[..., None, :], verified="binary", error=0.03)
def outer(input_tensor_a: Operand, input_tensor_b: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """The product of each value in a's last dim with each in b's. Lone vectors of under 32 bits go by `matmul`."""
    pair = [input_tensor_a, input_tensor_b]
    if not all(each.shape for each in pair):
        raise Refusal("an operand of outer has no dims; give it one with unsqueeze")
    taken = DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32, DataType.INT32, DataType.UINT32
    check_dtype("outer", input_tensor_a.spec, taken)
    check_same_dtype("outer", pair)
    column, row = (unsqueeze(_in_whole_rows(each), dim) for each, dim in zip(pair, (-1, -2), strict=True))
    if input_tensor_a.format.is_32_bit or any(math.prod(each.shape[:-1]) != 1 for each in pair):
        return mul(column, row, memory_config=memory_config)
    return matmul(to_layout(column, Layout.TILE), to_layout(row, Layout.TILE), memory_config=memory_config)


def _in_whole_rows(x: Operand) -> Operand:
    if x.memory_config.memory_layout in (TensorMemoryLayout.INTERLEAVED, TensorMemoryLayout.HEIGHT_SHARDED):
        return x
    return to_memory_config(x, MemoryConfig(TensorMemoryLayout.INTERLEAVED, x.memory_config.buffer_type))
