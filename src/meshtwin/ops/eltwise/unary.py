"""The commonest unary ops. Each is also an activation. See section 2 of docs/spec/vector.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.ops.eltwise import float32, vector_unit
from meshtwin.ops.eltwise.activations import Integers, also_activation, unary
from meshtwin.ops.eltwise.programs import float32_reciprocal, whole_part
from meshtwin.ops.eltwise.vector_unit import chopped, is_below, is_over, minus, rounded, truncated
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.reciprocals import full_reciprocal, refined_reciprocal
from meshtwin.programs.values import Value, constant, larger, less, select, smaller, within
from meshtwin.programs.words import (
    MAGNITUDE,
    SIGN,
    even8,
    fit,
    flush,
    is_above,
    is_nan,
    is_zero,
    mad,
    near,
    negated,
    plus,
    signed_like,
    times,
    with_sign_of,
)
from meshtwin.runtime.guesses import Percent
from meshtwin.spec import DataType, GeluVariant, Refusal, SigmoidMode, Topic, UnaryWithParam
from meshtwin.spec import UnaryOpType as Type

_POSITIVE = 0.1, 9.0
_ALL_LANES = 4  # sigmoid's vector_mode
# The piecewise linear functions: below each size, a slope and an intercept.
_SIGMOID_PIECES = (2.0, 0.265625, -0.046875), (1.0, 0.2265625, 0.0)
_TANH_PIECES = (
    (3.0, 0.0390625, 0.8828125),
    (2.0, 0.0964355469, 0.76806641),
    (1.5, 0.28710938, 0.48193359),
    (1.0, 0.57617188, 0.192871094),
    (0.5, 0.96191406, 0.0),
)
_GELU_PIECES = (
    (3.0, 0.5402, -0.1194),
    (2.0, 0.6099, -0.2635),
    (1.5, 0.6188, -0.2796),
    (1.0, 0.4939, -0.1604),
    (0.5, 0.1928, -0.00010443),
)


def _by_register(t: Kernel, table: str, wide: Callable[[Value], Value], x: Value) -> Value:
    if not t.fp32_dest:
        return t.measured(table, x)
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    return wide(x)


def _wide_hardsigmoid(x: Value) -> Value:
    y = mad(x, 1 / 6, 0.5)
    return larger(select(is_over(y, 1.0), 1.0, y), 0)


@unary(F.hardsigmoid, Type.HARDSIGMOID)
def hardsigmoid(t: Kernel, x: Value) -> Value:
    """x / 6 + 1 / 2, held between 0 and 1."""
    return _by_register(t, "hardsigmoid", _wide_hardsigmoid, x)


@unary(F.hardswish, Type.HARDSWISH, verified="vector, eltwise_dtypes")
def hardswish(t: Kernel, x: Value) -> Value:
    """x * hardsigmoid(x)."""
    return _by_register(t, "hardswish", lambda x: times(_wide_hardsigmoid(x), x), x)


@unary(torch.expm1, Type.EXPM1)
def expm1(t: Kernel, x: Value) -> Value:
    """exp(x) - 1, without the loss of precision near 0."""
    return _by_register(t, "expm1", float32.expm1, x)


@unary(torch.exp2, Type.EXP2)
def exp2(t: Kernel, x: Value) -> Value:
    """2 to the power of each value."""
    return _by_register(t, "exp2", float32.exp2, x)


@unary(F.logsigmoid, Type.LOGSIGMOID, error=0.005)
def log_sigmoid(t: Kernel, x: Value) -> Value:
    """The logarithm of each value's sigmoid. Float32 is no more precise than bfloat16."""
    return _by_register(t, "log_sigmoid", float32.log_sigmoid, x)


