"""All that is known of one device's part of a tensor, but for its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshtwin.spec.dtypes import BLOCK_FLOATS, TILE_BYTES, TILE_SIZE, whole_tiles
from meshtwin.spec.enums import BufferType, DataType, Layout, TensorMemoryLayout
from meshtwin.spec.errors import Refusal
from meshtwin.spec.limits import MAX_ELEMENTS, MAX_SIZE
from meshtwin.spec.memory import DRAM_MEMORY_CONFIG, MemoryConfig, NdShardSpec, ShardSpec
from meshtwin.spec.nd_shards import as_reported
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import Frozen, flag, instance, integers, optional

_FACE = 16
_HEIGHTS, _WIDTHS = (1, 2, 4, 8, 16, 32), (16, 32)


class Tile(Frozen):
    """A transposed tile holds the same values column by column, so its block floats share exponents down columns."""

    tile_shape: Sizes
    transpose_of_faces: bool

    def __init__(self, tile_shape: Sequence[int] = (TILE_SIZE, TILE_SIZE), transpose_tile: bool = False) -> None:
        shape = integers("tile_shape", tile_shape)
        if len(shape) != 2 or shape[0] not in _HEIGHTS or shape[1] not in _WIDTHS:
            raise Refusal(f"tile_shape is {list(shape)}; choose a height of {_HEIGHTS} and a width of {_WIDTHS}")
        if flag("transpose_tile", transpose_tile) and shape[0] < _FACE:
            raise Refusal(f"tile_shape is {list(shape)}, but transpose_tile needs a height of 16 or 32; leave it out")
        self._freeze(tile_shape=Sizes(shape), transpose_of_faces=bool(transpose_tile))

    @property
    def face_shape(self) -> Sizes:
        """That of the blocks that a tile is stored in: at most 16 rows, by 16 columns."""
        return Sizes((min(self.tile_shape[0], _FACE), _FACE))

    @property
    def num_faces(self) -> int:
        """How many faces a tile has."""
        return math.prod(self.tile_shape) // math.prod(self.face_shape)

    @property
    def partial_face(self) -> int:
        """1 if it has fewer than 32 rows, or else 0."""
        return int(self.tile_shape[0] < TILE_SIZE)

    @property
    def narrow_tile(self) -> int:
        """1 if it has fewer than 32 columns, or else 0."""
        return int(self.tile_shape[1] < TILE_SIZE)

    @property
    def transpose_within_face(self) -> bool:
        """Whether each face is stored column by column."""
        return self.transpose_of_faces

    def get_tile_size(self, dtype: DataType) -> int:
        """In bytes. A block float's exponents, one for 16 values, are padded to a multiple of 16."""
        count = math.prod(self.tile_shape)
        size = TILE_BYTES[storable("dtype", dtype)] * count // TILE_SIZE**2
        return size + -(count // _FACE) % 16 * (dtype in BLOCK_FLOATS)

    def __repr__(self) -> str:
        return f"Tile({list(self.tile_shape)}{', transpose_tile=True' * self.transpose_of_faces})"


FULL_TILE = Tile()


def in_whole_tiles(sizes: Sequence[int], tile: Tile) -> list[int]:
    """A height and a width, rounded up."""
    return [size + -size % step for size, step in zip(sizes, tile.tile_shape, strict=True)]


def storable(name: str, dtype: Any) -> DataType:
    """`dtype`, if tensors can have it."""
    if instance(name, dtype, DataType) is DataType.INVALID:
        raise Refusal(f"{name} is DataType.INVALID; choose one such as bfloat16")
    if dtype not in TILE_BYTES:
        known = ", ".join(each.name.lower() for each in TILE_BYTES)
        raise NotImplementedError(f"{name} {dtype} is not implemented; there are {known}")
    return dtype


class TensorSpec(Frozen):
    """A spec as the package holds it. Users have its subclass, of `spec/public.py`."""

    shape: Sizes
    dtype: DataType
    layout: Layout
    memory_config: MemoryConfig
    padded_shape: Sizes
    tile: Tile = FULL_TILE
    arrangement: int | None = None  # of a spec from `padded_to`
    surplus: int | None = None  # the word in its further tiles, if that is known. No `replace` keeps it

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DataType,
        layout: Layout,
        memory_layout: TensorMemoryLayout | BufferType | MemoryConfig | NdShardSpec | None = None,
        shard_spec: ShardSpec | BufferType | None = None,
        buffer_type: BufferType | None = None,
        tile: Tile | None = None,
        *,
        memory_config: MemoryConfig | None = None,
        nd_shard_spec: NdShardSpec | None = None,
    ) -> None:
        if nd_shard_spec is not None:
            if memory_layout is not None:
                raise TypeError("give a TensorSpec either an nd_shard_spec or a memory_layout, not both")
            memory_layout = instance("nd_shard_spec", nd_shard_spec, NdShardSpec)
        shape = Sizes(shape)
        storable("dtype", dtype)
        if isinstance(memory_layout, BufferType) and isinstance(shard_spec, Tile) and tile is None:
            shard_spec, tile = None, shard_spec  # in this form, the tile comes fifth
        tile = optional("tile", tile, Tile) or FULL_TILE
        if instance("layout", layout, Layout) is Layout.INVALID:
            raise Refusal("layout is Layout.INVALID; choose TILE_LAYOUT or ROW_MAJOR_LAYOUT")
        if dtype in BLOCK_FLOATS and layout is not Layout.TILE:
            raise Refusal(f"{dtype} exists only in tiles, not in {layout}; pass layout=TILE_LAYOUT")
        padded: Sequence[int] = shape or (1,)
        if layout is Layout.TILE:
            *batch, height, width = (1,) * (2 - len(shape)) + shape
            padded = (*batch, *in_whole_tiles((height, width), tile))
        elif tile != FULL_TILE:
            raise Refusal(f"tile is {tile}, but {layout} has no tiles; pass layout=TILE_LAYOUT, or leave tile out")
        _check_size(shape, padded)
        memory = _memory(memory_config, memory_layout, shard_spec, buffer_type)
        if (nd := memory.nd_shard_spec) is not None:
            overhang = -padded[-1] % nd.shard_shape[-1] * (layout is not Layout.TILE)  # rows are as wide as shards
            ones = (1,) * (len(nd.shard_shape) - len(padded))
            memory = as_reported(memory, nd, (*ones, *padded[:-1], padded[-1] + overhang))
        self._freeze(
            shape=shape, dtype=dtype, layout=layout, memory_config=memory, padded_shape=Sizes(padded), tile=tile
        )

    def replace(self, **changes: Any) -> TensorSpec:
        """A copy with another shape, dtype, layout, memory_config or tile."""
        kept = {"shape": self.shape, "dtype": self.dtype, "layout": self.layout, "memory_config": self.memory_config}
        if (
            self.memory_config.shard_spec
            and self.memory_config.nd_shard_spec
            and changes.get("shape", self.shape) != self.shape
        ):
            kept["memory_config"] = self.memory_config._with_shards(self.memory_config.shard_spec)  # as a view does
        tile = self.tile if changes.get("layout", self.layout) is Layout.TILE else None
        new = TensorSpec(**kept | {"tile": tile} | changes)  # type: ignore[arg-type]
        if self.arrangement is None or (new.shape, new.layout, new.tile) != (self.shape, self.layout, self.tile):
            return new
        is_moved = new.memory_config != self.memory_config
        return (
            new
            if is_moved and (new.memory_config.is_sharded() or new.layout is Layout.ROW_MAJOR)
            else new.padded_to(self.padded_shape, self.arrangement)
        )

    def padded_to(
        self, padded_shape: Sequence[int], arrangement: int | None = None, surplus: int | None = None
    ) -> TensorSpec:
        """A copy that takes the memory of another padded shape, as results of sliding windows do. Values are stored as
        ever. `arrangement` stands for the order that the chip has them in; 0 is their own."""
        if tuple(padded_shape) == tuple(self.padded_shape) and arrangement is self.arrangement is None:
            return self
        spec = object.__new__(type(self))
        changes = {"padded_shape": Sizes(padded_shape), "arrangement": arrangement or 0}
        spec._freeze(**self._fields | changes | ({} if surplus is None else {"surplus": surplus}))
        return spec

    def __repr__(self) -> str:
        tile = "" if self.tile == FULL_TILE else f", {self.tile}"
        return f"TensorSpec({list(self.shape)}, {self.dtype.name}, {self.layout.name}, {self.memory_config}{tile})"


