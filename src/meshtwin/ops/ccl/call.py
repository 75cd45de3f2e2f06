"""What the collectives' rules share: their route, their semaphores and their call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import keyword
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route, route_on
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.rules.activations import activation_of
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.calls import Call, Signals
from meshtwin.runtime.facts import NO_FACTS, Facts
from meshtwin.runtime.operands import Mesh, Operand, Semaphore, check_place, common_devices, present
from meshtwin.spec import MemoryConfig, Refusal, SubDeviceId, TensorSpec, Topic, Topology
from meshtwin.spec.value import integer

COUNTERS = "multi_device_global_semaphore"
LINKS = (
    keyword("num_links", int),
    keyword("topology", Topology),
    keyword("memory_config", MemoryConfig),
    keyword("subdevice_id", SubDeviceId),
    keyword("cluster_axis", int),
)
Counters: TypeAlias = Semaphore | Sequence[Semaphore]


def route_of(x: Operand, ccl_args: CclArgs, mesh_device: Mesh | None = None) -> Route:
    if mesh_device is not None and mesh_device.place != x.place:
        raise Refusal(f"mesh_device is not the mesh of input_tensor, {x.place}; pass that one")
    if len(x.devices) != len((mesh := x.mesh_spec).owners):
        raise Refusal(
            f"input_tensor is on {len(x.devices)} devices, but a collective needs all of {x.place}; use a submesh"
        )
    return route_on(mesh.machine, mesh.shape, mesh.fabric_config, ccl_args)


def route_by(x: Operand, links: Mapping[str, Any], whole_mesh: bool = False) -> Route:
    """Of an op whose options are LINKS. With `whole_mesh`, all devices make one line unless it is given an axis."""
    ccl_args = CclArgs(links["cluster_axis"], links["topology"], links["num_links"])
    if not whole_mesh or len(each_axis := ccl_args.in_turn(x.mesh_spec.shape)) == 1:
        return route_of(x, ccl_args)
    return route_of(x, each_axis[-1])._replace(size=len(x.devices), ring=False, lines=(x.devices,))


def check_everywhere(x: Operand, others: Sequence[Operand]) -> None:
    """The other operands of a fused matmul."""
    for each in others:
        if common_devices(x, each) != x.devices:
            raise Refusal(f"{each.name} is on {len(each.devices)} devices; put it on all of {x.place}")


def ignored_activation(op: str, activation: Any) -> str:
    """The hazard of a fused matmul that is given one."""
    return (
        f"{op} ignores activation={activation!r}, as it does on hardware, so the product has none. Leave it out, "
        f"and set the program_config's fused_activation to {activation_of('activation', activation)}"
    )


def check_tuning(*tuning: int | None) -> None:
    for name, value in zip(("chunks_per_sync", "num_workers_per_link", "num_buffers_per_channel"), tuning, strict=True):
        if value is not None:
            integer(name, value, low=1)


def counted(name: str, given: Counters, count: int | None = None) -> Sequence[Semaphore]:
    semaphores = [given] if isinstance(given, Semaphore) else given
    if count not in (None, len(semaphores)):
        raise Refusal(f"{name} has {len(semaphores)} semaphores; give exactly {count}")
    return semaphores


def first_counters(given: Counters, count: int) -> Sequence[Semaphore]:
    """Of an op that ignores any further ones."""
    if len(semaphores := counted(COUNTERS, given)) < count:
        raise IndexError(f"{COUNTERS} has {len(semaphores)} semaphores; give {count}, half for each direction")
    return semaphores[:count]


def signals_of(
    op: str, plan: Transfer, counters: Counters | None, barrier: Semaphore | None, count: int, **buffers: Any
) -> Signals:
    """Of a call that takes so many counters. Where TTNN takes a fallback, it uses none of the caller's."""
    if counters is None or not plan.whole_tiles:
        return Signals(plan.route.axis, **buffers)
    if len(counters := counted(COUNTERS, counters)) != count:
        raise Refusal(f"{COUNTERS} has {len(counters)} semaphores; {op} takes exactly {count}")
    return Signals(plan.route.axis, counters, barrier, **buffers)


def through_buffer(x: Operand, buffer: Operand, semaphore: Semaphore, route: Route) -> dict[str, Any]:
    """The fields of a Call whose copies land in the caller's buffer, under one semaphore and no barrier."""
    check_place(buffer.name, buffer, x.place, x.devices)
    return {"apart": [(buffer, x)], "signals": Signals(route.axis, [semaphore], None, [buffer], [buffer])}


def collective(
    op: str,
    reads: Sequence[Operand],
    *args: Any,
    plan: Transfer,
    link_bytes: int,
    guesses: Sequence[str] = (),
    facts: Facts = NO_FACTS,
    **more: Any,
) -> Call:
    """`call_of`, for an op that takes the links."""
    facts = facts._replace(config=plan, route=plan.route, link_bytes=link_bytes)
    guesses = [*guesses, *(plan.route.machine.chip.guesses(Topic.MESHES) if link_bytes else ())]
    return call_of(op, reads, *args, guesses=guesses, facts=facts, **more)


def copying(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    builder: Builder,
    route: Route,
    link_bytes: int,
    into: Sequence[Operand | None] = (),
    topology: MeshTopology | None = None,
    **more: Any,
) -> Call:
    """A collective that is a program, with semaphores of its own. Its results are placed as its input is, by default.

    A destination that is among the `reads` keeps the rows that the op does not write.
    """
    return collective(
        op,
        reads,
        specs,
        builder.launches,
        into,
        plan=Transfer(specs[0], 0, True, route, f"{'ring' if route.ring else 'line'} on axis {route.axis}"),
        link_bytes=link_bytes,
        topologies=[topology or reads[0].topology] * len(specs),
        signals=Signals(route.axis, persistent=present(*into)),
        edits=any(each in reads for each in into),
        **more,
    )
