"""Looking up the rows of a table."""

from __future__ import annotations

import math

from meshtwin.rules.operands import Named, check_dtype, check_interleaved
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, TensorSpec


def looked_up(
    tokens: Named, weight: Named, layout: Layout | None, dtype: DataType | None, memory: MemoryConfig | None
) -> tuple[TensorSpec, list[str]]:
    """The result, and the hazards."""
    check_dtype(tokens, [DataType.UINT32, DataType.BFLOAT16])
    check_dtype(weight, [DataType.BFLOAT16, DataType.BFLOAT8_B])
    for each in (tokens, weight):
        check_interleaved(each)
    if not 2 <= len(weight.shape) <= 4 or math.prod(weight.shape[:-2]) != 1 or 0 in weight.shape:
        raise Refusal(f"{weight.name} is {list(weight.shape)}; give it the shape [V, D] or [1, 1, V, D]")
    if not tokens.shape or 0 in tokens.shape:
        raise Refusal(f"{tokens.name} is {list(tokens.shape)}; give it the shape [B, S] or [S]")
    shape, hazards = [*tokens.shape[:-1][:1], tokens.shape[-1], weight.shape[-1]], []
    if math.prod(tokens.shape[1:-1]) != 1:
        hazards.append(
            f"embedding drops the middle dims of {tokens.name} {list(tokens.shape)}, as TTNN does, and gives "
            f"{shape}; reshape it to [B, S] first"
        )
    if (layout or weight.layout) is Layout.ROW_MAJOR and dtype not in (None, DataType.BFLOAT16):
        problem = f"embedding converts only tiles to {dtype}, and this result is in rows; pass layout=TILE_LAYOUT"
        if layout is None and shape[-2] % TILE_SIZE == shape[-1] % TILE_SIZE == 0:
            raise Refusal(problem)
        dtype, hazards = None, [*hazards, problem]
    memory = memory or tokens.memory_config
    return TensorSpec(shape, dtype or DataType.BFLOAT16, layout or weight.layout, memory), hazards
