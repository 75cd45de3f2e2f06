"""How a pass reaches its arrays, its tables and other lanes. Words are `[segment, lane]`, and indices have 64 bits."""

from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import Block
from meshtwin.backends.cuda.formats import load, store

Array: TypeAlias = tl.tuple  # an integer for each of these:
ARRAY_FIELDS = "address", "panels", "rows", "slot_stride", "panel_stride", "row_stride"
Columns: TypeAlias = (
    tl.tuple
)  # their segments in row 0, their lanes there, whether they exist; the rows and their stride


@triton.jit
def columns_at(array: Array, slot: Block, column: Block) -> Columns:
    """The part of an address that the loads of several rows can share."""
    address, panels, rows, slot_stride, panel_stride, row_stride = array
    column = tl.broadcast_to(column, (slot.shape[0], 32))
    start = address.to(tl.int64).to(tl.pointer_type(tl.uint8)) + slot.to(tl.int64) * slot_stride
    inside = (slot >= 0) & (column >= 0) & (column >> 5 < panels)
    return start + (column >> 5) * panel_stride, column.to(tl.int32) & 31, inside, rows, row_stride


@triton.jit
def wrapped(row: Block, column: Block, pitch: Block) -> tuple[Block, Block]:
    """Triton's division goes towards zero, and this one down."""
    down = column // pitch - (column % pitch < 0).to(tl.int64)
    return row + down, column - down * pitch


@triton.jit
def _in_row(columns: Columns, row: Block) -> tuple[Block, Block, Block]:
    """The segments, the lanes, and whether they exist."""
    segment, lane, inside, rows, stride = columns
    row = tl.broadcast_to(row, lane.shape)
    return segment + row * stride, lane, inside & (row >= 0) & (row < rows)


@triton.jit
def load_row(columns: Columns, row: Block, FORMAT: tl.constexpr) -> Block:
    segment, lane, inside = _in_row(columns, row)
    return tl.where(inside, load(segment, lane, FORMAT, inside), 0)


@triton.jit
def store_row(columns: Columns, row: Block, x: Block, real: Block, FORMAT: tl.constexpr) -> None:
    segment, lane, inside = _in_row(columns, row)
    tl.debug_barrier()  # in place, no thread may write a segment that another has yet to read
    store(segment, lane, x, real & inside, FORMAT, False)


@triton.jit
def copy_segments(
    out: Array, source: Array, picks: Block, count: Block, first_block: Block, FORMAT: tl.constexpr, RUN: tl.constexpr
) -> None:
    """In 16-bit words, by which every format's segments are aligned."""
    unit = (tl.program_id(0).to(tl.int64) + first_block) * RUN + tl.arange(0, RUN)[:, None]
    row, panel, slot = unit % out[2], unit // out[2] % out[1], unit // out[2] // out[1]
    word, pick = tl.arange(0, 64)[None, :], tl.load(picks + tl.minimum(slot, count - 1)).to(tl.int64)
    real = (slot < count) & (word < FORMAT.segment_bytes // 2)
    origin = (source[0] + pick * source[3] + panel * source[4] + row * source[5]).to(tl.pointer_type(tl.int16))
    target = (out[0] + slot * out[3] + panel * out[4] + row * out[5]).to(tl.pointer_type(tl.int16))
    tl.store(target + word, tl.load(origin + word, real & (pick >= 0), 0), real)


@triton.jit
def first_lane(x: Block) -> Block:
    return tl.sum(tl.where(tl.arange(0, 32)[None, :] == 0, x, 0), 1, keep_dims=True)


@triton.jit
def look_up(index: Block, address: Block, size: Block) -> Block:
    return tl.load(address.to(tl.pointer_type(tl.int32)) + (index & (size - 1).to(tl.int32)))


@triton.jit
def swap(x: Block, BIT: tl.constexpr) -> Block:
    return tl.gather(x, tl.broadcast_to(tl.arange(0, 32)[None, :] ^ BIT, x.shape), 1)
