"""The unary ops. Each is also an activation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops.eltwise.activations import also_activation, guessed, measured, tabulated, unary
from meshtwin.ops.eltwise.programs import whole_part
from meshtwin.programs import approximation, functions
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reciprocals import full_reciprocal, refined_reciprocal
from meshtwin.programs.values import Value, constant, larger, less, select, smaller
from meshtwin.programs.words import (
    MAGNITUDE,
    SIGN,
    even8,
    fit,
    flush,
    is_nan,
    is_zero,
    mad,
    negated,
    order,
    plus,
    signed_like,
    times,
    with_sign_of,
)
from meshtwin.spec import GeluVariant, Refusal, SigmoidMode, UnaryWithParam
from meshtwin.spec import UnaryOpType as Type

_POSITIVE = 0.1, 9.0
_SOFTPLUS_IS_LINEAR = 40.0  # from here, even in float64
_ALL_LANES = 4  # sigmoid's vector_mode
# The piecewise linear GELU: below each size, a slope and an intercept, which the chip holds in float16.
_GELU_PIECES = (
    (3.0, 0.5402, -0.1194),
    (2.0, 0.6099, -0.2635),
    (1.5, 0.6188, -0.2796),
    (1.0, 0.4939, -0.1604),
    (0.5, 0.1928, -0.00010443),
)

hardsigmoid = tabulated("hardsigmoid", F.hardsigmoid, Type.HARDSIGMOID)
hardswish = tabulated("hardswish", F.hardswish, Type.HARDSWISH)
expm1 = tabulated("expm1", torch.expm1, Type.EXPM1)
exp2 = tabulated("exp2", torch.exp2, Type.EXP2)
log_sigmoid = tabulated("log_sigmoid", F.logsigmoid, Type.LOGSIGMOID)


def _with_fast_mode(name: str, activation: Type, domain: tuple[float, float] = (-3, 3)) -> Callable[..., Any]:
    """An op of which only the default mode was measured."""
    ideal = getattr(torch, name, None) or getattr(F, name)

    def formula(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
        if fast_and_approximate_mode:
            t.guess("fast_and_approximate_mode")
        return measured(t, name, ideal, x)

    formula.__name__ = name
    return unary(ideal, activation, domain=domain)(formula)


sqrt = _with_fast_mode("sqrt", Type.SQRT, _POSITIVE)
log = _with_fast_mode("log", Type.LOG, _POSITIVE)
log2 = _with_fast_mode("log2", Type.LOG2, _POSITIVE)
erf = _with_fast_mode("erf", Type.ERF)
mish = _with_fast_mode("mish", Type.MISH)
tanh = _with_fast_mode("tanh", Type.TANH)


@unary(torch.exp, Type.EXP, in_float32=True)
def exp(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The fast mode is off by up to 3%."""
    if not t.fp32_dest:
        return t.measured("exp_fast" if fast_and_approximate_mode else "exp", x)
    if fast_and_approximate_mode:
        t.guess("fast exp in float32")
        return t.store(functions.fast_exponential(x))
    return functions.full_exponential(x)


@unary(torch.reciprocal, Type.RECIP, domain=_POSITIVE, in_float32=True)
def reciprocal(t: Kernel, x: Value) -> Value:
    return t.store(full_reciprocal(x)) if t.fp32_dest else t.measured("reciprocal", x)


