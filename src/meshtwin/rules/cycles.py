"""An estimated time in cycles, which remembers what it is spent on."""

from __future__ import annotations

from dataclasses import dataclass
from operator import add

BOUNDS = "math", "DRAM", "NoC", "link"


@dataclass(frozen=True, slots=True)
class Cycles:
    """A plain number that is added counts in the total, and towards no bound: it is a start, or a wait."""

    total: float = 0.0
    shares: tuple[float, ...] = (0.0,) * len(BOUNDS)
    doubts: tuple[str, ...] = ()  # the known misses that this estimate touches on

    def __add__(self, other: Cycles | float) -> Cycles:
        if not isinstance(other, Cycles):
            return Cycles(self.total + other, self.shares, self.doubts)
        return Cycles(self.total + other.total, tuple(map(add, self.shares, other.shares)), self.doubts + other.doubts)

    def __mul__(self, factor: float) -> Cycles:
        return Cycles(self.total * factor, tuple([each * factor for each in self.shares]), self.doubts)

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Cycles) -> bool:
        return self.total < other.total

    @property
    def bound(self) -> str:
        return BOUNDS[self.shares.index(max(self.shares))]

    def doubted(self, doubt: str, applies: bool = True) -> Cycles:
        return Cycles(self.total, self.shares, (*self.doubts, doubt)) if applies else self


NO_TIME = Cycles()


def in_math(cycles: float) -> Cycles:
    return Cycles(cycles, (cycles, 0.0, 0.0, 0.0))


def in_dram(cycles: float) -> Cycles:
    return Cycles(cycles, (0.0, cycles, 0.0, 0.0))


def on_noc(cycles: float) -> Cycles:
    return Cycles(cycles, (0.0, 0.0, cycles, 0.0))


def on_link(cycles: float) -> Cycles:
    return Cycles(cycles, (0.0, 0.0, 0.0, cycles))


def side_by_side(power: float, *stages: Cycles) -> Cycles:
    """Stages that overlap: the more so, the higher the power. Each has the share that it has of the sum of powers."""
    total = sum(each.total**power for each in stages) ** (1 / power)
    if not total:
        return NO_TIME
    return sum((each * (each.total / total) ** (power - 1) for each in stages), NO_TIME)


def loosely(*stages: Cycles) -> Cycles:
    """⟨…⟩ of docs/spec/time.md."""
    return side_by_side(1.8, *stages)


def tightly(*stages: Cycles) -> Cycles:
    """⟪…⟫ of docs/spec/time.md."""
    return side_by_side(6.2, *stages)
