"""Timing on a noisy machine: contestants take turns, so that each sees the same weather."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch

Key = TypeVar("Key")


class Timing(NamedTuple):
    """In seconds."""

    median: float
    fastest: float
    slowest: float


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleaved(
    contestants: Mapping[Key, Callable[[], object]], repeats: int, started: Callable[[int], object] = lambda _: None
) -> dict[Key, Timing]:
    """One round to warm up, and then `repeats` that count. `started` is told of each round."""
    times: dict[Key, list[float]] = {name: [] for name in contestants}
    for turn in range(repeats + 1):
        started(turn)
        for name, work in contestants.items():
            times[name].append(seconds(work))
    return {name: Timing(statistics.median(each[1:]), min(each[1:]), max(each[1:])) for name, each in times.items()}
