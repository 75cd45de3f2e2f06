"""Values: lazy arrays of 32-bit words, from which programs are written as one writes NumPy.

A value knows how to make the steps for any one of its elements. So views cost nothing, and a whole expression becomes
one pass. The last dim runs over whole panels: the columns past its size are tile padding, and are computed too.

The operators work on integers. A Python int is a word, and a Python float is its float32 bits.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine, Primitive
from meshtwin.spec import Chip

Index: TypeAlias = tuple[Affine, ...]
ZERO = Affine()
NOWHERE = -(2**31)  # so many rows further on, no array has an element


class Steps(Protocol):
    """A pass that is being written. Each method returns the number of a step."""

    @property
    def chip(self) -> Chip: ...
    def add(self, primitive: Primitive, operands: tuple[int, ...] = (), detail: Any = None) -> int: ...
    def element(self, value: Value, index: Index) -> int: ...
    def load(self, array: Array, index: Index) -> int: ...
    def further(self, stored: Value, index: Index, rows: int, columns: int) -> int: ...

    def loop(self, initial: int, count: int, body: Callable[[int, Affine], int]) -> int: ...


class Value:
    __slots__ = ("at", "is_cheap", "shape")

    def __init__(self, shape: Sequence[int], at: Callable[[Steps, Index], int], is_cheap: bool = False) -> None:
        self.shape, self.at = tuple(shape) or (1,), at
        self.is_cheap = is_cheap  # then any lane can be had on its own, at the price of a load

    def view(self, shape: Sequence[int], source: Callable[[Index], Index]) -> Value:
        """Another arrangement. `source` gives the index here of an element there."""
        return Value(shape, lambda steps, index: steps.element(self, source(index)), self.is_cheap)

    def window(self, dim: int, start: Affine | int, size: int = 1, step: int = 1) -> Value:
        """Part of one dim. It may reach past the ends, where the values mean nothing."""
        dim %= len(self.shape)
        return self.view(
            (*self.shape[:dim], size, *self.shape[dim + 1 :]),
            lambda index: (*index[:dim], index[dim].times(step).plus(start), *index[dim + 1 :]),
        )

    def panel(self, number: Affine) -> Value:
        return self.window(-1, number.times(PANEL), PANEL)

    def split(self, dim: int, count: int, size: int) -> Value:
        """One dim but the last as two: `count` runs of `size`."""
        return self.view(
            (*self.shape[:dim], count, size, *self.shape[dim + 1 :]),
            lambda index: (*index[:dim], index[dim].times(size).plus(index[dim + 1]), *index[dim + 2 :]),
        )

    def squeeze(self, dim: int) -> Value:
        """Without a dim of size 1, other than the last."""
        shape = *self.shape[:dim], *self.shape[dim + 1 :]
        return self.view(shape, lambda index: (*index[:dim], ZERO, *index[dim:]))

    def permute(self, order: Sequence[int]) -> Value:
        places = [order.index(dim) for dim in range(len(order))]
        return self.view([self.shape[dim] for dim in order], lambda index: tuple(index[place] for place in places))

    def resized(self, width: int) -> Value:
        """The same lanes, of which another number count as padding."""
        return self.window(-1, 0, width)

    def expand(self, shape: Sequence[int]) -> Value:
        """Broadcast as NumPy does, or drop leading 1s. A single column fills the padding too."""
        shape = tuple(shape) or (1,)
        if shape == self.shape:
            return self
        if len(shape) < len(self.shape) and self.shape[0] == 1:
            return self.squeeze(0).expand(shape)
        source = self if self.is_cheap or self.shape[-1] == shape[-1] else keep(self)
        spare = len(shape) - len(self.shape)
        kept = [own == wanted for own, wanted in zip(self.shape, shape[spare:], strict=True)]
        return source.view(
            shape, lambda index: tuple(i if k else ZERO for i, k in zip(index[spare:], kept, strict=True))
        )

    def position(self, dim: int) -> Value:
        """Each element's index along `dim`."""
        return Value(self.shape, lambda steps, index: steps.add(Primitive.POSITION, (), index[dim]), is_cheap=True)

    def padded(self, dim: int, fill: Word, multiple: int = PANEL) -> Value:
        """With `fill` from the end of `dim` on, for whatever reads it in runs of `multiple`."""
        if self.shape[dim] % multiple == 0:
            return self
        return select(less(self.position(dim), self.shape[dim]), self, fill)

    def __and__(self, other: Word) -> Value:
        return step(Primitive.AND, self, other)

    def __or__(self, other: Word) -> Value:
        return step(Primitive.OR, self, other)

    def __xor__(self, other: Word) -> Value:
        return step(Primitive.XOR, self, other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __add__(self, other: Word) -> Value:
        return step(Primitive.ADD, self, other)

    def __sub__(self, other: Word) -> Value:
        return step(Primitive.SUBTRACT, self, other)

    def __rsub__(self, other: Word) -> Value:
        return step(Primitive.SUBTRACT, other, self)

    def __mul__(self, other: Word) -> Value:
        return step(Primitive.MULTIPLY, self, other)

    def __lshift__(self, other: Word) -> Value:
        return step(Primitive.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Word) -> Value:
        return step(Primitive.SHIFT_RIGHT, self, other)


Word: TypeAlias = Value | int | float


class Array:
    """A packed array of a program: one that it is given, or if it has `contents`, one that an earlier pass fills."""

    __slots__ = ("contents", "entry", "format", "number", "shape")

    def __init__(
        self,
        shape: Sequence[int],
        format: Format,
        number: int = -1,
        entry: Affine | None = None,
        contents: Value | None = None,
    ) -> None:
        self.shape, self.format = tuple(shape) or (1,), format
        self.number, self.entry, self.contents = number, entry, contents


class Stored(Value):
    """The contents of an array."""

    __slots__ = ("array",)

    def __init__(self, array: Array, shape: Sequence[int] | None = None) -> None:
        self.array, own = array, tuple(array.shape if shape is None else shape) or (1,)
        super().__init__(own, lambda steps, index: steps.load(array, _flat(index, own, array.shape[-1])), is_cheap=True)

    def reshape(self, shape: Sequence[int]) -> Stored:
        """The same elements in the same order. If the last dim changes, the padding means nothing."""
        return Stored(self.array, shape)


def _flat(index: Index, shape: tuple[int, ...], width: int) -> Index:
    """The row and the column. If rows have another width than the array's, one number that runs through them all."""
    row = ZERO
    for position, size in zip(index[:-1], shape, strict=False):
        row = row.times(size).plus(position)
    return (row, index[-1]) if shape[-1] == width else (row.times(shape[-1]).plus(index[-1]),)


def indexed(stored: Value, rows: Word, columns: Word = 0) -> Value:
    """Each element from so many rows and columns further on in its array. `stored` is a view of one array's contents.

    It broadcasts to the offsets' shape. As the place of a write, it takes no `columns`.
    """
    shape = np.broadcast_shapes(*(constant(each).shape for each in (stored, rows, columns)))
    stored, down, across = (constant(each).expand(shape) for each in (stored, rows, columns))
    return Value(shape, lambda steps, i: steps.further(stored, i, steps.element(down, i), steps.element(across, i)))


def keep(value: Value, format: Format = Format.F32) -> Stored:
    """`value`, computed once, in a pass of its own. `format` must hold it exactly."""
    return Stored(Array(value.shape, format, contents=value))


def bits_of(number: int | float) -> int:
    if isinstance(number, int):
        return number & 0xFFFFFFFF
    with np.errstate(over="ignore"):
        return struct.unpack("=I", np.float32(number).tobytes())[0]


def constant(word: Word) -> Value:
    if isinstance(word, Value):
        return word
    bits = bits_of(word)
    return _Uniform((1,), lambda steps, _: steps.add(Primitive.CONSTANT, (), bits), is_cheap=True)


class _Uniform(Value):
    """The same in every element."""

    __slots__ = ()

    def expand(self, shape: Sequence[int]) -> Value:
        return _Uniform(shape, self.at, is_cheap=True)


def step(primitive: Primitive, *operands: Word, detail: Any = None) -> Value:
    """A primitive of operands that broadcast."""
    values = [constant(each) for each in operands]
    shapes = {each.shape for each in values} - {(1,)}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else shapes.pop() if shapes else (1,)
    uniform = all(type(each) is _Uniform for each in values)
    values = [each if type(each) is _Uniform else each.expand(shape) for each in values]

    def at(steps: Steps, index: Index) -> int:
        return steps.add(primitive, tuple([steps.element(each, index) for each in values]), detail)

    return _Uniform(shape, at, is_cheap=True) if uniform else Value(shape, at)


def by_chip(shape: Sequence[int], build: Callable[[Chip], Value]) -> Value:
    """A value that each chip makes in its own way. Lowering says for which."""
    built = cache(build)
    return Value(shape, lambda steps, index: steps.element(built(steps.chip), index))


def fold(count: int, initial: Word, shape: Sequence[int], body: Callable[[Value, Affine], Value]) -> Value:
    """`body(so far, i)` for each i below `count`, from `initial`. The body combines `so far` element by element."""
    start = constant(initial).expand(shape)

    def at(steps: Steps, index: Index) -> int:
        def turn(carried: int, counter: Affine) -> int:
            return steps.element(body(Value(shape, lambda _, __: carried), counter), index)

        return steps.loop(steps.element(start, index), count, turn)

    return Value(shape, at)


def select(condition: Word, chosen: Word, otherwise: Word) -> Value:
    return step(Primitive.SELECT, condition, chosen, otherwise)


def less(a: Word, b: Word) -> Value:
    """Of signed integers: all ones, or zero."""
    return step(Primitive.LESS, a, b)


def equal(a: Word, b: Word) -> Value:
    return step(Primitive.EQUAL, a, b)


def smaller(a: Word, b: Word) -> Value:
    """Of signed integers."""
    return step(Primitive.MINIMUM, a, b)


def larger(a: Word, b: Word) -> Value:
    return step(Primitive.MAXIMUM, a, b)


def within(n: Value, end: Word) -> Value:
    """Whether 0 <= n < end."""
    return less(n, end) & less(-1, n)


def divided(n: Value, divisor: int, most: int) -> tuple[Value, Value]:
    """The quotient and the remainder of an integer from 0 to `most`."""
    if divisor.bit_count() == 1:
        return n >> divisor.bit_length() - 1, n & divisor - 1
    quotient = constant(0)
    for bit in reversed(range((most // divisor).bit_length())):
        fits = less((divisor << bit) - 1, n)
        quotient, n = quotient | fits & 1 << bit, n - (fits & divisor << bit)
    return quotient, n


def swap(x: Value, bit: int) -> Value:
    """From the lane whose number differs in `bit`."""
    return step(Primitive.SWAP, x, detail=bit)


def look_up(table: np.ndarray, index: Value) -> Value:
    return step(Primitive.LOOK_UP, index, detail=table)


def entry(entries: Sequence[int] | np.ndarray, index: Value) -> Value:
    """Of a list of words of any length."""
    table = np.zeros(1 << (len(entries) - 1).bit_length(), np.uint32)
    table[: len(entries)] = np.asarray(entries).astype(np.uint32)
    return look_up(table, index)
