"""A program config as a value, and the rules that its kinds share. Each kind is a subclass, in `kinds.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from meshtwin.ops.matmul.rules.problem import Pair, Problem
from meshtwin.ops.matmul.rules.shards import check_shards
from meshtwin.rules.memory import HEIGHT
from meshtwin.spec import (
    BufferType,
    CoreCoord,
    CoreRangeSet,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    UnaryWithParam,
    num_cores_to_corerangeset,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, FLOATS, ceil_div, divisors


@dataclass(frozen=True)
class Blocking:
    """Sizes are in tiles. A field that has the name of one of the config's is copied from it."""

    grid: CoreCoord
    in0_block_w: int
    per_core: Pair = (1, 1)
    block: Pair = (1, 1)
    subblock: Pair = (1, 1)
    fuse_batch: bool = False
    activation: UnaryWithParam | None = None

    name: ClassVar[str]
    config_type: ClassVar[Any] = None  # that asks for this kind,
    config_flags: ClassVar[dict[str, bool]] = {}  # when it has these values
    sharded_as: ClassVar[TensorMemoryLayout]  # A and the output
    multicasts: ClassVar[bool] = False  # so it has blocks within a core's share, and can follow a gather
    transposes_first: ClassVar[bool] = False  # TTNN calls `transpose`, as the kernel cannot read a transposed operand
    cuts_height_shards: ClassVar[bool] = False  # into blocks of K; other kernels take such a shard of A whole
    whole_matrices: ClassVar[bool] = False  # each core takes matrices of the batch, and a bias is a matrix too
    reads_bias_shards: ClassVar[bool] = False  # in place, with no buffer
    full_tiles_only: ClassVar[bool] = False
    short_tiles_with: ClassVar = FLOATS - BLOCK_FLOATS  # the dtypes of B that allow A's tiles to be under 16 high

    def __str__(self) -> str:
        pairs = {"grid": self.grid._xy, "per_core": self.per_core, "block": self.block, "subblock": self.subblock}
        return f"{self.name} in0_block_w={self.in0_block_w} " + " ".join(f"{k}={x}x{y}" for k, (x, y) in pairs.items())

    @property
    def order(self) -> ShardOrientation:
        return ShardOrientation.ROW_MAJOR

    @property
    def spills(self) -> bool:
        """Whether the sums leave the register between blocks of K."""
        return True

    @property
    def output_layout(self) -> Layout:
        return Layout.TILE

    def block_tiles(self, problem: Problem) -> int:
        return self.in0_block_w

    def block_count(self, problem: Problem) -> int:
        return ceil_div(problem.depth, self.in0_block_w or 1)

    def rows(self, problem: Problem) -> int:
        """The rows of tiles that the cores share out."""
        return problem.rows * problem.a_batch if self.fuse_batch else problem.rows

    def shares(self, problem: Problem) -> Pair:
        """How many shares the output has, down and across."""
        return ceil_div(self.rows(problem), self.per_core[0]), ceil_div(problem.columns, self.per_core[1])

    def core_count(self, problem: Problem) -> int:
        """The number of cores that multiply."""
        down, across = self.shares(problem)
        return min(down * across, self.grid.x * self.grid.y)

    def shard_order(self, problem: Problem) -> ShardOrientation:
        """That of the output's shards, which A's must have too."""
        return self.order

    def output_cores(self, problem: Problem) -> CoreRangeSet:
        (down, across), by_rows = self.shares(problem), self.shard_order(problem) is ShardOrientation.ROW_MAJOR
        return num_cores_to_corerangeset(down * across, self.usable_grid(problem), by_rows)

    def output_memory(self, problem: Problem) -> MemoryConfig:
        """A sharded output has the shards that the blocking makes, whichever were asked for."""
        if problem.out_memory.interleaved:
            return problem.out_memory
        shape = [size * step for size, step in zip(self.per_core, problem.tile.tile_shape, strict=True)]
        return problem.out_memory._with_shards(ShardSpec(self.output_cores(problem), shape, self.shard_order(problem)))

    def usable_grid(self, problem: Problem) -> CoreCoord:
        return self.grid

    def output_bound(self, problem: Problem) -> CoreCoord | None:
        """The grid within which the shards that are asked of the output must lie."""
        return self.grid

    def guesses(self, problem: Problem) -> list[str]:
        return []

    def hazards(self, problem: Problem) -> list[str]:
        """Of a call that TTNN accepts, and the chip gets wrong."""
        if problem.global_cb is None:
            return []
        return ["only a program_config with gather_in0 takes weights from global_cb, so its prefetcher will hang"]

    def circular_buffers(self, problem: Problem) -> dict[str, int]:
        """Bytes per core, by what they hold. A shard in L1 serves as the buffer, where a core needs only its own."""
        p, (height, width), partial = problem, self.block, problem.partial_tile(self)
        a_tiles, b_tiles = self.operand_tiles(p)
        a_in_place = p.a_memory.memory_layout is HEIGHT or (self.whole_matrices and p.a_memory.is_sharded())
        if a_in_place:
            a_tiles, a_in_place = height * p.depth, not (self.cuts_height_shards and p.depth > self.in0_block_w)
        sharded = p.out_memory.is_sharded()
        in_the_output = partial == p.out_tile and not (sharded and self.block != self.per_core)
        return {
            "A": 0 if a_in_place else a_tiles * p.a_tile,
            "transposed A": a_tiles * p.a_tile * p.transpose_a,
            "B": 0 if p.b_memory.is_sharded() and p.b_memory.buffer_type is BufferType.L1 else b_tiles * p.b_tile,
            "output": 0 if sharded else height * width * p.out_tile,
            "partial sums": 0 if in_the_output else height * width * partial,
            "bias": (p.rows if self.whole_matrices else 1) * width * p.bias_tile,
        }

    def operand_tiles(self, problem: Problem) -> Pair:
        """In the buffers of A and of B. Each holds two blocks if the kernel reads more than one."""
        k, (height, width) = self.in0_block_w, self.block
        several = problem.depth > k
        return (2 if several or self.loops_over_batch(problem) else 1) * k * height, (2 if several else 1) * k * width

    def loops_over_batch(self, problem: Problem) -> bool:
        return max(problem.a_batch, problem.b_batch) > 1 and not self.fuse_batch

    def check(self, problem: Problem) -> None:
        """Refuse a problem that this config does not suit."""
        self.check_batches(problem)
        self._check_sizes(problem)
        self.check_shares(problem)
        check_shards(problem, self)

    def check_batches(self, problem: Problem) -> None:
        b_batch = problem.b_batch
        if self.fuse_batch and b_batch > 1 and not self.whole_matrices:
            raise Refusal(f"fuse_batch needs one matrix as input_tensor_b, not {b_batch}; set fuse_batch=False")
        if problem.a_batch < b_batch and not self.repeats_a(problem):
            raise Refusal(
                f"input_tensor_a has one matrix and input_tensor_b {b_batch}, which needs interleaved operands and a 1D"
                " config without mcast_in0, fuse_batch or fused_activation; use that, or repeat input_tensor_a"
            )

    def repeats_a(self, problem: Problem) -> bool:
        """Whether the kernel can multiply one matrix by a batch of them."""
        return False

    def _check_sizes(self, problem: Problem) -> None:
        k, grid, device = self.in0_block_w, self.usable_grid(problem), problem.machine.grid
        if not (0 < grid.x <= device.x and 0 < grid.y <= device.y):
            raise Refusal(
                f"compute_with_storage_grid_size is {grid.x}x{grid.y}; "
                f"on a {problem.machine.name} it must be from 1x1 to {device.x}x{device.y}"
            )
        if not k or problem.depth % k:
            raise Refusal(f"in0_block_w is {k}, but K has {problem.depth} tiles; use one of {divisors(problem.depth)}")
        room = problem.register_tiles
        for letter, side, share, block, sub in zip("MN", "hw", self.per_core, self.block, self.subblock, strict=True):
            if not share:
                raise Refusal(f"per_core_{letter} is 0; give each core at least one tile")
            if not block or share % block:
                raise Refusal(
                    f"out_block_{side} is {block}, but per_core_{letter} is {share}; use one of {divisors(share)}"
                )
            if not sub or block % sub:
                fitting = [each for each in divisors(block) if each <= room]
                raise Refusal(f"out_subblock_{side} is {sub}, but out_block_{side} is {block}; use one of {fitting}")
        height, width = self.subblock
        if height * width > room:
            raise Refusal(
                f"out_subblock_h x out_subblock_w is {height} x {width}, but the register holds {room} "
                f"tiles{' with fp32_dest_acc_en' * problem.fp32_dest}; use a smaller subblock"
            )

    def check_shares(self, problem: Problem) -> None:
        """Whether the cores' shares cover the output."""

    def check_enough_cores(self, problem: Problem, letter: str, size: int) -> None:
        """For a kernel that shares out only M or only N, which `letter` names and which has `size` tiles."""
        (m, n), (down, across), (x, y) = self.per_core, self.shares(problem), self.grid._xy
        if down * across > x * y:
            raise Refusal(
                f"per_core_M x per_core_N is {m} x {n}, which makes {down * across} shares for the {x * y} cores of "
                f"the {x}x{y} grid; use per_core_{letter}={ceil_div(size, x * y)} or more"
            )

    def check_bias(self, problem: Problem, bias: MemoryConfig) -> None:
        """Of a bias that the kernel fuses."""

    def takes_a(self, layout: TensorMemoryLayout, shards: ShardSpec) -> bool:
        return layout is self.sharded_as

    def need_of_block_w(self, width: int) -> str | None:
        """What in0_block_w lacks, if A's shards are `width` tiles wide."""
        k = self.in0_block_w
        return f"must divide {width}, its shards' width, and {k} doesn't" if width % k else None

    def need_of_b(self, problem: Problem, shards: ShardSpec) -> str | None:
        """What the kernel needs of a sharded B, and does not find."""
        return None
