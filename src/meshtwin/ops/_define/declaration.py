"""An op is declared once. The package's names, the API page, the fuzzer and the test against its ideal follow."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from meshtwin.runtime import following
from meshtwin.runtime.apply import apply
from meshtwin.runtime.prepared import Rule
from meshtwin.spec import DataType, Layout, MemoryConfig

Function = TypeVar("Function", bound=Callable[..., Any])

# Keywords that many ops end with, and their defaults.
OUTPUT: Mapping[str, Any] = {"memory_config": None, "output_tensor": None}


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
    # The plain meaning, in PyTorch. It takes the arguments that `meaning.py` leaves, with a torch tensor for each
    # tensor: one device's part, or for an op that works `across_devices`, those of one line, stacked.
    ideal: Callable[..., Any]
    examples: Sequence[Example]  # calls that TTNN accepts
    verified: str | None  # the groups of recordings that fix its values, or None if it follows only TTNN's source
    across_devices: bool
    error: float  # how far from the ideal the chip's arithmetic may be, relatively, beyond the rounding of the result
    module: str  # that declared it
    # For an op of several forms: from the arguments after the first, to all of those by name.
    by_name: Callable[..., dict[str, Any]] | None = None


DECLARED: dict[str, Declaration] = {}  # by public name, such as "exp" or "experimental.all_gather_async"


def declare(*examples: Example, **facts: Any) -> Callable[[Function], Function]:
    """Publish a function of tensors under its own name. Its docstring's first paragraph is its row of the API page."""
    return lambda function: _publisher(*examples, **facts)(following.followed(function))


def _publisher(
    *examples: Example,
    ideal: Callable[..., Any],
    verified: str | None,
    aliases: Sequence[str] = (),
    within: str = "",
    across_devices: bool = False,
    error: float = 0.0,
    by_name: Callable[..., dict[str, Any]] | None = None,
) -> Callable[[Function], Function]:
    def publish(function: Function) -> Function:
        declaration = Declaration(
            function, ideal, examples, verified, across_devices, error, _running_module(), by_name
        )
        for name in (function.__name__, *aliases):
            DECLARED[f"{within}.{name}" if within else name] = declaration
        return function

    return publish


def op(*examples: Example, sees_l1: bool = False, **facts: Any) -> Callable[[Rule], Callable[..., Any]]:
    """Declare an op by its rule: a function with TTNN's signature, from operands to a Call. `facts` are `declare`'s."""
    return lambda rule: _publisher(*examples, **facts)(applied(rule, sees_l1))


def applied(rule: Rule, sees_l1: bool = False) -> Callable[..., Any]:
    """The function of tensors that a rule stands for."""

    def unseen(*args: Any, **kwargs: Any) -> Any:
        return apply(rule, args, kwargs, sees_l1)

    @functools.wraps(rule)
    def function(*args: Any, **kwargs: Any) -> Any:
        if following.follower is not None:  # as `followed` does, without a second call on every op's path
            return following.follower.call(function, unseen, args, kwargs)
        return apply(rule, args, kwargs, sees_l1)

    parameters = [each for each in inspect.signature(rule).parameters.values() if each.name != "free_l1"]
    public = [each.replace(annotation=_for_callers(each.annotation)) for each in parameters]
    function.__signature__ = inspect.Signature(public)  # type: ignore[attr-defined]
    return function


def with_keywords(name: str, doc: str | None, rule: Rule, keywords: Mapping[str, Any], own: Sequence[Any] = ()) -> Rule:
    """A rule that takes `**options`, as one of its own name that takes just its `own` parameters and `keywords`."""
    first = [each for each in inspect.signature(rule).parameters.values() if each.kind is not each.VAR_KEYWORD]
    last = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=value) for key, value in keywords.items()]
    signature = inspect.Signature([*first, *own, *last])

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}() {error}") from None
        bound.apply_defaults()
        return rule(**bound.arguments)

    checked.__name__ = checked.__qualname__ = name
    checked.__doc__, checked.__signature__ = doc, signature  # type: ignore[attr-defined]
    return checked


def _for_callers(annotation: Any) -> Any:
    return annotation.replace("Operand", "Tensor") if isinstance(annotation, str) else annotation


def _running_module() -> str:
    """A function's own `__module__` may be that of a factory."""
    frame = next(each for each, _ in traceback.walk_stack(inspect.currentframe()) if each.f_code.co_name == "<module>")
    return frame.f_globals.get("__name__", "")
