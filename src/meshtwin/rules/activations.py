"""The ways in which a caller names an activation, and the functions that they mean."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from meshtwin.spec import Refusal, UnaryOpType, UnaryWithParam
from meshtwin.spec.configs import unary

Function: TypeAlias = Literal["RELU", "SILU", "GELU", "GELU_APPROX"]

_BY_NAME = {
    "relu": UnaryWithParam(UnaryOpType.RELU),
    "silu": UnaryWithParam(UnaryOpType.SILU),
    "gelu": UnaryWithParam(UnaryOpType.GELU, False),
    "gelu_approx": UnaryWithParam(UnaryOpType.GELU, True),
}


def function_of(name: str, activation: Any) -> Function:
    """GELU's parameter chooses the approximation, and without one it is approximate."""
    if isinstance(activation, str):
        if activation not in _BY_NAME:
            error = NotImplementedError if activation.upper() in UnaryOpType.__members__ else Refusal
            raise error(f"{name} {activation!r} is not implemented; there are {', '.join(map(repr, _BY_NAME))}")
        activation = _BY_NAME[activation]
    chosen = unary(name, activation)
    match chosen.op_type:
        case UnaryOpType.RELU:
            return "RELU"
        case UnaryOpType.SILU:
            return "SILU"
        case UnaryOpType.GELU:
            return "GELU_APPROX" if not chosen.params or chosen.params[0] else "GELU"
    raise NotImplementedError(f"{name} {chosen.op_type} is not implemented; there are RELU, SILU and GELU")
