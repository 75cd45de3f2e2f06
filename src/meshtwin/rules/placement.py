"""Which part of a tensor goes to which device, how parts are joined again, and the labels that say so.

Devices are numbered row by row in the mesh.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from meshtwin.rules.dims import distinct_dims
from meshtwin.spec import (
    MeshComposerConfig,
    MeshMapperConfig,
    MeshShape,
    Placement,
    PlacementReplicate,
    PlacementShard,
    Refusal,
)
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.shapes import Sizes

_OWN_DIMS = "give each mesh axis a dim of its own"


class MeshTopology(NamedTuple):
    """What `tensor_topology()` reports: a distribution shape, and a placement for each of its axes."""

    shape: MeshShape
    placements: tuple[Placement, ...]


class Split(NamedTuple):
    part_shape: Sizes
    cuts: tuple[tuple[int, int], ...]  # (dim from 0, parts) for each dim that is cut; parts count row by row over these
    devices: tuple[int, ...]  # those that get a part, in the order of the distribution
    picks: tuple[int, ...]  # the part that each of `devices` gets
    topology: MeshTopology


class Join(NamedTuple):
    shape: Sizes
    cuts: tuple[tuple[int, int], ...]  # (dim from 0, parts) for each axis of the composer
    devices: tuple[int, ...]  # whose parts are joined, row by row over `cuts`


def replicated(devices: int) -> MeshTopology:
    return MeshTopology(MeshShape(devices), (PlacementReplicate(),))


@lru_cache(maxsize=1024)
def distribution(config: MeshMapperConfig | MeshComposerConfig, mesh: MeshShape) -> tuple[MeshShape, tuple[int, ...]]:
    """The config's distribution shape, and the device at each of its points. Refuses one unfit for `mesh`."""
    shape, offset = config.mesh_shape_override or mesh, config.mesh_offset_override
    name, axes = ("placements", config.placements) if isinstance(config, MeshMapperConfig) else ("dims", config.dims)
    if shape.mesh_size() > mesh.mesh_size():
        raise Refusal(
            f"mesh shape {list(shape)} has {shape.mesh_size()} devices, but the mesh is {list(mesh)} with "
            f"{mesh.mesh_size()}; use a shape with at most that many"
        )
    if len(axes) != shape.dims():
        raise Refusal(
            f"{name} {list(axes)} has {len(axes)} entries for the {shape.dims()} axes of mesh shape {list(shape)}; "
            "give one for each axis, or a mesh_shape_override with as many axes"
        )
    start = tuple(offset) or (0,) * shape.dims()
    if shape.dims() == mesh.dims() == len(start) and all(
        a + n <= m for a, n, m in zip(start, shape, mesh, strict=True)
    ):
        points = itertools.product(*(range(a, a + n) for a, n in zip(start, shape, strict=True)))
        return shape, tuple(_flat(point, mesh) for point in points)
    if any(offset):
        raise Refusal(
            f"mesh shape {list(shape)} at mesh_offset_override {list(offset)} does not lie within the mesh "
            f"{list(mesh)}; use a smaller shape or offset, each with {mesh.dims()} entries"
        )
    return shape, tuple(range(shape.mesh_size()))


def _flat(point: Sequence[int], shape: Iterable[int]) -> int:
    index = 0
    for position, size in zip(point, shape, strict=True):
        index = index * size + position
    return index


@lru_cache(maxsize=4096)
def split(shape: Sizes, config: MeshMapperConfig, mesh: MeshShape) -> Split:
    grid, devices = distribution(config, mesh)
    sharded = {axis: each.dim for axis, each in enumerate(config.placements) if isinstance(each, PlacementShard)}
    part, cuts = list(shape), []
    for axis, dim in zip(sharded, distinct_dims("dim", list(sharded.values()), shape, _OWN_DIMS), strict=True):
        size, wanted = shape[dim], grid[axis]
        part[dim] = ceil_div(size, wanted)
        parts = size // part[dim] if size else wanted
        if parts * part[dim] != size or (parts != wanted and grid.dims() > 1):
            raise Refusal(
                f"dim {sharded[axis]} of {list(shape)} does not split into equal parts for {wanted} devices; "
                f"pad it from {size} to {part[dim] * wanted}"
            )
        cuts.append((dim, parts))
    if grid.dims() == 1 and cuts:  # a flat split may fill fewer devices
        grid = MeshShape(cuts[0][1])
    counts = [parts for _, parts in cuts]
    picks = tuple(_flat([point[axis] for axis in sharded], counts) for point in itertools.product(*map(range, grid)))
    return Split(Sizes(part), tuple(cuts), devices[: len(picks)], picks, MeshTopology(grid, config.placements))


@lru_cache(maxsize=4096)
def join(part_shape: Sizes, held: tuple[int, ...], config: MeshComposerConfig, mesh: MeshShape) -> Join:
    """`held` are the devices that have a part of the tensor."""
    grid, wanted = distribution(config, mesh)
    present = set(held)
    devices = tuple(device for device in wanted if device in present)
    counts = (len(devices),) if grid.dims() == 1 else tuple(grid)
    if not devices or len(devices) != math.prod(counts):
        raise Refusal(
            f"the composer joins the {len(wanted)} devices of mesh shape {list(grid)}, but only {len(devices)} of them "
            "hold the tensor; give the composer the mesh shape that the tensor was split with"
        )
    if len(devices) == 1:  # TTNN then never looks at the dims
        return Join(part_shape, (), devices)
    cuts = tuple(zip(distinct_dims("dim", config.dims, part_shape, _OWN_DIMS), counts, strict=True))
    factors = dict(cuts)
    return Join(Sizes(size * factors.get(dim, 1) for dim, size in enumerate(part_shape)), cuts, devices)


@lru_cache(maxsize=4096)
def propagate(*operands: MeshTopology) -> MeshTopology:
    """A result's labels: on each axis, the first operand's dim that no other axis has. 3 and -1 count as different."""
    sharded = [each for each in operands if any(isinstance(label, PlacementShard) for label in each.placements)]
    rank = max(each.shape.dims() for each in sharded or operands)
    deciding = [each for each in sharded or operands if each.shape.dims() == rank]
    placements: list[Placement] = [PlacementReplicate()] * rank
    for each in deciding:
        for axis, label in enumerate(each.placements):
            if isinstance(placements[axis], PlacementReplicate) and label not in placements:
                placements[axis] = label
    return MeshTopology(deciding[0].shape, tuple(placements))
