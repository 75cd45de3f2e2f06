"""Recording ops once, and running them again on whatever their inputs hold by then."""

from __future__ import annotations

import itertools

from meshtwin.ops._define import arguments
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.observers import between_traces
from meshtwin.runtime.trace import Trace
from meshtwin.spec import MeshTraceId, QueueId, Refusal
from meshtwin.spec.value import flag, instance

_ids = itertools.count()


def begin_trace_capture(mesh_device: MeshDevice, *, cq_id: QueueId | int | None = None) -> MeshTraceId:
    """From now on, ops on this mesh are checked and recorded, and not run."""
    mesh = open_mesh("mesh_device", mesh_device)
    arguments.queue("cq_id", cq_id, mesh)
    if mesh.capture is not None:
        raise Refusal("a trace is already being captured on this mesh; call end_trace_capture first")
    trace_id = MeshTraceId(next(_ids))
    mesh.traces[trace_id] = mesh.capture = Trace(mesh.hazards, mesh.after_capture)
    return trace_id


def end_trace_capture(mesh_device: MeshDevice, trace_id: MeshTraceId, *, cq_id: QueueId | int | None = None) -> None:
    trace = _find(mesh_device, trace_id)
    arguments.queue("cq_id", cq_id, mesh_device)
    if trace is not mesh_device.capture:
        raise Refusal(f"{trace_id} is not being captured; pass the id that the last begin_trace_capture returned")
    mesh_device.capture = None
    trace.end()


def execute_trace(
    mesh_device: MeshDevice, trace_id: MeshTraceId, *, cq_id: QueueId | int | None = None, blocking: bool = True
) -> None:
    trace = _find(mesh_device, trace_id)
    arguments.queue("cq_id", cq_id, mesh_device)
    flag("blocking", blocking)
    between_traces("execute_trace", mesh_device)
    trace.replay()
    if blocking:
        mesh_device.hazards.synchronize()


def release_trace(mesh_device: MeshDevice, trace_id: MeshTraceId) -> None:
    if _find(mesh_device, trace_id) is mesh_device.capture:
        raise Refusal(f"{trace_id} is still being captured; call end_trace_capture first")
    del mesh_device.traces[trace_id]


def _find(mesh_device: MeshDevice, trace_id: MeshTraceId) -> Trace:
    traces = open_mesh("mesh_device", mesh_device).traces
    if instance("trace_id", trace_id, MeshTraceId) not in traces:
        raise Refusal(f"{mesh_device} has no {trace_id}; use an id from begin_trace_capture that is not yet released")
    return traces[trace_id]
