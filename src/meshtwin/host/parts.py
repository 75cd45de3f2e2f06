"""Tensors that are put together from devices' parts, or that are split and joined without PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin import fabric
from meshtwin.backends.formats import Packed, as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.host.download import to_torch, whole
from meshtwin.host.files import padding_of
from meshtwin.host.placement import MeshToTensor, TensorToMesh
from meshtwin.host.upload import from_torch, to_device
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime import observers, results
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import as_one_call
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.tensor import Tensor, allocated, on_device, view
from meshtwin.spec import MeshShape, PlacementShard, Refusal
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


def from_host_shards(tensors: Sequence[Tensor], mesh_shape: MeshShape) -> Tensor:
    """A host tensor with one of these for each device, row by row. They keep their spec and their padding."""
    parts, count = _alike(tensors), instance("mesh_shape", mesh_shape, MeshShape).mesh_size()
    if len(parts) != count:
        raise Refusal(f"tensors has {len(parts)} entries, but mesh_shape {list(mesh_shape)} has {count} devices")
    if any(each.mesh is not None for each in parts):
        raise Refusal("tensors must all be on the host; use from_device, or combine_device_tensors")
    if any(len(each.devices) > 1 for each in parts):
        raise Refusal("tensors must each have one part; take them apart with get_device_tensors")
    # One part suits any mesh, as a tensor that was never split does.
    where = None if count == 1 else mesh_shape if mesh_shape.dims() == 2 else MeshShape(1, count)
    owners = None if where is None else fabric.owners(where[0], where[1], fabric.current().size)
    devices, topology = tuple(range(count)), MeshTopology(MeshShape(count), (PlacementShard(0),))
    result = results.on_host(parts[0]._spec, topology, devices, where, owners)
    own = [each for each in devices if owners is None or owners[each] == fabric.current().rank]
    slots = tuple(own.index(each) if each in own else NONE for each in devices)
    if is_dry_run():
        result.store.go_blank(slots)
    else:
        rows, paddings = zip(*map(_packed, parts), strict=True)
        result.store.take(torch.cat(rows)[own], slots, _stacked(paddings, own))
    result.buffer.home = parts[0].buffer.home
    for observer in observers.active:
        observer._stacked(parts, result)
    return result


def _packed(part: Tensor) -> tuple[torch.Tensor, Packed | None]:
    """The one slot of a part, and of its padding rows."""
    data, slots = whole(part, part.devices)
    picks = [slots[part.devices[0]]]
    return as_torch(data[picks]), padding_of(part, picks)


def _stacked(paddings: Sequence[Packed | None], picks: list[int]) -> Packed | None:
    if any(each is None for each in paddings):
        return None
    if (stored := next((each for each in paddings if each is not ZEROS), None)) is None:
        return ZEROS
    return torch.cat([torch.zeros_like(as_torch(stored)) if each is ZEROS else as_torch(each) for each in paddings])[
        picks
    ]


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
    memory = model.memory_config()
    return from_torch(
        values, model.dtype, layout=model.layout, tile=model.tile, memory_config=memory, mesh_mapper=mapper
    )
