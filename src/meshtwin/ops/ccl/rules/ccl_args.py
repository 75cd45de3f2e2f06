"""From the way that a caller asks a collective to take, to the lines of devices that it gets."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from meshtwin.ops.ccl.rules.orders import Chain, lines
from meshtwin.spec import FabricConfig, Machine, MeshShape, Refusal, Topology

_WRAPPING = {
    FabricConfig.FABRIC_1D_RING: (0, 1),
    FabricConfig.FABRIC_2D_TORUS_XY: (0, 1),
    FabricConfig.FABRIC_2D_TORUS_Y: (0,),
    FabricConfig.FABRIC_2D_TORUS_X: (1,),
}


class CclArgs(NamedTuple):
    """The arguments that every collective takes."""

    cluster_axis: int | None
    topology: Topology | None  # None: the fabric's
    num_links: int | None

    def in_turn(self, mesh: MeshShape) -> list[CclArgs]:
        """Without an axis, the plain collectives take both axes of a 2D mesh."""
        if self.cluster_axis is not None or min(mesh) == 1:
            return [self]
        return [self._replace(cluster_axis=axis) for axis in (0, 1)]


class Route(NamedTuple):
    """The lines of devices along which a collective runs."""

    machine: Machine
    mesh: MeshShape
    axis: int
    size: int  # of one line
    ring: bool
    links: int
    lines: tuple[Chain, ...]


@lru_cache(maxsize=1024)
def route_on(machine: Machine, mesh: MeshShape, fabric: FabricConfig, ccl_args: CclArgs) -> Route:
    if fabric is FabricConfig.DISABLED:
        raise Refusal("a collective needs the fabric: call set_fabric_config(FabricConfig.FABRIC_1D) before opening")
    if ccl_args.cluster_axis is None and min(mesh) > 1:
        raise Refusal(f"no single line runs through a {mesh[0]}x{mesh[1]} mesh; pass cluster_axis=0 or 1, or use 1xN")
    axis = int(mesh[0] == 1) if ccl_args.cluster_axis is None else ccl_args.cluster_axis
    if axis not in (0, 1):
        raise Refusal(f"cluster_axis is {axis}; use 0, which runs down the mesh's columns, or 1, along its rows")
    if mesh[axis] == 1:
        raise Refusal(f"cluster_axis {axis} of a {mesh[0]}x{mesh[1]} mesh has one device; use an axis that has more")
    links = machine.links if ccl_args.num_links is None else ccl_args.num_links
    if not 1 <= links <= machine.links:
        raise Refusal(f"num_links is {links}, but a {machine.name} has {machine.links}; use 1 to {machine.links}")
    is_cabled = machine.name != "T3K" or min(mesh) == 1  # no link joins the ends of a T3K's rows
    ring = is_cabled and mesh[axis] > 2 and axis in _WRAPPING.get(fabric, ())
    if ccl_args.topology is not None:
        ring = (ring or mesh == MeshShape(1, 8)) and ccl_args.topology in (Topology.Ring, Topology.Torus)
    return Route(machine, mesh, axis, mesh[axis], ring, links, lines(*mesh, axis))
