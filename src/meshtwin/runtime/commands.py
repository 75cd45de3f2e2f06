"""Commands: launches whose slots have been resolved. Each is one call of a back end, or one step on the host."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from meshtwin.backends.formats import PANEL, Packed, as_torch
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import Backend, Indices, MatmulPlan, Slices
from meshtwin.fabric import Fabric
from meshtwin.runtime import exchange
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.source import warn
from meshtwin.spec import Refusal, UnverifiedWarning


class Command(Protocol):
    """One that has a true `on_host` does more than call kernels, so a sequence of kernels stops for it."""

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None: ...


class RunProgram(NamedTuple):
    program: Program
    jobs: Indices

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        backend.run(self.program, arrays, self.jobs)


class RunMatmul(NamedTuple):
    plans: Mapping[str, MatmulPlan]  # by numerics
    jobs: Indices
    slices: Slices | None = None

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        out, a, w, bias = arrays
        backend.matmul(out, a, w, bias, self.jobs, self.plans[get_numerics()], self.slices)


class RunRoutedMatmul(NamedTuple):
    plans: Mapping[str, MatmulPlan]  # by numerics
    jobs: Indices

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        out, a, w, bias, routes = arrays
        backend.routed_matmul(out, a, w, bias, routes, self.jobs, self.plans[get_numerics()])


class RunCopy(NamedTuple):
    picks: Indices

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        backend.copy(arrays[0], arrays[1], self.picks)


class RunSelect(NamedTuple):
    width: int
    lowest: int  # how many

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        backend.select(arrays[0], arrays[1], self.width, self.lowest)


class Warn(NamedTuple):
    message: str
    category: type[Warning]
    on_host: bool = True

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        warn(self.message, self.category)


class Exchange(NamedTuple):
    """Consecutive slots of one array go to other ranks, and those of another come from them: so many for each rank."""

    op: str
    sends: Sequence[tuple[int, int]]
    receives: Sequence[tuple[int, int]]
    is_first: bool  # of its op, so that the ranks must first agree on what they are doing
    on_host: bool = True

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        if self.is_first:
            fabric.agree()
        leaving, arriving = map(as_torch, arrays)
        exchange.swap(fabric, self.op, exchange.runs(leaving, self.sends), exchange.runs(arriving, self.receives))


class Inspect(NamedTuple):
    """Reports what a program has found among values that only the back end sees, such as an index out of range.

    Its array is all zeros if nothing was found. Its first half marks the findings, and its second has their values.
    """

    op: str
    message: str  # with fields for the first finding's row, column and value, and for that value `unsigned`
    category: type[Exception]
    on_host: bool = True

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        if backend.is_asynchronous and fabric.size == 1:
            report_later(fabric, [self], arrays)
        else:
            self.report(fabric, arrays[0])

    def report(self, fabric: Fabric, findings: Packed) -> None:
        problem, words = None, findings if type(findings) is np.ndarray else findings.cpu().numpy()
        if np.count_nonzero(words):
            slots, panels, rows, _ = words.shape
            halves = words.view(np.int32).transpose(0, 2, 1, 3).reshape(slots, 2, rows // 2, panels * PANEL)
            slot, row, column = np.unravel_index((halves[:, 0] != 0).argmax(), halves[:, 0].shape)
            value = int(halves[slot, 1, row, column])
            problem = self.message.format(row=row, column=column, value=value, unsigned=value % 2**32)
        if self.category is Refusal:
            exchange.refuse_together(fabric, problem)
        elif problem is not None and self.category is UnverifiedWarning:
            admit(self.op, [type(self.message)(problem)])  # which keeps the kind of guess
        elif problem is not None and issubclass(self.category, Warning):
            warn(problem, self.category)


_MOST_UNREAD = 4096
_unread: deque[tuple[Fabric, Sequence[Inspect], Sequence[Packed], torch.Tensor]] = deque()


def report_later(fabric: Fabric, inspections: Sequence[Inspect], findings: Sequence[Packed]) -> None:
    """To look now would make the host wait for the GPU, so one launch puts them all aside."""
    _unread.append((fabric, inspections, findings, torch.cat(list(map(torch.flatten, findings)))))
    if len(_unread) > _MOST_UNREAD:
        report_findings()


def report_findings() -> None:
    """Those that a GPU has made since the host last waited for it. A refusal stands for all that follow it."""
    unread = [_unread.popleft() for _ in range(len(_unread))]
    if unread and (words := torch.cat([each[-1] for each in unread]).cpu()).any():
        for fabric, inspections, findings, _ in unread:
            for inspection, like in zip(inspections, findings, strict=True):
                inspection.report(fabric, words[: like.numel()].view(like.shape))
                words = words[like.numel() :]
