"""Dry runs: every rule, allocator, search for races and report, and no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from meshtwin.backends.dry import DRY, remember, remembered
from meshtwin.backends.formats import Format
from meshtwin.runtime.settings import backend, get_backend
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Store, jobs

DRY_HELP = "Check and allocate every op, and compute none. Tensors may be on the meta device, and read back as zeros."
MOST_POSITIONS = 1024  # a larger tensor of integers is no list of the users' positions

_has_warned = False


@contextmanager
def dry_run() -> Iterator[None]:
    """Inside a `with` block, check and allocate every op, and compute none.

    Uploads keep no values, and take tensors on PyTorch's meta device. What is read back is zeros, with one warning.
    Tensors from before the block keep their values, even if they are given as destinations.

    Example:
        >>> with ttnn.dry_run():
        ...     w = ttnn.from_torch(torch.empty(8192, 28672, device="meta"), ttnn.bfloat8_b, device=device)
        ...     ttnn.matmul(ttnn.zeros([32, 8192], layout=ttnn.TILE_LAYOUT, device=device), w).shape
        Shape([32, 28672])
    """
    global _has_warned
    _has_warned = _has_warned and is_dry_run()
    with backend(DRY.name):
        yield


def is_dry_run() -> bool:
    """Whether ops are being checked and not computed."""
    return get_backend() == DRY.name


def skip(call: Any, sources: Sequence[Store], targets: Sequence[Store]) -> None:
    """In place of a call's work. Positions pass through the ops that move them, and `plus_one` counts them on."""
    positions = remembered(sources[0].data)
    slots = jobs(call.devices, sources[0].slots).slots
    for each in targets:
        blank = each.go_blank(slots)
        if positions and blank is not None and each.geometry.format is Format.INTEGER and len(sources) == 1:
            remember(blank, [x + (call.op == "plus_one" and x >= 0) for x in positions])


def upload(source: torch.Tensor, store: Store, slots: Sequence[int]) -> None:
    blank = store.go_blank(slots)
    if store.geometry.format is Format.INTEGER and source.numel() <= MOST_POSITIONS and not source.is_meta:
        remember(blank, source.long().flatten().tolist())


def warn_of_zeros() -> None:
    global _has_warned
    if not _has_warned:
        warn("this is a dry run, so every value that is read back is zero. Shapes, verdicts and addresses are real")
        _has_warned = True


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """What is read back. Unlike those of `torch.zeros`, its pages take no memory until they are written."""
    warn_of_zeros()
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(tuple(shape))
