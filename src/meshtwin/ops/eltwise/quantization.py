"""Between floats and integers of 8 bits. A zero point that is a number has a kernel; with a tensor, TTNN composes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, Like, example, keyword, op
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.eltwise.binary import add, divide, mul, subtract
from meshtwin.ops.eltwise.operands import FLOATS, check_takes_destination, in_register, result_spec, tensors_of
from meshtwin.ops.eltwise.programs import float32_reciprocal
from meshtwin.ops.eltwise.unary import reciprocal
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, constant
from meshtwin.programs.words import mad, nearest_integer, plus, signed_like, times, to_float
from meshtwin.rules.operands import PLAIN_FLOATS
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Refusal, Topic
from meshtwin.spec.dtypes import BLOCK_FLOATS

_OPTIONS = keyword("dtype", DataType), *OUTPUT
_QUANTIZED = DataType.INT32, DataType.UINT8
_LEVELS = Like(low=-99, high=99, dtype=DataType.INT32)
_SCALES, _ZEROS = Like((70,), 0.25, 0.25, DataType.FLOAT32), Like((70,), -9, 9, DataType.INT32)


def _result_dtype(name: str, allowed: Sequence[DataType], options: dict[str, Any]) -> DataType:
    """The first of those allowed is the default."""
    into = options["output_tensor"]
    dtype = options["dtype"] or (allowed[0] if into is None else into.dtype)
    if dtype is DataType.INT8 and allowed is _QUANTIZED:
        raise NotImplementedError(f"meshtwin has no tensors of {dtype}; let {name} give int32 or uint8")
    if dtype not in allowed:
        raise Refusal(f"the result is to be {dtype}, but {name} gives {' or '.join(map(str, allowed))}; use typecast")
    return dtype


def _check_per_channel_result(name: str, axis: int | None, dtype: DataType) -> None:
    if axis is not None and dtype is not DataType.INT32:
        raise Refusal(f"with an axis, {name} gives only int32, not {dtype}; convert its result with typecast")


def _spread(name: str, x: Operand, scale: Any, zero_point: Any, axis: int | None) -> tuple[Any, Any]:
    """A scale and a zero point, checked, in shapes that broadcast to x's."""
    rank = len(x.shape)
    if axis is not None and not -rank <= axis < rank:
        raise Refusal(f"axis is {axis}, but input_tensor is {list(x.shape)}; give one from {-rank} to {rank - 1}")
    if axis is not None and not isinstance(scale, Operand):
        raise Refusal(f"axis is {axis}, but the scale is the number {scale}; give {name} a vector, or no axis")

    def spread(each: Any, dtypes: Sequence[DataType]) -> Any:
        if not isinstance(each, Operand):
            return each
        if each.dtype not in dtypes:
            raise Refusal(f"{each.name} is {each.dtype}; convert it to {' or '.join(map(str, dtypes))} with typecast")
        if axis is None and math.prod(each.shape) != 1:
            raise Refusal(f"{each.name} is {list(each.shape)}; give {name} a single value, or an axis")
        if axis is None:
            return each
        if tuple(each.shape) != (x.shape[axis],):
            raise Refusal(f"{each.name} is {list(each.shape)}; for axis {axis}, give a vector of {x.shape[axis]}")
        return reshape(each, [size if dim == axis % rank else 1 for dim, size in enumerate(x.shape)])

    return spread(scale, PLAIN_FLOATS), spread(zero_point, [DataType.INT32])


def _cast(x: Any, dtype: DataType) -> Any:
    return typecast(x, dtype) if isinstance(x, Operand) and x.dtype is not dtype else x


def _fused(
    name: str, x: Operand, factor: Any, formula: Callable[[Value, Value], Value], dtype: DataType, place: dict[str, Any]
) -> Call:
    """The formula takes x and the factor, both as float32."""
    tensors = tensors_of(name, [x, factor])
    check_takes_destination(name, tensors, place["output_tensor"])
    spec = result_spec(tensors, dtype, place)
    t = Kernel(x.mesh_spec.machine.chip, fp32_dest=True)
    t.recorded_on_wormhole(Topic.FUNCTIONS)

    def result(*stored: Value) -> Value:
        value, *rest = (in_register(t, each, v, spec) for each, v in zip(tensors, stored, strict=True))
        y = formula(value if x.dtype in FLOATS else to_float(value), rest[0] if rest else constant(float(factor)))
        if dtype is DataType.INT32:
            return signed_like(y, nearest_integer(y, most=127))
        return nearest_integer(y, most=255) if dtype is DataType.UINT8 else pack(t.store(y), format_of(dtype))

    return programmed(name, tensors, spec, result, place["output_tensor"], t)


def _place(options: dict[str, Any]) -> dict[str, Any]:
    return {each.name: options[each.name] for each in OUTPUT}


def _along(x: torch.Tensor, each: Any, axis: int | None) -> Any:
    if axis is None or not torch.is_tensor(each):
        return each
    return each.reshape([-1 if dim == axis % x.dim() else 1 for dim in range(x.dim())])


