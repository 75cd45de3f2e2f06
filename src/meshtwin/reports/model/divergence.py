"""From a value that nothing matches to the port's lines, and to the likely cause."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from meshtwin.reports.model import causes
from meshtwin.reports.model.causes import Cause, Expected
from meshtwin.reports.model.layouts import apart, layouts
from meshtwin.reports.model.matching import EXACT, ROUNDED, WINDOW, Matcher
from meshtwin.reports.model.records import ModelRun, ModuleCall, PortValue
from meshtwin.reports.places import way_to

_AKIN = 0.3  # the correlation at which a value is taken for an attempt at the model's
_REACH = 4  # values, after the first that has the right shape
_GRAVE = 0.05  # an error that no rounding excuses, in a module that matches in other layers
_DILUTION = 15  # how much smaller a real error may become, where it joins the residual stream
_MOST_LINES = 40
_MOST_EARLIER = 6
_TRANSPOSITIONS = "transpose", "permute"
_ARITHMETIC = "add", "sub", "mul", "div"


@dataclass(frozen=True)
class PortLine:
    """A call in the port."""

    file: str
    line: int
    op: str
    via: str  # the way to it


@dataclass(frozen=True)
class LastMatch:
    """The last value that the port and the model share."""

    module: str | None  # None for the model's input, or for a value between two modules
    what: str  # in words
    at: PortLine


@dataclass(frozen=True)
class Divergence:
    """The first module of the model whose output the port does not compute."""

    module: str  # within the outermost module, whose own name is empty
    kind: str  # its class
    file: str | None
    line: int | None  # the likeliest of `lines`, or if the port just ends, its last
    via: str  # the way to it
    cause: str | None
    error: float | None  # of the port's nearest value, if one resembles the module's
    input_differs: bool  # so the mistake lies before the module, in the code of the one that calls it
    last_match: LastMatch | None
    lines: list[PortLine]  # from the last match to the module's output


class _Attempt(NamedTuple):
    value: int
    error: float | None
    cause: Cause | None


class Diagnosis:
    def __init__(self, matcher: Matcher, run: ModelRun, name_of: Callable[[ModuleCall], str]) -> None:
        self._matcher, self._records, self._run, self._name_of = matcher, matcher.records, run, name_of
        self._apparent = {_role(self._records.model[each].module) for each in run.values if each in matcher.matches}

    def of_missing(self, missing: list[int]) -> Divergence:
        number = self._likeliest(missing)
        return self._of_output(number, self._matcher.frontier(number))

    def _of_output(self, number: int, frontier: list[int]) -> Divergence:
        matcher, model = self._matcher, self._records.model
        unmatched = matcher.ancestors([number], (matcher.vouched | matcher.matches.keys() | matcher.blank) - {number})
        before = sorted(each for each in unmatched - {number} if model[each].parents and each in matcher.contexts)
        inputs = filter(None, (self._attempt(each, frontier) for each in before[-2:]))
        input = next((each for each in inputs if each.cause or each.error), None)
        output = self._attempt(number, [each for each in frontier if input is None or each > input.value])
        is_own = input is None or (output and output.cause and output.cause.is_sure and not input.cause)
        first = output if is_own else input
        between = self._leading_to([each.value for each in (output, input) if each], frontier) or frontier[:8]
        cause, suspect = first and first.cause, first and self._origin(first, between)
        if (cause is None or not cause.is_sure) and (changed := self._changed_input(number, between)):
            suspect, cause = changed
        if (cause is None or not cause.is_sure) and (dropped := self._dropped_term([*before[:1], number][0], frontier)):
            (suspect, cause), output = dropped, None
        if cause is None and (name := self._skipped_activation([*before[:1], number][0], frontier)):
            suspect, cause = frontier[0], Cause(f"the port leaves out the activation before this line, {name}")
        if not frontier and (passed := self._passed_over(number)):
            between, cause = passed
        if not frontier and cause is None:
            cause = Cause(self._why_nothing(number))
        elif any(each.drops_out for each in self._run.calls):
            cause = Cause("the model is in training mode, so its dropout is random; call eval() on it")
        error = output and output.error
        return self._divergence(number, suspect, between, cause, error, not is_own)

    def _likeliest(self, missing: list[int]) -> int:
        """The first, unless the port seems to have fused it into an op that something else made wrong."""
        matcher, model = self._matcher, self._records.model
        fused = {_role(model[each].module) for each in matcher.vouched} - self._apparent
        missing = [each for each in missing if _role(model[each].module) not in fused] or missing
        attempts = (self._attempt(each, matcher.frontier(each)[: 2 * _REACH]) for each in missing)
        if (first := next(attempts)) is None or (first.error is None and first.cause is None):
            for number, attempt in zip(missing[1:], attempts, strict=True):
                if attempt and attempt.cause and attempt.cause.is_sure and attempt.cause.term is None:
                    return number
            for number in missing:
                call = model[number].module
                if call and call.has_weights and not matcher.ancestors([number]).intersection(missing) - {number}:
                    return number
        return missing[0]

    def _passed_over(self, number: int) -> tuple[list[int], Cause] | None:
        """The port has the module's input, and goes on with the value before that."""
        matcher = self._matcher
        if (last := matcher.contexts[number].last) is None or matcher.contexts[last].last is None:
            return None
        later = [each for each in matcher.frontier(last) if each > matcher.matches[last].values[-1]]
        text = f"the port goes on with an earlier value, and no op reads {self._words(last)}, unless by way of NumPy"
        return (later[:8], Cause(text, False)) if later else None

    def _skipped_activation(self, number: int, frontier: list[int]) -> str | None:
        records, last = self._records, self._matcher.contexts[number].last
        steps = [records.port[each].op for each in frontier if not records.port[each].only_moves]
        if last is None or not steps or not any(name in steps[0] for name in ("linear", "matmul", "conv")):
            return None
        return causes.activation_between(records.expected(last), records.expected(number))

    def _dropped_term(self, number: int, frontier: list[int]) -> tuple[int, Cause] | None:
        """The value is a sum of two that the port has, and it goes on with just one."""
        matches, records = self._matcher.matches, self._records
        terms = sorted(each for each in records.model[number].parents if each in matches)
        whole = records.expected(number)
        if len(terms) != 2 or any(records.expected(each).shape != whole.shape for each in terms):
            return None
        if apart(records.expected(terms[0]) + records.expected(terms[1]), whole) > EXACT:
            return None
        read, left = set(), [x for each in frontier for x in records.port[each].lineage.port]
        while left:
            if (value := left.pop()) in records.port and value not in read:
                read.add(value)
                left += records.port[value].lineage.port if records.port[value].only_moves else []
        if read.intersection(matches[terms[0]].values):
            return None
        return matches[terms[1]].values[0], Cause(f"the port does not add {self._words(terms[0])}")

    def of_hidden(self, before: float) -> Divergence | None:
        """A mistake that rounding would excuse, or that a later match hides, but whose cause is plain."""
        matcher, model, suspects = self._matcher, self._records.model, []
        for number in (each for each in self._run.values if each < before and model[each].module is not None):
            match, context = matcher.matches.get(number), matcher.contexts[number]
            is_worse = match is not None and not match.is_given and match.error > max(EXACT, 2 * context.level)
            is_passed = match is None and number in matcher.vouched
            is_passed &= self._best_after.get(number, math.inf) > max(EXACT, 1.5 * context.level)
            if context.last is not None and (is_worse or is_passed):
                suspects.append((number, self._stretch(context.last, number)))
        for number, near in suspects[:_MOST_LINES]:
            match = matcher.matches.get(number)
            attempt = self._attempt(number, [*match.values[:1]] if match else near)
            error = (attempt and attempt.error) or 0
            if self._best_after.get(number, math.inf) < error / _DILUTION:
                continue  # the port makes up for it, as when it folds a scale or a gain into the next weight
            is_plain = attempt and attempt.cause and attempt.cause.is_sure and attempt.error
            if attempt and is_plain:
                between = self._leading_to([attempt.value], near) or [attempt.value]
                origin = self._origin(attempt, between)
                return self._divergence(number, origin, between, attempt.cause, attempt.error, False)
            is_known = _role(model[number].module) in self._apparent or (attempt and attempt.cause)
            level, slack = matcher.contexts[number].level, attempt and self._records.port[attempt.value].lineage.slack
            may_be_rounding = self._run.is_narrow or slack or level > EXACT
            if match is None and is_known and error > (max(_GRAVE, 10 * level) if may_be_rounding else EXACT):
                return self._of_output(number, near)
        return None

    def _stretch(self, last: int, number: int) -> list[int]:
        """The port's values after the last match: a few, or as in attention, all until the next match."""
        matches = self._matcher.matches
        values = self._matcher.after(matches[last].values[0])[1:]
        end = next((matches[each].values[0] for each in self._run.values if each > number and each in matches), -1)
        return [each for at, each in enumerate(values, 1) if at < 4 * _REACH or each < end <= values[-1]]

    def of_ending(self) -> Divergence | None:
        """The port has the model's result, and then sums its copies or adds the bias again."""
        matcher, port, number = self._matcher, self._records.port, self._run.calls[0].output
        if (
            number is None
            or (match := matcher.matches.get(number)) is None
            or self._records.model[number].module is None
        ):
            return None
        reached, taken = {match.values[-1]}, {x for each in matcher.matches.values() for x in each.values}
        for value in matcher.after(match.values[-1], _REACH)[1:]:
            if reached & port[value].lineage.port and value not in taken:
                attempt = self._attempt(number, [value])
                text = attempt.cause.text if attempt and attempt.cause else ""
                if attempt and ("bias is counted" in text or ("reduce" in port[value].op and "factor" in text)):
                    return self._divergence(number, value, [value], attempt.cause, attempt.error, False)
                reached |= {value} if port[value].only_moves else set()
        return None

    def is_mended(self, number: int, error: float) -> bool:
        """Whether a far better match follows from it, so that it was fused away and something else lies near it."""
        return self._best_after.get(number, math.inf) < error / 50

    @cached_property
    def _best_after(self) -> dict[int, float]:
        """For each value, the least error among the matches that are computed from it."""
        best: dict[int, float] = {}
        for number in reversed(self._run.values):
            match = self._matcher.matches.get(number)
            error = min(best.get(number, math.inf), math.inf if match is None or match.is_given else match.error)
            for parent in self._records.model[number].parents:
                best[parent] = min(best.get(parent, math.inf), error)
        return best

    def of_slight(self, number: int) -> Divergence | None:
        """The value has a match, though not to float32's rounding."""
        matcher, model, last = self._matcher, self._records.model, self._matcher.contexts[number].last
        value, start = matcher.matches[number].values[0], -1 if last is None else matcher.matches[last].values[0]
        near = [each for each in matcher.order if start < each <= value][-WINDOW:]
        passed = matcher.ancestors(model[number].parents, set(matcher.matches))
        shown = self.first_output(number)
        attempt = self._attempt(number, [value]) or _Attempt(value, matcher.matches[number].error, None)
        most = 10 * _DILUTION * matcher.matches[number].error
        near = near if len(passed) <= _MOST_EARLIER else []  # they come too late for a long stretch
        for each in sorted(passed, reverse=True):
            is_apparent = model[each].module is None or _role(model[each].module) in self._apparent
            if is_apparent and (earlier := self._attempt(each, near[:-1])) and 0 < (earlier.error or 0) < most:
                number, shown, attempt = each, self.first_output(each), earlier
        if shown is None:
            return None
        between = self._leading_to([attempt.value], near) or [attempt.value]
        is_sure = attempt.cause and attempt.cause.is_sure
        cause = attempt.cause if is_sure else Cause("a small difference, as from an epsilon or a rounded constant")
        origin = self._origin(attempt, between)
        return self._divergence(shown, origin, between, cause, attempt.error, number != shown, number)

    def is_of_epsilon(self, number: int) -> bool:
        """Whether a norm has the right input, and whole rows are off by a factor, which no rounded gain explains."""
        matcher, call = self._matcher, self._records.model[number].module
        if call is None or "norm" not in call.kinds[-1].lower() or matcher.contexts[number].level > EXACT / 10:
            return False
        if not matcher.matches.keys() >= {*call.inputs}:
            return False
        attempt = self._attempt(number, [matcher.matches[number].values[0]])
        return bool(attempt and attempt.cause and attempt.cause.text == causes.ROWS_SCALED)

    def first_output(self, number: int) -> int | None:
        """The value itself, or the first output of a module that is computed from it."""
        reached, model = {number}, self._records.model
        for each in self._run.values:
            if each == number or reached & model[each].parents:
                if model[each].module is not None:
                    return each
                reached.add(each)
        return None

    def _divergence(
        self,
        number: int,
        suspect: int | None,
        between: list[int],
        cause: Cause | None,
        error: float | None,
        input_differs: bool,
        start: int | None = None,
    ) -> Divergence:
        port, call = self._records.port, self._records.model[number].module
        assert call is not None
        last, last_match = self._matcher.contexts[number if start is None else start].last, None
        if last is not None:
            module = self._records.model[last].module
            at = _line(port[self._matcher.matches[last].values[0]])
            last_match = LastMatch(None if module is None else self._name_of(module), self._words(last), at)
        shown = [suspect] * (suspect not in between) + between
        lines = list({_line(port[x]): None for x in shown if x is not None and port[x].is_computed})[:_MOST_LINES]
        likeliest = _line(port[suspect]) if suspect is not None else next(iter(lines), last_match and last_match.at)
        file, line, via = (likeliest.file, likeliest.line, likeliest.via) if likeliest else (None, None, "")
        name, text = self._name_of(call), cause and cause.text
        return Divergence(name, call.kinds[-1], file, line, via, text, error, input_differs, last_match, lines)

    def _attempt(self, number: int, candidates: list[int]) -> _Attempt | None:
        """The value that a cause explains; or else the nearest; or else the first that has the shape."""
        whole, expected = self._records.expected(number), self._expected(number)
        nearest: _Attempt | None = None
        shaped, distance = None, 1 - _AKIN
        for at, value in enumerate(candidates):
            if shaped is not None and at > candidates.index(shaped.value) + 3 * _REACH:
                break
            readers = (self._records.port[x] for x in candidates if value in self._records.port[x].lineage.port)
            is_handed_on = any(each.only_moves or each.is_on_host or "reduce" in each.op for each in readers)
            onward = self._onward(value, candidates[at + 1 : at + 2 * _REACH])
            is_handed_on |= any("reduce" in self._records.port[each].op for each in onward)
            for layout in layouts(self._records.parts(value), whole):
                if layout.summed > 1 and is_handed_on:
                    continue  # it may yet be reduced
                if any(apart(layout.values, each) <= expected.noise for _, each in expected.earlier.values()):
                    continue  # a copy of an earlier value is no attempt at this one
                cause, error = causes.explain(layout, expected), apart(layout.values, expected.values)
                is_early = layout.summed == 1 and any(map(self._adds_a_bias, onward))
                if cause is not None and cause.text == causes.NO_BIAS and is_early:
                    continue
                if cause is not None and cause.is_sure:
                    return _Attempt(value, error if layout.summed == 1 else None, cause)
                if layout.summed > 1 or error <= expected.noise:
                    continue
                if shaped is None and not self._records.port[value].only_moves:
                    shaped = _Attempt(value, None, None)
                unlike = 1 - _correlation(layout.values, expected.values)
                is_near = shaped is None or at - candidates.index(shaped.value) < _REACH
                if cause is not None and is_near and not (nearest and nearest.cause):
                    nearest, distance = _Attempt(value, error, cause), 0.0
                elif unlike < distance / (1 if nearest is None else 4) and (is_near or unlike < 0.02):
                    nearest, distance = _Attempt(value, error, cause), unlike
        return nearest or shaped

    def _onward(self, value: int, later: list[int]) -> set[int]:
        """What the port makes of it by moves, sums and scalings alone."""
        port, reached = self._records.port, {value}
        for each in later:
            if reached & port[each].lineage.port and (port[each].only_moves or port[each].op.startswith(_ARITHMETIC)):
                reached.add(each)
        return reached - {value}

    def _adds_a_bias(self, value: int) -> bool:
        """Whether it is the sum of a matrix and a row."""
        port = self._records.port
        rows = (port[each].values for each in port[value].lineage.port & port.keys() if not port[each].is_computed)
        return port[value].op.startswith(("add", "sub")) and any(x.size == x.shape[0] * x.shape[-1] for x in rows)

    def _expected(self, number: int) -> Expected:
        records, matcher = self._records, self._matcher
        values, call = records.expected(number).flatten(0, -2), records.model[number].module
        earlier = {
            each: (self._words(each), records.expected(each).flatten(0, -2))
            for each in itertools.islice(self._nearest_before(number), _MOST_EARLIER)
            if records.expected(each).flatten(0, -2).shape == values.shape
        }
        level = matcher.contexts[number].level
        result = Expected(values, earlier, min(max(EXACT / 5, 2 * level), ROUNDED))
        if call is not None:
            bias, weight = (each and records.model_spool.get(each)[0] for each in (call.bias, call.weight))
            result.bias = bias if bias is not None and len(bias) == values.shape[1] else None
            if weight is not None and call.inputs and call.inputs[0] in earlier and len(weight) == values.shape[1]:
                result.input, result.weight = earlier[call.inputs[0]][1], weight
        return result

    def _nearest_before(self, number: int) -> Iterator[int]:
        model = self._records.model
        parents = sorted(model[number].parents & model.keys(), reverse=True)
        return iter(dict.fromkeys([*parents, *(x for each in parents for x in model[each].parents & model.keys())]))

    def _changed_input(self, number: int, between: list[int]) -> tuple[int, Cause] | None:
        """The port had the module's input, and changed it before it used it."""
        matcher = self._matcher
        if (last := matcher.contexts[number].last) is None:
            return None
        whole, words = self._records.expected(last), self._words(last)
        noise = max(EXACT, 2 * matcher.contexts[number].level)
        for value in between:
            port = self._records.port[value]
            for layout in layouts(self._records.parts(value), whole):
                if layout.summed == 1 and (ratio := causes.factor(layout.values, whole.flatten(0, -2), noise)):
                    return value, Cause(f"a constant factor: the port multiplies {words} by {causes.in_words(ratio)}")
            shape = port.values.shape
            is_of_last = matcher.matches[last].values[0] in port.lineage.port
            if port.op in _TRANSPOSITIONS and is_of_last and len(shape) > 2 and shape[-1] == shape[-2]:
                return value, Cause(f"a transposition: the port transposes {words}, which is square")
        if (view := matcher.matches[last].view.name) and between and "shards" not in view:
            return between[0], Cause(f"the port has {words} {view}; see that it is used so", False)
        return None

    def _leading_to(self, ends: list[int], among: list[int]) -> list[int]:
        needed = set(ends)
        for value in reversed(among):
            if value in needed:
                needed |= self._records.port[value].lineage.port
        return [each for each in among if each in needed]

    def _origin(self, attempt: _Attempt, between: list[int]) -> int:
        """The op that made the values, and not the collectives and reshapes that handed them on."""
        port, value = self._records.port, attempt.value
        if attempt.cause is not None and (match := self._matcher.matches.get(attempt.cause.term or -1)) is not None:
            taken = {x for each in self._matcher.matches.values() for x in each.values}
            steps = sorted({*between, *(port[value].lineage.port & port.keys() - taken)})  # with another branch's
            users = (each for each in steps if port[each].lineage.port.intersection(match.values))
            return next(users, value)
        text = attempt.cause.text if attempt.cause else ""
        scalings = [
            x
            for x in between
            if x <= value and port[x].op.startswith(("mul", "div")) and len(port[x].lineage.port) == 1
        ]
        if "constant factor" in text and scalings:
            return scalings[-1]
        is_of_bias = "bias is" in text or "same vector" in text
        while sources := port[value].lineage.port.intersection(between):
            if not (port[value].only_moves or (self._adds_a_bias(value) and not is_of_bias)):
                break
            value = max(sources, key=lambda each: (port[each].is_computed, each))
        return value

    def _why_nothing(self, number: int) -> str:
        if self._matcher.contexts[number].last is None:
            return "no result of the port resembles it"
        return "the port ends before it, or goes on by way of NumPy, where ideals cannot follow"

    def _words(self, number: int) -> str:
        if (call := self._records.model[number].module) is not None:
            return f"the output of {self._name_of(call) or 'the model'}"
        taker = next((each for each in self._run.calls if number in each.inputs), None)
        return f"the input of {(taker and self._name_of(taker)) or 'the model'}"


def _role(call: ModuleCall | None) -> tuple[str, ...]:
    """The same in every layer."""
    return () if call is None else (*(each for each in call.path if not each.isdigit()), call.kinds[-1])


def _line(value: PortValue) -> PortLine:
    return PortLine(value.stack[0].file, value.stack[0].line, value.op, way_to(value.stack))


def _correlation(one: torch.Tensor, other: torch.Tensor) -> float:
    """Every row counts alike."""
    one, other = (torch.nn.functional.normalize(each - each.mean(), dim=1) for each in (one, other))
    return abs(float((one * other).sum() / (one.norm() * other.norm()).clamp(min=1e-30)))
