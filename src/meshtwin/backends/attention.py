"""The heart of attention, as a back end's tuned kernel gets it. `programs/attention.py` defines its arithmetic.

A *task* takes some rows of queries through a run of keys, chunk by chunk. It leaves a *state* in a slot of its own:
F32 panels that hold each row's output, then its sums, then its maximum in every lane.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from meshtwin.backends.formats import Format, Packed

TASK = np.dtype(
    [
        (name, np.int32)
        for name in (
            "q",  # a slot, as are k, v and mask
            "q_row",
            "rows",
            "k",
            "v",
            "mask",  # or NONE
            "mask_row",
            "pages",  # its row of the table of pages
            "first",  # the tile of keys with which its first chunk starts
            "end",  # the tile at which its last chunk is cut short
            "chunk",  # in tiles
            "piece",  # the most tiles of a piece of the split product, or 0 for none
            "resumed",  # whether chunks that hid every key came before
            "lowest",  # the first key that the first row sees. In prefill, each further row sees one key further on
            "highest",  # the last one
            "limit",  # no row sees the keys from this one on
            "keys",  # those from this one on are zeros
        )
    ]
)
EXTRA_PANELS = 2  # of a state, after the output's


class Tasks(NamedTuple):
    tasks: np.ndarray  # of TASK
    pages: npt.NDArray[np.int32]  # the row of K and V at which each page starts. NONE and missing pages are zeros
    page_tiles: int


class AttentionOperands(NamedTuple):
    q: Packed
    k: Packed
    v: Packed
    mask: Packed | None


class AttentionPlan(NamedTuple):
    formats: tuple[Format, Format, Format, Format]  # of the operands
    fidelity_phases: int
    fp32_dest: bool
    accumulator_bug: bool
    fast: bool  # as in a matmul's plan, for the two products
    decode: bool
    half_tiles: bool
    # `weight` and `factor` of every difference of two scores, by its top 20 bits if wide, or else its top 16.
    weights: npt.NDArray[np.int32]
    factors: npt.NDArray[np.int32]


Attend: TypeAlias = Callable[[Packed, AttentionOperands, Tasks, AttentionPlan], None]  # into the states
