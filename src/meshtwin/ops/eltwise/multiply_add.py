"""The arithmetic of three operands. Where the chip has no kernel for a call, TTNN composes it of binary ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, WHOLE_BLOCKS, Like, example, op
from meshtwin.ops.data_movement.conversion import copy
from meshtwin.ops.eltwise import costs
from meshtwin.ops.eltwise.binary import add, divide, eq, for_float_scalars, mul, subtract
from meshtwin.ops.eltwise.operands import (
    FLOATS,
    Side,
    check_same_dtype,
    far_broadcasts,
    finished,
    most_cores_first,
    result_spec,
    tensors_of,
    widened,
)
from meshtwin.ops.eltwise.ternary import in_registers, where
from meshtwin.ops.eltwise.unary import sign
from meshtwin.ops.eltwise.vector_unit import hexadecimal, minus, rounded
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value
from meshtwin.programs.words import even8, mad, nearest_integer, polynomial, signed_like, times, to_float
from meshtwin.rules.memory import check_not_nd
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, Refusal
from meshtwin.spec.dtypes import INTEGERS

_X, _MIXED = Like(), "block floats or integers beside another dtype"
_SINE = {
    True: hexadecimal("1.5dc908p-19 -1.9f70fp-13 1.110edap-7 -1.55554cp-3"),
    False: hexadecimal("-1.8b10a4p-13 1.10c2a2p-7 -1.5554a4p-3"),
}


def _call(name: str, sides: list[Side], formula: Callable[..., Value], options: dict[str, Any]) -> Call:
    """The formula takes the kernel and the three operands."""
    tensors, into = tensors_of(name, sides), options["output_tensor"]
    first = tensors[0]
    rows = [each for each in tensors if each.layout is not Layout.TILE]
    if rows and len(tensors) > 1:
        raise Refusal(f"{rows[0].name} is {rows[0].layout}, but {name} takes tiles; convert it with to_layout")
    for each in tensors if len(tensors) > 1 else ():
        check_not_nd(name, each.name, each.memory_config)
    spec = result_spec(most_cores_first(tensors), first.dtype if into is None else None, options)
    dtypes = {spec.dtype, *(each.dtype for each in tensors)}
    t = Kernel(first.mesh_spec.machine.chip, fp32_dest=DataType.FLOAT32 in dtypes)
    if len(dtypes) > 1 and not dtypes <= {DataType.BFLOAT16, DataType.FLOAT32}:
        t.guess("mixed dtypes")

    height, width = (1, 1, *spec.shape)[-2:]
    matrices = [(1, 1, *each.shape)[-2:] for each in tensors]
    packs_rows = len(tensors) == 3 and dtypes == {DataType.BFLOAT16} and all(each[1] == width for each in matrices)

    def result(*stored: Value) -> Value:
        if packs_rows:  # a row that is repeated passes through the packer first
            stored = tuple(x if m[0] == height else pack(x, t.format) for x, m in zip(stored, matrices, strict=True))
        return finished(t, formula(t, *in_registers(t, sides, stored, first.dtype, spec)), first.dtype, spec.dtype)

    return programmed(name, tensors, spec, result, into, t, hazards=far_broadcasts(name, tensors), cost=costs.unary)


def _repeats_blocks(tensors: Sequence[Operand]) -> bool:
    """Whether block floats meet a broadcast within a tile, which the kernels' readers cannot make."""
    matrices = {(1, 1, *each.shape)[-2:] for each in tensors}
    return len(matrices) > 1 and any(each.format.block_bits for each in tensors)


def _written(result: Operand, options: dict[str, Any]) -> Operand:
    return result if options["output_tensor"] is None else copy(result, options["output_tensor"])


def _filled(t: Kernel, side: Side, value: Value) -> Value:
    """A scalar is written to the register first, which chops it."""
    return value if isinstance(side, Operand) else t.store(value)


def _to_even(t: Kernel, y: Value) -> Value:
    return rounded(t, y if t.fp32_dest else even8(y))


