"""The routes by which a value reaches another dtype on the device. See sections 3 and 4 of docs/spec/formats.md."""

from __future__ import annotations

from meshtwin.backends.formats import Format, format_of
from meshtwin.programs.kernel import pack, share
from meshtwin.programs.values import Value, equal, larger, less, select, smaller
from meshtwin.programs.words import (
    MAGNITUDE,
    PLACES,
    SIGN,
    chop,
    even8,
    fit,
    nearest_integer,
    plus,
    to_float,
    to_integer,
)
from meshtwin.spec import DataType
from meshtwin.spec.dtypes import INTEGERS, integer_range

_TWO_TO_31 = 2.0**31


def moved(x: Value, source: Format, target: Format) -> Value:
    """A copy that changes the format: the packer, after a 16-bit register."""
    return x if source is target else pack(fit(chop(x, 8)), target)


def typecast(x: Value, source: DataType, target: DataType) -> Value:
    if target in INTEGERS:
        return _between_integers(x, source, target) if source in INTEGERS else _to_integers(x, target)
    format = format_of(target)
    if source in INTEGERS and format.block_bits:
        return typecast(typecast(x, source, DataType.BFLOAT16), DataType.BFLOAT16, target)
    if source in INTEGERS:
        return pack(integer_to_float(x, source, nearest=target is DataType.FLOAT32), format)
    if format is Format.BF8:
        return share(chop(x, 8) if source is DataType.FLOAT32 else fit(x), format)
    if format is Format.BF16:
        return fit(even8(fit(x) if source is not DataType.FLOAT32 else _without_nan(x)))
    return pack(x if source is DataType.FLOAT32 else fit(x), format)


def _without_nan(x: Value) -> Value:
    """Unlike `fit`, this keeps the denormals, of which the largest round up to a normal number."""
    return smaller(x & MAGNITUDE, float("inf")) | x & SIGN


def integer_to_float(n: Value, dtype: DataType, nearest: bool = True) -> Value:
    """To float32. Unless `nearest`, a uint32 is rounded before its top bit is added too."""
    if dtype is not DataType.UINT32:
        return to_float(n)
    large = to_float(n >> 1 | n & 1) + (1 << PLACES) if nearest else plus(to_float(n & MAGNITUDE), _TWO_TO_31)
    return select(n & SIGN, large, to_float(n))


def _to_integers(x: Value, dtype: DataType) -> Value:
    if dtype is DataType.INT32:
        return to_integer(x)
    x_or_zero = larger(x, 0)
    if dtype is DataType.UINT16:
        return nearest_integer(x_or_zero, most=integer_range(dtype)[-1])
    if dtype is DataType.UINT8:
        return select(less(x & MAGNITUDE, _TWO_TO_31), to_integer(x) & 0xFF, 0)
    large = select(less(x_or_zero, 2 * _TWO_TO_31), x << 8 | SIGN, -1)
    return select(less(x_or_zero, _TWO_TO_31), to_integer(x_or_zero), large)


def _between_integers(n: Value, source: DataType, target: DataType) -> Value:
    """To uint16 it saturates. The others take the low bits."""
    if target is not DataType.UINT16:
        return wrapped(n, target)
    n = larger(n, 0) if source is DataType.INT32 else n
    return select(equal(n >> 16, 0), n, 0xFFFF)


def wrapped(n: Value, dtype: DataType) -> Value:
    count = len(integer_range(dtype))
    return n if count == 1 << 32 else n & count - 1
