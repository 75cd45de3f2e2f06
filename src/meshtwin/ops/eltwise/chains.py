"""Several functions in one kernel, the steps with a scalar that only such chains have, and ops that just move bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, op
from meshtwin.ops.eltwise import costs
from meshtwin.ops.eltwise import programs as binary
from meshtwin.ops.eltwise.activations import (
    Integers,
    activated,
    also_activation,
    elementwise,
    ideal_activated,
    only_activation,
    unary,
)
from meshtwin.ops.eltwise.operands import FLOATS, WIDE, in_register, result_spec, whole_number
from meshtwin.ops.eltwise.vector_unit import between, chopped, is_below, is_over, minus, rounded
from meshtwin.programs import conversions, functions, words
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, constant, equal, larger, less, select, smaller, swap
from meshtwin.programs.words import ONE, SIGN, even8, is_nan, is_zero, plus, times
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Refusal, UnaryWithParam
from meshtwin.spec import UnaryOpType as Type
from meshtwin.spec.dtypes import INTEGERS

_OPTIONS = *OUTPUT, SUB_CORE_GRIDS
_NARROW, _BYTES = (DataType.UINT16, DataType.UINT8), (DataType.UINT8,)
# What bitcast can take each dtype for. A bfloat16 is the top half of its word, and a uint16 the bottom half.
_TORCH = {
    DataType.BFLOAT16: torch.bfloat16,
    DataType.UINT16: torch.uint16,
    DataType.FLOAT32: torch.float32,
    DataType.INT32: torch.int32,
    DataType.UINT32: torch.uint32,
}


def _whole(value: float, dtype: DataType = DataType.INT32) -> Value:
    """An activation's parameters are floats. Beside integers, they are cut to whole numbers."""
    return whole_number(math.trunc(value) if math.isfinite(value) else value, dtype)


def _on_words(function: Callable[[Value, Value], Value]) -> Integers:
    """Of int32 and uint32, which it need not tell apart."""
    return Integers(
        lambda n, value: function(n, _whole(value)),
        lambda n, value: function(n, _whole(value, DataType.UINT32)),
        _NARROW,
    )


def _in_order(function: Callable[[Value, Value], Value], flips: int = 0) -> Integers:
    """For a function of signed integers. With its sign bit flipped, a uint32 sorts as one."""
    return Integers(
        lambda n, value: function(n, _whole(value)),
        lambda n, value: function(n ^ SIGN, _whole(value, DataType.UINT32) ^ SIGN) ^ flips,
        _NARROW,
    )


def _with_scalar(
    kind: Type,
    ideal: Callable[[torch.Tensor, float], torch.Tensor],
    floats: Callable[[Kernel, Value, float], Value],
    on_integers: Integers | None = None,
) -> None:
    only_activation(lambda x, value: ideal(x, value), kind, on_integers)(lambda t, x, value: floats(t, x, value))


def _taken_from(t: Kernel, x: Value, value: float) -> Value:
    return minus(value, x) if t.fp32_dest else even8(minus(value, x))


def _power(t: Kernel, x: Value, exponent: float) -> Value:
    return rounded(t, (functions.wide_power if t.fp32_dest else functions.power)(x, constant(exponent)))


def _repeated_product(t: Kernel, x: Value, exponent: float) -> Value:
    if exponent not in (0, 1, 2, 3):
        raise Refusal(f"the activation POWER_ITERATIVE takes an exponent from 0 to 3, not {exponent}; use POWER")
    return t.store([constant(1.0), x, times(x, x), times(x, times(x, x))][int(exponent)])


_with_scalar(Type.ADD_UNARY_SFPU, operator.add, lambda t, x, s: t.store(plus(x, s)), _on_words(operator.add))
_with_scalar(Type.SUB_UNARY_SFPU, operator.sub, lambda t, x, s: t.store(minus(x, s)), _on_words(operator.sub))
_with_scalar(Type.MUL_UNARY_SFPU, operator.mul, lambda t, x, s: t.store(times(x, s)))
_with_scalar(Type.DIV_UNARY_SFPU, operator.truediv, lambda t, x, s: t.store(times(x, binary.float32_reciprocal(s))))
_with_scalar(Type.RSUB, lambda x, s: s - x, _taken_from, _on_words(lambda n, s: s - n))
_with_scalar(Type.MAXIMUM, torch.clamp_min, lambda t, x, s: t.store(words.maximum(x, s)), _in_order(larger, SIGN))
_with_scalar(Type.MINIMUM, torch.clamp_max, lambda t, x, s: t.store(words.minimum(x, s)), _in_order(smaller, SIGN))
_with_scalar(Type.POWER, torch.pow, _power)
_with_scalar(Type.POWER_ITERATIVE, torch.pow, _repeated_product)
_with_scalar(Type.REMAINDER, torch.remainder, binary.scalar_remainder)
_with_scalar(Type.FMOD, torch.fmod, binary.scalar_fmod)
_with_scalar(Type.PRELU_SFPU, torch.nn.functional.leaky_relu, lambda t, x, s: t.store(select(x & SIGN, times(x, s), x)))
also_activation(Type.ABS_INT32, UnaryWithParam(Type.ABS))


