"""The one way to watch ops. The profile, the reports and the search for races are all observers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import ref

from meshtwin.runtime.facts import Facts
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.source import Line
from meshtwin.spec import TensorSpec

Function = TypeVar("Function", bound=Callable[..., Any])


class OpRun:
    """An op or a transfer on a mesh. It keeps no memory in use, so that a trace can show it again at each replay."""

    l1_bytes = 0  # in use on each core, with its circular buffers
    collective: Any = None  # a hazards.Collective
    positions: Any = None  # the store of the positions on which its time depends, and their width
    is_replayed = False
    _note = ""  # what other ranks must agree on

    def __init__(
        self,
        op: str,
        mesh: Any,
        line: Line,
        reads: Sequence[Any],
        writes: Sequence[Any],
        facts: Facts = Facts(),  # noqa: B008
        circular_bytes: int = 0,
        arguments: str = "",
    ) -> None:
        self.op, self.mesh, self.line, self.facts, self.circular_bytes = op, mesh, line, facts, circular_bytes
        self.read_buffers = [ref(each.buffer) for each in reads]
        if active or mesh.capture is not None or mesh.fabric.size > 1:
            self.operands, self.results = (describe(*(each._spec for each in side)) for side in (reads, writes))
            self.l1_bytes = mesh.l1.used() + circular_bytes
            if facts.work is not None and (number := facts.work.positions_in) is not None:
                self.positions = reads[number].store, (1, *facts.work.reads[number].shape)[-1]
        if mesh.fabric.size > 1:
            numbers = " ".join(f"#{each.buffer.number}" for each in (*reads, *writes))
            note = f"{op}({self.operands}) -> {self.results}, on tensors {numbers} of {mesh} {facts.config or ''}"
            self._note = f"{note.rstrip()}, on {mesh.machine.name}" + f", given {arguments}" * bool(arguments)
        self._observers = mesh.hazards, *active

    def announce(self, writes: Sequence[Any]) -> None:
        for each in self._observers:
            each._issued(self, writes)

    def start(self) -> None:
        if self._note:
            self.mesh.fabric.note(self._note + ", in fast numerics" * (get_numerics() == "fast"), self.line)
        for each in self._observers:
            each._starting(self)

    def finish(self) -> None:
        for each in self._observers:
            each._finished(self)

    def renew(self) -> None:
        """A replay is shown to the observers of its own time."""
        self._observers, self.is_replayed = (self.mesh.hazards, *active), True


class Observer:
    """Its methods are private, since users hold some observers."""

    def _around(self, public: Any, proceed: Callable[[], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call of a public function as a whole, whatever ops it is made of. `proceed` makes it."""
        return proceed()

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        """An op has its memory, and is about to run or to be captured. A transfer has its tensor in `writes`."""

    def _starting(self, run: OpRun) -> None:
        """It runs: at once, or in a replay."""

    def _finished(self, run: OpRun) -> None: ...

    def _waited_for(self, mesh: Any) -> None:
        """The host has waited for the mesh."""

    def _uploaded(self, source: Any, how: Any, result: Any) -> None:
        """A PyTorch tensor has been converted."""

    def _downloaded(self, tensor: Any, composer: Any, result: Any) -> None:
        """A tensor has become a PyTorch tensor."""

    def _dumped(self, tensor: Any) -> None:
        """A tensor has been written to a file."""

    def _loaded(self, tensor: Any) -> None:
        """A host tensor has been read from one."""

    def _stacked(self, parts: Sequence[Any], result: Any) -> None:
        """Each of these host tensors has become one device's part."""

    def _copied(self, source: Any, target: Any, devices: tuple[int, ...]) -> None:
        """A tensor has gone to a mesh or come from one."""

    def _sent(self, argument: str, weight: Any) -> None:
        """The op that is about to run reads a prefetcher's buffer in the place of this argument."""

    def _replaying(self, trace: object, outputs: Iterable[Any], stand_ins: Mapping[Any, Any]) -> None:
        """`outputs` are stores. `stand_ins` has the buffers that now lie where some of the trace's stores did."""


active: list[Observer] = []  # they may nest, and each sees every op on every mesh


@contextmanager
def attached(observer: Observer) -> Iterator[None]:
    active.append(observer)
    try:
        yield
    finally:
        active.remove(observer)


@contextmanager
def detached() -> Iterator[None]:
    """Inside, no observer sees anything."""
    observers = active[:]
    active.clear()
    try:
        yield
    finally:
        active.extend(observers)


def around(public: Any, proceed: Callable[[], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    for each in active:
        proceed = functools.partial(each._around, public, proceed, args, kwargs)
    return proceed()


def as_one_call(function: Function) -> Function:
    """A public function that is no declared op, but that observers should see whole."""

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if active:
            return around(public, functools.partial(function, *args, **kwargs), args, kwargs)
        return function(*args, **kwargs)

    return public  # type: ignore[return-value]


@functools.lru_cache(maxsize=4096)
def describe(*specs: TensorSpec) -> str:
    return ", ".join(f"{list(each.shape)} {each.dtype.name} {each.memory_config.buffer_type.name}" for each in specs)
