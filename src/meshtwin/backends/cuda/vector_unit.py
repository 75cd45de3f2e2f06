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
TWO_TO_THE_31 = tl.constexpr((127 + 31) << 23)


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
def mad(x: Block, y: Block, z: Block) -> Block:
    product, nominal, of_z = _product(x, y), exponent_of(x) + exponent_of(y) - BIAS, exponent_of(z)
    top = tl.maximum(nominal, of_z)
    total = with_sign_of(x ^ y, _aligned(product, top - nominal))
    total += with_sign_of(z, _aligned(significand_of(z, 24) << 3, top - of_z))
    size = tl.abs(total)
    size = tl.where(size >> PLACES >= 4, size & ~2, size)  # a carry of two places drops this bit
    result = scale(as_bits(with_sign_of(total, size).to(tl.float32)), top - (BIAS + PLACES))
    result = tl.where((product == 0) | (nominal < 0), flush(z), result)

    largest, size_z, sign = tl.maximum(x & MAGNITUDE, y & MAGNITUDE), z & MAGNITUDE, (x ^ y) & SIGN
    endless = (largest >= EXPONENT) | (nominal >= 255)
    undefined = (largest > EXPONENT) | (endless & ((product == 0) | (z == sign ^ (SIGN | EXPONENT))))
    result = tl.where(size_z == EXPONENT, z, tl.where(endless, sign | EXPONENT, result))
    return tl.where(undefined, sign | NAN, tl.where(size_z > EXPONENT, (z & SIGN) | NAN, result))


@triton.jit
def to_float(x: Block) -> Block:
    return as_bits(x.to(tl.float32))


@triton.jit
def to_integer(x: Block) -> Block:
    return tl.where((x & MAGNITUDE) >= TWO_TO_THE_31, (x >> 31) ^ MAGNITUDE, as_float(x).to(tl.int32))
