"""The Triton matmul: a product block by block, with the partial sums where the chip would keep them.

Alone, it takes two launches over the same grid for an exact product. FLOATS flags each program that meets an exponent
outside its window, and INTEGERS does the flagged ones again. After a CUDA C++ kernel it takes one: FINISH works out in
integers the sums that were left to it, and gives all sums their bias, activation and format.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    BIAS,
    Block,
    add,
    add_even,
    as_bits,
    as_float,
    chop,
    exponent_of,
    fit,
    flush,
    round_away,
    round_even_to_bf16,
)
from meshtwin.backends.cuda.formats import Buffer, Traits, load, packer_input, repacked, segments_at, store, words_of
from meshtwin.backends.cuda.matrix_unit import (
    HIGHEST,
    LOWEST_A,
    NUDGE,
    Weights,
    float_tile,
    integer_tile,
    tensor_core_tile,
)
from meshtwin.backends.cuda.problem import STRAY
from meshtwin.backends.cuda.transfers import Sizes, run_of

FLOATS, INTEGERS, FINISH, FAST = (tl.constexpr(each) for each in range(4))
_STRAY = tl.constexpr(STRAY)


class Operands(NamedTuple):
    out: Buffer
    carry: Buffer
    a: Buffer
    w: Buffer  # with no gaps between rows
    bias: Buffer
    prepared: Block  # A as `unpack_a` leaves it; or for FINISH, the sums


class Tables(NamedTuple):
    jobs: Block
    order: Block
    spans: Block
    panels: Block
    turns: Block
    numbers: Block  # the activation's


class Strays(NamedTuple):
    """Where an exponent lies outside the float kernel's window."""

    slots_of_a: Block
    programs: Block


class Counts(NamedTuple):
    job_count: int
    a_batches: int
    w_batches: int
    rows: int  # of one matrix
    panels: int  # that are computed
    k: int
    w_rows: int  # of one matrix, as it is stored
    bias_rows: int
    slices: int
    per_slice: int  # blocks
    block_tiles: int


@dataclass(frozen=True)
class Recipe:
    """What the compiler is told of the plan."""

    out: Traits
    a: Traits | None  # None where A is read unpacked
    w: Weights
    bias: Traits | None
    fidelity_phases: int
    a_has_low: bool  # whether any phase reads a low part of A
    fp32_dest: bool
    accumulator_bug: bool
    l1_acc: bool
    ragged: bool  # K ends within a tile
    short_block: bool  # K ends before a block's last tile
    some_panels: bool  # those of a table
    turns: bool  # each panel starts at its own place in the order, so a program has only one
    spills: bool


@dataclass(frozen=True)
class Patch:
    """What one program computes."""

    jobs: int
    rows: int
    panels: int
    warps: int


