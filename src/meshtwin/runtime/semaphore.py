"""Global semaphores. Their values never matter here; their L1 and their identity do."""

from __future__ import annotations

from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.source import user_line
from meshtwin.spec import BufferType, CoreRangeSet


class GlobalSemaphore:
    """A counter at the same L1 address on some cores of every device, from `create_global_semaphore`."""

    _size = 0

    def __init__(self, mesh: MeshDevice, cores: CoreRangeSet, buffer_type: BufferType) -> None:
        self.mesh, self.cores = mesh, cores
        self._memory = mesh.memories[buffer_type]
        self.address = self._memory.allocate(mesh.machine.chip.semaphore_bytes, "a global semaphore", user_line())
        self._size = mesh.machine.chip.semaphore_bytes

    def __del__(self) -> None:
        if self._size:
            self._memory.release(self.address, self._size)

    def __repr__(self) -> str:
        return f"GlobalSemaphore(address={self.address}, cores={self.cores})"
