"""What the prefetcher accepts. See section 3 of docs/spec/galaxy.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.spec import TILE_SIZE, BufferType, DataType, Layout, Refusal, ShardSpec, TensorSpec
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles
from meshtwin.spec.global_cb import GlobalCbSpec

_WEIGHTS = DataType.BFLOAT4_B, DataType.BFLOAT8_B, DataType.BFLOAT16
_BLOCKS_IN_FLIGHT = 3


def check_prefetch(tensors: Sequence[TensorSpec], layers: int, global_cb: GlobalCbSpec) -> list[str]:
    """Returns the hazards."""
    *weights, addresses = tensors
    shards = [_shards(at, each, _WEIGHTS, Layout.TILE, WIDTH, BufferType.DRAM) for at, each in enumerate(weights)]
    table = _shards(-1, addresses, [DataType.UINT32], Layout.ROW_MAJOR, HEIGHT, BufferType.L1)
    banks, receivers = shards[0].num_cores(), global_cb.receivers_per_sender
    counts = [each.num_cores() for _, each in global_cb.pairs[:banks]]
    if counts != [receivers] * banks or not receivers:
        raise Refusal(
            f"tensors[0] lies in {banks} banks, and the senders of global_cb have {counts} receivers; give each bank "
            "a sender, and each of those equally many receivers"
        )
    for at, each in enumerate(shards):
        if tiles(each.shape[1]) % receivers:
            raise Refusal(
                f"tensors[{at}] has shards {each.shape[1]} wide, and {receivers} receivers each get equally many tiles "
                f"of them; make that a multiple of {receivers * TILE_SIZE}"
            )
    blocks = banks * receivers
    block = max(ceil_div(tiles(each.shape[0]), blocks) * tiles(each.shape[1]) for each in shards)
    block *= max(TILE_BYTES[each.dtype] for each in weights)
    if global_cb.size < (least := max(_BLOCKS_IN_FLIGHT * block, block // receivers * blocks)):
        raise Refusal(
            f"global_cb has {global_cb.size:,} bytes, but it must hold {_BLOCKS_IN_FLIGHT} blocks of a bank, and a "
            f"receiver's share of the largest weight; give it {least:,} or more"
        )
    if (listed := min(math.prod(table.shape), math.prod(addresses.shape))) < layers * len(weights):
        raise Refusal(
            f"each sender's shard of tensors[-1] has {listed} addresses, and the chip would read past them; list "
            f"{len(weights)} weights for each of num_layers={layers}"
        )
    return _hazards(shards, table, addresses, global_cb)


def _hazards(
    shards: Sequence[ShardSpec], table: ShardSpec, addresses: TensorSpec, global_cb: GlobalCbSpec
) -> list[str]:
    banks, hazards = shards[0].num_cores(), []
    holders = cores_in_order(table.grid, table.orientation)[: math.prod(addresses.shape[:-1]) // table.shape[0]]
    if lacking := [sender._xy for sender, _ in global_cb.pairs[:banks] if sender._xy not in holders]:
        hazards.append(
            f"dram_prefetcher has no addresses on its senders at {lacking}, which then send garbage; shard "
            "tensors[-1] with a copy on each sender"
        )
    if any(each.grid != shards[0].grid for each in shards):
        hazards.append(
            f"dram_prefetcher reads every weight from the {banks} banks of the first, so it sends garbage for the "
            "others; shard them all over the same banks"
        )
    return hazards


def _shards(at: int, x: TensorSpec, dtypes: Sequence[DataType], *place: object) -> ShardSpec:
    memory = x.memory_config
    if not memory.shard_spec or x.dtype not in dtypes or (x.layout, memory.memory_layout, memory.buffer_type) != place:
        needs, kinds = (", ".join(getattr(each, "name", "") for each in side) for side in (place, dtypes))
        raise Refusal(f"tensors[{at}] is {x}; make it {needs}, and one of {kinds}")
    return memory.shard_spec
