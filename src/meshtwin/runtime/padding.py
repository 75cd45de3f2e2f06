"""The padding rows of tiles. They lie apart from a tensor's own, and only where a rule says what they hold."""

from __future__ import annotations

from typing import Final

import numpy as np
import torch

from meshtwin.backends.formats import Packed, as_torch
from meshtwin.spec import TILE_SIZE, Layout, TensorSpec
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.tensor import FULL_TILE

ZEROS: Final[Packed] = np.empty(0)  # in place of an array, for rows that are known to hold zeros

UNKNOWN = (
    "padding rows become values here, and no rule says what the op that made the tensor leaves in them. They are "
    "zeros here; on the chip, make sure of them with fill_implicit_tile_padding"
)


def ragged_height(spec: TensorSpec) -> int:
    """The rows of each matrix, or 0 if no padding rows follow them. No op shows those of other tiles."""
    height = spec.shape[-2] if len(spec.shape) > 1 else 1
    return height if height % TILE_SIZE and spec.layout is Layout.TILE and spec.tile == FULL_TILE else 0


def padding_shape(spec: TensorSpec) -> tuple[int, ...]:
    """That of a tiled tensor's padding rows."""
    return *spec.shape[:-2], -ragged_height(spec) % TILE_SIZE, spec.shape[-1] if spec.shape else 1


def recut(data: Packed, padding: Packed | None, height: int, new_height: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The same tiles, as rows and padding rows of matrices with another `ragged_height`."""
    rows = as_torch(data)
    slots, panels, count, segment = rows.shape
    if height:
        tiles = rows.new_zeros(slots, panels, count // height, whole_tiles(height), segment)
        tiles[..., :height, :] = rows.unflatten(2, (-1, height))
        if padding is not None and padding is not ZEROS:
            tiles[..., height:, :] = as_torch(padding).to(rows.device).unflatten(2, (-1, -height % TILE_SIZE))
        rows = tiles.flatten(2, 3)
    tiles = rows.unflatten(2, (-1, whole_tiles(new_height) or TILE_SIZE))
    own, others = tiles.tensor_split([new_height or TILE_SIZE], dim=3)
    return own.clone().flatten(2, 3), others.clone().flatten(2, 3)
