"""A tensor: a spec and a placement, on some devices of a buffer."""

from __future__ import annotations

import math

from meshtwin.backends.formats import Geometry
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.alive import joined
from meshtwin.runtime.attached_methods import AttachedMethods
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.padding import cut_of
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import user_line, warn
from meshtwin.runtime.store import Devices, Store
from meshtwin.spec import (
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    MeshCoordinate,
    MeshShape,
    Placement,
    Refusal,
    Shape,
    StorageType,
    TensorSpec,
    Tile,
    public,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, TILE_BYTES, TILE_SIZE
from meshtwin.spec.value import flag, shown


class TensorTopology:
    """How a tensor is labelled as spread over its mesh."""

    def __init__(self, tensor: Tensor) -> None:
        self._topology, self._devices = tensor.topology, tensor.devices
        self._mesh_shape = mesh_shape_of(tensor) or MeshShape(1, 1)

    def placements(self) -> list[Placement]:
        """For each axis of the distribution, the dim that it splits, or that it replicates."""
        return list(self._topology.placements)

    def mesh_coords(self) -> list[MeshCoordinate]:
        """The devices that have a part."""
        return [MeshCoordinate(divmod(each, self._mesh_shape[1])) for each in self._devices]

    def distribution_shape(self) -> MeshShape:
        """The grid of devices that the placements refer to, which need not be the mesh's shape."""
        return self._topology.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorTopology) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"TensorTopology({self.distribution_shape()}, {self.placements()})"


class Tensor(AttachedMethods):
    """One part for each of some devices, on a mesh or on the host. Shapes are those of one part.

    `from_torch` makes one. So does `Tensor(...)`, from a PyTorch tensor, or from a flat list, a shape, a dtype and a
    layout. The properties and methods are TTNN's; `mesh`, `buffer`, `store`, `topology` and `devices` are internal.
    """

    __slots__ = ("__weakref__", "_spec", "buffer", "devices", "mesh", "topology")
    _spec: TensorSpec
    mesh: MeshDevice | None
    buffer: Buffer
    topology: MeshTopology
    devices: Devices

    @property
    def store(self) -> Store:
        """Internal: the packed values."""
        buffer = self.buffer
        return buffer.store if buffer.cuts is None else buffer.cuts[cut_of(self._spec)]

    @property
    def spec(self) -> public.TensorSpec:
        """The shape, dtype, layout, memory config and tile together."""
        return public.public(self._spec)

    @property
    def shape(self) -> Shape:
        """That of one device's part, without padding."""
        return public.public(self._spec).shape

    @property
    def padded_shape(self) -> Shape:
        """That of one device's part, in whole tiles, or for rows in shards, whole shards."""
        return public.public(self._spec).padded_shape

    @property
    def dtype(self) -> DataType:
        """The format of its values."""
        return self._spec.dtype

    @property
    def layout(self) -> Layout:
        """Whether it is stored in tiles or in rows."""
        return self._spec.layout

    @property
    def tile(self) -> Tile:
        """The shape of its tiles."""
        return self._spec.tile

    def get_dtype(self) -> DataType:
        """The same as `dtype`."""
        return self._spec.dtype

    def get_layout(self) -> Layout:
        """The same as `layout`."""
        return self._spec.layout

    def get_tile(self) -> Tile:
        """The same as `tile`."""
        return self._spec.tile

    def memory_config(self) -> MemoryConfig:
        """Where on each chip it lies, or for a host tensor, would lie."""
        return self._spec.memory_config

    def is_sharded(self) -> bool:
        """Whether it lies on a mesh in shards, and not interleaved."""
        return self.mesh is not None and self._spec.memory_config.is_sharded()

    def logical_volume(self) -> int:
        """The elements of one part, without padding."""
        return math.prod(self._spec.shape)

    def volume(self) -> int:
        """The elements of one part, with padding."""
        return math.prod(self.padded_shape)

    def element_size(self) -> int:
        """The bytes of one element. Block floats count as 1."""
        return 1 if self.dtype in BLOCK_FLOATS else TILE_BYTES[self.dtype] // TILE_SIZE**2

    def device(self) -> MeshDevice | None:
        """Its mesh, or None on the host."""
        return self.mesh

    def storage_type(self) -> StorageType:
        """Whether it is on a mesh or on the host."""
        return StorageType.HOST if self.mesh is None else StorageType.DEVICE

    def tensor_topology(self) -> TensorTopology:
        """How it is labelled as spread over its mesh."""
        return TensorTopology(self)

    def device_coords(self) -> list[MeshCoordinate]:
        """The devices that have a part."""
        return TensorTopology(self).mesh_coords()

    def is_allocated(self) -> bool:
        """False once it has been deallocated, or its mesh closed."""
        return self.buffer.freed_at is None and not (self.mesh is not None and self.mesh.closed)

    def buffer_address(self) -> int:
        """Where it starts in each bank of its L1 or DRAM."""
        if allocated("the tensor", self).mesh is None:
            raise Refusal("a host tensor has no address; move it to a mesh with to_device")
        return self.buffer.address

    def deallocate(self, force: bool = False) -> None:
        """Free the device memory. Without `force`, only if no other tensor is a view of it. Host tensors stay."""
        buffer = self.buffer
        if not flag("force", force) and buffer.views and len(buffer.views) > 1:
            return
        if self.mesh is not None:
            buffer.free(user_line())


