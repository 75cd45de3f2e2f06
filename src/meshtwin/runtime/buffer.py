"""An address range that lasts until it is freed or forgotten."""

from __future__ import annotations

from meshtwin.backends.protocol import HOST
from meshtwin.runtime.alive import Alive
from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.source import Line
from meshtwin.runtime.store import Store
from meshtwin.spec import MeshShape


class Reading:
    """When a device op last read a collective's result. Reading on the host waits for the chips, and cannot race."""

    __slots__ = ("line", "time")

    def __init__(self) -> None:
        self.time = -1
        self.line: Line | None = None


class Buffer:
    """A tensor's values and their place, shared by its views. On the host there is no address."""

    __slots__ = (
        "__weakref__",
        "address",
        "cuts",
        "freed_at",
        "home",
        "memory",
        "mesh_shape",
        "number",
        "reading",
        "size",
        "spoiled",
        "store",
        "views",
    )

    def __init__(
        self,
        store: Store,
        mesh_shape: MeshShape | None,
        memory: Allocator | None = None,
        address: int = 0,
        size: int = 0,
        number: int = 0,
    ) -> None:
        self.memory, self.address, self.size = memory, address, size
        self.store = store
        self.cuts: dict[int, Store] | None = None  # by ragged height, once a view hides or shows rows
        self.number = number  # by which ranks tell tensors apart
        self.mesh_shape = mesh_shape  # of a host tensor, unless it belongs to no device in particular
        self.home = HOST  # where to_torch puts the values: where the first operand's came from
        self.freed_at: Line | None = None
        self.views: Alive | None = None  # every tensor on this buffer, once there are two
        self.reading: Reading | None = None  # kept once a collective has written here
        self.spoiled: str | None = None  # why hardware would hold other values here

    def free(self, line: Line) -> None:
        if self.freed_at is None:
            self.freed_at = line
            self.__del__()
            del self.store
            self.cuts = None

    def __del__(self) -> None:
        if self.memory is not None:
            self.memory.stores.discard(self.store)
            self.memory.release(self.address, self.size)
            self.memory = None
