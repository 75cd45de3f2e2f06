"""The TensorSpec that users make and see. Rules work on its base class, whose shapes are tuples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

from meshtwin.spec import tensor
from meshtwin.spec.cores import CoreRange, CoreRangeSet
from meshtwin.spec.dtypes import TILE_BYTES, TILE_SIZE, ceil_div
from meshtwin.spec.enums import Layout, ShardDistributionStrategy, ShardOrientation, ShardShapeAlignment
from meshtwin.spec.errors import Refusal
from meshtwin.spec.memory import MemoryConfig, NdShardSpec
from meshtwin.spec.shapes import Shape
from meshtwin.spec.value import instance, integers

_BY_ROWS = ShardOrientation.ROW_MAJOR
_RECOMMENDED_ROW_BYTES = 64


class TensorSpec(tensor.TensorSpec):
    """The shape, dtype, layout, memory config and tile of one device's part of a tensor.

    It takes TTNN's forms, `(shape, dtype, layout, buffer_type)`, `(shape, dtype, layout, memory_layout, shard_spec,
    buffer_type)` and `(shape, dtype, layout, nd_shard_spec, buffer_type)`, and also
    a whole `MemoryConfig` after the layout.
    """

    shape: Shape  # type: ignore[assignment]
    padded_shape: Shape  # type: ignore[assignment]

    def _freeze(self, **fields: Any) -> None:
        shards, nd = fields["memory_config"].shard_spec, fields["memory_config"].nd_shard_spec
        step = shards.shape[1] if shards else nd.shard_shape[-1] if nd else 0
        if step and fields["layout"] is Layout.ROW_MAJOR:  # TTNN counts the last shard's spare columns
            *leading, width = fields["padded_shape"]
            fields["padded_shape"] = *leading, width + -width % step
        super()._freeze(**fields | {name: Shape(fields[name]) for name in ("shape", "padded_shape")})

    def replace(self, **changes: Any) -> TensorSpec:
        """A copy with another shape, dtype, layout, memory_config or tile."""
        return public(super().replace(**changes))

    def sharded(self, *args: Any, **kwargs: Any) -> TensorSpec:
        """A copy in ND shards, which are rounded up as `shard_alignment` says. It takes `(nd_shard_spec,
        shard_alignment)`, or `(shard_shape, grid, shard_alignment, orientation, shard_distribution_strategy)`."""
        is_whole = "nd_shard_spec" in kwargs or any(isinstance(each, NdShardSpec) for each in args[:1])
        return self._in_nd_shards(*args, **kwargs) if is_whole else self._in_shards(*args, **kwargs)

    def sharded_across_dims(
        self, dims: Sequence[int], grid: CoreRangeSet, orientation: ShardOrientation = _BY_ROWS
    ) -> TensorSpec:
        """A copy whose shards are as small as they can be along `dims`, and span the other dims."""
        cut = self._dims(dims)
        shard = [1 if dim in cut else size for dim, size in enumerate(self.padded_shape)]
        return self._in_shards(shard, grid, orientation=orientation)

    def sharded_across_dims_except(
        self, dims: Sequence[int], grid: CoreRangeSet, orientation: ShardOrientation = _BY_ROWS
    ) -> TensorSpec:
        """A copy whose shards span `dims`, and are as small as they can be along the others."""
        return self.sharded_across_dims([*{*range(len(self.padded_shape))} - self._dims(dims)], grid, orientation)

    def height_sharded(self, grid: CoreRangeSet, orientation: ShardOrientation = _BY_ROWS) -> TensorSpec:
        """A copy whose rows are shared out among the cores."""
        shard = self._cut(instance("grid", grid, CoreRangeSet).num_cores(), 1)
        return self._in_shards(shard, grid, ShardShapeAlignment.REQUIRED, orientation)

    def width_sharded(self, grid: CoreRangeSet, orientation: ShardOrientation = _BY_ROWS) -> TensorSpec:
        """A copy whose columns are shared out among the cores."""
        shard = self._cut(1, instance("grid", grid, CoreRangeSet).num_cores())
        return self._in_shards(shard, grid, ShardShapeAlignment.REQUIRED, orientation)

    def block_sharded(self, grid: CoreRange | CoreRangeSet, orientation: ShardOrientation = _BY_ROWS) -> TensorSpec:
        """A copy with a block for each core of a rectangle."""
        cores = CoreRangeSet([grid]) if isinstance(grid, CoreRange) else instance("grid", grid, CoreRangeSet)
        if cores.size() != 1:
            raise Refusal(f"grid is {cores}; give one rectangle, as one CoreRange")
        box = cores.bounding_box().grid_size()
        shard = self._cut(box.y, box.x) if orientation is _BY_ROWS else self._cut(box.x, box.y)
        strategy = ShardDistributionStrategy.GRID_2D
        return self._in_shards(shard, cores, ShardShapeAlignment.RECOMMENDED, orientation, strategy)

    def _dims(self, dims: Sequence[int]) -> set[int]:
        rank = len(self.padded_shape)
        return {dim % rank for dim in integers("dims", dims, low=-rank, high=rank - 1)}

    def _cut(self, down: int, across: int) -> list[int]:
        if not down * across:
            raise Refusal("grid is empty; add cores")
        *leading, width = self.padded_shape
        return [ceil_div(math.prod(leading), down), ceil_div(width, across)]

    def _in_shards(
        self,
        shard_shape: Sequence[int],
        grid: CoreRangeSet,
        shard_alignment: ShardShapeAlignment = ShardShapeAlignment.RECOMMENDED,
        orientation: ShardOrientation = _BY_ROWS,
        shard_distribution_strategy: ShardDistributionStrategy = ShardDistributionStrategy.ROUND_ROBIN_1D,
    ) -> TensorSpec:
        shard = [*integers("shard_shape", shard_shape, low=1)]
        units: Sequence[int] = ()
        if instance("shard_alignment", shard_alignment, ShardShapeAlignment) is not ShardShapeAlignment.NONE:
            if self.layout is Layout.TILE:
                units = self.tile.tile_shape
            elif shard_alignment is ShardShapeAlignment.RECOMMENDED:
                units = [_RECOMMENDED_ROW_BYTES * TILE_SIZE**2 // TILE_BYTES[self.dtype]]
        if len(shard) < len(units):
            raise Refusal(f"shard_shape is {shard}, but shards of {self.layout} need at least {len(units)} dims")
        for dim in range(-len(units), 0):
            shard[dim] += -shard[dim] % units[dim]
        if self.layout is Layout.TILE and (whole := tensor.in_whole_tiles([1, *shard][-2:], self.tile)) != shard[-2:]:
            raise Refusal(f"shard_shape is {shard}; give whole tiles, such as {shard[:-2] + whole}, or an alignment")
        nd = NdShardSpec(shard, grid, orientation, shard_distribution_strategy)
        return self.replace(memory_config=MemoryConfig(self.memory_config.buffer_type, nd))

    def _in_nd_shards(
        self, nd_shard_spec: NdShardSpec, shard_alignment: ShardShapeAlignment = ShardShapeAlignment.RECOMMENDED
    ) -> TensorSpec:
        nd = instance("nd_shard_spec", nd_shard_spec, NdShardSpec)
        return self._in_shards(
            [*nd.shard_shape], nd.grid, shard_alignment, nd.orientation, nd.shard_distribution_strategy
        )


def internal(spec: tensor.TensorSpec) -> tensor.TensorSpec:
    """A user's spec, for the rules."""
    return tensor.TensorSpec.replace(spec)


@lru_cache(maxsize=4096)
def public(spec: tensor.TensorSpec) -> TensorSpec:
    """The same spec, for a user."""
    shown = TensorSpec(spec.shape, spec.dtype, spec.layout, spec.memory_config, tile=spec.tile)
    return shown if spec.arrangement is None else cast(TensorSpec, shown.padded_to(spec.padded_shape, spec.arrangement))
