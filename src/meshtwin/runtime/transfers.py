"""What all transfers between a mesh and the host have in common."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from meshtwin.backends.formats import as_torch
from meshtwin.runtime import observers
from meshtwin.runtime.agreement import in_words
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import user_line
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal

_UNSEEN = nullcontext()


def between_traces(op: str, mesh: MeshDevice) -> None:
    """Refuse what involves the host while a trace is being captured."""
    if mesh.capture is not None:
        raise Refusal(
            f"{op} involves the host, which a trace cannot record; call it before begin_trace_capture or after "
            "end_trace_capture"
        )


def read_back(mesh: MeshDevice, tensor: Tensor) -> None:
    """A blocking read waits for its chips' queue. If it is of all chips, it ends any race with what came before."""
    if mesh.queues == 1 and len(tensor.devices) == len(mesh.devices):
        mesh.hazards.synchronize()


def transfer(
    op: str, mesh: MeshDevice | None, tensor: Tensor, host: Tensor | None = None
) -> AbstractContextManager[None]:
    """Inside, `tensor` moves to the host, or from it, as `host`. Without a mesh, that is the host's own work."""
    if mesh is not None and mesh.sub_devices.busy:
        mesh.sub_devices.check_wait(op)
    return _seen(op, mesh, tensor, host) if mesh is not None and (observers.active or mesh.fabric.size > 1) else _UNSEEN


@contextmanager
def _seen(op: str, mesh: MeshDevice, tensor: Tensor, host: Tensor | None) -> Iterator[None]:
    source = host_name(host) if host is not None and mesh.fabric.size > 1 else ""
    run = observers.OpRun(op, mesh, user_line(known=3), (), (tensor,), arguments=source)
    run.announce((tensor,))
    run.start()
    yield
    run.finish()


def host_name(tensor: Tensor) -> str:
    """How ranks tell a host tensor from others: by its number if each holds a part, and otherwise by its values."""
    store = tensor.store
    if store.owners is not None:
        return f"host tensor #{tensor.buffer.number}"
    store.bring(current_backend())
    arrays = [as_torch(each) for each in (store.data, store.padding) if each is not None and each is not ZEROS]
    return f"the packed values {in_words(arrays)}"


def name_among_ranks(tensor: Tensor) -> str:
    name = host_name(tensor) if tensor.mesh is None else f"tensor #{tensor.buffer.number} of {tensor.mesh}"
    return f"{name}, {observers.describe(tensor._spec)}"
