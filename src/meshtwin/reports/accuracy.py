"""A comparison's findings: calls, and the lines that they are grouped by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshtwin.reports import choices
from meshtwin.reports.compared_call import Outcome
from meshtwin.reports.distances import Distance, total
from meshtwin.reports.hook import Event
from meshtwin.reports.places import CallSite, Place, Stack, site_of, way_to
from meshtwin.reports.remedies import Remedy
from meshtwin.text import columns, counted, percent, printable

Key = tuple[str, CallSite]  # an op and its site
_MOST_ROWS = 12
_MENDED = 0.2  # of the error
_HELPS = 0.9  # likewise


@dataclass(frozen=True)
class ComparedCall:
    """One run of one op. Of several results, the worst counts."""

    number: int  # in the order of the run
    op: str
    file: str
    line: int
    callers: tuple[str, ...]  # file:line, from the inside out
    result: str
    own_error: float
    own_gain: float  # the part of that by which the result is too large on the whole, or if negative, too small
    accumulated_error: float
    pcc: float
    nans: int
    infinities: int
    module: str | None = None


@dataclass(frozen=True)
class ComparedLine:
    """The calls of one op from one line. Each figure is the worst that any of them has."""

    file: str
    line: int
    op: str
    via: str  # the way to the call with the worst own error
    worst_call: int  # which of `calls` that is, from 0
    module: str | None  # the PyTorch model's module that it computes, if one ran
    result: str  # of that call, as is the gain
    own_error: float
    own_gain: float
    accumulated_error: float
    pcc: float
    remedies: list[Remedy]  # all that TTNN accepts, if it is among the worst lines; first the one to try
    calls: list[ComparedCall] = field(repr=False)


@dataclass(frozen=True)
class Gap:
    """Calls whose ideal could not be followed. What they wrote counts as exact from there on."""

    file: str
    line: int
    op: str
    reason: str
    calls: int


class Findings:
    def __init__(self, events: Sequence[Event], remedies: dict[Key, list[Remedy]], modules: Mapping[int, str]) -> None:
        groups: dict[Key, list[tuple[ComparedCall, Stack]]] = {}
        callers: dict[Stack, tuple[str, ...]] = {}
        self.calls: list[ComparedCall] = []
        self.first_nonfinite: ComparedCall | None = None
        for event in events:
            if event.outcomes:
                if event.stack not in callers:
                    callers[event.stack] = tuple(f"{each.file}:{each.line}" for each in event.stack[1:])
                self.calls.append(call := _call(len(self.calls), event, callers[event.stack], modules))
                groups.setdefault(key_of(event), []).append((call, event.stack))
                if self.first_nonfinite is None and _is_alarming(call, event):
                    self.first_nonfinite = call
        lines = ((key, _line(calls, remedies.get(key, []))) for key, calls in groups.items())
        ranked = sorted(lines, key=lambda each: -each[1].own_error)
        self.lines, self.tried = [line for _, line in ranked], [line for key, line in ranked if key in remedies]
        gaps = Counter((*each.stack[0][:2], each.op, each.gap) for each in events if each.gap)
        self.gaps = [Gap(*key, count) for key, count in gaps.items()]
        self.choices = choices.by_line((each.op, each.stack, each.choice) for each in events if each.choice)

    def table(self) -> str:
        parts = [self._ranking() if self.calls else "No op or upload of floats ran, so there is nothing to compare."]
        parts += [_advice(each) for each in self.tried]
        parts += [choices.table(self.choices)] if self.choices else []
        if (call := self.first_nonfinite) is not None:
            parts.append(f"The first {what_broke(call)}: {where(call)} {call.op}, call {call.number + 1:,} of the run.")
        if self.gaps:
            rows = [f"  {where(x)} {x.op}, {counted(x.calls, 'call')}: {x.reason}" for x in self.gaps[:_MOST_ROWS]]
            rows += [f"  and {len(self.gaps) - _MOST_ROWS} more"] * (len(self.gaps) > _MOST_ROWS)
            parts.append("\n".join(["Not followed, so the accumulated error starts again there:", *rows]))
        return "\n\n".join(parts)

    def _ranking(self) -> str:
        shown = [each for each in self.lines[:_MOST_ROWS] if each.own_error] or self.lines[:1]
        rows = [("line", "op", "calls", "own error", "accumulated", "PCC", "worst call")]
        for each in shown:
            figures = (
                f"{len(each.calls):,}",
                percent(each.own_error),
                percent(each.accumulated_error),
                f"{each.pcc:.6f}",
            )
            rows.append((where(each), each.op, *figures, ", ".join(filter(None, [each.result, whereabouts(each)]))))
        table, last, rest = columns(rows, "<<>>>><"), self.calls[-1], self.lines[len(shown) :]
        if rest:
            bound = f"at most {percent(rest[0].own_error)}" if rest[0].own_error else "no own error"
            table.append(f"and {counted(len(rest), 'more line')}, with {bound}")
        ending = (
            f"The last, {where(last)} {last.op}, is {percent(last.accumulated_error)} off, with PCC {last.pcc:.6f}."
        )
        return "\n".join([f"{counted(len(self.calls), 'call')} against float32. {ending}", "", *table])


def key_of(event: Event) -> Key:
    return event.op, site_of(event.stack)


def where(entry: Any) -> str:
    return str(Place(entry.file, entry.line, ""))


def whereabouts(line: ComparedLine) -> str:
    """Of its worst call. A line in a loop over layers makes one call for each."""
    turn = f"call {line.worst_call + 1:,} of {len(line.calls):,}" if len(line.calls) > 1 else ""
    return ", ".join(filter(None, [line.module and f"in {printable(line.module)}", turn, line.via]))


def what_broke(call: ComparedCall) -> str:
    return f"NaN ({counted(call.nans, 'value')})" if call.nans else f"infinity ({counted(call.infinities, 'value')})"


def fault(line: ComparedLine) -> str:
    """Most of an error may be one factor, which PCC cannot see."""
    if line.own_error and abs(line.own_gain) > 0.8 * line.own_error:
        return f"{percent(abs(line.own_gain))} too {'large' if line.own_gain > 0 else 'small'}"
    return f"{percent(line.own_error)} off"


def helpful(line: ComparedLine) -> list[Remedy]:
    """Without those that only add to an earlier one, for nothing."""
    chosen: list[Remedy] = []
    for each in line.remedies:
        parts = [x for x in chosen if _is_part(x, each)]
        if each.own_error < _HELPS * min([line.own_error, *(x.own_error for x in parts)]):
            chosen.append(each)
    return chosen


def _advice(line: ComparedLine) -> str:
    rows = [
        f"  with {each.change}: {percent(each.own_error)}{' (unverified)' * (not each.verified)}"
        for each in helpful(line)
    ]
    futile = [each for each in line.remedies if each.own_error >= _HELPS * line.own_error]
    if others := [each.change for each in futile if not any(_is_part(each, x) for x in futile)]:
        rows.append(f"  no better with {'; '.join(others)}")
    heading = f"{where(line)} {line.op}, {fault(line)}"
    if line.via and not Place(line.file, 0, "").in_layer and len({each.callers[:1] for each in line.calls}) > 1:
        heading += f", when called {line.via}"  # a helper, whose caller may have made the choice
    return "\n".join([heading, *(rows or ["  no change that TTNN accepts is left to try"])])


def _is_part(remedy: Remedy, whole: Remedy) -> bool:
    return {*remedy.change.split(", ")} < {*whole.change.split(", ")}


def _call(number: int, event: Event, callers: tuple[str, ...], modules: Mapping[int, str]) -> ComparedCall:
    own = max((each.own for each in event.outcomes), key=lambda each: each.error)
    whole, place = total(each.accumulated for each in event.outcomes), event.stack[0]
    error, pcc = (
        max(each.accumulated.error for each in event.outcomes),
        min(each.accumulated.pcc for each in event.outcomes),
    )
    figures = own.error, own.gain, error, pcc, int(whole.nans), int(whole.infinities)
    return ComparedCall(
        number, event.op, place.file, place.line, callers, event.result, *figures, modules.get(event.value)
    )


def _is_alarming(call: ComparedCall, event: Event) -> bool:
    """The infinities of a mask are meant."""
    unmeant = not event.is_infinity_given or any(each.own.broken for each in event.outcomes)
    return bool(call.nans or (call.infinities and unmeant))


def _line(entries: Sequence[tuple[ComparedCall, Stack]], remedies: list[Remedy]) -> ComparedLine:
    calls, (worst, stack) = [call for call, _ in entries], max(entries, key=lambda each: each[0].own_error)
    if remedies:
        enough = max(_MENDED * worst.own_error, 1.25 * min(each.own_error for each in remedies))
        first = next(each for each in remedies if each.own_error <= enough)
        remedies = [first, *sorted((x for x in remedies if x is not first), key=lambda each: each.own_error)]
    figures = worst.own_error, worst.own_gain, max(x.accumulated_error for x in calls), min(x.pcc for x in calls)
    which = way_to(stack), calls.index(worst), worst.module
    return ComparedLine(worst.file, worst.line, worst.op, *which, worst.result, *figures, remedies, calls)


def merged(ranks: Sequence[Sequence[Any]]) -> list[Event]:
    """The ranks' events, from JSON, as those of one run. The n-th call of an op from a line is the same on all."""
    events: dict[tuple[Any, ...], Event] = {}
    for own in ranks:
        seen: Counter[tuple[Any, ...]] = Counter()
        for op, places, result, sums, is_given, gap, choice, _ in own:
            stack = tuple(Place(*each) for each in places)
            # Without files, whose folders may differ by host.
            seen[site := (op, bool(choice), *(each[1:] for each in stack))] += 1
            first = events.get(key := (*site, seen[site]), Event(op, stack, result, []))
            pairs = zip(first.outcomes or [Outcome(Distance(), Distance())] * len(sums), sums, strict=False)
            outcomes = [Outcome(*map(total, zip(*pair, strict=True))) for pair in pairs] or first.outcomes
            if choice:
                first = first._replace(choice=max(first.choice or choices.Choice(), choices.Choice(*choice)))
            events[key] = first._replace(
                outcomes=outcomes, is_infinity_given=first.is_infinity_given or is_given, gap=first.gap or gap
            )
    return list(events.values())
