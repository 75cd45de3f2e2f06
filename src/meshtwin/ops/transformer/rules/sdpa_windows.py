"""Attention over sequences that lie one after another, and do not see each other."""

from __future__ import annotations

import math
from dataclasses import dataclass

from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.rules.operands import Named, check_dtype, check_layout
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal
from meshtwin.spec.dtypes import TILE_BYTES

_MOST_BOUNDS = 1024


@dataclass(frozen=True)
class Windowed(Prefill):
    """To the kernel it is never `causal`: a mask that the chip makes hides the keys."""

    hides_later_keys: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.window or self.sink is not None:
            raise Refusal("cu_window_seqlens takes no sliding_window_size and no attention_sink; leave them out")

    def check(self, bounds: Named, offset: int, offsets: Named | None) -> None:
        for x in (bounds,) if offsets is None else (bounds, offsets):
            check_dtype(x, (DataType.INT32, DataType.UINT32))
            check_layout(x, Layout.ROW_MAJOR)
        if len(bounds.shape) != 1 or not 2 <= bounds.shape[0] <= _MOST_BOUNDS:
            raise Refusal(f"{bounds.name} is {list(bounds.shape)}; give it one dim, of 2 to {_MOST_BOUNDS} positions")
        if offsets is not None and math.prod(offsets.shape) != 1:
            raise Refusal(f"{offsets.name} is {list(offsets.shape)}; give each device one integer")
        if offset % TILE_SIZE or offset > self.last_offset:
            raise Refusal(self.bad_offset("windowed_q_token_offset", offset))

    @property
    def last_offset(self) -> int:
        return self.k.shape[2] - self.q.shape[2]

    def bad_offset(self, name: str, offset: object) -> str:
        return (
            f"{name} is {offset}; make it a multiple of {TILE_SIZE} that leaves the {self.q.shape[2]} rows of "
            f"input_tensor_q among the {self.k.shape[2]} keys"
        )

    def _mask_bytes(self) -> int:
        return 2 * math.prod(self.chunk_tiles) * TILE_BYTES[DataType.BFLOAT16]
