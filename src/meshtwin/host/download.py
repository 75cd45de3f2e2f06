"""From a mesh to the host, and from there to PyTorch."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch

from meshtwin import fabric
from meshtwin.backends.formats import Packed, as_torch
from meshtwin.backends.protocol import Indices
from meshtwin.host.placement import MeshToTensor
from meshtwin.ops._define import arguments
from meshtwin.rules import placement
from meshtwin.runtime import dry, exchange, observers, results
from meshtwin.runtime.commands import report_findings
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.store import Devices, Slots
from meshtwin.runtime.tensor import Tensor, readable
from meshtwin.runtime.transfers import between_traces, name_among_ranks, read_back, transfer
from meshtwin.spec import QueueId, Refusal, Shape
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import flag, instance, optional


@on_a_queue
def to_torch(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    *,
    torch_rank: int | None = None,
    mesh_composer: MeshToTensor | None = None,
    device: MeshDevice | None = None,
    cq_id: QueueId | int | None = None,
) -> torch.Tensor:
    """The values, exactly and without padding. Block floats come as float32.

    Args:
        tensor: On a mesh or on the host.
        dtype: A PyTorch dtype to convert the values to.
        torch_rank: Adds or drops leading dims of size 1.
        mesh_composer: Joins the parts. A tensor on several devices needs one.

    Returns:
        A new PyTorch tensor.

    Example:
        >>> x = ttnn.from_torch(torch.arange(8.0), device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
        >>> ttnn.to_torch(x, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0))
        tensor([0., 1., 2., 3., 4., 5., 6., 7.])
    """
    mesh = readable("tensor", tensor).mesh
    optional("dtype", dtype, torch.dtype)
    optional("device", device, MeshDevice)
    arguments.queue("cq_id", cq_id, mesh)
    join = _join(tensor, optional("mesh_composer", mesh_composer, MeshToTensor))
    shape = join.shape if torch_rank is None else Shape(join.shape).to_rank(torch_rank)
    if mesh is not None:
        between_traces("to_torch", mesh)
        read_back(mesh, tensor)
    spec, store = tensor._spec, tensor.store
    format = store.geometry.format
    kind = torch.float32 if spec.dtype in BLOCK_FLOATS else format.dense
    with transfer("to_torch", mesh, tensor):
        if dry.is_dry_run():
            return dry.zeros(tuple(shape), dtype or arguments.TORCH_INTEGERS.get(spec.dtype, kind)).to(
                tensor.buffer.home
            )
        backend, (data, slots) = current_backend(), whole(tensor, join.devices)
        size = len(join.devices), store.geometry.rows, spec.shape[-1] if spec.shape else 1
        backend.decode(
            read := torch.empty(size, dtype=kind, device=backend.device), data, format, _picks(slots, join.devices)
        )
    report_findings()
    joined = _joined(read, spec.shape, join.cuts).contiguous().view(tuple(shape))
    if spec.dtype in arguments.TORCH_INTEGERS:
        joined = joined.to(arguments.TORCH_INTEGERS[spec.dtype])
    result = joined.to(tensor.buffer.home, dtype)
    for observer in observers.active:
        observer._downloaded(tensor, mesh_composer, result)
    return result


def whole(tensor: Tensor, devices: Devices) -> tuple[Packed, Slots]:
    """An array and slots that hold these devices' parts, fetched from the ranks that own them."""
    store = tensor.store
    store.bring(current_backend())
    if store.owners is None or fabric.current().size == 1:
        return store.data, store.slots
    return exchange.whole(name_among_ranks(tensor), as_torch(store.data), store.slots, devices, store.owners)


@on_a_queue
def from_device(tensor: Tensor, blocking: bool = True, *, queue_id: QueueId | int | None = None) -> Tensor:
    """A host tensor with every device's part."""
    mesh, buffer = readable("tensor", tensor).mesh, tensor.buffer
    flag("blocking", blocking)
    arguments.queue("queue_id", queue_id, mesh)
    if mesh is None:
        return tensor
    between_traces("from_device", mesh)
    if blocking:
        read_back(mesh, tensor)
    alone = mesh.fabric.size == len(mesh.devices) == 1  # then it suits any mesh
    where = (None, None) if alone else (mesh.shape, buffer.store.owners)
    result = results.on_host(tensor._spec, tensor.topology, tensor.devices, *where)
    result.buffer.home = buffer.home
    with transfer("from_device", mesh, tensor):
        (store := tensor.store).bring(backend := current_backend())
        result.store.assign(backend, store, store.slots)
    for observer in observers.active:
        observer._copied(tensor, result, tensor.devices)
    return result


def is_tensor_storage_on_device(tensor: Tensor) -> bool:
    """Whether the tensor is on a mesh, and not on the host."""
    return instance("tensor", tensor, Tensor).mesh is not None


def joined_like(tensor: Tensor, composer: MeshToTensor | None, parts: dict[int, torch.Tensor]) -> torch.Tensor:
    """Other values for each of a tensor's devices, joined as `to_torch` joins its own."""
    join = _join(tensor, composer)
    stacked = torch.stack([parts[device] for device in join.devices])
    return _joined(stacked, tensor._spec.shape, join.cuts).reshape(tuple(join.shape))


def _join(tensor: Tensor, composer: MeshToTensor | None) -> placement.Join:
    if composer is not None:
        return placement.join(tensor._spec.shape, tensor.devices, composer.config, composer.mesh_shape)
    if len(tensor.devices) > 1:
        raise Refusal(
            f"tensor has a part on each of {len(tensor.devices)} devices; join them with mesh_composer=, "
            "or read one of get_device_tensors(tensor)"
        )
    return placement.Join(tensor._spec.shape, (), tensor.devices)


@lru_cache(maxsize=4096)
def _picks(slots: Slots, devices: Devices) -> Indices:
    return np.array([slots[device] for device in devices], dtype=np.int32)


def _joined(parts: torch.Tensor, shape: Sizes, cuts: tuple[tuple[int, int], ...]) -> torch.Tensor:
    """The parts with each of the composer's axes just ahead of the dim that it joins."""
    places = [(dim, 0) for dim, _ in cuts] + [(dim, 1) for dim in range(len(shape))]
    order = sorted(range(len(places)), key=places.__getitem__)
    return parts.view([count for _, count in cuts] + list(shape)).permute(order)
