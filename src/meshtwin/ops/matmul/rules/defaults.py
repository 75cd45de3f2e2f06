"""The blocking that TTNN picks for a call without a program config. It decides the bits, and depends on free L1."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.kinds import Plain, Reuse, Tall, TwoD, Wide
from meshtwin.ops.matmul.rules.problem import Pair, Problem
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import TILE_SIZE, BufferType, CoreCoord, CoreGrid, Refusal, ShardOrientation, ShardSpec
from meshtwin.spec.dtypes import ceil_div, divisors

# In order of preference.
_SUBBLOCKS: tuple[Pair, ...] = (
    *((4, 2), (2, 4), (8, 1), (1, 8), (7, 1), (1, 7), (3, 2), (2, 3), (6, 1), (1, 6)),
    *((5, 1), (1, 5), (2, 2), (4, 1), (1, 4), (3, 1), (1, 3), (2, 1), (1, 2), (1, 1)),
)
_SWAPPED = tuple((width, height) for height, width in _SUBBLOCKS)
_NARROW_RATIO = 8


def default_blocking(problem: Problem, core_grid: CoreGrid | None, free_l1: int, guesses: list[str]) -> Blocking:
    """Where in0_block_w follows only TTNN's source, it adds to `guesses`."""
    if problem.b_memory.is_sharded() and problem.b_memory.buffer_type is BufferType.DRAM:
        raise Refusal(
            f"input_tensor_b is {problem.b_memory}, and no default config takes shards in DRAM; "
            "pass a DRAM-sharded or 2D program_config"
        )
    chooser = _Chooser(problem, free_l1, guesses)
    if core_grid is not None:
        return chooser.on_grid(core_grid)
    shards = problem.a_memory.shard_spec
    return chooser.interleaved(problem.machine.grid) if shards is None else chooser.following(shards)


def blocks_by_size(per_core: Pair) -> list[Pair]:
    """The blocks that divide a core's share: the largest first, and of equal ones the squarest."""
    pairs = [(height, width) for height in divisors(per_core[0]) for width in divisors(per_core[1])]
    return sorted(pairs, key=lambda pair: (-math.prod(pair), max(pair), pair[0]))


