"""The routes by which a value reaches a storage format. Each returns the values that get stored."""

import numpy as np

from meshtwin.backends.protocol import Format, Rounding
from meshtwin.backends.reference.rounding import (
    INFINITY,
    SMALLEST,
    Values,
    away,
    chop,
    chopped,
    even,
    fit,
    flush,
    power,
    rounded,
)
from meshtwin.backends.reference.storage import BLOCK_BITS, block_power


def convert(x: Values, format: Format, rounding: Rounding, from_float32: bool) -> Values:
    if format is Format.F32:
        return x
    if rounding is Rounding.PACK:
        return pack(x, format)
    if rounding is Rounding.MOVE:
        return pack(chopped(x, 8), format)
    if rounding is Rounding.TYPECAST:
        return _typecast(x, format, from_float32)
    if from_float32 and (format is Format.BF16 or rounding is Rounding.HOST_VIA_BF16):
        x = np.where(np.abs(x) > INFINITY, 1.5 * INFINITY, _ieee_bfloat16(x))
    if format is Format.BF16:
        return fit(x) if rounding is Rounding.HOST_THEN_FIT else x
    return _host_block(flush(x), BLOCK_BITS[format])


def pack(x: Values, format: Format) -> Values:
    """The packer, through which every result leaves the destination register."""
    if format is Format.F32:
        return x
    if format is Format.BF16:
        return fit(rounded(flush(x), 8))
    return _device_block(fit(rounded(flush(x), 7)), format)


def _typecast(x: Values, format: Format, from_float32: bool) -> Values:
    if format is Format.BF16:
        return fit(_ieee_bfloat16(x))
    if format is Format.BF8:
        return _device_block(flush(chopped(x, 8)) if from_float32 else fit(x), format)
    return pack(x, format)


def _ieee_bfloat16(x: Values) -> Values:
    return even(x, np.maximum(power(x), SMALLEST) * 2.0**-7)


def _host_block(x: Values, bits: int) -> Values:
    top = block_power(x)
    grid = top * 2.0 ** (1 - bits)
    largest = (2**bits - 1) * grid
    return np.clip(even(chop(x, top * 2.0**-23), grid), -largest, largest)


def _device_block(x: Values, format: Format) -> Values:
    grid = block_power(x) * 2.0**-6
    bf8 = np.clip(away(x, grid), -127 * grid, 127 * grid)
    return bf8 if format is Format.BF8 else chop(bf8, grid * 16)
