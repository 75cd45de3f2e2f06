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
    mesh = mesh_shape if mesh_device is None else mesh_device
    shape = (
        rows_and_columns("mesh_shape", mesh) if isinstance(mesh, MeshShape) else open_mesh("mesh_device", mesh).shape
    )
    return _checked(TensorToMesh(instance("config", config, MeshMapperConfig), shape))


def create_mesh_composer(mesh_device: MeshDevice, config: MeshComposerConfig) -> MeshToTensor:
    shape = open_mesh("mesh_device", mesh_device).shape
    return _checked(MeshToTensor(instance("config", config, MeshComposerConfig), shape))


@lru_cache(maxsize=1024)
def _checked(placer: Placer) -> Placer:
    """Equal ones come back as one object, which later caches then find by identity."""
    distribution(placer.config, placer.mesh_shape)
    return placer


def ReplicateTensorToMesh(mesh_device: MeshDevice) -> TensorToMesh:
    return create_mesh_mapper(mesh_device, MeshMapperConfig([PlacementReplicate()], _flat(mesh_device)))


def ShardTensorToMesh(mesh_device: MeshDevice, dim: int) -> TensorToMesh:
    return create_mesh_mapper(mesh_device, MeshMapperConfig([PlacementShard(dim)], _flat(mesh_device)))


def ShardTensor2dMesh(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Sequence[int | None]) -> TensorToMesh:
    placements = [placement_of(dim) for dim in items("dims", dims)]
    return create_mesh_mapper(mesh_device, MeshMapperConfig(placements, MeshShape(mesh_shape)))


def ConcatMeshToTensor(mesh_device: MeshDevice, dim: int) -> MeshToTensor:
    return create_mesh_composer(mesh_device, MeshComposerConfig([dim], _flat(mesh_device)))


def ConcatMesh2dToTensor(mesh_device: MeshDevice, mesh_shape: Sequence[int], dims: Sequence[int]) -> MeshToTensor:
    return create_mesh_composer(mesh_device, MeshComposerConfig(items("dims", dims), MeshShape(mesh_shape)))


def get_device_tensors(tensor: Tensor) -> list[Tensor]:
    """A view of each device's part."""
    return [view(tensor, tensor._spec, (device,)) for device in allocated("tensor", tensor).devices]


def _flat(mesh_device: MeshDevice) -> MeshShape:
    return MeshShape(open_mesh("mesh_device", mesh_device).get_num_devices())
