"""What every collective's call goes through: its route, its semaphores and its races."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from meshtwin.rules.collectives.verdicts import Route, route
from meshtwin.runtime import hazards
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.source import user_line
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import Refusal, SubDeviceId, Topology
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import instance, integer, items, optional

COUNTERS = "multi_device_global_semaphore"


def route_of(
    x: Tensor, cluster_axis: int | None, topology: Topology, num_links: int | None, subdevice_id: SubDeviceId | None
) -> tuple[MeshDevice, Route]:
    mesh = on_device("input_tensor", x)
    if len(x.devices) != len(mesh.devices):
        raise Refusal(
            f"input_tensor is on {len(x.devices)} devices, but a collective needs all of {mesh}; use a submesh"
        )
    mesh.sub_devices.check("subdevice_id", subdevice_id)
    axis = None if cluster_axis is None else integer("cluster_axis", cluster_axis, low=-MAX_SIZE)
    links = None if num_links is None else integer("num_links", num_links, low=-MAX_SIZE)
    return mesh, route(
        mesh.machine, mesh.shape, mesh.fabric_config, axis, instance("topology", topology, Topology), links
    )


def check_tuning(chunks_per_sync: Any, num_workers_per_link: Any, num_buffers_per_channel: Any) -> None:
    """These affect only speed on hardware."""
    if chunks_per_sync is not None:
        integer("chunks_per_sync", chunks_per_sync, low=1)
    if num_workers_per_link is not None:
        integer("num_workers_per_link", num_workers_per_link, low=1)
    if num_buffers_per_channel is not None:
        integer("num_buffers_per_channel", num_buffers_per_channel, low=1)


def semaphores(mesh: MeshDevice, counters: Any, barrier: Any) -> tuple[GlobalSemaphore, ...]:
    """The counters, once they and the barrier are known to be semaphores of this mesh."""
    given = (counters,) if isinstance(counters, GlobalSemaphore) else items(COUNTERS, counters)
    checked = [instance(f"each of {COUNTERS}", each, GlobalSemaphore) for each in given]
    for each in (*checked, optional("barrier_semaphore", barrier, GlobalSemaphore)):
        if each is not None and each.mesh is not mesh:
            raise Refusal(f"{each} belongs to another mesh; create it on the mesh of input_tensor")
    return given


def check_count(op: str, counters: Sequence[GlobalSemaphore], wanted: int) -> None:
    if len(counters) != wanted:
        raise Refusal(f"{COUNTERS} has {len(counters)} semaphores; {op} takes exactly {wanted}")


def race_check(
    op: str,
    mesh: MeshDevice,
    way: Route,
    counters: Sequence[GlobalSemaphore] | None = None,
    barrier: GlobalSemaphore | None = None,
    buffers: Sequence[Tensor] = (),
) -> Callable[..., None]:
    """Warn of what is wrong with the call itself, and return what checks it against the past each time it runs.

    That takes weak references to the result's buffer and to those that the op itself reads.
    Without `counters`, TTNN brings its own semaphores and barrier, so the call is sound.
    """
    tracker = mesh.hazards
    if counters is not None:
        tracker.check_call(op, counters, barrier, bool(buffers))
    meets_first = counters is None or barrier is not None
    held = tuple(ref(each.buffer) for each in buffers)
    used = tuple(ref(each) for each in (*(counters or ()), barrier) if each is not None)
    call = hazards.Collective(op, way.axis, user_line(), used, meets_first, held)
    return lambda result, *reads_own: tracker.run(call, result, reads_own)


def plain_routes(
    x: Tensor,
    cluster_axis: int | None,
    topology: Topology | None,
    num_links: int | None,
    subdevice_id: SubDeviceId | None,
) -> list[tuple[MeshDevice, Route]]:
    """The plain collectives use a ring where there is one, and without an axis, both axes of a 2D mesh."""
    both = cluster_axis is None and min(on_device("input_tensor", x).shape) > 1
    shape = Topology.Ring if topology is None else topology
    return [route_of(x, axis, shape, num_links, subdevice_id) for axis in ((0, 1) if both else (cluster_axis,))]
