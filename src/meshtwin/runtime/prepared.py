"""The answers of the ops' rules, kept by everything that they depend on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from meshtwin import fabric
from meshtwin.backends.denormals import keeping_denormals
from meshtwin.runtime import queues
from meshtwin.runtime.agreement import in_words
from meshtwin.runtime.calls import Alias, Call, result_of
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import GlobalCb, Mesh, Operand, Scope, Semaphore, check_full_tile
from meshtwin.runtime.parameters import Rule, check_on_mesh
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.runtime.weight_queue import GlobalCircularBuffer
from meshtwin.spec import Shape
from meshtwin.spec.configs import Config
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import Frozen

_MOST_KEPT = 8192
_LISTS = (list, tuple, Sizes)
_ONLY_INTEGERS, _BOUNDS = frozenset([int]), frozenset([int, type(None)])


class Prepared(NamedTuple):
    steps: Sequence[tuple[Any, Sequence[int]]]  # each with the tensors that nothing needs after it
    result: Any  # operands, as the op returns them; or None, if it returns what its one step gives
    arguments: str = ""  # for other ranks to compare, if there are any


_kept: dict[tuple[Any, ...], Prepared] = {}


class _Unforeseen:
    """In a key, for an argument whose worth cannot be told from its type. Such a call is prepared every time."""


def look_up(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: list[Tensor], resources: list[Any]
) -> Prepared:
    """The rule's answer to these arguments. Their tensors, and their meshes and semaphores, are added to the lists."""
    key: list[Any] = [rule]
    _describe(args, key, tensors, resources)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, tensors, resources)
    if not tensors:  # the arguments are wrong, or they are the operands of another op's rule
        first = next(_operands([*args, *kwargs.values()]), None)
        if first is not None and rule.sees_l1:
            first.scope.sees_l1 = True
        return Prepared((), result_of(_answer(rule, args, kwargs, (), first.scope.free_l1 if first else 0)[0]))
    mesh = tensors[0].mesh
    if queues.chosen.get() and mesh is not None and all(kwargs.get(name) is None for name in queues.NAMES):
        queues.check_queue("", None, mesh.queues)
    usual = mesh is None or not mesh.closed
    for each in tensors:
        if each.mesh is not mesh or each.buffer.freed_at is not None:
            usual = False
    for resource in resources:
        if resource is not mesh and (type(resource) is MeshDevice or resource.mesh is not mesh):
            usual = False
    key.append(mesh and mesh.mesh_spec)
    if usual and (found := _kept.get((*key, rule.sees_l1 and _free_l1(mesh)))) is not None:
        return found
    with keeping_denormals():  # in the constants and tables that a rule works out
        found = _prepare(rule, args, kwargs, tensors, free_l1 := _free_l1(mesh))
    if usual and not any(each is _Unforeseen for each in key):
        if len(_kept) >= _MOST_KEPT:
            _kept.clear()
        _kept[(*key, rule.sees_l1 and free_l1)] = found
    return found


def _free_l1(mesh: MeshDevice | None) -> int:
    return 0 if mesh is None else mesh.l1.lowest() - mesh.l1.base


def key_of(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """All of a call that does not depend on the state of its tensors and meshes, if that can be told."""
    key: list[Any] = [rule, len(args), *kwargs]
    _describe((*args, *kwargs.values()), key, [], [])
    return None if any(each is _Unforeseen for each in key) else tuple(key)


def _describe(arguments: Any, key: list[Any], tensors: list[Tensor], resources: list[Any]) -> None:
    """Tell apart whatever a rule might: 1 from 1.0 and True, and 0.0 from -0.0."""
    for each in arguments:
        kind: Any = type(each)
        if kind is Tensor:
            tensors.append(each)
            key += each._spec, each.topology, each.devices
        elif kind is float:
            key += kind, each.hex() if each == each else np.float64(each).tobytes()
        elif _is_plain(kind):
            key += kind, each
        elif kind is GlobalSemaphore or kind is MeshDevice:
            resources.append(each)
            key += kind, kind is GlobalSemaphore and each.cores
        elif kind is GlobalCircularBuffer:
            resources.append(each)
            key.append(each.layout)
        elif kind not in _LISTS:
            key += _describe_rare(each)
        elif _ONLY_INTEGERS.issuperset(map(type, each)):
            key += kind, tuple(each)
        else:
            key += kind, len(each)
            _describe(each, key, tensors, resources)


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


def _prepare(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor], free_l1: int
) -> Prepared:
    scope, numbers = Scope(free_l1), itertools.count()

    def without_state(argument: Any) -> Any:
        if type(argument) is Tensor:
            return Operand.of(argument, scope)
        if type(argument) is Shape:
            return Sizes(argument)
        if type(argument) is MeshDevice:
            return Mesh(next(numbers), argument)
        if type(argument) is GlobalCircularBuffer:
            return GlobalCb(next(numbers), argument.mesh, argument.layout)
        return (
            Semaphore(next(numbers), argument.mesh, argument.cores) if type(argument) is GlobalSemaphore else argument
        )

    args, values = each_leaf([list(args), list(kwargs.values())], without_state)
    answer, arguments = _answer(rule, args, dict(zip(kwargs, values, strict=True)), tensors, free_l1)
    rule.sees_l1 |= scope.sees_l1
    words = in_words(arguments) if fabric.launched() else ""
    result = result_of(answer)
    is_only_result = type(result) is Operand and result.number == len(tensors) == scope.count - 1
    if len(scope.steps) == 1 and type(step := scope.steps[0]) in (Call, Alias) and (step is answer or is_only_result):
        return Prepared([(step, ())], None, words)
    last_uses = {each.number: at for at, step in enumerate(scope.steps) for each in _operands(step)}
    returned = {each.number for each in _operands(result)}
    done: list[list[int]] = [[] for _ in scope.steps]
    for number in last_uses.keys() - returned:
        done[last_uses[number]].append(number)
    return Prepared(list(zip(scope.steps, done, strict=True)), result, words)


def _answer(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Tensor], free_l1: int
) -> tuple[Any, dict[str, Any]]:
    """With the arguments by name."""
    form, bound = rule.bind(args, kwargs)
    operands = list(_operands(list(bound.arguments.values())))
    for each in operands:
        if tensors:
            allocated(each.name, tensors[each.number])
        if not rule.any_tile:
            check_full_tile("this op", each)
    if operands:
        check_on_mesh(operands[0], {**kwargs, **bound.arguments})
    arguments = dict(bound.arguments)
    return form.answer(bound, free_l1), arguments


def each_leaf(argument: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` of everything in these lists and tuples."""
    if type(argument) in (list, tuple):
        return type(argument)([each_leaf(each, function) for each in argument])
    return function(argument)


def _operands(value: Any) -> Iterator[Operand]:
    if isinstance(value, Operand):
        yield value
    elif isinstance(value, Call):
        yield from _operands((value.reads, value.outputs, value.apart, value.signals))
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _operands(each)
