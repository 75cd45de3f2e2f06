"""How far the port follows the model, over all of the model's runs."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from meshtwin.reports.model.causes import GELUS, GELUS_APART, HINT_FOR_ROWS, activation_between
from meshtwin.reports.model.divergence import Diagnosis, Divergence, PortLine
from meshtwin.reports.model.matching import EXACT, GROWTH, WINDOW, Matcher
from meshtwin.reports.model.records import ModelRun, ModuleCall, Records
from meshtwin.reports.places import Place
from meshtwin.text import columns, counted, percent, printable

_NEXT_RUNS = 4  # in which a match may vouch for the result of the one before
_GROWS = 0.003  # a difference of this size may be what a later, graver one has grown from
_MOST_NOTES = 5
_WIDTH = 118
Scope = tuple[int, tuple[str, ...]]  # a model's family, and its path in that


@dataclass
class Reference:
    """What the port was held to. The counts are of calls of modules, and of tensors that were handed over."""

    models: list[str] = field(default_factory=list)  # their classes; empty if only rounding was measured
    modules: int = 0
    matched: int = 0
    fused: int = 0  # without a match of their own, but a later match is computed from them
    error: float = 0.0  # the largest among the matches
    notes: list[str] = field(default_factory=list)


class Verdict:
    def __init__(self) -> None:
        self.reference = Reference()
        self.divergence: Divergence | None = None
        self.modules: dict[int, str] = {}  # by value of the port: the module that it leads to
        self.is_slight = False  # the divergence is, so that a graver one would take its place

    @property
    def is_final(self) -> bool:
        return self.divergence is not None and not self.is_slight

    def note(self, text: str) -> None:
        if text not in self.reference.notes and len(self.reference.notes) < _MOST_NOTES:
            self.reference.notes.append(text)

    def blame_choices(self) -> None:
        """Rounding has changed a choice, which the model made in its own way."""
        if (found := self.divergence) is None:
            return
        self.note("Rounding changed a choice, such as a token's experts, which alone may explain this.")
        if found.cause:
            self.divergence = replace(found, cause=found.cause.replace(HINT_FOR_ROWS, "see the changed choices"))

    def add(self, records: Records, since: int, scope: Scope | None) -> None:
        """The runs since that number, and with a `scope`, only those of that model."""
        runs = [each for each in records.runs if each.number >= since and each.values and _is_in(each, scope)]
        if self.is_final or not runs:
            return
        matcher, name_of = Matcher(records, since), _namer(runs, scope)
        if not any(records.port[each].is_computed for each in matcher.order) and not runs[-1].is_handed_over:
            return
        if records.is_full:
            self.note("The run is long, so only a part of it was held to the model.")
        strangers, seen = [], set()
        for at, run in enumerate(runs, 1):
            missing, root = matcher.follow(run, runs[at : at + _NEXT_RUNS]), run.calls[0]
            is_related = any(each in matcher.matches or matcher.contexts[each].last for each in run.values)
            is_repeated = (root.family, root.path) in seen
            if missing and self._is_unsure(matcher, run, missing[0], is_repeated):
                continue
            if not (is_related or run.is_handed_over):
                strangers += [(run, missing)] if missing else []
                continue
            seen.add((root.family, root.path))
            self._count(matcher, run, name_of, bool(missing))
            self._name_values(matcher, run, name_of)
            diagnosis = Diagnosis(matcher, run, name_of)
            slight = self._look_closer(matcher, run, diagnosis, name_of, missing[0] if missing else math.inf)
            found = diagnosis.of_hidden(missing[0] if missing else math.inf)
            found = found or (diagnosis.of_missing(missing) if missing else diagnosis.of_ending())
            places = {name_of(call): each for each in run.values if (call := records.model[each].module)}
            is_origin = found and slight and places.get(slight.module, 0) < places.get(found.module, 0)
            if found and not (slight and is_origin and (slight.error or 0) > _GROWS):
                self.divergence, self.is_slight = found, False
                return
            if slight and (found or self.divergence is None):
                self.divergence, self.is_slight = slight, not found
                if found:
                    return
        for run, missing in strangers if not self.reference.models else ():
            if run.calls[0].tokens is not None or scope is not None:  # its very first module is wrong
                self._count(matcher, run, name_of, True)
                self.divergence, self.is_slight = Diagnosis(matcher, run, name_of).of_missing(missing), False
                return
            self.note(f"{run.calls[0].kinds[-1]} ran, but the port has none of its values, not even its input.")

    def _name_values(self, matcher: Matcher, run: ModelRun, name_of: Callable[[ModuleCall], str]) -> None:
        port = matcher.records.port
        for number in run.values:
            call, match = matcher.records.model[number].module, matcher.matches.get(number)
            call = call or next((x.caller for x in run.calls if number in x.inputs), None)  # between two modules
            left = list(match.values) if call and match else []
            while left:
                if call and (value := left.pop()) in port and value not in self.modules and port[value].is_computed:
                    self.modules[value] = name_of(call)
                    left += port[value].lineage.port

    def _is_unsure(self, matcher: Matcher, run: ModelRun, missing: int, is_repeated: bool) -> bool:
        """Whether a value may lack its match for no fault of the port's."""
        last, call = matcher.contexts[missing].last, matcher.records.model[missing].module
        if is_repeated and call is not None and call.tokens is not None and call.tokens == run.calls[0].tokens:
            self.note("Some runs of the model were left out, since the port did not have their tokens.")
            return True
        if matcher.is_tired:
            self.note("Some runs of the model were left out, since nothing near them in the port matches.")
            return True
        if not matcher.records.port_spool.is_full:
            return False
        if last is None:
            return True
        steps, frontier = matcher.matches[last].values, matcher.frontier(missing)
        is_over = len(steps) == 1 and frontier and frontier[-1] < matcher.order[-2:][0]  # before the records end
        return len(matcher.after(steps[-1])) < WINDOW and not is_over

    def _count(self, matcher: Matcher, run: ModelRun, name_of: Callable[[ModuleCall], str], diverges: bool) -> None:
        outputs, found = [each.output for each in run.calls if each.output is not None], self.reference
        computed = [match for each in outputs if (match := matcher.matches.get(each)) and not match.is_given]
        if not (computed or diverges):
            return  # the port runs it on the host
        root = run.calls[0]
        depth = 0 if run.is_handed_over or not name_of(root) else len(name_of(root).split("."))
        found.models = list(dict.fromkeys([*found.models, root.kinds[-1 - depth]]))
        found.modules, found.matched = found.modules + len(outputs), found.matched + len(computed)
        found.fused += sum(each in matcher.vouched and each not in matcher.matches for each in outputs)
        found.error = max([found.error, *(each.error for each in computed)])

    def _look_closer(
        self, matcher: Matcher, run: ModelRun, diagnosis: Diagnosis, name_of: Callable[[ModuleCall], str], before: float
    ) -> Divergence | None:
        """For the first match that is further off than float32's rounding and the error before it explain."""
        records, matches = matcher.records, matcher.matches
        for number in (each for each in run.values if each < before and each in matches and not matches[each].is_given):
            match, level = matches[number], matcher.contexts[number].level
            if match.error <= max(EXACT, GROWTH * level) or diagnosis.is_mended(number, match.error):
                continue
            shown = diagnosis.first_output(number)
            if shown is None or (call := records.model[shown].module) is None:
                continue
            since = (
                f"From {printable(name_of(call)) or 'its output'} on, the port is {percent(match.error)} from the model"
            )
            may_be_rounding = run.is_narrow or any(records.port[each].lineage.slack for each in match.values)
            if match.error < GELUS_APART and _is_gelu(records, number):
                self.note(f"{since}, since one has GELU's tanh form and the other the exact one.")
            elif may_be_rounding and not diagnosis.is_of_epsilon(number):
                self.note(f"{since}, which values that one side rounded beforehand may explain.")
            else:
                return diagnosis.of_slight(number)
            break
        return None

    def summary(self) -> str:
        """One sentence."""
        found, divergence = self.reference, self.divergence
        names = ["the tensors that were handed over" if x == "tensor" else printable(x) for x in found.models[:3]]
        model = " and ".join(names)
        if not found.models:
            return (
                "This measures rounding only: no PyTorch model ran with the port's values, so each op is held to "
                "itself in float32, and a mistake of logic does not show. Run the model in the same script to find one."
            )
        counts = f"{found.matched:,} of {counted(found.modules, 'output')} match"
        counts += f", and {found.fused:,} more {'is' if found.fused == 1 else 'are'} fused away" * bool(found.fused)
        if divergence is None:
            closely = "float32's rounding" if found.error <= EXACT else f"within {percent(found.error)}"
            return f"The port follows {model}, to {closely}: {counts}."
        name = printable(divergence.module) or "its output"
        if self.is_slight:
            return f"The port leaves {model} at {name} ({printable(divergence.kind)}), though only by a little."
        return f"The port stops following {model} at {name} ({printable(divergence.kind)}): {counts}."

    def details(self) -> list[tuple[str, str]]:
        if (found := self.divergence) is None:
            return []
        rows = [("Likely cause", printable(found.cause) + ".")] if found.cause else []
        if found.error is not None:
            rows.append(
                ("Difference", f"the port's nearest value is {percent(found.error)} off, without any rounding.")
            )
        if found.input_differs:
            rows.append(("Where", "its input differs already, so look at what the port does before it."))
        if (last := found.last_match) is not None:
            rows.append(
                ("Last match", f"{printable(last.what)}, at {place(last.at)} {last.at.op} {last.at.via}".strip())
            )
        return rows

    def is_likeliest(self, line: PortLine) -> bool:
        found = self.divergence
        return found is not None and (line.file, line.line, line.via) == (found.file, found.line, found.via)

    def table(self) -> str:
        rows = textwrap.wrap(self.summary(), _WIDTH)
        rows += [f"  {label}: {text}" for label, text in self.details()]
        if (found := self.divergence) is not None and found.lines:
            marks = ["->" if self.is_likeliest(each) else "" for each in found.lines]
            lines = [(mark, place(x), x.op, x.via) for mark, x in zip(marks, found.lines, strict=True)]
            rows += ["  The lines from there on:", *(f"    {each}" for each in columns(lines, "<<<<"))]
        return "\n".join([*rows, *(f"  {each}" for each in self.reference.notes)])


