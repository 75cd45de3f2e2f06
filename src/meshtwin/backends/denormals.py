"""`torch.set_flush_denormal(True)` switches the whole thread, NumPy and Python included. It must change no bits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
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


def as_float32(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy narrows on this thread alone; PyTorch's other threads may flush."""
    if tensor.dtype is not torch.float64 or not tensor.is_cpu:
        return tensor.float()
    with keeping_denormals(), np.errstate(all="ignore"):
        return torch.from_numpy(tensor.numpy(force=True).astype(np.float32))
