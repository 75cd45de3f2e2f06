"""The padding rows of tiles. They lie apart from a tensor's own, and only where a rule says what they hold."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

import numpy as np

from meshtwin.backends.formats import Packed, as_numpy, as_torch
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


def recut(data: Packed, padding: Packed | None, height: int, new_height: int) -> tuple[Packed, Packed]:
    """The same tiles, as rows and padding rows of matrices with another `ragged_height`."""
    # NumPy does this several times as fast as PyTorch does, on the few rows of a decode step.
    on_host = type(data) is np.ndarray or not data.is_cuda
    rows: Any = as_numpy(data) if on_host else data
    slots, panels, count, segment = rows.shape
    zeros = partial(np.zeros, dtype=np.uint8) if on_host else rows.new_zeros
    if height:
        matrices = slots, panels, count // height
        tiles = zeros((*matrices, whole_tiles(height), segment))
        tiles[..., :height, :] = rows.reshape(*matrices, height, segment)
        if padding is not None and padding is not ZEROS:
            below = as_numpy(as_torch(padding).cpu()) if on_host else as_torch(padding).to(rows.device)
            tiles[..., height:, :] = below.reshape(*matrices, -height % TILE_SIZE, segment)
        rows, count = tiles, matrices[2] * whole_tiles(height)
    step, kept = whole_tiles(new_height) or TILE_SIZE, new_height or TILE_SIZE
    tiles = rows.reshape(slots, panels, count // step, step, segment)
    parts = tiles[..., :kept, :], tiles[..., kept:, :]
    own, others = (
        (x.copy() if on_host else x.clone()).reshape(slots, panels, x.shape[2] * x.shape[3], segment) for x in parts
    )
    return own, others
