"""Where a program's time would go on silicon: an estimate for each line, and quicker configs for its matmuls."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from meshtwin import fabric
from meshtwin.ops.matmul.choices import choices
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.reports import perf_report, time_text
from meshtwin.reports.places import CallSite, Place, here, place_of, site_of
from meshtwin.reports.time_text import ConfigAdvice, TimedLine
from meshtwin.rules.costs import Work
from meshtwin.runtime import observers
from meshtwin.runtime.files import replacing
from meshtwin.runtime.observers import Observer, OpRun, describe
from meshtwin.runtime.timing import TIE, Schedule
from meshtwin.spec import Refusal

FORMAT_VERSION = 1
_MOST_ADVISED = 3
_NOTABLE = 0.02  # of the whole time, below which a matmul is not worth a search


@dataclass
class _Tally:
    """Of one op on one line."""

    calls: int = 0
    unknown: int = 0
    gaps: float = 0.0
    bounds: Counter[str] = field(default_factory=Counter)
    works: dict[Work, float] = field(default_factory=dict)  # each with its seconds, over all of its calls


class TimeEstimate(Observer):
    """What `with meshtwin.estimate_time()` saw. Every time is an estimate for silicon, and none is this host's."""

    def __init__(self, host_us: float | None = None) -> None:
        self._schedule = Schedule(host_us)
        self._tallies: dict[tuple[CallSite, str], _Tally] = {}
        self._sites: WeakKeyDictionary[OpRun, CallSite] = WeakKeyDictionary()
        self._rooms: dict[Work, int] = {}  # the least L1 that each matmul found free
        self._rows: list[perf_report.Row] = []
        self._advice: tuple[int, list[ConfigAdvice]] = 0, []  # with the count of ops that it is for

    @property
    def host_us(self) -> float:
        """What the host is taken to need to issue an op outside a trace."""
        return 1e6 * self._schedule.host_seconds

    @property
    def device_seconds(self) -> float:
        """The time of the ops that have a cost rule. Those of several meshes are added up."""
        return sum(sum(each.works.values()) for each in self._tallies.values())

    @property
    def seconds(self) -> float:
        """`device_seconds`, and the waits between the ops."""
        return self.device_seconds + sum(each.gaps for each in self._tallies.values())

    @property
    def lines(self) -> list[TimedLine]:
        """Each op of each line, the slowest first."""
        lines = [_line(*key, each) for key, each in self._tallies.items() if each.calls > each.unknown]
        return sorted(lines, key=lambda each: -(each.device_seconds or 0))

    @property
    def unknown(self) -> list[TimedLine]:
        """The calls that have no cost rule. No total holds their time."""
        return [
            TimedLine(place.file, place.line, via, op, each.unknown, None, 0.0, "unknown", "")
            for ((place, via), op), each in self._tallies.items()
            if each.unknown
        ]

    @property
    def doubts(self) -> list[str]:
        """The known misses of the estimate that this run touches on, those of the most time first."""
        weights: dict[str, float] = {}
        for work, seconds in (pair for each in self._tallies.values() for pair in each.works.items()):
            for doubt in set(work.cycles.doubts if work.cycles else ()):
                weights[doubt] = weights.get(doubt, 0) + seconds
        return sorted(weights, key=lambda each: (-weights[each], each))

    @property
    def advice(self) -> list[ConfigAdvice]:
        """For the slowest matmuls, the best program config, where that is more than a tie."""
        if self._advice[0] != len(self._rows):
            least = _NOTABLE * self.device_seconds
            matmuls = [
                (seconds, place, work)
                for ((place, _), _), each in self._tallies.items()
                for work, seconds in each.works.items()
                if work in self._rooms and seconds >= least
            ]
            slowest = sorted(matmuls, key=lambda each: -each[0])[:_MOST_ADVISED]
            self._advice = len(self._rows), [x for _, place, work in slowest for x in self._advised(place, work)]
        return self._advice[1]

    def table(self) -> str:
        """Plain text: the slowest lines, what is unknown, quicker configs, and how far to trust it all."""
        return time_text.table(self)

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Every line. Among several ranks, only the first writes."""
        document: dict[str, Any] = {"format_version": FORMAT_VERSION, "is_estimate": True}
        document |= {name: getattr(self, name) for name in ("device_seconds", "seconds", "host_us", "doubts")}
        document |= {name: [*map(asdict, getattr(self, name))] for name in ("lines", "unknown", "advice")}
        _write(path, lambda: json.dumps(document, indent=1) + "\n")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file. Among several ranks, only the first writes."""
        _write(path, lambda: time_text.page(self))

    def write_perf_report(self, folder: str | os.PathLike[str]) -> None:
        """The files of Tenstorrent's profiler, for tt-perf-report and ttnn-visualizer. Only the first rank writes."""
        if fabric.current().rank == 0:
            perf_report.write(folder, self._rows)

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        if (work := run.facts.work) is not None:
            self._sites[run] = site_of(here())
            if isinstance(work.rule, MatmulCost):
                room = run.mesh.l1.lowest() - run.mesh.l1.base
                self._rooms[work] = min(room, self._rooms.get(work, room))

    def _starting(self, run: OpRun) -> None:
        timed = self._schedule.add(run)
        if timed.work is None:
            return
        site = self._sites.get(run) or (place_of(run.line), "")  # of a trace that was captured before the block
        tally = self._tallies.setdefault((site, run.op), _Tally())
        tally.calls, tally.gaps = tally.calls + 1, tally.gaps + timed.gap
        if timed.seconds is None:
            tally.unknown += 1
        else:
            tally.bounds[timed.bound] += timed.seconds + timed.gap  # type: ignore[assignment]
            tally.works[timed.work] = tally.works.get(timed.work, 0.0) + timed.seconds
        self._rows.append(perf_report.Row(timed.work, timed.seconds, timed.gap, run.facts.cores, run.mesh._device_ids))

    def _waited_for(self, mesh: Any) -> None:
        self._schedule.synchronize(mesh)

    def _advised(self, place: Place, work: Work) -> Iterator[ConfigAdvice]:
        if not isinstance(cost := work.rule, MatmulCost) or work.seconds is None:
            return
        asked, plan = cost.request, cost.plan
        if asked.sub_device is not None and asked.sub_device.num_cores() < work.machine.cores:
            return  # the search takes the whole grid to be free
        if asked.destination is None:  # later ops rely on these shards
            asked = asked._replace(memory_config=plan.product.memory_config)
        with suppress(Refusal):
            found = choices(asked, plan, work.machine, self._rooms[work], is_allocated=True)
            quicker = [each for each in found if each.seconds * TIE < work.seconds]
            if quicker:
                best = next(
                    (x for x in quicker if not x.changes_bits and x.seconds <= TIE * found[0].seconds), found[0]
                )
                replaced = ["core_grid", "activation"][: (asked.core_grid is not None) * (1 + bool(asked.activation))]
                figures = work.seconds, best.seconds, best.changes_bits
                yield ConfigAdvice(
                    place.file, place.line, work.op, describe(*work.reads), *figures, best.python, replaced
                )


