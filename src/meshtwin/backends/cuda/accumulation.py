"""The matrix unit in integers: every sum and product enters the register by the same step."""

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    ABSENT,
    BIAS,
    Block,
    exponent_of,
    from_units,
    scale,
    shift_up,
    significand_of,
    to_float_away,
    units_away,
    with_sign_of,
)

# Places after the point: float32 and the 32-bit register have 23, and the chip rounds a product to 10.
FLOAT_PLACES, PRODUCT_PLACES = tl.constexpr(23), tl.constexpr(10)
EXTRA_PLACES = FLOAT_PLACES - PRODUCT_PLACES
HALF_PRODUCT_PLACE = tl.constexpr(1) << (EXTRA_PLACES - 1)  # in float32's last places
# The bits of each operand's high part, and so how far its low part lowers a product.
A_HIGH_BITS, W_HIGH_BITS = tl.constexpr(7), tl.constexpr(5)
MINUS_ONE_UNIT_GIVES = tl.constexpr(-(1 << 27))  # Wormhole's bug, in the 32-bit register


@triton.jit
def product_exponent(a: Block, w: Block) -> Block:
    """Biased, and in the first phase."""
    of_a, of_w = exponent_of(a), exponent_of(w)
    return tl.where((of_a == 0) | (of_w == 0), ABSENT, of_a + of_w - BIAS)


@triton.jit
def part_product(a: Block, w: Block, below_top: Block, phase: Block) -> Block:
    """A phase's product, in last places of its group's largest, whose exponent is higher by `below_top`."""
    whole_a, whole_w = significand_of(a, 11), significand_of(w, 10)
    of_a = tl.where(phase // 2 == 1, (whole_a & 15) << 3, whole_a >> 4)
    of_w = tl.where(phase % 2 == 1, whole_w & 31, whole_w >> 5)
    return with_sign_of(a ^ w, shift_up(of_a * of_w, below_top))


@triton.jit
def group_sum(products: Block, top: Block, phase: Block) -> tuple[Block, Block]:
    """What `step` takes: the sum in units of 2^(top - 23), and this phase's `top`. Both are 0 for an absent group."""
    top -= phase % 2 * W_HIGH_BITS + phase // 2 * A_HIGH_BITS
    return tl.where(top > 0, products << EXTRA_PLACES, 0), tl.maximum(top, 0)


@triton.jit
def _coarser(units: Block) -> Block:
    """From float32's last place to a product's, with ties up."""
    return (units + HALF_PRODUCT_PLACE) >> EXTRA_PLACES


@triton.jit
def with_quirk(units: Block, ACCUMULATOR_BUG: tl.constexpr) -> Block:
    return tl.where(units == -1, MINUS_ONE_UNIT_GIVES, units) if ACCUMULATOR_BUG else units


@triton.jit
def step(
    d: Block, sum0: Block, top0: Block, sum1: Block, top1: Block, FP32_DEST: tl.constexpr, ACCUMULATOR_BUG: tl.constexpr
) -> Block:
    """The register after two groups."""
    top = tl.maximum(tl.maximum(top0, top1), exponent_of(d))
    sum0, sum1, held = shift_up(sum0, top - top0), shift_up(sum1, top - top1), units_away(d, top, 24)
    if FP32_DEST:
        units = sum0 + sum1 + held
        d = scale(to_float_away(with_quirk(units, ACCUMULATOR_BUG)), top - (BIAS + FLOAT_PLACES))
    else:
        d = from_units(_coarser(sum0) + _coarser(sum1) + with_sign_of(d, _coarser(tl.abs(held))), top, False)
    return d


@triton.jit
def accumulate(d: Block, a: Block, b: Block, FP32_DEST: tl.constexpr, ACCUMULATOR_BUG: tl.constexpr) -> Block:
    top, nothing = tl.maximum(exponent_of(a), exponent_of(b)), d & 0
    return step(
        d,
        (units_away(a, top, 11) + units_away(b, top, 11)) << EXTRA_PLACES,
        top,
        nothing,
        nothing,
        FP32_DEST,
        ACCUMULATOR_BUG,
    )


@triton.jit
def multiply(w: Block, a: Block, FIDELITY_PHASES: tl.constexpr, FP32_DEST: tl.constexpr) -> Block:
    top, nothing = product_exponent(a, w), a & 0
    d = nothing
    for phase in range(FIDELITY_PHASES):
        total, phase_top = group_sum(part_product(a, w, nothing, phase), top, phase)
        d = step(d, total, phase_top, nothing, nothing, FP32_DEST, False)  # nothing cancels, so no bug shows
    return d


@triton.jit
def _from_lane(x: Block, lane: Block) -> Block:
    return tl.gather(x, tl.full(x.shape, lane, tl.int32), 1)


@triton.jit
def _over_lanes(groups: Block) -> Block:
    """`[segment, 4, 1]` to `[segment, 32]`."""
    return tl.reshape(tl.broadcast_to(groups, (groups.shape[0], 4, 8)), (groups.shape[0], 32))


@triton.jit
def row_sum(
    d: Block, s: Block, x: Block, FIDELITY_PHASES: tl.constexpr, FP32_DEST: tl.constexpr, ACCUMULATOR_BUG: tl.constexpr
) -> Block:
    a, w = tl.reshape(x, (x.shape[0], 4, 8)), tl.reshape(_from_lane(s, 0), (x.shape[0], 4, 8))
    exponents = product_exponent(a, w)
    top, d = tl.max(exponents, 2, keep_dims=True), _from_lane(d, 0)
    for phase in range(FIDELITY_PHASES):
        sums, tops = group_sum(tl.sum(part_product(a, w, top - exponents, phase), 2, keep_dims=True), top, phase)
        sums, tops = _over_lanes(sums), _over_lanes(tops)
        for lane in range(0, 32, 16):
            sum0, sum1 = _from_lane(sums, lane), _from_lane(sums, lane + 8)
            d = step(d, sum0, _from_lane(tops, lane), sum1, _from_lane(tops, lane + 8), FP32_DEST, ACCUMULATOR_BUG)
    return d


@triton.jit
def _group_of(x: tl.tuple, FIRST: tl.constexpr) -> Block:
    """Eight blocks as the last dim of one, which stays within each thread."""
    low = tl.join(tl.join(x[FIRST], x[FIRST + 1]), tl.join(x[FIRST + 2], x[FIRST + 3]))
    high = tl.join(tl.join(x[FIRST + 4], x[FIRST + 5]), tl.join(x[FIRST + 6], x[FIRST + 7]))
    return tl.reshape(tl.join(low, high), (low.shape[0], 32, 8))


@triton.jit
def column_sum(
    d: Block,
    s: Block,
    rows: tl.tuple,
    FIDELITY_PHASES: tl.constexpr,
    FP32_DEST: tl.constexpr,
    ACCUMULATOR_BUG: tl.constexpr,
) -> Block:
    a, w = s[:, :, None, None], tl.join(_group_of(rows, 0), _group_of(rows, 8))
    exponents = product_exponent(a, w)
    top = tl.max(exponents, 2)
    below_top = top[:, :, None, :] - exponents
    for phase in range(FIDELITY_PHASES):
        sums, tops = group_sum(tl.sum(part_product(a, w, below_top, phase), 2), top, phase)
        sum0, sum1 = tl.split(sums)
        top0, top1 = tl.split(tops)
        d = step(d, sum0, top0, sum1, top1, FP32_DEST, ACCUMULATOR_BUG)
    return d
