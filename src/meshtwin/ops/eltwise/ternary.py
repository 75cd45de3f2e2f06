"""where, clamp and plus_one."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.ops.eltwise import costs
from meshtwin.ops.eltwise.operands import (
    NOT_NARROW,
    WIDE,
    Side,
    check_same_dtype,
    far_broadcasts,
    finished,
    in_register,
    makes_floats,
    most_cores_first,
    result_spec,
    whole_number,
)
from meshtwin.ops.eltwise.programs import Pair, compare, compare_integers
from meshtwin.programs import conversions, words
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, constant, less, select
from meshtwin.rules.memory import check_not_nd
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import CoreRangeSet, DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import INTEGERS, integer_range

_X, _BITS = Like(), Like(low=0, high=2, dtype=DataType.INT32)


def in_registers(
    t: Kernel, sides: list[Side], stored: tuple[Value, ...], dtype: DataType, spec: TensorSpec
) -> list[Value]:
    """Each side in the register. Scalars keep their float32 bits."""
    remaining, values = iter(stored), []
    for each in sides:
        if isinstance(each, Operand):
            values.append(in_register(t, each, next(remaining), spec))
        else:
            values.append(whole_number(each, dtype) if dtype in INTEGERS else constant(float(each)))
    return values


@op(
    example(_BITS, _X, _X),
    example(_BITS, _BITS, 5),
    example(_X, Like((70,)), 0.5),
    example(_BITS, 1.5, -2.0),
    ideal=lambda predicate, true_value, false_value: torch.where(predicate != 0, true_value, false_value),
    verified="vector, eltwise_dtypes",
    guesses=["an `output_tensor` of another dtype", "`uint8`, or `uint16` beside another dtype"],
)
def where(
    predicate: Operand,
    true_value: Operand | float,
    false_value: Operand | float,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """`true_value` where `predicate` is true, else `false_value`. Only +0 is false: -0, denormals and NaN are true.

    Args:
        predicate: A tensor on a device.
        true_value: A tensor or a number. All shapes broadcast together.
        false_value: Likewise.
        memory_config: Where the result lies.
        output_tensor: A tensor to write the result into.

    Returns:
        A tensor of the values' dtype, or if both are numbers, of the predicate's; integers then give float32.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([-1.0, 2.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.where(ttnn.gtz(x), x, 0.5)).tolist()
        [0.5, 2.0]
    """
    condition = predicate
    sides = [condition, true_value, false_value]
    tensors = [each for each in sides if isinstance(each, Operand)]
    for each in tensors if len(tensors) == 3 else ():
        check_not_nd("where", each.name, each.memory_config)
    if len(tensors) == 3 and condition.layout is not Layout.TILE:
        raise Refusal(
            f"predicate is {condition.layout}, but with two tensors to choose from, where takes tiles; use "
            "to_layout(predicate, TILE_LAYOUT)"
        )
    dtype = tensors[1].dtype if len(tensors) > 1 else condition.dtype
    if len(tensors) == 1 and dtype in INTEGERS:
        dtype = DataType.FLOAT32
    if len(tensors) < 3:
        check_dtype("where", tensors[-1].spec, [each for each in DataType if each in NOT_NARROW])
    is_cast = condition.dtype in INTEGERS and dtype not in INTEGERS  # TTNN converts such a predicate
    if (len(tensors) == 2 and not is_cast) or any(each.dtype in INTEGERS for each in tensors[1:]):
        check_same_dtype("where", tensors[-2:])
    ranked = tensors[::-1] if len(tensors) == 2 else most_cores_first(tensors)
    if (
        len(tensors) == 2
        and memory_config is None
        and output_tensor is None
        and not ranked[0].spec.memory_config.is_sharded()
    ):
        memory_config = ranked[0].spec.memory_config  # unlike a binary op, it ignores the predicate's shards
    options = {"memory_config": memory_config, "output_tensor": output_tensor, "sub_core_grids": sub_core_grids}
    spec = result_spec(ranked, dtype if output_tensor is None else None, options)
    dtypes = {spec.dtype, *(each.dtype for each in tensors)}
    held = {spec.dtype, dtype} if len(tensors) == 2 else dtypes
    t = Kernel(condition.mesh_spec.machine.chip, fp32_dest=not WIDE.isdisjoint(held))
    if spec.dtype is not dtype:
        t.guess("an output_tensor of another dtype")
    if DataType.UINT8 in dtypes or (DataType.UINT16 in dtypes and len(dtypes) > 1):
        t.guess("uint8, or uint16 beside another dtype")
    hazards = far_broadcasts("where", tensors)
    if len(tensors) == 3 and any(each.layout is not Layout.TILE for each in tensors):
        hazards.append(
            "where has a row-major value beside a tiled predicate. The chip reads it as tiles, so its result is "
            "garbage; here it is not. Use to_layout(value, TILE_LAYOUT)"
        )

    def result(*stored: Value) -> Value:
        chosen = select(*in_registers(t, sides, stored, dtype, spec))
        return finished(t, chosen if dtype in INTEGERS or dtype in WIDE else t.store(chosen), dtype, spec.dtype)

    return programmed("where", tensors, spec, result, output_tensor, t, hazards=hazards, cost=costs.unary)


def _is_at_most(t: Kernel, a: Value, b: Value, format: Format) -> Value:
    relation = compare(t, Pair(a, b, (format, format), fast=False))
    return relation.below | relation.same


@op(
    example(_X, -1.0, 0.5),
    example(_X, max=1),
    example(_X, Like(high=0), Like((70,), low=0)),
    example(Like(low=-9, high=9, dtype=DataType.INT32), -2, 3),
    ideal=torch.clamp,
    verified="vector, eltwise_dtypes",
)
def clamp(
    input_tensor: Operand,
    min: Operand | float | None = None,
    max: Operand | float | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
) -> Call:
    """Each value, held between `min` and `max`. Scalar bounds are chopped to the tensor's precision."""
    x = input_tensor
    bounds = [each for each in (min, max) if each is not None]
    tensors = [x, *(each for each in bounds if isinstance(each, Operand))]
    if not bounds:
        raise Refusal("clamp has neither min nor max; give at least one")
    if 1 < len(tensors) <= len(bounds):
        raise TypeError("clamp takes two numbers or two tensors as min and max, not one of each")
    taken = NOT_NARROW if len(tensors) > 1 else NOT_NARROW - {DataType.UINT32}
    check_dtype("clamp", x.spec, [each for each in DataType if each in taken])
    check_same_dtype("clamp", tensors)
    dtype = DataType.FLOAT32 if x.dtype in INTEGERS and any(makes_floats(each, x.dtype) for each in bounds) else x.dtype
    options = {"memory_config": memory_config, "output_tensor": output_tensor}
    spec = result_spec(tensors, dtype if output_tensor is None else None, options)
    t = Kernel(x.mesh_spec.machine.chip, fp32_dest=DataType.FLOAT32 in (dtype, spec.dtype))
    widest = (-(largest := torch.finfo(torch.float32).max), largest)
    ends: Any = (integer_range(dtype)[0], integer_range(dtype)[-1]) if dtype in INTEGERS else widest
    sides = [x, ends[0] if min is None else bounds[0], ends[1] if max is None else bounds[-1]]

    def result(*stored: Value) -> Value:
        value, low, high = in_registers(t, sides, stored, dtype, spec)
        if dtype in INTEGERS:
            value = select(compare_integers(value, low, dtype).below, low, value)
            return finished(t, select(compare_integers(high, value, dtype).below, high, value), dtype, spec.dtype)
        value = conversions.integer_to_float(value, x.dtype) if x.dtype in INTEGERS else value
        if len(tensors) != 2:
            value = words.minimum(words.maximum(value, low), high)
        elif max is None:  # one tensor is met by a comparison, so a NaN becomes the bound
            value = select(_is_at_most(t, low, value, x.format), value, low)
        else:
            value = select(_is_at_most(t, value, high, x.format), value, high)
        return finished(t, t.store(value), dtype, spec.dtype)

    return programmed("clamp", tensors, spec, result, output_tensor, t, cost=costs.unary)


@op(example(_X, -1.0, 0.5), ideal=torch.clip, verified="vector, binary")
def clip(
    input_tensor: Operand,
    min: Operand | float | None = None,
    max: Operand | float | None = None,
    *,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """`clamp`, whose scalar bounds are floats, so that it makes float32 of int32."""
    if input_tensor.dtype in INTEGERS and not isinstance(min, Operand) and not isinstance(max, Operand):
        if input_tensor.dtype is not DataType.INT32:
            raise Refusal(f"input_tensor is {input_tensor.dtype}, which clip does not take; convert it with typecast")
        input_tensor = typecast(input_tensor, DataType.FLOAT32, memory_config=memory_config)
    return clamp(input_tensor, min, max, memory_config=memory_config)


@op(
    example(Like((3, 40), -9, 9, DataType.INT32, Layout.ROW_MAJOR), skip_negative_entries=True),
    ideal=lambda x, skip_negative_entries=False: x + ((x >= 0) | (not skip_negative_entries)),
    verified="vector",
)
def plus_one(
    input_tensor: Operand, sub_core_grids: CoreRangeSet | None = None, skip_negative_entries: bool = False
) -> Call:
    """Adds 1 to each integer, in place; with `skip_negative_entries`, only to those that are not negative."""
    x, skip = input_tensor, skip_negative_entries
    check_dtype("plus_one", x.spec, (DataType.INT32, DataType.UINT32))
    if x.layout is not Layout.ROW_MAJOR or not 1 <= len(x.shape) <= 4:
        raise Refusal(f"input_tensor is {x.spec}, but plus_one takes ROW_MAJOR_LAYOUT and 1 to 4 dims")
    return programmed(
        "plus_one", [x], x.spec, lambda n: select(less(n | n + 1, 0), n, n + 1) if skip else n + 1, x, cost=costs.unary
    )
