"""Shapes of tensors and of meshes. They are tuples, and also equal lists with the same entries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from meshtwin.spec.errors import Refusal
from meshtwin.spec.limits import MAX_DEVICES, MAX_RANK
from meshtwin.spec.value import Frozen, instance, integer, integers


class _Integers(tuple[int, ...]):
    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"


class Shape(_Integers):
    __slots__ = ()

    def __new__(cls, shape: Iterable[int]) -> Shape:
        if type(shape) is cls:
            return shape
        sizes = integers("shape", shape)
        if len(sizes) > MAX_RANK:
            raise Refusal(f"shape has {len(sizes)} dims, and the limit is {MAX_RANK}; merge some of the leading dims")
        return super().__new__(cls, sizes)

    @property
    def rank(self) -> int:
        return len(self)

    def to_rank(self, new_rank: int) -> Shape:
        """The same shape with leading 1s added or removed."""
        spare = len(self) - integer("new_rank", new_rank, 0, MAX_RANK)
        if any(size != 1 for size in self[: max(spare, 0)]):
            raise Refusal(f"{self} cannot have rank {new_rank}: only leading dims of size 1 can be dropped")
        return Shape(self[spare:] if spare >= 0 else (1,) * -spare + self)


class Sizes(Shape):
    """A shape that TTNN gives as a list, so that it may be sliced."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(list(self))


def _spread(args: tuple[Any, ...], kwargs: dict[str, Any], whole: str) -> Any:
    """TTNN takes the entries one by one, as s0, s1... or c0, c1..., or in one sequence."""
    names = [whole] if whole in kwargs else [f"{whole[0]}{axis}" for axis in range(len(args), len(args) + len(kwargs))]
    if set(names) != set(kwargs):
        raise TypeError(f"the arguments are {whole}, or {whole[0]}0, {whole[0]}1 and so on, not {', '.join(kwargs)}")
    arguments = (*args, *(kwargs[name] for name in names))
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Iterable) else arguments


class MeshShape(_Integers):
    __slots__ = ()

    def __new__(cls, *args: int | Iterable[int], **kwargs: Any) -> MeshShape:
        sizes = integers("a mesh shape", _spread(args, kwargs, "shape"), low=1)
        if not 1 <= len(sizes) <= MAX_RANK:
            raise ValueError(f"a mesh shape has 1 to {MAX_RANK} axes, as in MeshShape(8, 4), not {len(sizes)}")
        if math.prod(sizes) > MAX_DEVICES:
            raise Refusal(
                f"mesh shape {list(sizes)} has {math.prod(sizes):,} devices, and the limit is {MAX_DEVICES:,}"
            )
        return super().__new__(cls, sizes)

    def dims(self) -> int:
        return len(self)

    def mesh_size(self) -> int:
        return math.prod(self)


class MeshCoordinate(_Integers):
    __slots__ = ()

    def __new__(cls, *args: int | Iterable[int], **kwargs: Any) -> MeshCoordinate:
        return super().__new__(cls, integers("a mesh coordinate", _spread(args, kwargs, "coords"), high=MAX_DEVICES))

    def dims(self) -> int:
        return len(self)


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
            start, end = MeshCoordinate([0] * len(whole)), MeshCoordinate([size - 1 for size in whole])
        first, last = instance("start", start, MeshCoordinate), instance("end", end, MeshCoordinate)
        if len(first) != len(last) or any(map(int.__gt__, first, last)):
            raise Refusal(f"start is {first} and end is {last}; give them one rank, and no axis that runs backwards")
        self._freeze(_start=first, _end=last)

    def __iter__(self) -> Iterator[MeshCoordinate]:
        axes = (range(first, last + 1) for first, last in zip(self._start, self._end, strict=True))
        return map(MeshCoordinate, itertools.product(*axes))

    def __repr__(self) -> str:
        return f"MeshCoordinateRange(start={self._start}, end={self._end})"
