"""How values reach a storage format, on the host and through the packer. Each returns the values that get stored."""

import numpy as np

from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import Rounding
from meshtwin.backends.reference.rounding import (
    INFINITY,
    SMALLEST,
    Values,
    away,
    chop,
    even,
    fit,
    flush,
    power,
    rounded,
)
from meshtwin.backends.reference.storage import block_power


def on_host(x: Values, format: Format, rounding: Rounding, from_float32: bool) -> Values:
    if format is Format.F32:
        return x
    if from_float32 and (format is Format.BF16 or rounding is Rounding.HOST_VIA_BF16):
        x = np.where(np.abs(x) > INFINITY, 1.5 * INFINITY, even(x, np.maximum(power(x), SMALLEST) * 2.0**-7))
    if format is Format.BF16:
        return fit(x) if rounding is Rounding.HOST_THEN_FIT else x
    top = block_power(x := flush(x))
    grid = top * 2.0 ** (1 - format.block_bits)
    largest = (2**format.block_bits - 1) * grid
    return np.clip(even(chop(x, top * 2.0**-23), grid), -largest, largest) + 0.0


def pack(x: Values, format: Format) -> Values:
    """The packer, through which every result leaves the destination register."""
    if format is Format.F32:
        return x
    return packer_round(x, 8) if format is Format.BF16 else share(packer_round(x, 7), format)


def packer_round(x: Values, bits: int) -> Values:
    return fit(rounded(flush(x), bits))


def share(x: Values, format: Format) -> Values:
    """The device always rounds a block to 7 bits, and chops those to 3."""
    grid = block_power(x := flush(x)) * 2.0**-6
    bf8 = np.clip(away(x, grid), -127 * grid, 127 * grid)
    return (bf8 if format is Format.BF8 else chop(bf8, grid * 16)) + 0.0
