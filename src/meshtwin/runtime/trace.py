"""A trace: ops that were recorded instead of run, with the addresses that they use."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshtwin.backends.protocol import Backend
from meshtwin.runtime import following
from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.hazards import Tracker
from meshtwin.runtime.replay import Aside, Player, Step
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import Line, user_line, warn
from meshtwin.runtime.store import Slots, Store
from meshtwin.runtime.tape import Move
from meshtwin.spec import HazardWarning


class _Use(NamedTuple):
    """A trace remembers an address, as on hardware, and does not keep it allocated."""

    buffer: weakref.ref[Buffer]
    memory: Allocator | None
    address: int
    size: int
    line: Line | None

    def live(self) -> Buffer | None:
        buffer = self.buffer()
        return buffer if buffer is not None and buffer.freed_at is None else None


class Trace:
    """`later` are the mesh's buffers that were allocated while a trace existed, and so may lie where it writes."""

    def __init__(self, hazards: Tracker, later: weakref.WeakSet[Buffer]) -> None:
        self._hazards, self._later, self._line = hazards, later, user_line()
        self._steps: list[Step] = []
        self._inputs: dict[Store, _Use] = {}  # read before the trace writes them
        self._outputs: dict[Store, _Use] = {}
        self._kept: list[tuple[Store, _Use]] = []  # the outputs that were allocated at the last replay
        self._freed: dict[tuple[Allocator | None, int, int], Line | None] = {}  # where the others lay
        self._unwritten: list[weakref.ref[Buffer]] = []

    def record(
        self,
        run: Callable[[Backend], None],
        line: Line,
        reads: Sequence[tuple[Store, Buffer]],
        writes: Sequence[Buffer],
        slots: Slots,
        watch: Callable[[], None] | None,
        move: Move | None,
    ) -> None:
        """`run` holds stores, never buffers. Until it has run, a new result holds zeros, in `slots`."""

        def use(buffer: Buffer) -> _Use:
            return _Use(weakref.ref(buffer), buffer.memory, buffer.address, buffer.size, line)

        for _, each in reads:
            if each.store not in self._outputs:
                self._inputs.setdefault(each.store, use(each))
        for each in writes:
            self._outputs[each.store] = use(each)
            if not each.store.slots:
                each.store.clear(current_backend(), slots)
                self._unwritten.append(weakref.ref(each))
        sources = [(store, weakref.ref(each)) for store, each in reads]
        self._steps.append(Step(run, line, sources, [each.store for each in writes], watch, move))

    def aside(self, action: Callable[[], None]) -> None:
        """Have each replay do this between the ops before and after."""
        self._steps.append(Aside(lambda _: action(), self._line, [], [], None, None))

    def end(self) -> None:
        self._player = Player(self._steps, self._hazards, self._outputs.keys() - self._inputs.keys())
        self._kept = list(self._outputs.items())
        for each in self._unwritten:
            if (buffer := each()) is not None:
                buffer.spoiled = f"has no values yet: capture runs nothing. Execute the trace of {self._line} first"

    def replay(self) -> None:
        replacements = self._find_inputs()
        if following.follower is not None:
            following.follower.replaying(self, self._outputs, replacements)
        self._player.replay()
        self._mark_outputs(replacements)

    def _find_inputs(self) -> dict[Store, Buffer]:
        """An input that was freed is whatever tensor of the same size now lies at its address. Returns those."""
        replacements = {}
        for store, use in self._inputs.items():
            buffer = use.live()
            if buffer is None:
                buffer = next((each for each in self._later if _replaces(each, store, use)), None)
                if buffer is not None:
                    buffer.store.refresh()
                    store.share(buffer.store, buffer.store.slots)
                    replacements[store] = buffer
            if buffer is None or buffer.spoiled is not None:
                problem = (
                    "has been freed since; keep it while the trace is in use" if buffer is None else buffer.spoiled
                )
                warn(f"the op traced at {use.line} reads a tensor that {problem}", HazardWarning)
        return replacements

    def _mark_outputs(self, replacements: dict[Store, Buffer]) -> None:
        for store, replacement in replacements.items():
            if store in self._outputs:
                store.refresh()
                replacement.store.share(store, store.slots)
        self._freed |= {use[1:4]: use.line for _, use in self._kept if use.live() is None}
        self._kept = [each for each in self._kept if each[1].live() is not None]
        own = {use.live() for _, use in self._kept} | {x for store, x in replacements.items() if store in self._outputs}
        for buffer in own:
            if buffer is not None:
                buffer.spoiled = None
        for buffer in set(self._later) - own:
            for (memory, address, size), line in self._freed.items():
                if buffer.memory is memory and address - buffer.size < buffer.address < address + size:
                    buffer.spoiled = (
                        f"lies where the op traced at {line} puts a temporary, so executing that trace overwrites it "
                        "on hardware. Allocate it before the capture, or write it again after the trace"
                    )
                    break


def _replaces(buffer: Buffer, store: Store, use: _Use) -> bool:
    return buffer.memory is use.memory and buffer.address == use.address and buffer.store.geometry == store.geometry
