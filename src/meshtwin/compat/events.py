"""Events. Ops finish before they return here, so an event matters only to the search for races."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from meshtwin.ops._define import arguments
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.transfers import between_traces
from meshtwin.spec import QueueId, SubDeviceId
from meshtwin.spec.value import instance


@dataclass(frozen=True, eq=False)
class MeshEvent:
    """A point in a mesh's work, from `record_event`."""

    _mesh: MeshDevice
    _time: int


def record_event(
    mesh_device: MeshDevice,
    cq_id: QueueId | int | None = None,
    sub_device_ids: Sequence[SubDeviceId] = (),
    device_range: None = None,
) -> MeshEvent:
    """Mark the present point in a mesh's work, for `event_synchronize` or `wait_for_event`."""
    mesh = open_mesh("mesh_device", mesh_device)
    arguments.queue("cq_id", cq_id, mesh)
    arguments.not_implemented(device_range=device_range)
    awaited = mesh.sub_devices.numbers("sub_device_ids", sub_device_ids)
    between_traces("record_event", mesh)
    mesh.sub_devices.check_wait("record_event", awaited)
    return MeshEvent(mesh, mesh.hazards.mark())


def wait_for_event(cq_id: QueueId | int | None = None, mesh_event: MeshEvent | None = None) -> None:
    """Each chip waits for itself alone, so this ends no race between chips."""
    mesh = _mesh_of(mesh_event)
    arguments.queue("cq_id", cq_id, mesh)
    between_traces("wait_for_event", mesh)


def event_synchronize(mesh_event: MeshEvent) -> None:
    """Wait for every chip to reach the event, which ends any race with what came before it."""
    _mesh_of(mesh_event).hazards.wait_until(mesh_event._time)


def _mesh_of(event: object) -> MeshDevice:
    return open_mesh("the event's mesh", instance("mesh_event", event, MeshEvent)._mesh)
