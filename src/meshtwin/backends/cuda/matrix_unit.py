"""One tile of K into the register, in three ways: exactly in floats, exactly in integers, and on the tensor cores.

Each takes the tile as a tuple: A's first value, W's first segment, how many of the 32 rows W has, and each thread's
column. Both operands are contiguous along K, so that every load has a constant offset. The integers read A packed, and
take its segment. A transposed W has a segment for each thread's column, and then whether that column exists.
"""

from dataclasses import dataclass
from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.cuda.accumulation import (
    A_HIGH_BITS,
    EXTRA_PLACES,
    FLOAT_PLACES,
    W_HIGH_BITS,
    group_sum,
    part_product,
    product_exponent,
    step,
    with_quirk,
)
from meshtwin.backends.cuda.arithmetic import (
    ABSENT,
    BIAS,
    EXPONENT,
    SIGN,
    Block,
    as_bits,
    as_float,
    chop,
    flush,
    round_away,
    to_float_away,
)
from meshtwin.backends.cuda.formats import Traits, load, load_block

Tile: TypeAlias = tl.tuple

# The float kernel is that of csrc/kernels/matmul_step.h, and holds for the same biased exponents. That header
# derives the constants that the two share.
LOWEST_A, LOWEST_W, HIGHEST = tl.constexpr(127 - 43), tl.constexpr(127 - 35), tl.constexpr(127 + 32)

A_HIGH, W_HIGH = (tl.constexpr(-1) << (FLOAT_PLACES + 1 - bits) for bits in (A_HIGH_BITS, W_HIGH_BITS))  # as masks

BINADE = tl.constexpr(1) << FLOAT_PLACES  # added to a float's bits, this doubles it
RECIPROCAL = BIAS * 2 * BINADE  # a power of two's bits, taken from these, give its reciprocal
# An anchor is 1.5 * 2^13 times its group's largest power, so that its last place is a product's.
ANCHOR_LEAD, HALF_SIGNIFICAND = EXTRA_PLACES * BINADE, BINADE // 2
# The exponent of a group with no products: the lowest whose last phase has a normal unit, 2^(-91 - 12 - 23).
EMPTY_TOP = tl.constexpr(-126) + A_HIGH_BITS + W_HIGH_BITS + FLOAT_PLACES

NUDGE = tl.constexpr(1 + 2.0**-15)  # of A: a product has 12 bits, so only its ties move, away from zero
REGISTER_NUDGE = tl.constexpr(1 + 2.0**-20)  # the same for the 8 bits of the register
# Times their anchors, 3/16 of a group's last place and 9/8 * 2^-14 of a step's: one rounding then does for two.
GROUP_NUDGE, STEP_NUDGE = tl.constexpr(2.0**-26), tl.constexpr(1.5 * 2.0**-38)
JUST_UNDER_HALF = tl.constexpr(0x3EFFFFFF)  # the float before 1/2: adding it and truncating rounds ties away


@dataclass(frozen=True)
class Weights(Traits):
    transposed: bool


@triton.jit
def _weight(tile: Tile, k: Block, W: tl.constexpr, RAGGED: tl.constexpr) -> Block:
    """Past K's end, A is zero, so any finite weight will do."""
    if W.transposed:
        x = tl.where(tile[3], load(tile[1], tl.minimum(k, tile[2] - 1), W), 0)
    else:
        x = load(tile[1] + (tl.minimum(k, tile[2] - 1) if RAGGED else k) * W.segment_bytes, tile[3], W)
    return chop(x, 10) if W.value_bits == 32 else x


@triton.jit
def _ordinary_weight(tile: Tile, k: Block, W: tl.constexpr, RAGGED: tl.constexpr) -> Block:
    """`_weight` in fewer instructions. A block value that it gets wrong is too small to be ordinary."""
    if W.block_bits and not W.transposed:
        q, exponent = load_block(tile[1] + (tl.minimum(k, tile[2] - 1) if RAGGED else k) * W.segment_bytes, tile[3], W)
        x = as_bits(q.to(tl.float32) * as_float(tl.maximum(exponent - (W.block_bits - 1), 1) << 23))
    else:
        x = flush(_weight(tile, k, W, RAGGED))
    return x


