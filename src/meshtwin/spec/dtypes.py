"""Facts about the data types."""

import math

from meshtwin.spec.enums import DataType

TILE_SIZE = 32

TILE_BYTES = {
    DataType.FLOAT32: 4096,
    DataType.BFLOAT16: 2048,
    DataType.BFLOAT8_B: 1088,
    DataType.BFLOAT4_B: 576,
    DataType.INT32: 4096,
    DataType.UINT32: 4096,
    DataType.UINT16: 2048,
    DataType.UINT8: 1024,
}
BLOCK_FLOATS = frozenset({DataType.BFLOAT8_B, DataType.BFLOAT4_B})
FLOATS = BLOCK_FLOATS | {DataType.FLOAT32, DataType.BFLOAT16}
INTEGERS = frozenset(TILE_BYTES) - FLOATS


def ceil_div(size: int, step: int) -> int:
    """The quotient, rounded up."""
    return -(-size // step)


def tiles(size: int) -> int:
    """How many tiles cover `size` elements."""
    return ceil_div(size, TILE_SIZE)


def whole_tiles(size: int) -> int:
    """`size`, rounded up to whole tiles."""
    return tiles(size) * TILE_SIZE


def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def integer_range(dtype: DataType) -> range:
    count = 1 << (8 * TILE_BYTES[dtype] // TILE_SIZE**2)
    return range(-count // 2, count // 2) if dtype is DataType.INT32 else range(count)
