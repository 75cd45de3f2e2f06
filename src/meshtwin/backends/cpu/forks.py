"""A forked child has none of its parent's OpenMP threads, and GCC's runtime would wait for them forever."""

from __future__ import annotations

import ctypes
import os

import torch

_PAUSE_SOFT = 1  # omp_pause_soft: settings such as the number of threads stay


def prepare_for_forks(library: str) -> None:
    """Have the OpenMP that `library` links end its idle threads before a fork. Both sides then start new ones."""
    pause = getattr(ctypes.CDLL(library), "omp_pause_resource_all", None)
    if pause is None:  # before OpenMP 5
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    else:
        os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