@triton.jit
def _float_group(
    tile: Tile,
    first: tl.constexpr,
    W: tl.constexpr,
    FIDELITY_PHASES: tl.constexpr,
    A_HAS_LOW: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[Block, ...]:
    """A group's anchor, the sum of each phase in the anchor's scale, and how far its weights stray from ordinary."""
    top = tl.full((1,), (2 * BIAS + EMPTY_TOP) * BINADE, tl.uint32)
    lowest, highest = tl.full((1,), 2**32 - 1, tl.uint32), tl.zeros((1,), tl.uint32)
    for j in tl.static_range(8):
        power = (_ordinary_weight(tile, first + j, W, RAGGED) & EXPONENT).to(tl.uint32)
        top = tl.maximum(top, (tl.load(tile[0] + first + j) & EXPONENT).to(tl.uint32) + power)
        lowest, highest = tl.minimum(lowest, power - 1), tl.maximum(highest, power)  # zeros wrap round, out of the way
    anchor = as_float(top - (BIAS * BINADE - ANCHOR_LEAD - HALF_SIGNIFICAND))
    sum0, sum1, sum2, sum3 = anchor, anchor, anchor, anchor
    for j in tl.static_range(8):
        a, w = tl.load(tile[0] + first + j), _ordinary_weight(tile, first + j, W, RAGGED)
        a_high, w_high = (
            as_float(a & A_HIGH) * NUDGE if A_HAS_LOW else as_float(a),
            as_float(w & W_HIGH),
        )
        w_low = (as_float(w) - w_high) * 2.0**W_HIGH_BITS
        sum0 = _multiply_add(a_high, w_high, sum0)
        if FIDELITY_PHASES > 1 and W.value_bits > W_HIGH_BITS:
            sum1 = _multiply_add(a_high, w_low, sum1)
        if A_HAS_LOW:
            a_low = (as_float(a) - as_float(a & A_HIGH)) * (2.0**A_HIGH_BITS * NUDGE)
            sum2 = _multiply_add(a_low, w_high, sum2)
            if FIDELITY_PHASES > 3 and W.value_bits > W_HIGH_BITS:
                sum3 = _multiply_add(a_low, w_low, sum3)
    strays = (lowest < LOWEST_W * BINADE - 1) | (highest > HIGHEST * BINADE)
    return anchor, (sum0 - anchor, sum1 - anchor, sum2 - anchor, sum3 - anchor), strays


@triton.jit
def _multiply_add(a: Block, b: Block, c: Block) -> Block:
    """Every use gives the same result whether or not the product is rounded first, as the interpreter rounds it."""
    return tl.fma(tl.broadcast_to(a, c.shape), tl.broadcast_to(b, c.shape), c)


@triton.jit
def _times(x: Block, FACTOR: tl.constexpr, c: Block) -> Block:
    return tl.fma(x, tl.full(c.shape, FACTOR, tl.float32), c)


@triton.jit
def _float_step(
    d: Block,
    first: tl.tuple,
    second: tl.tuple,
    PHASE: tl.constexpr,
    FP32_DEST: tl.constexpr,
    ACCUMULATOR_BUG: tl.constexpr,
) -> Block:
    OFFSET: tl.constexpr = W_HIGH_BITS * (PHASE % 2) + A_HIGH_BITS * (PHASE // 2)
    sum0, sum1 = first[1][PHASE], second[1][PHASE]
    top = tl.maximum(as_bits(first[0]), as_bits(second[0])) - OFFSET * BINADE
    if FP32_DEST:
        unit = (tl.maximum(top - ANCHOR_LEAD, d & EXPONENT) & EXPONENT) - FLOAT_PLACES * BINADE
        per_unit = RECIPROCAL - unit
        held = _multiply_add(as_float(d), as_float(per_unit), as_float((d & SIGN) | JUST_UNDER_HALF))
        per_sum, half = as_float(per_unit - OFFSET * BINADE), tl.full(d.shape, 0.5, tl.float32)
        units = held.to(tl.int32) + tl.floor(tl.fma(sum0, per_sum, half)).to(tl.int32)
        units += tl.floor(tl.fma(sum1, per_sum, half)).to(tl.int32)
        d = as_bits(as_float(to_float_away(with_quirk(units, ACCUMULATOR_BUG))) * as_float(unit))
    else:
        anchor = as_float(tl.maximum(top, (d & EXPONENT) + (ANCHOR_LEAD | HALF_SIGNIFICAND)))
        total = _times(as_float(d), REGISTER_NUDGE, anchor)
        SCALED_NUDGE: tl.constexpr = STEP_NUDGE * 2.0**OFFSET
        total = _times(_times(anchor, SCALED_NUDGE, _times(first[0], GROUP_NUDGE, sum0)), 2.0**-OFFSET, total)
        total = _times(_times(anchor, SCALED_NUDGE, _times(second[0], GROUP_NUDGE, sum1)), 2.0**-OFFSET, total)
        d = round_away(as_bits(total - anchor), 8)
    return d


@triton.jit
def float_tile(
    d: Block,
    tile: Tile,
    W: tl.constexpr,
    FIDELITY_PHASES: tl.constexpr,
    A_HAS_LOW: tl.constexpr,
    FP32_DEST: tl.constexpr,
    ACCUMULATOR_BUG: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[Block, Block]:
    """Also returns where a weight is not ordinary, which makes the register meaningless."""
    group0 = _float_group(tile, 0, W, FIDELITY_PHASES, A_HAS_LOW, RAGGED)
    group1 = _float_group(tile, 8, W, FIDELITY_PHASES, A_HAS_LOW, RAGGED)
    d = _float_step(d, group0, group1, 0, FP32_DEST, ACCUMULATOR_BUG)
    group2 = _float_group(tile, 16, W, FIDELITY_PHASES, A_HAS_LOW, RAGGED)
    group3 = _float_group(tile, 24, W, FIDELITY_PHASES, A_HAS_LOW, RAGGED)
    d = _float_step(d, group2, group3, 0, FP32_DEST, ACCUMULATOR_BUG)
    for phase in tl.static_range(1, FIDELITY_PHASES):
        d = _float_step(
            _float_step(d, group0, group1, phase, FP32_DEST, ACCUMULATOR_BUG),
            group2,
            group3,
            phase,
            FP32_DEST,
            ACCUMULATOR_BUG,
        )
    return d, group0[2] | group1[2] | group2[2] | group3[2]


@triton.jit
def _pair(
    tile: Tile, k: Block, A: tl.constexpr, W: tl.constexpr, A_HAS_LOW: tl.constexpr
) -> tuple[Block, Block, Block]:
    """The two operands, and the exponent of their product."""
    a, w = tl.where(k < tile[2], load(tile[0], k, A), 0), _weight(tile, k, W, True)
    return a if A_HAS_LOW else a & A_HIGH, w, product_exponent(a, w)


@triton.jit
def _integer_group(
    d: Block, tile: Tile, first: Block, phase: Block, A: tl.constexpr, W: tl.constexpr, A_HAS_LOW: tl.constexpr
) -> tuple[Block, Block]:
    top, units = tl.full(d.shape, ABSENT, tl.int32), tl.zeros_like(d)
    for j in range(8):
        top = tl.maximum(top, _pair(tile, first + j, A, W, A_HAS_LOW)[2])
    for j in range(8):
        a, w, exponent = _pair(tile, first + j, A, W, A_HAS_LOW)
        units += part_product(a, w, top - exponent, phase)
    return group_sum(units, top, phase)


@triton.jit
def integer_tile(
    d: Block,
    tile: Tile,
    A: tl.constexpr,
    W: tl.constexpr,
    FIDELITY_PHASES: tl.constexpr,
    A_HAS_LOW: tl.constexpr,
    FP32_DEST: tl.constexpr,
    ACCUMULATOR_BUG: tl.constexpr,
) -> Block:
    for half in range(2 * FIDELITY_PHASES):
        sum0, top0 = _integer_group(d, tile, half % 2 * 16, half // 2, A, W, A_HAS_LOW)
        sum1, top1 = _integer_group(d, tile, half % 2 * 16 + 8, half // 2, A, W, A_HAS_LOW)
        d = step(d, sum0, top0, sum1, top1, FP32_DEST, ACCUMULATOR_BUG)
    return d


@triton.jit
def tensor_core_tile(
    d: Block, tile: Tile, W: tl.constexpr, FIDELITY_PHASES: tl.constexpr, A_HAS_LOW: tl.constexpr
) -> Block:
    """TF32 has 11 significant bits, so it holds every operand exactly."""
    k = tl.arange(0, 32)
    a, w = tl.load(tile[0] + k[None, None, :]), flush(_weight(tile, k[None, :, None], W, True))
    a_first = a if FIDELITY_PHASES == 4 else a & A_HIGH
    total = tl.dot(
        as_float(a_first), as_float(w & W_HIGH if FIDELITY_PHASES == 1 else w), as_float(d), input_precision="tf32"
    )
    if FIDELITY_PHASES == 3 and A_HAS_LOW:
        total = tl.dot(as_float(a) - as_float(a_first), as_float(w & W_HIGH), total, input_precision="tf32")
    return as_bits(total)
