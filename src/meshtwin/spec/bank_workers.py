"""The core that reads each DRAM bank. It depends on which rows of a chip are fused off, so real cards may differ."""

from __future__ import annotations

from meshtwin.spec.cores import CoreCoord
from meshtwin.spec.machines import Machine

# Each core's x and y, by machine and grid. The N150's 8x8 are the simulator's, and the others the mock cluster's.
_CORES = {
    ("N150", 8, 8): "37 00 04 05 40 73 41 47 46 42 44 45",
    ("N150", 7, 9): "08 00 04 05 40 48 41 46 63 42 44 45",
    ("N300", 8, 8): "07 30 03 04 72 47 40 45 62 41 43 44",
    ("N300", 7, 8): "07 30 03 04 62 47 40 45 62 41 43 44",
    ("N300", 8, 7): "36 20 03 04 62 76 40 45 52 41 43 44",
    ("T3K", 8, 8): "37 00 04 05 40 77 41 46 63 42 44 45",
    ("T3K", 7, 8): "37 00 04 05 40 67 41 46 63 42 44 45",
    ("T3K", 8, 7): "36 00 04 05 40 73 41 46 63 42 44 45",
    ("Galaxy", 8, 9): "38 00 04 05 40 78 41 47 46 42 44 45",
    ("Galaxy", 7, 10): "09 00 04 05 40 49 41 47 46 42 44 45",
    ("Galaxy", 8, 10): "09 00 04 05 40 49 41 47 46 42 44 45",
}


def bank_workers(machine: Machine) -> list[CoreCoord]:
    if (cores := _CORES.get((machine.name, *machine.grid._xy))) is None:
        raise NotImplementedError(
            f"the cores beside the DRAM banks of a {machine.name} with {machine.grid.x}x{machine.grid.y} cores have "
            "not been recorded; use a Wormhole machine with its default dispatch_core_config"
        )
    return [CoreCoord(int(each[0]), int(each[1])) for each in cores.split()]