def _ideal_quantize(x: torch.Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> torch.Tensor:
    level = (x / _along(x, scale, axis) + _along(x, zero_point, axis)).float()
    return (level if torch.is_tensor(zero_point) else (level + level.sign() / 2).clamp(-127, 127)).int()


def _ideal_dequantize(x: torch.Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> torch.Tensor:
    return (x.float() - _along(x, zero_point, axis)) * _along(x, scale, axis)


def _ideal_requantize(
    x: torch.Tensor, in_scale: Any, in_zero_point: Any, out_scale: Any, out_zero_point: Any, axis: int | None = None
) -> torch.Tensor:
    return _ideal_quantize(_ideal_dequantize(x, in_scale, in_zero_point, axis), out_scale, out_zero_point, axis)


@op(
    example(Like(), 0.0625, 0),
    example(Like(dtype=DataType.FLOAT32), _SCALES, _ZEROS, axis=-1),
    ideal=_ideal_quantize,
    verified="quantization",
    options=_OPTIONS,
)
def quantize(
    input_tensor: Operand, scale: Operand | float, zero_point: Operand | int, *, axis: int | None = None, **options: Any
) -> Any:
    """x / `scale` + `zero_point`, as int32. If `zero_point` is a number, that is rounded and held within 127 of 0;
    if it is a tensor, it just loses its fraction. With an `axis`, each of its indices has a `scale` of its own.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([-1.0, 0.4, 99.0]), ttnn.float32, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.quantize(x, 0.25, 10)).tolist()
        [6, 12, 127]
    """
    check_dtype("quantize", input_tensor.spec, [each for each in DataType if each in FLOATS])
    x = typecast(input_tensor, DataType.BFLOAT16) if input_tensor.dtype in BLOCK_FLOATS else input_tensor
    dtype = _result_dtype("quantize", _QUANTIZED, options)
    _check_per_channel_result("quantize", axis, dtype)
    scale, zero = _spread("quantize", x, scale, zero_point, axis)
    if isinstance(zero, Operand):
        return typecast(add(divide(x, _cast(scale, x.dtype)), _cast(zero, x.dtype)), dtype, **_place(options))
    inverse = reciprocal(_cast(scale, DataType.FLOAT32)) if isinstance(scale, Operand) else float32_reciprocal(scale)
    return _fused("quantize", x, inverse, lambda v, factor: mad(v, factor, float(zero)), dtype, _place(options))


@op(
    example(_LEVELS, 0.03, 5),
    example(_LEVELS, _SCALES, _ZEROS, axis=-1),
    ideal=_ideal_dequantize,
    verified="quantization",
    options=_OPTIONS,
)
def dequantize(
    input_tensor: Operand, scale: Operand | float, zero_point: Operand | int, *, axis: int | None = None, **options: Any
) -> Any:
    """(x - `zero_point`) * `scale`, of int32 or uint8, as bfloat16 or float32."""
    x = input_tensor
    check_dtype("dequantize", x.spec, _QUANTIZED)
    dtype = _result_dtype("dequantize", PLAIN_FLOATS, options)
    scale, zero = _spread("dequantize", x, scale, zero_point, axis)
    scale = _cast(scale, DataType.FLOAT32)
    if isinstance(zero, Operand):
        shifted = typecast(subtract(_cast(x, DataType.INT32), zero), DataType.FLOAT32)
        return mul(shifted, scale, dtype=dtype, **_place(options))
    return _fused(
        "dequantize", x, scale, lambda n, factor: times(plus(n, float(-zero)), factor), dtype, _place(options)
    )


@op(
    example(_LEVELS, 0.25, 5, 0.5, -3),
    example(_LEVELS, _SCALES, _ZEROS, _SCALES, _ZEROS, axis=-1),
    ideal=_ideal_requantize,
    verified="quantization",
    options=_OPTIONS,
)
def requantize(
    input_tensor: Operand,
    in_scale: Operand | float,
    in_zero_point: Operand | int,
    out_scale: Operand | float,
    out_zero_point: Operand | int,
    *,
    axis: int | None = None,
    **options: Any,
) -> Any:
    """`dequantize` and then `quantize`. Four numbers, or four tensors with an `axis`, spare it the bfloat16 between."""
    x, old, new = input_tensor, (in_scale, in_zero_point), (out_scale, out_zero_point)
    check_dtype("requantize", x.spec, _QUANTIZED)
    dtype = _result_dtype("requantize", _QUANTIZED, options)
    _check_per_channel_result("requantize", axis, dtype)
    tensors = [each for each in (*old, *new) if isinstance(each, Operand)]
    if not tensors:
        with np.errstate(all="ignore"):
            s, z, new_s, new_z = np.array([*old, *new], np.float32)
            ratio, offset = float(s / new_s), float(new_z - z * (s / new_s))
        return _fused("requantize", x, ratio, lambda n, factor: mad(n, factor, offset), dtype, _place(options))
    if axis is None or len(tensors) < 4:
        floats = dequantize(x, *old, axis=axis if isinstance(in_scale, Operand) else None)
        return quantize(floats, *new, axis=axis if isinstance(out_scale, Operand) else None, **options)
    scale, zero, new_scale, new_zero = (
        typecast(each, DataType.FLOAT32)
        for first, second in (tensors[:2], tensors[2:])
        for each in _spread("requantize", x, first, second, axis if math.prod(first.shape) > 1 else None)
    )
    ratios = divide(scale, new_scale)
    offsets = subtract(new_zero, mul(zero, ratios))
    return typecast(add(mul(typecast(x, DataType.FLOAT32), ratios), offsets), dtype, **_place(options))
