"""Where an op's result goes: into new memory, or into the caller's destination."""

from __future__ import annotations

import math
from functools import lru_cache

from meshtwin.backends.protocol import Format
from meshtwin.rules import memory as memory_rules
from meshtwin.rules.placement import Labels
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.store import Devices, Geometry, Store
from meshtwin.runtime.tensor import Tensor, allocated, new_tensor
from meshtwin.spec import DataType, Machine, MeshShape, Refusal, TensorSpec
from meshtwin.spec.dtypes import tiles

_NARROW = {DataType.BFLOAT16: Format.BF16, DataType.BFLOAT8_B: Format.BF8, DataType.BFLOAT4_B: Format.BF4}


@lru_cache(maxsize=4096)
def geometry(spec: TensorSpec) -> Geometry:
    *leading, width = spec.shape or (1,)
    return Geometry(tiles(width), math.prod(leading), _NARROW.get(spec.dtype, Format.F32))


@lru_cache(maxsize=4096)
def _footprint(spec: TensorSpec, machine: Machine) -> tuple[TensorSpec, int, Geometry]:
    """Equal specs come back as one object, which later caches then find by identity."""
    return spec, memory_rules.bank_bytes(spec, machine), geometry(spec)


def allocate(spec: TensorSpec, mesh: MeshDevice, labels: Labels, devices: Devices) -> Tensor:
    """A tensor with an address, and a store that the op has yet to fill."""
    spec, size, shape = _footprint(spec, mesh.machine)
    memory = mesh.memories[spec.memory_config.buffer_type]
    buffer = Buffer(Store(shape, mesh.owners), mesh, mesh.shape, memory, memory.allocate(size, spec), size)
    if mesh.traces:
        mesh.after_capture.add(buffer)
    return new_tensor(spec, buffer, labels, devices)


def on_host(
    spec: TensorSpec,
    labels: Labels,
    devices: Devices,
    mesh_shape: MeshShape | None,
    owners: tuple[int, ...] | None,
) -> Tensor:
    """A host tensor with a store that the caller has yet to fill."""
    return new_tensor(spec, Buffer(Store(geometry(spec), owners), None, mesh_shape), labels, devices)


def beside(x: Tensor, spec: TensorSpec, labels: Labels, devices: Devices, into: Tensor | None = None) -> Tensor:
    """The result of an op that works wherever `x` is: on its mesh, or on the host."""
    buffer = x.buffer
    if buffer.mesh is None:
        return on_host(spec, labels, devices, buffer.mesh_shape, buffer.store.owners)
    return result(spec, buffer.mesh, labels, devices, into)


def destination(name: str, into: Tensor | None, mesh: MeshDevice, devices: Devices) -> TensorSpec | None:
    """The spec of the caller's destination, if there is one, for the rules to hold against the result's."""
    if into is None:
        return None
    where = allocated(name, into).buffer.mesh
    if where is not mesh:
        actual = "the host" if where is None else f"{where} with id {where.id()}"
        raise Refusal(f"{name} is in the wrong place: expected {mesh} with id {mesh.id()}, got {actual}")
    if into.devices != devices and not set(devices) <= set(into.devices):
        raise Refusal(f"{name} lacks devices of the operands: expected {list(devices)}, got {list(into.devices)}")
    return into.spec


def result(spec: TensorSpec, mesh: MeshDevice, labels: Labels, devices: Devices, into: Tensor | None) -> Tensor:
    """The op's result, once nothing can refuse it any more: the checked destination itself, or a new tensor."""
    if into is None:
        return allocate(spec, mesh, labels, devices)
    if into.devices == devices:
        into.labels = labels
    into.buffer.spoiled = None
    return into
