"""Where on a chip a tensor lives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.spec.cores import CoreGrid, CoreRangeSet, rectangle
from meshtwin.spec.enums import BufferType, ShardOrientation, ShardStrategy, TensorMemoryLayout
from meshtwin.spec.errors import Refusal
from meshtwin.spec.shapes import Shape
from meshtwin.spec.value import Frozen, flag, instance, integers, optional


class ShardSpec(Frozen):
    grid: CoreRangeSet
    shape: Shape
    orientation: ShardOrientation

    def __init__(self, grid: CoreRangeSet, shard_shape: Sequence[int], shard_orientation: ShardOrientation) -> None:
        shape = integers("shard_shape", shard_shape, low=1)
        if len(shape) != 2:
            raise ValueError(f"shard_shape must be [height, width], not {list(shape)}")
        self._freeze(
            grid=instance("grid", grid, CoreRangeSet),
            shape=Shape(shape),
            orientation=instance("shard_orientation", shard_orientation, ShardOrientation),
        )

    def num_cores(self) -> int:
        return self.grid.num_cores()

    def __repr__(self) -> str:
        return f"ShardSpec({self.grid}, {list(self.shape)}, {self.orientation.name})"


class MemoryConfig(Frozen):
    memory_layout: TensorMemoryLayout
    buffer_type: BufferType
    shard_spec: ShardSpec | None

    def __init__(
        self,
        memory_layout: TensorMemoryLayout = TensorMemoryLayout.INTERLEAVED,
        buffer_type: BufferType = BufferType.DRAM,
        shard_spec: ShardSpec | None = None,
    ) -> None:
        if memory_layout is TensorMemoryLayout.ND_SHARDED:
            raise NotImplementedError("ND_SHARDED memory is not implemented; shard by WIDTH, HEIGHT or BLOCK")
        instance("memory_layout", memory_layout, TensorMemoryLayout)
        optional("shard_spec", shard_spec, ShardSpec)
        if shard_spec is not None and memory_layout is TensorMemoryLayout.INTERLEAVED:
            raise Refusal(f"INTERLEAVED memory has no shards, so it cannot use {shard_spec}; choose a sharded layout")
        instance("buffer_type", buffer_type, BufferType)
        self._freeze(memory_layout=memory_layout, buffer_type=buffer_type, shard_spec=shard_spec)

    def is_sharded(self) -> bool:
        return self.memory_layout is not TensorMemoryLayout.INTERLEAVED

    @property
    def interleaved(self) -> bool:
        return not self.is_sharded()

    def with_shard_spec(self, shard_spec: ShardSpec | None) -> MemoryConfig:
        return MemoryConfig(self.memory_layout, self.buffer_type, shard_spec)

    def __repr__(self) -> str:
        shards = "" if self.shard_spec is None else f", {self.shard_spec}"
        return f"MemoryConfig({self.memory_layout.name}, {self.buffer_type.name}{shards})"


DRAM_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.INTERLEAVED, BufferType.DRAM)
L1_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.INTERLEAVED, BufferType.L1)
L1_WIDTH_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.WIDTH_SHARDED, BufferType.L1)
L1_HEIGHT_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.HEIGHT_SHARDED, BufferType.L1)
L1_BLOCK_SHARDED_MEMORY_CONFIG = MemoryConfig(TensorMemoryLayout.BLOCK_SHARDED, BufferType.L1)


def create_sharded_memory_config(
    shape: Sequence[int],
    core_grid: CoreGrid | CoreRangeSet,
    strategy: ShardStrategy,
    orientation: ShardOrientation | None = None,
    use_height_and_width_as_shard_shape: bool = False,
) -> MemoryConfig:
    """An L1 config that spreads a tensor of `shape` evenly over the cores, or that has shards of `shape`."""
    shape = Shape(shape)
    instance("strategy", strategy, ShardStrategy)
    orientation = optional("orientation", orientation, ShardOrientation) or ShardOrientation.ROW_MAJOR
    by_columns = orientation is ShardOrientation.COL_MAJOR
    if len(shape) < 2:
        raise Refusal(f"shape {list(shape)} needs a height and a width")
    if not isinstance(core_grid, CoreRangeSet):
        instance("core_grid", core_grid, CoreGrid)

    if flag("use_height_and_width_as_shard_shape", use_height_and_width_as_shard_shape):
        shard = (shape[-1], shape[-2]) if by_columns else (shape[-2], shape[-1])
    elif isinstance(core_grid, CoreRangeSet):
        raise Refusal(
            "with a CoreRangeSet as core_grid, shape must be one shard's: "
            "pass use_height_and_width_as_shard_shape=True, or a CoreGrid"
        )
    else:
        down, across = {
            ShardStrategy.HEIGHT: (core_grid.num_cores, 1),
            ShardStrategy.WIDTH: (1, core_grid.num_cores),
            ShardStrategy.BLOCK: (core_grid.x, core_grid.y) if by_columns else (core_grid.y, core_grid.x),
        }[strategy]
        height, width = math.prod(shape[:-1]), shape[-1]
        if height % down or width % across:
            raise Refusal(
                f"{height} rows and {width} columns do not split into {down} x {across} equal shards; "
                f"choose a core_grid that divides them, instead of {core_grid}"
            )
        shard = (height // down, width // across)

    grid = core_grid if isinstance(core_grid, CoreRangeSet) else rectangle(core_grid.x, core_grid.y)
    layout = TensorMemoryLayout[f"{strategy.name}_SHARDED"]
    return MemoryConfig(layout, BufferType.L1, ShardSpec(grid, shard, orientation))
