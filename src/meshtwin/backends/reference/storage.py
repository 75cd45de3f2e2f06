"""Between packed segments and the values that they stand for. Nothing here rounds."""

import numpy as np

from meshtwin.backends.formats import BLOCK, PANEL, Format, Packed, as_numpy
from meshtwin.backends.reference.rounding import Bits, Values, from_bits, power, to_bits


def block_power(x: Values) -> Values:
    """For each element, the largest power in its block."""
    blocks = power(x).reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
    return blocks.max(axis=-1).repeat(BLOCK, axis=-1)


def from_segments(segments: np.ndarray, format: Format) -> Bits:
    """`[..., bytes]` to `[..., lane]`."""
    segments = np.ascontiguousarray(segments)
    if format is Format.BF16:
        return segments.view(np.uint16).astype(np.uint32) << np.uint32(16)
    if not format.block_bits:
        return segments.view(np.uint32).copy()
    q = segments[..., :-2].view(np.int8)
    if format is Format.BF4:
        q = np.concatenate([q << 4 >> 4, q >> 4], axis=-1)
    exponents = segments[..., -2:].astype(np.int32).repeat(BLOCK, axis=-1) - 127
    return to_bits(np.ldexp(q.astype(np.float64), exponents - format.block_bits + 1))


def to_segments(bits: Bits, format: Format) -> np.ndarray:
    """The inverse of `from_segments`, for values that the format holds exactly."""
    bits = np.ascontiguousarray(bits)
    if format is Format.BF16:
        return (bits >> 16).astype(np.uint16).view(np.uint8)
    if not format.block_bits:
        return bits.view(np.uint8)
    x = from_bits(bits)
    top = block_power(x)
    q = (x / np.where(top > 0, top, 1.0) * 2.0 ** (format.block_bits - 1)).astype(np.int8).view(np.uint8)
    if format is Format.BF4:
        q = (q[..., :BLOCK] & 15 | q[..., BLOCK:] << 4).astype(np.uint8)
    return np.concatenate([q, (to_bits(top[..., ::BLOCK]) >> 23).astype(np.uint8)], axis=-1)


def read_bits(slot: Packed, format: Format) -> Bits:
    """`[panel, row, bytes]` to `[row, column]`."""
    panels, rows, _ = slot.shape
    return from_segments(as_numpy(slot).swapaxes(0, 1), format).reshape(rows, panels * PANEL)


def write_bits(slot: Packed, format: Format, bits: Bits) -> None:
    panels, rows, _ = slot.shape
    as_numpy(slot)[...] = to_segments(bits.reshape(rows, panels, PANEL), format).swapaxes(0, 1)


def read(slot: Packed, format: Format) -> Values:
    return from_bits(read_bits(slot, format))


def write(slot: Packed, format: Format, x: Values) -> None:
    write_bits(slot, format, to_bits(x))
