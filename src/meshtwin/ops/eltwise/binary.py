"""Arithmetic and comparisons of two operands, of which one may be a number."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, WHOLE_BLOCKS, Like, example, keyword, op
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.ops.eltwise import programs as binary
from meshtwin.ops.eltwise.activations import elementwise
from meshtwin.ops.eltwise.operands import (
    ACTIVATIONS,
    FLOATS,
    NOT_NARROW,
    Arithmetic,
    Side,
    binary_call,
    is_fraction,
    tensors_of,
    widened,
)
from meshtwin.ops.eltwise.programs import Pair, Relation
from meshtwin.ops.eltwise.unary import floor
from meshtwin.programs import functions, words
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, equal, select
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig, Refusal, SubDeviceId, Topic
from meshtwin.spec.dtypes import INTEGERS

RELATIONS = {"eq": "equal to", "ne": "other than", "lt": "below", "le": "at most", "gt": "above", "ge": "at least"}
BASIC_OPTIONS = keyword("dtype", DataType), *OUTPUT, *ACTIVATIONS
FULL_OPTIONS = *BASIC_OPTIONS, SUB_CORE_GRIDS, keyword("sub_device_id", SubDeviceId)
_X, _INTEGERS = Like(), Like(low=-99, high=99, dtype=DataType.INT32)
_SIGNED, _POSITIVE = Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS, low=0.5)
_EXAMPLES = example(_X, _X), example(Like((33, 1)), Like((2, 1, 70))), example(_X, 0.5), example(_INTEGERS, _INTEGERS)


def check_accurate_sum(call: Call, name: str, fast: bool) -> Call:
    if not fast and (dtype := call.outputs[0].spec.dtype) is not DataType.BFLOAT16:
        raise Refusal(
            f"fast_and_approximate_mode=False rounds {name}'s result to the nearest bfloat16, but the result is "
            f"{dtype}; leave it out"
        )
    return call


def _arithmetic(how: Arithmetic, ideal: Callable[..., Any], doc: str, *aliases: str) -> Callable[..., Any]:
    name, fast = how.name, not how.takes_fractions  # sums are fast by default, and products take other dtypes

    def rule(
        input_tensor_a: Operand | float,
        input_tensor_b: Operand | float,
        *,
        fast_and_approximate_mode: bool = fast,
        **options: Any,
    ) -> Call:
        a, b = (input_tensor_a, input_tensor_b) if fast else _as_floats(input_tensor_a, input_tensor_b)
        call = binary_call(how, a, b, fast_and_approximate_mode, **options)
        return check_accurate_sum(call, name, fast_and_approximate_mode) if fast else call

    return op(
        *_EXAMPLES,
        example(2, _X),
        ideal=ideal,
        verified="eltwise, vector",
        aliases=aliases,
        name=name,
        doc=doc,
        options=FULL_OPTIONS,
    )(rule)


_ARITHMETIC = """{}

Args:
    input_tensor_a: A tensor on a device, or a number.
    input_tensor_b: Likewise. The shapes broadcast as in PyTorch.
    dtype: The result's; by default, the first tensor's.
    memory_config: Where the result lies; by default, as the first tensor does, or the first that is sharded.
    output_tensor: A tensor to write the result into.
    activations: What to apply to the result. `input_tensor_a_activations` and its twin apply to the operands.

Returns:
    A tensor of the broadcast shape.

