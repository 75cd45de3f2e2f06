"""A step that is traced the first time that it runs, and replayed from then on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from meshtwin.nn.target import ttnn


class _Trace(NamedTuple):
    id: Any
    result: ttnn.Tensor
    allocated: list[int]


class Replay:
    """A trace writes its temporaries at the addresses that they had, over any tensor that has come to lie there.

    So it is captured again whenever the mesh's memory in use has changed, as when a second model has been loaded.
    """

    def __init__(self, mesh: ttnn.MeshDevice) -> None:
        self._mesh = mesh
        self._trace: _Trace | None = None

    def run(self, step: Callable[[], ttnn.Tensor], read: Callable[[ttnn.Tensor], torch.Tensor]) -> torch.Tensor:
        if self._trace is not None and self._trace.allocated == self._allocated():
            ttnn.execute_trace(self._mesh, self._trace.id)
            return read(self._trace.result)
        self.release()
        values = read(step())  # op by op first, because on hardware a trace cannot compile its programs
        self._capture(step)
        return values

    def release(self) -> None:
        if self._trace is not None and self._trace.result.is_allocated():  # or else it went with its mesh
            ttnn.release_trace(self._mesh, self._trace.id)
        self._trace = None

    def _capture(self, step: Callable[[], ttnn.Tensor]) -> None:
        trace_id = ttnn.begin_trace_capture(self._mesh)
        try:
            result = step()
        except BaseException:
            ttnn.end_trace_capture(self._mesh, trace_id)
            ttnn.release_trace(self._mesh, trace_id)
            raise
        ttnn.end_trace_capture(self._mesh, trace_id)
        self._trace = _Trace(trace_id, result, self._allocated())

    def _allocated(self) -> list[int]:
        memories = ttnn.BufferType.DRAM, ttnn.BufferType.L1
        return [ttnn.get_memory_view(self._mesh, each).total_bytes_allocated_per_bank for each in memories]
