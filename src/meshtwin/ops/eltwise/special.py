"""The special functions: those of the gamma and error families, Bessel's, and a few roots, powers and logarithms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise import float32
from meshtwin.ops.eltwise import programs as binary
from meshtwin.ops.eltwise.activations import unary
from meshtwin.ops.eltwise.binary import add, subtract
from meshtwin.ops.eltwise.vector_unit import (
    ROOT_SEED,
    absolute,
    between,
    chopped,
    coarse_log,
    coarse_root,
    hexadecimal,
    is_below,
    is_over,
    log,
    minus,
    rounded,
    signed_as,
    truncated,
)
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, constant, equal, select
from meshtwin.programs.words import (
    INFINITY,
    MAGNITUDE,
    SIGN,
    bfloat16_bits,
    even8,
    flush,
    mad,
    minimum,
    near,
    negated,
    plus,
    polynomial,
    times,
    to_float,
)
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig, Refusal
from meshtwin.spec import UnaryOpType as Type

_UNBLOCKED = DataType.BFLOAT16, DataType.FLOAT32
# A quotient of polynomials is its numerator and its denominator.
Quotient = tuple[Sequence[float], Sequence[float]]
_ERFC_NEAR: Quotient = (
    (1.3746744953e-2, -1.569198221e-1, 6.8185544014e-1, -1.3375675678, 1.000023365),
    (2.8375532478e-2, 2.5104774162e-2, -3.4568668343e-3, 4.3667086959e-1, -2.0801517367e-1, 1.0),
)
_ERFC_FAR: Quotient = (
    (-4.7387182178e-8, 9.1439767402e-7, -6.6162156145e-6, 2.1275576728e-5, -2.565523755e-5),
    (-2.1375391632e-2, 1.2677097321e-1, -1.3888636231e-1, -2.0572184026e-1, -1.6457208991e-1, 1.0),
)
_DIGAMMA_NEAR: Quotient = (
    (
        *(3.3629592167e-12, 2.334895477e-8, 6.4513715188e-6, 4.5299832709e-4, 1.1159370653e-2, 1.0760356486e-1),
        *(3.9686101675e-1, 3.541829586e-1, -7.0374596119e-1, -1.2459139824, -4.2596286535e-1),
    ),
    (
        *(3.3732798776e-9, 1.2610012732e-6, 1.1463041301e-4, 3.7117889151e-3, 4.9985647202e-2, 3.0081826448e-1),
        *(8.2736301422e-1, 1.0, 4.2596703768e-1, -6.3762914866e-8),
    ),
)
_DIGAMMA_FAR: Quotient = (
    (
        *(3.8530168912e-14, 2.296325497e-9, 4.9248967852e-6, 2.8495312547e-3, 6.1410588531e-1, 5.4774037756e1),
        *(2.0102400217e3, 2.6230285816e4, 5.5189096727e4, -2.7915017828e5, 1.3856337913e5),
    ),
    (
        *(2.5925175628e-10, 6.9240316615e-7, 4.7490052009e-4, 1.2061770104e-1, 1.289064791e1, 5.9383811201e2),
        *(1.1013851737e4, 6.3677231206e4, 1.0, -1.6724299601e5),
    ),
)
_NARROW_DIGAMMA: Quotient = (
    (8.7151519954e-2, 2.4847094727e2, 1.9496867188e4, 2.1398454688e5, 2.1532992188e5, -6.028705e5, -3.3767190625e5),
    (4.1351390839e1, 5.1246479492e3, 9.977571875e4, 4.089226875e5, 3.376015e5, 1.0),
)
_I0 = 1.5e-22, 7.24e-20, 2.9e-17, 9.39e-15, 2.4e-12, 4.71e-10, 6.78e-8, 6.781684028e-6, 4.340277778e-4, 0.015625, 0.25
_I1: dict[bool, Quotient] = {
    True: (
        (1.229355593e-12, 7.7937084564e-10, 2.0916867527e-7, 2.8397364076e-5, 1.9247245509e-3, 5.6819390506e-2, 0.5),
        (
            *(7.4301498523e-19, -3.0635529988e-16, -3.121817041e-13, 3.8127551116e-10, -1.97717128e-7),
            *(6.1268139689e-5, -1.1361218989e-2, 1.0),
        ),
    ),
    False: (
        (2.022349913e-5, 1.612629163e-3, 5.45035946e-2, 4.999273774e-1),
        (-2.507613299e-7, 1.033366075e-4, -1.624259107e-2, 1.0),
    ),
}
_I1_FAR = -3.3467922914e-1, -1.9748322314e-2, -4.367459156e-2, -4.665292532e-2, -1.4960495444e-1, 3.9894228967e-1
_STIRLING = -0.000595238, 0.0007936507, -0.0027777777, 0.0833333333
_LGAMMA_AT_ZEROS = {
    2.0: (-0.00738555, 0.02058081, -0.0673523, 0.32246703, 0.42278434),
    1.0: (-0.20738555, 0.27058081, -0.40068563, 0.82246703, -0.57721566),
}
_CUBE_ROOT = hexadecimal("1.04cdb2p-1 -1.403e6cp0 1.c09806p0")
# TTNN takes k! from the C library's tgammaf, and that of glibc 2.36 is a step off for these.
_INEXACT_FACTORIALS = {
    2: 2.000000238418579,
    3: 6.000000476837158,
    5: 120.00000762939453,
    9: 362880.03125,
    11: 39916804.0,
}
_DIRECT_TERMS = 6  # of polygamma's series


def _pieces(x: Value, near_piece: Quotient, start: float, far_piece: Quotient, steps: int) -> Value:
    """The second quotient from `start` on, with a reciprocal of so many steps."""
    is_near = is_below(x, start)
    top, bottom = (
        select(is_near, polynomial(x, *a), polynomial(x, *b)) for a, b in zip(near_piece, far_piece, strict=True)
    )
    return times(top, refined_reciprocal(bottom, steps))


@unary(torch.erfc, Type.ERFC, verified="unary", error=0.01)
def erfc(t: Kernel, x: Value) -> Value:
    """1 - erf(x). Beyond 5 it stays at its value there."""
    y = _pieces(minimum(absolute(x), 5.0), _ERFC_NEAR, 2.5, _ERFC_FAR, 1)
    return chopped(t, select(x & SIGN, minus(2.0, y), y))


@unary(torch.erfinv, Type.ERFINV, domain=(-0.95, 0.95), verified="unary", error=0.01)
def erfinv(t: Kernel, x: Value) -> Value:
    """The inverse of the error function, by Winitzki's approximation."""
    logarithm = log(minus(1.0, times(x, x)), wide=False)
    centre = mad(-0.5, logarithm, -4.330746750799873)
    spread = coarse_root(mad(centre, centre, negated(times(logarithm, 6.802721088435375))))
    return chopped(t, signed_as(x, coarse_root(plus(centre, spread))))


