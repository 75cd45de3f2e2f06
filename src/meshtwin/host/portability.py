"""What works on our objects and raises on TTNN's keeps working, and warns the user who writes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from meshtwin.runtime.source import called_by_user, warn
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import CoreCoord, MemoryConfig, MeshCoordinate, MeshShape, PortabilityWarning, Shape

_AS_A_TUPLE = {
    "__add__": "+ of",
    "__radd__": "+ of",
    "__mul__": "* of",
    "__rmul__": "* of",
    "index": "index() of",
    "count": "count() of",
}
_ORDER = {"__lt__": "< of", "__le__": "<= of", "__gt__": "> of", "__ge__": ">= of"}


def ours_only(what: str, remedy: str) -> None:
    warn(f"{what} works here, but raises on TTNN; {remedy}", PortabilityWarning)


def _watch(kind: type, name: str, what: str, remedy: str, when: Callable[..., bool] = lambda *_, **__: True) -> None:
    plain = getattr(kind, name, None) or _after

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(self) is kind and called_by_user() and when(*args, **kwargs):
            ours_only(what, remedy)
        return plain(self, *args, **kwargs)

    setattr(kind, name, method)


def _after(self: tuple[int, ...], other: Any) -> Any:
    """A tuple has no `__radd__` of its own."""
    return tuple.__add__(other, self) if isinstance(other, tuple) else NotImplemented


def _watch_slices(kind: type) -> None:
    """Apart from `_watch`, because every index of a shape pays for it."""
    plain = tuple.__getitem__

    def method(self: Any, index: Any) -> Any:
        if type(index) is slice and type(self) is kind and called_by_user():
            ours_only(f"a slice of a {kind.__name__}", "slice tuple() of it")
        return plain(self, index)

    kind.__getitem__ = method  # type: ignore[index]


def attach() -> None:
    for kind in (Shape, MeshShape, MeshCoordinate):
        _watch_slices(kind)
        for name, what in (_AS_A_TUPLE | (_ORDER if kind is not MeshCoordinate else {})).items():
            _watch(kind, name, f"{what} a {kind.__name__}", "convert it with tuple() first")
    for kind in (MeshShape, MeshCoordinate):
        for name in ("__eq__", "__ne__"):
            what = f"comparing a {kind.__name__} with a tuple or a list"
            _watch(kind, name, what, "compare tuple() of it", lambda other: type(other) in (tuple, list))
    _watch(CoreCoord, "__iter__", "unpacking a CoreCoord", "use its x and y")
    _watch(MemoryConfig, "with_shard_spec", "with_shard_spec", "make a new MemoryConfig")
    _watch(Tensor, "__neg__", "-tensor", "use neg")
    for name in ("__pow__", "__rpow__"):
        _watch(Tensor, name, "** of a tensor", "use pow")

    def is_spread(*sizes: Any) -> bool:
        return len(sizes) != 4 and all(isinstance(each, int) for each in sizes)

    _watch(Tensor, "reshape", "reshape with other than 4 separate sizes", "pass them in a list", is_spread)
