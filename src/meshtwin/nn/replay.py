"""A step that is traced the first time that it runs, and replayed for as long as it would issue the same ops."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from meshtwin.nn.snapshot import Snapshot
from meshtwin.nn.target import ttnn


class _Trace(NamedTuple):
    id: Any
    result: ttnn.Tensor
    allocated: list[int]
    layers: Snapshot


class Replay:
    """A trace keeps the ops that the layers issued, and writes its temporaries at the addresses that they had.

    So it is captured again whenever the layers have changed, or the mesh's memory in use, as when a second model has
    been loaded.
    """

    def __init__(self, mesh: ttnn.MeshDevice) -> None:
        self._mesh = mesh
        self._trace: _Trace | None = None

    def run(
        self,
        step: Callable[[], ttnn.Tensor],
        read: Callable[[ttnn.Tensor], torch.Tensor],
        snapshot: Callable[[], Snapshot],
    ) -> torch.Tensor:
        """`snapshot` covers all that decides which ops `step` issues."""
        if self._trace is not None and self._trace.layers.is_current() and self._trace.allocated == self._allocated():
            ttnn.execute_trace(self._mesh, self._trace.id)
            return read(self._trace.result)
        self.release()
        values = read(step())  # op by op first, because on hardware a trace cannot compile its programs
        trace_id, result = self._capture(step)
        self._trace = _Trace(trace_id, result, self._allocated(), snapshot())
        return values

    def release(self) -> None:
        if self._trace is not None and self._trace.result.is_allocated():  # or else it went with its mesh
            ttnn.release_trace(self._mesh, self._trace.id)
        self._trace = None

    def _capture(self, step: Callable[[], ttnn.Tensor]) -> tuple[Any, ttnn.Tensor]:
        """A capture that fails, as when the mesh's trace region is too small, leaves nothing behind."""
        trace_id = ttnn.begin_trace_capture(self._mesh)
        with ExitStack() as unless_captured:
            unless_captured.callback(ttnn.release_trace, self._mesh, trace_id)
            try:
                result = step()
            finally:
                ttnn.end_trace_capture(self._mesh, trace_id)
            unless_captured.pop_all()
        return trace_id, result

    def _allocated(self) -> list[int]:
        memories = ttnn.BufferType.DRAM, ttnn.BufferType.L1
        return [ttnn.get_memory_view(self._mesh, each).total_bytes_allocated_per_bank for each in memories]