@unary(torch.i0, Type.I0, verified="unary")
def i0(t: Kernel, x: Value) -> Value:
    """The modified Bessel function of order 0, by twelve terms of its series, which fall short beyond 13."""
    return chopped(t, polynomial(times(x, x), *_I0, 1.0))


@unary(torch.special.i1, Type.I1, verified="unary")
def i1(t: Kernel, x: Value) -> Value:
    """The modified Bessel function of order 1. Beyond 88.5 it stays at its value there."""
    size = minimum(absolute(x), 88.5)
    x, square = signed_as(x, size), times(size, size)
    top, bottom = (polynomial(square, *each) for each in _I1[t.fp32_dest])
    inner = times(times(top, x), refined_reciprocal(bottom, 2))
    seed = ROOT_SEED - (size >> 1)
    c = times(negated(seed), times(size, seed))
    root = times(seed, mad(c, plus(2.2533049, c), 2.2825186))
    root = mad(mad(negated(root), times(size, root), 1.0), functions.doubled(root, -1), root)  # 1 / sqrt(size)
    growth = functions.full_exponential(size) if t.fp32_dest else float32.coarse_exponential(size)
    outer = times(times(growth, root), polynomial(times(root, root), *_I1_FAR))
    return rounded(t, select(is_over(size, 10.0), signed_as(x, outer), inner))


