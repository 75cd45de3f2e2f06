"""Joint attention: two sequences as one prefill."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.rules.operands import Named, check_tiles
from meshtwin.spec import BufferType, DataType, Layout, Machine, Refusal, SDPAProgramConfig
from meshtwin.spec.dtypes import ceil_div


def joined(
    first: Sequence[Named], second: Sequence[Named], config: SDPAProgramConfig | None, machine: Machine
) -> tuple[Prefill, int]:
    """With the key at which the second sequence starts. It cuts its work as the 32-bit prefill does."""
    q = first[0]
    check_tiles(q, "B, H, S, D", (DataType.BFLOAT16, DataType.BFLOAT8_B))
    users, heads, _, width = q.shape
    for own, k, v in first, second:
        for x in own, k, v:
            if len(x.shape) != 4:
                raise Refusal(f"{x.name} is {list(x.shape)}; give it the shape [{users}, {heads}, S, {width}]")
            rows = (own if x is own else k).shape[2]
            if (x.shape, x.dtype, x.layout) != ((users, heads, rows, width), q.dtype, Layout.TILE):
                raise Refusal(f"{x.name} is {x.spec}; give tiles of {q.dtype}, as {[users, heads, rows, width]}")
            if x.memory_config.buffer_type is not BufferType.DRAM:
                raise Refusal(f"{x.name} is in {x.memory_config}; move it to DRAM")
    options = None, None, False, 0, config, True, machine
    chunk = Prefill(q.spec, first[1].spec, first[2].spec, *options).chunk_sizes[1]
    start = ceil_div(first[1].shape[2], chunk) * chunk
    queries, keys = (
        q.spec.replace(shape=[users, heads, rows + x.shape[2], width])
        for rows, x in ((q.shape[2], second[0]), (start, second[1]))
    )
    return Prefill(queries, keys, keys, *options), start
