"""The cores that share an image's pixels and channels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import (
    BufferType,
    CoreCoord,
    CoreRangeSet,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    num_cores_to_corerangeset,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.value import Record

SCHEMES = HEIGHT, BLOCK, WIDTH


def fill(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def spread(units: int, most: int, multiple: int = 1) -> int:
    """The most cores, each with a multiple of so many units, of which none is left with padding only."""
    fits = (n for n in range(most, 1, -1) if fill(units, n * multiple) - units < fill(units, n * multiple) // n)
    return next(fits, 1)


def common_divisor(most: int, *counts: int) -> int:
    return next(n for n in range(most, 0, -1) if math.gcd(*counts) % n == 0)


def check_scheme(name: str, scheme: TensorMemoryLayout | None) -> TensorMemoryLayout:
    if scheme is None or scheme not in SCHEMES:
        raise Refusal(f"{name} is {scheme}, and the input must be sharded; choose HEIGHT, BLOCK or WIDTH_SHARDED")
    return scheme


@dataclass(frozen=True, eq=False)
class Cores(Record):
    """TTNN's parallel config."""

    scheme: TensorMemoryLayout
    grid: CoreRangeSet
    orientation: ShardOrientation = ShardOrientation.ROW_MAJOR

    @staticmethod
    def of(memory: MemoryConfig) -> Cores:
        if (shards := memory.shard_spec) is None or memory.memory_layout not in SCHEMES:
            raise Refusal(f"the input lies in {memory}; shard it by HEIGHT, BLOCK or WIDTH with a shard spec")
        return Cores(memory.memory_layout, shards.grid, shards.orientation)

    @staticmethod
    def counted(scheme: TensorMemoryLayout, down: int, across: int, chip: CoreCoord, turned: bool = False) -> Cores:
        """So many for the pixels, and so many for the channels."""
        if scheme is not BLOCK:
            return Cores(scheme, num_cores_to_corerangeset(down * across, chip, True))
        if turned:
            return Cores(scheme, rectangle(down, across), ShardOrientation.COL_MAJOR)
        return Cores(scheme, rectangle(across, down))

    @property
    def is_turned(self) -> bool:
        return self.orientation is ShardOrientation.COL_MAJOR

    @cached_property
    def _counts(self) -> tuple[int, int]:
        if self.scheme is BLOCK:
            return sides(self.grid.bounding_box().grid_size(), self.is_turned)
        return (self.grid.num_cores(), 1) if self.scheme is HEIGHT else (1, self.grid.num_cores())

    @property
    def down(self) -> int:
        """How many share the pixels."""
        return self._counts[0]

    @property
    def across(self) -> int:
        """How many share the channels."""
        return self._counts[1]

    def holding(self, rows: int, columns: int) -> MemoryConfig:
        """With a shard of that size on each."""
        return MemoryConfig(self.scheme, BufferType.L1, ShardSpec(self.grid, (rows, columns), self.orientation))


def sides(grid: CoreCoord, turned: bool = False) -> tuple[int, int]:
    """The cores of a rectangle that can share the pixels, and the channels."""
    return (grid.x, grid.y) if turned else (grid.y, grid.x)


def limits(scheme: TensorMemoryLayout, chip: CoreCoord, turned: bool = False) -> tuple[int, int]:
    """The most cores for the pixels, and for the channels."""
    return (
        sides(chip, turned) if scheme is BLOCK else (chip.x * chip.y, 1) if scheme is HEIGHT else (1, chip.x * chip.y)
    )
