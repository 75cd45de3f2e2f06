"""Kernels in which a program takes a run of the result's segments: transfers, conversions, products and sums."""

from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import NO_FUNCTION, Block, activate, add, add_three, combine
from meshtwin.backends.cuda.formats import (
    F32,
    PACK,
    Buffer,
    load,
    packer_input,
    repacked,
    round_into,
    segments_at,
    store,
)

Sizes: TypeAlias = tl.tuple  # slots, panels and rows


@triton.jit
def _run(sizes: Sizes, RUN: tl.constexpr) -> tuple[Block, ...]:
    """This program's slots, panels and rows, which of them are real, and the columns of a segment."""
    unit = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)[:, None]
    slot = unit // sizes[2] // sizes[1]
    place = tl.minimum(slot, sizes[0] - 1), unit // sizes[2] % sizes[1], unit % sizes[2]
    return place[0], place[1], place[2], slot < sizes[0], tl.arange(0, 32)[None, :]


@triton.jit
def encode(
    out: Buffer,
    sizes: Sizes,
    source: Block,
    shape: tl.tuple,
    strides: tl.tuple,
    picks: Block,
    pad_bits: Block,
    FORMAT: tl.constexpr,
    FROM: tl.constexpr,
    ROUNDING: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = _run(sizes, RUN)
    pick, across = tl.load(picks + slot).to(tl.int64), panel * 32 + column
    start = pick // shape[1] * strides[0] + pick % shape[1] * strides[1]
    start += row // shape[3] * strides[2] + row % shape[3] * strides[3]
    x = tl.load(source + start + across * strides[4], across < shape[4], 0).to(tl.int32) << (0 if FROM == F32 else 16)
    x = tl.where(across < shape[4], x, pad_bits)
    round_into(segments_at(out, slot, panel, row), column, x, real, FORMAT, FROM, ROUNDING)


@triton.jit
def decode(
    out: Block,
    sizes: Sizes,
    columns: Block,
    packed: Buffer,
    picks: Block,
    TO: tl.constexpr,
    FORMAT: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = _run(sizes, RUN)
    x, across = load(segments_at(packed, tl.load(picks + slot), panel, row), column, FORMAT), panel * 32 + column
    tl.store(out + (slot * sizes[2] + row) * columns + across, x >> (0 if TO == F32 else 16), real & (across < columns))


@triton.jit
def convert(
    out: Buffer,
    sizes: Sizes,
    x: Buffer,
    jobs: Block,
    table: Block,
    FORMAT: tl.constexpr,
    FROM: tl.constexpr,
    ROUNDING: tl.constexpr,
    FUNCTION: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = _run(sizes, RUN)
    values = activate(load(segments_at(x, tl.load(jobs + slot), panel, row), column, FROM), table, FUNCTION)
    tl.debug_barrier()  # in place, no thread may write a segment that another has yet to read
    round_into(segments_at(out, slot, panel, row), column, values, real, FORMAT, FROM, ROUNDING)


@triton.jit
def _operand(segment: Block, column: Block, table: Block, FORMAT: tl.constexpr, FUNCTION: tl.constexpr) -> Block:
    x = load(segment, column, FORMAT)
    if FUNCTION != NO_FUNCTION:
        x = repacked(activate(x, table, FUNCTION), FORMAT)
    return x


@triton.jit
def binary(
    out: Buffer,
    sizes: Sizes,
    a: Buffer,
    b: Buffer,
    jobs: Block,
    tables: tl.tuple,
    FORMAT: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ARITHMETIC: tl.constexpr,
    BEFORE_A: tl.constexpr,
    BEFORE_B: tl.constexpr,
    AFTER: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = _run(sizes, RUN)
    left = _operand(segments_at(a, tl.load(jobs + 2 * slot), panel, row), column, tables[0], A, BEFORE_A)
    right = _operand(segments_at(b, tl.load(jobs + 2 * slot + 1), panel, row), column, tables[1], B, BEFORE_B)
    result = activate(combine(left, right, ARITHMETIC), tables[2], AFTER)
    tl.debug_barrier()
    round_into(segments_at(out, slot, panel, row), column, result, real, FORMAT, F32, PACK)


@triton.jit
def _member(pool: Buffer, slot: Block, panel: Block, row: Block, column: Block, FORMAT: tl.constexpr) -> Block:
    return tl.where(slot >= 0, load(segments_at(pool, tl.maximum(slot, 0), panel, row), column, FORMAT), 0)


@triton.jit
def _chain(
    pool: Buffer,
    slots: Block,
    longest: Block,
    panel: Block,
    row: Block,
    column: Block,
    FORMAT: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[Block, Block]:
    """The chain's sum, and whether it has any members."""
    total, hop = _member(pool, tl.load(slots), panel, row, column, FORMAT), 1
    while hop < longest:
        slot = tl.load(slots + hop)
        total = tl.where(
            slot >= 0, repacked(add(total, _member(pool, slot, panel, row, column, FORMAT), WIDE), FORMAT), total
        )
        hop += 1
    return total, tl.load(slots) >= 0


@triton.jit(do_not_specialize=["longest"])
def reduce(
    out: Buffer,
    sizes: Sizes,
    pool: Buffer,
    chains: Block,
    owns: Block,
    variants: Block,
    longest: Block,
    matrix_rows: Block,
    FORMAT: tl.constexpr,
    WIDE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    slot, panel, row, real, column = _run(sizes, RUN)
    variant = (row % matrix_rows // 32 * sizes[1] + panel) // (4 if WIDE else 8) % variants
    sides = chains + (slot * variants + variant) * 2 * longest
    left, has_left = _chain(pool, sides, longest, panel, row, column, FORMAT, WIDE)
    right, has_right = _chain(pool, sides + longest, longest, panel, row, column, FORMAT, WIDE)
    own = tl.load(owns + slot)
    total = tl.where(
        own >= 0, add_three(_member(pool, own, panel, row, column, FORMAT), left, right, WIDE), add(left, right, WIDE)
    )
    total = tl.where((own >= 0) | (has_left & has_right), packer_input(total, FORMAT), left | right)
    store(segments_at(out, slot, panel, row), column, total, real, FORMAT, False)
