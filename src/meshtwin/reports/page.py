"""A comparison as one page, with no script and nothing to fetch. The template escapes all that it is given."""

from __future__ import annotations

from bisect import bisect
from importlib.resources import files
from typing import Any

from meshtwin.reports import accuracy, charts, choices, time_text
from meshtwin.reports.accuracy import ComparedCall, ComparedLine, Findings
from meshtwin.reports.listings import listings
from meshtwin.reports.memory import MemoryUse, fullness
from meshtwin.reports.model.verdict import Verdict
from meshtwin.reports.places import Place
from meshtwin.reports.time import TimeEstimate
from meshtwin.text import counted, percent

_HEATS = 0.003, 0.01, 0.03, 0.1  # where the colour of an error changes
_MOST_CALLS = 30  # that a line lists


def render(findings: Findings, verdict: Verdict, memory: MemoryUse, time: TimeEstimate) -> str:
    import jinja2  # which no other run need wait for

    sources, peaks = listings(findings.lines), memory.peaks
    numbers = {each.file: at for at, each in enumerate(sources)}
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(
        percent=percent,
        counted=counted,
        fullness=fullness,
        where=accuracy.where,
        fault=accuracy.fault,
        whereabouts=accuracy.whereabouts,
        helpful=accuracy.helpful,
        what_broke=accuracy.what_broke,
        heat=lambda error: f"heat{bisect(_HEATS, error)}",
        anchor=lambda entry: f"#f{numbers.get(entry.file)}-{entry.line}",
        grouped=lambda number: f"{number:,}",
        worst_calls=_worst_calls,
        caller=_caller,
    )
    here = files(__package__)
    context: dict[str, Any] = {
        "style": (here / "page.css").read_text(encoding="utf-8"),
        "title": _title(findings),
        "found": findings,
        "changed_choices": choices.HEADING,
        "verdict": verdict,
        "chart": charts.error_chart(findings.calls),
        "heats": _HEATS,
        "listings": sources,
        "peaks": peaks,
        "time": time_text.section(time),
        "memory_charts": {
            name: charts.memory_chart(memory._samples, name, each.capacity) for name, each in peaks.items()
        },
    }
    return environment.from_string((here / "page.html").read_text(encoding="utf-8")).render(context)


def _title(findings: Findings) -> str:
    """The outermost of the program's files."""
    if not findings.calls:
        return "An empty run"
    call = findings.calls[-1]
    return Place(call.callers[-1].rpartition(":")[0] if call.callers else call.file, 0, "").short_file


def _worst_calls(line: ComparedLine) -> list[ComparedCall]:
    return sorted(sorted(line.calls, key=lambda each: -each.own_error)[:_MOST_CALLS], key=lambda each: each.number)


def _caller(call: ComparedCall) -> str:
    file, _, line = call.callers[0].rpartition(":") if call.callers else ("", "", "")
    return str(Place(file, int(line), "")) if file else ""
