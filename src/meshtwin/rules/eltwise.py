"""Output specs of the elementwise ops. With a destination, the result takes its spec."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, reduce

from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.memory import matrix, refit
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.shapes import Sizes

_BROADCAST_DIMS = 6


def broadcast(a: Sequence[int], b: Sequence[int], names: str = "the operands") -> Sizes:
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))
    for dim, (one, other) in enumerate(pairs, start=1):
        if one != other and 1 not in (one, other):
            raise Refusal(
                f"{names} do not broadcast: {list(a)} and {list(b)} have {one} and {other} at dim {-dim}; "
                "make the two equal, or one of them 1"
            )
    return Sizes(other if one == 1 else one for one, other in reversed(pairs))


@lru_cache(maxsize=4096)
def elementwise_spec(
    operands: tuple[TensorSpec, ...],
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    destination: TensorSpec | None = None,
) -> TensorSpec:
    """The result follows the first operand, but for the shards of a later one."""
    asked = memory_config if destination is None else None  # TTNN's elementwise ops then ignore it
    dtype, memory = requested("output_tensor", destination, dtype, asked)
    dtype = dtype or operands[0].dtype
    if len({tuple(itertools.dropwhile(lambda size: size == 1, x.shape[:-_BROADCAST_DIMS])) for x in operands}) > 1:
        shapes = " and ".join(str(list(each.shape)) for each in operands)
        raise Refusal(f"the operands are {shapes}, but only the last 6 dims broadcast; make the others equal")
    tiled = dtype in BLOCK_FLOATS or any(each.layout is Layout.TILE for each in operands)
    result = TensorSpec(
        reduce(broadcast, (each.shape for each in operands)), dtype, Layout.TILE if tiled else Layout.ROW_MAJOR
    )
    result = result.replace(memory_config=_memory(memory, operands, result))
    if destination is None:
        return result
    check_destination("output_tensor", destination, result)
    return destination


def any_size(*specs: TensorSpec) -> tuple[object, ...]:
    """What an elementwise program is built for. It learns its tensors' shapes only when it is launched."""
    return tuple((each.dtype, each.layout, each.memory_config) for each in specs)


def _memory(asked: MemoryConfig | None, operands: Sequence[TensorSpec], result: TensorSpec) -> MemoryConfig:
    if asked is not None and (asked.shard_spec or asked.nd_shard_spec or not asked.is_sharded()):
        return asked
    sharded = [
        each
        for each in operands
        if each.memory_config.is_sharded()
        and (asked is None or asked.memory_layout is each.memory_config.memory_layout)
    ]
    if not sharded:
        return asked or operands[0].memory_config
    model = sharded[0]
    memory = (asked or model.memory_config)._with_shards(model.memory_config.shard_spec)
    return memory if (matrix(model), model.layout) == (matrix(result), result.layout) else refit(memory, result)
