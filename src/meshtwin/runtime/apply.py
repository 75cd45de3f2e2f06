"""The one path of every op: find the prepared call, allocate or take the destination, and run or record the work.

Whatever watches ops attaches here: the hazard tracker, traces, the profile and the other ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from meshtwin import fabric
from meshtwin.backends.protocol import Backend
from meshtwin.runtime import profile, results
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import host_name, observed
from meshtwin.runtime.prepared import Rule, look_up
from meshtwin.runtime.repeatable import repeats_of
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import Line, user_line, warn
from meshtwin.runtime.store import replicas
from meshtwin.runtime.tape import Move
from meshtwin.runtime.tensor import Tensor, readable, view
from meshtwin.spec import HazardWarning, Refusal, Topic, UnverifiedWarning

# For a collective. It sees the call before anything is allocated and then the results, and gives what to do before
# each run.
Watch: TypeAlias = Callable[[Call], Callable[[Sequence[Tensor]], Callable[[], None]]]


def apply(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], sees_l1: bool = False, watch: Watch | None = None
) -> Any:
    """An op's result, or the list of them. With `sees_l1`, the rule is also told `free_l1`, in bytes on each core."""
    tensors: list[Tensor] = []
    call, footprints, arguments = look_up(rule, args, kwargs, tensors, sees_l1)
    if call.hazards:
        for message in call.hazards:
            warn(message, HazardWarning)
    if isinstance(call, Alias):
        x = tensors[call.of.number]
        return x if call.spec is None else view(x, call.spec, x.devices)
    reads = []
    for each in call.reads:
        reads.append(tensor := tensors[each.number])
        if tensor.buffer.spoiled is not None:
            readable(each.name, tensor)
    if call.guesses or call.apart:
        _check(call, tensors)
    mesh = reads[0].mesh
    if mesh is None:
        writes = _on_host(call, arguments, reads)
    elif call.staging is None and call.buffers is None and watch is None:
        writes = _results(call, footprints, tensors, mesh, line := user_line(known=2))
        _launch(call, arguments, mesh, reads, writes, None, line)
    else:
        writes = _with_extras(call, arguments, footprints, tensors, reads, mesh, watch)
    if call.then is not None:
        return call.then(tensors, writes)
    return writes[0] if len(writes) == 1 else writes


def _check(call: Call, tensors: Sequence[Tensor]) -> None:
    for into, other in call.apart:
        if tensors[into.number].buffer is tensors[other.number].buffer:
            raise Refusal(
                f"{into.name} is also {other.name}, which would be overwritten while it is still being read: "
                "expected a buffer of its own, got the input's. Allocate another"
            )
    if call.guesses:
        admit(call.op, call.guesses)


def _results(
    call: Call, footprints: Sequence[results.Footprint], tensors: Sequence[Tensor], mesh: MeshDevice, line: Line
) -> list[Tensor]:
    """New tensors come first, since they can be refused, and a destination must then be left as it was."""
    if len(footprints) == 1 and call.outputs[0].into is None and call.buffers is None:
        return [results.allocate(footprints[0], mesh, line)]
    pairs = list(zip(call.outputs, footprints, strict=True))
    fresh: list[Tensor] = []
    try:
        for output, what in pairs:
            fresh += [results.allocate(what, mesh, line)] if output.into is None else []
        if call.buffers is not None and mesh.l1.base + call.buffers.size > mesh.l1.lowest():
            raise mesh.l1.clash(call.buffers.refusal(mesh.l1.lowest()))
        if call.buffers is not None and mesh.l1.base + call.buffers.size + call.buffers.doubt > mesh.l1.lowest():
            admit(call.op, mesh.machine.chip.guesses(Topic.PREFILL_BUFFERS))
    except (Refusal, UnverifiedWarning):
        for each in fresh:  # which the traceback would keep
            each.deallocate(force=True)
        raise
    return [
        fresh.pop(0) if into is None else results.overwritten(tensors[into.number], what.topology, call.devices)
        for (_, _, into), what in pairs
    ]


def _with_extras(
    call: Call,
    arguments: str,
    footprints: Sequence[results.Footprint],
    tensors: Sequence[Tensor],
    reads: Sequence[Tensor],
    mesh: MeshDevice,
    watch: Watch | None,
) -> list[Tensor]:
    watch_results, staging, line = watch and watch(call), call.staging, user_line(known=3)
    address = mesh.memories[staging.buffer_type].allocate(staging.size, staging.purpose, line) if staging else 0
    try:
        writes = _results(call, footprints, tensors, mesh, line)
        _launch(call, arguments, mesh, reads, writes, watch_results(writes) if watch_results else None, line)
    finally:
        if staging:
            mesh.memories[staging.buffer_type].release(address, staging.size)
    return writes


def _launch(
    call: Call,
    arguments: str,
    mesh: MeshDevice,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    before: Callable[[], None] | None,
    line: Line,
) -> None:
    mesh.hazards.last_op = line
    if mesh.programs is not None:
        mesh.programs.add(call.program)
    backend, transport, home, sources, targets = current_backend(), mesh.fabric, reads[0].buffer.home, [], []
    for each in writes:
        buffer = each.buffer
        buffer.home = home
        targets.append(buffer.store if buffer.cuts is None else each.store)
    for each in reads:
        buffer = each.buffer
        sources.append(store := buffer.store if buffer.cuts is None else each.store)
        if store.device is not backend.device and mesh.capture is None:
            store.bring(backend)
        if buffer.reading is not None and mesh.capture is None:
            mesh.hazards.read(buffer, line)
    if before is None and mesh.capture is None and not profile.running and transport.size == 1:
        call.work(backend, transport, sources, targets)
        return

    def work(backend: Backend) -> None:
        if before is not None:
            before()
        call.work(backend, transport, sources, targets)

    if mesh.capture is None and not profile.running and transport.size == 1:
        work(backend)
        return
    run = observed(
        call.op,
        mesh,
        work,
        reads,
        writes,
        call.config,
        call.buffers.size if call.buffers else 0,
        call.link_bytes,
        arguments,
    )
    if mesh.capture is None:
        run(backend)
    else:
        slots = replicas(call.devices, mesh.owners, transport.rank)
        repeats = repeats_of(call.work) if call.devices == mesh.devices else None
        move = repeats and Move(call.work, sources, targets, repeats)
        mesh.capture.record(
            run, line, [(x.store, x.buffer) for x in reads], [x.buffer for x in writes], slots, before, move
        )


def _on_host(call: Call, arguments: str, reads: Sequence[Tensor]) -> list[Tensor]:
    first, backend = reads[0].buffer, current_backend()
    if arguments and first.store.owners is not None:
        fabric.current().note(f"{call.op} of {' '.join(map(host_name, reads))}, given {arguments}", user_line())
    writes = [
        results.on_host(spec, topology, call.devices, first.mesh_shape, first.store.owners)
        for spec, topology, _ in call.outputs
    ]
    for each in writes:
        each.buffer.home = first.home
    for each in reads:
        each.store.bring(backend)
    call.work(backend, fabric.current(), *([each.store for each in side] for side in (reads, writes)))
    return writes
