"""Walks the model's values in order, and finds each among the port's ideals."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from meshtwin.reports.model.layouts import apart, layouts
from meshtwin.reports.model.probes import PLAIN, Probes, View, views_of, width_for
from meshtwin.reports.model.records import ModelRun, ModuleCall, Records

EXACT = 1e-4  # float32's rounding, with room for a deep model
GROWTH = 4  # of an error that is already there, from one value to the next
ROUNDED = 0.02  # what may come of rounding a weight or a table to bfloat16 on one side only
WINDOW = 48  # values of the port, after the last match, among which the next is looked for at first
_SLIGHT = 0.01  # the walk goes on past a difference this small, since a graver one may follow
_LOOSEST = 0.1
_PATIENCE = 16  # values in a row that may lack a match, before only a search of the whole port is left
_SEARCHES = 4  # of the model's values after a miss, for which that search is made


class Match(NamedTuple):
    values: tuple[int, ...]  # of the port. There are several if it works token by token, or user by user.
    error: float
    view: View
    rows: tuple[int, ...] | None  # those that the port computes, if that is only some
    is_given: bool  # the port uploaded it, and so vouches for nothing before it


class Context(NamedTuple):
    """What the matches before a value say of it."""

    last: int | None = None  # the model's value whose match comes latest in the port
    level: float = 0.0  # the error so far
    rows: tuple[int, tuple[int, ...]] | None = None  # a height, and the rows of it that the port computes


class Matcher:
    def __init__(self, records: Records, since: int) -> None:
        self.records, self.order = records, [each for each in records.port if each >= since]
        self.matches: dict[int, Match] = {}
        self.contexts: dict[int, Context] = {}
        self.vouched: set[int] = set()  # values that a match is computed from, which the port may have fused away
        self.blank: set[int] = set()  # values such as masks, which would match anything or nothing
        self._tried: dict[int, int | None] = {}
        self._given: set[int] = set()
        self._searched: set[int] = set()
        self._fused: set[tuple[int, tuple[str, ...]]] = set()  # modules that an earlier run has shown to be
        self._cursor, self._looks = 0, 40_000 + 20 * len(self.order)

    @property
    def is_tired(self) -> bool:
        """Searches are rationed, so that many runs of a model that the port never follows take linear time."""
        return self._looks < 0

    def follow(self, run: ModelRun, later: Sequence[ModelRun]) -> list[int]:
        """The first few outputs that should have a match and have none. The `later` runs may go on from them."""
        while True:
            self._walk(run)
            if next(self._missing(run), None) is not None:
                for each in self._fed_by(run, later):
                    self._walk(each)
            missing = list(itertools.islice(self._missing(run), _SEARCHES + 2))
            if not missing or not any(self._search(each, run) for each in self._suspects(run, missing[0])):
                break
        for call in run.calls:
            if call.output in self.vouched and call.output not in self.matches:
                self._fused.add((call.family, call.path))
        found = [self.matches[each].values[0] for each in run.values if each in self.matches]
        self._cursor = max(found, default=self._cursor)
        return missing

    def ancestors(self, numbers: Iterable[int], *stops: Container[int]) -> set[int]:
        """With the values themselves, and no further than any of `stops`."""
        seen: set[int] = set()
        left = list(numbers)
        while left:
            number = left.pop()
            if number in self.records.model and not any(number in each for each in (seen, *stops)):
                seen.add(number)
                left += self.records.model[number].parents
        return seen

    def after(self, value: int, count: int = WINDOW) -> list[int]:
        """The port's values from this one on."""
        return self.order[(at := bisect_left(self.order, value)) : at + count]

    def _fed_by(self, run: ModelRun, later: Sequence[ModelRun]) -> Iterator[ModelRun]:
        values = set(run.values)
        for each in later:
            if any(self.records.model[number].parents & values for number in each.values):
                values.update(each.values)
                yield each

    def _walk(self, run: ModelRun) -> None:
        misses = 0
        for number in run.values:
            self.contexts[number] = context = self._context(number)
            call = self.records.model[number].module
            is_fused = call is not None and (call.family, call.path) in self._fused
            is_new = number not in self.matches and self._tried.get(number, -1) != context.last
            if is_new and misses < _PATIENCE and not is_fused:
                self._tried[number] = context.last
                starts = (self._cursor,) if context.last is None else self.matches[context.last].values
                near = [sorted({x for each in starts for x in self.after(each, n)}) for n in (WINDOW, WINDOW // 4)]
                if context.last is None and not self.records.model[number].parents:
                    near[0] += [each for each in self.order[:WINDOW] if each < self._cursor]
                self._find(number, run, *near)
            misses = 0 if number in self.matches else misses + 1

    def _context(self, number: int) -> Context:
        lasts: list[int] = []
        level, rows = 0.0, None
        for parent in self.records.model[number].parents & self.contexts.keys():
            before = self.contexts[parent]
            if (match := self.matches.get(parent)) is not None:
                is_mended = match.error < before.level / 50
                height = self.records.model[parent].values.size // (1, *self.records.model[parent].values.shape)[-1]
                kept = (height, match.rows) if match.rows else before.rows
                before = Context(parent, match.error if is_mended else max(match.error, before.level), kept)
            lasts += [] if before.last is None else [before.last]
            level, rows = max(level, before.level), rows or before.rows
        return Context(max(lasts, key=lambda each: self.matches[each].values[-1]) if lasts else None, level, rows)

    def _missing(self, run: ModelRun) -> Iterator[int]:
        model = self.records.model
        given = self._given.intersection(run.values)
        outputs = [each for each in run.values if model[each].module is not None]
        result = [run.calls[0].output] if run.calls[0].output is not None else outputs[-1:] * run.is_whole
        used = [each for each in outputs if model[each].is_used and each not in given]
        needed = self.ancestors(used or result, self.vouched, given)
        wanted = self.ancestors([*used, *result] or outputs[-1:], self.vouched)
        on_the_host = self.ancestors(given, self.vouched)
        for number in outputs:
            if number in wanted and number not in self.matches and number not in self.blank:
                if self.contexts[number].last is None:
                    call = model[number].module
                    is_table = not (model[number].parents or run.is_handed_over or (call and call.has_weights))
                    if number in needed and number not in on_the_host and not is_table:  # such as rotary tables
                        yield number
                elif number in needed or self.frontier(number):
                    yield number

    def frontier(self, number: int) -> list[int]:
        """The port's values that follow from the last match before this value, and that nothing accounts for."""
        port, last = self.records.port, self.contexts[number].last
        start = self._cursor if last is None else self.matches[last].values[0]
        recent = itertools.islice(reversed(self.matches.items()), 8 * WINDOW)
        sizes = {x: self.records.model[each].values.size for each, match in recent for x in match.values}
        explained, left = set(), list(sizes)
        while left:
            if (value := left.pop()) not in explained and value >= start and value in port:
                explained.add(value)
                left += port[value].lineage.port
        explained -= {x for x, size in sizes.items() if port[x].values.size > 1.4 * size and not port[x].only_moves}
        reached, found = {start}, []
        for value in self.after(start, 4 * WINDOW):
            if last is None or reached & port[value].lineage.port:
                reached.add(value)
                is_news = port[value].is_computed and value not in explained and (last is None or value != start)
                found += [value] * is_news
        on_mesh = [each for each in found if not port[each].is_on_host]
        return found[:WINDOW] if on_mesh else []

    def _suspects(self, run: ModelRun, missing: int) -> Iterator[int]:
        """The values whose match, anywhere in the port, would clear the missing one, or show where the port starts."""
        model, call = self.records.model, self.records.model[missing].module
        if self.contexts[missing].last is None:
            yield from run.calls[0].inputs
            yield from [each for each in run.values if model[each].is_used][:_PATIENCE]
        yield from [each for each in run.values if each >= missing and each not in self.matches][:_SEARCHES]
        yield from sorted(model[missing].parents)[-_SEARCHES:]
        yield from (each.output for each in _callers(call) if each.output is not None)

    def _search(self, number: int, run: ModelRun) -> bool:
        if number in self._searched or number in self.matches or number not in self.contexts or self.is_tired:
            return False
        self._searched.add(number)
        last = self.contexts[number].last
        at = bisect_left(self.order, self._cursor if last is None else self.matches[last].values[0])
        self._looks -= len(self.order)
        later = self.order[at:]
        self._find(number, run, later + self.order[:at], later[: 2 * WINDOW])
        return number in self.matches or number in self.blank

    def _find(self, number: int, run: ModelRun, candidates: Sequence[int], nearest: Sequence[int]) -> None:
        """The rarer views are tried on the `nearest` alone."""
        expected = self.records.expected(number)
        if expected.min() == expected.max():
            self.blank.add(number)
            return
        best = None
        for at, view in enumerate(views_of(expected)):
            match = self._in_view(number, run, view, expected, nearest if at > 1 else candidates)
            if match is not None and (best is None or match.error < best.error / 2):
                best = match
            if best is not None and best.error <= max(EXACT, GROWTH * self.contexts[number].level):
                break
        if best is not None:
            self.matches[number] = best
            if best.is_given:
                self._given.add(number)
            else:
                self.vouched |= self.ancestors([number], self.vouched, self._given)

    def _in_view(
        self, number: int, run: ModelRun, view: View, expected: torch.Tensor, candidates: Sequence[int]
    ) -> Match | None:
        """A value that the port computes is preferred to the same that it uploads, as a golden output may be."""
        context, seen, port = self.contexts[number], view.model(expected), self.records.port
        height = seen.numel() // seen.shape[-1]
        rows = context.rows[1] if context.rows and context.rows[0] == height else None
        may_be_computed = bool(self.records.model[number].parents or self.records.model[number].module)
        sets: dict[tuple[int, bool], Probes] = {}
        best: dict[bool, Match] = {}
        loosest = 0.0
        for value in candidates:
            is_table = port[value].values.size > 32 * max(expected.numel(), 4 * expected.shape[-1])
            if (is_given := not port[value].is_computed) and (run.is_handed_over or is_table):
                continue
            slack = max(port[value].lineage.slack, ROUNDED * run.is_narrow, _SLIGHT)
            tolerance = max(slack, min(GROWTH * context.level, _LOOSEST))
            values = view.port(self.records.parts(value))
            width = width_for(view, seen.shape[-1], values.shape[-1])
            if width < min(seen.shape[-1], 4):
                continue
            if (width, is_given) not in sets:
                sets[width, is_given] = Probes(seen, width, rows)
            if not (probes := sets[width, is_given]).look_in(value, values, tolerance):
                continue
            loosest = max(loosest, tolerance)
            if (error := _mean(probes.errors)) <= tolerance:
                sources = tuple(probes.found_in.unique().tolist())
                if view is PLAIN and len(sources) == 1 and rows is None:
                    error = max(error, _whole_error(self.records.parts(sources[0]), expected, tolerance))
                if error > tolerance:
                    del sets[width, is_given]
                    continue
                best[is_given] = Match(sources, error, view, rows, is_given)
                if error <= max(EXACT, context.level) and not (is_given and may_be_computed):
                    break
        if best:
            return min(best.values(), key=lambda each: max(each.error, EXACT) * (1 + each.is_given))
        partial = (self._in_part(number, view, each, key[1], loosest) for key, each in sets.items() if view is PLAIN)
        return next(filter(None, partial), None)

    def _in_part(self, number: int, view: View, probes: Probes, is_given: bool, tolerance: float) -> Match | None:
        """A port may start with fewer rows than the model, and may later go on with the last alone."""
        rows = tuple(
            row for row in probes.rows.unique().tolist() if _mean(probes.errors[probes.rows == row]) <= tolerance
        )
        if not rows:
            return None
        kept = torch.isin(probes.rows, torch.tensor(rows))
        sources, last = tuple(probes.found_in[kept].unique().tolist()), self.contexts[number].last
        sizes = [self.records.port[each].values.size for each in sources]
        if max(sizes) >= self.records.model[number].values.size:
            return None
        if last is not None:
            is_fewer = 2 * sum(sizes) <= self.records.model[number].values.size
            is_every_step = len(sources) >= len(self.matches[last].values) or len(rows) == 1
            if not (is_fewer and is_every_step and rows[-1] == probes.height - 1):
                return None
        return Match(sources, _mean(probes.errors[kept]), view, rows, is_given)


def _callers(call: ModuleCall | None) -> Iterator[ModuleCall]:
    while call is not None and (call := call.caller) is not None:
        yield call


def _mean(errors: torch.Tensor) -> float:
    return float(errors.square().mean().sqrt())


def _whole_error(parts: torch.Tensor, expected: torch.Tensor, tolerance: float) -> float:
    """Probes may miss a few wrong rows or columns, and copies that lack a bias. A plain layout shows them."""
    matrix = expected.flatten(0, -2)
    if len(parts) > 1 and parts[0].shape[-1] == matrix.shape[-1] and parts[0].numel() == matrix.numel():
        copies = parts.flatten(1, -2)
        gaps = copies - copies[0]
        if len(matrix) > 1 and gaps.any() and apart(gaps[:, :1].expand_as(gaps), gaps) < _SLIGHT:
            return max(apart(each, matrix) for each in copies)
    if parts.numel() != matrix.numel():
        return 0.0
    limit = 3 * tolerance * (matrix.abs() + matrix.abs().mean())
    for layout in layouts(parts, expected):
        if layout.is_exact and ((layout.values - matrix).abs() <= limit).float().mean() > 0.9:
            return apart(layout.values, matrix)
    return 0.0
