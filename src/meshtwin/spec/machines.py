"""The machines that chips are built into. Unless one is named, the size of a mesh chooses it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.spec.chips import BLACKHOLE, WORMHOLE, Chip
from meshtwin.spec.cores import CoreCoord
from meshtwin.spec.device import DispatchCoreConfig
from meshtwin.spec.enums import ClusterType, DispatchCoreAxis, DispatchCoreType
from meshtwin.spec.errors import Refusal
from meshtwin.spec.value import optional


class Machine(NamedTuple):
    name: str
    chip: Chip
    grid: CoreCoord  # the columns and rows of compute cores that each chip has left; each core is one L1 bank
    links: int  # between neighbours

    @property
    def cores(self) -> int:
        return self.grid.x * self.grid.y


class Product(NamedTuple):
    """A machine before it is opened. Some of each chip's cores will dispatch the ops, and the rest compute."""

    name: str
    cluster: ClusterType
    chip: Chip
    shape: tuple[int, int]  # the rows and columns in which its chips are cabled
    on_pcie: int  # the chips that the host reaches directly
    links: int
    workers: CoreCoord  # all that work, of which a row or a column dispatches unless Ethernet cores do
    dispatch: DispatchCoreType  # the default
    most_rows: int  # that compute, while Ethernet cores dispatch
    axis: DispatchCoreAxis = DispatchCoreAxis.ROW  # of the workers that dispatch, by default
    cabled: tuple[tuple[int, ClusterType], ...] = ()  # for a card of which any number make a mesh: types by count

    def grid(self, config: DispatchCoreConfig) -> CoreCoord:
        by_workers = (self.dispatch if config.type is None else config.type) is DispatchCoreType.WORKER
        if (self.axis if by_workers and config.axis is None else config.axis) is DispatchCoreAxis.COL:
            return CoreCoord(self.workers.x - 1, self.workers.y)
        return CoreCoord(self.workers.x, self.workers.y - 1 if by_workers else self.most_rows)

    @property
    def devices(self) -> int:
        return self.shape[0] * self.shape[1]

    def opened(self, dispatch_core_config: DispatchCoreConfig | None = None) -> Machine:
        config = optional("dispatch_core_config", dispatch_core_config, DispatchCoreConfig) or DispatchCoreConfig()
        return Machine(self.name, self.chip, self.grid(config), self.links)

    def holding(self, shape: Sequence[int]) -> Product:
        """The machine with a mesh of this shape. A line may wind through it; a rectangle may only be turned."""
        if self.cabled and (count := math.prod(shape)) > 1:
            cluster, links = dict(self.cabled).get(count, ClusterType.CUSTOM), product_for(count).links
            return self._replace(cluster=cluster, shape=(1, count), on_pcie=count, links=links)
        (short, long), (narrow, wide) = sorted(shape if len(shape) == 2 else (1, math.prod(shape))), sorted(self.shape)
        if long > self.devices if short == 1 else short > narrow or long > wide:
            raise Refusal(
                f"a mesh of {'x'.join(map(str, shape))} does not fit the {self.shape[0]}x{self.shape[1]} chips of the "
                f"machine, {self.name}; open a smaller mesh, or choose another --machine or MESHTWIN_MACHINE"
            )
        return self


_WORKER, _ETH = DispatchCoreType.WORKER, DispatchCoreType.ETH
_BY_SIZE = (
    Product("N150", ClusterType.N150, WORMHOLE, (1, 1), 1, 0, CoreCoord(8, 9), _WORKER, most_rows=8),
    Product("N300", ClusterType.N300, WORMHOLE, (1, 2), 1, 2, CoreCoord(8, 8), _ETH, most_rows=8),
    Product("T3K", ClusterType.T3K, WORMHOLE, (2, 4), 4, 2, CoreCoord(8, 8), _ETH, most_rows=8),
    Product("Galaxy", ClusterType.GALAXY, WORMHOLE, (8, 4), 32, 4, CoreCoord(8, 10), _WORKER, most_rows=10),
)
_P150S = (2, ClusterType.P150_X2), (4, ClusterType.P150_X4), (8, ClusterType.P150_X8)
_P150 = Product(
    "P150", ClusterType.P150, BLACKHOLE, (1, 1), 1, 0, CoreCoord(12, 10), _WORKER, 10, DispatchCoreAxis.COL, _P150S
)
PRODUCTS = {each.name.lower(): each for each in (*_BY_SIZE, _P150)}


def product_for(devices: int) -> Product:
    return next((each for each in _BY_SIZE if devices <= each.devices), _BY_SIZE[-1])