@only_activation(
    lambda x, low, high: x.clamp(low, high),
    Type.CLAMP_TSS,
    Integers(lambda n, low, high: smaller(larger(n, _whole(low)), _whole(high))),
)
def _clamp(t: Kernel, x: Value, low: float, high: float) -> Value:
    return t.store(between(x, low, high))


@only_activation(lambda x, value, mode=0: torch.div(value, x, rounding_mode=(None, "trunc", "floor")[mode]), Type.RDIV)
def _rdiv(t: Kernel, x: Value, value: float, mode: int = 0) -> Value:
    if mode not in range(3):
        raise Refusal(f"the activation RDIV has the rounding mode {mode}; use 0 for none, 1 for trunc or 2 for floor")
    return binary.scalar_over(t, value, x, (None, "trunc", "floor")[mode])


def _relation(name: str, floats: Callable[..., Value], integers: Callable[[Value, Value], Value]) -> None:
    """With a scalar, and with zero, for which -0 is 0 and a NaN is only unequal."""
    ideal, on_integers = getattr(torch, name.lower()), _in_order(lambda n, s: integers(n, s) & 1)
    _with_scalar(Type[f"UNARY_{name}"], ideal, lambda t, x, s: floats(x, s) & ONE, on_integers)

    def with_zero(t: Kernel, x: Value) -> Value:
        return select(is_nan(x), ONE * (name == "NE"), integers(select(is_zero(x), 0, x), constant(0)) & ONE)

    def of_integers(n: Value) -> Value:
        return integers(n, constant(0)) & 1

    unsigned = of_integers if name in ("EQ", "NE") else None
    only_activation(lambda x: ideal(x, 0), Type[f"{name}Z"], Integers(of_integers, unsigned, _BYTES))(with_zero)


_relation("EQ", equal, equal)
_relation("NE", lambda a, b: ~equal(a, b), lambda a, b: ~equal(a, b))
_relation("LT", is_below, less)
_relation("GE", lambda a, b: ~is_below(a, b), lambda a, b: ~less(a, b))
_relation("GT", is_over, lambda a, b: less(b, a))
_relation("LE", lambda a, b: ~is_over(a, b), lambda a, b: ~less(b, a))


def _is_nought(n: Value) -> Value:
    return equal(n, 0) & 1


@only_activation(torch.logical_not, Type.LOGICAL_NOT_UNARY, Integers(_is_nought, _is_nought, _BYTES))
def _logical_not(t: Kernel, x: Value) -> Value:
    return equal(x, 0) & ONE


@unary(torch.deg2rad, verified="unary", error=0.003)
def deg2rad(t: Kernel, x: Value) -> Value:
    """Degrees as radians. The product is chopped to the tensor's precision."""
    return chopped(t, times(x, math.pi / 180))


@unary(torch.rad2deg, verified="unary", error=0.003)
def rad2deg(t: Kernel, x: Value) -> Value:
    """Radians as degrees. The product is chopped to the tensor's precision."""
    return chopped(t, times(x, 180 / math.pi))


@unary(torch.clone, Type.IDENTITY, verified="unary", on_integers=Integers(lambda n: n, lambda n: n))
def identity(t: Kernel, x: Value) -> Value:
    """A copy, by way of the register and the packer."""
    return x


_FILLED = Integers(
    lambda n, fill_value: n & 0 | _whole(fill_value),
    lambda n, fill_value: n & 0 | _whole(fill_value, DataType.UINT32),
    _BYTES,
)


@only_activation(torch.full_like, Type.FILL, _FILLED)
def _fill(t: Kernel, x: Value, fill_value: float) -> Value:
    return t.store(x & 0 | float(fill_value))


def _dtype_numbered(number: float) -> DataType:
    if (dtype := next((each for each in INTEGERS | FLOATS if each.value == number), None)) is None:
        raise Refusal(f"the activation TYPECAST is given {number:g}; give it the `value` of two dtypes, from and to")
    return dtype


def _ideal_cast(x: torch.Tensor, source: float, target: float) -> torch.Tensor:
    return x.trunc() if x.is_floating_point() and _dtype_numbered(target) in INTEGERS else x


@only_activation(_ideal_cast, Type.TYPECAST)
def _cast(t: Kernel, x: Value, source: float, target: float) -> Value:
    """Within a kernel, where the register goes on holding floats."""
    dtypes = _dtype_numbered(source), _dtype_numbered(target)
    if not INTEGERS.isdisjoint(dtypes):
        raise NotImplementedError("meshtwin has TYPECAST of integers only at the end of a unary_chain; use typecast")
    return even8(x) if dtypes == (DataType.FLOAT32, DataType.BFLOAT16) else x


