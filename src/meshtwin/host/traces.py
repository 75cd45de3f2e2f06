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
    """From now on, ops on this mesh are checked and recorded, and not run. Run them once before, as TTNN requires.

    Args:
        mesh_device: Until the capture ends, transfers to and from it are refused.

    Returns:
        The trace's id.

    Example:
        >>> x = ttnn.from_torch(torch.ones(2), layout=ttnn.TILE_LAYOUT, device=device)
        >>> _ = ttnn.neg(x)
        >>> trace = ttnn.begin_trace_capture(device)
        >>> y = ttnn.neg(x)
        >>> ttnn.end_trace_capture(device, trace)
        >>> ttnn.execute_trace(device, trace)
        >>> y.to_list()
        [-1.0, -1.0]
    """
    mesh = open_mesh("mesh_device", mesh_device)
    arguments.queue("cq_id", cq_id, mesh)
    if mesh.capture is not None:
        raise Refusal("a trace is already being captured on this mesh; call end_trace_capture first")
    trace_id = MeshTraceId(next(_ids))
    mesh.traces[trace_id] = mesh.capture = Trace(mesh)
    return trace_id


def end_trace_capture(mesh_device: MeshDevice, trace_id: MeshTraceId, *, cq_id: QueueId | int | None = None) -> None:
    """Stop recording. The captured ops' results hold no values until `execute_trace`.

    Args:
        mesh_device: The mesh that is capturing.
        trace_id: From `begin_trace_capture`.

    Example:
        >>> trace = ttnn.begin_trace_capture(device)
        >>> ttnn.end_trace_capture(device, trace)
    """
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
    """Run the captured ops on whatever their inputs hold now, into the tensors that they returned then.

    Args:
        mesh_device: The mesh that captured them.
        trace_id: From `begin_trace_capture`.
        blocking: Whether it counts as waiting for every chip, which ends races with what came before.

    Example:
        >>> x = ttnn.from_torch(torch.zeros(2), layout=ttnn.TILE_LAYOUT, device=device)
        >>> _ = ttnn.add_(x, 1)
        >>> trace = ttnn.begin_trace_capture(device)
        >>> _ = ttnn.add_(x, 1)
        >>> ttnn.end_trace_capture(device, trace)
        >>> for _ in range(3):
        ...     ttnn.execute_trace(device, trace)
        >>> x.to_list()
        [4.0, 4.0]
    """
    trace = _find(mesh_device, trace_id)
    arguments.queue("cq_id", cq_id, mesh_device)
    flag("blocking", blocking)
    between_traces("execute_trace", mesh_device)
    trace.replay()
    if blocking:
        mesh_device.sub_devices.check_wait("a blocking execute_trace")
        mesh_device.hazards.synchronize()
        report_findings()


def release_trace(mesh_device: MeshDevice, trace_id: MeshTraceId) -> None:
    """Forget a trace, and free the host memory that its replays use.

    Args:
        mesh_device: The mesh that captured it.
        trace_id: From `begin_trace_capture`.

    Example:
        >>> trace = ttnn.begin_trace_capture(device)
        >>> ttnn.end_trace_capture(device, trace)
        >>> ttnn.release_trace(device, trace)
    """
    if _find(mesh_device, trace_id) is mesh_device.capture:
        raise Refusal(f"{trace_id} is still being captured; call end_trace_capture first")
    mesh_device.traces.pop(trace_id).release()


def _find(mesh_device: MeshDevice, trace_id: MeshTraceId) -> Trace:
    traces = open_mesh("mesh_device", mesh_device).traces
    if instance("trace_id", trace_id, MeshTraceId) not in traces:
        raise Refusal(f"{mesh_device} has no {trace_id}; use an id from begin_trace_capture that is not yet released")
    return traces[trace_id]