@unary(torch.sqrt, Type.SQRT, domain=_POSITIVE)
def sqrt(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The square root of each value."""
    if fast_and_approximate_mode:
        return rounded(t, float32.sqrt(x, fast=True))
    return _by_register(t, "sqrt", float32.sqrt, x)


@unary(torch.rsqrt, Type.RSQRT, domain=_POSITIVE)
def rsqrt(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """1 / sqrt(x)."""
    fast = fast_and_approximate_mode
    return _by_register(t, "rsqrt_fast" if fast else "rsqrt", lambda x: float32.rsqrt(x, fast), x)


@unary(torch.log, Type.LOG, domain=_POSITIVE)
def log(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The natural logarithm of each value."""
    if fast_and_approximate_mode:
        return rounded(t, vector_unit.log(x, t.fp32_dest, fast=True))
    return _by_register(t, "log", vector_unit.log, x)


@unary(torch.log2, Type.LOG2, domain=_POSITIVE)
def log2(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The logarithm of each value to base 2."""
    if fast_and_approximate_mode:
        return rounded(t, vector_unit.log(x, t.fp32_dest, base=2, fast=True))
    return _by_register(t, "log2", lambda x: vector_unit.log(x, base=2), x)


@unary(torch.log1p, Type.LOG1P, domain=(-0.9, 9))
def log1p(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """log(1 + x), without the loss of precision near 0. The fast mode is the same kernel."""
    return _by_register(t, "log1p", vector_unit.log1p, x)


@unary(torch.erf, Type.ERF)
def erf(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The error function of each value."""
    if fast_and_approximate_mode:
        return chopped(t, float32.erf(x, t.fp32_dest, steps=1))
    return _by_register(t, "erf", float32.erf, x)


@unary(F.mish, Type.MISH)
def mish(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """x * tanh(softplus(x))."""
    if not fast_and_approximate_mode and not t.fp32_dest:
        return t.measured("mish", x)
    power = float32.coarse_exponential(x) if fast_and_approximate_mode else functions.full_exponential(x)
    power = power if t.fp32_dest else near(power)
    below = refined_reciprocal(mad(plus(power, 1.0), plus(power, 1.0), 1.0), 2 - fast_and_approximate_mode)
    return rounded(t, select(is_below(x, 8.0), times(x, times(times(power, plus(power, 2.0)), below)), x))


@unary(torch.tanh, Type.TANH, guesses=["`fast_and_approximate_mode`"])
def tanh(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """The hyperbolic tangent of each value. The fast mode is made of six straight lines, by an instruction that the
    simulator lacks."""
    if not fast_and_approximate_mode:
        return _by_register(t, "tanh", float32.tanh, x)
    t.guess(Percent("fast_and_approximate_mode"))
    return t.store(with_sign_of(x, _piecewise(x, _TANH_PIECES, (0, 1))))


@unary(torch.exp, Type.EXP)
def exp(t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False) -> Value:
    """e to the power of each value. The fast mode is off by up to 3%.

    Args:
        input_tensor: Floats on a device, in either layout.
        fast_and_approximate_mode: Whether to take a straight line to the result's bits.
        memory_config: Where the result lies; by default, as the input does.
        output_tensor: A tensor to write the result into.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([0.0, 1.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.exp(x)).tolist()
        [1.0, 2.71875]
    """
    if not fast_and_approximate_mode:
        return functions.full_exponential(x) if t.fp32_dest else t.measured("exp", x)
    return _by_register(t, "exp_fast", lambda x: flush(functions.fast_exponential(x)), x)


@unary(torch.reciprocal, Type.RECIP, domain=_POSITIVE)
def reciprocal(t: Kernel, x: Value) -> Value:
    """1 / x."""
    return t.store(full_reciprocal(x)) if t.fp32_dest else t.measured("reciprocal", x)


@unary(torch.sin, Type.SIN)
def sin(t: Kernel, x: Value) -> Value:
    """The sine of each value, in radians."""
    return _by_register(t, "sin", float32.sine, x)


@unary(torch.cos, Type.COS)
def cos(t: Kernel, x: Value) -> Value:
    """The cosine of each value, in radians."""
    return _by_register(t, "cos", lambda x: float32.sine(x, cosine=True), x)


@unary(torch.sigmoid, Type.SIGMOID, guesses=["a `vector_mode` of 2"])
def sigmoid(t: Kernel, x: Value, *, vector_mode: int = _ALL_LANES, mode: SigmoidMode = SigmoidMode.Accurate) -> Value:
    """1 / (1 + exp(-x)). The mode `FastApproximate` is made of straight lines, and is off by up to 0.12."""
    if vector_mode not in (2, _ALL_LANES):
        raise Refusal(f"vector_mode is {vector_mode}; use 2 or {_ALL_LANES}")
    if vector_mode != _ALL_LANES and mode is not SigmoidMode.AccurateWithFastExp:
        t.guess("a vector_mode of 2, with which the chip skips the right half of each tile")
    return _sigmoid(t, x, mode)


def _sigmoid(t: Kernel, x: Value, mode: SigmoidMode) -> Value:
    if mode is SigmoidMode.AccurateWithFastExp:
        total = chopped(t, plus(t.store(functions.fast_exponential(negated(x))), 1.0))
        return t.store(full_reciprocal(total)) if t.fp32_dest else t.measured("reciprocal", total)
    if mode is SigmoidMode.Accurate:
        return _by_register(t, "sigmoid", _wide_sigmoid, x)
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    return t.store(plus(_piecewise(x, _SIGMOID_PIECES, (0, 0.5)) ^ x & SIGN, 0.5))


@unary(torch.sigmoid, verified="unary")
def sigmoid_accurate(t: Kernel, x: Value, fast_and_approximate_mode: bool = False) -> Value:
    """`sigmoid` in its mode `Accurate`, or if fast, `AccurateWithFastExp`."""
    return _sigmoid(t, x, SigmoidMode.AccurateWithFastExp if fast_and_approximate_mode else SigmoidMode.Accurate)


@unary(F.silu, Type.SILU, verified="eltwise", aliases=["swish"])
def silu(t: Kernel, x: Value) -> Value:
    """x * sigmoid(x), which is also called swish.

    Args:
        input_tensor: Floats on a device, in either layout.
        memory_config: Where the result lies; by default, as the input does.
        output_tensor: A tensor to write the result into.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([0.0, 16.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.silu(x)).tolist()
        [0.0, 16.0]
    """
    return _by_register(t, "silu", lambda x: times(x, _wide_sigmoid(x)), x)


def _wide_sigmoid(x: Value) -> Value:
    return refined_reciprocal(plus(1.0, functions.full_exponential(negated(x))), 2)


def _piecewise(x: Value, pieces: Sequence[tuple[float, float, float]], beyond: tuple[float, float]) -> Value:
    """A line in |x|, whose slope and intercept the chip holds in float16."""
    size, line = x & MAGNITUDE, [constant(float(each)) for each in beyond]
    for end, *nearer in pieces:
        line = [select(less(size, end), float(np.float16(a)), b) for a, b in zip(nearer, line, strict=True)]
    return mad(line[0], size, line[1])


def _ideal_gelu(x: torch.Tensor, variant: GeluVariant = GeluVariant.Accurate) -> torch.Tensor:
    return F.gelu(x, approximate="tanh" if variant is GeluVariant.Tanh else "none")


@unary(_ideal_gelu, Type.GELU)
def gelu(
    t: Kernel, x: Value, *, fast_and_approximate_mode: bool = False, variant: GeluVariant = GeluVariant.Accurate
) -> Value:
    """x times the normal distribution's share below x. The fast mode, `FastLut`, is off by up to 0.024.

    Args:
        input_tensor: Floats on a device, in either layout.
        fast_and_approximate_mode: Whether to take the variant `FastLut`, which is made of straight lines.
        variant: `Accurate`, `FastLut`, or `Tanh`, which is PyTorch's approximation.
        memory_config: Where the result lies; by default, as the input does.
        output_tensor: A tensor to write the result into.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([-8.0, 0.0, 8.0]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.gelu(x)).tolist()
        [0.0, 0.0, 8.0]
    """
    if variant is GeluVariant.Tanh:
        return _by_register(t, "gelu_tanh", float32.tanh_gelu, x)
    if not fast_and_approximate_mode and variant is GeluVariant.Accurate:
        return _by_register(t, "gelu", float32.gelu, x)
    return mad(x, 0.5, _piecewise(x, _GELU_PIECES, (0.5, 0))) if t.fp32_dest else t.measured("gelu_fast", x)


also_activation(Type.GELU_TANH, UnaryWithParam(Type.GELU, False, GeluVariant.Tanh.value))


@unary(F.softplus, Type.SOFTPLUS, error=1e-5)
def softplus(t: Kernel, x: Value, *, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """log(1 + exp(`beta` * x)) / `beta`, or x where `beta` * x is above `threshold`."""
    if (beta, threshold) == (1, 20) and not t.fp32_dest:
        return t.measured("softplus", x)
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    scaled = times(x, float(beta))
    y = times(float32.softplus_of_scaled(scaled, t.fp32_dest), float32_reciprocal(beta))
    return select(is_above(scaled, float(threshold)), x, y if t.fp32_dest else near(y))


@unary(torch.relu, Type.RELU, verified="eltwise", on_integers=Integers(lambda n: larger(n, 0), lambda n: n))
def relu(t: Kernel, x: Value) -> Value:
    """x where it is positive, and 0 elsewhere."""
    return fit(larger(x, 0))


_UP_TO_6 = Integers(lambda n: smaller(larger(n, 0), 6), lambda n: select(within(n, 6), n, 6))


@unary(F.relu6, Type.RELU6, domain=(-3, 9), on_integers=_UP_TO_6)
def relu6(t: Kernel, x: Value) -> Value:
    """Each value, held between 0 and 6."""
    return flush(smaller(larger(x, 0), 6.0))


@unary(F.leaky_relu, Type.LEAKY_RELU, on_integers=Integers(None, lambda n, **_: n), negative_slope=0.1)
def leaky_relu(t: Kernel, x: Value, negative_slope: float) -> Value:
    """x where it is positive, and x * `negative_slope` elsewhere."""
    return select(x & SIGN, t.store(times(x, negative_slope)), x)


@unary(torch.neg, Type.NEG, on_integers=Integers(lambda n: 0 - n))
def neg(t: Kernel, x: Value) -> Value:
    """Each value, with the other sign."""
    return flush(negated(x))


@unary(torch.abs, Type.ABS, on_integers=Integers(lambda n: signed_like(n, n), lambda n: n))
def abs(t: Kernel, x: Value) -> Value:
    """The absolute value of each. A NaN keeps its sign."""
    return select(is_nan(x), x, x & MAGNITUDE)


@unary(torch.square, Type.SQUARE, on_integers=Integers(lambda n: n * n, lambda n: n * n, [DataType.UINT8]))
def square(t: Kernel, x: Value) -> Value:
    """x * x. Integers wrap round."""
    return times(x, x) if t.fp32_dest else even8(times(x, x))


@unary(torch.sign, Type.SIGN)
def sign(t: Kernel, x: Value) -> Value:
    """-1, 0 or 1, as each value is negative, zero or positive."""
    return select(is_zero(x), 0, with_sign_of(x, 1.0))


@unary(torch.floor, Type.FLOOR)
def floor(t: Kernel, x: Value) -> Value:
    """Each value, rounded down to a whole number."""
    return whole_part(x, towards=-1)


@unary(torch.ceil, Type.CEIL)
def ceil(t: Kernel, x: Value) -> Value:
    """Each value, rounded up to a whole number."""
    return whole_part(x, towards=1)


@unary(torch.trunc, Type.TRUNC, verified="unary")
def trunc(t: Kernel, x: Value) -> Value:
    """Each value, rounded towards 0 to a whole number."""
    return flush(truncated(x))


@unary(torch.frac, Type.FRAC, verified="unary")
def frac(t: Kernel, x: Value) -> Value:
    """What each value has beyond a whole number, with its sign."""
    return t.store(minus(x, truncated(x)))


@unary(torch.round, Type.ROUND)
def round(t: Kernel, x: Value, *, decimals: int = 0) -> Value:
    """Each value, rounded to so many `decimals`. Ties go to even."""
    if not -38 < decimals < 38:
        raise ValueError(f"decimals must be from -37 to 37, not {decimals}")
    scaled = times(x, 10.0**decimals) if decimals else x
    whole = with_sign_of(x, plus(plus(scaled & MAGNITUDE, 2.0**23), -(2.0**23)))
    whole = select(less(scaled & MAGNITUDE, 2.0**23), whole, scaled)
    return chopped(t, times(10.0**-decimals, whole)) if decimals else flush(whole)
