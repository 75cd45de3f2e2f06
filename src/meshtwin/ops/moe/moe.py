"""The weight of one expert among the best."""

from __future__ import annotations

import torch

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization import softmax
from meshtwin.ops.reduction.networks import best_by_tournament, stored
from meshtwin.programs.functions import fast_exponential
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import along
from meshtwin.programs.reciprocals import bfloat16_reciprocal
from meshtwin.programs.reductions import largest, packed, row_sum
from meshtwin.programs.values import equal, keep
from meshtwin.programs.words import ONE, near, negated, order
from meshtwin.rules.destination import check_destination, requested
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import DRAM_MEMORY_CONFIG, TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, Topic


def _moe_ideal(x: torch.Tensor, experts: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    values, indices = (x + experts).bfloat16().double().sort(stable=True, descending=True)
    return (torch.softmax(values[..., :TILE_SIZE] + places, -1) * (indices[..., :TILE_SIZE] == 0)).sum(-1, keepdim=True)


_GATES = Like((1, 1, 32, 64), dtype=DataType.BFLOAT16)
_OPEN = _GATES._replace(shape=(1, 1, 1, 64), low=0, high=0)


@op(
    example(_GATES, _OPEN, _OPEN._replace(shape=(1, 1, 1, 32))),
    ideal=_moe_ideal,
    verified="audit",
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
) -> Call:
    """Expert 0's share of the softmax of the `k` best scores. One mask is added before the choice, and one after."""
    x = input_tensor
    width = (0, *x.shape)[-1]
    if k != TILE_SIZE or len(x.shape) != 4 or width <= TILE_SIZE or width.bit_count() != 1:
        raise Refusal(f"k is {k} for {list(x.shape)}; moe takes k={TILE_SIZE}, 4 dims, and rows of 64, 128, 256, ...")
    masks = ("expert_mask_tensor", expert_mask_tensor, width), ("topk_mask_tensor", topk_mask_tensor, k)
    rows = ((name, mask, (*[1] * (len(mask.shape) - 1), size)) for name, mask, size in masks)
    for name, each, shape in (("input_tensor", x, x.shape), *rows):
        if (each.shape, each.dtype, each.layout) != (shape, DataType.BFLOAT16, Layout.TILE):
            raise Refusal(f"{name} is {each.spec}; give tiles of bfloat16, of shape {list(shape)}")
    given = destination("output_tensor", output_tensor, x, x.devices)
    memory = requested("output_tensor", given, None, memory_config)[1] or DRAM_MEMORY_CONFIG
    if memory.is_sharded():
        raise Refusal(f"the result would be in {memory}, but it cannot be sharded; pass an interleaved memory_config")
    spec = x.spec.replace(shape=[*x.spec.shape[:-1], 1], memory_config=memory)
    if given is not None:
        check_destination("output_tensor", given, spec)
    t = Kernel(x.mesh_spec.machine.chip)
    t.recorded_on_wormhole(Topic.TIES)
    builder = Builder.of(reads := [x, expert_mask_tensor, topk_mask_tensor], spec)
    scores, expert_mask, topk_mask = builder.inputs
    keys = stored(builder, order(near(t.fadd(scores, expert_mask))))
    places = stored(builder, best_by_tournament(builder, keys, cores=1, largest=True))
    best = keep(near(t.fadd(order(along(keys, -1, places)), topk_mask)))
    powers = keep(t.store(fast_exponential(t.fadd(best, negated(largest(best, -1))))))
    shares = t.fmul(powers, t.store(bfloat16_reciprocal(row_sum(t, powers))))
    builder.run(Write(builder.results[0], packed(row_sum(t, t.fmul(shares, equal(places, 0) & ONE)), x.format)))
    return call_of("moe", reads, [spec], builder.launches, [output_tensor], t)
