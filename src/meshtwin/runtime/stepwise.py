"""The path of an op that TTNN's host carries out step by step, looking at its memory and freeing tensors on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import Operand, Scope, check_full_tile, place_of
from meshtwin.runtime.parameters import Rule
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import Refusal


def step_by_step(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The rule's result for these arguments, once they have been checked. All that lie on a mesh lie on one."""
    return _checked(rule, args, **kwargs)


@on_a_queue
def _checked(rule: Rule, args: Sequence[Any], /, **kwargs: Any) -> Any:
    form, bound = rule.bind(args, kwargs)
    first = None
    for name, value in bound.arguments.items():
        if isinstance(value, Tensor):
            operand = Operand.of(allocated(name, value), Scope())
            operand.name = name
            check_full_tile(rule.name, operand)
        mesh = value.mesh if isinstance(value, Tensor) else value
        if isinstance(mesh, MeshDevice):
            first = first or open_mesh(name, mesh)
            if mesh is not first:
                raise Refusal(f"{name} is on another mesh: expected {place_of(first)}, got {place_of(mesh)}")
    return form.answer(bound, 0)
