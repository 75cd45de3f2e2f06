"""The same values in other shards."""

from __future__ import annotations

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import copied, unchanged
from meshtwin.rules.destination import check_destination
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import CoreGrid, MemoryConfig, Refusal, ShardStrategy, create_sharded_memory_config

_BY_HEIGHT, _BY_WIDTH = (
    create_sharded_memory_config((64, 64), CoreGrid(x=2, y=1), each)
    for each in (ShardStrategy.HEIGHT, ShardStrategy.WIDTH)
)


@op(example(Like((64, 64), memory_config=_BY_HEIGHT), _BY_WIDTH), ideal=unchanged, verified=None)
def reshard(input_tensor: Operand, output_memory_config: MemoryConfig, output_tensor: Operand | None = None) -> Call:
    """Moves a sharded tensor into other shards, always in another buffer."""
    x, memory = input_tensor, output_memory_config
    if memory.interleaved or x.memory_config.interleaved:
        raise Refusal(f"reshard cannot go from {x.memory_config} to {memory}; use to_memory_config")
    spec = x.spec.replace(memory_config=memory)
    if (given := destination("output_tensor", output_tensor, x, x.devices)) is not None:
        check_destination("output_tensor", given, spec)
    return copied("reshard", x, spec, output_tensor)
