"""How far values lie from their ideal, as sums that chunks, devices and ranks can add up."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

_CHUNK = 2**17  # values at a time: they stay in the cache, and float32 sums them well enough
_SAFE = 1e-20, 1e30  # sums of squares that float32 has neither flushed nor overflowed
_NEARLY_INFINITE = 3.38e38  # a mask of the lowest float32 becomes an infinity in bfloat16, and does the same job


class Distance(NamedTuple):
    """Sums of the ideal `i` and the difference `d`, over the places where both values are finite."""

    places: float = 0
    i: float = 0
    ii: float = 0
    d: float = 0
    dd: float = 0
    di: float = 0
    broken: float = 0  # places where just one is finite
    nans: float = 0  # among the actual values, as are the next
    infinities: float = 0

    @property
    def error(self) -> float:
        """The norm of the difference over that of the ideal. It is at least 1 if the values are broken."""
        ratio = math.sqrt(self.dd / self.ii) if self.ii else float(self.dd > 0)
        return max(ratio, 1.0) if self.broken else ratio

    @property
    def gain(self) -> float:
        """By how much the values are too large on the whole."""
        return self.di / self.ii if self.ii else 0.0

    @property
    def pcc(self) -> float:
        """As TTNN's tests have it, constant tensors correlate only if they are equal, and broken ones never."""
        if self.broken or not self.dd:
            return float(not self.broken)
        ideal, noise = self.ii - self.i**2 / self.places, self.dd - self.d**2 / self.places
        both = self.di - self.d * self.i / self.places
        actual, floor = ideal + 2 * both + noise, 1e-6 * self.ii
        if min(ideal, actual) <= floor:
            return float(max(ideal, actual) <= floor)
        return max(-1.0, min(1.0, (ideal + both) / math.sqrt(ideal * actual)))


def total(distances: Iterable[Sequence[float]]) -> Distance:
    return Distance(*map(sum, zip(*distances, strict=True)))


def distance(actual: Sequence[torch.Tensor], ideal: Sequence[torch.Tensor]) -> Distance:
    """Of tensors that match in pairs."""
    if (size := actual[0].numel() * len(actual)) <= _CHUNK and len({each.shape for each in actual}) == 1:
        return _of_chunk(*torch.stack([*actual, *ideal]).reshape(2, size).unbind())
    return total(
        _of_chunk(*pair)
        for a, i in zip(actual, ideal, strict=True)
        for pair in zip(a.reshape(-1).split(_CHUNK), i.reshape(-1).split(_CHUNK), strict=True)
    )


def _of_chunk(actual: torch.Tensor, ideal: torch.Tensor) -> Distance:
    found = _sums(actual, ideal)
    if math.isfinite(found.dd) and (_SAFE[0] < found.ii < _SAFE[1] or not (ideal.any() or actual.any())):
        return found
    finite = actual.isfinite() & ideal.isfinite()
    agree = (~actual.isfinite() & ~ideal.isfinite()) | (actual.isinf() & (ideal * actual.sign() > _NEARLY_INFINITE))
    counts = (int(each.sum()) for each in (~finite & ~agree, actual.isnan(), actual.isinf()))
    return Distance(*_sums(actual[finite].double(), ideal[finite].double())[:6], *counts)


def _sums(actual: torch.Tensor, i: torch.Tensor) -> Distance:
    d = actual - i
    return Distance(d.numel(), i.sum().item(), i.dot(i).item(), d.sum().item(), d.dot(d).item(), d.dot(i).item())
