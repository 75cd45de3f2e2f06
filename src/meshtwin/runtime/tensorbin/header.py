"""The description of a tensor, in the fields of TTNN's schema."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.tensorbin.tables import BYTE, INT, SHORT, UINT, Number, Pair, Table, Vector, built
from meshtwin.spec import (
    BufferType,
    CoreRange,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    MeshShape,
    NdShardSpec,
    PlacementReplicate,
    ShardDistributionStrategy,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    TensorSpec,
    Tile,
)
from meshtwin.spec.limits import MAX_DEVICES, MAX_RANK
from meshtwin.spec.placement import placement_of

# Each member's name, at its number in the file.
_DTYPES = "BFLOAT16", "FLOAT32", "UINT32", "BFLOAT8_B", "BFLOAT4_B", "UINT8", "UINT16", "INT32", "INT8"
_MEMORY_LAYOUTS = "INTERLEAVED", "", "HEIGHT_SHARDED", "WIDTH_SHARDED", "BLOCK_SHARDED", "ND_SHARDED"
_BUFFER_TYPES = "DRAM", "L1", "", "L1_SMALL", "TRACE"
_ORIENTATIONS = "ROW_MAJOR", "COL_MAJOR"
_STRATEGIES = "ROUND_ROBIN_1D", "GRID_2D", "CONTIGUOUS_1D"
_LAYOUTS = "", "ROW_MAJOR", "TILE"
_INLINE = 1  # the one kind of storage
_MOST_RANGES = 256


class Header(NamedTuple):
    spec: TensorSpec
    alignment: tuple[int, ...]  # what the last dims are padded to
    mesh_shape: MeshShape
    topology: MeshTopology
    parts: dict[int, tuple[int, int]]  # each device's offset and size, in the order of the distribution


def alignment_of(spec: TensorSpec) -> tuple[int, ...]:
    """TTNN's default: whole tiles, or rows as wide as whole shards."""
    memory = spec.memory_config
    if spec.layout is Layout.TILE:
        return tuple(spec.tile.tile_shape)
    if memory.shard_spec is not None:
        return (memory.shard_spec.shape[1],)
    return (1,) if memory.nd_shard_spec is None else (memory.nd_shard_spec.shard_shape[-1],)


def parsed(data: bytes) -> Header:
    root = Table(data)
    layout = (whole := root.child(0)).child(1)
    kind, tile = _member(Layout, _LAYOUTS, layout, 1), None
    if kind is Layout.TILE:
        sizes = layout.child(2).child(0)
        tile = Tile((sizes.number(0, UINT), sizes.number(1, UINT)), bool(sizes.number(2, BYTE)))
    dtype, memory = _member(DataType, _DTYPES, layout, 0), _memory(layout.child(3))
    spec = TensorSpec(whole.numbers(0, MAX_RANK), dtype, kind, memory, tile=tile)
    sizes_of_mesh = _sizes(root.child(1))

    def device(coordinate: Table) -> int:
        index = 0
        for at, size in zip(coordinate.numbers(0, MAX_RANK), sizes_of_mesh, strict=True):
            if at >= size:
                raise ValueError(f"a part lies outside the mesh of {sizes_of_mesh}")
            index = index * size + at
        return index

    shards = root.children(2, MAX_DEVICES)
    if any(each.number(0, BYTE) != _INLINE for each in shards):
        raise ValueError("a part is not stored in the file")
    parts = {device(each.child(2)): each.pair(1) for each in shards}
    if not 0 < len(parts) == len(shards):
        raise ValueError("it has no part, or two for one device")
    topology = MeshTopology(MeshShape(math.prod(sizes_of_mesh)), (PlacementReplicate(),))
    if root.has(3):  # which older files lack
        placed = root.child(3).children(1, MAX_RANK)
        dims = [each.number(1, INT) if each.number(0, BYTE) else None for each in placed]
        topology = MeshTopology(MeshShape(_sizes(root.child(3).child(0))), tuple(map(placement_of, dims)))
        if topology.shape.dims() != len(dims):
            raise ValueError(f"{topology} has no placement for each axis")
    mesh_shape = MeshShape(math.prod(sizes_of_mesh[:-1]), sizes_of_mesh[-1])
    return Header(spec, tuple(layout.numbers(4, MAX_RANK)) or alignment_of(spec), mesh_shape, topology, parts)