@contextmanager
def estimate_time(host_us: float | None = None) -> Iterator[TimeEstimate]:
    """Estimate how long the ops inside a `with` block would take on silicon. It needs no values, so it suits a dry run.

    Args:
        host_us: The microseconds that the host takes to issue an op outside a trace. By default `MESHTWIN_HOST_US`,
            or else 30.

    Returns:
        A `TimeEstimate`, which ranks the program's lines.

    Example:
        >>> x = ttnn.ones([1024, 1024], ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
        >>> with ttnn.dry_run(), ttnn.estimate_time() as estimate:
        ...     y = ttnn.relu(x @ x)
        >>> [line.op for line in estimate.lines]
        ['matmul', 'relu']
    """
    with observers.attached(result := TimeEstimate(host_us)):
        yield result


def _line(site: CallSite, op: str, tally: _Tally) -> TimedLine:
    (place, via), slowest = site, max(tally.works, key=tally.works.__getitem__)
    figures = tally.calls - tally.unknown, sum(tally.works.values()), tally.gaps
    return TimedLine(
        place.file, place.line, via, op, *figures, tally.bounds.most_common(1)[0][0], describe(*slowest.reads[:2])
    )


def _write(path: str | os.PathLike[str], text: Callable[[], str]) -> None:
    if fabric.current().rank == 0:
        with replacing(path) as draft:
            draft.write_text(text(), encoding="utf-8", errors="replace")
