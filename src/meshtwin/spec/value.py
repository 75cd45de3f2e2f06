"""What all values share: checked arguments, and immutability with a hash that is worked out once."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn, TypeVar

from meshtwin.spec.limits import MAX_SIZE

T = TypeVar("T")


def shown(value: object) -> str:
    """A wrong argument as an error message quotes it: short, whatever its size."""
    if hasattr(type(value), "lacking"):  # a placeholder
        return str(value.lacking)  # type: ignore[attr-defined]
    simple = value is None or isinstance(value, (int, float, str, list, tuple))
    kind = getattr(type(value), "shown_as", type(value).__name__)
    if type(value).__module__.partition(".")[0] == "torch":  # whose Tensor would pass for ours
        kind = f"{type(value).__module__}.{kind}"
    return reprlib.repr(value) if simple else f"a value of type {kind}"


def integer(name: str, value: Any, low: int = 0, high: int = MAX_SIZE) -> int:
    if type(value) is int and low <= value <= high:
        return value
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {shown(value)}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return int(number)


def number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for any dtype; use a number that a float holds") from None


def items(name: str, values: Any) -> tuple[Any, ...]:
    if type(values) not in (tuple, list) and (
        isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    ):
        raise TypeError(f"{name} must be a sequence, not {shown(values)}")
    return tuple(values)


def integers(name: str, values: Any, low: int = 0, high: int = MAX_SIZE) -> tuple[int, ...]:
    return tuple(integer(f"each entry of {name}", each, low, high) for each in items(name, values))


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {shown(value)}")
    return bool(value)


def instance(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, not {shown(value)}")
    return value


def optional(name: str, value: Any, kind: type[T]) -> T | None:
    return value if value is None or isinstance(value, kind) else instance(name, value, kind)


def lacking(what: str, remedy: str, error: type[Exception] = TypeError) -> Callable[..., NoReturn]:
    """A method that TTNN's class lacks. It raises what Python would, with the remedy."""

    def refuse(self: object, *_: object) -> NoReturn:
        raise error(f"a {type(self).__name__} has no {what} on TTNN; {remedy}")

    refuse.__doc__ = f"Raises, as on TTNN; {remedy}."
    return refuse


class Frozen:
    """An immutable record. A subclass checks its arguments and passes its fields to `_freeze`."""

    _fields: dict[str, Any]
    _hash: Callable[[], int]

    def _freeze(self, **fields: Any) -> None:
        self.__dict__.update(fields, _fields=fields, _hash=hash(tuple(fields.values())).__index__)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed; make a new one with the {name} you want")

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Frozen) and type(other) is type(self) and other._fields == self._fields
        )

    # Every op hashes dozens of values to find its cached plans. This way, that runs no Python code.
    __hash__ = property(operator.attrgetter("_hash"))  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._fields.items())})"

    # Hashes differ between processes, so a copy works out its own.
    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self._fields)


class Record(Frozen):
    """The base of a dataclass with `frozen=True, eq=False` whose hash is worked out once, so that it can be a key."""

    def __post_init__(self) -> None:
        self._freeze(**vars(self))


def _restore(kind: type[Frozen], fields: dict[str, Any]) -> Frozen:
    value = object.__new__(kind)
    value._freeze(**fields)
    return value
