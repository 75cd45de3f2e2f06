"""Where the result of a move lies, when the caller does not give its shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from meshtwin.ops.data_movement.rules import nd_shards as nd_rules
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK, is_ragged, matrices, row_bytes
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH, check_shards, matrix, nd_shards, refit
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    L1_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    Chip,
    CoreCoord,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import num_cores_to_corerangeset, rectangle
from meshtwin.spec.dtypes import ceil_div, whole_tiles
from meshtwin.spec.memory import ND

_RECOMMENDED_ROW_BYTES = 64  # what TTNN makes the rows of its own BLOCK shards a multiple of
_ROWS_AND_COLUMNS, _HEADS_AND_ROWS = (-2, -1), (-3, -2)
# The orders of the last three dims that TTNN reaches by transposing, if the input is sharded.
_TRANSPOSITIONS: dict[tuple[int, ...], list[tuple[int, int]]] = {
    (0, 1, 3, 2): [_ROWS_AND_COLUMNS],
    (0, 2, 1, 3): [_HEADS_AND_ROWS],
    (0, 2, 3, 1): [_HEADS_AND_ROWS, _ROWS_AND_COLUMNS],
    (0, 3, 1, 2): [_ROWS_AND_COLUMNS, _HEADS_AND_ROWS],
    (0, 3, 2, 1): [_ROWS_AND_COLUMNS, _HEADS_AND_ROWS, _ROWS_AND_COLUMNS],
}


def _resized(memory: MemoryConfig, shape: Sequence[int]) -> MemoryConfig:
    shards = memory.shard_spec
    return memory._with_shards(shards and ShardSpec(shards.grid, shape, shards.orientation))


def _scaled(x: TensorSpec, down: Fraction, across: Fraction) -> MemoryConfig | None:
    """`x`'s config, with larger or smaller shards. None unless they come out as whole tiles, or elements of rows."""
    if (shards := x.memory_config.shard_spec) is None:
        return None
    shape, unit = (shards.shape[0] * down, shards.shape[1] * across), TILE_SIZE if x.layout is Layout.TILE else 1
    return None if any(size % unit or not size for size in shape) else _resized(x.memory_config, [*map(int, shape)])


def _in_proportion(x: TensorSpec, result: TensorSpec) -> MemoryConfig | None:
    return _scaled(x, *(Fraction(new, max(old, 1)) for new, old in zip(matrix(result), matrix(x), strict=True)))


def fresh(x: TensorSpec, memory: MemoryConfig, result: TensorSpec, grid: CoreCoord) -> MemoryConfig:
    """Shards of `memory`'s kind and `x`'s orientation, on as much of the grid as they need."""
    if memory.memory_layout is ND:  # TTNN chooses no such shards
        return MemoryConfig(buffer_type=memory.buffer_type)
    kind, sizes, own = memory.memory_layout, [max(size, 1) for size in matrix(result)], x.memory_config.shard_spec
    orientation = own.orientation if own else ShardOrientation.ROW_MAJOR
    order = 1 if orientation is ShardOrientation.ROW_MAJOR else -1
    cores = {HEIGHT: (grid.x * grid.y, 1), WIDTH: (1, grid.x * grid.y), BLOCK: (grid.y, grid.x)[::order]}[kind]
    shape = [
        whole_tiles(ceil_div(size, count)) if count > 1 else size for size, count in zip(sizes, cores, strict=True)
    ]
    down, across = map(ceil_div, sizes, shape)
    if kind is BLOCK:
        used = rectangle(across, down) if order == 1 else rectangle(down, across)
    else:
        used = num_cores_to_corerangeset(down * across, grid, row_wise=order == 1)
    return memory._with_shards(ShardSpec(used, shape, orientation))


