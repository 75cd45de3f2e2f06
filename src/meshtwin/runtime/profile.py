"""What each op cost: its source line, program config, peak L1, link traffic and time, here and on silicon."""

from __future__ import annotations

import csv
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from typing import Any

from meshtwin import fabric
from meshtwin.fabric import documents
from meshtwin.runtime import observers
from meshtwin.runtime.files import replacing
from meshtwin.runtime.observers import Observer, OpRun
from meshtwin.runtime.settings import current_backend, wait_for
from meshtwin.runtime.timing import Schedule, Timed
from meshtwin.text import columns, duration, printable

FORMAT_VERSION = 2


@dataclass(frozen=True)
class ProfiledOp:
    """One execution of one op."""

    op: str
    line: str  # file:number
    operands: str
    results: str
    program_config: str
    peak_l1_bytes: int  # per core: tensors, semaphores and the op's circular buffers
    link_bytes: int  # on the busiest link, in one direction
    start: float  # seconds since the profile began
    seconds: float  # of the host that simulates
    cores: int = 0  # of each chip, that TTNN gives work
    math_fidelity: str = ""  # of an op that has a compute kernel
    fp32_dest_acc_en: bool = False
    kernel: str = ""  # that its last matmul took, on a back end that has a choice
    device_seconds: float | None = None  # an estimate of its time on silicon. None for a transfer, or without a rule
    bound: str = ""  # what that time depends on most: math, DRAM, NoC, link or host; or else unknown
    gap_seconds: float = 0.0  # an estimate of how long the chip waits before it


