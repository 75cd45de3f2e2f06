"""How long a matmul takes on silicon: section 5 of docs/spec/time.md, in its letters. Sizes are in tiles."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from meshtwin.ops.matmul.rules.dram_sharded import DramSharded
from meshtwin.ops.matmul.rules.kinds import Plain, Reuse, Tall, TwoD, Wide
from meshtwin.ops.matmul.rules.minimal import Blocks
from meshtwin.ops.matmul.rules.plan import Product
from meshtwin.ops.matmul.rules.problem import Pair
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.rules.costs import Pages, Work
from meshtwin.rules.cycles import NO_TIME, Cycles, in_dram, in_math, on_noc, tightly
from meshtwin.spec import Arch, DataType, UnaryWithParam
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div

WIDE_ALIKE = (
    "on Wormhole, wide configs that are up to 45% apart come out alike; a larger in0_block_w and more cores won"
)
_SHORT_2D = "2D matmuls of 128 rows on Blackhole come out 1.4 to 1.7 times too slow"
_PLAIN = "the plain matmul kernel has no measurement"
_FLOAT32_TILE, _BFLOAT16_TILE = TILE_BYTES[DataType.FLOAT32], TILE_BYTES[DataType.BFLOAT16]


class _Stages(NamedTuple):
    """Of one step along K, but for `write`, which is of one block."""

    block: Pair
    subblock: Pair
    blocks: int
    feed_a: Cycles
    feed_w: Cycles
    chip: Cycles
    write: Cycles


def _multiplying(work: Work, sizes: tuple[float, float, float], subblock: Pair, spill: float) -> Cycles:
    (h, k, w), (a, b), rates = sizes, work.inputs[:2], work.machine.chip.rates
    area, (streamed, held) = math.prod(subblock), (b, a) if subblock[1] >= subblock[0] else (a, b)
    products = area * (16 * work.phases + rates.product + work.fp32_dest * rates.wide_step)
    unpacking = (area * streamed.tile_bytes + min(subblock) * held.tile_bytes) / rates.unpack
    steps = k * max(products, unpacking) + rates.subblock
    return h * w / area * tightly(in_math(steps), in_math(area * spill / rates.pack))


@dataclass(frozen=True)
class _Kernel:
    plan: Product
    work: Work

    def cast(self, size: float, cores: int) -> Cycles:
        rates = self.work.machine.chip.rates
        return on_noc((cores > 1) * (rates.sync + rates.sync_core * cores + size / rates.mcast))

    def multicast(self) -> _Stages:
        problem, blocking = self.plan.problem, self.plan.blocking
        (m, n), (h, w) = blocking.per_core, blocking.block
        batches = 1 if blocking.fuse_batch else max(problem.a_batch, problem.b_batch)
        blocks = batches * ceil_div(m, h) * ceil_div(n, w)
        return self.fed((h, w), *blocking.shares(problem), blocks, casts_w=True)

    def in_turn(self) -> _Stages:
        """Each core takes shares of the output, one after another, and reads its own operands."""
        problem, blocking = self.plan.problem, self.plan.blocking
        (m, n), cores = blocking.per_core, blocking.grid.x * blocking.grid.y
        shares = ceil_div(max(problem.a_batch, problem.b_batch) * problem.rows, m) * ceil_div(problem.columns, n)
        h = min(m, problem.rows)
        return self.fed((h, n), min(shares, cores), 1, ceil_div(shares, cores) * m // h, casts_w=False)

    def fed(self, block: Pair, rows: int, columns: int, blocks: int, casts_w: bool) -> _Stages:
        (a, b), out, blocking = self.work.inputs[:2], self.work.output, self.plan.blocking
        (h, w), k, rates = block, blocking.in0_block_w, self.work.machine.chip.rates
        feed_a = a.by_one_core(h * k) + self.cast(h * k * a.tile_bytes, columns)
        feed_w = b.by_one_core(k * w) + self.cast(k * w * b.tile_bytes, rows if casts_w else 1)
        rate, size = rates.bank_a if type(blocking) is Tall else rates.bank, rows * h * k
        chip = (a.in_column(size, k, rate) if a.in_dram else a.read(size)) + b.read(
            (columns if casts_w else rows) * k * w
        )
        size = rows * columns * h * w
        storing = out.in_column(size, columns * w, rates.bank_write) if out.in_dram else out.written(size)
        write = tightly(out.by_one_core(h * w, h * w / math.prod(blocking.subblock)), storing)
        return _Stages(block, blocking.subblock, blocks, feed_a, feed_w, chip, write)

    def beside_banks(self) -> _Stages:
        (a, b), machine, problem = self.work.inputs[:2], self.work.machine, self.plan.problem
        h, w, rates = self.plan.blocking.rows(problem), ceil_div(problem.columns, self.plan.cores), machine.chip.rates
        k, subblock = self.plan.blocking.in0_block_w, (1, 4 if problem.fp32_dest else 8)
        feed_w = in_dram(k * w * b.tile_bytes / rates.bank_local)
        write = on_noc(rates.l1_wait + h * w * self.work.output.tile_bytes / rates.port)
        return _Stages((h, w), subblock, 1, self.cast(h * k * a.tile_bytes, machine.cores), feed_w, NO_TIME, write)


_STAGES = dict.fromkeys((Wide, Tall, TwoD), _Kernel.multicast) | dict.fromkeys((Reuse, Plain), _Kernel.in_turn)
_STAGES[DramSharded] = _Kernel.beside_banks


@dataclass(frozen=True)
class MatmulCost:
    """The cost rule of a product. The work's first two operands are A and W, and its first result is the product."""

    request: Request
    plan: Product

    def __call__(self, work: Work) -> Cycles | None:
        plan, problem, blocking, rates = self.plan, self.plan.problem, self.plan.blocking, work.machine.chip.rates
        if (kind := type(blocking)) not in _STAGES:
            return None
        (h, w), subblock, blocks, feed_a, feed_w, chip, write = _STAGES[kind](_Kernel(plan, work))
        steps, spill = ceil_div(problem.depth, blocking.in0_block_w), problem.partial_tile(blocking)
        spill = problem.out_tile if steps == 1 else spill
        compute = _multiplying(work, (h, blocking.in0_block_w, w), subblock, spill)
        finishing = (steps > 1) * spill / rates.unpack + plan.fused_bias * rates.fpu_tile
        last = compute + in_math(h * w * (finishing + _activating(work, blocking.activation)))
        load = tightly(feed_a, feed_w, chip)
        block = (steps - 1) * tightly(compute, load) + tightly(last, write)
        cycles = rates.start + load + block + (blocks - 1) * max(block + feed_w, steps * load + write)
        on_wormhole = work.machine.chip.arch is Arch.WORMHOLE_B0  # which tells only what was measured
        cycles = cycles.doubted(WIDE_ALIKE, kind is Wide and on_wormhole).doubted(_PLAIN, kind is Plain)
        return cycles.doubted(_SHORT_2D, kind is TwoD and not on_wormhole and blocking.rows(problem) == 4)


