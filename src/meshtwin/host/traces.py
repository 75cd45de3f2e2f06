"""Recording ops once, and running them again on whatever their inputs hold by then."""

from __future__ import annotations

import itertools

from meshtwin.ops._define import arguments
from meshtwin.runtime.commands import report_findings
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.source import warn
from meshtwin.runtime.trace import Trace
from meshtwin.runtime.transfers import between_traces
from meshtwin.spec import HazardWarning, MeshTraceId, QueueId, Refusal
from meshtwin.spec.value import flag, instance

_ids = itertools.count()


def begin_trace_capture(mesh_device: MeshDevice, *, cq_id: QueueId | int | None = None) -> MeshTraceId:
    """From now on, ops on this mesh are checked and recorded, and not run."""
    mesh = open_mesh("mesh_device", mesh_device)
    arguments.queue("cq_id", cq_id, mesh)
    if mesh.capture is not None:
        raise Refusal("a trace is already being captured on this mesh; call end_trace_capture first")
    trace_id = MeshTraceId(next(_ids))
    mesh.traces[trace_id] = mesh.capture = Trace(mesh)
    return trace_id


def end_trace_capture(mesh_device: MeshDevice, trace_id: MeshTraceId, *, cq_id: QueueId | int | None = None) -> None:
    trace = _find(mesh_device, trace_id)
    arguments.queue("cq_id", cq_id, mesh_device)
    if trace is not mesh_device.capture:
        raise Refusal(f"{trace_id} is not being captured; pass the id that the last begin_trace_capture returned")
    mesh_device.capture = None
    trace.end()
    least, room = sum(each.least_bytes() for each in mesh_device.traces.values()), mesh_device.trace_region_size
    if room and least > room + -room % mesh_device.machine.chip.dram_alignment:  # with 0, TTNN takes ordinary DRAM
        warn(
            f"the traces of {mesh_device} take at least {least:,} bytes, and its trace_region_size is {room:,}, so "
            "TTNN refuses to end this capture. Open the mesh with a much larger trace_region_size, or with 0",
            HazardWarning,
        )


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
        report_findings()


def release_trace(mesh_device: MeshDevice, trace_id: MeshTraceId) -> None:
    if _find(mesh_device, trace_id) is mesh_device.capture:
        raise Refusal(f"{trace_id} is still being captured; call end_trace_capture first")
    mesh_device.traces.pop(trace_id).release()


def _find(mesh_device: MeshDevice, trace_id: MeshTraceId) -> Trace:
    traces = open_mesh("mesh_device", mesh_device).traces
    if instance("trace_id", trace_id, MeshTraceId) not in traces:
        raise Refusal(f"{mesh_device} has no {trace_id}; use an id from begin_trace_capture that is not yet released")
    return traces[trace_id]
