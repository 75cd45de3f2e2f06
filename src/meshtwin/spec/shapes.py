"""Shapes of tensors and of meshes. As on TTNN, they are not tuples. Inside the package, a tensor's shape is `Sizes`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from meshtwin.spec.errors import Refusal
from meshtwin.spec.limits import MAX_DEVICES, MAX_RANK
from meshtwin.spec.value import Frozen, instance, integer, integers, lacking

if TYPE_CHECKING:  # so that a Shape passes wherever a list of sizes does
    _AsSequence = Sequence[int]
else:
    _AsSequence = object

_AS_A_TUPLE = "convert it with tuple() first, as in tuple(x.shape)[:-1]"


class Sizes(tuple[int, ...]):
    """A shape as a tuple, which also equals a list. Users see one only where TTNN gives a list."""

    __slots__ = ()

    def __new__(cls, shape: Iterable[int]) -> Sizes:
        if type(shape) is cls:
            return shape
        sizes = integers("shape", shape)
        if len(sizes) > MAX_RANK:
            raise Refusal(f"shape has {len(sizes)} dims, and the limit is {MAX_RANK}; merge some of the leading dims")
        return super().__new__(cls, sizes)

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return repr(list(self))


class _Integers(Frozen):
    """Entries that can be indexed and iterated over, and no more."""

    _entries: tuple[int, ...]

    def __getitem__(self, index: int) -> int:
        if type(index) is slice:
            raise TypeError(f"a {type(self).__name__} cannot be sliced on TTNN; {_AS_A_TUPLE}")
        return self._entries[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._entries)})"

    if not TYPE_CHECKING:
        __add__ = __radd__ = lacking("+", _AS_A_TUPLE)
        __mul__ = __rmul__ = lacking("*", _AS_A_TUPLE)
        __lt__ = __le__ = __gt__ = __ge__ = lacking("order", _AS_A_TUPLE)
        index = property(lacking("index()", _AS_A_TUPLE, AttributeError))
        count = property(lacking("count()", _AS_A_TUPLE, AttributeError))


class Shape(_Integers, _AsSequence):  # type: ignore[misc]
    """The sizes of a tensor's dims. It equals a list or a tuple of them, but cannot be sliced or added to one."""

    _entries: Sizes

    def __init__(self, shape: Iterable[int]) -> None:
        self._freeze(_entries=Sizes(shape))

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return self._entries == (other._entries if isinstance(other, Shape) else other)

    def __hash__(self) -> int:
        return hash(self._entries)

    @property
    def rank(self) -> int:
        """How many dims it has."""
        return len(self)

    def to_rank(self, new_rank: int) -> Shape:
        """The same shape with leading 1s added or removed."""
        sizes, spare = self._entries, len(self) - integer("new_rank", new_rank, 0, MAX_RANK)
        if any(size != 1 for size in sizes[: max(spare, 0)]):
            raise Refusal(f"{self} cannot have rank {new_rank}: only leading dims of size 1 can be dropped")
        return Shape(sizes[spare:] if spare >= 0 else (1,) * -spare + sizes)


class _MeshAxes(_Integers):
    """One integer for each axis of a mesh."""

    def dims(self) -> int:
        """How many axes it has."""
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (tuple, list)):
            raise TypeError(f"a {type(self).__name__} cannot be compared with {other} on TTNN; compare tuple() of it")
        return isinstance(other, type(self)) and self._entries == other._entries

    __hash__ = Frozen.__hash__

    def __bool__(self) -> bool:
        return True

    if not TYPE_CHECKING:
        __len__ = lacking("len()", "use its dims()")


def _spread(args: tuple[Any, ...], kwargs: dict[str, Any], whole: str) -> Any:
    """TTNN takes the entries one by one, as s0, s1... or c0, c1..., or in one sequence."""
    names = [whole] if whole in kwargs else [f"{whole[0]}{axis}" for axis in range(len(args), len(args) + len(kwargs))]
    if set(names) != set(kwargs):
        raise TypeError(f"the arguments are {whole}, or {whole[0]}0, {whole[0]}1 and so on, not {', '.join(kwargs)}")
    arguments = (*args, *(kwargs[name] for name in names))
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Iterable) else arguments


class MeshShape(_MeshAxes):
    """The rows and columns of a mesh, as `MeshShape(8, 4)` or `MeshShape([8, 4])`."""

    def __init__(self, *args: int | Iterable[int], **kwargs: Any) -> None:
        sizes = integers("a mesh shape", _spread(args, kwargs, "shape"), low=1)
        if not 1 <= len(sizes) <= MAX_RANK:
            raise ValueError(f"a mesh shape has 1 to {MAX_RANK} axes, as in MeshShape(8, 4), not {len(sizes)}")
        if math.prod(sizes) > MAX_DEVICES:
            raise Refusal(
                f"mesh shape {list(sizes)} has {math.prod(sizes):,} devices, and the limit is {MAX_DEVICES:,}"
            )
        self._freeze(_entries=sizes)

    def mesh_size(self) -> int:
        """How many devices it has."""
        return math.prod(self._entries)


class MeshCoordinate(_MeshAxes):
    """The row and column of one device of a mesh, as `MeshCoordinate(0, 3)` or `MeshCoordinate([0, 3])`."""

    def __init__(self, *args: int | Iterable[int], **kwargs: Any) -> None:
        self._freeze(_entries=integers("a mesh coordinate", _spread(args, kwargs, "coords"), high=MAX_DEVICES))


class MeshCoordinateRange(Frozen):
    """A block of a mesh, with both corners included: from `(start, end)`, or all of a `shape`."""

    _start: MeshCoordinate
    _end: MeshCoordinate

    def __init__(
        self,
        start: MeshCoordinate | MeshShape | None = None,
        end: MeshCoordinate | None = None,
        *,
        shape: MeshShape | None = None,
    ) -> None:
        if end is None:
            whole = instance("shape", start if shape is None else shape, MeshShape)
            start, end = MeshCoordinate([0] * whole.dims()), MeshCoordinate([size - 1 for size in whole])
        first, last = instance("start", start, MeshCoordinate), instance("end", end, MeshCoordinate)
        if first.dims() != last.dims() or any(map(operator.gt, first, last)):
            raise Refusal(f"start is {first} and end is {last}; give them one rank, and no axis that runs backwards")
        self._freeze(_start=first, _end=last)

    def __iter__(self) -> Iterator[MeshCoordinate]:
        axes = (range(first, last + 1) for first, last in zip(self._start, self._end, strict=True))
        return map(MeshCoordinate, itertools.product(*axes))

    def __repr__(self) -> str:
        return f"MeshCoordinateRange(start={self._start}, end={self._end})"
