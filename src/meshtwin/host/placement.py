"""Mappers, which split a host tensor over a mesh, and composers, which join it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from meshtwin.rules.placement import distribution
from meshtwin.runtime.mesh import MeshDevice, open_mesh, rows_and_columns
from meshtwin.runtime.tensor import Tensor, allocated, view
from meshtwin.spec import MeshComposerConfig, MeshMapperConfig, MeshShape, PlacementReplicate, PlacementShard
from meshtwin.spec.placement import placement_of
from meshtwin.spec.value import instance, items


@dataclass(frozen=True)
class TensorToMesh:
    """A mapper, from `create_mesh_mapper` or its shorthands."""

    config: MeshMapperConfig
    mesh_shape: MeshShape


@dataclass(frozen=True)
class MeshToTensor:
    """A composer, from `create_mesh_composer` or its shorthands."""

    config: MeshComposerConfig
    mesh_shape: MeshShape


Placer = TypeVar("Placer", TensorToMesh, MeshToTensor)


def create_mesh_mapper(
    mesh_device: MeshDevice | MeshShape | None = None,
    config: MeshMapperConfig | None = None,
    *,
    mesh_shape: MeshShape | None = None,
) -> TensorToMesh:
    """A mapper that splits or replicates a tensor along each axis of a mesh.

    Args:
        mesh_device: The mesh, or only its shape.
        config: A placement for each axis.
        mesh_shape: In place of `mesh_device`.

    Returns:
        A `mesh_mapper` for `from_torch` or `as_tensor`.

    Example:
        >>> config = ttnn.MeshMapperConfig([ttnn.PlacementReplicate(), ttnn.PlacementShard(-1)])
        >>> ttnn.from_torch(torch.ones(4, 16), mesh_mapper=ttnn.create_mesh_mapper(mesh, config)).shape
        Shape([4, 2])
    """
    mesh = mesh_shape if mesh_device is None else mesh_device
    shape = (
        rows_and_columns("mesh_shape", mesh) if isinstance(mesh, MeshShape) else open_mesh("mesh_device", mesh).shape
    )
    return _checked(TensorToMesh(instance("config", config, MeshMapperConfig), shape))


def create_mesh_composer(mesh_device: MeshDevice, config: MeshComposerConfig) -> MeshToTensor:
    """A composer that joins the parts along each axis of a mesh.

    Args:
        mesh_device: The mesh.
        config: For each axis, the dim along which its parts are joined.

    Returns:
        A `mesh_composer` for `to_torch`.

    Example:
        >>> composer = ttnn.create_mesh_composer(mesh, ttnn.MeshComposerConfig([0, 1]))
        >>> ttnn.to_torch(ttnn.from_torch(torch.ones(4, 2), device=mesh), mesh_composer=composer).shape
        torch.Size([4, 16])
    """
    shape = open_mesh("mesh_device", mesh_device).shape
    return _checked(MeshToTensor(instance("config", config, MeshComposerConfig), shape))


@lru_cache(maxsize=1024)
def _checked(placer: Placer) -> Placer:
    """Equal ones come back as one object, which later caches then find by identity."""
    distribution(placer.config, placer.mesh_shape)
    return placer


def ReplicateTensorToMesh(mesh_device: MeshDevice) -> TensorToMesh:
    """A mapper that gives every device the whole tensor.

    Args:
        mesh_device: The mesh.

    Returns:
        A `mesh_mapper` for `from_torch` or `as_tensor`.

    Example:
        >>> x = ttnn.from_torch(torch.ones(4, 16), device=mesh, mesh_mapper=ttnn.ReplicateTensorToMesh(mesh))
        >>> x.shape, len(ttnn.get_device_tensors(x))
        (Shape([4, 16]), 8)
    """
    return create_mesh_mapper(mesh_device, MeshMapperConfig([PlacementReplicate()], _flat(mesh_device)))


def ShardTensorToMesh(mesh_device: MeshDevice, dim: int) -> TensorToMesh:
    """A mapper that splits one dim over all devices, row by row.

    Args:
        mesh_device: The mesh.
        dim: It must split into equal parts.

    Returns:
        A `mesh_mapper` for `from_torch` or `as_tensor`.

    Example:
        >>> ttnn.from_torch(torch.ones(4, 16), device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, -1)).shape
        Shape([4, 2])
    """
    return create_mesh_mapper(mesh_device, MeshMapperConfig([PlacementShard(dim)], _flat(mesh_device)))


def ShardTensor2dMesh(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Sequence[int | None]) -> TensorToMesh:
    """A mapper that splits one dim over a mesh's rows, and another over its columns.

    Args:
        mesh_device: The mesh.
        mesh_shape: Its rows and columns.
        dims: The dim that each axis splits, or None where it replicates.

    Returns:
        A `mesh_mapper` for `from_torch` or `as_tensor`.

    Example:
        >>> mapper = ttnn.ShardTensor2dMesh(mesh, (1, 8), (None, 0))
        >>> ttnn.from_torch(torch.ones(16, 4), device=mesh, mesh_mapper=mapper).shape
        Shape([2, 4])
    """
    placements = [placement_of(dim) for dim in items("dims", dims)[:2]]  # TTNN ignores any others
    return create_mesh_mapper(mesh_device, MeshMapperConfig(placements, MeshShape(mesh_shape)))


def ConcatMeshToTensor(mesh_device: MeshDevice, dim: int) -> MeshToTensor:
    """A composer that joins all devices' parts along one dim, row by row. Replicas are joined too.

    Args:
        mesh_device: The mesh.
        dim: The dim that grows.

    Returns:
        A `mesh_composer` for `to_torch`.

    Example:
        >>> x = ttnn.from_torch(torch.ones(1, 4), device=mesh)
        >>> ttnn.to_torch(x, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)).shape
        torch.Size([8, 4])
    """
    return create_mesh_composer(mesh_device, MeshComposerConfig([dim], _flat(mesh_device)))


def ConcatMesh2dToTensor(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Sequence[int]) -> MeshToTensor:
    """A composer that joins a mesh's rows along one dim, and its columns along another.

    Args:
        mesh_device: The mesh.
        mesh_shape: Its rows and columns.
        dims: The dim that grows along each axis. They must differ.

    Returns:
        A `mesh_composer` for `to_torch`.

    Example:
        >>> x = ttnn.from_torch(torch.ones(2, 4), device=mesh)
        >>> ttnn.to_torch(x, mesh_composer=ttnn.ConcatMesh2dToTensor(mesh, (1, 8), (0, 1))).shape
        torch.Size([2, 32])
    """
    return create_mesh_composer(mesh_device, MeshComposerConfig(items("dims", dims), MeshShape(mesh_shape)))


def get_device_tensors(tensor: Tensor) -> list[Tensor]:
    """A view of each device's part."""
    return [view(tensor, tensor._spec, (device,)) for device in allocated("tensor", tensor).devices]


def _flat(mesh_device: MeshDevice) -> MeshShape:
    return MeshShape(open_mesh("mesh_device", mesh_device).get_num_devices())