@op(
    example(_X, _X, Like((70,)), value=0.5),
    example(*[Like(low=-99, high=99, dtype=DataType.INT32)] * 3, value=3),
    ideal=lambda a, b, c, value=1: widened(lambda x: x + value * b.to(x.dtype) * c, a),
    verified="ternary, eltwise_dtypes",
    options=OUTPUT,
    guesses=[_MIXED],
)
def addcmul(input_a: Operand, input_b: Operand, input_c: Operand, *, value: float = 1.0, **options: Any) -> Any:
    """a + `value` * b * c.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([1.0, 2.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.addcmul(x, x, x, value=0.5)).tolist()
        [1.5, 4.0]
    """
    tensors, place = [input_a, input_b, input_c], {"memory_config": options["memory_config"]}
    taken = DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32, DataType.INT32, DataType.UINT32
    check_dtype("addcmul", input_a.spec, taken, "input_a")
    check_same_dtype("addcmul", tensors)
    if _repeats_blocks(tensors):
        return _written(add(input_a, mul(mul(input_b, value, **place), input_c, **place), **place), options)

    def formula(t: Kernel, a: Value, b: Value, c: Value, factor: Value) -> Value:
        if input_a.dtype in INTEGERS:
            return a + factor * b * c
        return rounded(t, mad(times(factor, b), c, a))

    return _call("addcmul", [*tensors, value], formula, options)


@op(
    example(Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS, low=0.5), value=0.5),
    ideal=lambda a, b, c, value=1: widened(lambda x: x + value * b.to(x.dtype) / c, a),
    verified="ternary, eltwise_dtypes",
    options=OUTPUT,
    guesses=[_MIXED],
)
def addcdiv(input_a: Operand, input_b: Operand, input_c: Operand, *, value: float = 1.0, **options: Any) -> Any:
    """a + `value` * b / c."""
    tensors, place = [input_a, input_b, input_c], {"memory_config": options["memory_config"]}
    for each in tensors:
        check_dtype("addcdiv", each.spec, [dtype for dtype in DataType if dtype in FLOATS], each.name)
    if any(each.format.block_bits for each in tensors):
        result = add(input_a, divide(mul(input_b, value, **place), input_c, **place), **place)
        if result.dtype is not DataType.FLOAT32:
            signs = where(eq(input_b, 0, **place), 1.0, sign(input_b, **place), **place)
            result = where(eq(input_c, 0, **place), mul(signs, value * math.inf, **place), result, **place)
        return _written(result, options)

    def formula(t: Kernel, a: Value, b: Value, c: Value) -> Value:
        return _to_even(t, mad(times(b, float(value)), refined_reciprocal(c, 2), a))

    return _call("addcdiv", [*tensors], formula, options)


@op(
    example(_X, _X, Like(low=0, high=1)),
    ideal=lambda start, end, weight: widened(lambda x: x + weight * (end - x), start),
    verified="ternary, eltwise_dtypes",
    options=OUTPUT,
    guesses=[_MIXED],
)
def lerp(input: Operand, end: Operand, weight: Operand | float, **options: Any) -> Any:
    """The point that lies `weight` of the way from `input` to `end`."""
    tensors, place = tensors_of("lerp", [input, end, weight]), {"memory_config": options["memory_config"]}
    taken = [dtype for dtype in DataType if dtype in FLOATS or dtype is DataType.INT32]
    for each in tensors:
        check_dtype("lerp", each.spec, taken, each.name)
    if _repeats_blocks(tensors) or any(each.dtype is DataType.INT32 for each in tensors):
        check_same_dtype("lerp", tensors)
        return _written(add(input, mul(subtract(end, input, **place), weight, **place), **place), options)
    return _call(
        "lerp",
        [input, end, weight],
        lambda t, a, b, w: _to_even(t, mad(_filled(t, weight, w), minus(b, a), a)),
        options,
    )


