"""Shapes and dtypes of the ops that only move values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshtwin.spec import TILE_SIZE, BufferType, DataType, Layout, Refusal, TensorSpec
from meshtwin.spec.dtypes import INTEGERS, TILE_BYTES, integer_range
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import integer, integers, items

KERNEL_RANK = 4  # above it, TTNN composes some moves of others


def is_ragged(spec: TensorSpec) -> bool:
    return spec.layout is Layout.TILE and spec.shape != spec.padded_shape


def matrices(spec: TensorSpec) -> int:
    return math.prod(spec.shape[:-2])


def row_bytes(width: int, dtype: DataType) -> int:
    return width * TILE_BYTES[dtype] // TILE_SIZE**2


def check_fillable(x: TensorSpec) -> None:
    memory = x.memory_config
    if is_ragged(x) and memory.is_sharded() and memory.buffer_type is BufferType.L1 and matrices(x) > 1:
        raise Refusal(
            f"the tile padding of {list(x.shape)} must be filled, which TTNN does in L1 shards only for one matrix; "
            "interleave the tensor first"
        )


def in_rows(dtype: DataType, reason: str) -> DataType:
    """What tiles become when TTNN changes them to rows."""
    if dtype is DataType.BFLOAT4_B:
        raise Refusal(f"{reason}, and bfloat4_b tiles cannot be changed to rows; typecast the tensor to bfloat16 first")
    return DataType.BFLOAT16 if dtype is DataType.BFLOAT8_B else dtype


def unsure_filler(number: float, dtype: DataType) -> list[str]:
    """The guess, if there is one. TTNN takes the number as a float32, which each kernel casts in its own way."""
    if dtype not in INTEGERS or (0 <= number <= min(integer_range(dtype)[-1], 2**24) and number == int(number)):
        return []
    return [f"the value {number} in {dtype}"]


def concatenated(specs: Sequence[TensorSpec], dim: int) -> list[int]:
    def likeness(spec: TensorSpec) -> tuple[Any, ...]:
        return spec.dtype, len(spec.shape), spec.shape[:dim], spec.shape[dim + 1 :]

    for index, spec in enumerate(specs):
        if likeness(spec) != likeness(specs[0]):
            raise Refusal(
                f"tensors[{index}] is {spec} and tensors[0] is {specs[0]}; "
                f"give them one dtype, and the same sizes outside dim {dim}"
            )
    return [*specs[0].shape[:dim], sum(spec.shape[dim] for spec in specs), *specs[0].shape[dim + 1 :]]


def ranges(x: TensorSpec, starts: Any, ends: Any, steps: Any) -> list[range]:
    """What a slice keeps of each dim. Negative bounds count from the end, and none is clamped."""
    shape = x.shape
    given = {"starts": starts, "ends": ends, "steps": [1] * len(shape) if steps is None else steps}
    checked = [integers(name, values, low=1 if name == "steps" else -MAX_SIZE) for name, values in given.items()]
    for name, values in zip(given, checked, strict=True):
        if len(values) != len(shape):
            raise Refusal(f"the slice's {name} are {list(values)}; give one for each dim of {list(shape)}")
    kept = [
        range(start + size * (start < 0), end + size * (end < 0), step)
        for size, start, end, step in zip(shape, *checked, strict=True)
    ]
    for dim, (each, limit) in enumerate(zip(kept, x.padded_shape if is_whole_tiles(x, kept) else shape, strict=True)):
        if not 0 <= each.start <= each.stop <= limit:
            raise Refusal(
                f"the slice {checked[0][dim]}:{checked[1][dim]} does not lie within dim {dim} of {list(shape)}, and "
                f"TTNN clamps no bound; use 0 to {shape[dim]}"
            )
    return kept


def is_whole_tiles(x: TensorSpec, kept: Sequence[range]) -> bool:
    """Whether a slice copies tiles as they are."""
    aligned = all(each.step == 1 for each in kept) and not any(each.start % TILE_SIZE for each in kept[-2:])
    return x.layout is Layout.TILE and len(kept) > 1 and aligned


def parts(size: int, split_size: Any) -> list[int]:
    """The sizes into which `split` cuts a dim."""
    if not isinstance(split_size, Sequence):
        whole, rest = divmod(size, each := integer("split_size", split_size, low=1))
        return [each] * whole + [rest] * bool(rest or not whole)
    sizes = list(integers("split_size", split_size, low=1))
    if sum(sizes) != size:
        raise Refusal(f"split_size {sizes} adds up to {sum(sizes)}; make it add up to the dim's size, {size}")
    return sizes


def margins(shape: Sizes, padding: Any) -> list[tuple[int, ...]]:
    """What a pad adds before and after each dim. `padding` may leave out leading dims."""
    pairs = [integers("a pair in padding", pair) for pair in items("padding", padding)]
    if len(pairs) > len(shape) or any(len(pair) != 2 for pair in pairs):
        raise Refusal(f"padding is {pairs}; give a pair (before, after) for each of the last dims of {list(shape)}")
    return [(0, 0)] * (len(shape) - len(pairs)) + pairs
