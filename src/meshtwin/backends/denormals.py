"""`torch.set_flush_denormal(True)` switches the whole thread, NumPy and Python included. It must change no bits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def keeping_denormals() -> Iterator[None]:
    """For this thread. The C++ core does the same for each of its own."""
    if is_flushing := sys.float_info.min / 2 == 0:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if is_flushing:
            torch.set_flush_denormal(True)
