"""The keywords and methods in a program's calls that meshtwin lacks."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from meshtwin.ops._define.declaration import DECLARED, Declaration
from meshtwin.runtime import queues
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.tensor import Tensor

Resolver = Callable[[ast.AST], "tuple[str, Any] | None"]  # the name and the value of an expression such as ttnn.add
Known = dict[str, tuple[type, bool]]  # the class of each variable, and whether that is certain

_CLASSES = {"Tensor": Tensor, "MeshDevice": MeshDevice}
_DEVICE_NAMES = "device", "mesh_device", "self.device", "self.mesh_device"  # as tt-metal's fixtures and models have it
_LOOK_ALIKES = torch.Tensor, torch.device, str  # what a variable may hold in spite of its name or its annotation
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


class CallChecker:
    """Follows assignments in the order of the source, so that it knows which variables are tensors and meshes."""

    def __init__(self, resolve: Resolver) -> None:
        self._resolve = resolve
        self._known: Known = {}
        self._found: list[tuple[int, str]] = []

    def lacking(self, tree: ast.AST) -> list[tuple[int, str]]:
        """Each line, with what it lacks. A notebook's cells go through one checker."""
        self._found = []
        self._visit(tree, self._known)
        return self._found

    def _visit(self, node: Any, known: Known) -> None:
        if isinstance(node, _FUNCTIONS):
            self._function(node)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
            self._visit(node.value, known)
            kind = self._kind(node.value, known)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._visit(target, known)
                if kind is not None and isinstance(target, (ast.Name, ast.Attribute)):
                    known[ast.unparse(target)] = kind
        elif isinstance(node, (ast.If, ast.For, ast.While, ast.Try)):
            self._branches(node, known)
        elif isinstance(node, (ast.Name, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
            known.pop(ast.unparse(node), None)
        elif isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
            inner = dict(known)
            for each in reversed([*ast.iter_child_nodes(node)]):  # its variables come last
                self._visit(each, inner)
        else:
            if isinstance(node, ast.Call):
                self._call(node, known)
            for each in ast.iter_child_nodes(node):
                self._visit(each, known)

    def _function(self, node: Any) -> None:
        known: Known = {}
        for each in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            if each.annotation and (named := self._resolve(each.annotation)) and named[1] in (Tensor, MeshDevice):
                known[each.arg] = named[1], False
        for statement in node.body if isinstance(node.body, list) else [node.body]:
            self._visit(statement, known)

    def _branches(self, node: Any, known: Known) -> None:
        """Afterwards, only what every way through agrees on is known."""
        for name in ("test", "iter", "target"):
            if hasattr(node, name):
                self._visit(getattr(node, name), known)
        ends = []
        for name in ("body", "handlers", "orelse", "finalbody"):
            ends.append(inner := dict(known))
            for statement in getattr(node, name, ()):
                self._visit(statement, inner)
        for name in [name for name, kind in known.items() if any(each.get(name) != kind for each in ends)]:
            del known[name]

    def _call(self, node: ast.Call, known: Known) -> None:
        named = self._resolve(node.func)
        if named is None and isinstance(node.func, ast.Attribute) and (kind := self._kind(node.func.value, known)):
            (owner, is_certain), method = kind, node.func.attr
            name = f"ttnn.{owner.__name__}.{method}"
            if not is_certain and any(hasattr(each, method) for each in _LOOK_ALIKES):
                return
            if not hasattr(owner, method):
                self._found.append((node.func.end_lineno or node.lineno, name))
                return
            named = name, getattr(owner, method)
        if named is None or not callable(named[1]) or (keywords := _keywords(named[1])) is None:
            return
        taken, refused = keywords
        for each in node.keywords:
            is_nothing = isinstance(each.value, ast.Constant) and each.value.value in (None, False)
            if each.arg is not None and (each.arg not in taken or (each.arg in refused and not is_nothing)):
                self._found.append((each.lineno, f"{named[0]}({each.arg}=)"))

    def _kind(self, node: ast.AST, known: Known) -> tuple[type, bool] | None:
        if isinstance(node, (ast.Name, ast.Attribute)):
            name = ast.unparse(node)
            return known.get(name) or ((MeshDevice, False) if name in _DEVICE_NAMES else None)
        if isinstance(node, (ast.BinOp, ast.Subscript)):
            kind = self._kind(node.left if isinstance(node, ast.BinOp) else node.value, known)
            return kind if kind and kind[0] is Tensor else None
        if not isinstance(node, ast.Call):
            return None
        if (named := self._resolve(node.func)) is not None:
            return (result, True) if callable(named[1]) and (result := _result(named[1])) else None
        if isinstance(node.func, ast.Attribute) and (kind := self._kind(node.func.value, known)):
            method = getattr(kind[0], node.func.attr, None)
            return (result, kind[1]) if callable(method) and (result := _result(method)) else None
        return None


@cache
def _declarations() -> dict[Any, Declaration]:
    return {each.function: each for each in DECLARED.values()}


@cache
def _result(function: Any) -> type | None:
    if function in _declarations():
        return Tensor if _declarations()[function].returns is Operand else None
    if isinstance(function, type):
        return function if function in (Tensor, MeshDevice) else None
    return _CLASSES.get(str(getattr(function, "__annotations__", {}).get("return")).removesuffix(" | None"))


@cache
def _keywords(function: Any) -> tuple[set[str], set[str]] | None:
    """Those that it takes, and those of them that it refuses as not implemented; or None, if it takes any."""
    if (rule := getattr(function, "rule", None)) is not None and hasattr(rule, "forms"):
        parameters = [each for form in rule.forms for each in form.signature.parameters.values()]
        refused = [
            {*_not_implemented(form.rule), *(x for x, k in form.kinds.items() if k is None)} for form in rule.forms
        ]
        return {*queues.NAMES, *(each.name for each in parameters)}, set.intersection(*refused)
    try:
        parameters = [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):
        return None
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    on_a_queue = queues.NAMES if hasattr(function, "__wrapped__") else ()
    return {*on_a_queue, *(each.name for each in parameters)}, {*_not_implemented(function)}


def _not_implemented(function: Any) -> Iterator[str]:
    """The arguments that its own body always hands to `not_implemented`."""
    with suppress(OSError, TypeError, SyntaxError):
        for statement in getattr(ast.parse(textwrap.dedent(inspect.getsource(function))).body[0], "body", ()):
            call = getattr(statement, "value", None)
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("not_implemented"):
                yield from (x.arg for x in call.keywords if x.arg and isinstance(x.value, ast.Name))
