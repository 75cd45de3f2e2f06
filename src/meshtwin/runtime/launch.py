"""The one way in which an op's work runs: at once, or each time that a trace is replayed."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.runtime import profile
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import Line, user_line
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal, TensorSpec

Work: TypeAlias = Callable[[Backend], None]


def launch(
    op: str,
    mesh: MeshDevice,
    work: Work,
    reads: Sequence[Tensor],
    writes: Sequence[Tensor],
    *,
    config: object = None,
    circular_bytes: int = 0,
    link_bytes: int = 0,
) -> None:
    """Run `work`, which has passed every check and closes over stores, never over tensors or buffers.

    The keywords are for the profile: the program config, the circular buffers' bytes per core, and the bytes on the
    busiest link.
    """
    mesh.hazards.last_op = user_line()
    if reads:
        for each in writes:
            each.buffer.home = reads[0].buffer.home
    if mesh.capture is not None or profile.running or mesh.fabric.size > 1:
        facts = Facts(op, mesh, reads, writes, config, circular_bytes, link_bytes)
        if mesh.capture is not None:
            mesh.capture.record(work, facts, reads, writes)
            return
        backend = _prepared(reads)
        facts.run(work, backend)
    else:
        work(_prepared(reads))


def run_op(op: str, work: Work, reads: Sequence[Tensor], result: Tensor) -> None:
    """`launch`, for an op with one result that may also be on the host."""
    if result.buffer.mesh is None:
        result.buffer.home = reads[0].buffer.home
        work(_prepared(reads))
    else:
        launch(op, result.buffer.mesh, work, reads, (result,))


def between_traces(op: str, mesh: MeshDevice) -> None:
    """Refuse what involves the host while a trace is being captured."""
    if mesh.capture is not None:
        raise Refusal(
            f"{op} involves the host, which a trace cannot record; call it before begin_trace_capture or after "
            "end_trace_capture"
        )


def transfer(op: str, mesh: MeshDevice | None, work: Work, tensor: Tensor) -> None:
    """Run work that moves `tensor` to or from the host. Without a mesh, it is the host's own work."""
    if mesh is not None and (profile.running or mesh.fabric.size > 1):
        Facts(op, mesh, (), (tensor,)).run(work, current_backend())
    else:
        work(current_backend())


def _prepared(reads: Sequence[Tensor]) -> Backend:
    backend = current_backend()
    for tensor in reads:
        buffer = tensor.buffer
        buffer.store.bring(backend)
        if buffer.watch is not None and buffer.mesh is not None:
            buffer.watch.read(buffer.mesh.hazards.last_op)
    return backend


class Facts:
    """What other ranks and the profile are told about an op."""

    def __init__(
        self,
        op: str,
        mesh: MeshDevice,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        config: object = None,
        circular_bytes: int = 0,
        link_bytes: int = 0,
    ) -> None:
        self.op, self._fabric, self._link_bytes = op, mesh.fabric, link_bytes
        self._operands = describe(*(each.spec for each in reads))
        self._results = describe(*(each.spec for each in writes))
        self._config = "" if config is None else str(config)
        numbers = " ".join(f"#{each.buffer.number}" for each in (*reads, *writes))
        self._note = (
            f"{op}({self._operands}) -> {self._results}, on tensors {numbers} of {mesh} {self._config}".rstrip()
        )
        self.line: Line | None = None
        if mesh.capture is not None or profile.running:
            self.line = user_line()
            self._peak_l1 = mesh.l1.used() + circular_bytes

    def run(self, work: Work, backend: Backend) -> None:
        if self._fabric.size > 1:
            self._fabric.note(self._note)
        if self.line is None or not profile.running:
            work(backend)
            return
        start = _now(backend)
        work(backend)
        profile.record(
            self.op,
            start,
            _now(backend),
            line=str(self.line),
            operands=self._operands,
            results=self._results,
            program_config=self._config,
            peak_l1_bytes=self._peak_l1,
            link_bytes=self._link_bytes,
        )


@lru_cache(maxsize=4096)
def describe(*specs: TensorSpec) -> str:
    return ", ".join(f"{list(each.shape)} {each.dtype.name} {each.memory_config.buffer_type.name}" for each in specs)


def wait_for(backend: Backend) -> None:
    """Return once the back end has finished all that it was given."""
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)


def _now(backend: Backend) -> float:
    wait_for(backend)
    return time.perf_counter()
