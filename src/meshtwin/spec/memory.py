"""Where on a chip a tensor lives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from meshtwin.spec.cores import CoreGrid, CoreRangeSet, rectangle
from meshtwin.spec.dtypes import TILE_SIZE, ceil_div
from meshtwin.spec.enums import (
    BufferType,
    ShardDistributionStrategy,
    ShardOrientation,
    ShardStrategy,
    TensorMemoryLayout,
)
from meshtwin.spec.errors import Refusal
from meshtwin.spec.shapes import Shape, Sizes
from meshtwin.spec.value import Frozen, flag, instance, integers, lacking, optional

ND, _INTERLEAVED = TensorMemoryLayout.ND_SHARDED, TensorMemoryLayout.INTERLEAVED


class ShardSpec(Frozen):
    """The cores that hold a tensor's shards, one shard's height and width, and the order in which cores get them."""

    grid: CoreRangeSet
    shape: Sizes
    orientation: ShardOrientation

    def __init__(self, grid: CoreRangeSet, shard_shape: Sequence[int], shard_orientation: ShardOrientation) -> None:
        shape = integers("shard_shape", shard_shape, low=1)
        if len(shape) != 2:
            raise ValueError(f"shard_shape must be [height, width], not {list(shape)}")
        self._freeze(
            grid=instance("grid", grid, CoreRangeSet),
            shape=Sizes(shape),
            orientation=instance("shard_orientation", shard_orientation, ShardOrientation),
        )

    def num_cores(self) -> int:
        """How many cores its grid has."""
        return self.grid.num_cores()

    def __repr__(self) -> str:
        return f"ShardSpec({self.grid}, {list(self.shape)}, {self.orientation.name})"


class NdShardSpec(Frozen):
    """Shards of any rank, and the cores that get them. A core may hold several."""

    shard_shape: Shape
    grid: CoreRangeSet
    orientation: ShardOrientation
    shard_distribution_strategy: ShardDistributionStrategy

    def __init__(
        self,
        shard_shape: Shape | Sequence[int],
        grid: CoreRangeSet,
        orientation: ShardOrientation = ShardOrientation.ROW_MAJOR,
        shard_distribution_strategy: ShardDistributionStrategy = ShardDistributionStrategy.ROUND_ROBIN_1D,
    ) -> None:
        if not (sizes := integers("shard_shape", shard_shape, low=1)):
            raise ValueError("shard_shape is empty; give it a size for at least the last dim")
        strategy = instance("shard_distribution_strategy", shard_distribution_strategy, ShardDistributionStrategy)
        self._freeze(
            shard_shape=Shape(sizes),
            grid=instance("grid", grid, CoreRangeSet),
            orientation=instance("orientation", orientation, ShardOrientation),
            shard_distribution_strategy=strategy,
        )

    def num_cores(self) -> int:
        """How many cores its grid has."""
        return self.grid.num_cores()

    def __repr__(self) -> str:
        choices = f"{self.orientation.name}, {self.shard_distribution_strategy.name}"
        return f"NdShardSpec({list(self.shard_shape)}, {self.grid}, {choices})"


class MemoryConfig(Frozen):
    """Where on a chip a tensor lies: in DRAM or L1, and interleaved over all banks or in shards on some cores.

    It takes `(memory_layout, buffer_type, shard_spec)`, or `(buffer_type, nd_shard_spec)`. A tensor whose ND shards are
    ordinary ones reports their layout and `shard_spec` too.
    """

    memory_layout: TensorMemoryLayout
    buffer_type: BufferType
    shard_spec: ShardSpec | None
    nd_shard_spec: NdShardSpec | None = None  # if it was made with one

    def __init__(
        self,
        memory_layout: TensorMemoryLayout | BufferType = TensorMemoryLayout.INTERLEAVED,
        buffer_type: BufferType | NdShardSpec = BufferType.DRAM,
        shard_spec: ShardSpec | None = None,
        *,
        nd_shard_spec: NdShardSpec | None = None,
    ) -> None:
        if isinstance(memory_layout, BufferType) and nd_shard_spec is None and isinstance(buffer_type, NdShardSpec):
            nd_shard_spec = buffer_type
        if optional("nd_shard_spec", nd_shard_spec, NdShardSpec) is not None:
            if shard_spec is not None or not (memory_layout is _INTERLEAVED or isinstance(memory_layout, BufferType)):
                raise TypeError("with an nd_shard_spec, a MemoryConfig takes only a buffer_type")
            place = memory_layout if isinstance(memory_layout, BufferType) else buffer_type
            place = instance("buffer_type", place, BufferType)
            self._freeze(memory_layout=ND, buffer_type=place, shard_spec=None, nd_shard_spec=nd_shard_spec)
            return
        instance("memory_layout", memory_layout, TensorMemoryLayout)
        optional("shard_spec", shard_spec, ShardSpec)
        if shard_spec is not None and memory_layout is TensorMemoryLayout.INTERLEAVED:
            shard_spec = None  # TTNN takes one, and never uses it
        if shard_spec is not None and memory_layout is ND:
            raise Refusal(
                f"ND_SHARDED memory cannot use {shard_spec}; write MemoryConfig(buffer_type, NdShardSpec(...))"
            )
        instance("buffer_type", buffer_type, BufferType)
        self._freeze(memory_layout=memory_layout, buffer_type=buffer_type, shard_spec=shard_spec)

    def is_sharded(self) -> bool:
        """Whether it lays a tensor out in shards."""
        return self.memory_layout is not TensorMemoryLayout.INTERLEAVED

    @property
    def interleaved(self) -> bool:
        """Whether it deals a tensor's tiles or rows out over all banks."""
        return not self.is_sharded()

    if not TYPE_CHECKING:
        with_shard_spec = property(lacking("with_shard_spec", "make a new MemoryConfig", AttributeError))

    def _with_shards(self, shard_spec: ShardSpec | None) -> MemoryConfig:
        """ND shards that are no ordinary ones stay, since nothing else could take their place."""
        if self.memory_layout is ND:
            return self
        return MemoryConfig(self.memory_layout, self.buffer_type, shard_spec)

    def _given_as(self, nd_shard_spec: NdShardSpec) -> MemoryConfig:
        both = object.__new__(MemoryConfig)
        both._freeze(**self._fields, nd_shard_spec=nd_shard_spec)
        return both

    def __repr__(self) -> str:
        shards = "".join(f", {each}" for each in (self.shard_spec, self.nd_shard_spec) if each is not None)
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
    """An L1 config that spreads a tensor evenly over some cores.

    Args:
        shape: That of one device's part, or of one shard.
        core_grid: The cores. A `CoreRangeSet` needs the shape of one shard.
        strategy: Whether shards cut the height, the width or both.
        orientation: The order in which cores get shards; by default, row by row.
        use_height_and_width_as_shard_shape: Whether `shape` is that of one shard.

    Returns:
        A `memory_config` for an op or a transfer.

    Example:
        >>> config = ttnn.create_sharded_memory_config([32, 512], ttnn.CoreGrid(x=8, y=1), ttnn.ShardStrategy.WIDTH)
        >>> config.shard_spec.shape
        [32, 64]
    """
    shape = Sizes(shape)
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
        down, across = _counts(strategy, core_grid.num_cores, core_grid.x, core_grid.y, by_columns)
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


