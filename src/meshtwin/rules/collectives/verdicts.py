"""What the collectives accept, and their output specs and labels."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from meshtwin.rules.collectives.orders import Chain, lines
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import bank_bytes, check_placeable
from meshtwin.rules.placement import Labels
from meshtwin.spec import (
    TILE_SIZE,
    FabricConfig,
    Layout,
    Machine,
    MemoryConfig,
    MeshShape,
    PlacementReplicate,
    PlacementShard,
    Refusal,
    TensorSpec,
    Topology,
)
from meshtwin.spec.dtypes import FLOATS, TILE_BYTES, ceil_div

_WRAPPING = {
    FabricConfig.FABRIC_1D_RING: (0, 1),
    FabricConfig.FABRIC_2D_TORUS_XY: (0, 1),
    FabricConfig.FABRIC_2D_TORUS_Y: (0,),
    FabricConfig.FABRIC_2D_TORUS_X: (1,),
}


class Route(NamedTuple):
    """The lines of devices along which a collective runs."""

    machine: Machine
    mesh: MeshShape
    axis: int
    size: int  # of one line
    ring: bool
    links: int
    lines: tuple[Chain, ...]


class Transfer(NamedTuple):
    output: TensorSpec
    dim: int  # from 0
    whole_tiles: bool  # otherwise TTNN takes a fallback that uses none of the caller's semaphores
    link_bytes: int  # on the busiest link, in one direction
    way: Route
    label: str = ""  # for the profile, in place of the route

    def __str__(self) -> str:
        return self.label or f"dim {self.dim}, {'ring' if self.way.ring else 'line'} on axis {self.way.axis}"


@lru_cache(maxsize=1024)
def route(
    machine: Machine,
    mesh: MeshShape,
    fabric: FabricConfig,
    cluster_axis: int | None,
    topology: Topology,
    num_links: int | None,
) -> Route:
    if fabric is FabricConfig.DISABLED:
        raise Refusal("a collective needs the fabric: call set_fabric_config(FabricConfig.FABRIC_1D) before opening")
    if cluster_axis is None and min(mesh) > 1:
        raise Refusal(f"no single line runs through a {mesh[0]}x{mesh[1]} mesh; pass cluster_axis=0 or 1, or use 1xN")
    axis = int(mesh[0] == 1) if cluster_axis is None else cluster_axis
    if axis not in (0, 1):
        raise Refusal(f"cluster_axis is {axis}; use 0, which runs down the mesh's columns, or 1, along its rows")
    if mesh[axis] == 1:
        raise Refusal(f"cluster_axis {axis} of a {mesh[0]}x{mesh[1]} mesh has one device; use an axis that has more")
    links = machine.links if num_links is None else num_links
    if not 1 <= links <= machine.links:
        raise Refusal(f"num_links is {links}, but a {machine.name} has {machine.links}; use 1 to {machine.links}")
    wraps = mesh == (1, 8) or (mesh[axis] > 2 and axis in _WRAPPING.get(fabric, ()))
    ring = wraps and topology in (Topology.Ring, Topology.Torus)
    return Route(machine, mesh, axis, mesh[axis], ring, links, lines(*mesh, axis))


@lru_cache(maxsize=4096)
def plan_gather(
    x: TensorSpec, dim: int, way: Route, memory: MemoryConfig | None, name: str, buffer: TensorSpec | None
) -> Transfer:
    dim = dim_of("dim", dim, x.shape)
    memory = memory or (buffer or x).memory_config
    output = _output(x, dim, x.shape[dim] * way.size, memory, way, name, buffer)
    hops = way.size // 2 if way.ring else way.size - 1
    return Transfer(output, dim, _in_whole_tiles(x, dim), ceil_div(hops * _bytes(x), way.links), way)


@lru_cache(maxsize=4096)
def plan_scatter(
    x: TensorSpec, dim: int, way: Route, memory: MemoryConfig | None, name: str, buffer: TensorSpec | None
) -> Transfer:
    dim = dim_of("dim", dim, x.shape)
    size, spare = divmod(x.shape[dim], way.size)
    if x.dtype not in FLOATS:
        raise NotImplementedError(f"sums of {x.dtype} are not implemented; make input_tensor a float type")
    if spare:
        raise Refusal(
            f"dim {dim} of input_tensor {list(x.shape)} does not split evenly over {way.size} devices, and the last "
            f"{spare} would be lost; pad it from {x.shape[dim]} to {(size + 1) * way.size}"
        )
    output = _output(x, dim, size, memory or x.memory_config, way, name, buffer)
    whole_tiles = _in_whole_tiles(output, dim)
    if not whole_tiles and memory is None and x.memory_config.is_sharded():
        raise Refusal(f"input_tensor is sharded, and slices of {size} are not whole tiles; pass a memory_config")
    halves = way.size - 1 if way.ring else 2 * (way.size - 1)
    return Transfer(output, dim, whole_tiles, ceil_div(halves * _bytes(output), 2 * way.links), way)


@lru_cache(maxsize=4096)
def staging_bytes(x: TensorSpec, way: Route, memory: MemoryConfig | None) -> int:
    """What a reduce-scatter's own staging tensor takes of each bank. A line stages both directions apart."""
    copies = 1 if way.ring else 2
    if memory is None and x.memory_config.is_sharded():
        return copies * bank_bytes(x, way.machine)
    first, *others = x.shape if len(x.shape) > 2 else (1, *x.shape)
    return bank_bytes(x.replace(shape=(copies * first, *others), memory_config=memory or x.memory_config), way.machine)


