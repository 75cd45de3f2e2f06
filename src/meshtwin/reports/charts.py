"""The geometry of the page's plots. The template draws it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from meshtwin.reports.accuracy import ComparedCall
from meshtwin.reports.memory import Sample

Item = TypeVar("Item")
Tick = tuple[float, str]

_MOST_POINTS = 400  # a longer run shows the worst of each stretch
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 14, 12, 42


class Frame(NamedTuple):
    width: int
    height: int
    length: int  # of the run

    @property
    def floor(self) -> int:
        return self.height - _BOTTOM

    def x(self, position: float) -> float:
        return round(_LEFT + position / max(self.length, 1) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, share: float) -> float:
        return round(self.floor - min(max(share, 0), 1) * (self.floor - _TOP), 1)

    @property
    def x_ticks(self) -> list[Tick]:
        step = max(int(_round_step(self.length / 6)), 1)
        return [(self.x(at - 0.5), f"{at:,}") for at in range(step, self.length + 1, step)]


class ErrorChart(NamedTuple):
    frame: Frame
    y_ticks: list[Tick]
    accumulated: str  # points
    own: list[tuple[float, float, ComparedCall]]

    @property
    def is_thinned(self) -> bool:
        return self.frame.length > _MOST_POINTS


class MemoryChart(NamedTuple):
    frame: Frame
    y_ticks: list[Tick]
    tensors: str  # the outline of an area
    whole: str  # with the circular buffers
    limit: float | None  # if it is in view


def error_chart(calls: Sequence[ComparedCall]) -> ErrorChart:
    """On a logarithmic scale. An upload has accumulated nothing, so the line passes it by."""
    frame = Frame(760, 246, len(calls))
    computed = [each for each in calls if each.op != "from_torch" and each.accumulated_error]
    line = _worst(computed, lambda each: each.accumulated_error)
    dots = _worst([each for each in calls if each.own_error], lambda each: each.own_error)
    errors = [*(each.accumulated_error for each in line), *(each.own_error for each in dots)] or [0.001]
    high = min(math.ceil(math.log10(max(errors))), 2)
    low = min(max(math.floor(math.log10(min(errors))), high - 4), high - 2)

    def y(error: float) -> float:
        return frame.y((math.log10(error) - low) / (high - low) if error else 0)

    ticks = [(y(10.0**power), f"{10.0 ** (power + 2):,.{max(-power - 2, 0)}f}%") for power in range(low, high + 1)]
    points = " ".join(f"{frame.x(each.number + 0.5)},{y(each.accumulated_error)}" for each in line)
    return ErrorChart(frame, ticks, points, [(frame.x(each.number + 0.5), y(each.own_error), each) for each in dots])


def memory_chart(samples: Sequence[Sample], memory: str, capacity: int) -> MemoryChart:
    frame = Frame(560, 186, len(samples))
    tensors = [each.l1 if memory == "L1" else each.dram for each in samples]
    whole = [size + each.circular * (memory == "L1") for size, each in zip(tensors, samples, strict=True)]
    top = 1.08 * (capacity if 3 * max(whole) > capacity else max(*whole, 1024))
    unit, name = (2**20, "MiB") if top > 2**21 else (2**10, "KiB")
    step = _round_step(top / unit / 4)
    ticks = [(frame.y(at * step * unit / top), f"{at * step:,g} {name}") for at in range(int(top / unit / step) + 1)]

    def area(sizes: list[int]) -> str:
        stretch = math.ceil(len(sizes) / _MOST_POINTS)
        steps = (
            f"V{frame.y(max(sizes[at : at + stretch]) / top)}H{frame.x(min(at + stretch, len(sizes)))}"
            for at in range(0, len(sizes), stretch)
        )
        return f"M{_LEFT},{frame.floor}{''.join(steps)}V{frame.floor}Z"

    return MemoryChart(frame, ticks, area(tensors), area(whole), frame.y(capacity / top) if capacity < top else None)


def _worst(items: Sequence[Item], size: Callable[[Item], float]) -> list[Item]:
    stretch = max(math.ceil(len(items) / _MOST_POINTS), 1)
    return [max(items[at : at + stretch], key=size) for at in range(0, len(items), stretch)]


def _round_step(about: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(about, 1e-3)))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= about)