@triton.jit
def unpack_a(
    out: Block,
    extreme: Block,
    a: Buffer,
    sizes: Sizes,
    k: Block,
    FORMAT: tl.constexpr,
    HAS_LOW: tl.constexpr,
    NUDGED: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """What the matrix unit reads of A, as `[slot, row, k]`, and for each slot whether any of it is not ordinary."""
    slot, panel, row, real, column = run_of(sizes, RUN)
    x = tl.where(panel * 32 + column < k, flush(load(segments_at(a, slot, panel, row), column, FORMAT)), 0)
    x = chop(x, 11 if HAS_LOW else 7)
    strays = (x != 0) & ((exponent_of(x) < LOWEST_A) | (exponent_of(x) > HIGHEST))
    tl.store(extreme + slot, 1, tl.max(strays.to(tl.int32), 1, keep_dims=True) > 0)
    if NUDGED:  # the float kernel would do this to every value that it loads
        x = tl.where(strays, x, as_bits(as_float(x) * NUDGE))
    tl.store(out + ((slot * sizes[2] + row) * sizes[1] + panel) * 32 + column, x, real)


@triton.jit
def _in_register(d: Block, FP32_DEST: tl.constexpr) -> Block:
    """Fast sums have more bits than the 16-bit register. For exact ones this changes nothing."""
    return fit(d) if FP32_DEST else round_away(fit(d), 8)


@triton.jit
def _accumulated(partial: Block, d: Block, FP32_DEST: tl.constexpr, MODE: tl.constexpr) -> Block:
    """The packer's sum in L1."""
    if MODE == INTEGERS or MODE == FINISH:  # noqa: SIM109 (Triton has no `in`)
        total = add_even(partial, d, FP32_DEST)
    elif FP32_DEST:
        total = as_bits(as_float(partial) + as_float(d))
    else:
        total = round_even_to_bf16(as_bits(as_float(partial) + as_float(round_away(d, 8))))
    return total


@triton.jit
def _place(
    JOBS: tl.constexpr, ROWS: tl.constexpr, PANELS: tl.constexpr, WARPS: tl.constexpr, MODE: tl.constexpr
) -> tuple[Block, ...]:
    """The job, row, panel and column of each value in a program's block.

    Triton gives threads the last dims. With a warp for each of some rows and a lane for each column, a thread holds
    several rows, and uses each weight that it decodes several times.
    """
    if MODE == FAST:
        across = tl.arange(0, 32 * PANELS)[None, None, :]
        job, row, panel, column = (
            tl.arange(0, JOBS)[:, None, None],
            tl.arange(0, ROWS)[None, :, None],
            across // 32,
            across % 32,
        )
    else:
        job = tl.arange(0, JOBS)[:, None, None, None, None]
        row = (
            tl.arange(0, ROWS // WARPS)[None, :, None, None, None] * WARPS
            + tl.arange(0, WARPS)[None, None, None, :, None]
        )
        panel, column = tl.arange(0, PANELS)[None, None, :, None, None], tl.arange(0, 32)[None, None, None, None, :]
    return job, row, panel, column


# Triton specialises on every integer in a tuple, so the counts stand alone. Two gain by it: they align the loads.
@triton.jit(do_not_specialize=[each for each in Counts._fields if each not in ("k", "w_rows")])
def matmul(
    operands: Operands,
    tables: Tables,
    strays: Strays,
    job_count: Block,
    a_batches: Block,
    w_batches: Block,
    rows: Block,
    panels: Block,
    k: Block,
    w_rows: Block,
    bias_rows: Block,
    slices: Block,
    per_slice: Block,
    block_tiles: Block,
    RECIPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PATCH: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """The jobs of one program have the same span, and if a block is short, the same order."""
    OUT: tl.constexpr = RECIPE.out
    A: tl.constexpr = RECIPE.a
    W: tl.constexpr = RECIPE.w
    BIAS_FORMAT: tl.constexpr = RECIPE.bias
    program = tl.program_id(0)
    if MODE == INTEGERS:  # noqa: SIM102 (the outer test is made when compiling)
        if tl.load(strays.programs + program) == 0:
            return
    down, across = tl.cdiv(rows, PATCH.rows), tl.cdiv(panels, PATCH.panels)
    batches = tl.maximum(a_batches, w_batches)
    batch, first_job = program // down // across % batches, program // down // across // batches * PATCH.jobs
    job, row, panel, column = _place(PATCH.jobs, PATCH.rows, PATCH.panels, PATCH.warps, MODE)
    job, row = job + first_job, row + program % down * PATCH.rows
    panel += program // down % across * PATCH.panels
    real = (job < job_count) & (row < rows) & (panel < panels) & (column >= 0)
    job, row = tl.minimum(job, job_count - 1), tl.minimum(row, rows - 1)
    panel = tl.minimum(panel, panels - 1)
    place = ((job.to(tl.int64) * panels + panel) * batches + batch) * rows + row
    if RECIPE.some_panels:
        panel = tl.load(tables.panels + panel)
    slots, span = tables.jobs + 4 * job, tables.spans + 2 * first_job
    out_slot, a_slot = tl.load(slots), tl.load(slots + 1)
    a_row, w_row = batch % a_batches * rows + row, batch % w_batches * w_rows
    if A is None:
        a_start, a_step = operands.prepared + (a_slot.to(tl.int64) * a_batches * rows + a_row) * tl.cdiv(k, 32) * 32, 32
    else:
        a_start, a_step = segments_at(operands.a, a_slot, program * 0, a_row), operands.a.panel_stride
    if W.transposed:
        w_column = panel * 32 + column
        w_start = segments_at(operands.w, tl.load(slots + 2), program * 0, w_row + tl.minimum(w_column, w_rows - 1))
        w_step, w_column = operands.w.panel_stride, w_column < w_rows
    else:
        w_start = segments_at(operands.w, tl.load(slots + 2), panel, w_row)
        w_step, w_column = 32 * W.segment_bytes, column
    position, end = tl.load(span) * per_slice, tl.load(span + 1) * per_slice
    if position >= end:
        return

    kept = tl.zeros(real.shape, tl.int32)  # the sum of the blocks so far
    if position > 0:
        kept = tl.load(words_of(segments_at(operands.carry, out_slot, panel, batch * rows + row)) + column)
    if MODE == FINISH:
        sums = tl.load(operands.prepared + place * 32 + column)
        if tl.max((sums == _STRAY).to(tl.int32)) == 0:
            position = end
    stray_sums = (kept != 0) & ((exponent_of(kept) < BIAS - 89) | (exponent_of(kept) >= BIAS + 100))
    stray_weights = tl.zeros((job + panel + column).shape, tl.int1)
    while position < end:
        at = position // per_slice
        if RECIPE.turns:
            at = (at + tl.load(tables.turns + tl.max(panel))) % slices
        index = tl.load(tables.order + job * slices + at) * per_slice + position % per_slice
        packs_out = position == slices * per_slice - (RECIPE.bias is None)
        d, count = tl.where(packs_out, kept, 0) if RECIPE.l1_acc else kept, 0
        length = block_tiles
        if RECIPE.short_block:
            length = tl.minimum(length, tl.cdiv(k, 32) - tl.max(index) * block_tiles)
        while count < length:
            number = (index * block_tiles + count).to(tl.int64)
            tile = a_start + number * a_step, w_start + number * w_step, (k - number * 32).to(tl.int32), w_column
            if MODE == FLOATS:
                d, more = float_tile(
                    d,
                    tile,
                    W,
                    RECIPE.fidelity_phases,
                    RECIPE.a_has_low,
                    RECIPE.fp32_dest,
                    RECIPE.accumulator_bug,
                    RECIPE.ragged,
                )
                stray_weights |= more
            elif MODE == FAST:
                d = tensor_core_tile(d, tile, W, RECIPE.fidelity_phases, RECIPE.a_has_low)
            else:
                d = integer_tile(
                    d, tile, A, W, RECIPE.fidelity_phases, RECIPE.a_has_low, RECIPE.fp32_dest, RECIPE.accumulator_bug
                )
            count += 1
        if packs_out:
            kept = d
        elif RECIPE.l1_acc:
            kept = _accumulated(kept, d, RECIPE.fp32_dest, MODE)
        elif RECIPE.fp32_dest or not RECIPE.spills:
            kept = _in_register(d, RECIPE.fp32_dest)
        else:
            kept = repacked(_in_register(d, False), OUT)
        position += 1

    if MODE == FLOATS:
        flag = tl.max((stray_sums | stray_weights).to(tl.int32) | tl.load(strays.slots_of_a + a_slot))
        tl.store(strays.programs + program, flag)
        if flag != 0:
            return
    if MODE == FINISH:
        kept = tl.where(sums == _STRAY, kept, sums)
    if end < slices * per_slice:
        tl.store(words_of(segments_at(operands.carry, out_slot, panel, batch * rows + row)) + column, kept, real)
    else:
        kept = _in_register(kept, RECIPE.fp32_dest)
        if RECIPE.bias is not None:
            bias = load(segments_at(operands.bias, tl.load(slots + 3), panel, row % bias_rows), column, BIAS_FORMAT)
            kept = add(kept, bias, RECIPE.fp32_dest)
        if ACTIVATION is not None:
            kept = ACTIVATION(kept, tables.numbers)
        segment = segments_at(operands.out, out_slot, panel, batch * rows + row)
        store(segment, column, packer_input(kept, OUT), real, OUT, False)
