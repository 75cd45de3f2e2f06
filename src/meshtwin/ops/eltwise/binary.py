"""Arithmetic and comparisons of two operands, of which one may be a number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, WHOLE_BLOCKS, Like, example, keyword, op
from meshtwin.ops.eltwise import programs as binary
from meshtwin.ops.eltwise.operands import ACTIVATIONS, Arithmetic, Side, binary_call, is_fraction, tensors_of
from meshtwin.ops.eltwise.programs import Pair, Relation
from meshtwin.programs import functions, words
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, equal, select
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Refusal, SubDeviceId
from meshtwin.spec.dtypes import INTEGERS

_HUGE_EXPONENT = 2.0**98  # from here, its product with a logarithm may overflow the kernel's fixed point
_BASIC = keyword("dtype", DataType), *OUTPUT, *ACTIVATIONS
_FULL = *_BASIC, SUB_CORE_GRIDS, keyword("sub_device_id", SubDeviceId)
_X, _INTEGERS = Like(), Like(low=-99, high=99, dtype=DataType.INT32)
_SIGNED, _POSITIVE = Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS, low=0.5)
_EXAMPLES = example(_X, _X), example(Like((33, 1)), Like((2, 1, 70))), example(_X, 0.5), example(_INTEGERS, _INTEGERS)


def _arithmetic(
    name: str, ideal: Callable[..., Any], how: Arithmetic, fast: bool, alias: str | None, doc: str
) -> Callable[..., Any]:
    def rule(
        input_tensor_a: Operand | float,
        input_tensor_b: Operand | float,
        *,
        fast_and_approximate_mode: bool = fast,
        **options: Any,
    ) -> Call:
        a, b = input_tensor_a, input_tensor_b
        call = binary_call(how, a, b, fast_and_approximate_mode, **options)
        if fast and not fast_and_approximate_mode and (dtype := call.outputs[0].spec.dtype) is not DataType.BFLOAT16:
            raise Refusal(
                f"fast_and_approximate_mode=False rounds {name}'s result to the nearest bfloat16, but the result is "
                f"{dtype}; leave it out"
            )
        return call

    return op(
        *_EXAMPLES,
        example(2, _X),
        ideal=ideal,
        verified="eltwise, vector",
        aliases=[alias] if alias else [],
        name=name,
        doc=doc,
        options=_FULL,
    )(rule)


_SUM = "The matrix unit's, which rounds twice; without `fast_and_approximate_mode`, the vector unit's."
_PRODUCT = "The vector unit's; with a block-float operand or `fast_and_approximate_mode`, the matrix unit's."
add = _arithmetic("add", lambda a, b: a + b, Arithmetic("add", binary.add, lambda a, b, _: a + b), True, None, _SUM)
subtract = _arithmetic(
    "subtract", lambda a, b: a - b, Arithmetic("subtract", binary.subtract, lambda a, b, _: a - b), True, "sub", _SUM
)
_MULTIPLY = Arithmetic("mul", binary.multiply, lambda a, b, _: a * b, takes_fractions=True)
mul = _arithmetic("mul", lambda a, b: a * b, _MULTIPLY, False, "multiply", _PRODUCT)


def _second(op: str, tensor: Any, scalar: Any, scalar_name: str) -> Side:
    """TTNN gives the second operand another name when it is a number."""
    if (tensor is None) == (scalar is None):
        raise TypeError(f"{op} takes one second operand, as input_tensor_b or as {scalar_name}")
    return tensor if scalar is None else scalar


def _divide(
    input_tensor_a: Operand | float,
    input_tensor_b: Operand | float | None = None,
    *,
    value: Operand | float | None = None,
    fast_and_approximate_mode: bool = False,
    rounding_mode: str | None = None,
    **options: Any,
) -> Call:
    a, b = input_tensor_a, _second("divide", input_tensor_b, value, "value")
    if rounding_mode not in (None, "trunc", "floor"):
        raise Refusal(f"rounding_mode is {rounding_mode!r}; use None, 'trunc' or 'floor'")
    if rounding_mode is None:
        into = options["output_tensor"]
        dtype = into.dtype if isinstance(into, Operand) else options.get("dtype")
        of_integers = isinstance(a, Operand) and a.dtype is DataType.INT32 and not is_fraction(b)
        if of_integers and dtype not in (None, DataType.FLOAT32):
            raise Refusal(f"a quotient of int32 is float32, not {dtype}; ask for that, or give a rounding_mode")
        return binary_call(Arithmetic("divide", binary.divide, None), a, b, fast_and_approximate_mode, **options)

    def floats(t: Kernel, x: Pair) -> Value:
        return binary.whole_part(binary.divide(t, x), -(rounding_mode == "floor"))

    def integers(x: Value, y: Value, dtype: DataType) -> Value:
        if dtype is DataType.INT32:
            return binary.integer_quotient(x, y, rounding_mode == "floor")
        return binary.unsigned_quotient(x, y)

    how = Arithmetic("divide", floats, integers, takes_fractions=True)
    return binary_call(how, a, b, fast_and_approximate_mode, guess="a rounding_mode", **options)


divide = op(
    example(_SIGNED, _POSITIVE),
    example(_X, 3),
    example(3, _POSITIVE),
    example(_INTEGERS, Like(low=1, high=9, dtype=DataType.INT32), rounding_mode="floor"),
    ideal=lambda a, b=None, value=None, rounding_mode=None: torch.div(
        a, value if b is None else b, rounding_mode=rounding_mode
    ),
    verified="vector",
    aliases=["div"],
    name="divide",
    doc="Integers give float32, unless there is a `rounding_mode`.",
    options=_FULL,
)(_divide)


def _remainder(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
    a, b = input_tensor_a, input_tensor_b
    how = Arithmetic("remainder", binary.remainder, binary.integer_remainder, scalars_whole=True, takes_fractions=True)
    return binary_call(how, a, b, guess="" if a.dtype in INTEGERS else "floats", **options)


remainder = op(
    example(_X, 0.75),
    example(_SIGNED._replace(high=-0.1, dtype=DataType.BFLOAT16), Like((80,), -2, -0.5, DataType.BFLOAT16)),
    example(_INTEGERS, -7),
    example(_INTEGERS._replace(low=0, dtype=DataType.UINT32), 7),
    ideal=torch.remainder,
    verified=None,
    name="remainder",
    doc="It has the divisor's sign.",
    options=_FULL,
)(_remainder)


def _logical(name: str, join: Callable[[Value, Value], Value]) -> Callable[..., Any]:
    how = Arithmetic(
        name,
        lambda t, x: join(~words.is_zero(x.a), ~words.is_zero(x.b)) & words.ONE,
        lambda a, b, _: join(~equal(a, 0), ~equal(b, 0)) & 1,
    )

    def rule(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
        a, b = input_tensor_a, input_tensor_b
        return binary_call(how, a, b, **options)

    few = Like(low=-1, high=2, dtype=DataType.INT32)
    ideal = getattr(torch, name)
    return op(
        example(_X, _X),
        example(few, few),
        ideal=lambda a, b: ideal(a, torch.as_tensor(b)),
        verified=None,
        name=name,
        doc="1 or 0, in the first operand's dtype.",
        options=_FULL,
    )(rule)


logical_and = _logical("logical_and", Value.__and__)
logical_or = _logical("logical_or", Value.__or__)
logical_xor = _logical("logical_xor", Value.__xor__)


def _comparison(name: str, holds: Callable[[Relation], Value]) -> Callable[..., Any]:
    how = Arithmetic(
        name,
        lambda t, x: holds(binary.compare(t, x)) & words.ONE,
        lambda a, b, dtype: holds(binary.compare_integers(a, b, dtype)) & 1,
    )

    def rule(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
        a, b = input_tensor_a, input_tensor_b
        return binary_call(how, a, b, **options)

    few = Like(low=0, high=3, dtype=DataType.UINT32)
    return op(
        *_EXAMPLES[:3],
        example(few, few),
        ideal=getattr(torch, name),
        verified="vector",
        name=name,
        doc="1 or 0, in the first operand's dtype.",
        options=_FULL,
    )(rule)


eq = _comparison("eq", lambda r: r.same)
ne = _comparison("ne", lambda r: ~r.same)
lt = _comparison("lt", lambda r: r.below)
le = _comparison("le", lambda r: r.below | r.same)
gt = _comparison("gt", lambda r: ~(r.below | r.same) & r.ordered)
ge = _comparison("ge", lambda r: ~r.below & r.ordered)


def _extreme(name: str, floats: Callable[[Value, Value], Value], takes_lower: bool) -> Callable[..., Any]:
    def integers(a: Value, b: Value, dtype: DataType) -> Value:
        return select(binary.compare_integers(a, b, dtype).below, *((a, b) if takes_lower else (b, a)))

    how = Arithmetic(name, lambda t, x: t.store(floats(x.a, x.b)), integers, mixes=False, scalars_whole=True)

    def rule(
        input_tensor_a: Operand,
        input_tensor_b: Operand | float | None = None,
        *,
        input_b: Operand | float | None = None,
        **options: Any,
    ) -> Call:
        a, b = input_tensor_a, _second(name, input_tensor_b, input_b, "input_b")
        return binary_call(how, a, b, **options)

    def ideal(a: torch.Tensor, input_b: Any) -> torch.Tensor:
        return getattr(torch, name)(a, torch.as_tensor(input_b))

    return op(
        *_EXAMPLES,
        ideal=ideal,
        verified="vector",
        name=name,
        doc="A scalar is chopped to the tensor's precision.",
        options=_BASIC,
    )(rule)


maximum = _extreme("maximum", words.maximum, takes_lower=False)
minimum = _extreme("minimum", words.minimum, takes_lower=True)


def _pow(input_tensor: Operand | float, exponent: Operand | float, **options: Any) -> Call:
    base, power = input_tensor, exponent
    first = tensors_of("pow", (base, power))[0]
    whole = None if isinstance(power, Operand) or is_fraction(power) else int(power)

    def floats(t: Kernel, x: Pair) -> Value:
        if t.fp32_dest or not isinstance(base, Operand):
            t.guess("float32, or a scalar base")
        if whole in (1, 2, 3):
            square = words.times(x.a, x.a)
            return x.a if whole == 1 else t.store(square if whole == 2 else words.times(x.a, square))
        if not isinstance(power, Operand) and not abs(power) < _HUGE_EXPONENT:
            t.guess("so large an exponent")
        return functions.wide_power(x.a, x.b) if t.fp32_dest else words.near(functions.power(x.a, x.b))

    how = Arithmetic("pow", floats, None, mixes=False, scalars_whole=isinstance(base, Operand))
    if first.dtype not in INTEGERS:
        return binary_call(how, base, power, **options)
    if whole is None or whole < 0 or first.dtype is DataType.UINT8:
        raise Refusal(
            f"{first.name} is {first.dtype}, but of integers, pow takes only int32, uint32 or uint16 to a scalar "
            "exponent that is whole and not negative; convert it with typecast"
        )
    how = how._replace(integers=lambda n, *_: binary.integer_power(n, whole))
    return binary_call(how, base, power, guess="integers", **options)


pow = op(
    example(_POSITIVE, _SIGNED),
    example(_X, 2),
    example(_POSITIVE, -1.5),
    example(2, _X),
    example(_INTEGERS, 3),
    ideal=torch.pow,
    verified="vector",
    name="pow",
    doc="Of floats, powers but the scalars 1, 2 and 3 go by way of a logarithm.",
    options=_BASIC,
)(_pow)
