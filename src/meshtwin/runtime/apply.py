"""The one path of every op: find the prepared call, allocate or take the destination, and run or capture it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import ref

from meshtwin import fabric
from meshtwin.runtime import observers, results
from meshtwin.runtime.buffer import UNWRITTEN
from meshtwin.runtime.calls import Alias, Call, Prefetch, Signals
from meshtwin.runtime.executor import execute
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.hazards import Collective
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand, Resource
from meshtwin.runtime.overhang import MISPLACED
from meshtwin.runtime.parameters import Rule
from meshtwin.runtime.prepared import each_leaf, look_up
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import Line, user_line, warn
from meshtwin.runtime.tensor import Tensor, readable, view
from meshtwin.runtime.transfers import host_name
from meshtwin.runtime.weight_queue import Named, QueueUse
from meshtwin.spec import HazardWarning, Refusal, Topic, UnverifiedWarning


def apply(rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An op's result. Called by another op's rule, with operands, it adds its steps to that op's."""
    tensors: list[Any] = []
    resources: list[Any] = []
    steps, result, arguments = look_up(rule, args, kwargs, tensors, resources)
    if result is None:
        if type(step := steps[0][0]) is Alias:
            return _alias(step, tensors)
        made = _issue(step, tensors, resources, arguments)
        return made[0] if len(made) == 1 else step.returned(made)
    return _in_steps(steps, result, tensors, resources, arguments) if tensors else result


def _in_steps(steps: Sequence[Any], result: Any, tensors: list[Any], resources: Sequence[Any], arguments: str) -> Any:
    def actual(x: Any) -> Any:
        return tensors[x.number] if isinstance(x, Operand) else resources[x.number] if isinstance(x, Resource) else x

    for step, done in steps:
        if type(step) is Call:
            tensors += _issue(step, tensors, resources, arguments)
        else:
            tensors.append(_alias(step, tensors) if type(step) is Alias else step.function(*map(actual, step.args)))
        for number in done:
            tensors[number] = None
    return each_leaf(result, actual)


def _alias(alias: Alias, tensors: Sequence[Tensor]) -> Tensor:
    for message in alias.hazards:
        warn(message, HazardWarning)
    x = tensors[alias.of.number]
    return x if alias.spec is None else view(x, alias.spec, x.devices)


def _issue(call: Call, tensors: Sequence[Tensor], resources: Sequence[Any], arguments: str) -> list[Tensor]:
    reads, sources, is_watched = [], [], False
    for operand in call.reads:
        reads.append(tensor := tensors[operand.number])
        buffer = tensor.buffer
        sources.append(buffer.store if buffer.cuts is None else tensor.store)
        if buffer.reading is not None:
            is_watched = True
        if (
            buffer.spoiled is not None
            and call.reads_values
            and not (call.overhung and buffer.spoiled is MISPLACED)
            and not (call.edits and buffer.spoiled is UNWRITTEN and _is_output(call, operand))
        ):
            readable(operand.name, tensor)
    if call.hazards or call.guesses or call.apart:
        _check(call, tensors)
    if (mesh := reads[0].mesh) is None:
        return _on_host(call, arguments, reads)
    line, trace, staged = user_line(known=3), mesh.capture, None
    if trace is not None:
        trace.admit(call)
    if (staging := call.staging) is not None:
        staged = mesh.memories[staging.buffer_type].allocate(call, staging.size, staging.purpose, line)
    try:
        only, targets, home, run = call.only_new_result, [], reads[0].buffer.home, None
        writes = _results(call, tensors, mesh, line) if only is None else [results.allocate(only, mesh, line)]
        for tensor in writes:
            buffer = tensor.buffer
            buffer.home = home
            targets.append(buffer.store if buffer.cuts is None else tensor.store)
        if is_watched or observers.active or call.signals is not None or trace is not None or mesh.fabric.size > 1:
            run = observers.OpRun(
                call.op, mesh, line, reads, writes, call.facts, call.buffers.size if call.buffers else 0, arguments
            )
            if call.signals is not None:
                run.collective = _collective(
                    call.op, call.signals, line, tensors, resources, writes[call.signals.result]
                )
            run.announce(writes)
        mesh.hazards.last_op = line
        use = call.prefetch and _queue_use(call.prefetch, call.reads[1].name, resources, reads, line)
        if trace is not None:
            trace.add(call, run, reads, writes, 0 if staged is None else staged.address, use)
            return writes
        if use is not None and (weight := use.carry_out(sources)) is not None:
            sources[1] = weight.store
        if mesh.programs is not None:
            mesh.programs[call.program] = call.family
        backend = current_backend()
        for store in sources:
            if store.device is not backend.device:
                store.bring(backend)
        if run is not None:
            run.start()
        execute(call, backend, mesh.fabric, sources, targets)
        if run is not None:
            run.finish()
        if call.misplaces:
            writes[0].buffer.spoiled = MISPLACED
        return writes
    finally:
        if staged is not None and staging is not None:
            mesh.memories[staging.buffer_type].release(staged)


def _queue_use(
    prefetch: Prefetch, argument: str, resources: Sequence[Any], reads: Sequence[Tensor], line: Line
) -> QueueUse:
    operands = [Named(each._spec, each.buffer.address) for each in reads]
    return QueueUse(resources[prefetch.global_cb.number].queue, prefetch.layers, operands, line, argument)


def _is_output(call: Call, operand: Operand) -> bool:
    return any(each.into is operand for each in call.outputs)


def _check(call: Call, tensors: Sequence[Tensor]) -> None:
    for message in call.hazards:
        warn(message, HazardWarning)
    for into, other in call.apart:
        if tensors[into.number].buffer is tensors[other.number].buffer:
            raise Refusal(
                f"{into.name} is also {other.name}, which would be overwritten while it is still being read: "
                "expected a buffer of its own, got the input's. Allocate another"
            )
    if call.guesses:
        admit(call.op, call.guesses)


def _results(call: Call, tensors: Sequence[Tensor], mesh: MeshDevice, line: Line) -> list[Tensor]:
    """New tensors come first, since they can be refused, and a destination must then be left as it was."""
    pairs = list(zip(call.outputs, call.footprints, strict=True))
    fresh: list[Tensor] = []
    try:
        for output, what in pairs:
            fresh += [results.allocate(what, mesh, line)] if output.into is None else []
        if call.buffers is not None and mesh.l1.base + call.buffers.size > mesh.l1.lowest():
            raise mesh.l1.clash(call.buffers.refusal(mesh.l1.lowest()), call.buffers.size)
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


def _collective(
    op: str, signals: Signals, line: Line, tensors: Sequence[Tensor], resources: Sequence[Any], result: Tensor
) -> Collective:
    counters = [ref(resources[each.number]) for each in signals.counters]
    barrier = None if signals.barrier is None else ref(resources[signals.barrier.number])
    persistent = [ref(tensors[each.number].buffer) for each in signals.persistent]
    reads_own = [ref(tensors[each.number].buffer) for each in signals.rereads]
    reads_own += [ref(result.buffer)] if signals.rereads_result else []
    return Collective(
        op, signals.axis, line, counters, barrier, persistent, ref(result.buffer), reads_own, signals.workers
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
    execute(call, backend, fabric.current(), [each.store for each in reads], [each.store for each in writes])
    return writes
