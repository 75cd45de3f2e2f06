"""How long a collective takes on silicon: section 6 of docs/spec/time.md."""

from __future__ import annotations

import math
from dataclasses import replace

from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.rules.costs import CostRule, Pages, Work
from meshtwin.rules.cycles import Cycles, on_link, side_by_side
from meshtwin.spec import TILE_SIZE, Arch

_WAITING = "collectives err by 28% at the median, and waiting for a slower chip is not modelled"
_BLACKHOLE_LINE = "an all-gather along a line of Blackholes comes out twice too fast"
_UNMEASURED = "no collective on an N300 or along a Galaxy's long axis was measured"
_IN_TURN = "no matmul that is fused with a reduce-scatter was measured; its two parts are taken to run in turn"
_FUSED = "all_gather_matmul_async rests on two measurements; the estimate says nothing for or against fusing"


def _transfer(route: Route, whole: Pages, copies: int, rate: float) -> Cycles:
    rates, size = route.machine.chip.rates, route.size
    count = whole.tiles if whole.is_tiled else math.prod(whole.spec.shape) / TILE_SIZE**2
    tiles = copies * count * (size - 1) / size / route.links / (2 if route.ring else 1)
    hops, each = size // 2 if route.ring else size - 1, max(whole.tile_bytes / rate, route.ring * rates.packet)
    is_unmeasured = (route.machine.name, size) in (("N300", 2), ("Galaxy", 8))
    cycles = on_link(rates.ccl_start + rates.hop * hops + tiles * each)
    return cycles.doubted(_WAITING).doubted(_UNMEASURED, is_unmeasured)


def gather(route: Route, work: Work) -> Cycles:
    """Of the first operand. An all-reduce that sums every copy on each device takes as long."""
    chip = route.machine.chip
    cycles = _transfer(route, work.inputs[0], route.size, chip.rates.link)
    return cycles.doubted(_BLACKHOLE_LINE, chip.arch is Arch.BLACKHOLE and not route.ring)


def scatter(route: Route, work: Work) -> Cycles:
    return _transfer(route, work.inputs[0], 1, route.machine.chip.rates.link_sum)


def gather_matmul(route: Route, matmul: CostRule, work: Work) -> Cycles | None:
    """The results are what is gathered, and the product."""
    product = matmul(replace(work, reads=[work.results[0], *work.reads[1:]], results=work.results[1:]))
    if product is None:
        return None
    gathering, share = gather(route, work), 1 / route.size
    return max(gathering + share * product, product + share * gathering).doubted(_FUSED)


def matmul_scatter(route: Route, matmul: CostRule, work: Work) -> Cycles | None:
    """The results are the product, and its sum."""
    product = matmul(replace(work, results=work.results[:1]))
    return (
        None if product is None else (product + scatter(route, replace(work, reads=work.results[:1]))).doubted(_IN_TURN)
    )


def gather_minimal_matmul(route: Route, matmul: CostRule, work: Work) -> Cycles | None:
    """The last result is the product."""
    *batch, width = work.reads[0].shape
    gathered = work.reads[0].replace(shape=[*batch, width * route.size])
    product = matmul(replace(work, reads=[gathered, *work.reads[1:]], results=work.results[-1:]))
    return None if product is None else side_by_side(1.6, gather(route, work), product)
