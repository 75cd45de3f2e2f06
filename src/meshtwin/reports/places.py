"""Where in a program an op was called. meshtwin's own layers and models count as program here."""

from __future__ import annotations

import itertools
import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

from meshtwin.runtime.source import PACKAGE, Line
from meshtwin.text import printable

_LAYERS = tuple(f"{PACKAGE}{room}{os.sep}" for room in ("nn", "models"))
_LIBRARIES = frozenset(["torch", "transformers", "contextlib"])  # whose frames a program only passes through
_RUNNERS = frozenset(
    ["_pytest", "pluggy", "runpy", "typer", "click", "threading", "concurrent", "IPython"]
)  # nothing above these is the program
_MOST_OWN = 6  # frames of the user's

_roles: dict[str, str] = {}  # of each file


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
CallSite: TypeAlias = tuple[Place, str]


def here() -> Stack:
    frames: list[tuple[CodeType, int, str]] = []
    frame: FrameType | None = sys._getframe(1)
    own = 0
    while frame is not None and own < _MOST_OWN:
        code = frame.f_code
        if (role := _roles.get(file := code.co_filename)) is None:
            role = _roles[file] = _role(file, str(frame.f_globals.get("__name__")).partition(".")[0])
        if role == "runner":
            break
        if role != "library":
            frames.append((code, frame.f_lasti, file))  # equal code in two files compares equal
            own += role == "own"
        frame = frame.f_back
    return _stack(tuple(frames))


def is_internal(frame: FrameType) -> bool:
    """Whether it is meshtwin's own, and no layer's."""
    file = frame.f_code.co_filename
    return file.startswith(PACKAGE) and not file.startswith(_LAYERS)


def _role(file: str, package: str) -> str:
    if file.startswith(_LAYERS):
        return "layer"
    return (
        "runner" if package in _RUNNERS else "library" if file.startswith(PACKAGE) or package in _LIBRARIES else "own"
    )


@lru_cache(maxsize=8192)
def _stack(frames: tuple[tuple[CodeType, int, str], ...]) -> Stack:
    return tuple(place_of(Line(code, offset)) for code, offset, _ in frames) or (Place("<unknown>", 0, ""),)


def place_of(line: Line) -> Place:
    return Place(line.file, line.number, line.function)


@lru_cache(maxsize=8192)
def site_of(stack: Stack) -> CallSite:
    """What calls are grouped by: their line, and since a layer's helpers serve many, the last two methods before it."""
    names = [each.function.partition(".<")[0] for each in itertools.takewhile(lambda each: each.in_layer, stack)]
    public = dict.fromkeys(each for each in names if "._" not in f".{each}".replace(".__init", ""))
    return stack[0], " > ".join(reversed([*public][:2]))


def way_to(stack: Stack) -> str:
    """How the innermost line was reached, in a few words."""
    methods, caller = site_of(stack)[1], next((each for each in stack[1:] if not each.in_layer), None)
    return ", ".join([f"in {methods}"] * bool(methods) + [f"from {caller}"] * (caller is not None))