def new_tensor(
    spec: TensorSpec, mesh: MeshDevice | None, buffer: Buffer, topology: MeshTopology, devices: Devices
) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor._spec, tensor.mesh, tensor.buffer, tensor.topology, tensor.devices = spec, mesh, buffer, topology, devices
    return tensor


def view(of: Tensor, spec: TensorSpec, devices: Devices) -> Tensor:
    """Another tensor on the same buffer, which sees its later writes and its deallocation."""
    buffer = of.buffer
    if (height := cut_of(spec)) != (old_height := cut_of(of._spec)):
        store = of.store
        cuts = buffer.cuts = buffer.cuts or {old_height: store}
        if height not in cuts:
            cuts[height] = store.peer(old_height, Geometry.of(spec.shape, store.geometry.format), height)
        if of.mesh is None or of.mesh.capture is None:
            cuts[height].bring(current_backend())  # so that a warning names this line
    tensor = new_tensor(spec, of.mesh, buffer, of.topology, devices)
    buffer.views = joined(buffer.views, of, tensor)
    return tensor


def mesh_shape_of(tensor: Tensor) -> MeshShape | None:
    """A tensor on a mesh follows it when it is reshaped."""
    return tensor.buffer.mesh_shape if tensor.mesh is None else tensor.mesh.shape


def not_a_tensor(name: str, value: object) -> TypeError:
    remedy = "; convert it with from_torch" if type(value).__name__ in ("Tensor", "Parameter", "ndarray") else ""
    return TypeError(f"{name} must be a meshtwin Tensor, not {shown(value)}{remedy}")


def on_the_host(name: str) -> Refusal:
    return Refusal(f"{name} is on the host; move it with to_device, or pass device= to from_torch")


def allocated(name: str, tensor: object) -> Tensor:
    """The argument, if it is a tensor whose memory is still there."""
    if not isinstance(tensor, Tensor):
        raise not_a_tensor(name, tensor)
    buffer = tensor.buffer
    if buffer.freed_at is not None:
        raise Refusal(
            f"{name} {list(tensor.shape)} was deallocated at {buffer.freed_at}, itself or through a tensor that "
            "shares its buffer; deallocate it after its last use"
        )
    if tensor.mesh is not None and tensor.mesh.closed:
        raise Refusal(
            f"{name} {list(tensor.shape)} was on {tensor.mesh}, which has been closed; read it before closing"
        )
    return tensor


def readable(name: str, tensor: object) -> Tensor:
    """The argument, if it is a tensor that an op may read."""
    checked = allocated(name, tensor)
    if checked.buffer.spoiled is not None and not (checked.mesh and checked.mesh.capture):  # a replay checks that
        warn(f"{name} {list(checked.shape)} {checked.buffer.spoiled}", HazardWarning)
    return checked


def on_device(name: str, tensor: object) -> MeshDevice:
    """The mesh of an op's operand."""
    mesh = readable(name, tensor).mesh
    if mesh is None:
        raise on_the_host(name)
    return mesh
