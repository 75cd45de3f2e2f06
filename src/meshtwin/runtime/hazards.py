"""Races between the chips of a line, which cannot show here but corrupt data or hang on hardware.

Each chip runs its own queue and writes straight into its neighbours' memory, so a fast chip can be a whole collective
ahead of a slow one. A barrier semaphore makes the chips of a line meet before any of them writes.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

from meshtwin.runtime.buffer import Buffer, Reading
from meshtwin.runtime.observers import Observer, OpRun
from meshtwin.runtime.source import Line, warn
from meshtwin.spec import HazardWarning


class Collective(NamedTuple):
    """One call. It holds semaphores and buffers weakly, so that it keeps no L1 in use."""

    op: str
    axis: int
    line: Line
    counters: Sequence[ref[Any]]  # the caller's. Without them, TTNN brings its own and a barrier
    barrier: ref[Any] | None
    persistent: Sequence[ref[Buffer]]
    result: ref[Buffer]  # which may become a later call's persistent buffer
    reads_own: Sequence[ref[Buffer]]  # those that the op fills and then reads
    workers: object = None  # as in a call's Signals

    @property
    def semaphores(self) -> list[Any]:
        return [each() for each in (*self.counters, self.barrier) if each is not None]


class _Replay(NamedTuple):
    runs: Sequence[OpRun]
    waited: bool | None  # whether the host had waited for the replay before, if that was of the same trace
    synchronized: int
    is_sound: bool


class Tracker(Observer):
    """The recent past of one mesh. Its time advances with each collective and each synchronisation."""

    def __init__(self) -> None:
        self.time = self._synchronized = self._races = 0
        self.last_op: Line | None = None
        self._previous: dict[int, tuple[int, Collective]] = {}  # by axis
        self._replay: _Replay | None = None  # if nothing that matters here has come since

    def synchronize(self) -> None:
        self._synchronized = self.time = self.time + 1

    def mark(self) -> int:
        """A time after all that has been asked so far."""
        self.time, self._replay = self.time + 1, None
        return self.time

    def wait_until(self, time: int) -> None:
        self._synchronized, self._replay = max(self._synchronized, time), None

    def replay(self, runs: Sequence[OpRun]) -> None:
        """A whole trace at once. One that follows itself just as it did before finds the same, and leaves the same."""
        last, races = self._replay, self._races
        waited = self._synchronized > last.synchronized if last is not None and last.runs is runs else None
        if last is not None and waited is not None and waited == last.waited and last.is_sound:
            self._synchronized = last.synchronized
            return
        for each in runs:
            self._starting(each)
        self._replay = _Replay(runs, waited, self._synchronized, races == self._races)

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        """Warn of what is wrong with a call whatever came before it."""
        if (call := run.collective) is None or not call.counters:
            return
        if len(set(roles := call.semaphores)) < len(roles):
            names = [*(f"multi_device_global_semaphore[{n}]" for n in range(len(call.counters))), "barrier_semaphore"]
            shared = [name for name, each in zip(names, roles, strict=False) if roles.count(each) > 1]
            warn(
                f"{call.op} has one semaphore in more than one role: {', '.join(shared)}. On hardware the signals of "
                "one role count for the other, and the call reads too early or hangs. Create a semaphore for each role",
                HazardWarning,
            )
        if call.barrier is None and not call.persistent:
            earlier = "an earlier op" if self.last_op is None else f"the op at {self.last_op}"
            warn(
                f"{call.op} has neither a barrier_semaphore nor a persistent buffer, and races with {earlier}. On "
                "hardware a fast chip writes its part where a slow one may still keep another tensor. "
                "Pass a barrier_semaphore, or two persistent buffers in turn",
                HazardWarning,
            )

    def _starting(self, run: OpRun) -> None:
        """Warn of what races with the past, and add the op to it."""
        self._read(run.read_buffers, run.line)
        if (call := run.collective) is None:
            return
        self._replay = None
        if call.counters and call.barrier is None:
            time, previous = self._previous.get(call.axis, (0, None))
            if previous is not None and time > self._synchronized:
                self._check_semaphores(call, previous)
            self._check_buffers(call, max(time, self._synchronized))
        self.time += 1
        self._previous[call.axis] = self.time, call
        for each in (call.result, *call.reads_own):
            if (buffer := each()) is not None:
                buffer.reading = Reading()
        self._read(call.reads_own, call.line)

    def _read(self, buffers: Sequence[ref[Buffer]], line: Line) -> None:
        for each in buffers:
            if (buffer := each()) is not None and buffer.reading is not None:
                buffer.reading.time, buffer.reading.line, self._replay = self.time, line, None

    def _check_buffers(self, call: Collective, last_meeting: int) -> None:
        for each in call.persistent:
            reading = getattr(each(), "reading", None)
            if reading is not None and reading.time >= last_meeting:
                self._races += 1
                warn(
                    f"{call.op} at {call.line} reuses a persistent buffer without a barrier_semaphore, and races with "
                    f"the op at {reading.line}, which reads it. On hardware a fast chip overwrites what a slow one is "
                    "still reading. Pass a barrier_semaphore, use two buffers in turn, or call synchronize_device "
                    "after that read",
                    HazardWarning,
                )
                return

    def _check_semaphores(self, call: Collective, previous: Collective) -> None:
        """A semaphore counts on each core apart, so two calls on the same workers may swap their counters."""
        is_alike = call.workers is not None and call.workers == previous.workers and previous.barrier is None
        pairs = (zip if is_alike else itertools.product)(call.semaphores, previous.semaphores)
        if any(ours is not None and ours is theirs for ours, theirs in pairs):
            self._races += 1
            warn(
                f"{call.op} at {call.line} has no barrier_semaphore, and races with {previous.op} at {previous.line}, "
                "which used the same semaphores. On hardware a slow chip's reset wipes out a fast chip's signals, "
                "and the mesh hangs. Use two sets of semaphores in turn, pass a barrier_semaphore, or call "
                "synchronize_device in between",
                HazardWarning,
            )