def _chain_of(ops_chain: Sequence[Activation]) -> list[UnaryWithParam]:
    if not ops_chain:
        raise Refusal("ops_chain is empty; give at least one UnaryWithParam")
    return [binary_activation_of("ops_chain", each) for each in ops_chain]


@op(
    example(Like(), [UnaryWithParam(Type.RELU), UnaryWithParam(Type.MUL_UNARY_SFPU, 2.0)]),
    ideal=lambda x, ops_chain: ideal_activated(_chain_of(ops_chain), x),
    verified="unary, eltwise_dtypes",
    options=_OPTIONS,
    guesses=["a `TYPECAST` of block floats, `uint16` or `uint8`"],
)
def unary_chain(input_tensor: Operand, ops_chain: Sequence[Activation], **options: Any) -> Call:
    """Several activations in turn. Between them the values stay in the register, and are not packed. A last
    `TYPECAST` sets the result's dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([-1.0, 3.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> steps = [ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU), ttnn.UnaryWithParam(ttnn.UnaryOpType.RSUB, 1)]
        >>> ttnn.to_torch(ttnn.unary_chain(x, steps)).tolist()
        [1.0, -2.0]
    """
    x, steps, into = input_tensor, _chain_of(ops_chain), options["output_tensor"]
    if steps[-1].op_type is not Type.TYPECAST or len(steps[-1].params) != 2:
        return elementwise(
            "unary_chain", x, lambda t, v: activated(t, steps, v, x.dtype), options["memory_config"], into, tuple(steps)
        )
    source, target = map(_dtype_numbered, steps[-1].params)
    if source is not x.dtype and not INTEGERS.isdisjoint((source, x.dtype)):
        raise Refusal(f"TYPECAST is from {source}, but input_tensor is {x.dtype}; give it that dtype's value first")
    spec = result_spec([x], target, options)
    t = Kernel(x.mesh_spec.machine.chip, fp32_dest=not WIDE.isdisjoint((x.dtype, target)))
    if any(each not in WIDE and each is not DataType.BFLOAT16 for each in (x.dtype, target)):
        t.guess("a TYPECAST of block floats or of narrow integers")

    def result(value: Value) -> Value:
        register = activated(t, steps[:-1], in_register(t, x, value, spec), x.dtype)
        return register if target is source in WIDE else conversions.typecast(register, source, target)

    return programmed("unary_chain", [x], spec, result, into, t, cost=costs.unary)


def _ideal_rotation(x: torch.Tensor) -> torch.Tensor:
    pairs = torch.nn.functional.pad(x, (0, x.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return torch.stack((-pairs[..., 1], pairs[..., 0]), -1).flatten(-2)[..., : x.shape[-1]]


@op(example(Like()), ideal=_ideal_rotation, verified="quantization", options=_OPTIONS)
def alt_complex_rotate90(input_tensor: Operand, **options: Any) -> Call:
    """Each pair (a, b) of neighbours in the last dim becomes (-b, a), as a complex number does when multiplied by i."""
    check_dtype("alt_complex_rotate90", input_tensor.spec, [each for each in DataType if each in FLOATS])

    def formula(t: Kernel, x: Value) -> Value:
        return t.store(swap(x, 1) ^ (x.position(-1) + 1) << 31)

    return elementwise(
        "alt_complex_rotate90", input_tensor, formula, options["memory_config"], options["output_tensor"]
    )


def _ideal_bitcast(x: torch.Tensor, dtype: DataType) -> torch.Tensor:
    """Ideals may be held in a wider type than their tensor's."""
    narrow = _TORCH[dtype].itemsize == 2
    if x.is_floating_point():
        return x.to(torch.bfloat16 if narrow else torch.float32).view(_TORCH[dtype])
    return x.long().to(torch.int16 if narrow else torch.int32).view(_TORCH[dtype])


@op(example(Like(dtype=DataType.FLOAT32), DataType.INT32), ideal=_ideal_bitcast, verified="unary", options=_OPTIONS)
def bitcast(input_tensor: Operand, dtype: DataType, **options: Any) -> Call:
    """The same bits, as another `dtype` of the same width."""
    x = input_tensor
    if x.dtype not in _TORCH or dtype not in _TORCH or _TORCH[x.dtype].itemsize != _TORCH[dtype].itemsize:
        raise Refusal(
            f"input_tensor is {x.dtype} and dtype is {dtype}, but bitcast takes two types of 16 bits, or two of 32; "
            "use typecast"
        )

    def result(value: Value) -> Value:
        if _TORCH[dtype].itemsize == 4 or dtype is x.dtype:
            return value
        return value >> 16 if dtype in INTEGERS else value << 16

    spec = result_spec([x], dtype, options)
    return programmed("bitcast", [x], spec, result, options["output_tensor"], cost=costs.unary)
