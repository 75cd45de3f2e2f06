"""A product block by block, with the partial sums where the chip would keep them.

An exact product takes two launches over the same grid. The first works in floats, and flags each program that meets
an exponent outside their window. The second does the flagged ones again in integers.
"""

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    BIAS,
    Block,
    activate,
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
from meshtwin.backends.cuda.formats import F32, PACK, Buffer, load, repacked, round_into, segments_at, store
from meshtwin.backends.cuda.matrix_unit import HIGHEST, LOWEST_A, NUDGE, float_tile, integer_tile, tensor_core_tile

FLOATS, INTEGERS, TENSOR_CORES = (tl.constexpr(each) for each in range(3))


@triton.jit
def unpack_a(
    out: Block,
    extreme: Block,
    a: Buffer,
    sizes: tl.tuple,
    k: Block,
    FORMAT: tl.constexpr,
    HAS_LOW: tl.constexpr,
    NUDGED: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """What the matrix unit reads of A, as `[slot, row, k]`, and for each slot whether any of it is not ordinary."""
    unit = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)[:, None]
    row, panel, slot = unit % sizes[2], unit // sizes[2] % sizes[1], unit // sizes[2] // sizes[1]
    real, slot, column = slot < sizes[0], tl.minimum(slot, sizes[0] - 1), tl.arange(0, 32)[None, :]
    x = tl.where(panel * 32 + column < k, flush(load(segments_at(a, slot, panel, row), column, FORMAT)), 0)
    x = chop(x, 11 if HAS_LOW else 7)
    strays = (x != 0) & ((exponent_of(x) < LOWEST_A) | (exponent_of(x) > HIGHEST))
    tl.store(extreme + slot, 1, tl.max(strays.to(tl.int32), 1, keep_dims=True) > 0)
    if NUDGED:  # the float kernel would do this to every value that it loads
        x = tl.where(strays, x, as_bits(as_float(x) * NUDGE))
    tl.store(out + ((slot * sizes[2] + row) * sizes[1] + panel) * 32 + column, x, real)


@triton.jit
def _in_register(d: Block, WIDE: tl.constexpr) -> Block:
    """Fast sums have more bits than the 16-bit register. For exact ones this changes nothing."""
    return fit(d) if WIDE else round_away(fit(d), 8)


@triton.jit
def _accumulated(partial: Block, d: Block, WIDE: tl.constexpr, MODE: tl.constexpr) -> Block:
    """The packer's sum in L1."""
    if MODE == INTEGERS:
        total = add_even(partial, d, WIDE)
    elif WIDE:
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
    if MODE == TENSOR_CORES:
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


@triton.jit(do_not_specialize=["job_count", "slices", "per_slice", "block_tiles"])
def matmul(
    out: Buffer,
    carry: Buffer,
    a: Block,
    w: Buffer,
    bias: Buffer,
    table: Block,
    jobs: Block,
    order: Block,
    spans: Block,
    extreme_a: Block,
    flags: Block,
    job_count: Block,
    rows: Block,
    panels: Block,
    k: Block,
    a_batches: Block,
    w_batches: Block,
    slices: Block,
    per_slice: Block,
    block_tiles: Block,
    OUT: tl.constexpr,
    W: tl.constexpr,
    BIAS_FORMAT: tl.constexpr,
    FUNCTION: tl.constexpr,
    PHASES: tl.constexpr,
    A_HAS_LOW: tl.constexpr,
    WIDE: tl.constexpr,
    L1_ACC: tl.constexpr,
    RAGGED: tl.constexpr,
    MODE: tl.constexpr,
    JOBS: tl.constexpr,
    ROWS: tl.constexpr,
    PANELS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """The jobs of one program have the same span. `rows` are those of one matrix."""
    program = tl.program_id(0)
    if MODE == INTEGERS:  # noqa: SIM102 (the outer test is made when compiling)
        if tl.load(flags + program) == 0:
            return
    down, across, batches = tl.cdiv(rows, ROWS), tl.cdiv(panels, PANELS), tl.maximum(a_batches, w_batches)
    batch, first_job = program // down // across % batches, program // down // across // batches * JOBS
    job, row, panel, column = _place(JOBS, ROWS, PANELS, WARPS, MODE)
    job, row, panel = job + first_job, row + program % down * ROWS, panel + program // down % across * PANELS
    real = (job < job_count) & (row < rows) & (panel < panels) & (column >= 0)
    job, row, panel = tl.minimum(job, job_count - 1), tl.minimum(row, rows - 1), tl.minimum(panel, panels - 1)
    out_slot, a_slot = tl.load(jobs + 4 * job), tl.load(jobs + 4 * job + 1)
    a_start = a + ((a_slot.to(tl.int64) * a_batches + batch % a_batches) * rows + row) * tl.cdiv(k, 32) * 32
    w_start = segments_at(w, tl.load(jobs + 4 * job + 2), panel, batch % w_batches * k)
    position, end = tl.load(spans + 2 * first_job) * per_slice, tl.load(spans + 2 * first_job + 1) * per_slice
    if position >= end:
        return

    kept = tl.zeros(real.shape, tl.int32)  # the sum of the blocks so far
    if position > 0:
        kept = load(segments_at(carry, out_slot, panel, batch * rows + row), column, F32)
    strays = (kept != 0) & ((exponent_of(kept) < BIAS - 89) | (exponent_of(kept) >= BIAS + 100))
    strays = tl.max(strays.to(tl.int32) | tl.load(extreme_a + a_slot))
    stray_weights = tl.zeros((job + panel + column).shape, tl.int1)
    while position < end:
        index = tl.load(order + job * slices + position // per_slice) * per_slice + position % per_slice
        packs_out = position == slices * per_slice - (BIAS_FORMAT == 0)
        d, count = tl.where(packs_out, kept, 0) if L1_ACC else kept, 0
        while count < block_tiles:
            first = (index * block_tiles + count).to(tl.int64) * 32
            tile = a_start + first, w_start + first * W, (k - first).to(tl.int32), column
            if MODE == FLOATS:
                d, more = float_tile(d, tile, W, PHASES, A_HAS_LOW, WIDE, RAGGED)
                stray_weights |= more
            elif MODE == INTEGERS:
                d = integer_tile(d, tile, W, PHASES, A_HAS_LOW, WIDE)
            else:
                d = tensor_core_tile(d, tile, W, PHASES, A_HAS_LOW)
            count += 1
        if packs_out:
            kept = d
        elif L1_ACC:
            kept = _accumulated(kept, d, WIDE, MODE)
        else:
            kept = repacked(_in_register(d, WIDE), F32 if WIDE else OUT)
        position += 1

    if MODE == FLOATS:
        flag = tl.maximum(strays, tl.max(stray_weights.to(tl.int32)))
        tl.store(flags + program, flag)
        if flag != 0:
            return
    if end < slices * per_slice:
        store(segments_at(carry, out_slot, panel, batch * rows + row), column, kept, real, F32, False)
    else:
        kept = _in_register(kept, WIDE)
        if BIAS_FORMAT != 0:
            kept = add(
                kept, load(segments_at(bias, tl.load(jobs + 4 * job + 3), panel, 0 * row), column, BIAS_FORMAT), WIDE
            )
        round_into(
            segments_at(out, out_slot, panel, batch * rows + row),
            column,
            activate(kept, table, FUNCTION),
            real,
            OUT,
            F32,
            PACK,
        )
