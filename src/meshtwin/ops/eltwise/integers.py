"""The ops that take only integers: bits, shifts, and common divisors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise.activations import Integers, only_activation, unary
from meshtwin.ops.eltwise.binary import BASIC_OPTIONS, FULL_OPTIONS, second_operand
from meshtwin.ops.eltwise.operands import ACTIVATIONS, Arithmetic, binary_call, whole_number
from meshtwin.ops.eltwise.programs import unsigned_quotient
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, less, select, smaller, within
from meshtwin.programs.words import exponent_field, signed_like, to_float
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Refusal
from meshtwin.spec import UnaryOpType as Type
from meshtwin.spec.dtypes import integer_range

Bits = Callable[[Value, Value, DataType], Value]
_WORDS = DataType.INT32, DataType.UINT32
_ANY, _COUNTS = Like(low=-999, high=999, dtype=DataType.INT32), Like(low=0, high=20, dtype=DataType.INT32)


def _no_floats(*_: Any) -> NoReturn:
    raise Refusal("this function takes only integers; convert the input with typecast")


@unary(
    torch.bitwise_not,
    Type.BITWISE_NOT,
    domain=(-99, 99),
    verified="unary",
    on_integers=Integers(operator.invert, operator.invert, [DataType.UINT16, DataType.UINT8]),
    dtypes=(),
)
def bitwise_not(t: Kernel, x: Value) -> Value:
    """Each integer, with every bit flipped."""
    _no_floats()


def _left(n: Value, count: Value, _: DataType) -> Value:
    return select(within(count, 32), n << count, 0)


def _logical_right(n: Value, count: Value, _: DataType) -> Value:
    return select(within(count, 32), n >> count, 0)


def _arithmetic_right(n: Value, count: Value) -> Value:
    return (n ^ less(n, 0)) >> count ^ less(n, 0)


def _right(n: Value, count: Value, dtype: DataType) -> Value:
    shifted = _right_by_scalar(n, count, dtype)
    return select(within(count, 32), shifted, 0) if dtype is DataType.INT32 else shifted


def _right_by_scalar(n: Value, count: Value, dtype: DataType) -> Value:
    count = select(within(count, 32), count, 31)
    return _arithmetic_right(n, count) if dtype is DataType.INT32 else n >> count


def _bitwise(
    name: str, kind: Type, ideal: Callable[..., Any], bits: Bits, doc: str, by_scalar: Bits | None = None, **more: Any
) -> None:
    """A plain call with a scalar has a unary kernel, which is also the activation."""
    scalar_bits = by_scalar or bits

    def rule(
        input_tensor_a: Operand,
        input_tensor_b: Operand | int | None = None,
        *,
        input_b: int | None = None,
        **options: Any,
    ) -> Call:
        a, b = input_tensor_a, second_operand(name, input_tensor_b, input_b, "input_b")
        is_plain = options["sub_device_id"] is None and not any(options[each.name] for each in ACTIVATIONS)
        if not isinstance(b, Operand) and a.dtype in (DataType.UINT32, DataType.UINT16) and -(2**31) <= b < 0:
            b = int(b) % len(integer_range(a.dtype))
        integers = scalar_bits if is_plain and not isinstance(b, Operand) else bits
        return binary_call(Arithmetic(name, _no_floats, integers, dtypes=(*_WORDS, DataType.UINT16)), a, b, **options)

    def of(dtype: DataType) -> Callable[[Value, float], Value]:
        return lambda n, value: scalar_bits(n, whole_number(value, DataType.INT32 if value < 0 else dtype), dtype)

    on_integers = Integers(of(DataType.INT32), of(DataType.UINT32), [DataType.UINT8])
    only_activation(lambda x, value: ideal(x, int(value)), kind, on_integers, ())(lambda t, x, value: _no_floats())
    op(
        example(_ANY, _COUNTS),
        example(_ANY, 5),
        ideal=lambda a, b=None, input_b=None: ideal(a, input_b if b is None else b),
        verified="binary, eltwise_dtypes",
        name=name,
        doc=doc,
        options=FULL_OPTIONS[1:],
        **more,
    )(rule)


_bitwise("bitwise_and", Type.BITWISE_AND, operator.and_, lambda a, b, _: a & b, "The bits that both integers have.")
_bitwise("bitwise_or", Type.BITWISE_OR, operator.or_, lambda a, b, _: a | b, "The bits that either integer has.")
_bitwise("bitwise_xor", Type.BITWISE_XOR, operator.xor, lambda a, b, _: a ^ b, "The bits in which two integers differ.")
_bitwise(
    "bitwise_left_shift",
    Type.LEFT_SHIFT,
    operator.lshift,
    _left,
    "a, shifted left by b places. A count that is not from 0 to 31 gives 0.",
    aliases=["logical_left_shift"],
)
_bitwise(
    "bitwise_right_shift",
    Type.RIGHT_SHIFT,
    operator.rshift,
    _right,
    "a, shifted right by b places, keeping its sign. A count past 31 acts as 31, but a tensor of int32 gives 0.",
    _right_by_scalar,
)


def _ideal_logical_right_shift(a: torch.Tensor, b: Any) -> torch.Tensor:
    shifted = (a.long() & 0xFFFFFFFF) >> torch.as_tensor(b).long()
    return torch.where((a.long() < 0) & (shifted >= 2**31), shifted - 2**32, shifted).to(a.dtype)


@op(example(_ANY, _COUNTS), ideal=_ideal_logical_right_shift, verified="eltwise_dtypes", options=FULL_OPTIONS)
def logical_right_shift(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
    """a, shifted right by b places, with zeros. A count that is not from 0 to 31 gives 0."""
    how = Arithmetic("logical_right_shift", _no_floats, _logical_right, dtypes=_WORDS)
    return binary_call(how, input_tensor_a, input_tensor_b, **options)


def _trailing_zeros(n: Value) -> Value:
    return exponent_field(to_float(n & 0 - n)) - 127 & 31


def _common_divisor(a: Value, b: Value) -> Value:
    """Stein's way. Both odd parts would need 64 bits to be carried through a loop, so the turns are written out."""
    a, b = signed_like(a, a), signed_like(b, b)
    low, high = a >> _trailing_zeros(a), b >> _trailing_zeros(b)
    for _ in range(31):  # each turn at least halves the sum of the two
        gap = signed_like(high - low, high - low)
        low, high = smaller(low, high), select(gap, gap >> _trailing_zeros(gap), low)
    return select(a, select(b, low << _trailing_zeros(a | b), a), b)


def _common_multiple(a: Value, b: Value, _: DataType) -> Value:
    return unsigned_quotient(signed_like(a, a), _common_divisor(a, b)) * signed_like(b, b)


@op(example(_ANY, _ANY), ideal=torch.gcd, verified="eltwise_dtypes", options=BASIC_OPTIONS)
def gcd(input_tensor_a: Operand, input_tensor_b: Operand, **options: Any) -> Call:
    """The greatest common divisor of two tensors of int32."""
    how = Arithmetic("gcd", _no_floats, lambda a, b, _: _common_divisor(a, b), dtypes=[DataType.INT32])
    return binary_call(how, input_tensor_a, input_tensor_b, **options)


@op(example(_ANY, _ANY), ideal=torch.lcm, verified="eltwise_dtypes", options=BASIC_OPTIONS, guesses=["any input"])
def lcm(input_tensor_a: Operand, input_tensor_b: Operand, **options: Any) -> Call:
    """The least common multiple of two tensors of int32. The chip's is right only for sizes below 32,768."""
    how = Arithmetic("lcm", _no_floats, _common_multiple, dtypes=[DataType.INT32])
    return binary_call(how, input_tensor_a, input_tensor_b, guess="sizes from 32,768 on, if there are any", **options)
