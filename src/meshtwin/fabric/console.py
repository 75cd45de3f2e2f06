"""A rank's standard output and error."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from meshtwin.text import one_line

_STDOUT, _STDERR = 1, 2
_REPLAYED_BYTES = 8192


class Console:
    """Lets a rank fall silent, so that a program prints once, and still be heard when it fails."""

    def __init__(self) -> None:
        self._stderr = os.dup(_STDERR)
        self._held: IO[bytes] | None = None

    def mute(self) -> None:
        self.flush()
        self._held = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        os.dup2(self._held.fileno(), _STDERR)
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)

    @contextmanager
    def without_output(self) -> Iterator[None]:
        """Drop what a library prints meanwhile, which would end up in the program's standard output."""
        self.flush()
        with open(os.dup(_STDOUT), "wb") as own, open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
            try:
                yield
            finally:
                os.dup2(own.fileno(), _STDOUT)

    def flush(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, RuntimeError):  # closed, or interrupted in the middle of a write
                stream.flush()

    def replay(self) -> None:
        """Show the end of what a muted rank wrote to standard error."""
        if self._held is not None:
            held = self._held.fileno()
            os.write(self._stderr, os.pread(held, _REPLAYED_BYTES, max(0, os.fstat(held).st_size - _REPLAYED_BYTES)))

    def say(self, text: str) -> None:
        os.write(self._stderr, f"meshtwin: {one_line(text)}\n".encode())
