"""`narrow`, which TTNN allows only where the part is a run of its input's pages."""

from __future__ import annotations

import math

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import rearranged, whole
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import matrix
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreRange,
    CoreRangeSet,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
)

_COPY = "a part of a buffer, which is a copy here, so that later writes to one do not show in the other"


@op(
    example(Like((14, 33, 70)), 0, 12, 2),
    ideal=torch.narrow,
    verified="movement_more",
    guesses=["any part, which is a copy here"],
)
def narrow(input_tensor: Operand, dim: int, start: int, length: int) -> Call | Alias:
    """`length` places of `dim` from `start`. In DRAM, they must be of the first dim above 1 and start in the first
    bank. In L1, they must be whole shards, or the same part of each. TTNN gives a view."""
    x, padded = input_tensor, input_tensor.spec.padded_shape
    dim = dim_of("dim", dim, x.shape) - len(x.shape)
    start += padded[dim] * (start < 0)
    if (start, length) == (0, padded[dim]):
        return Alias(x)
    if not 0 <= start < start + length <= padded[dim]:
        raise Refusal(f"start is {start} and length is {length}; give a part of the {padded[dim]} places of the dim")
    chip, is_tiled = x.mesh_spec.machine.chip, x.layout is Layout.TILE
    if is_tiled and dim >= -2 and (start % TILE_SIZE or length % TILE_SIZE):
        raise Refusal(f"start is {start} and length is {length}; give whole tiles, or use slice")
    alignment = chip.dram_alignment if x.memory_config.buffer_type is BufferType.DRAM else chip.l1_alignment
    if not is_tiled and dim == -1 and start % alignment:
        raise Refusal(f"start is {start}; start columns at a multiple of {alignment}, or use slice")
    if x.memory_config == DRAM_MEMORY_CONFIG:
        page = start * math.prod(padded[dim:][1:]) // (TILE_SIZE**2 if is_tiled else padded[-1])
        if math.prod(padded[:dim]) != 1 or page % chip.dram_banks:
            raise Refusal(
                f"in DRAM, narrow takes only the first dim above 1 of {list(x.shape)}, from a page that is a multiple "
                f"of {chip.dram_banks}, and got dim {dim} from page {page}; use slice"
            )
        memory = x.memory_config
    else:
        memory = _own_shards(x, dim, start, length)
    shape = [*x.shape]
    shape[dim] = length
    spec = x.spec.replace(shape=shape, memory_config=memory)
    return rearranged(
        "narrow", [x], spec, whole(lambda value: value.window(dim, start, length)), guesses=[_COPY], cost=None
    )


def _own_shards(x: Operand, dim: int, start: int, length: int) -> MemoryConfig:
    """The cores that hold some of the part, and how much each does."""
    memory, shards, padded = x.memory_config, x.memory_config.shard_spec, x.spec.padded_shape
    if shards is None or memory.buffer_type is not BufferType.L1:
        raise Refusal(f"input_tensor is in {memory}, but narrow takes interleaved DRAM or shards in L1; use slice")
    side, rows = int(dim == -1), math.prod(padded[dim:-1][1:])
    start, length, size, shape = start * rows, length * rows, shards.shape[side], [*shards.shape]
    one_page_high = shape[0] == (TILE_SIZE if x.layout is Layout.TILE else 1)
    if start % size + length <= size and (one_page_high or not side):
        shape[side] = length
    elif start % size or length % size:
        raise Refusal(f"this part is neither whole shards of {shape} nor lies within one; use slice")
    down, across = (-(-whole // each) for whole, each in zip(matrix(x.spec), shards.shape, strict=True))
    by_rows = shards.orientation is ShardOrientation.ROW_MAJOR
    cores, corner = cores_in_order(shards.grid, shards.orientation), shards.grid.bounding_box().start
    chosen, is_block = [], memory.memory_layout is TensorMemoryLayout.BLOCK_SHARDED
    for number in range(down * across):
        row, column = divmod(number, across)
        if start <= ((row, column)[side] * size + start % size) % (padded[dim] * rows) < start + length:
            x_offset, y_offset = (column, row) if by_rows else (row, column)
            chosen.append((corner.x + x_offset, corner.y + y_offset) if is_block else cores[number])
    grid = CoreRangeSet([CoreRange(core, core) for core in chosen])
    if by_rows or is_block:
        grid = grid.merge(CoreRangeSet([]))
    return memory._with_shards(ShardSpec(grid, shape, shards.orientation))
