"""The padding rows of tiles. They lie apart from a tensor's own, and only where a rule says what they hold."""

from __future__ import annotations

from typing import Final

import numpy as np

from meshtwin.backends.formats import Format, Geometry, Packed
from meshtwin.backends.protocol import NONE, Memory, every
from meshtwin.spec import TILE_SIZE, Layout, TensorSpec
from meshtwin.spec.dtypes import tiles, whole_tiles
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


def cut_of(spec: TensorSpec) -> int:
    """What tells apart the views of a buffer that need a store each: the ragged height, or minus the panels of rows."""
    return ragged_height(spec) if spec.layout is Layout.TILE else -tiles(spec.padded_shape[-1])


def rewrap(memory: Memory, data: Packed, out: Packed) -> None:
    """Fill `out` with the same elements as `data`, in rows of another width. Both widths are whole panels."""
    slots, panels, rows, segment = data.shape
    places = np.arange(slots * panels * rows, dtype=np.int32).reshape(slots, panels, rows).swapaxes(1, 2)
    picks = places.reshape(slots, out.shape[2], out.shape[1]).swapaxes(1, 2).flatten()
    memory.copy(out.reshape(len(picks), 1, 1, segment), data.reshape(len(picks), 1, 1, segment), picks)


def padding_shape(spec: TensorSpec) -> tuple[int, ...]:
    """That of a tiled tensor's padding rows."""
    return *spec.shape[:-2], -ragged_height(spec) % TILE_SIZE, spec.shape[-1] if spec.shape else 1


def recut(
    memory: Memory, format: Format, data: Packed, padding: Packed | None, height: int, out: Packed, out_height: int
) -> Packed:
    """Fill `out` with the same tiles as `data`, and return its padding rows. The heights are their `ragged_height`s."""
    slots, panels, rows, segment = data.shape
    picks, whole = every(slots), rows // height * whole_tiles(height) if height else rows

    def matrices(array: Packed, height: int) -> Packed:
        return array.reshape(slots, panels * array.shape[2] // height, height, segment)

    full = data
    if height:
        full = memory.empty(slots, Geometry(panels, whole, format)) if out_height else out
        own, below = (
            matrices(full, whole_tiles(height))[:, :, :height],
            matrices(full, whole_tiles(height))[:, :, height:],
        )
        memory.copy(own, matrices(data, height), picks)
        is_zeros = padding is None or padding is ZEROS
        memory.copy(below, below if is_zeros else matrices(padding, -height % TILE_SIZE), picks | NONE * is_zeros)
    if not out_height:
        return ZEROS
    full, padding = (
        matrices(full, whole_tiles(out_height)),
        memory.empty(slots, Geometry(panels, whole - out.shape[2], format)),
    )
    memory.copy(matrices(out, out_height), full[:, :, :out_height], picks)
    memory.copy(matrices(padding, -out_height % TILE_SIZE), full[:, :, out_height:], picks)
    return padding
