"""The consumer of a fused gather: it multiplies whatever the counters allow, and carries the partial sums on."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from meshtwin.backends.formats import Format, Geometry, Packed, as_torch
from meshtwin.backends.protocol import Backend, Indices, MatmulPlan, Slices
from meshtwin.fabric import Fabric
from meshtwin.ops.ccl.ring import Ring
from meshtwin.ops.ccl.rules.orders import slice_order
from meshtwin.runtime import profile
from meshtwin.runtime.commands import RunCopy, RunMatmul
from meshtwin.runtime.launches import by_numerics, product_jobs, whole_spans
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.runtime.settings import get_numerics, wait_for
from meshtwin.runtime.store import Slots, jobs, replicas
from meshtwin.spec import TILE_SIZE

# Between ranks the rows travel in bands. Only the last band's remaining slices are then multiplied after the gather.
_MAX_BANDS = 8
_MIN_BAND_ROWS = 2 * TILE_SIZE


@dataclass(frozen=True)
class GatherMatmul:
    """No two devices share a product, since each has its own order of K. All read the one gathered slot."""

    plan: MatmulPlan
    owners: tuple[int, ...]
    arrays: Sequence[Ref]  # the gathered input and the product; the input, the weights and any fused bias

    def resolve(self, resolver: Resolver) -> None:
        (gathered, product, x, *others), devices = self.arrays, resolver.devices
        work = jobs(devices, devices, *(resolver.slots(each.number) for each in others))
        table, plans = product_jobs(work.table) * np.array([1, 0, 1, 1], np.int32), by_numerics(self.plan)
        resolver.write(gathered, replicas(devices, self.owners, resolver.fabric.rank))
        operands = resolver.write(product, work.slots), gathered, others[0], others[1] if others[1:] else None
        if not resolver.fabric.is_instant:
            resolver.issue(_Pipeline(plans, table, self.owners, resolver.slots(0)), *operands, x)
            return
        slices = resolver.reshaped(gathered, (len(devices), *x.geometry[:2]))
        resolver.issue(RunCopy(np.array(resolver.slots(0), np.int32)), slices, x)
        order = np.array([slice_order(len(devices), device) for device in devices], np.int32)
        resolver.issue(RunMatmul(plans, table, whole_spans(order)), *operands)


class _Pipeline(NamedTuple):
    plans: Mapping[str, MatmulPlan]
    jobs: Indices
    owners: tuple[int, ...]
    slots: Slots  # of the input
    on_host: bool = True

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        (out, gathered, w, bias, x), owners, size = arrays, self.owners, len(self.owners)
        whole, (_, panels, rows, segment) = as_torch(gathered), x.shape
        fabric.agree()
        if not len(self.jobs):
            return
        slices = whole.view(size, panels, rows, segment)
        count = max(1, min(_MAX_BANDS, rows // _MIN_BAND_ROWS)) if fabric.size > 1 else 1
        cuts = [slice(rows * band // count, rows * (band + 1) // count) for band in range(count)]
        bands = [slices[:, :, cut] if count == 1 else torch.empty_like(slices[:, :, cut]).contiguous() for cut in cuts]
        ring = Ring(fabric, owners, bands)
        ours = torch.tensor([self.slots[device] for device in ring.devices], device=backend.device)
        for band, cut in zip(bands, cuts, strict=True):  # a rank's devices are consecutive
            own = band[ring.devices[0] : ring.devices[-1] + 1]
            torch.index_select(as_torch(x)[:, :, cut], 0, ours, out=own)
        wait_for(backend)
        ring.start()
        for index, partial_product in _partial_products(backend, ring, cuts, out):
            a = bands[index].view(1, size * panels, -1, segment)
            backend.matmul(out[:, :, cuts[index]], a, w, bias, self.jobs, self.plans[get_numerics()], partial_product)
        fabric.flush()
        if count > 1:
            torch.cat(bands, dim=2, out=slices)


def _partial_products(backend: Backend, ring: Ring, cuts: Sequence[slice], out: Packed) -> Iterator[tuple[int, Slices]]:
    """A band, and what of it can be multiplied next, until all is done. The timeline shows how long each takes."""
    order, carry, (jobs, panels, rows, _) = np.array(ring.orders, dtype=np.int32), None, out.shape
    done, finished = [[0] * jobs for _ in cuts], [order.shape[1]] * jobs
    while any(each != finished for each in done):
        index, ready = ring.wait(done)
        if carry is None and ready != finished:
            carry = backend.empty(jobs, Geometry(panels, rows, Format.F32))
        cut, spans, start = cuts[index], np.array([done[index], ready], dtype=np.int32).T.copy(), time.perf_counter()
        yield index, Slices(order, spans, None if carry is None else carry[:, :, cut])
        name = f"rows {cut.start}-{cut.stop - 1}"
        profile.span("compute", name, start, time.perf_counter(), positions=spans.tolist())
        done[index] = ready
