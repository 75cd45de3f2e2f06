"""The answers of the ops' rules, kept by everything that they depend on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from meshtwin import fabric
from meshtwin.runtime.agreement import in_words
from meshtwin.runtime.calls import Alias, Call, Operand, check_full_tile
from meshtwin.runtime.results import Footprint, footprint
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import Shape, Topic
from meshtwin.spec.configs import Config
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import Frozen

Rule: TypeAlias = Callable[..., Call | Alias]

_MOST_KEPT = 8192
_LISTS = (list, tuple, Shape, Sizes)
_ONLY_INTEGERS, _BOUNDS = frozenset([int]), frozenset([int, type(None)])


class Prepared(NamedTuple):
    answer: Call | Alias
    footprints: Sequence[Footprint]  # of the outputs
    arguments: str = ""  # for other ranks to compare, if there are any


_kept: dict[tuple[Any, ...], Prepared] = {}
_for_any_tile: set[Rule] = set()


def any_tile(rule: Rule) -> Rule:
    """Marks a rule that looks at its operands' tiles. All others meet only tiles of 32 x 32 that are not transposed."""
    _for_any_tile.add(rule)
    return rule


class _Unforeseen:
    """In a key, for an argument whose worth cannot be told from its type. Such a call is prepared every time."""


def look_up(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor], sees_l1: bool
) -> Prepared:
    """The rule's answer to these arguments. Their tensors are added to `tensors`, in order."""
    key: list[Any] = [rule]
    _describe(args, key, tensors)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, tensors)
    mesh = tensors[0].mesh if tensors else None
    usual = mesh is None or not mesh.closed
    for each in tensors:
        if each.mesh is not mesh or each.buffer.freed_at is not None:
            usual = False
    free_l1 = mesh.l1.lowest() - mesh.l1.base if sees_l1 and mesh is not None else 0
    whole = (*key, mesh and mesh.mesh_spec, free_l1)
    if usual and (found := _kept.get(whole)) is not None:
        return found
    if sees_l1 and "free_l1" in kwargs:
        raise TypeError(f"{rule.__name__}() got an unexpected keyword argument 'free_l1'")
    found = _prepare(rule, args, {**kwargs, "free_l1": free_l1} if sees_l1 else kwargs)
    if usual and not any(each is _Unforeseen for each in key):
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[whole] = found
    return found


def _describe(arguments: Any, key: list[Any], tensors: list[Tensor]) -> None:
    """Tell apart whatever a rule might: 1 from 1.0 and True, and 0.0 from -0.0."""
    for each in arguments:
        kind: Any = type(each)
        if kind is Tensor:
            tensors.append(each)
            key += each.spec, each.topology, each.devices
        elif kind is float:
            key += kind, each.hex() if each == each else np.float64(each).tobytes()
        elif _is_plain(kind):
            key += kind, each
        elif kind not in _LISTS:
            key += _describe_rare(each)
        elif _ONLY_INTEGERS.issuperset(map(type, each)):
            key += kind, tuple(each)
        else:
            key += kind, len(each)
            _describe(each, key, tensors)


@cache
def _is_plain(kind: type) -> bool:
    return kind in (int, bool, str, type(None), type(...)) or issubclass(kind, (Enum, Frozen))


def _describe_rare(argument: object) -> tuple[Any, ...]:
    if type(argument) is slice:
        bounds = argument.start, argument.stop, argument.step
        return (slice, *bounds) if _BOUNDS.issuperset(map(type, bounds)) else (_Unforeseen,)
    if isinstance(argument, Config):
        return type(argument), *vars(argument).values()
    if isinstance(argument, np.number):
        return type(argument), argument.tobytes()
    return (_Unforeseen,)


def _prepare(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Prepared:
    operands: list[Operand] = []

    def without_values(name: str, argument: Any) -> Any:
        if type(argument) is Tensor:
            operands.append(Operand(name, len(operands), allocated(name, argument)))
            return operands[-1]
        if type(argument) in (list, tuple):
            return type(argument)(without_values(f"{name}[{i}]", each) for i, each in enumerate(argument))
        return argument

    names = [*_positional_names(rule), *(f"argument {number}" for number in range(1, len(args) + 1))]
    positional = list(map(without_values, names, args))
    keywords = {name: without_values(name, x) for name, x in kwargs.items()}
    if rule not in _for_any_tile:
        for each in operands:
            check_full_tile("this op", each)
    answer = rule(*positional, **keywords)
    if isinstance(answer, Alias):
        return Prepared(answer, ())
    machine = None if answer.reads[0].on_host else answer.reads[0].mesh_spec.machine
    if machine is not None and answer.link_bytes:
        answer = replace(answer, guesses=(*answer.guesses, *machine.chip.guesses(Topic.MESHES)))
    footprints = [footprint(spec, topology, answer.devices, machine) for spec, topology, _ in answer.outputs]
    if not fabric.launched():
        return Prepared(answer, footprints)
    return Prepared(answer, footprints, in_words(dict(zip(names, positional, strict=False)) | keywords))


@cache
def _positional_names(rule: Rule) -> list[str]:
    return [
        name for name, each in inspect.signature(rule).parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
