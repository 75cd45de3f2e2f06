"""The consumer of a fused gather: it multiplies whatever the counters allow, and carries the partial sums on."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from meshtwin.backends.formats import Format, Geometry, Packed, as_torch
from meshtwin.backends.protocol import NONE, Backend, Indices, MatmulPlan, Slices, every
from meshtwin.fabric import Fabric
from meshtwin.ops.ccl.ring import Ring
from meshtwin.ops.ccl.rules.orders import Chain
from meshtwin.ops.ccl.rules.schedules import ZEROS, Schedule
from meshtwin.runtime import profile
from meshtwin.runtime.commands import RunCopy, RunMatmul
from meshtwin.runtime.launches import by_numerics, product_jobs, whole_spans
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.settings import get_numerics, wait_for
from meshtwin.runtime.store import Slots, jobs
from meshtwin.spec import TILE_SIZE

# Between ranks the rows travel in bands. Only the last band's remaining slices are then multiplied after the gather.
_MAX_BANDS = 8
_MIN_BAND_ROWS = 2 * TILE_SIZE


class _Products(NamedTuple):
    """One for each of this rank's devices, in order."""

    plans: Mapping[str, MatmulPlan]
    jobs: Indices
    order: Indices  # of each one's steps
    allowed: Indices  # as in a Schedule
    # If each reads a copy of the gathered input: for each of its panels, which of all the lines' panels that is.
    picks: Indices | None
    forwards: Indices | None  # the panels of the result that take the steps first to last, if not all
    backwards: Indices | None


@dataclass(frozen=True)
class GatherMatmul:
    """No two devices share a product, since each has its own order of K. Those of a line read one gathered slot."""

    plan: MatmulPlan
    lines: tuple[Chain, ...]
    owners: tuple[int, ...]
    schedule: Schedule
    arrays: Sequence[Ref]  # the gathered input and the product; the input, the weights and any fused bias
    backwards: Sequence[bool] = ()  # for each panel of the product, whether it takes the steps last to first

    def resolve(self, resolver: Resolver) -> None:
        (gathered, product, x, w, *biases), own = self.arrays, resolver.slots(0)
        lines = tuple(line for line in self.lines if any(own[device] != NONE for device in line))
        seats = {device: (number, place) for number, line in enumerate(lines) for place, device in enumerate(line)}
        slots = tuple(NONE if slot == NONE else seats[device][0] for device, slot in enumerate(own))
        work = jobs(resolver.devices, slots, *(resolver.slots(each.number) for each in (w, *biases)), resolver.devices)
        places = [seats[device][1] for device in work.table[:, -1]]
        resolver.write(gathered, slots)
        resolver.write(product, work.slots)
        products, bias = self._products(product_jobs(work.table[:, :-1]), places), biases[0] if biases else None
        if products.picks is not None:
            w = self._rows_in_order(resolver, work.table[:, 1], places)
        if not resolver.fabric.is_instant:
            resolver.issue(_Pipeline(products, lines, self.owners, own), product, gathered, w, bias, x)
            return
        picks = np.array([own[device] for line in lines for device in line], np.int32)
        resolver.issue(RunCopy(picks), resolver.reshaped(gathered, (len(picks), *x.geometry[:2])), x)
        a, (panels, rows, _) = gathered, gathered.geometry
        if products.picks is not None:
            a = resolver.scratch(work.size, a.geometry._replace(panels=products.picks.shape[1]))
            by_panel = (
                resolver.reshaped(*each)
                for each in ((a, (products.picks.size, 1, rows)), (gathered, (len(lines) * panels, 1, rows)))
            )
            resolver.issue(RunCopy(products.picks.reshape(-1)), *by_panel)
        spans = [whole_spans(products.order, products.forwards), *_backwards(products)]
        for each in spans:
            resolver.issue(RunMatmul(products.plans, products.jobs, each), product, a, w, bias)

    def _products(self, table: Indices, places: Sequence[int]) -> _Products:
        (orders, allowed, tiles), plan, picks = self.schedule, self.plan, None
        if tiles is not None:
            picks = _picks(np.array(tiles)[places], table[:, 1, None] * self.arrays[0].geometry.panels)
            plan, table = replace(plan, k=len(tiles[0]) * TILE_SIZE), table.copy()
            table[:, 1] = table[:, 2] = table[:, 0]
        forwards = backwards = None
        if any(self.backwards):
            forwards, backwards = (np.flatnonzero(np.equal(self.backwards, x)).astype(np.int32) for x in (False, True))
        order, steps = (np.array(each, np.int32)[places] for each in (orders, allowed))
        return _Products(by_numerics(plan), table, order, steps, picks, forwards, backwards)

    def _rows_in_order(self, resolver: Resolver, slots: Indices, places: Sequence[int]) -> Ref:
        """A copy of each device's weights, with its rows of tiles in the order of the schedule's."""
        w, tiles = self.arrays[3], np.array(self.schedule.tiles)[places]
        panels, depth = w.geometry.panels, w.geometry.rows // TILE_SIZE
        picks = _picks(tiles[:, None], (slots[:, None] * panels + every(panels))[..., None] * depth).reshape(-1)
        copy = resolver.scratch(len(places), w.geometry._replace(rows=tiles.shape[1] * TILE_SIZE))
        by_tile = (
            resolver.reshaped(x, (n, 1, TILE_SIZE))
            for x, n in ((copy, len(picks)), (w, resolver.size(w) * panels * depth))
        )
        resolver.issue(RunCopy(picks), *by_tile)
        return copy


