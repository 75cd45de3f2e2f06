"""The selection, which rounds nothing, in PyTorch, for the back ends that have no kernel of their own for it."""

from __future__ import annotations

import torch

from meshtwin.backends.formats import PANEL, Packed, as_torch


def select(out: Packed, keys: Packed, width: int, count: int) -> None:
    if 0 not in out.shape:
        rows = as_torch(keys).view(torch.int32).transpose(1, 2).flatten(2)[..., :width]
        columns = torch.nn.functional.pad(rows.argsort(stable=True)[..., :count], (0, -count % PANEL))
        as_torch(out).view(torch.int32).copy_(columns.unflatten(2, (-1, PANEL)).transpose(1, 2))
