"""An op's arguments, checked against the annotations of its rule."""

from __future__ import annotations

import copy
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from numbers import Integral, Real
from typing import Any

from meshtwin.runtime import queues
from meshtwin.runtime.operands import AnyOperand, GlobalCb, Operand, Semaphore
from meshtwin.runtime.subdevices import check_id
from meshtwin.runtime.tensor import Tensor, not_a_tensor, on_the_host
from meshtwin.spec import DataType, Refusal, SubDeviceId
from meshtwin.spec.tensor import storable
from meshtwin.spec.value import flag, integer, items, number, shown

_ANY_INTEGER = -(2**63), 2**64 - 1  # a rule narrows that


class Form:
    """One signature of an op, with the rule for it.

    A rule's `**options` stand for the `more` parameters. Those that `positional` names follow the first, in its order.
    """

    def __init__(
        self, rule: Callable[..., Any], more: Sequence[Parameter] = (), positional: Sequence[str] = ()
    ) -> None:
        own = {x.name: x for x in (*inspect.signature(rule).parameters.values(), *more) if x.kind is not x.VAR_KEYWORD}
        self.rule, self.sees_l1 = rule, own.pop("free_l1", None) is not None  # the bytes that are free on each core
        moved = [
            own.pop(name).replace(kind=Parameter.POSITIONAL_OR_KEYWORD, default=Parameter.empty) for name in positional
        ]
        self.signature = inspect.Signature(sorted([*own.values(), *moved], key=lambda each: each.kind))

    @cached_property
    def kinds(self) -> dict[str, Any]:
        """Each parameter's annotation."""
        annotations = {name: each.annotation for name, each in self.signature.parameters.items()}
        return {name: eval(x, self.rule.__globals__) if isinstance(x, str) else x for name, x in annotations.items()}

    def check(self, bound: inspect.BoundArguments) -> inspect.BoundArguments:
        for name, value in bound.arguments.items():
            is_many = self.signature.parameters[name].kind is Parameter.VAR_POSITIONAL
            bound.arguments[name] = (
                tuple(_checked(name, x, self.kinds[name]) for x in value)
                if is_many
                else _checked(name, value, self.kinds[name])
            )
        return bound

    def answer(self, bound: inspect.BoundArguments, free_l1: int) -> Any:
        bound.apply_defaults()
        if any(each.kind is each.VAR_POSITIONAL for each in self.signature.parameters.values()):
            return self.rule(*bound.args, **bound.kwargs)
        return self.rule(**bound.arguments, **({"free_l1": free_l1} if self.sees_l1 else {}))


class Rule:
    """The first of its forms that takes the arguments answers. With `any_tile`, it looks at its operands' tiles."""

    def __init__(self, name: str, forms: Sequence[Form], any_tile: bool = False) -> None:
        self.name, self.forms, self.any_tile = name, forms, any_tile
        self.sees_l1 = any(each.sees_l1 for each in forms)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Some arguments of a call, with anything in the places of its tensors. Its integers tell the forms apart."""
        for form in self.forms:
            with suppress(TypeError):
                given = form.signature.bind_partial(*args, **kwargs).arguments
                for name, value in list(given.items())[1:]:
                    if isinstance(value, Integral) or form.kinds[name] is int:
                        _checked(name, value, form.kinds[name])
                return given
        raise TypeError(
            f"{self.name} has no form that takes {len(args)} arguments by position and {list(kwargs)} by name"
        )

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Form, inspect.BoundArguments]:
        own = {name: each for name, each in kwargs.items() if name not in queues.NAMES}
        mismatches, wrong_types = [], []
        for form in self.forms:
            try:
                bound = form.signature.bind(*args, **own)
            except TypeError as error:
                mismatches.append(f"{self.name}() {error}")
                continue
            try:
                return form, form.check(bound)
            except TypeError as error:
                wrong_types.append(error)
        if wrong_types or len(self.forms) == 1:
            raise wrong_types[0] if wrong_types else TypeError(mismatches[0])
        needed = ([x.name for x in form.signature.parameters.values() if x.default is x.empty] for form in self.forms)
        choices = " or ".join(f"({', '.join(names)})" for names in needed)
        raise TypeError(f"{self.name} takes {choices}, but {mismatches[0]}")


def check_on_mesh(x: Operand, arguments: Mapping[str, Any]) -> None:
    """The arguments that name a part of the mesh on which `x` lies."""
    for name, value in arguments.items():
        if name in queues.NAMES:
            queues.check_queue(name, value, None if x.on_host else x.mesh_spec.queues)
        elif type(value) is SubDeviceId:
            check_id(name, value, len(x.mesh_spec.sub_devices))
        for each in value if type(value) in (list, tuple) else [value]:
            if type(each) in (Semaphore, GlobalCb) and each.place != x.place:
                raise Refusal(f"a {each.noun} of {name} belongs to another mesh; create it on the mesh of {x.name}")


def _checked(name: str, value: Any, kind: Any) -> Any:
    """Numbers come back as Python's own, and operands with the argument's name."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _one_of(name, value, parts)
    if kind in (Any, Parameter.empty):
        return value
    if kind is None:
        if value is not None:
            raise NotImplementedError(f"{name} is not implemented; leave it out")
        return None
    if kind in (Operand, AnyOperand):
        if type(value) is not Operand:
            raise not_a_tensor(name, value)
        if value.on_host and kind is Operand:
            raise on_the_host(name)
        value = copy.copy(value)
        value.name = value.name or name  # in another op's rule, it keeps the name that the user knows
        return value
    if kind is Tensor and not isinstance(value, Tensor):
        raise not_a_tensor(name, value)
    if origin in (Sequence, Set, tuple):
        if parts[0] in (Operand, AnyOperand) and type(value) not in (list, tuple):  # the key looks into no others
            raise TypeError(f"{name} must be a list or a tuple of tensors, not {shown(value)}")
        entries = [_checked(f"{name}[{at}]", each, parts[0]) for at, each in enumerate(items(name, value))]
        return value if parts[0] is int and isinstance(value, tuple) else entries
    if kind in (bool, float, DataType):
        return (flag if kind is bool else number if kind is float else storable)(name, value)
    if kind is int:
        return integer(name, value, *_ANY_INTEGER)
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {_in_words(kind)}, not {shown(value)}")
    return value


def _one_of(name: str, value: Any, kinds: Sequence[Any]) -> Any:
    if value is None and type(None) in kinds:
        return None
    if isinstance(value, Real) and float in kinds and Operand in kinds:
        scalar = number(name, value)
        return int(value) if isinstance(value, Integral) else scalar  # beside integer tensors, a float would lose bits
    kinds = [each for each in kinds if each is not type(None)]
    for kind in kinds:
        try:
            return _checked(name, value, kind)
        except TypeError:
            if len(kinds) == 1 or (kind is Operand and type(value).__name__ in ("Tensor", "ndarray")):
                raise
    choices = " or ".join(f"{'an' if each[0] in 'aeioAEIO' else 'a'} {each}" for each in map(_in_words, kinds))
    raise TypeError(f"{name} must be {choices}, not {shown(value)}")


def _in_words(kind: Any) -> str:
    if parts := typing.get_args(kind):
        return "sequence" if parts[0] is Any else f"sequence of {_in_words(parts[0])}"
    return "number" if kind is float else str(getattr(kind, "shown_as", kind.__name__))