def serialised(header: Header) -> bytes:
    spec, topology, columns = header.spec, header.topology, header.mesh_shape[1]
    if topology.shape.mesh_size() != len(header.parts):  # of one part of a tensor, which TTNN labels so
        topology = MeshTopology(MeshShape(len(header.parts)), (PlacementReplicate(),))
    tile = [*(Number(UINT, each) for each in spec.tile.tile_shape), Number(BYTE, spec.tile.transpose_of_faces)]
    page = [tile] * (spec.layout is Layout.TILE)
    layout = [_code(_DTYPES, spec.dtype), _code(_LAYOUTS, spec.layout), page]
    layout += [_of_memory(spec.memory_config), Vector(header.alignment)]
    coordinates = [[Vector(divmod(device, columns))] for device in header.parts]
    shards = [
        [Number(BYTE, _INLINE), Pair(*part), at] for part, at in zip(header.parts.values(), coordinates, strict=True)
    ]
    placements = [[Number(BYTE, hasattr(x, "dim")), Number(INT, getattr(x, "dim", -1))] for x in topology.placements]
    labels = [[Vector(list(topology.shape))], Vector(placements), Vector(coordinates)]
    return built([[Vector(spec.shape), layout], [Vector(list(header.mesh_shape))], Vector(shards), labels])


def _sizes(shape: Table) -> list[int]:
    sizes = shape.numbers(0, MAX_RANK)
    if not (sizes and 0 < math.prod(sizes) <= MAX_DEVICES):
        raise ValueError(f"its mesh is {sizes}, and the limit is {MAX_DEVICES:,} devices")
    return sizes


def _member(enum: Any, names: tuple[str, ...], table: Table, field: int, kind: Any = BYTE) -> Any:
    if (code := table.number(field, kind)) >= len(names) or names[code] not in enum.__members__:
        raise ValueError(f"{code} is no {enum.__name__} that meshtwin knows")
    return enum[names[code]]


def _code(names: tuple[str, ...], member: Any, kind: Any = BYTE) -> Number:
    return Number(kind, names.index(member.name))


def _memory(table: Table) -> MemoryConfig:
    place = _member(BufferType, _BUFFER_TYPES, table, 1, SHORT)
    if table.number(4, BYTE):  # TTNN writes both kinds of spec where it can, and says which it was given
        nd = table.child(3)
        choices = (
            _member(ShardOrientation, _ORIENTATIONS, nd, 2),
            _member(ShardDistributionStrategy, _STRATEGIES, nd, 3),
        )
        return MemoryConfig(place, NdShardSpec(nd.numbers(0, MAX_RANK), _cores(nd.child(1)), *choices))
    shards = None
    if table.has(2):
        given = table.child(2)
        shape, orientation = (
            (given.number(1, UINT), given.number(2, UINT)),
            _member(ShardOrientation, _ORIENTATIONS, given, 3),
        )
        shards = ShardSpec(_cores(given.child(0)), shape, orientation)
    return MemoryConfig(_member(TensorMemoryLayout, _MEMORY_LAYOUTS, table, 0, SHORT), place, shards)


def _of_memory(memory: MemoryConfig) -> list[Any]:
    fields: list[Any] = [
        _code(_MEMORY_LAYOUTS, memory.memory_layout, SHORT),
        _code(_BUFFER_TYPES, memory.buffer_type, SHORT),
    ]
    fields += [None, None, Number(BYTE, memory.nd_shard_spec is not None)]
    if (shards := memory.shard_spec) is not None:
        sizes = [Number(UINT, each) for each in shards.shape]
        fields[2] = [_of_cores(shards.grid), *sizes, _code(_ORIENTATIONS, shards.orientation)]
    if (nd := memory.nd_shard_spec) is not None:
        choices = _code(_ORIENTATIONS, nd.orientation), _code(_STRATEGIES, nd.shard_distribution_strategy)
        fields[3] = [Vector(list(nd.shard_shape)), _of_cores(nd.grid), *choices]
    return fields


def _cores(table: Table) -> CoreRangeSet:
    corners = ([each.child(0), each.child(1)] for each in table.children(0, _MOST_RANGES))
    return CoreRangeSet([CoreRange(*((x.number(0, INT), x.number(1, INT)) for x in pair)) for pair in corners])


def _of_cores(cores: CoreRangeSet) -> list[Any]:
    return [Vector([[[Number(INT, x.x), Number(INT, x.y)] for x in (each.start, each.end)] for each in cores.ranges()])]
