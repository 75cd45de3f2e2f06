"""A run of a trace's steps, recorded once as native calls on fixed arrays and then played with no Python between them.

Playing gives what the steps would give for as long as every store keeps its array, and no tensor outside the trace
shares one that the tape writes. `Tape.play` checks that first.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from meshtwin.backends.formats import Packed, as_numpy
from meshtwin.fabric import Fabric
from meshtwin.runtime.repeatable import Repeats, Tables
from meshtwin.runtime.store import STATE, Slots, Store
from meshtwin.spec import Refusal

_MOST_SCRATCH = 1 << 22  # bytes that a tape keeps for one step. Beside work on more, Python's time is nothing


class Move(NamedTuple):
    """A step, as a tape sees it."""

    work: Callable[..., None]
    sources: Sequence[Store]
    targets: Sequence[Store]
    repeats: Repeats

    @property
    def operands(self) -> Sequence[Store]:
        return self.sources[: len(self.sources) - self.repeats.indices]

    @property
    def indices(self) -> Sequence[Store]:
        return self.sources[len(self.operands) :]


class _Lookup(NamedTuple):
    """The tables that steps with the same indices have in common."""

    tables: Tables
    sources: Sequence[Store]
    form: Hashable
    copies: list[np.ndarray]


class Tape:
    """Making one runs the moves. Those that turn out not to be repeatable are `unfit`, and the tape is then useless.

    The arrays of `changing` inputs are replaced from one replay to the next, so the tape reads copies of its own.
    `rewritten` are the stores that hold nothing of use when the tape starts: the replay has yet to write them.
    """

    def __init__(
        self, moves: Sequence[Move], recorder: Any, fabric: Fabric, changing: Set[Store], rewritten: Set[Store]
    ) -> None:
        self._recorder, self._fabric = recorder, fabric
        self._lookups: dict[Hashable, _Lookup] = {}
        self._may_share = {weakref.ref(each) for each in rewritten}
        written = {each for move in moves for each in move.targets}
        inputs = list(dict.fromkeys(_inputs(moves)))
        self._fixed = {each for each in inputs if each not in written and each not in changing}
        before = {each: STATE(each) for each in inputs if each in written}
        with ExitStack() as restore:
            copied = [each for each in inputs if each not in written and each in changing]
            self._copies = {each: restore.enter_context(each.on_copies()) for each in copied}
            views = set(self._fixed)  # whose arrays the tape never writes
            recorded = [(move, _slots(move), self._record(move, views)) for move in moves]
        self._is_steady = all(_same(state, STATE(each)) for each, state in before.items())
        # Tables are made ahead of the tape, from the slots that it leaves, so those must be the ones that the move met.
        self.unfit = [
            move
            for move, slots, is_fit in recorded
            if not is_fit or (move.repeats.tables and self._is_steady and slots != _slots(move))
        ]
        self._stores, self._overwritten = [*self._fixed, *written], [*written - views]
        self._states = [field for each in self._stores for field in STATE(each)]
        self._indices = {each: each.slots for move in moves for each in move.indices}
        recorder.used = recorder.made = None

    def play(self, before: Callable[[], None]) -> bool:
        """False, with nothing written, if the tape no longer stands for its steps."""
        states = [field for each in map(STATE, self._stores) for field in each]
        if not (
            self._is_steady and _same(states, self._states) and Store.shared_only(self._overwritten, self._may_share)
        ):
            return False
        for store, slots in self._indices.items():
            if store.has_peers or store.slots != slots or store.device is not self._recorder.device:
                return False
        if not (all(each.fits(*copies) for each, copies in self._copies.items()) and self._look_up()):
            return False
        before()
        for store, (data, padding, _) in self._copies.items():  # last, since the previous results may share these
            store.copy_into(data, padding)
        self._recorder.play()
        return True

    def replaced_inputs(self) -> list[Store]:
        arrays = self._states[:: len(self._states) // len(self._stores)]
        return [x for x, data in zip(self._stores, arrays, strict=True) if x in self._fixed and x.data is not data]

    def _look_up(self) -> bool:
        for tables, sources, form, copies in self._lookups.values():
            try:
                now, fresh = tables(self._fabric, sources)
            except Refusal:  # which the step raises in its turn
                return False
            if now != form or [each.shape for each in fresh] != [each.shape for each in copies]:
                return False
            for copy, table in zip(copies, fresh, strict=True):
                copy[...] = table
        return True

    def _record(self, move: Move, views: set[Store]) -> bool:
        recorder, stores = self._recorder, [*move.sources, *move.targets]
        for each in move.sources:
            each.bring(recorder)
        known = [array for each in stores if each.slots and not each.has_peers for array in _arrays(each)]
        recorder.used, recorder.made, recorder.replaced, recorder.in_place_of = [], [], set(), self._tables_of(move)
        viewed = [each.data for each in move.operands if each in views]
        move.work(recorder, self._fabric, move.sources, move.targets)
        for each in move.targets:
            views.add(each) if _lies_in(each.data, viewed) else views.discard(each)
        results = [array for each in move.targets for array in _arrays(each)]
        scratch = sum(each.nbytes for each in recorder.made if not _lies_in(each, results))
        # An array from anywhere else is a copy that was made, or kept, behind the back end's back.
        return (
            all(_lies_in(each, [*known, *recorder.made]) for each in (*recorder.used, *results) if each is not None)
            and recorder.replaced >= recorder.in_place_of.keys()
            and scratch <= _MOST_SCRATCH
            and not any(each.has_peers for each in stores)
        )

    def _tables_of(self, move: Move) -> dict[int, np.ndarray]:
        if (tables := move.repeats.tables) is None:
            return {}
        form, self._current = tables(self._fabric, move.sources)  # kept, so that their ids stay theirs
        key = tables, *move.indices, *_slots(move)
        if key not in self._lookups:
            self._lookups[key] = _Lookup(tables, move.sources, form, [each.copy() for each in self._current])
        return dict(zip(map(id, self._current), self._lookups[key].copies, strict=True))


def _inputs(moves: Sequence[Move]) -> Iterator[Store]:
    written: set[Store] = set()
    for move in moves:
        yield from (each for each in move.operands if each not in written)
        written.update(move.targets)


def _slots(move: Move) -> list[Slots]:
    return [each.slots for each in move.sources]


def _arrays(store: Store) -> list[Packed]:
    return [store.data] if store.padding is None else [store.data, store.padding]


def _lies_in(array: Packed, others: Sequence[Packed]) -> bool:
    own = as_numpy(array)
    return not own.size or any(np.may_share_memory(own, as_numpy(each)) for each in others)


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return all(map(operator.is_, first, second))
