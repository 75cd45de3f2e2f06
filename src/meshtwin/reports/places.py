"""Where in a program an op was called. meshtwin's own layers and models count as program here."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

import torch

from meshtwin.runtime.source import PACKAGE, Line
from meshtwin.text import printable

_LAYERS = tuple(f"{PACKAGE}{room}{os.sep}" for room in ("nn", "models"))
_PLUMBING = (
    PACKAGE,
    os.path.dirname(torch.__file__) + os.sep,
    "<frozen ",
    os.path.join(os.path.dirname(os.__file__), "contextlib"),
)
_RUNNERS = frozenset(["_pytest", "pluggy", "runpy", "typer", "click"])  # nothing above these is the program
_MOST_OWN = 6  # frames of the user's


class Place(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def in_layer(self) -> bool:
        return self.file.startswith(_LAYERS)

    @property
    def short_file(self) -> str:
        ours = self.file.removeprefix(os.path.dirname(PACKAGE[:-1]) + os.sep)
        return printable(ours if self.in_layer else os.path.basename(self.file))

    def __str__(self) -> str:
        return f"{self.short_file}:{self.line}"


Stack: TypeAlias = tuple[Place, ...]  # innermost first


def here() -> Stack:
    frames: list[tuple[CodeType, int]] = []
    frame: FrameType | None = sys._getframe(1)
    own = 0
    while frame is not None and own < _MOST_OWN:
        file = frame.f_code.co_filename
        if file.startswith(_LAYERS):
            frames.append((frame.f_code, frame.f_lasti))
        elif not file.startswith(_PLUMBING):
            if frames and str(frame.f_globals.get("__name__")).partition(".")[0] in _RUNNERS:
                break
            frames.append((frame.f_code, frame.f_lasti))
            own += 1
        frame = frame.f_back
    return _stack(tuple(frames), tuple(code.co_filename for code, _ in frames))


@lru_cache(maxsize=8192)
def _stack(frames: tuple[tuple[CodeType, int], ...], files: tuple[str, ...]) -> Stack:
    """Equal code in two files compares equal, so the `files` are a part of the key."""
    return tuple(place_of(Line(code, offset)) for code, offset in frames) or (Place("<unknown>", 0, ""),)


def place_of(line: Line) -> Place:
    return Place(line.file, line.number, line.function)


def site_of(stack: Stack) -> Stack:
    """What calls are grouped by: the user's line. One such line runs a whole layer, so the way into that counts too."""
    return stack[: next((at for at, place in enumerate(stack) if not place.in_layer), len(stack)) + 1]


def way_to(stack: Stack) -> str:
    """How the innermost line was reached, in a few words."""
    *inside, outer = site = site_of(stack)
    if not inside:
        return f"from {stack[1]}" if len(stack) > 1 else ""
    names = [each.function for each in reversed(site) if each.in_layer and each.function[0] not in "_<"]
    return f"in {' > '.join([*dict.fromkeys(names)][-4:]) or inside[0].function}" + f", from {outer}" * (
        not outer.in_layer
    )
