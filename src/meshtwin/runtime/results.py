"""New tensors, on a mesh or on the host, with stores that their makers have yet to fill."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import NamedTuple

from meshtwin.backends.formats import Geometry, stored_format
from meshtwin.rules.memory import bank_bytes
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.source import Line, user_line
from meshtwin.runtime.store import Devices, Store
from meshtwin.runtime.tensor import Tensor, new_tensor
from meshtwin.spec import Machine, MeshShape, TensorSpec

_host_numbers = itertools.count(1)  # of the host tensors of which each rank holds a part


class Footprint(NamedTuple):
    """All that is needed to allocate a tensor."""

    spec: TensorSpec
    topology: MeshTopology
    devices: Devices
    geometry: Geometry
    size: int  # in each bank


@lru_cache(maxsize=4096)
def geometry(spec: TensorSpec) -> Geometry:
    return Geometry.of(spec.shape, stored_format(spec))


@lru_cache(maxsize=8192)
def _first_equal(value: TensorSpec | MeshTopology | Devices) -> TensorSpec | MeshTopology | Devices:
    """Equal values come back as one object, which the caches of later ops then find by identity."""
    return value


@lru_cache(maxsize=4096)
def footprint(spec: TensorSpec, topology: MeshTopology, devices: Devices, machine: Machine | None) -> Footprint:
    size = 0 if machine is None else bank_bytes(spec, machine)
    return Footprint._make((*map(_first_equal, (spec, topology, devices)), geometry(spec), size))


def allocate(what: Footprint, mesh: MeshDevice, line: Line) -> Tensor:
    spec, topology, devices, shape, size = what
    buffer = Buffer(Store(shape, mesh.owners), None, next(mesh.buffer_numbers), spec)
    buffer.memory = memory = mesh.memories[spec.memory_config.buffer_type]
    buffer.lease = memory.allocate(buffer, size, spec, line)
    if mesh.traces:
        mesh._tell_traces(buffer)
    return new_tensor(spec, mesh, buffer, topology, devices)


def on_mesh(spec: TensorSpec, topology: MeshTopology, devices: Devices, mesh: MeshDevice) -> Tensor:
    return allocate(footprint(spec, topology, devices, mesh.machine), mesh, user_line(known=2))


def on_host(
    spec: TensorSpec,
    topology: MeshTopology,
    devices: Devices,
    mesh_shape: MeshShape | None,
    owners: tuple[int, ...] | None,
) -> Tensor:
    number = 0 if owners is None else next(_host_numbers)
    return new_tensor(spec, None, Buffer(Store(geometry(spec), owners), mesh_shape, number=number), topology, devices)


def overwritten(destination: Tensor, topology: MeshTopology, devices: Devices) -> Tensor:
    """The caller's destination as the result, once nothing can refuse the op any more."""
    if destination.devices == devices:
        destination.topology = topology
    if destination.buffer.spoiled is not None and destination.mesh is not None:
        destination.mesh._tell_traces(destination.buffer)
    return destination