def _stirling(z: Value, logarithm: Value, series: Sequence[float]) -> Value:
    inverse = refined_reciprocal(z, 2)
    main = plus(mad(plus(z, -0.5), logarithm, negated(z)), 0.9189385332046727)
    return mad(inverse, polynomial(times(inverse, inverse), *series), main)


@unary(torch.lgamma, Type.LGAMMA, domain=(0.1, 9), verified="unary, eltwise_dtypes", error=0.003, dtypes=_UNBLOCKED)
def lgamma(t: Kernel, x: Value) -> Value:
    """The logarithm of the gamma function's size, by Stirling's series. Below 0.5 it is reflected."""
    is_reflected = is_below(x, 0.5)
    z = select(is_reflected, minus(1.0, x), x)
    fraction = t.store(minus(x, truncated(x)))
    if t.fp32_dest:
        y = _stirling(z, log(z), _STIRLING)
        for zero, series in _LGAMMA_AT_ZEROS.items():
            offset = plus(z, -zero)
            y = select(is_over(absolute(offset), 0.25), y, times(offset, polynomial(offset, *series)))
        y = select(is_below(absolute(plus(z, -0.5)), 0.01), 0.57236494, y)
        sine = flush(float32.sine(times(fraction, math.pi)))
    else:
        y = near(select(equal(x, 1.0) | equal(x, 2.0), 0, _stirling(z, coarse_log(z), _STIRLING[2:])))
        sine = t.measured("sin", even8(times(fraction, bfloat16_bits(math.pi, nearest=False))))
    sine = select(equal(flush(x), flush(binary.whole_part(x, towards=-1))), 0, absolute(sine))
    reflection = minus(1.1447298858, log(sine) if t.fp32_dest else t.measured("log", sine))
    y = select(is_reflected, minus(reflection, y), y)
    return rounded(t, select(equal(x & MAGNITUDE, INFINITY), INFINITY, y) if t.fp32_dest else y)


