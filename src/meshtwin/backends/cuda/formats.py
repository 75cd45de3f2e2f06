"""Reading values from each format, and rounding them into it. A block's last dim runs over whole segments."""

from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    BIAS,
    EXPONENT,
    MAGNITUDE,
    Block,
    as_bits,
    chop,
    exponent_of,
    fit,
    round_away,
    round_even_to_bf16,
    significand_of,
    with_sign_of,
)
from meshtwin.backends.protocol import Format, Rounding

F32, BF16, BF8, BF4 = (tl.constexpr(int(each)) for each in Format)
HOST, HOST_VIA_BF16, HOST_THEN_FIT, PACK, TYPECAST, MOVE = (tl.constexpr(int(each)) for each in Rounding)

# A packed buffer is passed as a tuple: its bytes, and the strides of its slots, panels and rows.
Buffer: TypeAlias = tl.tuple


@triton.jit
def segments_at(packed: Buffer, slot: Block, panel: Block, row: Block) -> Block:
    return packed[0] + slot.to(tl.int64) * packed[1] + panel.to(tl.int64) * packed[2] + row.to(tl.int64) * packed[3]


@triton.jit
def block_value(q: Block, exponent: Block, FORMAT: tl.constexpr) -> Block:
    return tl.where(q == 0, 0, as_bits(q.to(tl.float32)) + ((exponent - (BIAS + (6 if FORMAT == BF8 else 2))) << 23))


@triton.jit
def load_block(segment: Block, column: Block, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    """The signed integers of these columns, and their biased exponents."""
    signed = segment.to(tl.pointer_type(tl.int8))
    if FORMAT == BF8:
        q = tl.load(signed + column).to(tl.int32)
    else:
        q = (tl.load(signed + (column & 15)).to(tl.int32) << (28 - (column >> 4) * 4)) >> 28
    return q, tl.load(segment + (FORMAT - 2) + (column >> 4)).to(tl.int32)


@triton.jit
def load(segment: Block, column: Block, FORMAT: tl.constexpr) -> Block:
    """The bits of these columns. Every address must exist, so callers clamp their indices."""
    if FORMAT == F32:
        x = tl.load(segment.to(tl.pointer_type(tl.int32)) + column)
    elif FORMAT == BF16:
        x = tl.load(segment.to(tl.pointer_type(tl.int16)) + column).to(tl.int32) << 16
    else:
        q, exponent = load_block(segment, column, FORMAT)
        x = block_value(q, exponent, FORMAT)
    return x


@triton.jit
def to_blocks(x: Block, FORMAT: tl.constexpr, ON_HOST: tl.constexpr) -> tuple[Block, Block]:
    """Each value's signed integer, and the exponent of its block."""
    exponents = tl.reshape(exponent_of(x), (x.numel // 16, 16))
    top = tl.reshape(tl.broadcast_to(tl.max(exponents, 1, keep_dims=True), exponents.shape), x.shape)
    aligned = significand_of(x, 24) >> tl.minimum(top - exponent_of(x), 31)
    BITS: tl.constexpr = 7 if FORMAT == BF8 else 3
    if ON_HOST:
        nearest_even = (aligned + ((1 << (23 - BITS)) - 1) + ((aligned >> (24 - BITS)) & 1)) >> (24 - BITS)
        q = tl.minimum(nearest_even, (1 << BITS) - 1)
    else:  # the device always rounds to 7 bits, and chops those to 3
        q = tl.minimum((aligned + (1 << 16)) >> 17, 127) >> (7 - BITS)
    return with_sign_of(x, q), top


@triton.jit
def store(segment: Block, column: Block, x: Block, mask: Block, FORMAT: tl.constexpr, ON_HOST: tl.constexpr) -> None:
    """Write values that are rounded already, but for a block format's shared exponents."""
    if FORMAT == F32:
        tl.store(segment.to(tl.pointer_type(tl.int32)) + column, x, mask)
    elif FORMAT == BF16:
        tl.store(segment.to(tl.pointer_type(tl.int16)) + column, (x >> 16).to(tl.int16), mask)
    else:
        q, top = to_blocks(x, FORMAT, ON_HOST)
        if FORMAT == BF4:
            nibbles = tl.reshape((q & 15) << ((column >> 4) * 4), (x.numel // 32, 2, 16))
            q = tl.reshape(tl.broadcast_to(tl.sum(nibbles, 1, keep_dims=True), nibbles.shape), x.shape)
        tl.store(segment + column, q.to(tl.uint8), mask & (column < FORMAT - 2))
        tl.store(segment + (FORMAT - 2) + (column >> 4), top.to(tl.uint8), mask & ((column & 15) == 0))


@triton.jit
def packer_input(x: Block, FORMAT: tl.constexpr) -> Block:
    """The packer's rounding of single values, which for a block format precedes that of the block."""
    if FORMAT != F32:
        x = round_away(fit(x), 8 if FORMAT == BF16 else 7)
    return x


@triton.jit
def repacked(x: Block, FORMAT: tl.constexpr) -> Block:
    """What is read back after the packer."""
    x = packer_input(x, FORMAT)
    if FORMAT < BF16:
        q, top = to_blocks(x, FORMAT, False)
        x = block_value(q, top, FORMAT)
    return x


@triton.jit
def round_into(
    segment: Block,
    column: Block,
    x: Block,
    mask: Block,
    FORMAT: tl.constexpr,
    FROM: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """Write `x`, read from the format FROM, by one of the routes."""
    if FORMAT != F32:
        if ROUNDING < PACK:
            if FROM == F32 and (FORMAT == BF16 or ROUNDING == HOST_VIA_BF16):
                x = tl.where((x & MAGNITUDE) > EXPONENT, 0x7FC00000, round_even_to_bf16(x))
            if FORMAT == BF16 and ROUNDING == HOST_THEN_FIT:
                x = fit(x)
        elif ROUNDING == TYPECAST and FORMAT == BF8:
            x = chop(x, 8) if FROM == F32 else fit(x)
        else:
            if ROUNDING == TYPECAST and FORMAT == BF16:
                x = tl.where((x & EXPONENT) == EXPONENT, x, round_even_to_bf16(x))
            if ROUNDING == MOVE:
                x = chop(x, 8)
            x = packer_input(x, FORMAT)
    store(segment, column, x, mask, FORMAT, ROUNDING < PACK)
