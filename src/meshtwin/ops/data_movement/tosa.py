"""TOSA's gather and scatter, which move whole rows of each matrix."""

from __future__ import annotations

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.indexing import gather, scatter
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.data_movement.permuting import transpose
from meshtwin.ops.data_movement.reshaping import unsqueeze
from meshtwin.ops.data_movement.shorthands import expand
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal

_X, _INDEX = Like(dtype=DataType.BFLOAT16), Like((2, 5), 0, 33, DataType.UINT32)


def _for_each_column(x: Operand, index: Operand) -> Operand:
    if len(x.shape) != 3 or len(index.shape) != 2 or index.shape[0] != x.shape[0]:
        raise Refusal(f"input is {list(x.shape)} and index is {list(index.shape)}; make them [N, K, C] and [N, W]")
    return expand(unsqueeze(index, -1), [*index.shape, x.shape[-1]])


def _ideal_index(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return index.long()[..., None].expand(-1, -1, x.shape[-1])


@op(example(_X, _INDEX), ideal=lambda x, index: x.gather(1, _ideal_index(x, index)), verified="movement_more")
def tosa_gather(input: Operand, index: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """The [N, W, C] of those rows of an [N, K, C] that an [N, W] names: a `gather` along dim 1."""
    return gather(input, 1, _for_each_column(input, index), memory_config=memory_config)


@op(
    example(_X, _INDEX, _X._replace(shape=(2, 5, 70))),
    ideal=lambda x, index, src: x.scatter(1, _ideal_index(x, index), src),
    verified="movement_more",
)
def tosa_scatter(input: Operand, index: Operand, src: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """A copy of an [N, K, C] in which the rows that an [N, W] names are those of an [N, W, C]."""
    places = _for_each_column(input, index)
    if src.shape != places.shape:
        raise Refusal(f"src is {list(src.shape)}; give it a row for each index, as {list(places.shape)}")
    x, places, new = (to_layout(transpose(each, -2, -1), Layout.ROW_MAJOR) for each in (input, places, src))
    return to_layout(transpose(scatter(x, -1, places, new, memory_config=memory_config), -2, -1), input.layout)
