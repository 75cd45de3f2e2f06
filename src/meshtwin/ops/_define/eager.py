"""Keeps `torch.compile` out of the public functions: it would hand the core its own fake arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"  # a decorator's code may also serve other packages


def keep_eager(members: Iterable[object]) -> None:
    """Make each function among `members`, and each method of a class among them, a graph break.

    `torch.compiler.disable` does this with a wrapper that every call pays for, after an import that takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # it is private, and no reason for an import to fail
        return
    skip_with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in members:
        for each in vars(member).values() if isinstance(member, type) else (member,):
            function = each.__func__ if isinstance(each, staticmethod) else each
            if isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_PACKAGE):
                function._torchdynamo_disable = True  # type: ignore[attr-defined]
                frames.set_code_exec_strategy(function.__code__, skip_with_callees)
