"""The binary ops that overwrite their first operand."""

from __future__ import annotations

import inspect
from typing import Any

from meshtwin.ops._define.declaration import DECLARED, Like, example, op, with_keywords
from meshtwin.ops.eltwise import binary
from meshtwin.ops.eltwise.operands import ACTIVATIONS
from meshtwin.runtime.calls import Call, on_mesh

_KEYWORDS = {**ACTIVATIONS, "sub_core_grids": None, "sub_device_id": None}
_X, _POSITIVE = Like((2, 33, 80)), Like((80,), low=0.5)


def _in_place(function: Any, alias: str = "", names: tuple[str, str] = ("input_a", "input_b")) -> None:
    own, name = inspect.unwrap(function), function.__name__

    def rule(**options: Any) -> Call:
        a, b = on_mesh(names[0], options.pop(names[0])), options.pop(names[1])
        return own(a, b, output_tensor=a, **{key: value for key, value in options.items() if value is not None})

    operands = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in names]
    mode = {key: None for key in ["fast_and_approximate_mode"] if key in inspect.signature(own).parameters}
    doc = "The op without the underscore, written into the first operand, whose shape and dtype stay."
    facts: Any = {"ideal": DECLARED[name].ideal, "verified": None, "aliases": [alias] if alias else []}
    declare = op(example(_X, _POSITIVE), example(_X, 0.5), **facts)
    declare(with_keywords(f"{name}_", doc, rule, _KEYWORDS | mode, operands))


_in_place(binary.add, names=("input_tensor_a", "input_tensor_b"))
_in_place(binary.subtract, "sub_", ("input_tensor_a", "input_tensor_b"))
_in_place(binary.mul, "multiply_")
_in_place(binary.divide, "div_")
for _comparison in (binary.eq, binary.ne, binary.lt, binary.le, binary.gt, binary.ge):
    _in_place(_comparison)
for _logical in (binary.logical_and, binary.logical_or, binary.logical_xor):
    _in_place(_logical)