@unary(torch.rsqrt, Type.RSQRT, domain=_POSITIVE)
def rsqrt(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    return measured(t, "rsqrt_fast" if fast_and_approximate_mode else "rsqrt", torch.rsqrt, x)


@unary(torch.log1p, Type.LOG1P, domain=(-0.9, 9))
def log1p(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    if fast_and_approximate_mode:
        t.guess("fast_and_approximate_mode")
    y = measured(t, "log1p", torch.log1p, x)
    near_minus_one = less(0.5, negated(x))
    return select(near_minus_one, measured(t, "log", torch.log, plus(1.0, x)), y) if t.fp32_dest else y


@unary(torch.sin, Type.SIN)
def sin(t: Kernel, x: Value) -> Value:
    return t.store(approximation.sine(x)) if t.fp32_dest else t.measured("sin", x)


@unary(torch.cos, Type.COS)
def cos(t: Kernel, x: Value) -> Value:
    return t.store(approximation.sine(x, quarter_turns=1)) if t.fp32_dest else t.measured("cos", x)


@unary(torch.sigmoid, Type.SIGMOID)
def sigmoid(t: Kernel, x: Value, *, vector_mode: int = _ALL_LANES, mode: SigmoidMode = SigmoidMode.Accurate) -> Value:
    if vector_mode not in (2, _ALL_LANES):
        raise Refusal(f"vector_mode is {vector_mode}; use 2 or {_ALL_LANES}")
    if (vector_mode, mode) != (_ALL_LANES, SigmoidMode.Accurate):
        t.guess("another vector_mode or mode than the default")
    return _wide_sigmoid(x) if t.fp32_dest else t.measured("sigmoid", x)


@unary(F.silu, Type.SILU, verified="eltwise")
def silu(t: Kernel, x: Value) -> Value:
    return times(x, _wide_sigmoid(x)) if t.fp32_dest else t.measured("silu", x)


def _wide_sigmoid(x: Value) -> Value:
    return refined_reciprocal(plus(1.0, functions.full_exponential(negated(x))), 2)


def _exact_gelu(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's own loses its relative accuracy below -5."""
    return x * torch.special.erfc(x * -(0.5**0.5)) / 2


def _tanh_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))


def _ideal_gelu(x: torch.Tensor, variant: GeluVariant = GeluVariant.Accurate) -> torch.Tensor:
    return F.gelu(x, approximate="tanh" if variant is GeluVariant.Tanh else "none")


@unary(_ideal_gelu, Type.GELU)
def gelu(
    t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False, variant: GeluVariant = GeluVariant.Accurate
) -> Value:
    """The fast mode is the variant `FastLut`, which is off by up to 0.024."""
    if variant is GeluVariant.Tanh:
        return measured(t, "gelu_tanh", _tanh_gelu, x)
    if not fast_and_approximate_mode and variant is GeluVariant.Accurate:
        return measured(t, "gelu", _exact_gelu, x)
    if not t.fp32_dest:
        return t.measured("gelu_fast", x)
    size, slope, intercept = x & MAGNITUDE, constant(0.5), constant(0)
    for end, *line in _GELU_PIECES:
        nearer_slope, nearer_intercept = torch.tensor(line).half().tolist()
        slope, intercept = (
            select(less(size, end), nearer_slope, slope),
            select(less(size, end), nearer_intercept, intercept),
        )
    return mad(x, 0.5, mad(slope, size, intercept))


also_activation(Type.GELU_TANH, UnaryWithParam(Type.GELU, False, GeluVariant.Tanh.value))


@unary(F.elu, Type.ELU)
def elu(t: Kernel, x: Value, *, alpha: float = 1.0) -> Value:
    return measured(t, "elu", F.elu, x) if alpha == 1 else guessed(t, "an alpha other than 1", F.elu, x, alpha)


@unary(F.softplus, Type.SOFTPLUS)
def softplus(t: Kernel, x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Value:
    if beta == 0:
        raise Refusal("beta is 0, by which softplus would divide; use another")
    if (beta, threshold) == (1, 20):
        return measured(t, "softplus", F.softplus, x)
    smooth = guessed(t, "another beta or threshold than the default", F.softplus, x, beta, _SOFTPLUS_IS_LINEAR)
    return select(less(order(threshold), order(times(x, beta))), flush(x), smooth)  # no polynomial follows a jump


@unary(torch.relu, Type.RELU, verified="eltwise", in_float32=True, on_integers=lambda n: larger(n, 0))
def relu(t: Kernel, x: Value) -> Value:
    return fit(larger(x, 0))


@unary(F.relu6, Type.RELU6, domain=(-3, 9), on_integers=lambda n: smaller(larger(n, 0), 6))
def relu6(t: Kernel, x: Value) -> Value:
    return flush(smaller(larger(x, 0), 6.0))


@unary(F.leaky_relu, Type.LEAKY_RELU, negative_slope=0.1)
def leaky_relu(t: Kernel, x: Value, negative_slope: float) -> Value:
    return select(x & SIGN, t.store(times(x, negative_slope)), x)


@unary(torch.neg, Type.NEG, on_integers=lambda n: 0 - n)
def neg(t: Kernel, x: Value) -> Value:
    return flush(negated(x))


@unary(torch.abs, Type.ABS, on_integers=lambda n: signed_like(n, n))
def abs(t: Kernel, x: Value) -> Value:
    """A NaN keeps its sign."""
    return select(is_nan(x), x, x & MAGNITUDE)


@unary(torch.square, Type.SQUARE, on_integers=lambda n: n * n)
def square(t: Kernel, x: Value) -> Value:
    return times(x, x) if t.fp32_dest else even8(times(x, x))


@unary(torch.sign, Type.SIGN)
def sign(t: Kernel, x: Value) -> Value:
    return select(is_zero(x), 0, with_sign_of(x, 1.0))


@unary(torch.floor, Type.FLOOR)
def floor(t: Kernel, x: Value) -> Value:
    return whole_part(x, towards=-1)


@unary(torch.ceil, Type.CEIL)
def ceil(t: Kernel, x: Value) -> Value:
    return whole_part(x, towards=1)


@unary(torch.round, Type.ROUND)
def round(t: Kernel, x: Value, *, decimals: int = 0) -> Value:
    """Ties go to even."""
    if not -38 < decimals < 38:
        raise ValueError(f"decimals must be from -37 to 37, not {decimals}")
    scaled = times(x, 10.0**decimals) if decimals else x
    whole = with_sign_of(x, plus(plus(scaled & MAGNITUDE, 2.0**23), -(2.0**23)))
    if decimals:
        t.guess("decimals other than 0")
        whole = t.store(times(whole, 10.0**-decimals))
    return flush(select(less(scaled & MAGNITUDE, 2.0**23), whole, x))
