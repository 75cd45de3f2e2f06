"""The vector unit. Its only float instructions are conversions, which neither denormals nor fusing can change."""

import triton
import triton.language as tl

from meshtwin.backends.cuda.arithmetic import (
    BIAS,
    EXPONENT,
    MAGNITUDE,
    NAN,
    SIGN,
    Block,
    as_bits,
    as_float,
    exponent_of,
    flush,
    scale,
    significand_of,
    with_sign_of,
)

PLACES = tl.constexpr(26)  # that a term keeps after the point: three more than float32, the last of them sticky
TWO_TO_THE_31, SMALLEST_NORMAL = tl.constexpr((127 + 31) << 23), tl.constexpr(1 << 23)


@triton.jit
def _aligned(term: Block, shift: Block) -> Block:
    """Towards zero, with the last place set if anything was lost. A term that is all lost gives 0."""
    shift = tl.minimum(shift, 31)
    kept = term >> shift
    return kept | ((kept << shift != term) & (kept != 0)).to(tl.int32)


@triton.jit
def _product(x: Block, y: Block) -> Block:
    """Of the significands. It has 46 places, and the lowest 20 go into the sticky one."""
    of_x, of_y = significand_of(x, 24).to(tl.uint32), significand_of(y, 24).to(tl.uint32)
    return tl.umulhi(of_x << 8, of_y << 4).to(tl.int32) | ((of_x * of_y) << 12 != 0).to(tl.int32)


@triton.jit
def _below_normal(total: Block) -> Block:
    """Zero with the sum's sign, or the smallest normal number if the sum's top 24 bits are all ones."""
    size = tl.abs(total)
    above = as_float(as_bits((size >> 5).to(tl.float32)) & EXPONENT).to(tl.int32) << 6  # the next power of two
    return (total & SIGN) | tl.where((size < above) & (above - size <= above >> 24), SMALLEST_NORMAL, 0)


@triton.jit
def mad(x: Block, y: Block, z: Block, REVISED: tl.constexpr) -> Block:
    product, nominal, of_z = _product(x, y), exponent_of(x) + exponent_of(y) - BIAS, exponent_of(z)
    top = tl.maximum(nominal, of_z)
    total = with_sign_of(x ^ y, _aligned(product, top - nominal))
    total += with_sign_of(z, _aligned(significand_of(z, 24) << 3, top - of_z))
    size = tl.abs(total)
    if not REVISED:
        size = tl.where(size >> PLACES >= 4, size & ~2, size)  # a carry of two places drops this bit
    result = scale(as_bits(with_sign_of(total, size).to(tl.float32)), top - (BIAS + PLACES))
    absent, sign = (product == 0) | (nominal < 0), (x ^ y) & SIGN
    result = tl.where(absent, flush(z), result)
    if REVISED:
        result = tl.where(result != 0, result, tl.where(absent | (total == 0), sign & z, _below_normal(total)))

    largest, size_z = tl.maximum(x & MAGNITUDE, y & MAGNITUDE), z & MAGNITUDE
    endless, opposed = (largest >= EXPONENT) | (nominal >= 255), z == sign ^ (SIGN | EXPONENT)
    if REVISED:
        opposed &= largest >= EXPONENT
    undefined = (largest > EXPONENT) | (endless & ((product == 0) | opposed))
    result = tl.where(size_z == EXPONENT, z, tl.where(endless, sign | EXPONENT, result))
    nan = NAN if REVISED else (tl.where(undefined, sign, z) & SIGN) | NAN
    return tl.where(undefined | (size_z > EXPONENT), nan, result)


@triton.jit
def to_float(x: Block) -> Block:
    return as_bits(x.to(tl.float32))


@triton.jit
def to_integer(x: Block) -> Block:
    return tl.where((x & MAGNITUDE) >= TWO_TO_THE_31, (x >> 31) ^ MAGNITUDE, as_float(x).to(tl.int32))
