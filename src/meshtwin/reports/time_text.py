"""An estimate of time as text and as HTML. It has two digits, is always called an estimate, and says what it lacks."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from importlib.resources import files
from typing import TYPE_CHECKING

from meshtwin.reports.places import Place
from meshtwin.text import columns, counted, duration, percent

if TYPE_CHECKING:
    from meshtwin.reports.time import TimeEstimate

_MOST_ROWS = 20
TRUST = (
    "These are estimates, fitted to public measurements. On programs unrelated to those, an op's time errs by 25% at "
    "the median, and one in ten by 62% or more. Times within 15% are a tie. Compilation and transfers are left out."
)


@dataclass(frozen=True)
class TimedLine:
    """All calls of one op from one line. Times are estimates, and sums over the calls."""

    file: str
    line: int
    via: str  # in a layer, the methods that led here
    op: str
    calls: int
    device_seconds: float | None  # None without a cost rule
    gap_seconds: float  # for which the chip waits before them
    bound: str  # math, DRAM, NoC, link or host
    operands: str  # of the calls that take most of the time


@dataclass(frozen=True)
class ConfigAdvice:
    """A quicker program config for one matmul. Times are estimates, for one call."""

    file: str
    line: int
    op: str
    operands: str
    seconds: float
    seconds_with_it: float
    changes_bits: bool
    python: str  # keyword arguments, to paste into the call
    replaces: list[str]  # further arguments, which must go


def where(entry: TimedLine | ConfigAdvice) -> str:
    return str(Place(entry.file, entry.line, ""))


def heading(estimate: TimeEstimate) -> str:
    lines, unknown = estimate.lines, sum(each.calls for each in estimate.unknown)
    least, ops = "at least " * bool(unknown), counted(sum(each.calls for each in lines) + unknown, "op")
    return (
        f"Estimated time on silicon: {least}{duration(estimate.device_seconds)} in "
        f"{ops}, or {least}{duration(estimate.seconds)} with the waits between them.\n"
        f"Outside a trace, the host is taken to issue an op every {estimate.host_us:g} µs."
    )


def gain(advice: ConfigAdvice) -> str:
    bits = "It changes the bits of the result" if advice.changes_bits else "The bits stay the same"
    dropped = f" Leave out {' and '.join(advice.replaces)}." * bool(advice.replaces)
    return f"an estimated {duration(advice.seconds_with_it)} in place of {duration(advice.seconds)}. {bits}.{dropped}"


def table(estimate: TimeEstimate) -> str:
    lines, whole = estimate.lines, estimate.device_seconds
    if not lines and not estimate.unknown:
        return "No op ran on a mesh, so there is no time to estimate."
    rows = [("line", "op", "calls", "estimate", "share", "bound", "operands")]
    for each in lines[:_MOST_ROWS]:
        seconds = each.device_seconds or 0.0
        figures = f"{each.calls:,}", duration(seconds), percent(seconds / whole)
        rows.append((f"{where(each)} {each.via}".rstrip(), each.op, *figures, each.bound, each.operands))
    if rest := lines[_MOST_ROWS:]:
        seconds, calls = sum(each.device_seconds or 0 for each in rest), sum(each.calls for each in rest)
        rows.append((f"{len(rest):,} more", "", f"{calls:,}", duration(seconds), percent(seconds / whole), "", ""))
    rows += [(where(each), each.op, f"{each.calls:,}", "unknown", "", "", "") for each in estimate.unknown]
    parts = [heading(estimate), "\n".join(columns(rows, "<<>>><<"))]
    if estimate.unknown:
        parts.append("An unknown op has no cost rule. It is not free, and its time comes on top of the estimate.")
    parts += [f"{where(x)}, {x.op} of {x.operands}: {gain(x)}\n    {x.python}" for x in estimate.advice]
    return "\n\n".join(
        [*parts, "\n".join([textwrap.fill(TRUST, 120), *(f"Known miss: {each}." for each in estimate.doubts)])]
    )


def section(estimate: TimeEstimate) -> str:
    """For a page that has `page.css`. The template escapes all that it is given."""
    return _rendered(estimate, is_page=False)


def page(estimate: TimeEstimate) -> str:
    return _rendered(estimate, is_page=True)


def _rendered(estimate: TimeEstimate, is_page: bool) -> str:
    import jinja2  # which no other run need wait for

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(duration=duration, percent=percent, where=where, gain=gain)
    template, style = ((files(__package__) / each).read_text(encoding="utf-8") for each in ("time.html", "page.css"))
    context = {"estimate": estimate, "heading": heading(estimate), "trust": TRUST, "is_page": is_page, "style": style}
    return environment.from_string(template).render(context)
