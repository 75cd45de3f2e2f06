"""The binary ops that overwrite their first operand."""

from __future__ import annotations

from inspect import Parameter
from typing import Any

from meshtwin.ops._define.declaration import DECLARED, SUB_CORE_GRIDS, Like, example, keyword, op
from meshtwin.ops.eltwise import binary, binary_functions
from meshtwin.ops.eltwise.operands import ACTIVATIONS
from meshtwin.runtime.operands import Operand
from meshtwin.spec import SubDeviceId

_KEYWORDS = *ACTIVATIONS, SUB_CORE_GRIDS, keyword("sub_device_id", SubDeviceId)
_FAST = keyword("fast_and_approximate_mode", bool)
_X, _POSITIVE = Like((2, 33, 80)), Like((80,), low=0.5)


def _in_place(function: Any, alias: str = "", names: tuple[str, str] = ("input_a", "input_b")) -> None:
    def rule(**options: Any) -> Operand:
        a, b = map(options.pop, names)
        return function(a, b, output_tensor=a, **{key: value for key, value in options.items() if value is not None})

    kinds = zip(names, (Operand, Operand | float), strict=True)
    operands = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in kinds]
    op(
        example(_X, _POSITIVE),
        *[example(_X, 0.5)] * (function.__module__ == binary.__name__),
        ideal=DECLARED[function.__name__].ideal,
        error=DECLARED[function.__name__].error,
        verified=None,
        aliases=[alias] if alias else [],
        name=f"{function.__name__}_",
        doc=f"`{function.__name__}`, written into the first operand, whose shape and dtype stay.",
        options=[*operands, *_KEYWORDS, *[_FAST] * (_FAST.name in function.__signature__.parameters)],
    )(rule)


_in_place(binary.add, names=("input_tensor_a", "input_tensor_b"))
_in_place(binary.subtract, "sub_", ("input_tensor_a", "input_tensor_b"))
_in_place(binary.mul, "multiply_")
_in_place(binary.divide, "div_")
for _comparison in (binary.eq, binary.ne, binary.lt, binary.le, binary.gt, binary.ge):
    _in_place(_comparison)
for _logical in (binary.logical_and, binary.logical_or, binary.logical_xor):
    _in_place(_logical)
for _name in ("rsub", "ldexp", "logaddexp", "logaddexp2", "squared_difference", "bias_gelu"):
    _in_place(getattr(binary_functions, _name))
