"""Reading values from each format, and rounding them into it. A block's last dim runs over whole segments."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    BIAS,
    Block,
    as_bits,
    exponent_of,
    fit,
    round_away,
    significand_of,
    with_sign_of,
)
from meshtwin.backends.formats import PANEL, Format, Packed, as_torch


@dataclass(frozen=True)
class Traits:
    """What a kernel knows of a format when it is compiled. F32 and INTEGER have the same, and so share kernels."""

    segment_bytes: int
    value_bits: int  # that each value takes, with its sign
    block_bits: int  # of a magnitude beside a shared exponent; 0 without one


@cache
def traits_of(format: Format) -> Traits:
    value_bits = format.block_bits + 1 if format.block_bits else format.segment_bytes * 8 // PANEL
    return Traits(format.segment_bytes, value_bits, format.block_bits)


class Buffer(NamedTuple):
    """A packed array as a kernel's argument."""

    data: Block
    slot_stride: Block
    panel_stride: Block
    row_stride: Block


def buffer_of(packed: Packed) -> Buffer:
    tensor = as_torch(packed)
    return Buffer(tensor, *tensor.stride()[:3])


@triton.jit
def segments_at(packed: Buffer, slot: Block, panel: Block, row: Block) -> Block:
    start = packed.data + slot.to(tl.int64) * packed.slot_stride
    return start + panel.to(tl.int64) * packed.panel_stride + row.to(tl.int64) * packed.row_stride


@triton.jit
def words_of(segment: Block) -> Block:
    return segment.to(tl.pointer_type(tl.int32))


@triton.jit
def block_value(q: Block, exponent: Block, BITS: tl.constexpr) -> Block:
    return tl.where(q == 0, 0, as_bits(q.to(tl.float32)) + ((exponent - (BIAS + BITS - 1)) << 23))


@triton.jit
def load_block(segment: Block, column: Block, FORMAT: tl.constexpr, mask: Block = None) -> tuple[Block, Block]:
    """The signed integers of these columns, and their biased exponents."""
    signed = segment.to(tl.pointer_type(tl.int8))
    if FORMAT.value_bits == 8:
        q = tl.load(signed + column, mask).to(tl.int32)
    else:
        q = (tl.load(signed + (column & 15), mask).to(tl.int32) << (28 - (column >> 4) * 4)) >> 28
    return q, tl.load(segment + (FORMAT.segment_bytes - 2) + (column >> 4), mask).to(tl.int32)


@triton.jit
def load(segment: Block, column: Block, FORMAT: tl.constexpr, mask: Block = None) -> Block:
    """The bits of these columns. What `mask` leaves out is not read, and may come out as anything."""
    if FORMAT.block_bits:
        q, exponent = load_block(segment, column, FORMAT, mask)
        x = block_value(q, exponent, FORMAT.block_bits)
    elif FORMAT.value_bits == 16:
        x = tl.load(segment.to(tl.pointer_type(tl.int16)) + column, mask).to(tl.int32) << 16
    else:
        x = tl.load(words_of(segment) + column, mask)
    return x


@triton.jit
def to_blocks(x: Block, BITS: tl.constexpr, ON_HOST: tl.constexpr) -> tuple[Block, Block]:
    """Each value's signed integer, and the exponent of its block."""
    exponents = tl.reshape(exponent_of(x), (x.numel // 16, 16))
    top = tl.reshape(tl.broadcast_to(tl.max(exponents, 1, keep_dims=True), exponents.shape), x.shape)
    aligned = significand_of(x, 24) >> tl.minimum(top - exponent_of(x), 31)
    if ON_HOST:
        nearest_even = (aligned + ((1 << (23 - BITS)) - 1) + ((aligned >> (24 - BITS)) & 1)) >> (24 - BITS)
        q = tl.minimum(nearest_even, (1 << BITS) - 1)
    else:  # the device always rounds to 7 bits, and chops those to 3
        q = tl.minimum((aligned + (1 << 16)) >> 17, 127) >> (7 - BITS)
    return with_sign_of(x, q), top


@triton.jit
def store(segment: Block, column: Block, x: Block, mask: Block, FORMAT: tl.constexpr, ON_HOST: tl.constexpr) -> None:
    """Write values that are rounded already, but for a block format's shared exponents."""
    if FORMAT.block_bits:
        q, top = to_blocks(x, FORMAT.block_bits, ON_HOST)
        if FORMAT.value_bits == 4:
            nibbles = tl.reshape((q & 15) << ((column >> 4) * 4), (x.numel // 32, 2, 16))
            q = tl.reshape(tl.broadcast_to(tl.sum(nibbles, 1, keep_dims=True), nibbles.shape), x.shape)
        tl.store(segment + column, q.to(tl.uint8), mask & (column < FORMAT.segment_bytes - 2))
        tl.store(segment + (FORMAT.segment_bytes - 2) + (column >> 4), top.to(tl.uint8), mask & ((column & 15) == 0))
    elif FORMAT.value_bits == 16:
        tl.store(segment.to(tl.pointer_type(tl.int16)) + column, (x >> 16).to(tl.int16), mask)
    else:
        tl.store(words_of(segment) + column, x, mask)


@triton.jit
def packer_round(x: Block, BITS: tl.constexpr) -> Block:
    return round_away(fit(x), BITS)


@triton.jit
def share(x: Block, BITS: tl.constexpr) -> Block:
    q, top = to_blocks(x, BITS, False)
    return block_value(q, top, BITS)


@triton.jit
def packer_input(x: Block, FORMAT: tl.constexpr) -> Block:
    """The packer's rounding of single values, which for a block format precedes that of the block."""
    if FORMAT.value_bits < 32:
        x = packer_round(x, 7 if FORMAT.block_bits else 8)
    return x


@triton.jit
def repacked(x: Block, FORMAT: tl.constexpr) -> Block:
    """What is read back after the packer."""
    x = packer_input(x, FORMAT)
    if FORMAT.block_bits:
        x = share(x, FORMAT.block_bits)
    return x