def _mac(sides: list[Side], options: dict[str, Any]) -> Any:
    tensors, place = tensors_of("mac", sides), {"memory_config": options["memory_config"]}
    if not _repeats_blocks(tensors) and all(each.dtype in FLOATS for each in tensors):
        return _call(
            "mac",
            sides,
            lambda t, a, b, c: rounded(t, mad(a, _filled(t, sides[1], b), _filled(t, sides[2], c))),
            options,
        )
    for name in ("output_tensor", "sub_core_grids"):
        if options[name] is not None:
            raise Refusal(f"mac of integers, or of block floats that broadcast, takes no {name}; leave it out")
    first = tensors[0] if isinstance(sides[1], Operand) else for_float_scalars(tensors[0])
    return add(mul(first, sides[1], **place), sides[2], **place)


def _mac_operands(b: Any = None, c: Any = None, **named: Any) -> list[Any]:
    """TTNN names a lone scalar `value`, in either place, and two of them `value1` and `value2`."""
    b, c = (
        next((x for x in each if x is not None), None) for each in ((b, named.get("value1")), (c, named.get("value2")))
    )
    given = sum(each is not None for each in named.values())
    if named.get("value") is not None:
        b, c = (named["value"], c) if b is None else (b, named["value"]) if c is None else (None, None)
    if b is None or c is None or given > 2:
        raise TypeError("mac takes three operands: a tensor, a factor and an addend")
    return [b, c]


def _ideal_mac(a: Any, input_tensor_b: Any = None, input_tensor_c: Any = None, **named: Any) -> torch.Tensor:
    b, c = _mac_operands(input_tensor_b, input_tensor_c, **named)
    return widened(lambda x: x * b + c, a)


@op(
    example(_X, _X, _X),
    ideal=_ideal_mac,
    verified="ternary, eltwise_dtypes",
    options=[*OUTPUT, SUB_CORE_GRIDS],
    guesses=[_MIXED],
)
def mac(
    input_tensor_a: Operand,
    input_tensor_b: Operand | float | None = None,
    input_tensor_c: Operand | float | None = None,
    *,
    value: float | None = None,
    value1: float | None = None,
    value2: float | None = None,
    **options: Any,
) -> Any:
    """a * b + c, rounded once. b and c may be numbers, which are chopped to the tensor's precision."""
    others = _mac_operands(input_tensor_b, input_tensor_c, value=value, value1=value1, value2=value2)
    return _mac([input_tensor_a, *others], options)


@op(
    example(Like(WHOLE_BLOCKS), Like((80,), 0.5, 2), Like((80,), 0.5, 2)),
    ideal=lambda x, alpha, beta: x + torch.sin(alpha * x) ** 2 / beta,
    verified="ternary, eltwise_dtypes",
    options=OUTPUT,
    guesses=[_MIXED],
)
def snake_beta(input_tensor: Operand, alpha: Operand, beta: Operand, **options: Any) -> Call:
    """x + sin(`alpha` * x)^2 / `beta`. Those two have x's shape, or one value for each of its columns."""
    x = input_tensor
    check_dtype("snake_beta", x.spec, (DataType.BFLOAT16, DataType.FLOAT32))
    check_same_dtype("snake_beta", [x, alpha, beta])
    is_row = math.prod(alpha.shape) == (1, *alpha.shape)[-1] == (1, *x.shape)[-1]
    if len(x.shape) < 2 or alpha.shape != beta.shape or not (is_row or alpha.shape == x.shape):
        raise Refusal(
            f"input_tensor is {list(x.shape)}, alpha {list(alpha.shape)} and beta {list(beta.shape)}; give snake_beta "
            "an input of at least 2 dims, and an alpha and a beta that both have its shape, or are both one row of it"
        )

    def formula(t: Kernel, value: Value, frequency: Value, size: Value) -> Value:
        angle = times(frequency, value)
        half_turns = times(angle, 1 / math.pi)
        whole = to_float(signed_like(half_turns, nearest_integer(half_turns, most=32767)))
        rest = times(minus(half_turns, whole), math.pi)
        square = times(rest, rest)
        sine = mad(times(rest, square), polynomial(square, *_SINE[t.fp32_dest]), rest)
        return rounded(t, mad(times(sine, sine), refined_reciprocal(size, 1 + t.fp32_dest), value))

    return _call("snake_beta", [x, alpha, beta], formula, options)
