"""A matmul that is fused with a reduce-scatter: one band of columns is multiplied while earlier bands' sums travel."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from meshtwin.backends.formats import Packed, as_torch
from meshtwin.backends.protocol import Backend, every
from meshtwin.fabric import Fabric, Parcel
from meshtwin.ops.ccl.rules.routes import crosses
from meshtwin.ops.ccl.sums import Sum
from meshtwin.runtime import exchange, profile
from meshtwin.runtime.commands import Exchange
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.settings import wait_for

_MAX_BANDS = 8


@dataclass(frozen=True)
class MatmulScatter:
    """A band has the same columns of every slice, so all devices have work in each."""

    products: Sequence[Multiply]  # which between them make every panel
    sum: Sum

    def resolve(self, resolver: Resolver) -> None:
        total, (lines, owners, *_) = self.sum, self.sum.summing
        if not crosses(lines, owners):
            for product in self.products:
                product.resolve(resolver)
            total.resolve(resolver)
            return
        width = total.out.geometry.panels
        count, links = min(_MAX_BANDS, width), _Links(total.op)
        travelling: list[Iterator[tuple[Exchange, Ref, Ref]]] = []
        bands = [range(width * band // count, width * (band + 1) // count) for band in range(count)]
        resolver.issue(_OnHost(links.begin))
        # Each turn multiplies a band, and takes every earlier one a hop further. All ranks post in the same order.
        while bands or travelling:
            if bands:
                self._multiply(resolver, band := bands.pop(0))
                resolver.issue(_OnHost(partial(links.show_product, band)))
                travelling.append(total.hops(resolver, band))
            resolver.issue(_OnHost(links.land))
            hops = [(each, next(each, None)) for each in travelling]
            travelling = [each for each, hop in hops if hop is not None]
            for _, hop in hops:
                if hop is not None:
                    resolver.issue(_OnHost(partial(links.post, hop[0])), *hop[1:])

    def _multiply(self, resolver: Resolver, band: range) -> None:
        width, panels = self.sum.out.geometry.panels, every(self.sum.x.geometry.panels)
        for each in self.products:
            own = panels if each.panels is None else each.panels
            if len(chosen := own[np.isin(own % width, band)]):
                replace(each, order=every(1) if each.order is None else each.order, panels=chosen).resolve(resolver)


class _OnHost(NamedTuple):
    run: Callable[[Backend, Fabric, Sequence[Packed]], None]
    on_host: bool = True


class _Links:
    """The partial sums that are under way. Its methods are the commands of one call."""

    def __init__(self, op: str) -> None:
        self._op, self._since = op, 0.0
        self._landed, self._expected = threading.Semaphore(0), 0

    def begin(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        fabric.agree()
        self._landed, self._expected, self._since = threading.Semaphore(0), 0, time.perf_counter()

    def show_product(self, band: range, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        profile.span("compute", f"tile columns {band.start}-{band.stop - 1}", self._since, time.perf_counter())

    def post(self, hop: Exchange, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        sends, receives = map(exchange.runs, map(as_torch, arrays), (hop.sends, hop.receives))
        wait_for(backend)
        self._expected, self._since = self._expected + len(receives), time.perf_counter()
        fabric.post(sends, receives, partial(self._on_parcel, self._since, sends, receives))

    def _on_parcel(self, start: float, sends: Sequence[Parcel], receives: Sequence[Parcel], index: int) -> None:
        exchange.show_transfer(self._op, start, () if index else sends, receives[index : index + 1])
        self._landed.release()

    def land(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        """Wait for all that has been posted."""
        for _ in range(self._expected):
            if not self._landed.acquire(timeout=fabric.timeout):
                raise TimeoutError(
                    f"rank {fabric.rank} waited {fabric.timeout:g} s for partial sums of {self._op}, and they never "
                    "came. If the network is only slow, raise MESHTWIN_TIMEOUT"
                )
        fabric.flush()
        self._expected, self._since = 0, time.perf_counter()
