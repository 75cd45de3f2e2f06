"""The path of an op that TTNN's host carries out step by step, looking at its memory and freeing tensors on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import Operand, Scope, check_full_tile, place_of
from meshtwin.runtime.parameters import Form, Rule
from meshtwin.runtime.prepared import key_of
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import Refusal
from meshtwin.spec.configs import Config, snapshot

_MOST_KEPT = 4096
_kept: dict[tuple[Any, ...], tuple[Form, dict[str, Any], dict[str, int | str]]] = {}


def step_by_step(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The rule's result for these arguments, once they have been checked. All that lie on a mesh lie on one."""
    return _run(rule, args, **kwargs)


@on_a_queue
def _run(rule: Rule, args: Sequence[Any], /, **kwargs: Any) -> Any:
    key = key_of(rule, args, kwargs)
    if key is None or (found := _kept.get(key)) is None:
        found = _checked(rule, args, kwargs)
        if key is not None:
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            _kept[key] = found
    form, values, places = found
    stateful = {name: args[at] if isinstance(at, int) else kwargs[at] for name, at in places.items()}
    first = None
    for name, value in stateful.items():
        mesh = allocated(name, value).mesh if isinstance(value, Tensor) else value
        if mesh is not None and mesh is not (first := first or open_mesh(name, mesh)):
            raise Refusal(f"{name} is on another mesh: expected {place_of(first)}, got {place_of(mesh)}")
    return form.rule(**values, **stateful)


def _checked(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Form, dict[str, Any], dict[str, int | str]]:
    """The form, its arguments as values that cannot change, and where in the call its tensors and meshes stand."""
    form, bound = rule.bind(args, kwargs)
    bound.apply_defaults()
    values, places = {}, dict[str, int | str]()
    for at, (name, value) in enumerate(bound.arguments.items()):
        if isinstance(value, Tensor):
            operand = Operand.of(value, Scope())
            operand.name = name
            check_full_tile(rule.name, operand)
        if isinstance(value, (Tensor, MeshDevice)):
            places[name] = at if at < len(args) else name
        else:
            values[name] = (
                snapshot(value) if isinstance(value, Config) else tuple(value) if type(value) is list else value
            )
    return form, values, places