Example:
    >>> x = ttnn.from_torch(torch.tensor([1.0, 2.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
    >>> ttnn.to_torch(ttnn.{}(x, 0.5)).tolist()
    {}
"""
_SUM = "on the matrix unit, which rounds twice; without `fast_and_approximate_mode`, on the vector unit."
_PRODUCT = "on the vector unit; with a block float or `fast_and_approximate_mode`, on the matrix unit."
add = _arithmetic(
    Arithmetic("add", binary.add, lambda a, b, _: a + b),
    operator.add,
    _ARITHMETIC.format(f"Adds a and b, {_SUM}", "add", [1.5, 2.5]),
)
subtract = _arithmetic(
    Arithmetic("subtract", binary.subtract, lambda a, b, _: a - b),
    operator.sub,
    _ARITHMETIC.format(f"Subtracts b from a, {_SUM}", "subtract", [0.5, 1.5]),
    "sub",
)
mul = _arithmetic(
    Arithmetic("mul", binary.multiply, lambda a, b, _: a * b, takes_fractions=True),
    operator.mul,
    _ARITHMETIC.format(f"Multiplies a by b, {_PRODUCT}", "multiply", [0.5, 1.0]),
    "multiply",
)


def _as_floats(a: Side, b: Side) -> tuple[Side, Side]:
    """In a product or a quotient, 32-bit integers beside floats are cast first."""
    if not (isinstance(a, Operand) and isinstance(b, Operand)) or (a.dtype in INTEGERS) == (b.dtype in INTEGERS):
        return a, b
    dtype = DataType.FLOAT32 if DataType.FLOAT32 in (a.dtype, b.dtype) else DataType.BFLOAT16
    a, b = (typecast(x, dtype) if x.dtype in (DataType.INT32, DataType.UINT32) else x for x in (a, b))
    return a, b


def for_float_scalars(x: Operand) -> Operand:
    """Where TTNN's own code multiplies by a float, even a whole one makes float32 of 32-bit integers."""
    return typecast(x, DataType.FLOAT32) if x.dtype in (DataType.INT32, DataType.UINT32) else x


def second_operand(op: str, tensor: Any, scalar: Any, scalar_name: str) -> Side:
    """TTNN gives the second operand another name when it is a number."""
    if (tensor is None) == (scalar is None):
        raise TypeError(f"{op} takes one second operand, as input_tensor_b or as {scalar_name}")
    return tensor if scalar is None else scalar


def _check_rounding(mode: str | None) -> None:
    if mode not in (None, "trunc", "floor"):
        raise Refusal(f"rounding_mode is {mode!r}; use None, 'trunc' or 'floor'")


def _divide(
    input_tensor_a: Operand | float,
    input_tensor_b: Operand | float | None = None,
    *,
    value: Operand | float | None = None,
    fast_and_approximate_mode: bool = False,
    rounding_mode: str | None = None,
    **options: Any,
) -> Call:
    a, b = _as_floats(input_tensor_a, second_operand("divide", input_tensor_b, value, "value"))
    _check_rounding(rounding_mode)
    if isinstance(a, float) or isinstance(b, float):
        a, b = (for_float_scalars(each) if isinstance(each, Operand) else each for each in (a, b))
    first, taken = tensors_of("divide", (a, b))[0], FLOATS | {DataType.INT32}
    if rounding_mode is None:
        into = options["output_tensor"]
        dtype = into.dtype if isinstance(into, Operand) else options.get("dtype")
        of_integers = first.dtype is DataType.INT32
        if of_integers and dtype not in (None, DataType.FLOAT32):
            raise Refusal(f"a quotient of int32 is float32, not {dtype}; ask for that, or give a rounding_mode")
        how = Arithmetic("divide", binary.true_quotient if of_integers else binary.divide, None, dtypes=taken)
        return binary_call(how, a, b, fast_and_approximate_mode, **options)

    def floats(t: Kernel, x: Pair) -> Value:
        return binary.whole_part(
            pack(binary.divide(t, x), first.format if first.format.block_bits else t.format),
            -(rounding_mode == "floor"),
        )

    def integers(x: Value, y: Value, _: DataType) -> Value:
        return binary.integer_quotient(x, y, rounding_mode == "floor")

    fast = fast_and_approximate_mode and first.dtype is not DataType.BFLOAT16
    how = Arithmetic("divide", floats, integers, dtypes=taken)
    guess = "a rounding_mode, with activations" if options["activations"] else ""
    return binary_call(how, a, b, fast, guess=guess, **options)


divide = op(
    example(_SIGNED, _POSITIVE),
    example(_X, 3),
    example(3, _POSITIVE),
    example(_INTEGERS, Like(low=1, high=9, dtype=DataType.INT32), rounding_mode="floor"),
    ideal=lambda a, b=None, rounding_mode=None, value=None: torch.div(
        a, value if b is None else b, rounding_mode=rounding_mode
    ),
    verified="vector, eltwise_dtypes",
    aliases=["div"],
    name="divide",
    doc="Divides a by b. Integers give float32, unless there is a `rounding_mode`.",
    options=FULL_OPTIONS,
    guesses=["a `rounding_mode` with activations"],
)(_divide)


def _remainder(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
    a, b = input_tensor_a, input_tensor_b
    if a.dtype is DataType.UINT32 and isinstance(b, float):
        raise Refusal(f"input_tensor_a is {a.dtype} and the divisor is the float {b}; give an int, or use typecast")
    is_plain = (
        not any(options[each.name] for each in (*ACTIVATIONS, FULL_OPTIONS[0])) and options["sub_device_id"] is None
    )

    def floats(t: Kernel, x: Pair) -> Value:
        if is_plain and not isinstance(b, Operand):
            t.recorded_on_wormhole(Topic.FUNCTIONS)
            return binary.scalar_remainder(t, x.a, b)
        return binary.remainder(t, x)

    how = Arithmetic("remainder", floats, binary.integer_remainder, mixes=False, scalars_whole=True)
    return binary_call(how._replace(takes_fractions=True, dtypes=NOT_NARROW), a, b, **options)


remainder = op(
    example(_X, 0.75),
    example(_SIGNED._replace(high=-0.1, dtype=DataType.BFLOAT16), Like((80,), -2, -0.5, DataType.BFLOAT16)),
    example(_INTEGERS, -7),
    example(_INTEGERS._replace(low=0, dtype=DataType.UINT32), 7),
    ideal=lambda a, b: widened(torch.remainder, a, b),
    verified="audit, eltwise_dtypes",
    name="remainder",
    doc="What is left of a after dividing it by b. It has the divisor's sign.",
    options=FULL_OPTIONS,
)(_remainder)


@op(
    example(_POSITIVE, 2.5),
    ideal=lambda x, value, rounding_mode=None: torch.div(value, x, rounding_mode=rounding_mode),
    verified="audit",
    options=[*OUTPUT, SUB_CORE_GRIDS],
    error=0.005,
)
def rdiv(input_tensor: Operand, value: float, *, rounding_mode: str | None = None, **options: Any) -> Call:
    """`value` / x, as `value` times a rounded reciprocal. It is what a number over a tensor calls."""
    _check_rounding(rounding_mode)
    check_dtype("rdiv", input_tensor.spec, [each for each in DataType if each not in INTEGERS])

    def formula(t: Kernel, x: Value) -> Value:
        return binary.scalar_over(t, value, x, rounding_mode)

    return elementwise("rdiv", input_tensor, formula, options["memory_config"], options["output_tensor"])


@op(
    example(_X._replace(dtype=DataType.FLOAT32), 0.5),
    ideal=lambda a, b=None, value=None: torch.div(a, value if b is None else b, rounding_mode="floor"),
    verified="field_second",
)
def floor_div(
    input_tensor_a: Operand,
    input_tensor_b: Operand | float | None = None,
    *,
    value: float | None = None,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """a / b, rounded down. A number's reciprocal is rounded first, so its exact multiples may come out one too low."""
    a, b = input_tensor_a, second_operand("floor_div", input_tensor_b, value, "value")
    a = typecast(a, DataType.FLOAT32) if a.dtype is DataType.INT32 else a
    if isinstance(b, Operand):
        b = typecast(b, DataType.FLOAT32) if b.dtype is DataType.INT32 else b
        return divide(a, b, rounding_mode="floor", memory_config=memory_config)
    return floor(mul(a, binary.float32_reciprocal(b), memory_config=memory_config))


def _logical(name: str, which: str, join: Callable[[Value, Value], Value]) -> Callable[..., Any]:
    def floats(t: Kernel, x: Pair) -> Value:
        a, b = (x.a, x.b) if x.formats[0] is x.formats[1] else (words.flush(x.a), words.flush(x.b))
        return join(~words.is_zero(a), ~words.is_zero(b)) & words.ONE

    how = Arithmetic(name, floats, lambda a, b, _: join(~equal(a, 0), ~equal(b, 0)) & 1)

    def rule(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
        a, b = input_tensor_a, input_tensor_b
        return binary_call(how, a, b, **options)

    few = Like(low=-1, high=2, dtype=DataType.INT32)
    ideal = getattr(torch, name)
    return op(
        example(_X, _X),
        example(few, few),
        ideal=lambda a, b: ideal(a, torch.as_tensor(b)),
        verified="eltwise_dtypes",
        name=name,
        doc=f"1 where {which} of a and b is not zero, and 0 elsewhere, in the first operand's dtype.",
        options=FULL_OPTIONS,
    )(rule)


logical_and = _logical("logical_and", "each", Value.__and__)
logical_or = _logical("logical_or", "at least one", Value.__or__)
logical_xor = _logical("logical_xor", "exactly one", Value.__xor__)


def _unpacked(x: Side) -> Side:
    """No kernel compares bytes."""
    return typecast(x, DataType.UINT16) if isinstance(x, Operand) and x.dtype is DataType.UINT8 else x


def _comparison(name: str, holds: Callable[[Relation], Value]) -> Callable[..., Any]:
    how = Arithmetic(
        name,
        lambda t, x: holds(binary.compare(t, x)) & words.ONE,
        lambda a, b, dtype: holds(binary.compare_integers(a, b, dtype)) & 1,
    )

    def rule(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
        a, b = input_tensor_a, input_tensor_b
        return binary_call(how, _unpacked(a), _unpacked(b), **options)

    few = Like(low=0, high=3, dtype=DataType.UINT32)
    return op(
        *_EXAMPLES[:3],
        example(few, few),
        ideal=getattr(torch, name),
        verified="vector, eltwise_dtypes",
        name=name,
        doc=f"1 where a is {RELATIONS[name]} b, and 0 elsewhere, in the first operand's dtype. uint8 gives uint16.",
        options=FULL_OPTIONS,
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

    how = Arithmetic(
        name, lambda t, x: t.store(floats(x.a, x.b)), integers, mixes=False, scalars_whole=True, dtypes=NOT_NARROW
    )

    def rule(
        input_tensor_a: Operand,
        input_tensor_b: Operand | float | None = None,
        *,
        input_b: Operand | float | None = None,
        **options: Any,
    ) -> Call:
        a, b = input_tensor_a, second_operand(name, input_tensor_b, input_b, "input_b")
        return binary_call(how, a, b, **options)

    def ideal(a: torch.Tensor, input_b: Any) -> torch.Tensor:
        return getattr(torch, name)(a, torch.as_tensor(input_b))

    return op(
        *_EXAMPLES,
        ideal=ideal,
        verified="vector, eltwise_dtypes",
        name=name,
        doc=f"The {'smaller' if takes_lower else 'larger'} of a and b. A scalar is chopped to the tensor's precision.",
        options=BASIC_OPTIONS,
    )(rule)


maximum = _extreme("maximum", words.maximum, takes_lower=False)
minimum = _extreme("minimum", words.minimum, takes_lower=True)


def _pow(input_tensor: Operand | float, exponent: Operand | float, **options: Any) -> Call:
    base, power = input_tensor, exponent
    first = tensors_of("pow", (base, power))[0]
    whole = None if isinstance(power, Operand) or is_fraction(power) else int(power)

    def floats(t: Kernel, x: Pair) -> Value:
        if (t.fp32_dest and whole not in (1, 2, 3)) or not isinstance(base, Operand):
            t.recorded_on_wormhole(Topic.FUNCTIONS)
        if whole in (1, 2, 3):
            square = words.times(x.a, x.a)
            return x.a if whole == 1 else t.store(square if whole == 2 else words.times(x.a, square))
        if not t.fp32_dest:
            return words.near(functions.power(x.a, x.b))
        return (functions.wide_tensor_power if isinstance(power, Operand) else functions.wide_power)(x.a, x.b)

    how = Arithmetic("pow", floats, None, mixes=False, scalars_whole=isinstance(base, Operand))
    if first.dtype not in INTEGERS:
        return binary_call(how, base, power, **options)
    if whole is None or whole < 0 or first.dtype is DataType.UINT8:
        raise Refusal(
            f"{first.name} is {first.dtype}, but of integers, pow takes only int32, uint32 or uint16 to a scalar "
            "exponent that is whole and not negative; convert it with typecast"
        )
    how = how._replace(integers=lambda n, *_: binary.integer_power(n, whole))
    return binary_call(how, base, power, **options)


pow = op(
    example(_POSITIVE, _SIGNED),
    example(_X, 2),
    example(_POSITIVE, -1.5),
    example(2, _X),
    example(_INTEGERS, 3),
    ideal=torch.pow,
    verified="vector, eltwise_dtypes",
    name="pow",
    doc="The base to the power of `exponent`. Of floats, powers but the scalars 1, 2 and 3 go by way of a logarithm.",
    options=BASIC_OPTIONS,
)(_pow)
