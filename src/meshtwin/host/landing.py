"""Host tensors that are made once, and read into again and again."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.host.download import from_device
from meshtwin.host.upload import check_destination, from_torch
from meshtwin.ops._define import arguments
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import DataType, Layout, MemoryConfig, QueueId, Refusal, Shape
from meshtwin.spec.public import TensorSpec
from meshtwin.spec.value import instance


def allocate_tensor_on_host(*args: Any, **kwargs: Any) -> Tensor:
    """Zeros for `copy_device_to_host_tensor` to overwrite. It takes the arguments of `allocate_tensor_on_device`."""

    def from_spec(tensor_spec: TensorSpec, mesh_device: MeshDevice) -> Tensor:
        spec = instance("tensor_spec", tensor_spec, TensorSpec)
        open_mesh("mesh_device", mesh_device)
        return from_torch(torch.zeros(tuple(spec.shape)), spec=spec)

    def from_shape(
        shape: Shape,
        dtype: DataType,
        layout: Layout,
        mesh_device: MeshDevice,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        return from_spec(TensorSpec(shape, dtype, layout, memory_config=memory_config), mesh_device)

    return arguments.overloaded("allocate_tensor_on_host", (from_spec, from_shape), args, kwargs)


def copy_device_to_host_tensor(
    device_tensor: Tensor, host_tensor: Tensor, blocking: bool = True, cq_id: QueueId | int | None = None
) -> None:
    """`from_device`, into a host tensor of the same shape, dtype and layout."""
    if instance("device_tensor", device_tensor, Tensor).mesh is None:
        raise Refusal("device_tensor is on the host; give the tensor on the mesh first")
    if instance("host_tensor", host_tensor, Tensor).mesh is not None:
        raise Refusal("host_tensor is on a mesh; make it with allocate_tensor_on_host")
    wanted = device_tensor._spec.replace(memory_config=host_tensor.memory_config())
    check_destination("host_tensor", host_tensor._spec, wanted)
    read = from_device(device_tensor, blocking, queue_id=cq_id)
    host_tensor._spec, host_tensor.buffer = read._spec, read.buffer
    host_tensor.topology, host_tensor.devices = read.topology, read.devices
