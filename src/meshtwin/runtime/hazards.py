"""Races between the chips of a line, which cannot show here but corrupt data or hang on hardware.

Each chip runs its own queue and writes straight into its neighbours' memory, so a fast chip can be a whole collective
ahead of a slow one. A barrier semaphore makes the chips of a line meet before any of them writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

from meshtwin.runtime.buffer import Buffer, Reading
from meshtwin.runtime.source import Line, warn
from meshtwin.spec import HazardWarning


class Collective(NamedTuple):
    """One call. It holds semaphores and buffers weakly, so that it keeps no L1 in use."""

    op: str
    axis: int
    line: Line
    semaphores: tuple[ref[Any], ...]
    meets_first: bool
    buffers: tuple[ref[Buffer], ...]


class Tracker:
    """The recent past of one mesh. Its time advances with each collective and each synchronisation."""

    def __init__(self) -> None:
        self.time = 0
        self.last_op: Line | None = None
        self._synchronized = 0
        self._previous: dict[int, tuple[int, Collective]] = {}  # by axis

    def synchronize(self) -> None:
        self.wait_until(self.mark())

    def mark(self) -> int:
        """A time after all that has been asked so far."""
        self.time += 1
        return self.time

    def wait_until(self, time: int) -> None:
        self._synchronized = max(self._synchronized, time)

    def read(self, buffer: Buffer, line: Line | None) -> None:
        if buffer.reading is not None:
            buffer.reading.time, buffer.reading.line = self.time, line

    def check_call(self, op: str, counters: Sequence[object], barrier: object | None, persistent: bool) -> None:
        """Warn of what is wrong with a call whatever came before it."""
        roles = [*counters] if barrier is None else [*counters, barrier]
        if len(set(roles)) < len(roles):
            names = [
                *(f"multi_device_global_semaphore[{index}]" for index in range(len(counters))),
                "barrier_semaphore",
            ]
            shared = [name for name, each in zip(names, roles, strict=False) if roles.count(each) > 1]
            warn(
                f"{op} has one semaphore in more than one role: {', '.join(shared)}. On hardware the signals of one "
                "role count for the other, and the call reads too early or hangs. Create a semaphore for each role",
                HazardWarning,
            )
        if barrier is None and not persistent:
            earlier = "an earlier op" if self.last_op is None else f"the op at {self.last_op}"
            warn(
                f"{op} has neither a barrier_semaphore nor a persistent buffer, and races with {earlier}. On hardware "
                "a fast chip writes its part where a slow one may still keep another tensor. "
                "Pass a barrier_semaphore, or two persistent buffers in turn",
                HazardWarning,
            )

    def run(self, call: Collective, result: ref[Buffer], reads_own: Sequence[ref[Buffer]]) -> None:
        """Warn of what races with the past, and add the call to it. A traced call comes here at each replay.

        The result may become a later call's persistent buffer. `reads_own` are those that the op fills and then reads.
        """
        if not call.meets_first:
            time, previous = self._previous.get(call.axis, (0, None))
            if previous is not None and time > self._synchronized:
                self._check_semaphores(call, previous)
            self._check_buffers(call, max(time, self._synchronized))
        self.time += 1
        self._previous[call.axis] = self.time, call
        for each in (result, *reads_own):
            if (buffer := each()) is not None:
                buffer.reading = Reading()
                if any(each is own for own in reads_own):
                    self.read(buffer, call.line)

    def _check_buffers(self, call: Collective, last_meeting: int) -> None:
        for each in call.buffers:
            reading = getattr(each(), "reading", None)
            if reading is not None and reading.time >= last_meeting:
                warn(
                    f"{call.op} at {call.line} reuses a persistent buffer without a barrier_semaphore, and races with "
                    f"the op at {reading.line}, which reads it. On hardware a fast chip overwrites what a slow one is "
                    "still reading. Pass a barrier_semaphore, use two buffers in turn, or call synchronize_device "
                    "after that read",
                    HazardWarning,
                )
                return

    def _check_semaphores(self, call: Collective, previous: Collective) -> None:
        used = [each() for each in previous.semaphores]
        if any(each() is not None and each() in used for each in call.semaphores):
            warn(
                f"{call.op} at {call.line} has no barrier_semaphore, and races with {previous.op} at {previous.line}, "
                "which used the same semaphores. On hardware a slow chip's reset wipes out a fast chip's signals, "
                "and the mesh hangs. Use two sets of semaphores in turn, pass a barrier_semaphore, or call "
                "synchronize_device in between",
                HazardWarning,
            )
