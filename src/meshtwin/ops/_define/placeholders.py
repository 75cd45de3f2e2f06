"""Stand-ins for the names that TTNN has and meshtwin lacks. They fail when they are used, so imports go through."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from types import FunctionType
from typing import Any, NoReturn

from meshtwin.ops._define.missing import MissingName, missing

_FUNCTION, _OF_THE_PACKAGE = "()", "="
_made: dict[tuple[str, str], Any] = {}


@cache
def ttnn_names() -> dict[str, dict[str, str]]:
    """By namespace, such as "ttnn.experimental", each name with its mark."""
    text = (files(__package__) / "ttnn_names.txt").read_text()
    return {
        space: dict(re.findall(r"(\w+)(\S*)", names))
        for space, names in re.findall(r"^(\S+):(.*(?:\n .*)*)", text, re.M)
    }


def stand_in(space: str, name: str, offered: Callable[[], Sequence[str]], within: str = "ttnn") -> Any:
    """For a name that a namespace lacks. It raises if TTNN lacks it too. The other arguments are `missing`'s."""
    mark = ttnn_names().get(space, {}).get(name)
    if mark is None:
        raise missing(space, name, offered(), within)
    if mark == _OF_THE_PACKAGE:
        return getattr(sys.modules["meshtwin"], name)
    if (space, name) not in _made:
        make = _function if mark == _FUNCTION else lacking_class
        _made[space, name] = make(space, name, lambda: missing(space, name, offered(), within))
    return _made[space, name]


def error_of(value: object) -> MissingName | None:
    """What a placeholder raises. For anything else, None."""
    error = getattr(value, "_error", None) if isinstance(value, (FunctionType, _Lacking)) else None
    return None if error is None else error()


def _function(space: str, name: str, error: Callable[[], MissingName]) -> Callable[..., NoReturn]:
    def placeholder(*args: Any, **kwargs: Any) -> NoReturn:
        raise error()

    placeholder.__name__ = placeholder.__qualname__ = name
    placeholder.__module__, placeholder.__doc__ = space, "TTNN has this, and meshtwin does not. Calling it raises."
    vars(placeholder).update(_error=error, python_fully_qualified_name=f"{space}.{name}", golden_function=placeholder)
    return placeholder


class _Lacking(type):
    """A class, an enumeration or a constant. It can stand in annotations and tables, and so can its members."""

    _error: Callable[[], MissingName]

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise cls._error()

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, member := lacking_class(f"{cls.__module__}.{cls.__name__}", name, cls._error))
        return member

    __iter__ = __len__ = __index__ = __float__ = __call__

    def __bool__(cls) -> bool:
        return True

    def __repr__(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    @property
    def lacking(cls) -> str:
        """How errors about arguments show it."""
        return f"{cls!r}, which is not implemented by meshtwin"


def lacking_class(space: str, name: str, error: Callable[[], MissingName]) -> type:
    return _Lacking(name, (), {"__module__": space, "_error": staticmethod(error)})
