"""The launcher's standard input, given whole to every rank.

Torch's launcher lets ranks inherit only the standard streams. So their input is at first a socket, from which each
takes a file descriptor of its own.
"""

from __future__ import annotations

import errno
import os
import select
import signal
import socket
import stat
import tempfile
import threading
import time
from contextlib import suppress

_OFFERED = "_MESHTWIN_INPUT_OFFERED"
_STDIN = 0
_CHUNK = 1 << 16
_BACKGROUND_WAIT = 0.25  # seconds


class _Spool:
    """The input so far. More is read only when the rank that is furthest ahead has room for it."""

    def __init__(self, source: int) -> None:
        self._source, self._size, self._ended = source, 0, False
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self._reading = threading.Lock()

    def feed(self, pipe: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])  # which would suspend a job in the background
        position = 0
        with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as rank:
            while chunk := self._at(position):
                position += rank.write(chunk)

    def _at(self, position: int) -> bytes:
        # A rank that lags must not queue behind one that waits for input.
        while position == self._size and not self._ended:
            if self._reading.acquire(timeout=_BACKGROUND_WAIT):
                try:
                    if position == self._size and not self._ended:
                        self._extend()
                finally:
                    self._reading.release()
        return os.pread(self._file.fileno(), min(_CHUNK, self._size - position), position)

    def _extend(self) -> None:
        try:
            chunk = os.read(self._source, _CHUNK)
        except BlockingIOError:
            select.select([self._source], [], [])
            return
        except OSError as error:
            if error.errno == errno.EIO:  # a terminal, while this job is in the background
                time.sleep(_BACKGROUND_WAIT)
                return
            chunk = b""  # not open for reading, as under nohup
        self._file.write(chunk)
        self._file.flush()
        self._size, self._ended = self._size + len(chunk), not chunk


def offer(ranks: int) -> None:
    """In the launcher, before it starts the ranks."""
    try:
        source = os.dup(_STDIN)
    except OSError:  # there is none
        return
    spool, (ours, theirs) = _Spool(source), socket.socketpair()
    with ours, theirs:
        for _ in range(ranks):
            own = _reopened(source)
            if own is None:
                own, pipe = os.pipe()
                threading.Thread(target=spool.feed, args=(pipe,), name="meshtwin input", daemon=True).start()
            socket.send_fds(ours, [b"\0"], [own])
            os.close(own)
        os.dup2(theirs.fileno(), _STDIN)
    os.environ[_OFFERED] = "1"


def take() -> None:
    """In a rank, before it reads anything. It does nothing under another launcher."""
    if os.environ.pop(_OFFERED, None):
        with socket.socket(fileno=os.dup(_STDIN)) as launcher:
            (own,) = socket.recv_fds(launcher, 1, 1)[1]
        os.dup2(own, _STDIN)
        os.close(own)


def _reopened(source: int) -> int | None:
    """A plain file stays one, with a position of its own, where the system allows."""
    with suppress(OSError):
        if stat.S_ISREG(os.fstat(source).st_mode):
            own = os.open(f"/proc/self/fd/{source}", os.O_RDONLY)
            os.lseek(own, os.lseek(source, 0, os.SEEK_CUR), os.SEEK_SET)
            return own
    return None
