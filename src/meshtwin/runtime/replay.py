"""Running a trace's steps again: from tapes where the back end has them, and otherwise one by one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from meshtwin import fabric
from meshtwin.backends.protocol import Backend
from meshtwin.runtime import following, profile
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.hazards import Tracker
from meshtwin.runtime.settings import current_backend, get_numerics
from meshtwin.runtime.source import Line
from meshtwin.runtime.store import Store
from meshtwin.runtime.tape import Move, Tape

_PATIENCE = 4  # after so many tapes in a row were never played, one is made only at every such replay


class Step(NamedTuple):
    run: Callable[[Backend], None]
    line: Line
    reads: list[tuple[Store, weakref.ref[Buffer]]]
    writes: list[Store]
    watch: Callable[[], None] | None  # a collective's search for races, with which `run` begins
    move: Move | None  # if the rest of `run` is repeatable


class Aside(Step):
    """A step for the comparison that saw the capture. Tapes do without it."""


class Player:
    """`rewritten` are the stores that the steps write before they read them."""

    def __init__(self, steps: Sequence[Step], hazards: Tracker, rewritten: Set[Store]) -> None:
        self._steps, self._hazards, self._rewritten = list(steps), hazards, rewritten
        self._changing: set[Store] = set()
        self._stretches: list[_Stretch] = []
        self._settings: object = None

    def replay(self) -> None:
        backend = current_backend()
        settings, last = (backend, get_numerics(), torch.get_num_threads()), self._settings
        if profile.running or following.follower is not None or fabric.current().size > 1 or not backend.recorder:
            self._one_by_one(self._steps, backend)
            return
        self._settings = settings
        if settings != last:  # this replay also makes the tables and programs that ops keep
            self._stretches = []
            self._one_by_one(self._steps, backend)
            return
        self._stretches = stretches = self._stretches or list(map(_Stretch, _cut(self._steps)))
        for number, stretch in enumerate(stretches):
            self._play(stretch, islice(stretches, number), backend, backend.recorder)

    def _play(
        self, stretch: _Stretch, earlier: Iterable[_Stretch], backend: Backend, new_recorder: Callable[[], object]
    ) -> None:
        tape, watch = stretch.tape, partial(stretch.watch, self._hazards)
        if tape is not None and tape.play(watch):
            stretch.misses = 0
            return
        self._changing.update(tape.replaced_inputs() if tape else ())
        stretch.tape, stretch.misses = None, stretch.misses + 1
        if not stretch.moves or (stretch.misses > _PATIENCE and stretch.misses % _PATIENCE):
            self._one_by_one(stretch.steps, backend)
            return
        watch()
        to_come = self._rewritten - {store for each in earlier for step in each.steps for store in step.writes}
        tape = Tape(stretch.moves, new_recorder(), fabric.current(), self._changing, to_come)
        if unfit := set(map(id, tape.unfit)):
            self._steps = [each._replace(move=None) if id(each.move) in unfit else each for each in self._steps]
            self._stretches = []
        else:
            stretch.tape = tape

    def _one_by_one(self, steps: Sequence[Step], backend: Backend) -> None:
        for run, line, reads, _, _, _ in steps:
            for store, reference in reads:
                store.bring(backend)
                if (buffer := reference()) is not None:
                    self._hazards.read(buffer, line)
            run(backend)


class _Stretch:
    """Steps that all have a move, or none."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.moves, self.misses = steps, [each.move for each in steps if each.move], 0
        self.tape: Tape | None = None
        watched = (([ref for _, ref in each.reads if ref() is not None], each.line, each.watch) for each in steps)
        self._watched = [each for each in watched if each[0] or each[2]]

    def watch(self, hazards: Tracker) -> None:
        """Races depend on the order of the steps alone, so they can be looked for ahead of the work."""
        for reads, line, watch in self._watched:
            for reference in reads:
                if (buffer := reference()) is not None and buffer.reading is not None:
                    hazards.read(buffer, line)
            if watch is not None:
                watch()


def _cut(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """A tape reads its indices before it starts, so it cannot also make them."""
    stretch: list[Step] = []
    written: set[Store] = set()
    for step in (each for each in steps if type(each) is not Aside):
        changes_kind = stretch and (step.move is None) != (stretch[0].move is None)
        if changes_kind or (step.move and written.intersection(step.move.indices)):
            yield stretch
            stretch, written = [], set()
        stretch.append(step)
        written.update(step.move.targets if step.move else ())
    yield stretch
