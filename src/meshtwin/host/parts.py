"""Tensors that are put together from devices' parts, or that are split and joined without PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.host.download import to_torch
from meshtwin.host.placement import MeshToTensor, TensorToMesh, create_mesh_mapper
from meshtwin.host.upload import from_torch, to_device
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import as_one_call
from meshtwin.runtime.tensor import Tensor, allocated, on_device, view
from meshtwin.spec import MeshMapperConfig, MeshShape, PlacementShard, Refusal
from meshtwin.spec.value import instance, items


def combine_device_tensors(*, tensors: Sequence[Tensor]) -> Tensor:
    """One view of some of a tensor's parts, from `get_device_tensors`."""
    first, *others = parts = _alike(tensors)
    on_device("tensors[0]", first)
    if any(each.buffer is not first.buffer for each in others):
        raise Refusal("tensors are not all parts of one tensor; bring them to the host, and use from_host_shards")
    devices = sorted(device for each in parts for device in each.devices)
    if len(set(devices)) < len(devices):
        raise Refusal(f"tensors are on devices {devices}; give each device's part once")
    result = view(first, first._spec, tuple(devices))
    result.topology = MeshTopology(MeshShape(len(parts)), (PlacementShard(0),))
    return result


@as_one_call
def from_host_shards(tensors: Sequence[Tensor], mesh_shape: MeshShape) -> Tensor:
    """A host tensor with one of these for each device, row by row."""
    parts, count = _alike(tensors), instance("mesh_shape", mesh_shape, MeshShape).mesh_size()
    if len(parts) != count:
        raise Refusal(f"tensors has {len(parts)} entries, but mesh_shape {list(mesh_shape)} has {count} devices")
    if any(each.mesh is not None for each in parts):
        raise Refusal("tensors must all be on the host; use from_device, or combine_device_tensors")
    config = MeshMapperConfig([PlacementShard(0)], MeshShape(count))
    mapper = create_mesh_mapper(mesh_shape if mesh_shape.dims() > 1 else MeshShape(1, count), config)
    return _like(parts[0], torch.cat([torch.atleast_1d(to_torch(each)) for each in parts]), mapper)


@as_one_call
def distribute_tensor(tensor: Tensor, mapper: TensorToMesh, mesh_device: MeshDevice | None = None) -> Tensor:
    """Split a host tensor, and with `mesh_device`, put it there."""
    if allocated("tensor", tensor).mesh is not None:
        raise Refusal("tensor is on a mesh already; distribute_tensor takes a host tensor, such as from_device gives")
    result = _like(tensor, to_torch(tensor), instance("mapper", mapper, TensorToMesh))
    return result if mesh_device is None else to_device(result, mesh_device)


@as_one_call
def aggregate_tensor(tensor: Tensor, composer: MeshToTensor) -> Tensor:
    """The parts, joined in one host tensor."""
    return _like(tensor, to_torch(tensor, mesh_composer=instance("composer", composer, MeshToTensor)))


def _alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = [allocated(f"tensors[{index}]", each) for index, each in enumerate(items("tensors", tensors))]
    if not parts:
        raise Refusal("tensors is empty; give at least one")
    for index, each in enumerate(parts):
        if each._spec != parts[0]._spec:
            raise Refusal(f"tensors[{index}] is {each._spec} and tensors[0] is {parts[0]._spec}; give them one spec")
    return parts


def _like(model: Tensor, values: torch.Tensor, mapper: TensorToMesh | None = None) -> Tensor:
    memory = model.memory_config() if model.memory_config().interleaved else None
    return from_torch(
        values, model.dtype, layout=model.layout, tile=model.tile, memory_config=memory, mesh_mapper=mapper
    )
