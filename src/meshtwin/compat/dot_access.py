"""`ttnn.dot_access`: trees that are read by attribute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class _NoSuchParameter(KeyError, AttributeError):
    """TTNN raises a KeyError, and `hasattr` and `copy` need the other."""


class DotAccessDict(dict[Any, Any]):
    """A dictionary whose entries can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise _NoSuchParameter(f"there is no parameter {name}, only {list(self)}")
        return self[name]

    def __delattr__(self, name: str) -> None:
        del self[name]


def make_dot_access_dict(dictionary: Mapping[Any, Any], *, ignore_types: Any = None) -> DotAccessDict:
    """A dictionary, and those nested in it, as `DotAccessDict`s. Those of `ignore_types` stay as they are."""
    return nested(DotAccessDict, dictionary, ignore_types or ())


def nested(kind: type[DotAccessDict], tree: Any, left_alone: Any) -> Any:
    """Dictionaries within dictionaries, all as this kind."""
    if isinstance(tree, (kind, left_alone)):
        return tree
    return kind({k: nested(kind, v, left_alone) if isinstance(v, dict) else v for k, v in tree.items()})
