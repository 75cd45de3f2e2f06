"""Global semaphores. Their values never matter here; their L1 and their identity do."""

from __future__ import annotations

from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.source import user_line
from meshtwin.spec import BufferType, CoreRangeSet


class GlobalSemaphore:
    """A counter at the same L1 address on some cores of every device, from `create_global_semaphore`."""

    def __init__(self, mesh: MeshDevice, cores: CoreRangeSet, buffer_type: BufferType) -> None:
        self.mesh, self.cores, size = mesh, cores, mesh.machine.chip.semaphore_bytes
        self.address = mesh.memories[buffer_type].allocate(self, size, "a global semaphore", user_line()).address

    def __repr__(self) -> str:
        return f"GlobalSemaphore(address={self.address}, cores={self.cores})"
