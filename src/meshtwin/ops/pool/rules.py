"""A pool's cores, its result and its L1. See section 7 of docs/spec/convolution.md."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

from meshtwin.ops.sliding_window.rules.cores import Cores, check_scheme, common_divisor, fill, limits, spread
from meshtwin.ops.sliding_window.rules.strips import strips_of
from meshtwin.ops.sliding_window.rules.tensors import flat, halo_spec, in_shards, rows_of
from meshtwin.ops.sliding_window.rules.window import Margins, Window
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH, bank_bytes, matrix, room_for_buffers
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    Machine,
    Op2DSliceConfig,
    Refusal,
    TensorMemoryLayout,
    TensorSpec,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, TILE_BYTES, ceil_div, tiles, whole_tiles
from meshtwin.spec.enums import SliceTypeEnum
from meshtwin.spec.value import Record

_FACE = 16
_TILE = TILE_BYTES[DataType.BFLOAT16]


@dataclass(frozen=True, eq=False)
class Pool(Record):
    window: Window  # with the padding that `ceil_mode` adds
    channels: int
    is_average: bool
    dtype: DataType
    layout: Layout
    machine: Machine
    tables_in_dram: bool
    counted: Margins | None = None  # the padding that an average counts, if that is not all of it
    divisor: int | None = None
    returns_indices: bool = False

    @property
    def row_unit(self) -> int:
        return TILE_SIZE if self.layout is Layout.TILE else 1

    @property
    def index_dtype(self) -> DataType:
        return DataType.UINT16 if self.window.size[0] * self.window.size[1] < 1 << 16 else DataType.UINT32

    def is_large(self, across: int) -> bool:
        """Whether a window takes more than one reduction, with the channels on so many cores."""
        return self.window.taps > (_FACE if 0 < self.channels // across % TILE_SIZE <= _FACE else TILE_SIZE)


def with_ceiling(window: Window) -> Window:
    """With the padding for a last, partial window, unless that would start in the padding."""
    padding = []
    for dim, (before, after) in enumerate(window.padding):
        more = -(window.padded[dim] - window.reach[dim]) % window.stride[dim]
        starts_inside = window.padded[dim] + more - window.reach[dim] < window.size[dim] + before
        padding.append((before, after + more * starts_inside))
    return replace(window, padding=(padding[0], padding[1]))


def check_padding(window: Window) -> Window:
    (top, bottom), (left, _) = window.padding
    if max(top, bottom) > window.kernel[0] // 2 or left > window.kernel[1] // 2:
        raise Refusal(
            f"padding {[*window.padding[0], *window.padding[1]]} is more than half of kernel_size "
            f"{list(window.kernel)}; use less, or pad the image first"
        )
    return window.check()


def check_types(pool: Pool, x: TensorSpec) -> None:
    if x.dtype is not DataType.BFLOAT16 and x.dtype not in BLOCK_FLOATS:
        raise Refusal(f"input_tensor is {x.dtype}, and a pool takes only bfloat16 and block floats; use typecast")
    if pool.dtype is not DataType.BFLOAT16 and pool.dtype not in BLOCK_FLOATS:
        raise Refusal(f"dtype is {pool.dtype}, but a pool gives only bfloat16 and block floats; use one of those")
    if pool.returns_indices and pool.layout is not Layout.ROW_MAJOR:
        raise Refusal("return_indices needs output_layout=ROW_MAJOR_LAYOUT; leave output_layout out")


@dataclass(frozen=True, eq=False)
class Placing(Record):
    pool: Pool
    image: TensorSpec  # the input, where the pool takes it from
    halo: TensorSpec
    result: TensorSpec
    cores: Cores
    buffer_bytes: int


def _cores(pool: Pool, scheme: TensorMemoryLayout, given: Layout, is_automatic: bool) -> Cores:
    most_down, most_across = limits(scheme, pool.machine.grid)
    counts = [ceil_div(pool.channels, TILE_SIZE if Layout.TILE in (given, pool.layout) else _FACE)]
    if scheme is BLOCK:
        counts.append(ceil_div(pool.channels, TILE_SIZE if is_automatic or given is Layout.TILE else 8))
    down = spread(ceil_div(pool.window.output_pixels, pool.row_unit), most_down)
    return Cores.counted(scheme, down, common_divisor(most_across, *counts), pool.machine.grid)


def _table_bytes(pool: Pool, rows: int) -> int:
    """Of the reader's table, which has a word for its length and one for each row of the output that a core touches."""
    width, pixels = pool.window.output[1], pool.window.output_pixels
    touched = [(min(first + rows, pixels) - 1) // width - first // width + 1 for first in range(0, pixels, rows)]
    return fill(4 * (1 + max(touched)), pool.machine.chip.dram_alignment)


def _buffer_bytes(pool: Pool, cores: Cores, rows: int, table: int | None = None) -> int:
    """Of the circular buffers, for so many output pixels on each core. TTNN plans without knowing the `table`."""
    taps, width = pool.window.taps, ceil_div(pool.channels, cores.across * TILE_SIZE)
    at_once = 1 if pool.returns_indices else 4 if pool.is_average and pool.is_large(cores.across) else 8
    depth = taps if taps <= _FACE and not pool.returns_indices else TILE_SIZE
    size = 3 * _TILE + 4 * _TILE * tiles(min(width, at_once) * depth)
    varies = pool.is_average and pool.divisor is None and pool.counted is not None
    size += 2 * _TILE * varies + width * _TILE * (pool.layout is Layout.TILE)
    size += _TILE + (6 + 2 * pool.is_large(cores.across)) * TILE_BYTES[pool.index_dtype] if pool.returns_indices else 0
    return size + ((table or 6 * rows) + 6 * rows * varies) * pool.tables_in_dram


def _estimate(pool: Pool, cores: Cores) -> int:
    pixels, columns = pool.window.output_pixels, fill(pool.channels, cores.across * _FACE) // cores.across
    rows = pixels if cores.scheme is WIDTH else whole_tiles(ceil_div(pixels, cores.down))
    if pool.layout is Layout.TILE:
        result = rows * columns // TILE_SIZE**2 * TILE_BYTES[pool.dtype]
    else:
        result = rows * columns * (_TILE + TILE_BYTES[pool.index_dtype] * pool.returns_indices) // TILE_SIZE**2
    return _buffer_bytes(pool, cores, rows) + result


def _in_l1(pool: Pool, x: TensorSpec, scheme: TensorMemoryLayout | None) -> Placing:
    if x.memory_config.is_sharded():
        image, cores = x, Cores.of(x.memory_config)
        if scheme is not None or cores.is_turned:
            raise Refusal(
                "a sharded input_tensor must be in ROW_MAJOR orientation, and takes no applied_shard_scheme; got "
                f"{cores.orientation} and {scheme}"
            )
    else:
        if scheme is None:
            choices = (_cores(pool, each, x.layout, is_automatic=True) for each in (HEIGHT, WIDTH, BLOCK))
            cores = min(choices, key=lambda each: _estimate(pool, each))
        else:
            cores = _cores(pool, check_scheme("applied_shard_scheme", scheme), x.layout, is_automatic=False)
        if cores.scheme is WIDTH and matrix(x)[0] != matrix(flat(x))[0]:
            raise Refusal(
                f"input_tensor is {list(x.shape)} in tiles with padding rows, which TTNN cannot shard by width; "
                "reshape it to [1, 1, N * H * W, C], or set another applied_shard_scheme"
            )
        height, width = (TILE_SIZE, TILE_SIZE) if x.layout is Layout.TILE else (1, 8)
        shard = fill(ceil_div(rows_of(x), cores.down), height), fill(ceil_div(x.shape[-1], cores.across), width)
        image = in_shards(flat(x), cores.holding(*shard))
    rows, own = (
        fill(ceil_div(pool.window.output_pixels, cores.down), pool.row_unit),
        ceil_div(pool.channels, cores.across),
    )
    takes_tiles = pool.layout is Layout.TILE or (own > _FACE and 0 < own % TILE_SIZE < _FACE)
    result = TensorSpec((1, 1, pool.window.output_pixels, pool.channels), pool.dtype, pool.layout)
    result = in_shards(result, cores.holding(rows, fill(own, TILE_SIZE if takes_tiles else _FACE)))
    buffers = _buffer_bytes(pool, cores, rows, _table_bytes(pool, rows))
    return Placing(pool, image, halo_spec(image, pool.window, rows), result, cores, buffers)


def takes_strips(pool: Pool, x: TensorSpec, slices: Op2DSliceConfig | None) -> bool:
    """Whether it may."""
    is_whole = slices is not None and (slices.slice_type is SliceTypeEnum.L1Full or slices.num_slices == 1)
    return x.memory_config.buffer_type is BufferType.DRAM and not is_whole and not pool.returns_indices


@lru_cache(maxsize=4096)
def placing(
    pool: Pool, x: TensorSpec, scheme: TensorMemoryLayout | None, slices: Op2DSliceConfig | None, free_l1: int | None
) -> Placing:
    """With `free_l1`, it takes strips if the whole does not fit that."""
    check_types(pool, x)

    def in_l1(strip: Window) -> Placing:
        return _in_l1(replace(pool, window=strip), x.replace(shape=(1, 1, strip.input_pixels, pool.channels)), scheme)

    def need(strip: Window, _: bool) -> int:
        each = in_l1(strip)
        image, halo, result = (bank_bytes(spec, pool.machine) for spec in (each.image, each.halo, each.result))
        rows = fill(ceil_div(strip.output_pixels, each.cores.down), pool.row_unit)
        return halo + max(
            image, _buffer_bytes(each.pool, each.cores, rows) + 2 * result
        )  # TTNN counts the result twice

    if free_l1 is None or len(strips := strips_of(pool.window, slices, pool.layout, need, free_l1)) == 1:
        return _in_l1(pool, x, scheme)
    if any(
        size < reach
        for each in strips
        for size, reach, whole in zip(each.size, each.reach, pool.window.size, strict=True)
        if size != whole
    ):
        raise Refusal(
            f"a strip of the image would be thinner than kernel_size {list(pool.window.kernel)}; ask for fewer slices, "
            "or deallocate L1 tensors"
        )
    result = TensorSpec((pool.window.batch, *pool.window.output, pool.channels), pool.dtype, pool.layout)
    largest = max(need(each, False) - bank_bytes(in_l1(each).result, pool.machine) for each in strips)
    return Placing(pool, x, halo_spec(x, pool.window, None), result, in_l1(strips[0]).cores, largest)


def overflow(placed: Placing, lowest_tensor: int) -> Refusal:
    return Refusal(
        f"the pool needs {placed.buffer_bytes:,} more bytes of L1 on each core, but "
        f"{room_for_buffers(placed.pool.machine.chip, lowest_tensor)}; deallocate L1 tensors, or use more slices"
    )