def _picks(tiles: np.ndarray, first: np.ndarray) -> Indices:
    return np.where(tiles == ZEROS, NONE, first + tiles).astype(np.int32)


def _backwards(products: _Products) -> list[Slices]:
    """They start with the last slice to land, so they cannot begin before it."""
    return [] if products.backwards is None else [whole_spans(products.order[:, ::-1].copy(), products.backwards)]


class _Pipeline(NamedTuple):
    products: _Products
    lines: tuple[Chain, ...]  # in which this rank has a device
    owners: tuple[int, ...]
    slots: Slots  # of the input
    on_host: bool = True

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        (out, gathered, w, bias, x), products = arrays, self.products
        fabric.agree()
        if not len(products.jobs):
            return
        (_, panels, rows, segment), size = x.shape, len(self.lines[0])
        slices = as_torch(gathered).view(len(self.lines) * size, panels, rows, segment)
        count = max(1, min(_MAX_BANDS, rows // _MIN_BAND_ROWS)) if fabric.size > 1 else 1
        cuts = [slice(rows * band // count, rows * (band + 1) // count) for band in range(count)]
        bands = [slices[:, :, cut] if count == 1 else torch.empty_like(slices[:, :, cut]).contiguous() for cut in cuts]
        ring = Ring(fabric, self.lines, self.owners, bands)
        ours = torch.tensor([self.slots[device] for device in ring.devices], device=backend.device)
        for band, cut in zip(bands, cuts, strict=True):
            band[list(ring.own_slices)] = as_torch(x)[ours, :, cut]
        wait_for(backend)
        ring.start()
        landed, carry = [[0] * len(products.jobs) for _ in cuts], None
        finished, steps = [size] * len(products.jobs), products.order.shape[1]
        while any(each != finished for each in landed):
            index, ready = ring.wait(landed)
            cut, start = cuts[index], time.perf_counter()
            spans = np.take_along_axis(products.allowed, np.array([landed[index], ready]).T, 1).copy()
            if carry is None and (spans != (0, steps)).any():
                carry = backend.empty(len(spans), Geometry(out.shape[1], rows, Format.F32))
            a = self._operand(
                backend, bands[index], None if ready == finished and products.backwards is not None else spans
            )
            partial = Slices(products.order, spans, None if carry is None else carry[:, :, cut], products.forwards)
            for each in (partial, *(_backwards(products) if ready == finished else ())):
                backend.matmul(out[:, :, cut], a, w, bias, products.jobs, products.plans[get_numerics()], each)
            name = f"rows {cut.start}-{cut.stop - 1}"
            profile.span("compute", name, start, time.perf_counter(), positions=spans.tolist())
            landed[index] = ready
        fabric.flush()
        if count > 1:
            torch.cat(bands, dim=2, out=slices)

    def _operand(self, backend: Backend, band: torch.Tensor, spans: Indices | None) -> Packed:
        """What the products read of a band: in these spans, or in all."""
        picks, (_, panels, rows, segment) = self.products.picks, band.shape
        if picks is None:
            return band.view(len(self.lines), len(self.lines[0]) * panels, rows, segment)
        copy, steps = band.new_empty(*picks.shape, rows, segment), self.products.order.shape[1]
        for job, own in enumerate(picks):
            part = np.s_[:] if spans is None else slice(*spans[job] * (len(own) // steps))
            backend.copy(copy[job, part, None], band.view(len(band) * panels, 1, rows, segment), own[part])
        return copy
