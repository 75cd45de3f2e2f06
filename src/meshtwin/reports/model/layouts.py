"""The usual ways in which a port's parts make up a value of the model, so that the two can be subtracted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

_MOST_FUSED = 8
_MOST_PADDING = 2  # times the model's size, or a tile


class Layout(NamedTuple):
    values: torch.Tensor  # [rows, columns], as the model has them
    summed: int = 1  # parts, which the port has not added up
    is_exact: bool = True  # nothing was cut away, and nothing transposed


def layouts(parts: torch.Tensor, expected: torch.Tensor) -> Iterator[Layout]:
    """`parts` is [part, ..., rows, columns]."""
    count, (height, width) = len(parts), expected.flatten(0, -2).shape
    batch = height // expected.shape[-2]
    for summed, whole in _wholes(parts):
        if whole.shape[-1] == width and whole.numel() == expected.numel():
            yield Layout(whole.reshape(height, width), summed)
        elif (cut := _cut(whole, batch, height, width)) is not None:
            yield Layout(cut, summed, False)
    matrices = parts.flatten(1, -2)
    for pieces in dict.fromkeys([count, 1]):  # the weights of several modules, side by side in each part
        share = width // pieces
        if width % pieces == 0 and share < matrices.shape[-1] <= _MOST_FUSED * share * _MOST_FUSED:
            for start in range(0, matrices.shape[-1] - share + 1, share)[:_MOST_FUSED]:
                whole = torch.cat(list(parts[:pieces, ..., start : start + share]), -1)
                if (cut := _cut(whole, batch, height, width)) is not None:
                    yield Layout(cut, 1, False)
    if count > 1 and parts.shape[-1] * count == width:  # one module's q, k and v, of which each part has its heads
        for fused in (each for each in (3, 2) if parts.shape[-1] % each == 0):
            whole = parts.unflatten(-1, (fused, -1)).movedim(0, -2).flatten(-3)
            if (cut := _cut(whole, batch, height, width)) is not None:
                yield Layout(cut, 1, False)
    for whole in (parts[0].mT, torch.cat(list(parts.mT), -1)) if count > 1 else (parts[0].mT,):
        if whole.shape[-1] == width and whole.numel() == expected.numel():
            yield Layout(whole.reshape(height, width), 1, False)


def _wholes(parts: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Along each axis of a mesh, parts are columns, rows, copies, or the terms of a sum."""
    count = len(parts)
    for first in (each for each in range(1, count + 1) if count % each == 0 and (each < count or count == 1)):
        grid = parts.unflatten(0, (first, -1))
        for inner, line in _joins(grid.transpose(0, 1)):
            for outer, whole in _joins(line):
                yield inner * outer, whole


def _joins(parts: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    yield 1, parts[0]
    if len(parts) > 1:
        yield 1, torch.cat(list(parts), -1)
        yield 1, torch.cat(list(parts), -2)
        yield len(parts), parts.sum(0)


def _cut(whole: torch.Tensor, batch: int, height: int, width: int) -> torch.Tensor | None:
    """Without the padding at the end of its rows and of each matrix."""
    rows = whole.numel() // whole.shape[-1]
    if not width <= whole.shape[-1] <= max(_MOST_PADDING * width, 32) or rows < height:
        return None
    if rows % batch == 0 and whole.shape[-2] * batch == rows:
        return whole.reshape(batch, rows // batch, -1)[:, : height // batch, :width].reshape(height, width)
    return whole.flatten(0, -2)[:height, :width] if rows <= max(_MOST_PADDING * height, 32) else None


def apart(one: torch.Tensor, other: torch.Tensor) -> float:
    """The relative error of the first."""
    return float((one - other).norm() / other.norm().clamp(min=1e-30))
