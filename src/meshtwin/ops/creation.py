"""New tensors, and the end of old ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops import arguments
from meshtwin.ops.upload import check_mesh, conversion, convert, copy_host_to_device_tensor
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.placement import replicated
from meshtwin.runtime import results
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.store import replicas
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Layout, MemoryConfig, Refusal, Shape, TensorSpec
from meshtwin.spec.value import instance, optional


def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    optional_tensor: Tensor | None = None,
) -> Tensor:
    """`fill_value` everywhere, in bfloat16 unless told otherwise. It is rounded as `from_torch` rounds."""
    value = torch.tensor(arguments.number("fill_value", fill_value), dtype=torch.float64)
    arguments.output_options(dtype, memory_config)
    optional("layout", layout, Layout)
    into = optional_tensor
    if into is not None:
        if (mesh := allocated("optional_tensor", into).mesh) is None:
            raise Refusal("optional_tensor is on the host; move it with to_device, or leave it out")
        check_mesh("optional_tensor", into, mesh if device is None else open_mesh("device", device), ())
        dtype, memory_config = requested("optional_tensor", into.spec, dtype, memory_config)
        check_destination(
            "optional_tensor", into.spec, TensorSpec(shape, into.dtype, layout or into.layout, memory_config)
        )
        layout, device = into.layout, None
    dtype = dtype or DataType.BFLOAT16
    # The limits come first, so that no absurd size reaches torch.
    shape = TensorSpec(shape, dtype, Layout.TILE).shape
    source = (value if dtype in arguments.TORCH_INTEGERS else value.float()).expand(tuple(shape))
    result = convert(source, conversion(source, dtype, layout, device, memory_config, None), device)
    if into is None:
        return result
    copy_host_to_device_tensor(result, into)
    return into


def zeros(
    shape: Sequence[int],
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    return full(shape, 0, dtype, layout, device, memory_config)


def ones(
    shape: Sequence[int],
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    return full(shape, 1, dtype, layout, device, memory_config)


def empty(
    shape: Sequence[int],
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.ROW_MAJOR,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = DRAM_MEMORY_CONFIG,
) -> Tensor:
    """Room on a mesh. Here it holds zeros; on hardware, whatever was there."""
    return _allocate(TensorSpec(Shape(shape), dtype, layout, memory_config=memory_config), open_mesh("device", device))


def allocate_tensor_on_device(*given: Any, **named: Any) -> Tensor:
    """`empty`, from `(tensor_spec, mesh_device)` or `(shape, dtype, layout, mesh_device, memory_config=None)`."""

    def from_spec(tensor_spec: TensorSpec, mesh_device: MeshDevice) -> Tensor:
        return _allocate(instance("tensor_spec", tensor_spec, TensorSpec), open_mesh("mesh_device", mesh_device))

    def from_shape(
        shape: Shape,
        dtype: DataType,
        layout: Layout,
        mesh_device: MeshDevice,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        return from_spec(TensorSpec(shape, dtype, layout, memory_config=memory_config), mesh_device)

    return arguments.overloaded("allocate_tensor_on_device", (from_spec, from_shape), given, named)


def _allocate(spec: TensorSpec, mesh: MeshDevice) -> Tensor:
    result = results.on_mesh(spec, replicated(len(mesh.devices)), mesh.devices, mesh)
    result.buffer.store.clear(current_backend(), replicas(mesh.devices, mesh.owners, mesh.fabric.rank))
    return result


def deallocate(tensor: Tensor, force: bool = True) -> None:
    """Free a tensor's memory on its mesh, and with `force`, that of its views too."""
    instance("tensor", tensor, Tensor).deallocate(force)