def _check_size(shape: Sizes, padded: Sequence[int]) -> None:
    # A zero must not hide absurd sizes in the other dims.
    *leading, width = (max(size, 1) for size in (1, *padded))
    rows = math.prod(leading)
    if max(rows, width) > MAX_SIZE or rows * whole_tiles(width) > MAX_ELEMENTS:
        raise Refusal(
            f"shape {list(shape)} is past the limit for one device: {MAX_ELEMENTS:,} elements with padding, "
            f"in at most {MAX_SIZE:,} rows or columns; split the tensor"
        )


def _memory(whole: Any, layout: Any, shard_spec: Any, buffer_type: Any) -> MemoryConfig:
    if whole is None and isinstance(layout, MemoryConfig):
        whole, layout = layout, None
    if layout is None and shard_spec is None and buffer_type is None:
        return optional("memory_config", whole, MemoryConfig) or DRAM_MEMORY_CONFIG
    if whole is not None:
        raise TypeError("give a TensorSpec either a memory_config or its parts, not both")
    if isinstance(layout, NdShardSpec):  # in this form, the buffer type comes next
        return MemoryConfig(shard_spec or buffer_type or BufferType.DRAM, layout)
    if isinstance(layout, BufferType) and buffer_type is None:
        layout, buffer_type = None, layout
    return MemoryConfig(
        TensorMemoryLayout.INTERLEAVED if layout is None else layout,
        BufferType.DRAM if buffer_type is None else buffer_type,
        shard_spec,
    )
