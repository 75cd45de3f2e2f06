"""The user's line: the innermost frame outside this package."""

from __future__ import annotations

import os
import sys
import warnings
from types import CodeType, FrameType

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NO_CALLERS = PACKAGE, os.path.dirname(os.__file__), "<frozen"  # files that only start a program


class Line:
    """A place in the user's code. Taking one is cheap; the line number is worked out on demand."""

    __slots__ = ("_caller", "_code", "_offset")

    def __init__(self, code: CodeType, offset: int, caller: tuple[CodeType, int] | None = None) -> None:
        self._code, self._offset, self._caller = code, offset, caller

    @property
    def file(self) -> str:
        return self._code.co_filename

    @property
    def function(self) -> str:
        return getattr(self._code, "co_qualname", self._code.co_name)  # which Python 3.10 lacks

    @property
    def number(self) -> int:
        spans = self._code.co_lines()
        return next((n for start, end, n in spans if start <= self._offset < end and n), self._code.co_firstlineno)

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def with_caller(self) -> str:
        """A helper function's line says little without the line that called it."""
        caller = None if self._caller is None or self.function == "<module>" else Line(*self._caller)
        if caller is None or caller.file.startswith(_NO_CALLERS) or "site-packages" in caller.file:
            return str(self)
        return f"{self}, called from {caller}"


def _user_frame(known: int) -> tuple[FrameType, int]:
    """The frame, and how far it lies above this function's caller, given that so many frames there are ours."""
    frame, depth = sys._getframe(2 + known), 1 + known
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line(known: int = 0) -> Line:
    """Looking at a frame is slow, so a caller on every op's path says how many are ours, its own included."""
    if (frame := sys._getframe(1 + known)).f_code.co_filename.startswith(PACKAGE):
        frame = _user_frame(known)[0]
    caller = frame.f_back
    return Line(frame.f_code, frame.f_lasti, None if caller is None else (caller.f_code, caller.f_lasti))


def called_by_user() -> bool:
    """Whether the caller's caller is outside this package."""
    return not sys._getframe(2).f_code.co_filename.startswith(PACKAGE)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame(0)[1] + 1)
