"""The activation functions that bend or cut off a straight line, beyond the commonest, which are in `unary`."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.ops.eltwise.activations import Integers, unary
from meshtwin.ops.eltwise.programs import float32_reciprocal
from meshtwin.ops.eltwise.vector_unit import (
    LOG2_E,
    absolute,
    between,
    chopped,
    count_of,
    is_below,
    is_over,
    minus,
    rounded,
    signed_as,
    split_by_ln_2,
)
from meshtwin.programs import functions
from meshtwin.programs.functions import ROUNDER
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, constant, larger, less, select, smaller
from meshtwin.programs.words import (
    MAGNITUDE,
    SIGN,
    bfloat16_bits,
    exponent_field,
    is_zero,
    mad,
    maximum,
    minimum,
    plus,
    polynomial,
    times,
)
from meshtwin.spec import Refusal
from meshtwin.spec import UnaryOpType as Type

_EXPM1_OVER_X = {
    True: (1.394858351e-3, 8.3691505715e-3, 4.16662395e-2, 1.6666504741e-1, 0.5, 1.0),
    False: (8.3751315251e-3, 4.1875664145e-2, 1.6666433215e-1, 4.9999371171e-1, 1.0),
}
_TANHSHRINK = {
    True: (
        *(4.207926977e-4, -2.5107525289e-3, 8.2192532718e-3, -2.1660288796e-2),
        *(5.3934831172e-2, -1.3333128393e-1, 3.3333331347e-1),
    ),
    False: (-1.076292526e-2, 4.8076551408e-2, -1.3223160803e-1, 3.3329936862e-1),
}
_COARSE_TANH = 5.3348409333e-2, -4.0859283753e-1, 1.0561303143, 6.1829000893e-2
_XIELU = (
    *(1.9958837947342545e-4, 1.400390756316483e-3, 8.333188481628895e-3),
    *(4.166508838534355e-2, 0.1666666716337204, 0.5000000596046448),
)
_XIELU_EDGE = -1e-6


def _negative_expm1(t: Kernel, x: Value) -> Value:
    """exp(x) - 1, for an x that is not positive."""
    x = maximum(x, -87.0)
    doublings = mad(x, LOG2_E, ROUNDER)
    rest = split_by_ln_2(x, count_of(doublings))
    power = functions.doubled(constant(1.0), doublings - ROUNDER)
    return mad(power, times(rest, polynomial(rest, *_EXPM1_OVER_X[t.fp32_dest])), plus(power, -1.0))


@unary(F.elu, Type.ELU, verified="vector, unary")
def elu(t: Kernel, x: Value, *, alpha: float = 1.0) -> Value:
    """x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""
    if alpha == 1 and not t.fp32_dest:
        return t.measured("elu", x)
    return rounded(t, select(x & SIGN, times(float(alpha), _negative_expm1(t, x)), x))


@unary(F.celu, Type.CELU, verified="unary")
def celu(t: Kernel, x: Value, *, alpha: float = 1.0) -> Value:
    """x where it is positive, and `alpha` * (exp(x / `alpha`) - 1) elsewhere."""
    bent = times(float(alpha), _negative_expm1(t, times(float32_reciprocal(alpha), x)))
    return rounded(t, select(x & SIGN, bent, x))


@unary(lambda x, scale=1.0507, alpha=1.67326: scale * F.elu(x, alpha), Type.SELU, verified="unary")
def selu(t: Kernel, x: Value, *, scale: float = 1.0507, alpha: float = 1.67326) -> Value:
    """`scale` times `elu`."""
    bent = times(times(float(scale), float(alpha)), _negative_expm1(t, x))
    return rounded(t, select(x & SIGN, bent, times(float(scale), x)))


def _ideal_xielu(x: torch.Tensor, alpha_p: float = 0.8, alpha_n: float = 0.8) -> torch.Tensor:
    return torch.where(x > 0, alpha_p * x * x, alpha_n * (torch.expm1(x.clamp(max=_XIELU_EDGE)) - x)) + x / 2


@unary(_ideal_xielu, Type.XIELU, verified="unary")
def xielu(t: Kernel, x: Value, *, alpha_p: float = 0.8, alpha_n: float = 0.8) -> Value:
    """x / 2, and `alpha_p` * x * x where x is positive, or `alpha_n` * (exp(x) - 1 - x) elsewhere."""
    doublings = plus(maximum(times(x, LOG2_E), -126.5), ROUNDER)
    series, count = functions.series_exponential(split_by_ln_2(x, count_of(doublings))), doublings - ROUNDER
    power = select(less(0, exponent_field(series) + count), functions.doubled(series, count), 0)
    curve = select(is_over(x, -0.5), times(times(x, x), polynomial(x, *_XIELU)), minus(plus(power, -1.0), x))
    curve = select(is_below(x, _XIELU_EDGE), curve, minus(-9.999995427e-7, x))
    half = times(0.5, x)
    return rounded(t, select(is_over(x, 0), mad(times(float(alpha_p), x), x, half), mad(float(alpha_n), curve, half)))


