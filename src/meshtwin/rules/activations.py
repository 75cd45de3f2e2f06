"""The ways in which a caller names an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from meshtwin.spec import Refusal, UnaryOpType, UnaryWithParam
from meshtwin.spec.configs import unary

Activation: TypeAlias = str | UnaryOpType | UnaryWithParam | Sequence[Any]  # the last is a type and its parameters

_NAMED = """
    relu relu6 gelu gelu_tanh silu sigmoid hardsigmoid hardtanh sqrt rsqrt exp recip log log1p tanh log2 log10 sin cos
    cosh sinh abs abs_int32 sign square softplus xielu hardmish mish
    erf hardswish expm1 exp2 elu logsigmoid neg floor ceil round
"""
_BY_NAME = {
    **{name: UnaryWithParam(UnaryOpType[name.upper()]) for name in _NAMED.split()},
    "selu": UnaryWithParam(UnaryOpType.SELU, 1.0507010221481323, 1.6732631921768188),
    "mish_approx": UnaryWithParam(UnaryOpType.MISH, True),
    "gelu_approx": UnaryWithParam(UnaryOpType.GELU, True),
    "sigmoid_approx": UnaryWithParam(UnaryOpType.SIGMOID, 4, True),
}


def activation_of(name: str, activation: Any) -> UnaryWithParam:
    """A matmul's, for which GELU without a parameter is the accurate one."""
    if not isinstance(activation, str):
        return unary(name, activation)
    if activation not in _BY_NAME:
        raise Refusal(f"{name} {activation!r} is unknown; use one of {', '.join(map(repr, _BY_NAME))}")
    return _BY_NAME[activation]


def binary_activation_of(name: str, activation: Any) -> UnaryWithParam:
    """Around a binary op, GELU without a parameter is the piecewise linear one."""
    chosen = activation_of(name, activation)
    bare = chosen == UnaryWithParam(UnaryOpType.GELU) and not isinstance(activation, str)
    return _BY_NAME["gelu_approx"] if bare else chosen
