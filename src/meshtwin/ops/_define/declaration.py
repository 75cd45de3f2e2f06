"""An op is declared once. The package's names and stubs, the API page, the fuzzer and the test of ideals follow."""

from __future__ import annotations

import functools
import inspect
import textwrap
import traceback
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from meshtwin.runtime import observers
from meshtwin.runtime.apply import apply
from meshtwin.runtime.operands import GlobalCb, Mesh, Operand, Semaphore
from meshtwin.runtime.parameters import Form, Rule
from meshtwin.runtime.stepwise import step_by_step
from meshtwin.spec import CoreRangeSet, DataType, Layout, MemoryConfig


def keyword(name: str, kind: Any, default: Any = None) -> Parameter:
    """A parameter that several ops share."""
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=default, annotation=kind if default is not None else kind | None
    )


OUTPUT = keyword("memory_config", MemoryConfig), keyword("output_tensor", Operand)
SUB_CORE_GRIDS = keyword("sub_core_grids", CoreRangeSet)


class Like(NamedTuple):
    """In an example, a tensor of random values from `low` to `high`. Without a dtype, any float type will do."""

    shape: Sequence[int] = (2, 33, 70)
    low: float = -3.0
    high: float = 3.0
    dtype: DataType | None = None
    layout: Layout = Layout.TILE
    memory_config: MemoryConfig | None = None


# A shape for examples of an op that makes infinities of the padding, which wipe out the block floats beside them.
WHOLE_BLOCKS = 2, 33, 80


class Semaphores(NamedTuple):
    """In an example, a list of so many global semaphores, or without a count, one."""

    size: int | None = None


class ItsMesh:
    """In an example, the mesh on which it runs."""


class Example(NamedTuple):
    given: tuple[Any, ...]
    named: dict[str, Any]


def example(*args: Any, **kwargs: Any) -> Example:
    return Example(args, kwargs)


@dataclass(frozen=True)
class Rows:
    """From an ideal, a tensor with some rows written, which spares a copy of the others. Rows are numbered through all
    dims but the last."""

    of: torch.Tensor
    at: torch.Tensor
    values: torch.Tensor
    spoilt: torch.Tensor | None = None  # further rows, which the chip overwrites with padding

    def whole(self) -> torch.Tensor:
        return self.of.flatten(0, -2).index_copy(0, self.at, self.values.to(self.of.dtype)).view(self.of.shape)


@dataclass(frozen=True)
class Declaration:
    function: Callable[..., Any]
    # The plain meaning, in PyTorch. It takes the arguments that `ideals.py` leaves, with a torch tensor for each
    # tensor: one device's part, or for an op that works `across_devices`, those of one line, stacked.
    ideal: Callable[..., Any]
    examples: Sequence[Example]  # calls that TTNN accepts
    verified: str | None  # the groups of recordings that fix its values, or None if it follows only TTNN's source
    across_devices: bool
    error: float  # how far from the ideal the chip's arithmetic may be, relatively, beyond the rounding of the result
    module: str  # that declared it
    rule: Rule | None = None
    returns: Any = Operand  # the type of its result
    devices: int | None = None  # on the ring that its examples need, if not the usual 4
    overwrites: Sequence[str] = ()  # keywords that it writes but does not return; its ideal gives them last
    guesses: Sequence[str] = ()  # the calls for which it issues an UnverifiedWarning, each in a phrase


DECLARED: dict[str, Declaration] = {}  # by public name, such as "exp" or "experimental.all_gather_async"


def op(
    *examples: Example,
    ideal: Callable[..., Any],
    verified: str | None,
    aliases: Sequence[str] = (),
    within: str = "",
    across_devices: bool = False,
    error: float = 0.0,
    returns: Any = Operand,
    devices: int | None = None,
    overwrites: Sequence[str] = (),
    guesses: Sequence[str] = (),
    **how: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declare an op by its rule, and publish it under that name. `how` is for `applied`.

    A rule has TTNN's signature, and its arguments are checked against its annotations. It answers with a Call or an
    Alias, or calls other ops with its operands and returns what they give. An op of several results says
    what it `returns`, such as `list[Operand]`.
    """

    def publish(rule: Callable[..., Any]) -> Callable[..., Any]:
        function = applied(rule, returns=returns, **how)
        if guesses:
            listed = textwrap.fill(f"Its bits are a guess, with a warning, for: {'; '.join(guesses)}.", 110)
            function.__doc__ = f"{inspect.getdoc(function)}\n\n{listed}"
        declaration = Declaration(
            function,
            ideal,
            examples,
            verified,
            across_devices,
            error,
            _running_module(),
            vars(function)["rule"],
            returns,
            devices,
            overwrites,
            guesses,
        )
        for name in (function.__name__, *aliases):
            DECLARED[f"{within}.{name}" if within else name] = declaration
        return function

    return publish


def applied(
    first: Callable[..., Any],
    name: str = "",
    doc: str | None = None,
    options: Sequence[Parameter] = (),
    overloads: Sequence[Callable[..., Any]] = (),
    positional: Sequence[Sequence[str]] = ((),),
    any_tile: bool = False,
    returns: Any = Operand,
    stepwise: bool = False,
) -> Callable[..., Any]:
    """The function of tensors that a rule stands for.

    `options` are the parameters that its `**options` stand for. An op of several forms has further rules in
    `overloads`, or in `positional`, the ways in which one rule's keywords may be given by position.
    A `stepwise` rule gets the tensors themselves, so it can upload and free them between the ops that it calls.
    """
    forms = [Form(each, options, names) for each in (first, *overloads) for names in positional]
    rule = Rule(name or first.__name__, forms, any_tile)

    run = step_by_step if stepwise else apply

    def function(*args: Any, **kwargs: Any) -> Any:
        if observers.active:
            return observers.around(function, functools.partial(run, rule, args, kwargs), args, kwargs)
        return run(rule, args, kwargs)

    public = public_parameters(forms[0])
    if len(forms) > 1:
        public[1:] = Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)
    function.__name__ = function.__qualname__ = rule.name
    function.__doc__, function.__module__ = doc or first.__doc__, first.__module__
    vars(function).update(rule=rule, __signature__=inspect.Signature(public, return_annotation=type_name(returns)))
    return function


def public_parameters(form: Form) -> list[Parameter]:
    return [each.replace(annotation=type_name(form.kinds[name])) for name, each in form.signature.parameters.items()]


_FOR_CALLERS = {Operand: "Tensor", Mesh: "MeshDevice", Semaphore: "global_semaphore", types.NoneType: "None"}
_FOR_CALLERS[GlobalCb] = "GlobalCircularBuffer"


def type_name(kind: Any) -> str:
    """An annotation as a caller writes it, who has a Tensor where the rule sees an Operand."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(type_name, parts)))
    if origin is typing.Annotated:
        return type_name(parts[0])
    if origin:
        return f"{type_name(origin)}[{', '.join(map(type_name, parts))}]"
    if kind in (Any, Parameter.empty):
        return "Any"
    return "..." if kind is ... else _FOR_CALLERS.get(kind) or getattr(kind, "__name__", repr(kind))


def _running_module() -> str:
    """A function's own `__module__` may be that of a factory."""
    frame = next(each for each, _ in traceback.walk_stack(inspect.currentframe()) if each.f_code.co_name == "<module>")
    return frame.f_globals.get("__name__", "")
