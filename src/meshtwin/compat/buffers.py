"""The tensors that a mesh's memories hold now: `ttnn._ttnn.reports`, and freeing them all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.source import user_line
from meshtwin.spec import BufferType, Layout, TensorMemoryLayout, TensorSpec
from meshtwin.spec.dtypes import TILE_BYTES, TILE_SIZE, ceil_div

Meshes = MeshDevice | Sequence[MeshDevice]


class BufferInfo(NamedTuple):
    """One tensor's memory."""

    device_id: int
    address: int
    max_size_per_bank: int
    buffer_type: BufferType
    buffer_layout: TensorMemoryLayout


class BufferPageInfo(NamedTuple):
    """A tile or a row of the tensor at `address`. TTNN also tells its bank and core, which are not modelled."""

    device_id: int
    address: int
    page_index: int
    page_size: int
    buffer_type: BufferType


def get_buffers(device: Meshes) -> list[BufferInfo]:
    """Every tensor in L1 and DRAM. Sizes include the alignment."""
    return [info for info, _ in _tensors(device)]


def get_buffer_pages(device: Meshes) -> list[BufferPageInfo]:
    """The pages of every tensor in L1."""
    found = []
    for info, spec in _tensors(device):
        if info.buffer_type is not BufferType.DRAM:
            count, size = pages(spec)
            found += [BufferPageInfo(info.device_id, info.address, at, size, info.buffer_type) for at in range(count)]
    return found


def DeallocateBuffers(device: MeshDevice) -> None:
    """Free every tensor on a mesh. TTNN lets them be used afterwards, with whatever lies there; we refuse that."""
    for memory in open_mesh("device", device).memories.values():
        for each in memory.owners():
            if isinstance(each, Buffer):
                each.free(user_line())


def pages(spec: TensorSpec) -> tuple[int, int]:
    """How many a tensor has, and the bytes of each."""
    if spec.layout is Layout.TILE:
        return math.prod(spec.padded_shape) // math.prod(spec.tile.tile_shape), spec.tile.get_tile_size(spec.dtype)
    *leading, width = spec.padded_shape
    step = shards.shape[1] if (shards := spec.memory_config.shard_spec) else max(width, 1)
    return math.prod(leading) * ceil_div(width, step), step * TILE_BYTES[spec.dtype] // TILE_SIZE**2


def _tensors(meshes: Meshes) -> Iterator[tuple[BufferInfo, TensorSpec]]:
    for mesh in meshes if isinstance(meshes, list | tuple) else [meshes]:
        mesh = open_mesh("device", mesh)
        for kind, memory in mesh.memories.items():
            for address, (size, held, _) in memory.held().items():
                if isinstance(held, TensorSpec):
                    yield BufferInfo(mesh.id(), address, size, kind, held.memory_config.memory_layout), held
