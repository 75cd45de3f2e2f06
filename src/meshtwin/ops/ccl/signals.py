"""A collective's semaphores, and the races that they leave open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import ref

from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.runtime import hazards
from meshtwin.runtime.apply import Watch
from meshtwin.runtime.calls import Call
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.source import user_line
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal
from meshtwin.spec.value import instance, items, optional

COUNTERS = "multi_device_global_semaphore"


class Signals(NamedTuple):
    """The caller's semaphores. Without them, TTNN brings its own and a barrier, so the call is sound."""

    counters: Sequence[GlobalSemaphore]
    barrier: GlobalSemaphore | None


def semaphores(mesh: MeshDevice, counters: Any, barrier: Any) -> Signals:
    if optional("barrier_semaphore", barrier, GlobalSemaphore) is not None and barrier.mesh is not mesh:
        raise _foreign(barrier)
    return Signals(of_mesh(mesh, COUNTERS, counters), barrier)


def of_mesh(mesh: MeshDevice, name: str, given: Any, count: int | None = None) -> tuple[GlobalSemaphore, ...]:
    """One semaphore or several, checked."""
    checked = (given,) if isinstance(given, GlobalSemaphore) else items(name, given)
    for each in checked:
        if not isinstance(each, GlobalSemaphore) or each.mesh is not mesh:
            raise _foreign(instance(f"each of {name}", each, GlobalSemaphore))
    if count not in (None, len(checked)):
        raise Refusal(f"{name} has {len(checked)} semaphores; give exactly {count}")
    return checked


def _foreign(semaphore: GlobalSemaphore) -> Refusal:
    return Refusal(f"{semaphore} belongs to another mesh; create it on the mesh of input_tensor")


def races(
    mesh: MeshDevice,
    signals: Signals | None,
    counters: int,
    buffers: Iterable[Tensor | None],
    reads_own: Callable[[Sequence[Tensor]], Sequence[Tensor | None]] = lambda results: (),
) -> Watch:
    """Checks a call that takes so many counters: at once for what is wrong with it, and at each run against the past.

    `buffers` are its persistent ones. From the results, `reads_own` gives those that the op fills and then reads.
    """
    persistent = [each for each in buffers if each is not None]

    def watch(call: Call) -> Callable[[Sequence[Tensor]], Callable[[], None]]:
        plan = instance("a collective's config", call.config, Transfer)
        own = signals if plan.whole_tiles else None
        if own is not None:
            if len(own.counters) != counters:
                raise Refusal(f"{COUNTERS} has {len(own.counters)} semaphores; {call.op} takes exactly {counters}")
            mesh.hazards.check_call(call.op, *own, bool(persistent))
        used = () if own is None else tuple(ref(each) for each in (*own.counters, own.barrier) if each is not None)
        meets_first, held = own is None or own.barrier is not None, tuple(ref(each.buffer) for each in persistent)
        collective, tracker = (
            hazards.Collective(call.op, plan.route.axis, user_line(), used, meets_first, held),
            mesh.hazards,
        )

        def with_results(results: Sequence[Tensor]) -> Callable[[], None]:
            result, read = ref(results[0].buffer), [ref(each.buffer) for each in reads_own(results) if each is not None]
            return lambda: tracker.run(collective, result, read)

        return with_results

    return watch