@unary(lambda x: x * (x / 2 + 1).clamp(0, 1), Type.HARDMISH, verified="unary")
def hardmish(t: Kernel, x: Value) -> Value:
    """x times x / 2 + 1, which is held between 0 and 1."""
    return chopped(t, times(x, between(mad(x, 0.5, 1.0), 0.0, 1.0)))


@unary(F.hardtanh, Type.HARDTANH, verified="unary")
def hardtanh(t: Kernel, x: Value, *, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """Each value, held between `min_val` and `max_val`."""
    return chopped(t, between(x, min_val, max_val))


@unary(F.hardshrink, Type.HARDSHRINK, verified="unary")
def hardshrink(t: Kernel, x: Value, *, lambd: float = 0.5) -> Value:
    """0 for each value whose size is at most `lambd`. The others stay."""
    edge = float(lambd) if t.fp32_dest else bfloat16_bits(float(lambd))
    return select(is_below(edge, x & MAGNITUDE), x, 0)


@unary(F.softshrink, Type.SOFTSHRINK, verified="unary")
def softshrink(t: Kernel, x: Value, *, lambd: float = 0.5) -> Value:
    """Each value, moved towards 0 by `lambd`, but not past it."""
    return chopped(t, minus(x, between(x, -float(lambd), lambd)))


@unary(F.softsign, Type.SOFTSIGN, verified="unary")
def softsign(t: Kernel, x: Value) -> Value:
    """x / (1 + abs(x))."""
    return chopped(t, times(x, refined_reciprocal(plus(absolute(x), 1.0), 2)))


@unary(F.tanhshrink, Type.TANHSHRINK, verified="unary")
def tanhshrink(t: Kernel, x: Value) -> Value:
    """x - tanh(x), without the loss of precision near 0."""
    size, square = x & MAGNITUDE, times(x, x)
    if t.fp32_dest:
        share = refined_reciprocal(plus(1.0, functions.full_exponential(times(-2.0, minimum(size, 9.0)))), 2)
        outer = signed_as(x, minus(size, mad(2.0, share, -1.0)))
    else:
        outer = minus(x, signed_as(x, minimum(polynomial(size, *_COARSE_TANH), 1.0)))
    inner = times(times(x, square), polynomial(square, *_TANHSHRINK[t.fp32_dest]))
    return rounded(t, select(is_over(size, 1.0), outer, inner))


@unary(F.threshold, Type.THRESHOLD, verified="unary", threshold=0.5, value=2.0)
def threshold(t: Kernel, x: Value, threshold: float, value: float) -> Value:
    """x where it is above `threshold`, and `value` elsewhere."""
    return select(is_over(x, float(threshold)), x, t.store(constant(float(value))))


@unary(lambda x, value: torch.where(x == 0, value, (x > 0).to(x.dtype)), Type.HEAVISIDE, verified="unary", value=0.5)
def heaviside(t: Kernel, x: Value, value: float) -> Value:
    """0 where x is negative, 1 where it is positive, and `value` at 0."""
    return t.store(select(is_zero(x), float(value), select(x & SIGN, 0, 1.0)))


def _unsigned_bound(name: str, bound: float) -> int:
    if not 0 <= bound < 2**32:
        raise Refusal(f"{name} is {bound}, but the tensor is unsigned; give a bound from 0 to {2**32 - 1}")
    return int(bound) ^ SIGN


def _signed_bound(bound: float) -> int:
    return int(np.clip(np.nan_to_num(bound), -(2**31), 2**31 - 1))


_CAPPED = Integers(
    lambda n, upper_limit: larger(smaller(n, _signed_bound(upper_limit)), 0),
    lambda n, upper_limit: smaller(n ^ SIGN, _unsigned_bound("upper_limit", upper_limit)) ^ SIGN,
)
_RAISED = Integers(
    lambda n, lower_limit: larger(n, _signed_bound(lower_limit)),
    lambda n, lower_limit: larger(n ^ SIGN, _unsigned_bound("lower_limit", lower_limit)) ^ SIGN,
)


@unary(
    lambda x, upper_limit: x.clamp(max=upper_limit).relu(),
    Type.RELU_MAX,
    verified="unary",
    on_integers=_CAPPED,
    upper_limit=2,
)
def relu_max(t: Kernel, x: Value, upper_limit: float) -> Value:
    """Each value, held between 0 and `upper_limit`."""
    x = select(is_over(x, float(upper_limit)), float(upper_limit), x)
    return t.store(larger(x, 0))


@unary(
    lambda x, lower_limit: x.clamp(min=lower_limit), Type.RELU_MIN, verified="unary", on_integers=_RAISED, lower_limit=1
)
def relu_min(t: Kernel, x: Value, lower_limit: float) -> Value:
    """Each value, or `lower_limit` if that is larger."""
    return t.store(maximum(x, float(lower_limit)))
