"""A caller's destination. It sets the result's dtype and memory config, and must then be just what the op produces."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Any

from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.shapes import Sizes


def requested(
    name: str, destination: TensorSpec | None, dtype: DataType | None, memory_config: MemoryConfig | None
) -> tuple[DataType | None, MemoryConfig | None]:
    """The dtype and memory config that an op is to produce. As in TTNN, DRAM interleaved counts as not given."""
    if destination is None:
        return dtype, memory_config
    memory = None if memory_config == DRAM_MEMORY_CONFIG else memory_config
    rows = [
        ("dtype", dtype, destination.dtype),
        (
            "memory_config",
            memory and destination.replace(memory_config=memory).memory_config,
            destination.memory_config,
        ),
    ]
    if wrong := [row for row in rows if row[1] is not None and row[1] != row[2]]:
        names = " and ".join(row[0] for row in wrong)
        raise Refusal(
            f"{name} contradicts {names}:\n{side_by_side(wrong)}\nLeave out {names}: the destination sets it."
        )
    return destination.dtype, destination.memory_config


@lru_cache(maxsize=4096)
def check_destination(name: str, destination: TensorSpec, result: TensorSpec) -> None:
    """Refuse unless `destination` has the spec of `result`, leading 1s of the shape aside."""
    rows: list[tuple[str, Any, Any]] = [
        (field, getattr(result, field), getattr(destination, field))
        for field in ("dtype", "layout", "memory_config", "tile")
    ]
    wrong = [row for row in rows if row[1] != row[2]]
    if _essential(result.shape) != _essential(destination.shape):
        wrong.insert(0, ("shape", list(result.shape), list(destination.shape)))
    if wrong:
        raise Refusal(f"{name} cannot hold the result:\n{side_by_side(wrong)}\nAllocate it as {result}.")


def _essential(shape: Sizes) -> tuple[int, ...]:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def side_by_side(rows: list[tuple[str, Any, Any]]) -> str:
    """A small table of (what, expected, actual)."""
    cells = [("", "expected", "actual"), *(tuple(map(str, row)) for row in rows)]
    first, second = (max(len(row[column]) for row in cells) for column in (0, 1))
    return "\n".join(f"  {what:<{first}}  {expected:<{second}}  {actual}" for what, expected, actual in cells)
