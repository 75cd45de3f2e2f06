"""The heart of attention, as a back end's kernel gets it. `ops/transformer/programs/attention.py` has its arithmetic.

A *task* takes some rows of queries through a *span* of keys, chunk by chunk. It leaves a *state* in a slot of its own:
F32 panels that hold each row's output, then its sums, then its maximum in every lane. Tasks are listed once for a call.
Spans and page tables follow the users' positions, so they are arrays on the back end.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from meshtwin.backends.formats import Format, Packed

TASK = np.dtype(
    [
        (name, np.int32)
        for name in (
            "q",  # a slot, as are k, v, mask, table and span
            "q_row",
            "k",
            "v",
            "mask",  # or NONE
            "mask_row",
            "table",  # of pages, or NONE: then a user's keys are the one page that has its number
            "user",
            "head",  # of K and V
            "span",
        )
    ]
)
# The first lanes of a span's one segment.
SPAN = (
    "rows",  # of queries. Without any, the task is skipped, and leaves no state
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
EXTRA_PANELS = 2  # of a state, after the output's


class AttentionOperands(NamedTuple):
    q: Packed
    k: Packed
    v: Packed
    mask: Packed | None
    spans: Packed
    table: Packed | None  # a row of page numbers for each user. A page that K lacks holds zeros


class AttentionPlan(NamedTuple):
    formats: tuple[Format, Format, Format, Format]  # of q, k, v and the mask. None is F32
    tasks: np.ndarray  # of TASK
    heads: int  # K and V are [pages, heads, page_rows, width]
    page_rows: int
    pages_per_user: int
    fidelity_phases: int
    fp32_dest: bool
    accumulator_bug: bool
    fast: bool  # as in a matmul's plan, for the two products
    decode: bool
    half_tiles: bool
    bfloat16_sums: bool  # a prefill that stores scores and sums as bfloat16, and adds sums on the matrix unit
    # One F32 panel each, with `weight` and `factor` of every difference of two scores: by its top 20 bits with
    # fp32_dest, and otherwise by its top 16.
    weights: Packed
    factors: Packed
    longest_chunk: int  # in tiles, of any span


AttentionKernel: TypeAlias = Callable[[Packed, AttentionOperands, AttentionPlan], None]  # into the states
