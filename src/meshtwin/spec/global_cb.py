"""The layout of a global circular buffer, through which the DRAM prefetcher sends weights."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.spec.cores import CoreCoord, CoreRange, CoreRangeSet, cores_of


class GlobalCbSpec(NamedTuple):
    pairs: tuple[tuple[CoreCoord, CoreRangeSet], ...]  # each sender, with its receivers. Sender i reads DRAM bank i
    size: int  # bytes on each of those cores

    @property
    def senders(self) -> CoreRangeSet:
        return CoreRangeSet([CoreRange(sender, sender) for sender, _ in self.pairs])

    @property
    def receivers_per_sender(self) -> int:
        return self.pairs[0][1].num_cores()

    @property
    def cores(self) -> frozenset[tuple[int, int]]:
        return cores_of(self.senders).union(*(cores_of(receivers) for _, receivers in self.pairs))
