"""The reports of time that a command line asks for, which `meshtwin run` and the pytest plugin both offer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from meshtwin.reports import perf_report
from meshtwin.reports.time import TimeEstimate, estimate_time
from meshtwin.runtime.timing import host_microseconds
from meshtwin.text import counted, printable

TIME_HELP = {
    "--time": "Estimate each line's time on silicon, and offer quicker configs for the slowest matmuls.",
    "--time-json": "Estimate the time, and write every line.",
    "--time-html": "Estimate the time, and write a page.",
    "--perf-report": "Write the estimates as Tenstorrent's profiler would, for tt-perf-report and ttnn-visualizer.",
    "--host-us": "The microseconds that the host takes to issue an op. Default: MESHTWIN_HOST_US, or else 30.",
}


class TimeRequest(NamedTuple):
    """The options' values, in their order. Paths are absolute."""

    table: bool
    json: Path | None
    html: Path | None
    folder: Path | None
    host_us: float | None

    @staticmethod
    def of(
        here: Path, table: bool, json: Path | None, html: Path | None, folder: Path | None, host_us: float | None
    ) -> TimeRequest:
        json, html, folder = (each and (here / each.expanduser()).resolve() for each in (json, html, folder))
        return TimeRequest(table, json, html, folder, host_us)

    def files(self) -> dict[str, Path | None]:
        """Those that will be written. A wrong option is refused now, and not after a long run."""
        host_microseconds(self.host_us)
        if self.folder is not None:
            perf_report.check_folder(self.folder)
        ops = self.folder and self.folder / perf_report.OPS_FILE
        return {"--time-json": self.json, "--time-html": self.html, "--perf-report": ops}

    @contextmanager
    def reported(self, show: Callable[[str], object]) -> Iterator[None]:
        """Report however the block ends."""
        if self.host_us is not None:
            os.environ["MESHTWIN_HOST_US"] = str(self.host_us)  # which profiles and child processes follow too
        if not (self.table or self.json or self.html or self.folder):
            yield
            return
        process = os.getpid()
        with estimate_time() as estimate:
            try:
                yield
            finally:
                if os.getpid() == process:  # and not a child that the script forked
                    self._report(estimate, show)

    def _report(self, estimate: TimeEstimate, show: Callable[[str], object]) -> None:
        if self.table or self.json or self.html:
            show(estimate.table())
        if self.json:
            estimate.write_json(self.json)
        if self.html:
            estimate.write_html(self.html)
        if self.folder:
            estimate.write_perf_report(self.folder)
            unknown = sum(each.calls for each in estimate.unknown)
            lacking = f" It has no time for {counted(unknown, 'op')} without a cost rule." * bool(unknown)
            show(
                f"{printable(str(self.folder))} holds estimates in the profiler's format, and no measurement.{lacking}"
            )