class _Chooser:
    def __init__(self, problem: Problem, free_l1: int, guesses: list[str]) -> None:
        self.problem, self.free_l1, self.guesses = problem, free_l1, guesses

    def interleaved(self, grid: CoreCoord) -> Blocking:
        p, cores = self.problem, grid.x * grid.y
        side = next((side for side in (16, 8, 4, 2) if self._fits((side, side), 2)), 1)
        down, across = ceil_div(p.rows, side), ceil_div(p.columns, side)
        tiled = down * across > 1 and down <= grid.y and across <= grid.x
        output, k = p.out_memory.memory_layout, 1 if p.depth % 2 else 2
        height, width = p.rows * p.tile.tile_shape[0], p.columns * p.tile.tile_shape[1]
        shorter, longer = sorted((height, width))
        narrow = p.out_memory.interleaved and (
            longer // shorter > _NARROW_RATIO or (p.all_dram and shorter <= TILE_SIZE)
        )
        one_a_for_many_b = p.a_batch < p.b_batch and p.out_memory.interleaved
        plain = Plain(grid, p.depth)

        if one_a_for_many_b:
            return self._blocked(Tall, grid, k, (ceil_div(p.rows, cores), p.columns))
        if not p.all_dram and (down * across > cores or (down * across == k == 1 and p.out_memory.interleaved)):
            return plain
        if (narrow and width > height) or (down == 1 and not p.all_dram if tiled else output is WIDTH):
            return self._blocked(Wide, grid, k, (p.rows, ceil_div(p.columns, cores)))
        if narrow or (across == 1 and not p.all_dram if tiled else output is HEIGHT):
            return self._blocked(Tall, grid, k, (ceil_div(p.rows, cores), p.columns))
        if p.all_dram:
            per_core = ceil_div(p.rows, grid.y), ceil_div(p.columns, grid.x)
            depths = divisors(p.depth // grid.x if p.depth % grid.x == 0 else 1)[::-1]
            options = ((block, k) for block in blocks_by_size(per_core) for k in depths if self._fits(block, k))
            block, k = next(options, ((1, 1), 1))
            return TwoD(grid, k, per_core, block, self._subblock(block, _SUBBLOCKS))
        if tiled or output is BLOCK:
            per_core = min(side, p.rows), min(side, p.columns)
            return self._blocked(TwoD, grid, k, per_core, _one_high_or_whole(per_core[1]))
        return plain

    def following(self, shards: ShardSpec) -> Blocking:
        """The cores that hold A do the work."""
        p, grid = self.problem, shards.grid.bounding_box().grid_size()
        if p.b_memory.is_sharded() and (p.b_batch == 1 or p.a_memory.memory_layout is not HEIGHT):
            raise Refusal(
                "both operands are sharded, and TTNN has a default only for batches of both in HEIGHT shards; "
                "pass a program_config"
            )
        # TTNN's source takes the gcd, which is the shards' width unless the last one overhangs.
        m, width = p.a_tiles(shards)
        if (k := math.gcd(width, p.depth)) != width:
            self._guess("for shards that overhang K")
        transposed = shards.orientation is ShardOrientation.COL_MAJOR
        kind: type[Blocking]
        if p.a_memory.memory_layout is WIDTH:
            kind, n = Wide, ceil_div(p.columns, shards.num_cores())
        elif p.a_memory.memory_layout is HEIGHT:
            kind, n = Tall if p.b_batch == 1 else Reuse, p.columns
        else:
            kind, n = TwoD, ceil_div(p.columns, grid.y if transposed else grid.x)
        subblocks = ((1, n), (1, 1)) if p.out_memory.is_sharded() else _SUBBLOCKS
        chosen = replace(self._blocked(kind, grid, k, (m, n), subblocks), fuse_batch=True)
        return replace(chosen, transpose_mcast=transposed) if isinstance(chosen, TwoD) else chosen

    def on_grid(self, asked: CoreGrid) -> Blocking:
        p, grid = self.problem, self.problem.machine.grid
        if asked.x <= grid.x and asked.y <= grid.y:  # TTNN does not refuse a larger one
            grid = CoreCoord(asked.x, asked.y)
        if p.a_memory.is_sharded():
            self._guess("for core_grid and a sharded input_tensor_a")
        if p.b_batch > 1:
            whole = p.rows, p.columns
            if p.a_batch == 1:
                raise Refusal(
                    f"input_tensor_a has one matrix and input_tensor_b {p.b_batch}, which core_grid cannot share out; "
                    "leave it out"
                )
            if (shards := p.a_memory.shard_spec) is not None:
                m, k = p.a_tiles(shards)
                share = m, p.columns
                return Reuse(grid, k, share, share, self._subblock(share, _SWAPPED), fuse_batch=True)
            if not self._fits(whole, 1):
                self._guess("for core_grid and a batch of matrices that are too large for one core")
                return self.interleaved(grid)
            return Reuse(grid, 1, whole, whole, self._subblock(whole, _SWAPPED), fuse_batch=True)
        rows, cores, layout = p.rows * p.a_batch, grid.x * grid.y, p.a_memory.memory_layout
        if layout is BLOCK and p.a_memory.shard_spec is not None:
            return replace(self.following(p.a_memory.shard_spec), grid=grid)
        narrow = max(rows, p.columns) // min(rows, p.columns) > _NARROW_RATIO or 1 in (p.rows, p.depth, p.columns)
        if narrow or p.a_memory.is_sharded():
            k = max(each for each in divisors(p.depth) if each <= ceil_div(p.depth, cores))
            if layout is HEIGHT or (layout is not WIDTH and rows > p.columns):
                chosen = self._blocked(Tall, grid, k, (ceil_div(rows, cores), p.columns), _SWAPPED)
            else:
                chosen = self._blocked(Wide, grid, k, (rows, ceil_div(p.columns, cores)), _SWAPPED)
            return replace(chosen, fuse_batch=True)
        k = max(each for each in divisors(p.depth) if each <= 4)
        chosen = self._blocked(TwoD, grid, k, (ceil_div(rows, grid.y), ceil_div(p.columns, grid.x)), _SWAPPED)
        height, width = chosen.subblock
        return replace(chosen, subblock=(height if width == chosen.per_core[1] else 1, width), fuse_batch=True)

    def _guess(self, when: str) -> None:
        self.guesses.append(f"the default in0_block_w {when}; pass a program_config")

    def _blocked(
        self, kind: type[Blocking], grid: CoreCoord, k: int, per_core: Pair, subblocks: Iterable[Pair] = _SUBBLOCKS
    ) -> Blocking:
        block = next((each for each in blocks_by_size(per_core) if self._fits(each, k)), (1, 1))
        return kind(grid, k, per_core, block, self._subblock(block, subblocks))

    def _fits(self, block: Pair, k: int) -> bool:
        """TTNN's estimate, which counts the output in A's dtype. `Blocking.circular_buffers` has the real sizes."""
        p, (height, width) = self.problem, block
        partial_sums = 4096 if p.fp32_dest else max(2048, p.out_tile)
        inputs = 2 * k * ((1 + p.transpose_a) * height * p.a_tile + width * p.b_tile)
        return inputs + height * width * (p.a_tile + partial_sums) + width * p.bias_tile < self.free_l1

    def _subblock(self, block: Pair, choices: Iterable[Pair]) -> Pair:
        room = self.problem.machine.chip.register_tiles(self.problem.fp32_dest)  # whatever dst_full_sync_en says
        return next((h, w) for h, w in choices if h * w <= room and block[0] % h == block[1] % w == 0)


def _one_high_or_whole(width: int) -> list[Pair]:
    return [each for each in _SUBBLOCKS if each[0] == 1 or each[1] == width]
