"""FlatBuffers tables by the numbers of their fields, which spares the package code generated from a schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
from flatbuffers import number_types

BYTE, SHORT = number_types.Uint8Flags, number_types.Uint16Flags
INT, UINT, LONG = number_types.Int32Flags, number_types.Uint32Flags, number_types.Uint64Flags


class Table:
    """For reading. An offset that leads outside the buffer raises `struct.error` or TypeError."""

    def __init__(self, data: bytes, position: int | None = None) -> None:
        self._table = flatbuffers.Table(data, int.from_bytes(data[:4], "little") if position is None else position)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def number(self, field: int, kind: Any) -> int:
        return self._table.GetSlot(4 + 2 * field, 0, kind)

    def child(self, field: int) -> Table:
        return Table(self._table.Bytes, self._target(field))

    def pair(self, field: int) -> tuple[int, int]:
        """A union's struct of two 64-bit numbers."""
        return self._table.Get(LONG, at := self._target(field)), self._table.Get(LONG, at + 8)

    def numbers(self, field: int, most: int) -> list[int]:
        return [self._table.Get(UINT, at) for at in self._entries(field, most)]

    def children(self, field: int, most: int) -> list[Table]:
        return [Table(self._table.Bytes, self._table.Indirect(at)) for at in self._entries(field, most)]

    def _offset(self, field: int) -> int:
        return self._table.Offset(4 + 2 * field)

    def _target(self, field: int) -> int:
        if not (offset := self._offset(field)):
            raise ValueError("a required field is absent")
        return self._table.Indirect(self._table.Pos + offset)

    def _entries(self, field: int, most: int) -> range:
        if not (offset := self._offset(field)):
            return range(0)
        if (length := self._table.VectorLen(offset)) > most:
            raise ValueError(f"a list has {length:,} entries, and the limit is {most:,}")
        return range(start := self._table.Vector(offset), start + 4 * length, 4)


class Number(NamedTuple):
    kind: Any
    value: int


class Pair(NamedTuple):
    first: int
    second: int


class Vector(NamedTuple):
    entries: Sequence[Any]  # 32-bit numbers, or tables


def built(root: Sequence[Any]) -> bytes:
    """A table is a list of its fields: None, a Number, a Pair, a Vector or another table."""
    builder = flatbuffers.Builder()

    def put(item: Any) -> int:
        if isinstance(item, Pair):
            builder.Prep(8, 16)
            builder.PrependUint64(item.second)
            builder.PrependUint64(item.first)
            return builder.Offset()
        if isinstance(item, Vector):
            entries = [each if isinstance(each, int) else put(each) for each in item.entries]
            builder.StartVector(4, len(entries), 4)
            for entry, given in zip(reversed(entries), reversed(item.entries), strict=True):
                (builder.PrependUint32 if isinstance(given, int) else builder.PrependUOffsetTRelative)(entry)
            return builder.EndVector()
        fields = [each if each is None or isinstance(each, Number) else put(each) for each in item]
        builder.StartObject(len(fields))
        for at, each in enumerate(fields):
            if isinstance(each, Number):
                builder.PrependSlot(each.kind, at, each.value, 0)
            elif each is not None:
                builder.PrependUOffsetTRelativeSlot(at, each, 0)
        return builder.EndObject()

    builder.Finish(put(root))
    return bytes(builder.Output())
