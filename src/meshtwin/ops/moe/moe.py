"""The weight of one expert among the best."""

from __future__ import annotations

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import conversion
from meshtwin.ops.eltwise import binary
from meshtwin.ops.normalization import softmax
from meshtwin.ops.reduction import ranking, reductions
from meshtwin.runtime.calls import Alias, result_of
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal


def _moe_ideal(x: torch.Tensor, experts: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    values, indices = (x + experts).bfloat16().double().sort(stable=True, descending=True)
    return (torch.softmax(values[..., :TILE_SIZE] + places, -1) * (indices[..., :TILE_SIZE] == 0)).sum(-1, keepdim=True)


_GATES = Like((1, 1, 32, 64), dtype=DataType.BFLOAT16)
_OPEN = _GATES._replace(shape=(1, 1, 1, 64), low=0, high=0)


@op(
    example(_GATES, _OPEN, _OPEN._replace(shape=(1, 1, 1, 32))),
    ideal=_moe_ideal,
    verified=None,
    error=softmax.FAST_EXP,
)
def moe(
    input_tensor: Operand,
    expert_mask_tensor: Operand,
    topk_mask_tensor: Operand,
    k: int = 32,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
) -> Operand:
    """Expert 0's share of the softmax of the `k` best, from `topk`, `softmax` and `sum`."""
    x = input_tensor
    width = (0, *x.shape)[-1]
    if k != TILE_SIZE or len(x.shape) != 4 or width <= TILE_SIZE or width.bit_count() != 1:
        raise Refusal(f"k is {k} for {list(x.shape)}; moe takes k={TILE_SIZE}, 4 dims, and rows of 64, 128, 256, ...")
    masks = ("expert_mask_tensor", expert_mask_tensor, width), ("topk_mask_tensor", topk_mask_tensor, k)
    for name, each, shape in (("input_tensor", x, x.shape), *((a, b, (1, 1, 1, size)) for a, b, size in masks)):
        if (each.shape, each.dtype, each.layout) != (shape, DataType.BFLOAT16, Layout.TILE):
            raise Refusal(f"{name} is {each.spec}; give tiles of bfloat16, of shape {list(shape)}")
    x = result_of(Alias(x, guess=("moe", ["any input"])))
    values, indices = ranking.topk(binary.add(x, expert_mask_tensor), k, stable=True)
    is_first = binary.eq(conversion.typecast(indices, DataType.BFLOAT16), 0)
    shares = binary.mul(softmax.softmax(binary.add(values, topk_mask_tensor)), is_first)
    result = reductions.sum(shares, -1, True, memory_config=memory_config)
    return result if output_tensor is None else conversion.copy(result, output_tensor)
