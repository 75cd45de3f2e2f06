"""A matmul reduced to what the rules look at. Sizes are in tiles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from meshtwin.spec import DRAM_MEMORY_CONFIG, TILE_SIZE, CoreRangeSet, DataType, Machine, MemoryConfig, ShardSpec, Tile
from meshtwin.spec.global_cb import GlobalCbSpec

if TYPE_CHECKING:
    from meshtwin.ops.matmul.rules.blocking import Blocking

Pair = tuple[int, int]  # (height, width)


class Problem(NamedTuple):
    machine: Machine
    a_batch: int
    b_batch: int
    rows: int  # of one matrix
    depth: int
    columns: int
    a_memory: MemoryConfig
    b_memory: MemoryConfig
    out_memory: MemoryConfig
    a_tile: int  # bytes
    b_tile: int
    out_tile: int
    bias_tile: int  # 0 unless a bias is fused, and needs a buffer
    fp32_dest: bool
    packer_l1_acc: bool
    full_sync: bool
    transpose_a: bool
    tile: Tile  # that the kernel makes. It gives the height of A's, and the width of B's.
    output_tile: Tile
    global_cb: GlobalCbSpec | None = None
    sub_device: CoreRangeSet | None = None  # the cores that it may use

    @property
    def all_dram(self) -> bool:
        return self.a_memory == self.b_memory == self.out_memory == DRAM_MEMORY_CONFIG

    @property
    def register_tiles(self) -> int:
        full = self.machine.chip.register_tiles(self.fp32_dest, self.full_sync)
        return full * TILE_SIZE**2 // math.prod(self.output_tile.tile_shape)

    def a_tiles(self, shards: ShardSpec) -> Pair:
        """The size of a shard of A."""
        return shards.shape[0] // self.tile.tile_shape[0], shards.shape[1] // TILE_SIZE

    def b_tiles(self, shards: ShardSpec) -> Pair:
        return shards.shape[0] // TILE_SIZE, shards.shape[1] // self.tile.tile_shape[1]

    def l1_acc(self, blocking: Blocking) -> bool:
        """Whether packer_l1_acc has effect."""
        return self.packer_l1_acc and blocking.block_count(self) > 1

    def partial_tile(self, blocking: Blocking) -> int:
        """The bytes of a tile of partial sums."""
        if self.fp32_dest:
            return self.tile.get_tile_size(DataType.FLOAT32)
        return self.tile.get_tile_size(DataType.BFLOAT16) if self.l1_acc(blocking) else self.out_tile
