"""Output specs of the elementwise ops. With a destination, the result takes its spec."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, reduce

from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.memory import BLOCK, matrix, refit
from meshtwin.spec import CoreCoord, DataType, Layout, MemoryConfig, Refusal, ShardOrientation, ShardSpec, TensorSpec
from meshtwin.spec.cores import num_cores_to_corerangeset
from meshtwin.spec.dtypes import BLOCK_FLOATS, ceil_div
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.tensor import in_whole_tiles

_BROADCAST_DIMS = 6


def broadcast(a: Sequence[int], b: Sequence[int], names: str = "the operands") -> Sizes:
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
    for dim, (one, other) in enumerate(pairs, start=1):
        if one != other and 1 not in (one, other):
            raise Refusal(
                f"{names} do not broadcast: {list(a)} and {list(b)} have {one} and {other} at dim {-dim}; "
                "make the two equal, or one of them 1"
            )
    return Sizes(other if one == 1 else one for one, other in reversed(pairs))


@lru_cache(maxsize=4096)
def elementwise_spec(
    operands: tuple[TensorSpec, ...],
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    destination: TensorSpec | None = None,
    grid: CoreCoord | None = None,
) -> TensorSpec:
    """The result follows the first operand, but for the shards of a later one. An op that can choose shards of its own
    gives the machine's `grid`."""
    asked = memory_config if destination is None else None  # TTNN's elementwise ops then ignore it
    dtype, memory = requested("output_tensor", destination, dtype, asked)
    dtype = dtype or operands[0].dtype
    if len({tuple(itertools.dropwhile(lambda size: size == 1, x.shape[:-_BROADCAST_DIMS])) for x in operands}) > 1:
        shapes = " and ".join(str(list(each.shape)) for each in operands)
        raise Refusal(f"the operands are {shapes}, but only the last 6 dims broadcast; make the others equal")
    tiled = dtype in BLOCK_FLOATS or any(each.layout is Layout.TILE for each in operands)
    result = TensorSpec(
        reduce(broadcast, (each.shape for each in operands)), dtype, Layout.TILE if tiled else Layout.ROW_MAJOR
    )
    result = result.replace(memory_config=_memory(memory, operands, result, grid))
    if destination is None:
        return result
    check_destination("output_tensor", destination, result)
    return destination


def any_size(*specs: TensorSpec) -> tuple[object, ...]:
    """What an elementwise program is built for. It learns its tensors' shapes only when it is launched."""
    return tuple((each.dtype, each.layout, each.memory_config) for each in specs)


def recut_rows(op: str, x: TensorSpec, result: TensorSpec) -> list[str]:
    """A hazard. The kernels copy page to page, and a page of a row-major tensor is as wide as its shards."""
    if Layout.TILE in (x.layout, result.layout):
        return []
    read, written = (
        min(shards.shape[1], matrix(each)[1]) if (shards := each.memory_config.shard_spec) else matrix(each)[1]
        for each in (x, result)
    )
    if read == written:
        return []
    return [
        f"{op} reads rows in parts of {read} values and writes them in parts of {written}, of which the chip makes "
        "garbage; here it does not. Use TILE_LAYOUT, or call to_memory_config by itself"
    ]


def _memory(
    asked: MemoryConfig | None, operands: Sequence[TensorSpec], result: TensorSpec, grid: CoreCoord | None
) -> MemoryConfig:
    if asked is not None and (asked.shard_spec or asked.nd_shard_spec or not asked.is_sharded()):
        return asked
    sharded = [each for each in operands if each.memory_config.is_sharded()]
    if asked is not None and not sharded:
        return asked if grid is None else _over_all_cores(asked, result, grid)
    alike = [each for each in sharded if asked is None or asked.memory_layout is each.memory_config.memory_layout]
    if not alike and sharded and len(operands) == 2:  # a binary op passes over the kind that it was asked for
        asked, alike = None, sharded
    if not alike:
        return asked or operands[0].memory_config
    model = alike[0]
    shards = model.memory_config.shard_spec
    if asked is not None and shards is not None:  # even of rows
        shards = ShardSpec(shards.grid, in_whole_tiles(shards.shape, result.tile), shards.orientation)
    memory = (asked or model.memory_config)._with_shards(shards)
    return memory if (matrix(model), model.layout) == (matrix(result), result.layout) else refit(memory, result)


def _over_all_cores(memory: MemoryConfig, result: TensorSpec, grid: CoreCoord) -> MemoryConfig:
    """The smallest shards that the grid allows, on only the cores that get one."""
    everywhere = ShardSpec(num_cores_to_corerangeset(grid.x * grid.y, grid, True), [1, 1], ShardOrientation.ROW_MAJOR)
    shape = (refit(memory._with_shards(everywhere), result).shard_spec or everywhere).shape
    down, across = (max(ceil_div(size, each), 1) for size, each in zip(matrix(result), shape, strict=True))
    used = CoreCoord(across, down) if memory.memory_layout is BLOCK else grid
    return memory._with_shards(
        ShardSpec(num_cores_to_corerangeset(down * across, used, True), shape, ShardOrientation.ROW_MAJOR)
    )
