"""A matmul reduced to what the rules look at. Sizes are in tiles."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from meshtwin.rules.activations import activation_of
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    CoreCoord,
    DataType,
    Machine,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig,
    MatmulMultiCoreReuseMultiCastProgramConfig,
    MatmulMultiCoreReuseProgramConfig,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    Tile,
    UnaryWithParam,
)
from meshtwin.spec.value import shown

# wide and tall are the 1D configs with and without mcast_in0. reuse gives each core whole matrices of a batch.
# dram is the DRAM-sharded config, and plain is the kernel that has none.
Family: TypeAlias = Literal["wide", "tall", "2d", "reuse", "dram", "plain"]

_NOT_IMPLEMENTED = ("gather_in0", "untilize_out", "stream_in1", "allowed_worker_cores")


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

    @property
    def all_dram(self) -> bool:
        return self.a_memory == self.b_memory == self.out_memory == DRAM_MEMORY_CONFIG

    @property
    def register_tiles(self) -> int:
        full = self.machine.chip.register_tiles(self.fp32_dest, self.full_sync)
        return full * TILE_SIZE**2 // math.prod(self.output_tile.tile_shape)

    def a_tiles(self, shards: ShardSpec) -> tuple[int, int]:
        """The size of a shard of A."""
        return shards.shape[0] // self.tile.tile_shape[0], shards.shape[1] // TILE_SIZE

    def b_tiles(self, shards: ShardSpec) -> tuple[int, int]:
        return shards.shape[0] // TILE_SIZE, shards.shape[1] // self.tile.tile_shape[1]

    def l1_acc(self, blocking: Blocking) -> bool:
        """Whether packer_l1_acc has effect."""
        return self.packer_l1_acc and self.depth > blocking.in0_block_w

    def partial_tile(self, blocking: Blocking) -> int:
        """The bytes of a tile of partial sums."""
        if self.fp32_dest:
            return self.tile.get_tile_size(DataType.FLOAT32)
        return self.tile.get_tile_size(DataType.BFLOAT16) if self.l1_acc(blocking) else self.out_tile


class Blocking(NamedTuple):
    """A program config as a value. Pairs are (height, width)."""

    family: Family
    grid: CoreCoord
    in0_block_w: int
    per_core: tuple[int, int] = (1, 1)
    block: tuple[int, int] = (1, 1)
    subblock: tuple[int, int] = (1, 1)
    fuse_batch: bool = False
    transpose_mcast: bool = False
    activation: UnaryWithParam | None = None
    workers: int = 1  # for each bank of DRAM

    @property
    def order(self) -> ShardOrientation:
        return ShardOrientation.COL_MAJOR if self.transpose_mcast else ShardOrientation.ROW_MAJOR

    @property
    def transposes_first(self) -> bool:
        """Whether TTNN calls `transpose` on an operand, because the kernel cannot read one transposed."""
        return self.family in ("plain", "dram")

    def rows(self, problem: Problem) -> int:
        """The rows of tiles that the cores share out."""
        return problem.rows * problem.a_batch if self.fuse_batch else problem.rows

    def __str__(self) -> str:
        if self.family == "plain":
            return "plain"
        if self.family == "dram":
            return f"DRAM-sharded in0_block_w={self.in0_block_w} per_core={self.per_core[0]}x{self.per_core[1]}"
        pairs = {"grid": tuple(self.grid), "per_core": self.per_core, "block": self.block, "subblock": self.subblock}
        name = {"wide": "1D wide", "tall": "1D tall", "2d": "2D"}.get(self.family, self.family)
        return f"{name} in0_block_w={self.in0_block_w} " + " ".join(f"{key}={x}x{y}" for key, (x, y) in pairs.items())


def blocking_of(config: Any) -> Blocking:
    family: Family
    if isinstance(config, MatmulMultiCoreReuseMultiCast1DProgramConfig):
        family = "wide" if config.mcast_in0 else "tall"
    elif isinstance(config, MatmulMultiCoreReuseMultiCastProgramConfig):
        family = "2d"
    elif isinstance(config, MatmulMultiCoreReuseProgramConfig):
        family = "reuse"
    elif isinstance(config, MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig):
        family = "dram"
    else:
        raise TypeError(f"program_config must be one of the Matmul...ProgramConfig classes, not {shown(config)}")
    fields = vars(config)
    for name in _NOT_IMPLEMENTED:
        if fields.get(name):
            raise NotImplementedError(f"program_config.{name} is not implemented; leave it at its default")
    if (hop_cores := fields.get("hop_cores")) is not None and not hop_cores.empty():
        raise Refusal(f"program_config.hop_cores is {hop_cores}, but they serve only gather_in0; leave them out")
    m, n = per_core = config.per_core_M, config.per_core_N
    height, width, activation = fields.get("out_block_h"), fields.get("out_block_w"), fields.get("fused_activation")
    return Blocking(
        family,
        fields.get("compute_with_storage_grid_size", CoreCoord(0, 0)),  # the DRAM-sharded kernel gets the device's
        config.in0_block_w,
        per_core,
        (m if height is None else height, n if width is None else width),
        (fields.get("out_subblock_h", 1), fields.get("out_subblock_w", 1)),
        fields.get("fuse_batch", True),
        fields.get("transpose_mcast", False),
        activation and activation_of("program_config.fused_activation", activation),
        fields.get("num_workers_per_dram_bank", 1),
    )


def config_of(blocking: Blocking) -> ProgramConfig | None:
    """The config that asks for this blocking, without its activation. The plain kernel has none."""
    if blocking.family == "plain":
        return None
    fields: dict[str, Any] = {"in0_block_w": blocking.in0_block_w}
    fields["per_core_M"], fields["per_core_N"] = blocking.per_core
    if blocking.family == "dram":
        return MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(**fields)
    fields["compute_with_storage_grid_size"] = blocking.grid
    fields["out_subblock_h"], fields["out_subblock_w"] = blocking.subblock
    if blocking.family == "reuse":
        return MatmulMultiCoreReuseProgramConfig(**fields)
    fields["out_block_h"], fields["out_block_w"] = blocking.block
    fields["fuse_batch"] = blocking.fuse_batch
    if blocking.family == "2d":
        return MatmulMultiCoreReuseMultiCastProgramConfig(transpose_mcast=blocking.transpose_mcast, **fields)
    return MatmulMultiCoreReuseMultiCast1DProgramConfig(mcast_in0=blocking.family == "wide", **fields)
