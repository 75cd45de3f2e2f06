"""An estimate of when each op would start and end on silicon, by its cost rule and section 8 of docs/spec/time.md."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from meshtwin.backends.dry import DRY, is_blank, remembered
from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import every
from meshtwin.rules.costs import Work
from meshtwin.runtime.observers import OpRun
from meshtwin.runtime.settings import current_backend
from meshtwin.spec.value import number

TIE = 1.15  # two estimates that are closer than this tell nothing apart
GAP_SECONDS = 0.7e-6  # between two ops that the host has issued in time
_HOST_MICROSECONDS, _MOST_HOST_MICROSECONDS = 30.0, 1e6
_READS = "to_torch", "from_device"


class Timed(NamedTuple):
    work: Work | None  # None for a transfer, which is not modelled
    seconds: float | None  # None if no rule is known
    gap: float  # for which the chip waits before it
    bound: str  # math, DRAM, NoC, link or host; or else unknown, or for a transfer, nothing


class Schedule:
    """Each mesh runs its ops in order. Outside a trace, none starts before the host has issued it."""

    def __init__(self, host_us: float | None = None) -> None:
        self.host_seconds = 1e-6 * host_microseconds(host_us)
        self._lead: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # the seconds of work in each mesh's queue

    def add(self, run: OpRun) -> Timed:
        """Before it runs, since an op may overwrite the positions that it reads."""
        if (work := run.facts.work) is None:
            if run.op in _READS:
                self.synchronize(run.mesh)
            return Timed(None, None, 0.0, "")
        if run.positions is not None:
            work = _at(work, _positions(run))
        lead = self._lead.get(run.mesh, 0.0) - (0.0 if run.is_replayed else self.host_seconds)
        gap, seconds = max(GAP_SECONDS, -lead), work.seconds
        self._lead[run.mesh] = lead + gap + (seconds or 0.0)
        if work.cycles is None or seconds is None:
            return Timed(work, None, gap, "unknown")
        return Timed(work, seconds, gap, "host" if gap > max(seconds, GAP_SECONDS) else work.cycles.bound)

    def synchronize(self, mesh: Any) -> None:
        self._lead.pop(mesh, None)


def host_microseconds(given: float | None = None) -> float:
    """What the host takes to issue an op."""
    name, value = "host_us", _HOST_MICROSECONDS if given is None else number("host_us", given)
    if given is None and (text := os.environ.get("MESHTWIN_HOST_US")):
        name = "MESHTWIN_HOST_US"
        try:
            value = float(text)
        except ValueError:
            raise ValueError(f"{name} is {text!r}; give microseconds as a number, such as 30") from None
    if math.isnan(value) or not 0 <= value <= _MOST_HOST_MICROSECONDS:
        raise ValueError(f"{name} is {value}; give from 0 to {_MOST_HOST_MICROSECONDS:,.0f} microseconds, such as 30")
    return value


@lru_cache(maxsize=1024)
def _at(work: Work, positions: tuple[int, ...]) -> Work:
    return replace(work, positions=positions)


def _positions(run: OpRun) -> tuple[int, ...]:
    """Those of this rank's devices, or none if a dry run has lost track of them."""
    (store, width), backend = run.positions, current_backend()
    if backend is DRY or is_blank(store.data):
        return tuple(remembered(store.data))
    values = torch.empty(len(store.data), store.geometry.rows, width, dtype=torch.int32, device=backend.device)
    if values.numel():
        backend.decode(values, store.data, Format.INTEGER, every(len(values)))
    return tuple(values.flatten().tolist())
