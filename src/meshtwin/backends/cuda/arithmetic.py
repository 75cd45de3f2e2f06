"""The chip's roundings, sums and products, on float32 bit patterns held in int32.

They hold for every input, whatever the GPU does with denormals: exponent 255 is an ordinary exponent, and denormals
count as zero. csrc/kernels/arithmetic.h has the same functions for the CPU.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from meshtwin.backends.protocol import Arithmetic

Block: TypeAlias = tl.tensor

SIGN = tl.constexpr(-(2**31))
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
EXPONENT = tl.constexpr(0x7F800000)
BIAS = tl.constexpr(127)
ABSENT = tl.constexpr(-4096)  # the exponent of nothing: below every real one

ADD, ADD_WIDE, MUL_VECTOR, MUL_MATRIX, MUL_EXACT, ADD_VECTOR, ADD_EXACT = (
    tl.constexpr(int(each)) for each in Arithmetic
)
NO_FUNCTION, RELU, TABLE = (tl.constexpr(each) for each in range(3))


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
    return (x + (1 << (23 - BITS))) & -(1 << (24 - BITS))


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
def from_units(units: Block, top: Block, WIDE: tl.constexpr) -> Block:
    """The register's value for so many multiples of 2^(top - 10)."""
    total = as_bits(units.to(tl.float32))
    if not WIDE:
        total = round_away(total, 8)
    return scale(total, top - (BIAS + 10))


@triton.jit
def add(a: Block, b: Block, WIDE: tl.constexpr) -> Block:
    top = tl.maximum(exponent_of(a), exponent_of(b))
    return from_units(units_away(a, top, 11) + units_away(b, top, 11), top, WIDE)


@triton.jit
def add_three(own: Block, left: Block, right: Block, WIDE: tl.constexpr) -> Block:
    """The last sum of a ring: `own` and `left` are added on top of a register that holds `right`."""
    pair_top = tl.maximum(exponent_of(own), exponent_of(left))
    top = tl.maximum(pair_top, exponent_of(right))
    pair = units_away(own, pair_top, 11) + units_away(left, pair_top, 11)
    if WIDE:
        units = shift_up(pair << 13, top - pair_top) + units_away(chop(right, 11), top, 24)
        total = scale(to_float_away(units), top - (BIAS + 23))
    else:
        total = from_units(shift_up(pair, top - pair_top) + units_away(right, top, 11), top, False)
    return total


@triton.jit
def add_even(a: Block, b: Block, WIDE: tl.constexpr) -> Block:
    """fit(a + b) with ties to even."""
    shift = tl.maximum(exponent_of(a), exponent_of(b)) - BIAS
    total = as_bits(as_float(scale(flush(a), -shift)) + as_float(scale(flush(b), -shift)))
    if not WIDE:
        total = round_even_to_bf16(total)
    return scale(flush(total), shift)


@triton.jit
def multiply_exact(a: Block, b: Block) -> Block:
    product = as_bits(as_float((a & ~EXPONENT) | (BIAS << 23)) * as_float((b & ~EXPONENT) | (BIAS << 23)))
    zero = (exponent_of(a) == 0) | (exponent_of(b) == 0)
    return scale(tl.where(zero, 0, product), exponent_of(a) + exponent_of(b) - 2 * BIAS)


@triton.jit
def multiply_vector(a: Block, b: Block) -> Block:
    product = round_even_to_bf16(multiply_exact(chop(a, 11), chop(b, 11)))
    not_finite = (exponent_of(a) == 255) | (exponent_of(b) == 255)
    return tl.where(not_finite & (a != 0) & (b != 0), ((a ^ b) & SIGN) | EXPONENT, product)


@triton.jit
def multiply_matrix(a: Block, b: Block) -> Block:
    whole_a, whole_b = significand_of(a, 11), significand_of(b, 11)
    nominal = tl.where((whole_a == 0) | (whole_b == 0), ABSENT, exponent_of(a) + exponent_of(b) - BIAS)
    total = tl.zeros_like(nominal)
    for term in tl.static_range(4):
        # The parts of `a` are in halves of their unit, since the low one has six bits.
        of_a = whole_a & 63 if term % 2 else (whole_a >> 6) * 2
        of_b = (whole_b & 15) * 8 if term // 2 else whole_b >> 4
        term_top = nominal - (5 * (term % 2) + 7 * (term // 2))
        top = tl.maximum(term_top, exponent_of(total))
        units = shift_up(with_sign_of(a ^ b, of_a * of_b), top - term_top + 1)
        total = tl.where(term_top <= 0, total, from_units(units + units_away(total, top, 11), top, False))
    return total


@triton.jit
def combine(a: Block, b: Block, ARITHMETIC: tl.constexpr) -> Block:
    if ARITHMETIC == MUL_VECTOR:
        result = multiply_vector(a, b)
    elif ARITHMETIC == MUL_MATRIX:
        result = multiply_matrix(a, b)
    elif ARITHMETIC == MUL_EXACT:
        result = multiply_exact(a, b)
    elif ARITHMETIC == ADD_VECTOR:
        result = add_even(chop(a, 11), chop(b, 11), False)
    elif ARITHMETIC == ADD_EXACT:
        result = add_even(a, b, True)
    else:
        result = add(a, b, ARITHMETIC == ADD_WIDE)
    return result


@triton.jit
def activate(x: Block, table: Block, FUNCTION: tl.constexpr) -> Block:
    if FUNCTION == RELU:
        x = tl.where(x < 0, 0, fit(x))
    if FUNCTION == TABLE:
        x = tl.load(table + ((x >> 16) & 0xFFFF))
    return x