class Profile(Observer):
    """The ops that ran inside `with meshtwin.profile()`, in order."""

    def __init__(self) -> None:
        self.ops: list[ProfiledOp] = []
        self._began = time.perf_counter()
        self._spans: list[tuple[str, str, float, float, dict[str, Any]]] = []  # lane, name, start, end, details
        self._starts: dict[OpRun, tuple[Timed, float]] = {}
        self._schedule = Schedule()
        self._ranks: list[tuple[float, Any]] | None = None  # each rank's clock offset and spans

    def table(self) -> str:
        """Plain text, with one row for all the calls that differ only in time and memory."""
        groups: dict[tuple[str, ...], list[ProfiledOp]] = {}
        for each in self.ops:
            name = f"{each.op} ({each.kernel})" if each.kernel else each.op
            groups.setdefault((name, each.line, each.results, each.program_config), []).append(each)
        rows = [("op", "line", "calls", "host ms", "estimate", "peak L1", "bytes/link", "result", "program config")]
        for (op, line, results, config), calls in groups.items():
            milliseconds = 1000 * sum(each.seconds for each in calls)
            peak, traffic = max(each.peak_l1_bytes for each in calls), max(each.link_bytes for each in calls)
            figures = str(len(calls)), f"{milliseconds:.2f}", _estimate(calls), f"{peak:,}", f"{traffic:,}"
            rows.append((op, printable(os.path.basename(line)), *figures, printable(results), printable(config)))
        return "\n".join(columns(rows, "<<>>>>><<"))

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """One row per op. Among several ranks, only the first writes."""
        if fabric.current().rank == 0:
            with replacing(path) as draft, open(draft, "w", newline="", encoding="utf-8", errors="replace") as file:
                writer = csv.writer(file)
                writer.writerow([*(each.name for each in fields(ProfiledOp)), "format_version"])
                writer.writerows([*map(_no_formula, astuple(op)), FORMAT_VERSION] for op in self.ops)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """A timeline for ui.perfetto.dev, with a process for each rank. Among several ranks, only the first writes."""
        if fabric.current().rank == 0:
            trace = {"traceEvents": list(self._events()), "metadata": {"meshtwin_format_version": FORMAT_VERSION}}
            with replacing(path) as draft:
                draft.write_text(json.dumps(trace), encoding="utf-8")

    def _starting(self, run: OpRun) -> None:
        self._starts[run], current_backend().matmul_kernel = (self._schedule.add(run), _now()), None

    def _waited_for(self, mesh: Any) -> None:
        self._schedule.synchronize(mesh)

    def _finished(self, run: OpRun) -> None:
        end, (timed, start), facts = _now(), self._starts.pop(run), run.facts
        details: dict[str, Any] = {
            "line": str(run.line),
            "operands": run.operands,
            "results": run.results,
            "program_config": "" if facts.config is None else str(facts.config),
            "peak_l1_bytes": run.l1_bytes,
            "link_bytes": facts.link_bytes,
            "cores": facts.cores,
            "math_fidelity": facts.fidelity.name if facts.fidelity else "",
            "fp32_dest_acc_en": facts.fp32_dest,
            "kernel": current_backend().matmul_kernel or "",
            "device_seconds": timed.seconds,
            "bound": timed.bound,
            "gap_seconds": timed.gap,
        }
        self.ops.append(ProfiledOp(run.op, start=start - self._began, seconds=end - start, **details))
        self._spans.append(("ops", run.op, start, end, details))

    def _events(self) -> Iterator[dict[str, Any]]:
        ranks = self._ranks or [(0.0, self._spans)]
        origin = self._began + ranks[0][0]
        for rank, (offset, spans) in enumerate(ranks):
            yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
            threads: dict[tuple[str, int], int] = {}
            for (lane, name, start, end, details), level in _stacked(spans):
                where = {"pid": rank, "tid": threads.get((lane, level), len(threads) + 1)}
                if (lane, level) not in threads:
                    threads[lane, level] = where["tid"]
                    yield {"ph": "M", "name": "thread_name", **where, "args": {"name": lane}}
                begins = 1e6 * (start + offset - origin)
                yield {"ph": "X", "name": name, **where, "ts": begins, "dur": 1e6 * (end - start), "args": details}
                if "peak_l1_bytes" in details:
                    yield {
                        "ph": "C",
                        "name": "L1",
                        "pid": rank,
                        "ts": begins,
                        "args": {"bytes": details["peak_l1_bytes"]},
                    }


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every op that runs inside a `with` block."""
    result = Profile()
    with observers.attached(result):
        yield result
    result._ranks = _from_every_rank(result._spans)


def profiles() -> list[Profile]:
    return [each for each in observers.active if isinstance(each, Profile)]


def _estimate(calls: list[ProfiledOp]) -> str:
    return calls[0].bound if calls[0].device_seconds is None else duration(sum(x.device_seconds or 0 for x in calls))


def _now() -> float:
    wait_for(current_backend())
    return time.perf_counter()


def mark(header: str, message: str, line: str) -> None:
    """Add a signpost, as an op that takes no time."""
    now = time.perf_counter()
    for each in profiles():
        each.ops.append(ProfiledOp("signpost", line, "", header, message, 0, 0, now - each._began, 0.0))
    span("signposts", header, now, now, line=line, message=message)


def span(lane: str, name: str, start: float, end: float, **details: Any) -> None:
    """Add a bar to the timeline of every running profile. Any thread may call this."""
    for each in profiles():
        each._spans.append((lane, name, start, end, details))


def _from_every_rank(value: Any) -> list[tuple[float, Any]]:
    """Each rank's JSON value, with what to add to its `perf_counter` to get this rank's. Every rank must call this."""
    transport = fabric.current()
    if transport.size == 1:
        return [(0.0, value)]
    transport.note("collecting a profile")
    transport.agree()
    transport.agree()  # the ranks arrive at this one together, so they leave it within a message's latency
    now = time.perf_counter()
    return [(now - then, each) for then, each in documents.from_every_rank(transport, [now, value])]


def _stacked(spans: list[Any]) -> Iterator[tuple[Any, int]]:
    """Each span with the first level of its lane that is free: Perfetto drops bars that overlap on one thread."""
    busy_until: dict[str, list[float]] = {}
    for each in sorted(spans, key=lambda each: each[2]):
        lane, _, start, end, _ = each
        levels = busy_until.setdefault(lane, [])
        level = next((index for index, until in enumerate(levels) if until <= start), len(levels))
        levels[level : level + 1] = [end]
        yield each, level


def _no_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
