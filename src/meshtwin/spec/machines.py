"""Chip facts. Every machine is built from Wormhole chips, and the size of a mesh chooses which one it is."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.spec.cores import CoreCoord


class Machine(NamedTuple):
    name: str
    grid: CoreCoord  # columns and rows of compute cores; each is one L1 bank
    links: int  # between neighbours
    l1_size: int = 1_499_136  # bytes per core
    l1_reserved: int = 105_824  # at the bottom; circular buffers start here, and tensors stack down from the top
    l1_alignment: int = 16
    dram_banks: int = 12
    dram_bank_size: int = 1_072_693_184  # usable bytes
    dram_alignment: int = 32
    allocation_alignment: int = 32  # of addresses, in both memories
    semaphore_bytes: int = 32

    @property
    def cores(self) -> int:
        return self.grid.x * self.grid.y


N150 = Machine("N150", CoreCoord(8, 8), links=0)
N300 = Machine("N300", CoreCoord(8, 8), links=2)
T3K = Machine("T3K", CoreCoord(8, 8), links=2)
GALAXY = Machine("Galaxy", CoreCoord(8, 9), links=4)


def machine_for(devices: int) -> Machine:
    return N150 if devices == 1 else N300 if devices == 2 else T3K if devices <= 8 else GALAXY