def place(line: PortLine) -> str:
    return str(Place(line.file, line.line, ""))


def _is_in(run: ModelRun, scope: Scope | None) -> bool:
    if scope is None or run.is_handed_over:
        return True
    return any((call.family, call.path[: len(scope[1])]) == scope for call in run.calls)


def _namer(runs: Sequence[ModelRun], scope: Scope | None) -> Callable[[ModuleCall], str]:
    """Names are within the innermost module that holds all that ran, as when a script loops over a model's layers."""
    roots: dict[int, list[tuple[str, ...]]] = {}
    for run in runs:
        if not run.is_handed_over:
            roots.setdefault(run.calls[0].family, []).append(run.calls[0].path)
    shared = {family: _common_start(paths) for family, paths in roots.items()} | dict([scope] if scope else [])

    def name_of(call: ModuleCall) -> str:
        prefix = shared.get(call.family, ())
        path = call.path[len(prefix) :] if call.path[: len(prefix)] == prefix else call.path
        return ".".join(each for each in path if each != "_orig_mod")  # which torch.compile puts there

    return name_of


def _common_start(paths: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    steps = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in steps)


def _is_gelu(records: Records, number: int) -> bool:
    values = records.expected(number)
    inputs = (records.expected(each) for each in records.model[number].parents & records.model.keys())
    return any(activation_between(each, values) in GELUS for each in inputs)
