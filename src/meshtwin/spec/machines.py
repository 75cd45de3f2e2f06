"""The machines that chips are built into. The size of a mesh chooses which one it is."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.spec.chips import WORMHOLE, Chip
from meshtwin.spec.cores import CoreCoord
from meshtwin.spec.device import DispatchCoreConfig
from meshtwin.spec.enums import DispatchCoreAxis, DispatchCoreType
from meshtwin.spec.value import optional


class Machine(NamedTuple):
    name: str
    chip: Chip
    grid: CoreCoord  # the columns and rows of compute cores that each chip has left; each core is one L1 bank
    links: int  # between neighbours

    @property
    def cores(self) -> int:
        return self.grid.x * self.grid.y


class _Model(NamedTuple):
    """A machine before it is opened. Some of each chip's cores will dispatch the ops, and the rest compute."""

    name: str
    chip: Chip
    links: int
    workers: CoreCoord  # all that work, of which a row or a column dispatches unless Ethernet cores do
    dispatch: DispatchCoreType  # the default
    most_rows: int  # that compute, while Ethernet cores dispatch

    def grid(self, config: DispatchCoreConfig) -> CoreCoord:
        if config.axis is DispatchCoreAxis.COL:
            return CoreCoord(self.workers.x - 1, self.workers.y)
        by_workers = (self.dispatch if config.type is None else config.type) is DispatchCoreType.WORKER
        return CoreCoord(self.workers.x, self.workers.y - 1 if by_workers else self.most_rows)


_N150 = _Model("N150", WORMHOLE, 0, CoreCoord(8, 9), DispatchCoreType.WORKER, most_rows=8)
_N300 = _Model("N300", WORMHOLE, 2, CoreCoord(8, 8), DispatchCoreType.ETH, most_rows=8)
_T3K = _Model("T3K", WORMHOLE, 2, CoreCoord(8, 8), DispatchCoreType.ETH, most_rows=8)
_GALAXY = _Model("Galaxy", WORMHOLE, 4, CoreCoord(8, 10), DispatchCoreType.WORKER, most_rows=10)


def machine_for(devices: int, dispatch_core_config: DispatchCoreConfig | None = None) -> Machine:
    config = optional("dispatch_core_config", dispatch_core_config, DispatchCoreConfig) or DispatchCoreConfig()
    model = _N150 if devices == 1 else _N300 if devices == 2 else _T3K if devices <= 8 else _GALAXY
    return Machine(model.name, model.chip, model.grid(config), model.links)