def check_staging(x: TensorSpec, way: Route, staging: TensorSpec) -> None:
    copies, name = 1 if way.ring else 2, "persistent_output_buffers[0], the staging buffer,"
    if staging.dtype is not x.dtype:
        raise Refusal(f"{name} is {staging.dtype}; it needs the input's dtype, {x.dtype}")
    if math.prod(staging.padded_shape) < copies * math.prod(x.padded_shape):
        raise Refusal(
            f"{name} is {list(staging.shape)}, and on hardware the partial sums would overrun it; "
            f"on a {'ring' if way.ring else 'line'}, allocate {[copies * x.shape[0], *x.shape[1:]]}"
        )


@lru_cache(maxsize=4096)
def labels_after(labels: Labels, way: Route, rank: int, scattered_dim: int | None) -> Labels:
    """The labels of a scatter's result, or without a dim, of a gather's."""
    label = PlacementReplicate() if scattered_dim is None else PlacementShard(scattered_dim)
    flat = Labels(MeshShape(way.mesh.mesh_size()), (label,))
    if len(labels.placements) == 1 and 1 in way.mesh:
        return flat
    placements = [*labels.placements, PlacementReplicate()][:2]
    other = placements[1 - way.axis]
    if isinstance(other, PlacementShard) and other.dim % rank == scattered_dim:
        return flat if way.axis == 1 else labels
    placements[way.axis] = label
    return Labels(way.mesh, tuple(placements))


def _output(
    x: TensorSpec, dim: int, size: int, memory: MemoryConfig, way: Route, name: str, buffer: TensorSpec | None
) -> TensorSpec:
    output = x.replace(shape=(*x.shape[:dim], size, *x.shape[dim + 1 :]), memory_config=memory)
    check_placeable(output, way.machine, "the output's memory config, which is the input's unless one is given,")
    if buffer is not None:
        check_destination(name, buffer, output)
    return output


def _in_whole_tiles(piece: TensorSpec, dim: int) -> bool:
    return piece.layout is Layout.TILE and (dim < len(piece.shape) - 2 or piece.shape[dim] % TILE_SIZE == 0)


def _bytes(spec: TensorSpec) -> int:
    return math.prod(spec.padded_shape) * TILE_BYTES[spec.dtype] // TILE_SIZE**2