def settled(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig | None:
    """The result's memory, or None if it is to be sharded as `x` is, by the op's own rule."""
    memory = asked or x.memory_config._with_shards(None)
    if memory.shard_spec is not None or not memory.is_sharded() or (asked and nd_shards(asked)):
        return memory
    return None if memory == x.memory_config._with_shards(None) else fresh(x, memory, result, grid)


def of_slice(x: TensorSpec, result: TensorSpec, whole_tiles: bool) -> MemoryConfig:
    """By way of rows the shards are not rounded, so they seldom suit the tiles that the result is made of."""
    if len(x.shape) < 2:
        return x.memory_config
    return refit(x.memory_config, result if whole_tiles else result.replace(layout=Layout.ROW_MAJOR))


def check_sliced_rows(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None) -> None:
    """For tiles that are sliced by way of rows. Those lie where the result was `asked` to."""
    check_shards(
        x.replace(dtype=result.dtype, layout=Layout.ROW_MAJOR).replace(memory_config=in_rows(x, asked)),
        "the config of the input's rows",
    )
    shards, (height, width) = result.memory_config.shard_spec, matrix(result.replace(layout=Layout.ROW_MAJOR))
    if shards and len(x.shape) == 1:
        raise Refusal(f"a part of the tiled vector {list(x.shape)} cannot be sharded; ask for an interleaved result")
    if shards and result.memory_config.memory_layout is HEIGHT and width and height * shards.shape[1] % width:
        raise Refusal(
            f"this slice starts inside a tile, so TTNN cuts rows of {width}, which do not fill {result.memory_config}; "
            "ask for an interleaved result"
        )


def of_split(x: TensorSpec, dim: int, sizes: Sequence[int]) -> MemoryConfig:
    """For a sharded `x`. TTNN takes the padding of a tiled vector for the dim."""
    share, whole = Fraction(1, len(sizes)), Fraction(1)
    if len(set(sizes)) > 1 or x.padded_shape[dim] % len(sizes):
        return DRAM_MEMORY_CONFIG
    is_width = dim == len(x.padded_shape) - 1
    return (_scaled(x, whole, share) if is_width else _scaled(x, share, whole)) or DRAM_MEMORY_CONFIG


def joins_in_shards(first: TensorSpec, dim: int, asked: MemoryConfig) -> bool:
    """Otherwise `concat` interleaves its tensors first. `dim` is counted from the end."""
    own = first.memory_config
    return own.is_sharded() and (asked.is_sharded() or own.buffer_type is BufferType.DRAM or _grows_along(own, dim))


def _grows_along(memory: MemoryConfig, dim: int) -> bool:
    return memory.memory_layout in {-1: (HEIGHT, BLOCK), -2: (WIDTH, BLOCK)}.get(dim, ())


def of_concat(
    parts: Sequence[TensorSpec], result: TensorSpec, dim: int, asked: MemoryConfig, chip: Chip
) -> MemoryConfig:
    """`parts` are in the layout in which they are joined, and `dim` is counted from the end."""
    own = parts[0].memory_config
    if dim == -1 and own.shard_spec and parts[0].layout is Layout.ROW_MAJOR:
        _check_joined_rows(parts, asked, chip)
    if own.is_sharded() and not joins_in_shards(parts[0], dim, asked):
        return asked
    places = [
        (x.memory_layout, x.shard_spec and (x.shard_spec.grid, x.shard_spec.orientation))
        for x in (each.memory_config for each in parts)
    ]
    for index, place in enumerate(places):
        if place != places[0]:
            raise Refusal(
                f"tensors[{index}] is in {parts[index].memory_config} and tensors[0] in {own}; "
                "have all of them interleaved, or all sharded in one way on the same cores"
            )
    if not (own.is_sharded() and asked.is_sharded()):
        return asked
    if own.buffer_type is asked.buffer_type is BufferType.L1 and not _grows_along(own, dim):
        raise Refusal(
            f"{own.memory_layout.name} tensors cannot be joined into shards along dim {dim + len(result.shape)}: the "
            "last dim needs HEIGHT or BLOCK shards, and the one before it WIDTH or BLOCK. Ask for an interleaved result"
        )
    return asked if asked.shard_spec else refit(asked._with_shards(own.shard_spec), result)


def _check_joined_rows(parts: Sequence[TensorSpec], asked: MemoryConfig, chip: Chip) -> None:
    """Sharded rows, end to end. TTNN transposes them if a shard is not aligned; otherwise its kernels ask for more."""
    own, dtype = parts[0].memory_config, parts[0].dtype
    shards = [each.memory_config.shard_spec for each in parts]
    if own.buffer_type is BufferType.DRAM or any(
        x and row_bytes(x.shape[1], dtype) % chip.l1_alignment for x in shards
    ):
        return
    once_interleaved = chip.dram_alignment if asked.buffer_type is BufferType.DRAM else chip.l1_alignment
    unit = {HEIGHT: 2 * chip.l1_alignment, BLOCK: chip.l1_alignment, WIDTH: once_interleaved}[own.memory_layout]
    widths = [each.shape[-1] for each in parts]
    if any(row_bytes(width, dtype) % unit for width in (widths[:-1] if own.memory_layout is BLOCK else widths)):
        raise Refusal(
            f"these {own.memory_layout.name} tensors are joined along the last dim only if each row is a multiple of "
            f"{unit} bytes, and theirs have {widths} elements; interleave them first"
        )


def of_pad(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None, chip: Chip) -> MemoryConfig:
    """For rows, or new tiles. HEIGHT shards that grow wider stay on their cores, whatever is asked."""
    memory, shards = asked or x.memory_config, x.memory_config.shard_spec
    (height, width), rows = matrix(result), math.prod(x.shape[:-1])
    if shards and x.memory_config.memory_layout is HEIGHT and memory.is_sharded() and x.shape[-1] != width:
        if rows != matrix(x)[0]:
            raise Refusal(f"HEIGHT shards of {list(x.shape)} can grow wider only in whole tiles; interleave them first")
        widened, whole = (
            MemoryConfig(
                HEIGHT,
                BufferType.L1,
                ShardSpec(shards.grid, (ceil_div(each, shards.num_cores()), width), ShardOrientation.ROW_MAJOR),
            )
            for each in (rows, height)
        )
        check_shards(x.replace(shape=[*x.shape[:-1], width], memory_config=widened), "the widened input's config")
        memory = widened if rows == height else asked or whole
    for each in (x, result.replace(memory_config=memory)):
        check_aligned("pad", each, chip)
    return memory


def check_aligned(op: str, x: TensorSpec, chip: Chip) -> None:
    shards = x.memory_config.shard_spec
    if shards and x.layout is Layout.ROW_MAJOR and row_bytes(shards.shape[1], x.dtype) % chip.l1_alignment:
        raise Refusal(
            f"{op} needs shards whose rows are a multiple of {chip.l1_alignment} bytes, and would have {x}; "
            "interleave the tensor first"
        )


def staged(x: TensorSpec) -> TensorSpec:
    """Rows that are cut into columns, and fill no whole tiles, are interleaved before their dims are moved."""
    is_cut = x.layout is Layout.ROW_MAJOR and x.memory_config.memory_layout in (WIDTH, BLOCK)
    is_irregular = len(x.shape) > 1 and is_ragged(x.replace(layout=Layout.TILE))
    return x.replace(memory_config=L1_MEMORY_CONFIG) if is_cut and is_irregular else x


def of_permute(x: TensorSpec, order: Sequence[int], asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig:
    if asked is None and (nd := nd_shards(x.memory_config)):
        return nd_rules.permuted(x, nd, order)
    x, spare = staged(x), KERNEL_RANK - len(order)
    swaps = _TRANSPOSITIONS.get((*range(spare), *(dim + spare for dim in order)))
    if swaps is None or not x.memory_config.is_sharded():
        return _following(x, x.replace(shape=[x.shape[dim] for dim in order]), asked, grid)
    x = x.replace(shape=[*[1] * spare, *x.shape])
    for swap in swaps[:-1]:
        x = _swapped(x, swap).replace(memory_config=of_transpose(x, swap, None, grid))
    return of_transpose(x, swaps[-1], asked, grid)


def of_transpose(x: TensorSpec, swap: tuple[int, int], asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig:
    """`swap` is in order, and counted from the end."""
    if asked is None and (nd := nd_shards(x.memory_config)):
        order = [*range(len(x.shape))]
        order[swap[0]], order[swap[1]] = order[swap[1]], order[swap[0]]
        return nd_rules.permuted(x, nd, order)
    x = staged(x)
    if swap == (-3, -1):
        return of_permute(x.replace(shape=(1, *x.shape)[-KERNEL_RANK:]), (0, 3, 2, 1), asked, grid)
    shards, result = x.memory_config.shard_spec, _swapped(x, swap)
    if asked is None and x.padded_shape[swap[0]] == x.padded_shape[swap[1]] == 1:
        return x.memory_config
    if asked or not shards or swap not in (_ROWS_AND_COLUMNS, _HEADS_AND_ROWS) or not _transposes_in_place(x, shards):
        return _following(x, result, asked, grid)
    if swap == _ROWS_AND_COLUMNS and matrix(x) == (x.padded_shape[-2], shards.shape[1]):
        return MemoryConfig(WIDTH, BufferType.L1, ShardSpec(shards.grid, shards.shape[::-1], shards.orientation))
    return _in_proportion(x, result) or L1_MEMORY_CONFIG


def _swapped(x: TensorSpec, swap: tuple[int, int]) -> TensorSpec:
    shape, (one, other) = list(x.shape), swap
    shape[one], shape[other] = shape[other], shape[one]
    return x.replace(shape=shape)


def _transposes_in_place(x: TensorSpec, shards: ShardSpec) -> bool:
    """Whether each core can work on its own shard."""
    is_even = not any(map(int.__mod__, matrix(x), shards.shape)) and math.prod(shards.shape) % TILE_SIZE**2 == 0
    return is_even and x.memory_config.buffer_type is BufferType.L1 and x.memory_config.memory_layout is not BLOCK


def _following(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None, grid: CoreCoord) -> MemoryConfig:
    return settled(x, result, asked, grid) or _in_proportion(x, result) or fresh(x, x.memory_config, result, grid)


def in_rows(x: TensorSpec, asked: MemoryConfig | None = None, unpads: bool = False) -> MemoryConfig:
    """Where tiles lie once they are rows. With tile padding, or `unpads`, TTNN chooses the shards' size itself."""
    own, memory = x.memory_config, asked or x.memory_config
    if (shards := own.shard_spec) is None or not (unpads or is_ragged(x)):
        return memory
    rows = x.replace(dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
    kind, wanted, (height, width) = own.memory_layout, memory.memory_layout, matrix(rows)
    if matrices(x) > 1 and (kind is BLOCK or (kind is WIDTH and wanted is not WIDTH)):
        raise Refusal(
            f"{list(x.shape)} must become rows here, and TTNN takes the tile padding out of {kind.name} shards only "
            f"for one matrix{', or into WIDTH shards' * (kind is WIDTH)}; interleave the tensor first"
        )
    if wanted is not kind:
        if memory.is_sharded() and HEIGHT in (kind, wanted):
            raise Refusal(f"tiles with padding in {own} cannot become rows in {memory}; interleave one of the two")
        return memory
    if kind is WIDTH:
        return _resized(own, (max(height, 1), shards.shape[1]))
    if len(x.shape) < 2:
        raise Refusal(f"the vector {list(x.shape)} cannot become rows in {kind.name} shards; interleave it first")
    fitted = refit(own, rows).shard_spec or shards
    if kind is BLOCK:
        return _resized(own, [*map(whole_tiles, fitted.shape)])
    each = shards.shape[0] // max(x.padded_shape[-2], 1)
    return _resized(own, (each * x.shape[-2] if each > 1 else whole_tiles(fitted.shape[0]), max(width, 1)))


def of_tilize(x: TensorSpec, asked: MemoryConfig, padded_shape: Sequence[int]) -> MemoryConfig:
    """WIDTH shards in L1 that only grow higher stay on their cores, whatever shards are asked for."""
    stays = all((each.memory_layout, each.buffer_type) == (WIDTH, BufferType.L1) for each in (x.memory_config, asked))
    shards, others = x.memory_config.shard_spec, [(*each[:-2], each[-1]) for each in (x.padded_shape, padded_shape)]
    if not (stays and shards and others[0] == others[1]):
        return asked
    return _resized(x.memory_config, (math.prod(padded_shape[:-1]), shards.shape[1]))


def of_reshape(x: TensorSpec, result: TensorSpec, asked: MemoryConfig | None) -> MemoryConfig:
    """For one that copies."""
    memory, shards = asked or x.memory_config, x.memory_config.shard_spec
    if nd := nd_shards(memory):
        return nd_rules.reshaped(x, nd, result) if memory == x.memory_config else memory
    if not memory.is_sharded() or (memory.shard_spec is not None and memory != x.memory_config):
        return memory
    if shards is None:
        raise Refusal(
            f"memory_config is {memory}, which has no shard spec, and the input has no shards whose cores it could "
            "take; make the config with create_sharded_memory_config"
        )
    box, interleaved = shards.grid.bounding_box(), MemoryConfig(buffer_type=memory.buffer_type)
    if box.grid_size().x * box.grid_size().y != shards.num_cores():
        return interleaved
    if memory.memory_layout is not BLOCK:
        fitted = refit(memory._with_shards(shards), result).shard_spec or shards
        kind = WIDTH if fitted.shape[0] >= matrix(result)[0] else HEIGHT  # even if it is one shard among many cores
        return MemoryConfig(kind, memory.buffer_type, fitted)
    units = (TILE_SIZE,) * 2 if result.layout is Layout.TILE else (1, _RECOMMENDED_ROW_BYTES // row_bytes(1, x.dtype))
    order = 1 if shards.orientation is ShardOrientation.ROW_MAJOR else -1
    columns, rows = (
        next((count for count in range(most, 0, -1) if size % (count * unit) == 0), 0)
        for most, size, unit in zip(box.grid_size()._xy, matrix(result)[::-order], units[::-order], strict=True)
    )
    if not columns * rows:
        return interleaved
    cores = ShardSpec(rectangle(columns, rows, (box.start.x, box.start.y)), shards.shape, shards.orientation)
    return refit(memory._with_shards(cores), result)
