"""The chip's roundings and sums, on float32 bit patterns held in int32.

They hold for every input, whatever the GPU does with denormals: exponent 255 is an ordinary exponent, and denormals
count as zero.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Block: TypeAlias = tl.tensor

SIGN = tl.constexpr(-(2**31))
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
BIAS = tl.constexpr(127)
ABSENT = tl.constexpr(-4096)  # the exponent of nothing: below every real one


@triton.jit
def as_float(bits: Block) -> Block:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(x: Block) -> Block:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def exponent_of(x: Block) -> Block:
    return (x >> 23) & 255


@triton.jit
def flush(x: Block) -> Block:
    return tl.where((x & EXPONENT) == 0, 0, x)


@triton.jit
def fit(x: Block) -> Block:
    return flush(tl.minimum(x & MAGNITUDE, EXPONENT) | (x & SIGN))


@triton.jit
def with_sign_of(x: Block, magnitude: Block) -> Block:
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def chop(x: Block, BITS: tl.constexpr) -> Block:
    return x & -(1 << (24 - BITS))


@triton.jit
def round_away(x: Block, BITS: tl.constexpr) -> Block:
    return (x + (1 << (24 - BITS) >> 1)) & -(1 << (24 - BITS))


@triton.jit
def round_even_to_bf16(x: Block) -> Block:
    return (x + 0x7FFF + ((x >> 16) & 1)) & -0x10000


@triton.jit
def significand_of(x: Block, BITS: tl.constexpr) -> Block:
    """Its top bits as an integer, or 0 for zero and denormals."""
    return tl.where((x & EXPONENT) == 0, 0, ((x & 0x7FFFFF) | 0x800000) >> (24 - BITS))


@triton.jit
def shift_up(x: Block, shift: Block) -> Block:
    """x / 2^shift, with ties toward +infinity."""
    return (((x + x) >> tl.minimum(shift, 31)) + 1) >> 1


@triton.jit
def units_away(x: Block, top: Block, BITS: tl.constexpr) -> Block:
    """x / 2^(top - BITS + 1), with ties away."""
    return with_sign_of(x, shift_up(significand_of(x, BITS), top - exponent_of(x)))


@triton.jit
def scale(x: Block, power: Block) -> Block:
    """fit(x * 2^power), for an x that is zero or normal."""
    exponent = exponent_of(x) + power
    scaled = tl.where(exponent >= 255, (x & SIGN) | EXPONENT, x + (power << 23))
    return tl.where((exponent <= 0) | (x == 0), 0, scaled)


@triton.jit
def to_float_away(x: Block) -> Block:
    """The bits of an integer below 2^30, rounded to 24 bits with ties away."""
    magnitude = tl.abs(x)
    past_the_tie = magnitude + magnitude + (magnitude >= (1 << 24)).to(tl.int32)
    return as_bits(past_the_tie.to(tl.float32) * 0.5) | (x & SIGN)


@triton.jit
def from_units(units: Block, top: Block, FP32_DEST: tl.constexpr) -> Block:
    """The register's value for so many multiples of 2^(top - 10)."""
    total = as_bits(units.to(tl.float32))
    if not FP32_DEST:
        total = round_away(total, 8)
    return scale(total, top - (BIAS + 10))


@triton.jit
def add(a: Block, b: Block, FP32_DEST: tl.constexpr) -> Block:
    top = tl.maximum(exponent_of(a), exponent_of(b))
    return from_units(units_away(a, top, 11) + units_away(b, top, 11), top, FP32_DEST)


@triton.jit
def add_even(a: Block, b: Block, FP32_DEST: tl.constexpr) -> Block:
    """fit(a + b) with ties to even."""
    shift = tl.maximum(exponent_of(a), exponent_of(b)) - BIAS
    total = as_bits(as_float(scale(flush(a), -shift)) + as_float(scale(flush(b), -shift)))
    if not FP32_DEST:
        total = round_even_to_bf16(total)
    return scale(flush(total), shift)
