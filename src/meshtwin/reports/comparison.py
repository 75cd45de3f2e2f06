"""`meshtwin.compare()`: where a program's results leave their float32 meaning."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple
from operator import itemgetter
from typing import Any

import torch

from meshtwin import fabric
from meshtwin.fabric import documents
from meshtwin.reports import page
from meshtwin.reports.accuracy import ComparedCall, ComparedLine, Findings, Gap, Key, key_of, merged
from meshtwin.reports.choices import ChangedChoice
from meshtwin.reports.golden import Handle
from meshtwin.reports.hook import ComparisonHook, Event, listening
from meshtwin.reports.host_values import is_plain, unwatched
from meshtwin.reports.memory import MemoryUse, memory_use
from meshtwin.reports.model.divergence import Divergence
from meshtwin.reports.model.records import Records, next_number
from meshtwin.reports.model.verdict import Reference, Scope, Verdict
from meshtwin.reports.places import Place
from meshtwin.reports.remedies import Case, Remedy
from meshtwin.reports.time import TimeEstimate
from meshtwin.runtime import observers
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.files import replacing
from meshtwin.runtime.observers import attached
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec.value import instance, optional
from meshtwin.text import one_line

FORMAT_VERSION = 1
_WORST_LINES = 5  # whose remedies are tried
_ROUNDING = 0.0025  # what bfloat16 costs any result, so that there is nothing to mend
_NOTABLE = 0.1  # of the worst line's error


class Comparison:
    """What `with meshtwin.compare()` found. Remedies, and the other ranks' devices, are added when the block ends."""

    def __init__(self, memory: MemoryUse) -> None:
        self.memory, self.time = memory, TimeEstimate()
        self._events: list[Event] = []
        self._cases: dict[Key, tuple[float, Case]] = {}  # the worst call of each of the worst lines
        self._remedies: dict[Key, tuple[float, list[Remedy]]] = {}  # with the error that they set out from
        self._hook: ComparisonHook | None = None
        self._found: Findings | None = None
        self._verdict, self._since = Verdict(), next_number()
        self._scope: Scope | None = None

    @property
    def divergence(self) -> Divergence | None:
        """The first of the PyTorch model's modules that the port does not follow. It is known once the block ends."""
        return self._ended("divergence").divergence

    @property
    def reference(self) -> Reference:
        """The PyTorch models that the port was held to, and how far it follows them."""
        return self._ended("reference").reference

    def expect(self, name: str, value: torch.Tensor) -> None:
        """Hand over a tensor that the port must compute somewhere in the block, before or after this call.

        The first that it does not compute is the `divergence`, with `name` as its module.
        """
        instance("name", name, str)
        if not (is_plain(instance("value", value, torch.Tensor)) and value.is_floating_point() and value.numel()):
            raise ValueError(f"value must be a dense tensor of floats, not {value.dtype} {list(value.shape)}")
        if self._hook is None:
            raise ValueError("the comparison has ended; call expect() inside the with block")
        with unwatched():
            self._hook.modules.hand_over(name, value)

    @property
    def lines(self) -> list[ComparedLine]:
        """By own error, the worst first."""
        return self._findings().lines

    @property
    def calls(self) -> list[ComparedCall]:
        """In the order of the run."""
        return self._findings().calls

    @property
    def first_nonfinite(self) -> ComparedCall | None:
        """The first call that made a NaN, or an infinity that the program did not ask for."""
        return self._findings().first_nonfinite

    @property
    def gaps(self) -> list[Gap]:
        """The calls that could not be followed."""
        return self._findings().gaps

    @property
    def choices(self) -> list[ChangedChoice]:
        """The lines at which `topk` or `argmax` chose other entries than it would have in float32."""
        return self._findings().choices

    def ideal(self, tensor: Tensor) -> list[torch.Tensor]:
        """The ideal of each of a tensor's parts that this rank has."""
        x = Handle(allocated("tensor", tensor))
        if self._hook is None:
            raise ValueError("the comparison has ended, and its ideals are freed; call ideal() inside the with block")
        parts = self._hook.golden.read(x)[1]
        return [parts[device].clone() for device in x.devices if device in parts]

    def table(self) -> str:
        """Plain text: how far the port follows the model, then the worst lines, and what mends them."""
        parts = [self._verdict.table()] if self._hook is None and (self.calls or self._verdict.divergence) else []
        return "\n\n".join([*parts, self._findings().table()])

    def write_json(self, path: str | os.PathLike[str]) -> None:
        """Every line and call. Among several ranks, only the first writes."""
        first = self.first_nonfinite
        document = {
            "format_version": FORMAT_VERSION,
            "reference": self._verdict.reference,
            "divergence": self._verdict.divergence,
            "lines": self.lines,
            "first_nonfinite": first,
            "gaps": self.gaps,
            "choices": self.choices,
            "memory": {name: asdict(each) for name, each in self.memory.peaks.items()},
        }
        _write(path, lambda: json.dumps(document, default=vars, allow_nan=False) + "\n")

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no other file. Among several ranks, only the first writes."""
        _write(path, lambda: page.render(self._findings(), self._verdict, self.memory, self.time))

    def _repr_html_(self) -> str:
        """The page, for Jupyter. A frame keeps its styles apart from the notebook's."""
        text = page.render(self._findings(), self._verdict, self.memory, self.time)
        text = html.escape(text.replace("<title>", '<base href="about:srcdoc"><title>', 1))
        return f'<iframe sandbox srcdoc="{text}" style="width: 100%; height: 760px; border: 0"></iframe>'

    def _ended(self, name: str) -> Verdict:
        if self._hook is not None:
            raise ValueError(f"{name} is known once both the port and the model have run; read it after the with block")
        return self._verdict

    def _hold_to_model(self, records: Records) -> None:
        if fabric.current().size > 1:
            if records.runs:
                self._verdict.note("Modules ran, but only a run on one rank is held to them.")
            return
        self._found = None
        try:
            with unwatched(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
                self._verdict.add(records, self._since, self._scope)
        except (OSError, MemoryError, RuntimeError) as error:
            self._verdict.note(f"The port could not be held to the model: {one_line(str(error))[:200]}")
        if any(each.choice and each.choice.changed for each in self._events):
            self._verdict.blame_choices()

    def _findings(self) -> Findings:
        if self._found is None:
            self._found = Findings(
                self._events, {key: each for key, (_, each) in self._remedies.items()}, self._verdict.modules
            )
        return self._found

    def _add(self, event: Event, case: Callable[[], Case] | None) -> None:
        self._events.append(event)
        self._found, cases = None, self._cases
        if case is None or not (error := max(each.own.error for each in event.outcomes)):
            return
        if error < _ROUNDING and "float32" not in event.result:
            return
        if (key := key_of(event)) not in cases and len(cases) == _WORST_LINES:
            mildest = min(cases, key=lambda each: cases[each][0])
            if cases[mildest][0] >= error:
                return
            del cases[mildest]
        if key not in cases or error > cases[key][0]:
            with suppress(Exception):  # such as a lack of memory, which must not end the program
                cases[key] = error, case()

    def _try_remedies(self) -> None:
        worst = max((error for error, _ in self._cases.values()), default=0)
        while self._cases:
            key, (error, case) = self._cases.popitem()
            if error >= _NOTABLE * worst:
                self._remedies[key] = error, list(case.remedies())
        self._found = None

    def _meet_other_ranks(self) -> None:
        transport = fabric.current()
        if transport.size == 1:
            return
        transport.note("collecting a comparison")
        transport.agree()
        own: Any = self._events, [(error, key, [*map(astuple, x)]) for key, (error, x) in self._remedies.items()]
        ranks = documents.from_every_rank(transport, own)
        self._events, self._found = merged([events for events, _ in ranks]), None
        tried = sorted((each for _, lines in ranks for each in lines), key=itemgetter(0))  # a line keeps its worst
        for error, (op, (place, methods)), remedies in tried:
            self._remedies[op, (Place(*place), methods)] = error, [Remedy(*each) for each in remedies]


@contextmanager
def compare(reference: torch.nn.Module | None = None) -> Iterator[Comparison]:
    """Hold every op inside a `with` block to its float32 meaning, and the port to the PyTorch modules that run there.

    No bit of the block's own results changes.

    Args:
        reference: The one model to hold the port to, within which modules are named. Run it, or some of its modules,
            inside the block. By default, every module that runs there counts.

    Returns:
        A `Comparison`, which is whole once the block has ended.

    Example:
        >>> x = ttnn.from_torch(torch.randn(32, 32), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> with ttnn.compare() as found:
        ...     y = ttnn.matmul(x, x)
        >>> [line.op for line in found.lines]
        ['matmul']
    """
    if is_dry_run():
        raise ValueError("a dry run has no values to compare; leave out either the comparison or --dry")
    optional("reference", reference, torch.nn.Module)
    ended_well = False
    with memory_use() as memory:
        result = Comparison(memory)
        try:
            with listening(result) as hook, attached(result.time):
                result._hook = hook
                if reference is not None:
                    hook.modules.learn(reference)
                    result._scope = hook.modules.place(reference)[:2]
                try:
                    yield result
                except (Exception, SystemExit):
                    result._hold_to_model(hook.modules.records)  # a failed check of the PCC is the usual end
                    raise
                result._hold_to_model(hook.modules.records)
            ended_well = True
        except (Exception, SystemExit):
            result._try_remedies()  # what came before a failure often explains it
            raise
        finally:
            result._hook = None
    if ended_well:  # otherwise other ranks may have gone
        result._try_remedies()
        result._meet_other_ranks()


def end_of_test() -> None:
    """Tests often draw the same values, so one test's port must not answer for another's model."""
    for hook in observers.active:
        if isinstance(hook, ComparisonHook) and hook.modules.records.port:
            hook.settle()


def _write(path: str | os.PathLike[str], text: Callable[[], str]) -> None:
    if fabric.current().rank == 0:
        with replacing(path) as draft:
            draft.write_text(text(), encoding="utf-8", errors="replace")
