"""The tensors of one value that TTNN's `moreh` ops make on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshtwin.ops._define import dense
from meshtwin.ops._define.declaration import Like, applied, example, op
from meshtwin.ops.creation.creation import empty
from meshtwin.ops.data_movement.calls import tile_by_tile
from meshtwin.programs.values import constant
from meshtwin.runtime.calls import Call
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import as_one_call
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.value import number


def _filled(name: str, x: Operand, spec: TensorSpec, value: Any, into: Operand | None) -> Call:
    if spec.dtype not in (DataType.BFLOAT16, DataType.FLOAT32, DataType.INT32):
        raise Refusal(f"dtype is {spec.dtype}, but {name} makes only bfloat16, float32 and int32; use full")
    if len(spec.shape) < 2 or 0 in spec.shape:
        raise Refusal(f"the shape is {list(spec.shape)}; give {name} two dims or more, and none that is empty")
    word = constant(dense.word_of(number("fill_value", value), spec.dtype))
    call = tile_by_tile(name, x, spec, lambda own, _: word.expand(own.shape), into, cost=None)
    return replace(call, reads_values=False)


@op(
    example(Like(dtype=DataType.BFLOAT16), 1.5),
    example(Like(), 3, DataType.INT32, Layout.ROW_MAJOR),
    ideal=torch.full_like,
    verified="movement_more",
)
def moreh_full_like(
    input: Operand,
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """`moreh_full`, in the input's shape. What is not given is the input's."""
    x = input
    spec = x.spec.replace(
        dtype=dtype or x.dtype, layout=layout or x.layout, memory_config=memory_config or x.memory_config
    )
    return _filled("moreh_full_like", x, spec, fill_value, None)


@as_one_call
def moreh_full(
    shape: Sequence[int],
    fill_value: float,
    device: MeshDevice,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    memory_config: MemoryConfig = DRAM_MEMORY_CONFIG,
) -> Tensor:
    """A new bfloat16, float32 or int32 tensor of two dims or more, with `fill_value` in its padding too. Unlike `full`,
    it is filled on the device, so a trace can hold it."""
    return _fill_in_place(empty(shape, dtype, layout, device, memory_config), fill_value)


def _in_place(tensor: Operand, fill_value: float) -> Call:
    return _filled("moreh_full", tensor, tensor.spec, fill_value, tensor)


_fill_in_place = applied(_in_place, "moreh_full")
