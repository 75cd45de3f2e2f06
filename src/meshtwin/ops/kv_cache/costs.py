"""How long a write to a KV cache takes on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles, in_math, loosely


def update(users: int, work: Work) -> Cycles:
    """The two caches of the fused op have cores of their own, and share DRAM."""
    cache, rates = work.inputs[0], work.machine.chip.rates
    row = cache.spec.shape[1] * cache.width
    moving = 2 * len(work.results) * cache.read(row * users)
    return rates.start + 2 * rates.dram_wait + loosely(in_math(row * rates.cache_tile), moving)


def fill(work: Work) -> Cycles:
    (cache, new, *_), rates = work.inputs, work.machine.chip.rates
    return rates.start + 2 * rates.dram_wait + 2 * (cache if new.shards else new).read(new.count)
