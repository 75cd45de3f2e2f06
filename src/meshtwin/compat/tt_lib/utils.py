"""`tt_lib.utils`: helpers on PyTorch's tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.host.download import to_torch
from meshtwin.spec.dtypes import whole_tiles

roundup32 = _nearest_32 = whole_tiles
tt2torch = to_torch


def _nearest_y(x: int, y: int) -> int:
    return x + -x % y


def _in_whole_tiles(x: torch.Tensor) -> torch.Tensor:
    if x.dim() > 4:
        raise ValueError(f"x is {list(x.shape)}; give at most 4 dims")
    return F.pad(x.float(), (0, -x.shape[-1] % 32, 0, -x.shape[-2] % 32))


def pad_activation(x: torch.Tensor) -> torch.Tensor:
    """As float32 in 4 dims and whole tiles. Of 2 or 3 dims, the first is the batch."""
    x = x[None] if x.dim() == 1 else x
    return _in_whole_tiles(x.reshape(x.shape[0], *[1] * (4 - x.dim()), *x.shape[1:]))


def pad_weight(x: torch.Tensor) -> torch.Tensor:
    """As float32 in whole tiles. A vector or a matrix gets 4 dims."""
    return _in_whole_tiles(x if x.dim() > 2 else x.reshape(1, 1, -1, x.shape[-1]))


def tilize(x: Any) -> Any:
    """Returns `x`, as TTNN's does now."""
    return x


untilize = tilize


def tilize_to_list(x: torch.Tensor) -> list[float]:
    """The values, row by row."""
    return x.flatten().tolist()


def print_diff_argmax(a: torch.Tensor, b: torch.Tensor, annotation: str = "") -> float:
    """Print where the two differ most, and return by how much."""
    a, b = torch.broadcast_tensors(a, b)
    gap, at = (a - b).abs().flatten().max(0)
    place = tuple(map(int, torch.unravel_index(at, a.shape)))
    print(f"{annotation} The largest difference is {gap} at {list(place)}: {a[place]} and {b[place]}.".lstrip())
    return gap.item()


def is_close(
    a: torch.Tensor,
    b: torch.Tensor,
    rtol: float = 0.08,
    atol: float = 0.08,
    max_mag: float = 4.0,
    max_mag_fraction: float = 0.02,
) -> torch.Tensor:
    """Whether each pair is near, or has magnitudes that are. As in TTNN, the second test ignores signs."""
    near = (a - b).abs() < max(atol, max_mag * max_mag_fraction)
    for shift in (0, 1):
        near |= ((a.abs() + shift) / (b.abs() + shift) - 1).abs() < rtol
    return near.all()
