"""How long a norm or a softmax takes on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

from meshtwin.rules.costs import ROUGH, Work
from meshtwin.rules.cycles import NO_TIME, Cycles, in_math, loosely, on_noc
from meshtwin.spec.dtypes import ceil_div, tiles


def norm(work: Work) -> Cycles:
    """Each half of a distributed norm counts as a whole one."""
    rates = work.machine.chip.rates
    return _by_strips(work, rates.norm_row, rates.norm_tile * (1.5 if work.op.startswith("layer_norm") else 1))


def softmax(work: Work) -> Cycles:
    return _by_strips(work, 0, work.machine.chip.rates.softmax_tile * (3 if work.fp32_dest else 1)).doubted(ROUGH)


def _by_strips(work: Work, per_strip: float, per_tile: float) -> Cycles:
    a, *others = work.inputs
    if a.shards and (shards := a.spec.memory_config.shard_spec):
        height, width = map(tiles, shards.shape)
        return on_noc(work.machine.chip.rates.norm_sync) + in_math(height * (per_strip / 2 + width * per_tile))
    cores = min(work.machine.cores, a.strips)
    rounds, move = ceil_div(a.strips, cores), work.stream(cores, 0, min(a.width, 4))
    computing = in_math(rounds * (per_strip + a.width * per_tile))
    vectors = sum((each.by_one_core(each.width) for each in others), NO_TIME)
    return vectors + ((rounds - 1) * loosely(move, computing) + move + computing) * (1 / rounds)
