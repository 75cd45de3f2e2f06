"""Between packed segments and the values that they stand for. Nothing here rounds."""

import numpy as np

from meshtwin.backends.protocol import PANEL, Format, Packed
from meshtwin.backends.reference.rounding import Values, from_bits, power, to_bits

BLOCK = 16
BLOCK_BITS = {Format.BF8: 7, Format.BF4: 3}


def format_of(packed: Packed) -> Format:
    return Format(packed.shape[-1])


def block_power(x: Values) -> Values:
    """For each element, the largest power in its block."""
    blocks = power(x).reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
    return blocks.max(axis=-1).repeat(BLOCK, axis=-1)


def read(packed: Packed) -> Values:
    """`[..., panel, row, bytes]` to `[..., row, column]`."""
    format, segments = format_of(packed), np.ascontiguousarray(packed.numpy().swapaxes(-2, -3))
    if format is Format.F32:
        x = from_bits(segments.view(np.uint32))
    elif format is Format.BF16:
        x = from_bits(segments.view(np.uint16).astype(np.uint32) << np.uint32(16))
    else:
        q = segments[..., :-2].view(np.int8)
        if format is Format.BF4:
            q = np.concatenate([q << 4 >> 4, q >> 4], axis=-1)
        exponents = segments[..., -2:].astype(np.int32).repeat(BLOCK, axis=-1) - 127
        x = np.ldexp(q.astype(np.float64), exponents - BLOCK_BITS[format] + 1)
    return x.reshape(*x.shape[:-2], x.shape[-2] * PANEL)


def write(packed: Packed, x: Values) -> None:
    """The inverse of `read`, for values that the format holds exactly."""
    format = format_of(packed)
    x = np.ascontiguousarray(x).reshape(*x.shape[:-1], x.shape[-1] // PANEL, PANEL)
    if format is Format.F32:
        segments = to_bits(x).view(np.uint8)
    elif format is Format.BF16:
        segments = (to_bits(x) >> 16).astype(np.uint16).view(np.uint8)
    else:
        top = block_power(x)
        q = (x / np.where(top > 0, top, 1.0) * 2.0 ** (BLOCK_BITS[format] - 1)).astype(np.int8).view(np.uint8)
        if format is Format.BF4:
            q = (q[..., :BLOCK] & 15 | q[..., BLOCK:] << 4).astype(np.uint8)
        segments = np.concatenate([q, (to_bits(top[..., ::BLOCK]) >> 23).astype(np.uint8)], axis=-1)
    packed.numpy()[...] = segments.swapaxes(-2, -3)
