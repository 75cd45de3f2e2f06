"""What every collective's call goes through: its route, its semaphores and its races."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import ref

from meshtwin.rules.collectives.verdicts import Route, Transfer, route
from meshtwin.runtime import hazards
from meshtwin.runtime.apply import Watch
from meshtwin.runtime.calls import Call, Operand
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.source import user_line
from meshtwin.runtime.subdevices import check_id
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import Refusal, SubDeviceId, Topology
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import instance, integer, items, optional

COUNTERS = "multi_device_global_semaphore"
Way = tuple[Any, Any, Any, Any]  # the caller's cluster_axis, topology, num_links and subdevice_id


class Signals(NamedTuple):
    """The caller's semaphores. Without them, TTNN brings its own and a barrier, so the call is sound."""

    counters: Sequence[GlobalSemaphore]
    barrier: GlobalSemaphore | None


def route_of(
    x: Operand, cluster_axis: int | None, topology: Topology, num_links: int | None, subdevice_id: SubDeviceId | None
) -> Route:
    site = x.site
    if len(x.devices) != len(site.owners):
        raise Refusal(
            f"input_tensor is on {len(x.devices)} devices, but a collective needs all of {x.place}; use a submesh"
        )
    check_id("subdevice_id", subdevice_id, site.sub_devices)
    axis = None if cluster_axis is None else integer("cluster_axis", cluster_axis, low=-MAX_SIZE)
    links = None if num_links is None else integer("num_links", num_links, low=-MAX_SIZE)
    return route(site.machine, site.shape, site.fabric_config, axis, instance("topology", topology, Topology), links)


def check_tuning(chunks_per_sync: Any, num_workers_per_link: Any, num_buffers_per_channel: Any) -> None:
    """These affect only speed on hardware."""
    if chunks_per_sync is not None:
        integer("chunks_per_sync", chunks_per_sync, low=1)
    if num_workers_per_link is not None:
        integer("num_workers_per_link", num_workers_per_link, low=1)
    if num_buffers_per_channel is not None:
        integer("num_buffers_per_channel", num_buffers_per_channel, low=1)


def semaphores(mesh: MeshDevice, counters: Any, barrier: Any) -> Signals:
    given = (counters,) if isinstance(counters, GlobalSemaphore) else items(COUNTERS, counters)
    checked = [instance(f"each of {COUNTERS}", each, GlobalSemaphore) for each in given]
    for each in (*checked, optional("barrier_semaphore", barrier, GlobalSemaphore)):
        if each is not None and each.mesh is not mesh:
            raise Refusal(f"{each} belongs to another mesh; create it on the mesh of input_tensor")
    return Signals(given, barrier)


def races(
    mesh: MeshDevice,
    signals: Signals | None,
    counters: int,
    buffers: Sequence[Tensor | None],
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
            hazards.Collective(call.op, plan.way.axis, user_line(), used, meets_first, held),
            mesh.hazards,
        )

        def with_results(results: Sequence[Tensor]) -> Callable[[], None]:
            result, read = ref(results[0].buffer), [ref(each.buffer) for each in reads_own(results) if each is not None]
            return lambda: tracker.run(collective, result, read)

        return with_results

    return watch


def plain_ways(
    x: Tensor,
    cluster_axis: int | None,
    topology: Topology | None,
    num_links: int | None,
    subdevice_id: SubDeviceId | None,
) -> list[Way]:
    """The plain collectives use a ring where there is one, and without an axis, both axes of a 2D mesh."""
    both = min(on_device("input_tensor", x).shape) > 1 and cluster_axis is None
    shape = Topology.Ring if topology is None else topology
    return [(axis, shape, num_links, subdevice_id) for axis in ((0, 1) if both else (cluster_axis,))]
