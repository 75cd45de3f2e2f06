"""The blockings that TTNN accepts for a matmul and that fit L1, each with its estimated time. Sizes are in tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.defaults import blocks_by_size
from meshtwin.ops.matmul.rules.dram_sharded import DramSharded
from meshtwin.ops.matmul.rules.kinds import Reuse, Tall, TwoD, Wide
from meshtwin.ops.matmul.rules.plan import Product, plan_matmul
from meshtwin.ops.matmul.rules.problem import Pair, Problem
from meshtwin.ops.matmul.rules.request import Compute, Request, check_operands, compute_of, shapes_of
from meshtwin.rules.costs import Work
from meshtwin.rules.memory import bank_bytes
from meshtwin.spec import TILE_SIZE, BufferType, CoreCoord, Machine, Refusal, ShardSpec
from meshtwin.spec.dtypes import ceil_div, divisors, tiles

_KINDS = Wide, Tall, TwoD, Reuse, DramSharded  # which sum K from first to last
_BLOCKS_TRIED = 3  # of the largest that fit, for each share and in0_block_w
_FEWEST_CORES = 1 / 4  # of those that a kind of config could use


class Found(NamedTuple):
    plan: Product
    work: Work


def timed(request: Request, plan: Product) -> Found:
    cost = MatmulCost(request, plan)
    specs = [request.a, request.b], [plan.product]
    return Found(plan, Work("matmul", plan.problem.machine, *specs, cost, plan.fidelity, plan.problem.fp32_dest))


def same_bits(request: Request, one: Product, other: Product) -> bool:
    """Whether two plans for one request round alike, whatever the values."""

    def arithmetic(plan: Product) -> tuple[object, ...]:
        blocking, is_transposed = plan.blocking, request.transpose_a or request.transpose_b
        sums = (
            blocking.block_tiles(plan.problem),
            blocking.spills,
            type(blocking) in _KINDS or blocking.transposes_first,
        )
        return *sums, plan.fused_bias, blocking.activation, is_transposed and blocking.transposes_first

    return arithmetic(one) == arithmetic(other)


def compute_in_force(request: Request, machine: Machine) -> Compute:
    dtype = request.dtype or (request.destination or request.a).dtype
    return compute_of(request, dtype, machine.chip, [])


class Search:
    """Everything of the request stays but its blocking: the fidelity, the activation, and shards that are asked for.

    `free_l1` is the room for circular buffers, and unless the result `is_allocated`, for that too.
    """

    def __init__(self, request: Request, machine: Machine, free_l1: int, is_allocated: bool) -> None:
        check_operands(request)
        self._machine, self._free_l1, self._is_allocated = machine, free_l1, is_allocated
        self._a_batch, self._b_batch, (m, k, n), _ = shapes_of(request)
        self._rows, self._depth = ceil_div(m or 1, request.a.tile.tile_shape[0]), tiles(k or 1)
        self._columns = ceil_div(n or 1, request.b.tile.tile_shape[1])
        self._activation, later = request.blocking.activation if request.blocking else None, request.activation
        if request.core_grid is not None:  # with which TTNN fuses it
            self._activation, later = later, None
        compute = compute_in_force(request, machine)
        self.request = request._replace(core_grid=None, activation=later, compute=compute)
        self._register = machine.chip.register_tiles(compute.fp32_dest, compute.full_sync)
        memory = request.destination.memory_config if request.destination else request.memory_config
        self._a_shards, self._out_shards = request.a.memory_config.shard_spec, memory.shard_spec if memory else None
        self._shards_output = memory is not None and memory.is_sharded()
        self._problem: Problem | None = None  # of any plan, for a quick look at whether a block fits
        self.refusal: Refusal | None = None  # the last, for a call that no config suits

    def best_first(self) -> list[Found]:
        """For each way to share the result out and each in0_block_w, the quickest of the largest blocks.

        Of equal estimates, more cores and then a larger in0_block_w come first, as those won on silicon.
        """
        best: dict[tuple[object, ...], Found] = {}
        for shared in self._shares():
            for k in divisors(self._depth):
                for found in itertools.islice(self._blocked(replace(shared, in0_block_w=k)), _BLOCKS_TRIED):
                    key = type(shared), shared.per_core, shared.order, shared.fuse_batch, k
                    best[key] = min(best.get(key, found), found, key=_rank)
        return sorted(best.values(), key=_rank)

    def _shares(self) -> Iterator[Blocking]:
        columns, b = self._columns, self.request.b.memory_config
        common = {"in0_block_w": 1, "activation": self._activation}
        if b.is_sharded() and b.buffer_type is BufferType.DRAM:
            for n in self._cuts(columns, self._machine.cores, self._out_shards, 1):
                yield DramSharded(CoreCoord(0, 0), per_core=(1, n), fuse_batch=True, **common)  # type: ignore[arg-type]
        can_fuse = self._b_batch == 1
        for grid, fuses in itertools.product(self._grids(), {can_fuse, can_fuse and self._a_batch == 1}):
            rows, cores = self._rows * (self._a_batch if fuses else 1), grid.x * grid.y
            by_rows = self._a_shards or self._out_shards
            made: list[tuple[type[Blocking], Pair, dict[str, bool]]] = []
            made += [(Wide, (rows, n), {}) for n in self._cuts(columns, cores, self._out_shards, 1)]
            made += [(Tall, (m, columns), {}) for m in self._cuts(rows, cores, by_rows, 0)]
            for turned, (down, across) in ((False, (grid.y, grid.x)), (True, (grid.x, grid.y))):
                pairs = self._cuts(rows, down, by_rows, 0), self._cuts(columns, across, self._out_shards, 1)
                least = 0 if by_rows else _FEWEST_CORES * min(rows, down) * min(columns, across)
                for m, n in itertools.product(*pairs):
                    if ceil_div(rows, m) * ceil_div(columns, n) >= least:
                        made.append((TwoD, (m, n), {"transpose_mcast": turned}))
            for kind, per_core, more in made:
                yield kind(grid, per_core=per_core, fuse_batch=fuses, **common, **more)  # type: ignore[arg-type]
            if self._a_batch == self._b_batch and self._activation is None:
                for m in divisors(self._rows * self._a_batch):
                    yield Reuse(grid, per_core=(m, columns), fuse_batch=True, **common)  # type: ignore[arg-type]

    def _grids(self) -> list[CoreCoord]:
        ends = [x.grid.bounding_box().end for x in (self._a_shards, self._out_shards) if x and not x.grid.empty()]
        boxes = [CoreCoord(max(each.x for each in ends) + 1, max(each.y for each in ends) + 1)] if ends else []
        return [*dict.fromkeys([*boxes, self._machine.grid])]

    def _cuts(self, size: int, cores: int, shards: ShardSpec | None, side: int) -> list[int]:
        """The sizes of a share, if so many cores or somewhat fewer take them. Shards leave only one."""
        if shards is not None:
            return [ceil_div(shards.shape[side], TILE_SIZE)]
        most = min(size, cores)
        return sorted({ceil_div(size, count) for count in range(math.ceil(_FEWEST_CORES * most), most + 1)})

    def _blocked(self, shared: Blocking) -> Iterator[Found]:
        n = shared.per_core[1]
        for block in blocks_by_size(shared.per_core) if shared.multicasts else [shared.per_core]:
            if self._shards_output and block[0] != 1 and block[1] != n:
                continue
            blocking = replace(shared, block=block)
            if (
                self._problem
                and shared.multicasts
                and sum(blocking.circular_buffers(self._problem).values()) > self._free_l1
            ):
                continue
            try:
                plans = [self._plan(replace(blocking, subblock=each)) for each in self._subblocks(blocking)]
            except Refusal as refusal:  # which no smaller block would mend
                self.refusal = refusal
                return
            if self._fits(plans[0]):
                yield min((timed(self.request, each) for each in plans), key=_rank)

    def _subblocks(self, blocking: Blocking) -> list[Pair]:
        """The largest that is wide, and the largest that is high: they stream different operands."""
        if type(blocking) is DramSharded:
            return [(1, 1)]
        pairs = [
            (h, w)
            for h, w in blocks_by_size(blocking.block)
            if h * w <= self._register
            and not (self._shards_output and h != 1 and w != blocking.per_core[1])
            and not (blocking.whole_matrices and self._rows % h)
        ]
        wide, high = next(each for each in pairs if each[1] >= each[0]), next((x for x in pairs if x[0] > x[1]), None)
        return [wide, high] if high and math.prod(high) >= math.prod(wide) else [wide]

    def _plan(self, blocking: Blocking) -> Product:
        plan = plan_matmul.__wrapped__(self.request._replace(blocking=blocking), self._machine, self._free_l1)
        self._problem = plan.problem
        return plan

    def _fits(self, plan: Product) -> bool:
        made, asked = plan.product.memory_config, self._out_shards
        if (
            asked
            and made.shard_spec
            and (made.shard_spec.shape, made.shard_spec.orientation) != (asked.shape, asked.orientation)
        ):
            return False
        needs_room = made.buffer_type is BufferType.L1 and not self._is_allocated
        return plan.circular_bytes + (bank_bytes(plan.product, self._machine) if needs_room else 0) <= self._free_l1


def _rank(found: Found) -> tuple[float, int, int]:
    return found.work.seconds or math.inf, -found.plan.cores, -found.plan.blocking.in0_block_w