def _activating(work: Work, activation: UnaryWithParam | None) -> float:
    return work.function(None if activation is None else activation.op_type.name)


def minimal(blocks: Blocks, subblock: Pair, activation: UnaryWithParam | None, work: Work) -> Cycles:
    (a, b), out, rates, k = work.inputs[:2], work.output, work.machine.chip.rates, blocks.k
    rows, columns = blocks.grid._xy if a.strips > b.width else blocks.grid._xy[::-1]
    m, n = ceil_div(a.strips, rows), ceil_div(b.width, columns)
    down, across, steps = ceil_div(m, blocks.m), ceil_div(n, blocks.n), ceil_div(a.width, k)
    h, w = m / down, n / across
    high, wide = (math.ceil(size / step) * step for size, step in zip((h, w), subblock, strict=True))
    compute = _multiplying(work, (high, k, wide), subblock, _FLOAT32_TILE if work.fp32_dest else _BFLOAT16_TILE)

    def feed(x: Pages, size: float) -> Cycles:
        return x.by_one_core(size) + on_noc(rates.sync + size * x.tile_bytes / rates.port)

    feed_a, feed_w = feed(a, h * k), feed(b, k * w)
    chip = a.read(min(rows, a.strips) * h * k) + b.read(min(columns, b.width) * k * w)
    write = out.written(out.tiles / (down * across))
    finishing = in_math(h * w * (rates.fpu_tile + _activating(work, activation)))
    block = tightly(steps * tightly(compute, feed_a, feed_w) + finishing, steps * chip + write)
    return rates.start + max(feed_a, feed_w) + down * across * block + write
