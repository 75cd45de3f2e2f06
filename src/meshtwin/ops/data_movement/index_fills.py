"""Ops that replace the places of one dim that a vector of indices names."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.ops._define import dense
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.data_movement.permuting import permute
from meshtwin.ops.data_movement.rules import shards
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK
from meshtwin.programs.moves import along
from meshtwin.programs.values import ZERO, Stored, Value, constant, equal, fold, keep, less, select
from meshtwin.rules.dims import dim_of
from meshtwin.rules.operands import check_dtype, check_form, check_layout
from meshtwin.runtime.calls import Call, result_of
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.value import integer

_ROWS = Like((2, 5, 3, 16), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)


def _named_by(index: Stored, x: Value, dim: int) -> Value:
    """For each element of `x`, the last entry of `index` that names its place along `dim`, or -1."""
    places, count = constant(0).expand([x.shape[dim]]).position(0), index.shape[-1]

    def later(found: Value, turn: Any) -> Value:
        named = index.view(places.shape, lambda _: (*[ZERO] * (len(index.shape) - 1), turn))
        return select(equal(named, places), places.view(places.shape, lambda _: (turn,)), found)

    return keep(fold(count, -1, places.shape, later)).view(x.shape, lambda i: (i[dim],))


@op(
    example(_ROWS, 1, indices(2, below=5, dtype=DataType.UINT32), 1.5),
    example(_ROWS, 3, indices(4, below=16, dtype=DataType.UINT32), -2.0),
    ideal=torch.index_fill,
    verified="movement_more",
    aliases=["index_fill_new"],
)
def index_fill(
    input: Operand, dim: int, index: Operand, value: int | float, *, memory_config: MemoryConfig | None = None
) -> Call:
    """A copy of rows with `value` at the places of `dim` that `index` names. An index outside the dim is skipped."""
    x, dim = input, dim_of("dim", integer("dim", dim), input.shape)
    check_layout(x, Layout.ROW_MAJOR)
    check_dtype(x, (DataType.BFLOAT16, DataType.FLOAT32, DataType.INT32))
    check_form(index, "N", [DataType.UINT32], Layout.ROW_MAJOR)
    if isinstance(value, int) != (x.dtype is DataType.INT32):
        raise Refusal(f"value is {value!r} and input is {x.dtype}; give an int for int32, and else a float")
    spec, word = x.spec.replace(memory_config=memory_config or x.memory_config), dense.word_of(value, x.dtype)
    return programmed(
        "index_fill", [x, index], spec, lambda a, named: select(less(_named_by(named, a, dim), 0), a, word)
    )


def _ideal(ids: torch.Tensor, a: torch.Tensor, b: torch.Tensor, dim: int = 0) -> torch.Tensor:
    result = a.clone()
    for source, place in enumerate(ids.flatten().tolist()):
        if 0 <= place < a.shape[dim]:
            result.select(dim, place).copy_(b.select(dim, source))
    return result


@op(
    example(indices(2, below=2), _ROWS, _ROWS),
    example(
        indices(3, below=33), Like((1, 2, 33, 70), dtype=_ROWS.dtype), Like((1, 2, 3, 70), dtype=_ROWS.dtype), dim=2
    ),
    ideal=_ideal,
    verified="movement_more",
)
def indexed_fill(
    batch_id: Operand,
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    dim: int = 0,
) -> Operand:
    """A copy of `input_tensor_a`, of four dims, in which place `batch_id[i]` of `dim` is place i of `input_tensor_b`.
    Of equal indices the last counts, and one outside the dim is skipped."""
    ids, a, b = batch_id, input_tensor_a, input_tensor_b
    dim = dim_of("dim", dim, a.shape)
    check_layout(ids, Layout.ROW_MAJOR)
    check_dtype(ids, (DataType.UINT32, DataType.INT32))
    wanted = [*a.shape[:dim], (1, *ids.shape)[-1], *a.shape[dim + 1 :]]
    if len(a.shape) != KERNEL_RANK or not ids.shape or (b.shape, b.dtype, b.layout) != (wanted, a.dtype, a.layout):
        raise Refusal(
            f"input_tensor_a is {a.spec}, input_tensor_b is {b.spec} and batch_id is {list(ids.shape)}; give both "
            f"tensors four dims, one dtype and one layout, and input_tensor_b the shape {wanted}"
        )
    memory = shards.settled(a.spec, a.spec, memory_config, a.mesh_spec.machine.grid) or a.memory_config
    if dim >= KERNEL_RANK - (2 if a.layout is Layout.TILE else 1):
        order, between = (
            [dim, *(n for n in range(KERNEL_RANK) if n != dim)],
            MemoryConfig(buffer_type=a.memory_config.buffer_type),
        )
        filled = indexed_fill(ids, *(permute(each, order, memory_config=between) for each in (a, b)))
        return permute(filled, [*map(order.index, range(KERNEL_RANK))], memory_config=memory)

    def result(old: Stored, new: Stored, named: Stored) -> Value:
        source = _named_by(named, old, dim)
        return select(less(source, 0), old, along(new, dim, source))

    return result_of(programmed("indexed_fill", [a, b, ids], a.spec.replace(memory_config=memory), result))