@op(example(Like(low=4, high=9)), ideal=lambda x: torch.mvlgamma(x, 4), verified="unary, eltwise_dtypes", error=0.005)
def multigammaln(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """The logarithm of the multivariate gamma function of 4 dimensions, as a sum of four `lgamma`."""
    where = {"memory_config": memory_config}
    total = lgamma(input_tensor, **where)
    for offset in (0.5, 1.0, 1.5):
        total = add(total, lgamma(subtract(input_tensor, offset, **where), **where), **where)
    return add(total, 3 * math.log(math.pi), **where)


@unary(torch.digamma, Type.DIGAMMA, domain=(0.1, 9), verified="unary", error=0.001)
def digamma(t: Kernel, x: Value) -> Value:
    """The derivative of `lgamma`. It is right only from 0.01 on."""
    if t.fp32_dest:
        inner = _pieces(x, _DIGAMMA_NEAR, 51.005, _DIGAMMA_FAR, 2)
    else:
        inner = times(polynomial(x, *_NARROW_DIGAMMA[0]), refined_reciprocal(polynomial(x, *_NARROW_DIGAMMA[1]), 2))
    inverse = refined_reciprocal(x, 2)
    square = times(inverse, inverse)
    outer = minus(mad(inverse, -0.5, coarse_log(x)), times(square, minus(0.0833333333, times(square, 0.0083333333))))
    return chopped(t, select(is_over(x, 102.0), select(equal(x, INFINITY), x, outer), inner))


@unary(lambda x, k: torch.polygamma(k, x), Type.POLYGAMMA, domain=(1, 9), verified="unary", k=2)
def polygamma(t: Kernel, x: Value, k: int) -> Value:
    """The `k`-th derivative of `digamma`, for a `k` from 1 to 11, and a positive x."""
    if not 1 <= k <= 11:
        raise Refusal(f"k is {k}; polygamma takes an order from 1 to 11")
    scale = np.float32((-1) ** (k + 1) * _INEXACT_FACTORIALS.get(k, math.factorial(k)))
    steps, total = 1 + t.fp32_dest, constant(0.0)

    def plus_power(first: Value, inverse: Value) -> Value:
        """total + first * inverse^k."""
        for _ in range(k - 1):
            first = times(first, inverse)
        return mad(first, inverse, total)

    for offset in range(_DIRECT_TERMS):
        inverse = refined_reciprocal(plus(x, float(offset)), steps)
        total = plus_power(times(inverse, float(scale)), inverse)
    # The rest of the series is Euler and Maclaurin's.
    inverse = refined_reciprocal(plus(x, float(_DIRECT_TERMS)), steps)
    series = [
        scale * np.float32(math.perm(k + n, n)) * np.float32(1 / by) for n, by in ((5, 30240), (3, -720), (1, 12))
    ]
    tail = polynomial(times(inverse, inverse), *map(float, series), float(scale / np.float32(k)))
    return rounded(t, plus_power(mad(float(scale) / 2, inverse, tail), inverse))


@unary(lambda x: x.sign() * x.abs() ** (1 / 3), Type.CBRT, verified="unary")
def cbrt(t: Kernel, x: Value) -> Value:
    """The cube root of each value."""
    size = absolute(x)
    word = signed_as(size, to_float(size & MAGNITUDE))
    inverse = mad(word, -1 / 768, float(np.float32(1418472267) / 256) + 2.0**23) << 8  # about 1 / cbrt(size)
    if t.fp32_dest:
        inverse = times(inverse, polynomial(times(times(size, inverse), times(inverse, inverse)), *_CUBE_ROOT))
    root = times(size, times(inverse, inverse))
    wide_mend = mad(mad(root, inverse, -1.0), -1 / 3, 1.0)
    mend = wide_mend if t.fp32_dest else polynomial(times(root, inverse), *_CUBE_ROOT)
    return rounded(t, times(signed_as(x, root), times(mend, mend)))


@unary(torch.log10, Type.LOG10, domain=(0.1, 9), verified="unary")
def log10(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The logarithm of each value to base 10."""
    return rounded(t, log(x, t.fp32_dest, 10, fast_and_approximate_mode))


def _ideal_logit(x: torch.Tensor, eps: float | None = None) -> torch.Tensor:
    return torch.logit(x if eps is None or eps < 0 else x.clamp(min(eps, 1 - eps), max(eps, 1 - eps)))


@unary(_ideal_logit, Type.LOGIT, domain=(0.05, 0.95), verified="unary, eltwise_dtypes", error=0.003)
def logit(t: Kernel, x: Value, *, eps: float | None = None) -> Value:
    """log(x / (1 - x)). With `eps`, x is first held that far from 0 and from 1."""
    if eps is not None and eps >= 0:
        if not t.fp32_dest and eps <= 0.5:
            eps = _in_bfloat16(eps)
        ends = sorted((eps, float(1 - np.float32(min(eps, 3e38)))))
        x = t.store(between(x, *(ends if t.fp32_dest else map(_in_bfloat16, ends))))
    x = pack(x, t.format)
    rest = minus(1.0, x) if t.fp32_dest else even8(minus(1.0, x))
    odds = binary.divide(t, binary.Pair(x, rest, (t.format, t.format), fast=False))
    return rounded(t, log(odds, t.fp32_dest))


def _in_bfloat16(number: float) -> float:
    return float(np.uint32(bfloat16_bits(number)).view(np.float32))


@unary(lambda x, exponent: torch.pow(exponent, x), Type.RPOW, verified="unary", error=0.003, exponent=1.5)
def rpow(t: Kernel, x: Value, exponent: float) -> Value:
    """A number to the power of each value. TTNN calls that number, which is the base, `exponent`."""
    base = constant(float(exponent))
    if t.fp32_dest:
        return rounded(t, functions.wide_tensor_power(base, x))
    return rounded(t, functions.power(base, x))
