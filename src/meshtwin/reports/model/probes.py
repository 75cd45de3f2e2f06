"""Finds a value of the model among the port's, however that is sharded, padded, transposed or fused.

Short runs of the model's rows, the *probes*, are looked for among all runs of the port's value. No layout is assumed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

_PROBES = 128
_ROWS = 32
_SCREEN = 8  # of the probes, which are tried first on a large value
_SMALL = 4096  # runs
_CHUNK = 2**14  # runs at a time
_WIDTHS = 8, 6, 7, 5, 9, 10, 11, 13, 4
_GOLDEN = (math.sqrt(5) - 1) / 2

Change = Callable[[torch.Tensor], torch.Tensor]


def _as_it_is(x: torch.Tensor) -> torch.Tensor:
    return x


def _unpaired(x: torch.Tensor) -> torch.Tensor:
    """Even and odd columns apart: rotary embeddings and gated MLPs come in either order."""
    return torch.stack([x[..., 0::2], x[..., 1::2]]) if x.shape[-1] % 2 == 0 else x


def _without_zero_columns(x: torch.Tensor) -> torch.Tensor:
    kept = x.flatten(0, -2).any(0)
    return x[..., kept] if kept.any() else x


class View(NamedTuple):
    """A way to look at the two sides, after which their rows may share runs."""

    name: str
    model: Change = _as_it_is
    port: Change = _as_it_is
    width: int | None = None


PLAIN = View("")
_VIEWS = (
    PLAIN,
    View("transposed", port=lambda x: x.mT),
    View("in padded shards", _without_zero_columns, lambda x: _without_zero_columns(torch.cat(list(x), -1))),
    View("in narrow shards", width=4),
    View("with its columns interleaved", port=_unpaired),
    View("with its even and odd columns apart", model=_unpaired),
)
_CHANNELS_LAST = View("with its channels last", model=lambda x: x.movedim(1, -1))
_FLAT = View("flattened", lambda x: x.reshape(1, -1), lambda x: x.reshape(len(x), -1))
_BY_COLUMN = View("by column", lambda x: x.flatten(0, -2).mT, lambda x: x.flatten(1, -2).mT)


def views_of(expected: torch.Tensor) -> list[View]:
    """The likeliest first."""
    channels = [_CHANNELS_LAST] * (expected.ndim > 2 and expected.shape[1] > 1)
    if expected.shape[-1] < min(_WIDTHS):
        return [_FLAT, _BY_COLUMN, *channels, PLAIN]
    return [PLAIN, *channels, *_VIEWS[1:], _FLAT]


def width_for(view: View, model: int, port: int) -> int:
    narrower = min(model, port)
    return min(narrower, view.width or next((each for each in _WIDTHS if narrower % each == 0), _WIDTHS[0]))


class Probes:
    """Of one value in one view, with the nearest that each has come to any of the port's values."""

    def __init__(self, expected: torch.Tensor, width: int, rows: tuple[int, ...] | None) -> None:
        matrix = expected.flatten(0, -2)
        self.height, self._width, count = len(matrix), width, matrix.shape[1] // width
        rows = rows or _spread(self.height)
        each = min(max(_PROBES // len(rows), 1), count)
        at = torch.tensor(rows).repeat(each)
        turn = torch.arange(len(at), dtype=torch.float64)
        column = turn // len(rows) if each == count else (turn * _GOLDEN % 1) * count
        column[-1] = count - 1
        runs = matrix[at[:, None], column.long()[:, None] * width + torch.arange(width)]
        norms = runs.norm(dim=1)
        self.rows, self._runs, norms = at[norms > 0], runs[norms > 0], norms[norms > 0]
        self._scales = norms.clamp(min=norms.median()) if len(norms) else norms
        self.errors = torch.full_like(norms, math.inf)
        self.found_in = torch.full_like(self.rows, -1)

    def look_in(self, number: int, values: torch.Tensor, tolerance: float) -> bool:
        """Whether any probe is nearer to this value than to those before."""
        runs = values[..., : values.shape[-1] // self._width * self._width].reshape(-1, self._width)
        if not len(self._runs) or not len(runs):
            return False
        tolerance = min(3 * tolerance, max(0.3 * len(runs) ** (-1 / self._width), 1e-4))  # some run is near by chance
        if len(runs) > _SMALL and len(self._runs) > _SCREEN:
            some = torch.linspace(0, len(self._runs) - 1, _SCREEN).long()
            if not (_distances(self._runs[some], runs) <= max(tolerance, 2e-3) * self._scales[some]).any():
                return False
        errors = _distances(self._runs, runs) / self._scales
        if (unsure := (errors > 2e-5) & (errors < 2e-3)).any():  # float32 cannot tell such near neighbours apart
            errors[unsure] = _distances(self._runs[unsure].double(), runs).float() / self._scales[unsure]
        if not (errors <= tolerance).any():
            return False
        is_nearer = errors < 0.5 * self.errors
        if is_nearer.sum() > len(errors) / 2 and errors.max() <= max(tolerance / 100, 3 * errors.median()):
            is_nearer[:] = True  # this value has them all, though an earlier one shares a few
        self.errors, self.found_in = errors.where(is_nearer, self.errors), self.found_in.masked_fill(is_nearer, number)
        return bool(is_nearer.any())


def _spread(height: int) -> tuple[int, ...]:
    """The same rows of every value that has so many, with the first and the last."""
    if height <= _ROWS:
        return tuple(range(height))
    return tuple(sorted({height - 1, *(int((at + at * _GOLDEN % 1) * height / _ROWS) for at in range(_ROWS))}))


def _distances(probes: torch.Tensor, runs: torch.Tensor) -> torch.Tensor:
    """From each probe to its nearest run."""
    best = torch.full_like(probes[:, 0], math.inf)
    for chunk in runs.split(_CHUNK):
        chunk = chunk.to(probes.dtype)
        nearest = torch.addmm(chunk.square().sum(1), probes, chunk.T, alpha=-2).numpy().argmin(1)
        best = torch.minimum(best, (chunk[nearest] - probes).norm(dim=1))
    return best