def create_sharded_memory_config_(
    shape: Sequence[int],
    core_grid: CoreGrid | CoreRangeSet | Sequence[CoreGrid],
    strategy: ShardStrategy | TensorMemoryLayout,
    orientation: ShardOrientation,
    use_height_and_width_as_shard_shape: bool = False,
    tile_layout: bool = False,
) -> MemoryConfig:
    """The same, where the last shards may overhang. A second grid of a pair gives one more row of cores."""
    if isinstance(core_grid, (list, tuple)) and len(core_grid) == 2:
        block, row = (instance("each of core_grid", each, CoreGrid) for each in core_grid)
        grid = CoreRangeSet(rectangle(block.x, block.y).ranges() + rectangle(row.x, 1, (0, block.y)).ranges())
    elif isinstance(core_grid, CoreGrid):
        grid = rectangle(core_grid.x, core_grid.y)
    else:
        grid = instance("core_grid", core_grid, CoreRangeSet)
    if isinstance(strategy, TensorMemoryLayout):
        if strategy.name.removesuffix("_SHARDED") not in ShardStrategy.__members__:
            raise Refusal(f"strategy is {strategy}; shard by WIDTH, HEIGHT or BLOCK")
        strategy = ShardStrategy[strategy.name.removesuffix("_SHARDED")]
    by_columns = instance("orientation", orientation, ShardOrientation) is ShardOrientation.COL_MAJOR
    shape, tiled = Sizes(shape), flag("tile_layout", tile_layout)
    config = create_sharded_memory_config(shape, grid, strategy, orientation, True)
    shard = (shape[-1], shape[-2]) if by_columns else (shape[-2], shape[-1])
    if not flag("use_height_and_width_as_shard_shape", use_height_and_width_as_shard_shape):
        box, cores = grid.bounding_box().grid_size(), grid.num_cores()
        if strategy is ShardStrategy.BLOCK and box.x * box.y != cores:
            raise Refusal(f"core_grid is {grid}, but BLOCK shards need one rectangle of cores")
        down, across = _counts(strategy, cores, box.x, box.y, by_columns)
        unit = TILE_SIZE if tiled and strategy is ShardStrategy.BLOCK else 1
        shard = ceil_div(math.prod(shape[:-1]), down * unit) * unit, ceil_div(shape[-1], across)
    if tiled and all(size % TILE_SIZE for size in shard):
        raise Refusal(f"with tile_layout, a shard needs a side of whole tiles, not {list(shard)}; use other cores")
    return config._with_shards(ShardSpec(grid, shard, orientation))


def _counts(strategy: ShardStrategy, cores: int, columns: int, rows: int, by_columns: bool) -> tuple[int, int]:
    """Of shards, down and across."""
    return {
        ShardStrategy.HEIGHT: (cores, 1),
        ShardStrategy.WIDTH: (1, cores),
        ShardStrategy.BLOCK: (columns, rows) if by_columns else (rows, columns),
    }[strategy]
