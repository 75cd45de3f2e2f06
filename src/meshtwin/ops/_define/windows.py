"""Rows that are chosen when an op runs. A job's table names slots, so every run of rows is made a slot."""

from __future__ import annotations

import numpy as np

from meshtwin.backends.formats import Geometry, Packed

_MOST_SLOTS = np.iinfo(np.int32).max


def windows(data: Packed, height: int) -> Packed:
    """A view whose slot `s * slot_step + r` is `height` rows of slot s, from row r on.

    Writes reach `data` if it is contiguous.
    """
    slots, panels, rows, segment = data.shape
    count = max((slots - 1) * panels * rows + rows - height + 1, 0)
    if count > _MOST_SLOTS:
        raise MemoryError(f"a tensor of {data.nbytes:,} bytes is too large to index; spread it over more --ranks")
    shape, strides = (count, panels, height, segment), (segment, rows * segment, segment, 1)
    if type(data) is np.ndarray:
        return np.ndarray(shape, np.uint8, np.ascontiguousarray(data), 0, strides)
    return data.contiguous().as_strided(shape, strides)


def slot_step(geometry: Geometry) -> int:
    return geometry.panels * geometry.rows
