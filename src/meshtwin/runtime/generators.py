"""The state of each core's random number generator, in a tensor that takes none of the mesh's memory."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from meshtwin import backends
from meshtwin.rules.placement import replicated
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.results import geometry
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.store import Store, replicas
from meshtwin.runtime.tensor import Tensor, new_tensor
from meshtwin.spec import DataType, Layout, Machine, TensorSpec

_states: WeakKeyDictionary[MeshDevice, Buffer] = WeakKeyDictionary()


def state_spec(machine: Machine) -> TensorSpec:
    return TensorSpec([machine.cores], DataType.UINT32, Layout.ROW_MAJOR)


def generators(mesh: MeshDevice) -> Tensor:
    """A word for each core, row by row. Ops read and write it as any operand, so traces and ranks need nothing new."""
    spec = state_spec(mesh.machine)
    if mesh not in _states:
        _states[mesh] = Buffer(store := Store(geometry(spec), mesh.owners), None)
        memory = backends.load("cpu") if is_dry_run() else current_backend()  # the state outlives a dry run
        store.clear(memory, replicas(mesh.devices, mesh.owners, mesh.fabric.rank))
    return new_tensor(spec, mesh, _states[mesh], replicated(len(mesh.devices)), mesh.devices)
