"""What other ranks and the profile are told of an op, or of a transfer to or from the host."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from meshtwin.backends.formats import as_torch
from meshtwin.backends.protocol import Backend
from meshtwin.runtime import profile
from meshtwin.runtime.agreement import in_words
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.settings import current_backend, get_numerics
from meshtwin.runtime.source import user_line
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal, TensorSpec


def observed(
    op: str,
    mesh: MeshDevice,
    work: Callable[[Backend], None],
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    config: object = None,
    circular_bytes: int = 0,
    link_bytes: int = 0,
    arguments: str = "",
) -> Callable[[Backend], None]:
    """`work`, reported each time that it runs. The result holds no tensor, so a trace can keep it."""
    profile.announce(op, mesh, reads, writes, circular_bytes)
    if mesh.capture is None and mesh.fabric.size == 1 and not profile.profiles():
        return work
    operands, results = (_describe(*(each.spec for each in side)) for side in (reads, writes))
    setting, numbers = "" if config is None else str(config), [f"#{each.buffer.number}" for each in (*reads, *writes)]
    note = f"{op}({operands}) -> {results}, on tensors {' '.join(numbers)} of {mesh} {setting}".rstrip()
    note += f", on {mesh.machine.name}"
    note += f", given {arguments}" * bool(arguments)
    fabric, line, peak = mesh.fabric, user_line(), mesh.l1.used() + circular_bytes

    def run(backend: Backend) -> None:
        fabric.note(f"{note}, in fast numerics" if get_numerics() == "fast" else note, line)
        if not profile.running:
            work(backend)
            return
        start = _now(backend)
        work(backend)
        profile.record(
            op,
            start,
            _now(backend),
            line=str(line),
            operands=operands,
            results=results,
            program_config=setting,
            peak_l1_bytes=peak,
            link_bytes=link_bytes,
        )

    return run


def between_traces(op: str, mesh: MeshDevice) -> None:
    """Refuse what involves the host while a trace is being captured."""
    if mesh.capture is not None:
        raise Refusal(
            f"{op} involves the host, which a trace cannot record; call it before begin_trace_capture or after "
            "end_trace_capture"
        )


def transfer(
    op: str, mesh: MeshDevice | None, work: Callable[[Backend], None], tensor: Tensor, host: Tensor | None = None
) -> None:
    """Run work that moves `tensor` to the host, or from it, as `host`. Without a mesh, it is the host's own work."""
    if mesh is not None and (profile.running or mesh.fabric.size > 1):
        source = host_name(host) if host is not None and mesh.fabric.size > 1 else ""
        work = observed(op, mesh, work, (), (tensor,), arguments=source)
    work(current_backend())


def host_name(tensor: Tensor) -> str:
    """How ranks tell a host tensor from others: by its number if each holds a part, and otherwise by its values."""
    store = tensor.store
    if store.owners is not None:
        return f"host tensor #{tensor.buffer.number}"
    store.refresh()
    arrays = [as_torch(each) for each in (store.data, store.padding) if each is not None and each is not ZEROS]
    return f"the packed values {in_words(arrays)}"


def name_among_ranks(tensor: Tensor) -> str:
    name = host_name(tensor) if tensor.mesh is None else f"tensor #{tensor.buffer.number} of {tensor.mesh}"
    return f"{name}, {_describe(tensor.spec)}"


@lru_cache(maxsize=4096)
def _describe(*specs: TensorSpec) -> str:
    return ", ".join(f"{list(each.shape)} {each.dtype.name} {each.memory_config.buffer_type.name}" for each in specs)


def wait_for(backend: Backend) -> None:
    """Return once the back end has finished all that it was given."""
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)


def _now(backend: Backend) -> float:
    wait_for(backend)
    return time.perf_counter()
