"""Ends every rank when one of them dies, stalls or fails.

Each rank posts its status to the launcher's key-value store several times a second, and reads the others'. The first
to find a fault posts that too, and all exit. A fault is never raised, because a script could catch it and hang.
"""

from __future__ import annotations

import json
import os
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from meshtwin.fabric.console import Console
from meshtwin.fabric.history import History

_TICK = 0.25  # seconds
_FAULT = "fault"


class _Status(NamedTuple):
    beat: int
    op: str
    waits_for: int | None
    launcher: str  # ranks with the same launcher are processes on one host
    pid: int
    finished: bool


class Watchdog:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, history: History, console: Console
    ) -> None:
        self.waiting: tuple[int, float] | None = None  # for which rank, and since when
        self.deadline: tuple[float, str] | None = None  # a time, and the fault to post if this rank still runs then
        self.ending = False  # whether the program is over, so that what it last wrote may explain a fault
        self._store, self._history, self._console = store, history, console
        self._rank, self._size, self._timeout = rank, size, timeout
        self._launcher = os.environ.get("GROUP_RANK", f"none for rank {rank}")
        self._beats = 0
        self._finished = threading.Event()
        self._stopping = threading.Lock()
        self._statuses: list[_Status] = []
        self._heard = [time.monotonic()] * size
        self._publish()
        self._read()
        self._thread = threading.Thread(target=self._watch, name="meshtwin watchdog", daemon=True)
        self._thread.start()
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, self._on_terminate)
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, earlier))  # a child is no rank

    def close(self) -> None:
        self._finished.set()
        self._thread.join()
        with suppress(RuntimeError):  # without a launcher's store, it has gone with rank 0
            self._publish()

    def lost(self, peer: int) -> NoReturn:
        """The connection to `peer` broke. If it left because of a fault, that fault has been posted and prevails."""
        self.stop(f"rank {peer} died, or its connection broke, {self._whereabouts(peer)}")

    def stop(self, fault: str) -> NoReturn:
        """Post the fault unless there is one already, have one rank per host print it, and exit."""
        self._stopping.acquire()
        try:
            speaks = True
            with suppress(RuntimeError):
                fault = self._store.compare_set(_FAULT, "", fault.encode(errors="replace").decode()).decode()
                speaks = self._store.add(f"told/{self._launcher}", 1) == 1
            self._console.flush()
            if self.ending:
                self._console.replay()
            if speaks:
                self._console.say(fault)
            for status in self._siblings().values():
                with suppress(OSError):
                    os.kill(status.pid, signal.SIGCONT)  # a suspended rank would not heed the launcher's SIGTERM
        finally:
            os._exit(1)

    def _on_terminate(self, number: int, frame: object) -> None:
        """The launcher ends all ranks when one has gone. Say which before leaving."""
        if self._stopping.locked():
            return
        if not self._finished.is_set():
            self._check()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _watch(self) -> None:
        while not self._finished.wait(_TICK):
            self._check()

    def _check(self) -> None:
        gone = [rank for rank, status in self._siblings().items() if not _exists(status.pid)]
        try:
            self._publish()
            self._read()
            posted = self._store.check([_FAULT])
        except RuntimeError:
            if self._finished.wait(_TICK):
                return
            self.stop(f"rank {self._rank} lost contact with the host of rank 0, at {self._own_op()}")
        if posted:
            self.stop("another rank found a fault")
        if self.deadline is not None and time.monotonic() > self.deadline[0]:
            self.stop(self.deadline[1])
        for rank in gone:
            if not self._statuses[rank].finished:
                self.stop(f"rank {rank} died {self._whereabouts(rank)}")
        if (stalled := self._stalled()) is not None:
            limit = f"{self._timeout:g} s (MESHTWIN_TIMEOUT)"
            self.stop(f"rank {stalled} stalled for {limit} {self._whereabouts(stalled)}")

    def _stalled(self) -> int | None:
        now, waiting = time.monotonic(), self.waiting
        quiet, quietest = max(
            (0.0 if self._statuses[rank].finished else now - heard, rank) for rank, heard in enumerate(self._heard)
        )
        if quiet > self._timeout:
            return quietest
        if waiting is None or now - waiting[1] <= self._timeout:
            return None
        if quiet > self._timeout / 2:
            return quietest
        rank, seen = waiting[0], {self._rank}
        while (behind := self._statuses[rank].waits_for) is not None and behind not in seen:  # it may be held up too
            seen.add(rank)
            rank = behind
        return rank

    def _publish(self) -> None:
        self._beats += 1
        waiting = self.waiting
        peer = None if waiting is None else waiting[0]
        status = _Status(self._beats, self._own_op(), peer, self._launcher, os.getpid(), self._finished.is_set())
        self._store.set(f"status/{self._rank}", json.dumps(status))

    def _read(self) -> None:
        keys = [f"status/{rank}" for rank in range(self._size)]
        statuses = [_Status(*json.loads(text)) for text in self._store.multi_get(keys)]
        for rank, status in enumerate(statuses):
            if not self._statuses or status.beat != self._statuses[rank].beat:
                self._heard[rank] = time.monotonic()
        self._statuses = statuses

    def _siblings(self) -> dict[int, _Status]:
        return {rank: status for rank, status in enumerate(self._statuses) if status.launcher == self._launcher}

    def _own_op(self) -> str:
        return "op {}, {}".format(*self._history.latest)

    def _whereabouts(self, rank: int) -> str:
        return f"while rank {self._rank} was at {self._own_op()}. It last reported {self._statuses[rank].op}"


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
