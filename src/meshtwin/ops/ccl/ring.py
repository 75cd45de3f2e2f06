"""The producer of a fused gather: it moves slices both ways round the ring, and raises a counter as each lands."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial

from meshtwin.backends.formats import Packed
from meshtwin.fabric import Fabric, Parcel
from meshtwin.ops.ccl.rules.orders import Chain, slice_order
from meshtwin.ops.ccl.rules.routes import Traffic, ring_route
from meshtwin.runtime import exchange

# At odd positions of its order a device meets the slices of the devices before it, which travel forward.
_DIRECTIONS = "backward", "forward"


class Ring:
    """Fills `bands`, one after another. Each is `[slice, panel, row, bytes]`, and holds this rank's slices already.
    It has the slices of one line after another.

    A rank's devices share one copy of each slice, so bytes move only between ranks. A device still learns of each
    slice by a signal through the fabric, and reads none before that.
    """

    def __init__(
        self, fabric: Fabric, lines: tuple[Chain, ...], owners: tuple[int, ...], bands: Sequence[Packed]
    ) -> None:
        size, members = len(lines[0]), [device for line in lines for device in line]
        self._fabric, self._bands, self._size = fabric, bands, size
        self.devices = tuple(device for device, owner in enumerate(owners) if owner == fabric.rank)
        self.own_slices = tuple(map(members.index, self.devices))
        self._orders = tuple(
            tuple(own - own % size + each for each in slice_order(size, own % size)) for own in self.own_slices
        )
        route = ring_route(lines, owners, fabric.rank)
        self._steps: Iterator[tuple[int, Traffic]] = iter(
            [(band, step) for band in range(len(bands)) for step in route]
        )
        self._lock = threading.Lock()
        self._changed, self._waiting = threading.Condition(self._lock), False
        self._landed = [[set[int]() for _ in self.devices] for _ in bands]  # positions
        self._counters = [[[0, 0] for _ in self.devices] for _ in bands]

    def start(self) -> None:
        self._post_next_step()
        for band in range(len(self._bands)):
            self._announce(band, self.own_slices)

    def wait(self, done: list[list[int]]) -> tuple[int, list[int]]:
        """The first band in which a device can get past position `done[band][device]`, and how far each now can."""

        def progress() -> tuple[int, list[int]] | None:
            for band, counters in enumerate(self._counters):
                ready = [min(2 * backward + 2, 2 * forward + 1, self._size) for backward, forward in counters]
                if ready != done[band]:
                    return band, ready
            return None

        with self._lock:
            self._waiting = True
            if found := self._changed.wait_for(progress, self._fabric.timeout):
                return found
        index, position = next(
            (i, position) for band in done for i, position in enumerate(band) if position < self._size
        )
        raise TimeoutError(
            f"device {self.devices[index]} waited {self._fabric.timeout:g} s for slice "
            f"{self._orders[index][position] % self._size}, which travels {_DIRECTIONS[position % 2]} round the "
            "ring, and it never came. If the network is only slow, raise MESHTWIN_TIMEOUT"
        )

    def _post_next_step(self) -> None:
        """A step passes on what the one before brought, so it starts when all of that has landed."""
        for band, traffic in self._steps:
            sends, receives = (
                [Parcel(peer, self._bands[band][slice_]) for peer, slices in side for slice_ in slices]
                for side in traffic
            )
            slices = [slice_ for _, each in traffic.receives for slice_ in each]
            landed = partial(self._on_slice, band, slices, set(slices), time.perf_counter(), sends, receives)
            self._fabric.post(sends, receives, landed)
            if receives:
                return

    def _on_slice(
        self,
        band: int,
        slices: list[int],
        missing: set[int],
        start: float,
        sends: list[Parcel],
        receives: list[Parcel],
        index: int,
    ) -> None:
        with self._lock:
            missing.remove(slices[index])
            complete = not missing
        if complete:
            exchange.show_transfer(f"slices {slices}", start, sends, receives)
            self._post_next_step()
        self._announce(band, (slices[index],))

    def _announce(self, band: int, slices: tuple[int, ...]) -> None:
        signals = _signals(self._orders, slices)
        parcels = [Parcel(self._fabric.rank, None)] * len(signals)
        self._fabric.post(parcels, parcels, partial(self._on_signal, band, signals))

    def _on_signal(self, band: int, signals: list[tuple[int, int]], which: int) -> None:
        """A counter tells how many slices have landed from one direction, with no gap."""
        index, position = signals[which]
        direction, counters, landed = position % 2, self._counters[band][index], self._landed[band][index]
        with self._lock:
            landed.add(position)
            while 2 * counters[direction] + 2 - direction in landed:
                counters[direction] += 1
            if self._waiting:
                self._changed.notify()


@lru_cache(maxsize=1024)
def _signals(orders: tuple[Chain, ...], slices: tuple[int, ...]) -> list[tuple[int, int]]:
    """Who is to hear of these slices: a device's index, and the position in its order."""
    wanted = set(slices)
    return [(index, at) for index, order in enumerate(orders) for at, each in enumerate(order) if at and each in wanted]
