"""Moving a dim's elements round in a circle."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.calls import rearranged
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.data_movement.joining import concat
from meshtwin.ops.data_movement.layouts import tilize, untilize
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.programs import moves
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import matrix
from meshtwin.runtime.calls import result_of
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DRAM_MEMORY_CONFIG, TILE_SIZE, DataType, Layout, MemoryConfig, Refusal

_X = Like(dtype=DataType.BFLOAT16)


@op(
    example(_X, [1, -5], [0, 2]),
    example(Like((2, 32, 64)), 32, -1),
    example(_X, 7),
    ideal=lambda x, shifts, dim=(): torch.roll(x, shifts, dim),
    verified="movement_more",
)
def roll(
    input_tensor: Operand,
    shifts: int | Sequence[int],
    dim: int | Sequence[int] | None = None,
    *,
    memory_config: MemoryConfig | None = None,
) -> Operand:
    """As `torch.roll`: along one dim, along several, or without `dim` through all elements. Each shift of an
    interleaved tensor is two slices and a `concat`, so block floats move only by whole tiles."""
    x = input_tensor
    if isinstance(shifts, int) != (dim is None or isinstance(dim, int)):
        raise TypeError(f"shifts is {shifts} and dim is {dim}; give two lists, two integers, or only one shift")
    if dim is None:
        if x.memory_config.is_sharded():
            raise Refusal(f"input_tensor is in {x.memory_config}; give a dim, or interleave it first")
        return reshape(roll(reshape(x, [1, math.prod(x.shape)]), shifts, 1, memory_config=memory_config), x.shape)
    counts, dims = ([each] if isinstance(each, int) else [*each] for each in (shifts, dim))
    if not counts or len(counts) != len(dims):
        raise Refusal(f"shifts is {counts} and dim is {dims}; give one shift for each of one or more dims")
    dims = [dim_of("dim", each, x.shape) - len(x.shape) for each in dims]
    turns = [(at, shift) for at, count in zip(dims, counts, strict=True) if (shift := count % max(x.shape[at], 1))]
    rolled = _in_shards(x, turns) if x.memory_config.is_sharded() and turns else _by_slices(x, turns)
    return to_memory_config(rolled, memory_config or x.memory_config)


def _by_slices(x: Operand, turns: Sequence[tuple[int, int]]) -> Operand:
    for dim, shift in turns if 0 not in x.shape else ():
        starts, ends = [0] * len(x.shape), [*x.shape]
        starts[dim] = ends[dim] = x.shape[dim] - shift
        x = concat([slicing.slice(x, starts, x.shape), slicing.slice(x, [0] * len(ends), ends)], dim)
    return x


def _in_shards(x: Operand, turns: Sequence[tuple[int, int]]) -> Operand:
    """Full shards exchange their bytes."""
    shards = x.memory_config.shard_spec
    if shards is None or x.shape != x.spec.padded_shape or any(map(int.__mod__, matrix(x.spec), shards.shape)):
        return _by_slices(to_memory_config(x, DRAM_MEMORY_CONFIG), turns)
    if shards.grid.size() != 1:
        raise Refusal(f"input_tensor lies on {shards.grid}, but roll needs one rectangle of cores; interleave it first")
    if x.layout is Layout.TILE and any(dim >= -2 and shift % TILE_SIZE for dim, shift in turns):
        return tilize(_in_shards(untilize(x), turns), dtype=x.dtype)
    for dim, shift in turns:

        def writes(place: Stored, value: Stored, dim: int = dim, shift: int = shift) -> list[Write]:
            rest = value.shape[dim] - shift
            return moves.joined(place, [value.window(dim, rest, shift), value.window(dim, 0, rest)], dim)

        x = result_of(rearranged("roll", [x], x.spec, writes))
    return x
