"""An address range that lasts until it is freed or forgotten."""

from __future__ import annotations

from meshtwin.backends.protocol import HOST
from meshtwin.runtime.alive import Alive
from meshtwin.runtime.allocator import Allocator, Lease
from meshtwin.runtime.source import Line
from meshtwin.runtime.store import Store
from meshtwin.spec import MeshShape, TensorSpec

UNWRITTEN = "has never been written, so on hardware it holds whatever was there before. Write it first, or use zeros"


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
        "cuts",
        "freed_at",
        "home",
        "lease",
        "memory",
        "mesh_shape",
        "number",
        "reading",
        "spec",
        "spoiled",
        "store",
        "views",
    )

    lease: Lease  # if it has a `memory`

    def __init__(
        self, store: Store, mesh_shape: MeshShape | None, number: int = 0, spec: TensorSpec | None = None
    ) -> None:
        self.memory: Allocator | None = None
        self.store, self.spec = store, spec  # as it was allocated, on a mesh
        self.cuts: dict[int, Store] | None = None  # by `cut_of`, once a view needs a store of its own
        self.number = number  # by which ranks tell tensors apart
        self.mesh_shape = mesh_shape  # of a host tensor, unless it belongs to no device in particular
        self.home = HOST  # where to_torch puts the values: where the first operand's came from
        self.freed_at: Line | None = None
        self.views: Alive | None = None  # every tensor on this buffer, once there are two
        self.reading: Reading | None = None  # kept once a collective has written here
        self.spoiled: str | None = None  # why hardware would hold other values here

    @property
    def address(self) -> int:
        return 0 if self.spec is None else self.lease.address

    @property
    def size(self) -> int:
        return 0 if self.spec is None else self.lease.held[0]

    def free(self, line: Line) -> None:
        if self.freed_at is None:
            self.freed_at = line
            if self.memory is not None:
                self.memory.release(self.lease)
            del self.store
            self.cuts = self.memory = None
