"""An address range that lasts until it is freed or forgotten."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    import weakref

    from meshtwin.runtime.allocator import Allocator
    from meshtwin.runtime.mesh import MeshDevice
    from meshtwin.runtime.source import Line
    from meshtwin.runtime.store import Store
    from meshtwin.runtime.tensor import Tensor
    from meshtwin.spec import MeshShape

HOST = torch.device("cpu")


class Buffer:
    """A tensor's values and their place, shared by its views. On the host there is no mesh and no address."""

    __slots__ = (
        "__weakref__",
        "address",
        "freed_at",
        "home",
        "memory",
        "mesh",
        "mesh_shape",
        "number",
        "size",
        "spoiled",
        "store",
        "views",
        "watch",
    )

    def __init__(
        self,
        store: Store,
        mesh: MeshDevice | None,
        mesh_shape: MeshShape | None,
        memory: Allocator | None = None,
        address: int = 0,
        size: int = 0,
    ) -> None:
        self.memory, self.address, self.size = memory, address, size
        self.store, self.mesh = store, mesh
        self.number = 0 if mesh is None else next(mesh.buffer_numbers)  # by which ranks tell tensors apart
        self.mesh_shape = mesh_shape  # None for a host tensor that belongs to no device in particular
        self.home = HOST  # where to_torch puts the values: where the first operand's came from
        self.freed_at: Line | None = None
        self.views: list[weakref.ref[Tensor]] | None = None  # every tensor on this buffer, once there are two
        self.watch: Any = None  # the hazard tracker's
        self.spoiled: str | None = None  # why hardware would hold other values here

    def free(self, line: Line) -> None:
        if self.freed_at is None:
            self.freed_at = line
            self.__del__()
            del self.store

    def __del__(self) -> None:
        if self.memory is not None:
            self.memory.release(self.address, self.size)
            self.memory = None
