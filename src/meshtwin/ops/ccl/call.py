"""The checks of arguments that the collectives share."""

from __future__ import annotations

from typing import Any

from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route, route_on
from meshtwin.runtime.calls import Operand
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.subdevices import check_id
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import Refusal
from meshtwin.spec.value import integer


def mesh_of(x: Tensor, mesh_device: MeshDevice | None) -> MeshDevice:
    mesh = on_device("input_tensor", x)
    if mesh_device is not None and mesh_device is not mesh:
        raise Refusal(f"mesh_device is not the mesh of input_tensor, {mesh} with id {mesh.id()}; pass that one")
    return mesh


def route_of(x: Operand, ccl_args: CclArgs) -> Route:
    mesh_spec = x.mesh_spec
    if len(x.devices) != len(mesh_spec.owners):
        raise Refusal(
            f"input_tensor is on {len(x.devices)} devices, but a collective needs all of {x.place}; use a submesh"
        )
    check_id("subdevice_id", ccl_args.subdevice_id, mesh_spec.sub_devices)
    return route_on(mesh_spec.machine, mesh_spec.shape, mesh_spec.fabric_config, ccl_args)


def check_tuning(chunks_per_sync: Any, num_workers_per_link: Any, num_buffers_per_channel: Any) -> None:
    if chunks_per_sync is not None:
        integer("chunks_per_sync", chunks_per_sync, low=1)
    if num_workers_per_link is not None:
        integer("num_workers_per_link", num_workers_per_link, low=1)
    if num_buffers_per_channel is not None:
        integer("num_buffers_per_channel", num_buffers_per_channel, low=1)
