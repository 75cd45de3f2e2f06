"""The ways in which a caller names an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from meshtwin.spec import Refusal, UnaryOpType, UnaryWithParam
from meshtwin.spec.configs import unary

Activation: TypeAlias = str | UnaryOpType | UnaryWithParam | Sequence[Any]  # the last is a type and its parameters

_BY_NAME = {
    **{each.name.lower(): UnaryWithParam(each) for each in UnaryOpType if each is not UnaryOpType.LEAKY_RELU},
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
