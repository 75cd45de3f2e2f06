"""Between dense tensors and packed arrays. Each program takes a run of segments."""

from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import EXPONENT, MAGNITUDE, NAN, Block, fit, round_even_to_bf16
from meshtwin.backends.cuda.formats import Buffer, load, segments_at, store

Sizes: TypeAlias = tl.tuple  # slots, panels and rows


@triton.jit
def run_of(sizes: Sizes, RUN: tl.constexpr) -> tuple[Block, ...]:
    """This program's slots, panels and rows, which of them are real, and the columns of a segment."""
    unit = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)[:, None]
    slot = unit // sizes[2] // sizes[1]
    place = tl.minimum(slot, sizes[0] - 1), unit // sizes[2] % sizes[1], unit % sizes[2]
    return place[0], place[1], place[2], slot < sizes[0], tl.arange(0, 32)[None, :]


@triton.jit(do_not_specialize=["pad_bits"])
def encode(
    out: Buffer,
    sizes: Sizes,
    source: Block,
    shape: tl.tuple,
    strides: tl.tuple,
    picks: Block,
    pad_bits: Block,
    FORMAT: tl.constexpr,
    SOURCE_BITS: tl.constexpr,
    TO_BF16: tl.constexpr,
    FIT: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = run_of(sizes, RUN)
    pick, across = tl.load(picks + slot).to(tl.int64), panel * 32 + column
    start = pick // shape[1] * strides[0] + pick % shape[1] * strides[1]
    start += row // shape[3] * strides[2] + row % shape[3] * strides[3]
    x = tl.load(source + start + across * strides[4], across < shape[4], 0).to(tl.int32) << (32 - SOURCE_BITS)
    x = tl.where(across < shape[4], x, pad_bits)
    if TO_BF16:
        x = tl.where((x & MAGNITUDE) > EXPONENT, NAN, round_even_to_bf16(x))
    if FIT:
        x = fit(x)
    store(segments_at(out, slot, panel, row), column, x, real, FORMAT, True)


@triton.jit
def decode(
    out: Block,
    sizes: Sizes,
    columns: Block,
    packed: Buffer,
    picks: Block,
    FORMAT: tl.constexpr,
    OUT_BITS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = run_of(sizes, RUN)
    x, across = load(segments_at(packed, tl.load(picks + slot), panel, row), column, FORMAT), panel * 32 + column
    tl.store(out + (slot * sizes[2] + row) * columns + across, x >> (32 - OUT_BITS), real & (across < columns))
