"""Steps that Falcon and the first BERTs call, put together from newer ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.eltwise import binary
from meshtwin.runtime.guesses import LastBits, admit
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BcastOpDim,
    BcastOpMath,
    Layout,
    MemoryConfig,
    Refusal,
)

_MATH = {BcastOpMath.ADD: binary.add, BcastOpMath.SUB: binary.subtract, BcastOpMath.MUL: binary.mul}
_SPREAD = {BcastOpDim.H: (-2,), BcastOpDim.W: (-1,), BcastOpDim.HW: (-2, -1)}


def _in_dram(name: str, x: Tensor) -> Tensor:
    if x.layout is not Layout.TILE or len(x.shape) < 2:
        raise Refusal(f"{name} is {list(x.shape)} in {x.layout}; give tiles of at least 2 dims")
    return to_memory_config(x, DRAM_MEMORY_CONFIG)


def _placed(result: Tensor, memory: MemoryConfig, into: Tensor | None) -> Tensor:
    return to_memory_config(result, memory) if into is None else copy(result, into)


def _first(shape: Sequence[int], dim: BcastOpDim) -> list[int]:
    return [1 if n - len(shape) in _SPREAD[dim] else size for n, size in enumerate(shape)]


def _ideal_bcast(a: torch.Tensor, b: torch.Tensor, math_op: BcastOpMath, dim: BcastOpDim) -> torch.Tensor:
    return getattr(torch, math_op.name.lower())(a, b[tuple(map(slice, _first(b.shape, dim)))])


@op(
    example(Like((1, 2, 40, 64)), Like((1, 1, 32, 64)), BcastOpMath.ADD, BcastOpDim.H),
    example(Like((1, 2, 40, 64)), Like((1, 2, 40, 1)), BcastOpMath.MUL, BcastOpDim.W),
    ideal=_ideal_bcast,
    verified=None,
    error=0.02,
    stepwise=True,
    guesses=["every call"],
)
def bcast(
    input_a: Tensor,
    input_b: Tensor,
    math_op: BcastOpMath,
    dim: BcastOpDim,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """`add`, `sub` or `mul` with the first row (`H`), column (`W`) or value (`HW`) of each matrix of `input_b`."""
    a, b = _in_dram("input_a", input_a), _in_dram("input_b", input_b)
    if any(b.shape[each] > TILE_SIZE for each in _SPREAD[dim]):
        raise Refusal(f"input_b is {list(b.shape)}; for {dim}, give it one tile in that direction")
    b = slicing.slice(b, [0] * len(b.shape), _first(list(b.shape), dim))
    result = _MATH[math_op](a, b)
    if result.shape != a.shape:
        raise Refusal(f"input_b is {list(input_b.shape)}, which does not broadcast to {list(a.shape)}; swap the two")
    admit("bcast", [LastBits("its kernel, which is taken to round as the newer ops do")])
    own = input_a.memory_config()
    keeps_shards = memory_config is not None and memory_config.is_sharded() and own.is_sharded()
    return _placed(result, own if keeps_shards else memory_config or own, output_tensor)
