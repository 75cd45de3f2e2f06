"""Ops that change the order of dims."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from meshtwin.backends.formats import BLOCK
from meshtwin.ops._define import dense
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.conversion import cloned, itself_or_moved
from meshtwin.ops.data_movement.rules import costs, shards
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK
from meshtwin.programs.kernel import pack, share
from meshtwin.programs.moves import through_register
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.dims import dim_of
from meshtwin.rules.operands import PLAIN_FLOATS, check_dtype, check_layout
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, TensorSpec

_X = Like()


@op(example(_X, [2, 0, 1]), example(_X, [1, 0, 2]), ideal=torch.permute, verified="movement")
def permute(
    input_tensor: Operand, dims: Sequence[int], pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """Puts the dims in another order. One that moves only batch dims of size 1 shares the input's buffer.

    Args:
        input_tensor: On a mesh.
        dims: For each dim of the result, the input's dim that it is.
        pad_value: What fills new tile padding.
        memory_config: Where the result lies; by default, as the input does.

    Returns:
        A tensor of the input's dtype and layout.

    Example:
        >>> x = ttnn.zeros([2, 3, 4], layout=ttnn.TILE_LAYOUT, device=device)
        >>> list(ttnn.permute(x, (2, 0, 1)).shape)
        [4, 2, 3]
    """
    x, fill = input_tensor, pad_value
    order = [dim_of("an entry of dims", dim, x.shape) for dim in dims]
    if sorted(order) != list(range(len(x.shape))):
        raise Refusal(f"dims is {order}; name each of the {len(x.shape)} dims of {list(x.shape)} once")
    return _permute("permute", x, order, fill, memory_config)


def _permute(op: str, x: Operand, order: list[int], fill: float, asked: MemoryConfig | None) -> Call | Alias:
    batch = len(order) - (2 if x.layout is Layout.TILE else 1)
    if all(new == old or (x.shape[old] == 1 and old < batch) for new, old in enumerate(order)):
        return itself_or_moved(op, x, asked)
    memory = shards.of_permute(x.spec, order, asked, x.mesh_spec.machine.grid)
    return _permuted(op, x, x.spec.replace(shape=[x.shape[dim] for dim in order], memory_config=memory), order, fill)


@op(example(_X, -1, -2), example(_X, 0, 1), ideal=torch.transpose, verified="movement")
def transpose(
    input_tensor: Operand, dim1: int, dim2: int, pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """Swaps two dims. Block floats are packed again when the last dim moves.

    Args:
        input_tensor: On a mesh.
        dim1: One of the dims.
        dim2: The other.
        pad_value: What fills new tile padding.
        memory_config: Where the result lies; by default, as the input does.

    Returns:
        A tensor of the input's dtype and layout.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.transpose(x, -2, -1)).tolist()
        [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]
    """
    x, fill = input_tensor, pad_value
    rank, grid = len(x.shape), x.mesh_spec.machine.grid
    one, other = sorted([dim_of("dim1", dim1, x.shape) - rank, dim_of("dim2", dim2, x.shape) - rank])
    if rank == 1 and x.layout is Layout.TILE:
        raise Refusal(f"input_tensor is a tiled vector, {list(x.shape)}; give it a second dim with unsqueeze")
    order = [*range(rank)]
    order[one], order[other] = order[other], order[one]
    if rank > KERNEL_RANK:
        return _permute("transpose", x, order, fill, memory_config)
    if one == other or x.spec.padded_shape[one] == x.spec.padded_shape[other] == 1:
        if (staged := shards.staged(x.spec)) != x.spec and memory_config is None:
            return itself_or_moved("transpose", x, staged.memory_config)
        is_cast = x.dtype is DataType.BFLOAT8_B and (one, other) not in ((-2, -1), (-4, -3))
        if is_cast or memory_config not in (None, x.memory_config):
            return cloned("transpose", x, memory_config, None)
        return Alias(x, x.spec)
    spec = x.spec.replace(shape=[x.shape[dim] for dim in order])
    memory = shards.of_transpose(x.spec, (one, other), memory_config, grid)
    return _permuted("transpose", x, spec.replace(memory_config=memory), order, fill)


def repacked(value: Value, x: Operand) -> Value:
    """Values of `x` that have changed their columns."""
    value = through_register(value, x.format)
    return pack(value, x.format) if x.format.block_bits else value


def _permuted(op: str, x: Operand, spec: TensorSpec, order: list[int], fill: float) -> Call:
    last, word, cost = len(order) - 1, dense.word_of(fill, x.dtype), partial(costs.permutation, order)

    def moved(value: Stored) -> Value:
        return value.permute(order) if order[-1] == last else repacked(value.permute(order).padded(-1, word), x)

    if x.layout is not Layout.TILE:
        return rearranged(op, [x], spec, whole(moved), cost=cost)
    if order[-2:] == [last - 1, last]:
        return rearranged(op, [x], spec, whole(moved), padding=Padding.CARRIED)
    if order[-2:] == [last, last - 1]:
        return _transposed(op, x, spec, order)
    if not word:
        return rearranged(op, [x], spec, whole(moved), padding=Padding.ZEROS, cost=cost)
    return tile_by_tile(op, x, spec, lambda own, _: share(moved(own).padded(-2, word), x.format), cost=cost)


def _transposed(op: str, x: Operand, spec: TensorSpec, order: list[int]) -> Call:
    """Whole tiles, with their padding. It shows in block floats, whose exponents it shares."""
    shows = bool(x.format.block_bits and x.shape[-2] % BLOCK)

    def result(_: Stored, tiles: Value) -> Value:
        return repacked(tiles.permute(order), x)

    return tile_by_tile(op, x, spec, result, shows_padding=shows, reads_padding=False)


@op(
    example(Like((2, 32, 64), dtype=DataType.FLOAT32, layout=Layout.ROW_MAJOR)),
    ideal=lambda x: x.mT,
    verified="movement_more",
    within="experimental",
)
def transpose_rm(input: Operand) -> Call:
    """Swaps the last two dims of bfloat16 or float32 rows, which must be multiples of 32. It keeps every bit."""
    x, rank = input, len(input.shape)
    check_dtype(x, PLAIN_FLOATS)
    check_layout(x, Layout.ROW_MAJOR)
    if rank < 2 or any(size % TILE_SIZE or not size for size in x.shape[-2:]):
        raise Refusal(f"input is {list(x.shape)}; make its last two dims multiples of {TILE_SIZE}, or use transpose")
    order = [*range(rank - 2), rank - 1, rank - 2]
    spec = x.spec.replace(shape=[x.shape[dim] for dim in order])
    return rearranged("transpose_rm", [x], spec, whole(lambda value: value.permute(order)), cost=None)
