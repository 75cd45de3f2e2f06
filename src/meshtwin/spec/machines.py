"""The machines that chips are built into. The size of a mesh chooses which one it is."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.spec.chips import WORMHOLE, Chip
from meshtwin.spec.cores import CoreCoord


class Machine(NamedTuple):
    name: str
    chip: Chip
    grid: CoreCoord  # the columns and rows of compute cores that each chip has left; each core is one L1 bank
    links: int  # between neighbours

    @property
    def cores(self) -> int:
        return self.grid.x * self.grid.y


N150 = Machine("N150", WORMHOLE, CoreCoord(8, 8), links=0)
N300 = Machine("N300", WORMHOLE, CoreCoord(8, 8), links=2)
T3K = Machine("T3K", WORMHOLE, CoreCoord(8, 8), links=2)
GALAXY = Machine("Galaxy", WORMHOLE, CoreCoord(8, 9), links=4)


def machine_for(devices: int) -> Machine:
    return N150 if devices == 1 else N300 if devices == 2 else T3K if devices <= 8 else GALAXY
