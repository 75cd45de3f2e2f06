"""The consumer of a fused gather: it multiplies whatever the counters allow, and carries the partial sums on."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch

from meshtwin.backends.formats import Format, Geometry, Packed, as_torch
from meshtwin.backends.protocol import Backend, Indices, Slices
from meshtwin.fabric import Fabric
from meshtwin.ops.ccl.ring import Ring
from meshtwin.ops.matmul import products
from meshtwin.runtime import profile
from meshtwin.runtime.calls import Work
from meshtwin.runtime.observers import wait_for
from meshtwin.runtime.store import Devices, Slots, Store, replicas
from meshtwin.spec import TILE_SIZE

# Between ranks the rows travel in bands. Only the last band's remaining slices are then multiplied after the gather.
_MAX_BANDS = 8
_MIN_BAND_ROWS = 2 * TILE_SIZE


def pipeline_work(multiplier: products.Multiplier, owners: tuple[int, ...]) -> Work:
    """It reads the input, the weights and any fused bias, and writes the gathered input and the product."""
    size, devices = len(owners), tuple(range(len(owners)))

    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        (source, weights, *biases), (gathered, product) = sources, targets
        w, bias = multiplier.weights(backend, weights.data), biases[0].data if biases else None
        slots, jobs = _jobs(devices, weights.slots, *(each.slots for each in biases))
        out, (_, panels, rows, segment) = product.claim(backend, slots, len(jobs)), source.data.shape
        whole = as_torch(gathered.claim(backend, replicas(devices, owners, fabric.rank), min(len(jobs), 1)))
        if fabric.size > 1:
            fabric.agree()
        if not len(jobs):
            return
        slices = whole.view(size, panels, rows, segment)
        count = max(1, min(_MAX_BANDS, rows // _MIN_BAND_ROWS)) if fabric.size > 1 else 1
        cuts = [slice(rows * band // count, rows * (band + 1) // count) for band in range(count)]
        bands = [slices[:, :, cut] if count == 1 else torch.empty_like(slices[:, :, cut]).contiguous() for cut in cuts]
        ring = Ring(fabric, owners, bands)
        ours = torch.tensor([source.slots[device] for device in ring.devices], device=backend.device)
        for band, cut in zip(bands, cuts, strict=True):  # a rank's devices are consecutive
            own = band[ring.devices[0] : ring.devices[-1] + 1]
            torch.index_select(as_torch(source.data)[:, :, cut], 0, ours, out=own)
        if fabric.size > 1:
            wait_for(backend)
        ring.start()
        for index, partial_product in _partial_products(backend, ring, cuts, out):
            a = bands[index].view(1, size * panels, -1, segment)
            backend.matmul(out[:, :, cuts[index]], a, w, bias, jobs, multiplier.plan, partial_product)
        fabric.flush()
        if count > 1:
            torch.cat(bands, dim=2, out=slices)

    return work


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


@lru_cache(maxsize=1024)
def _jobs(devices: Devices, *operands: Slots) -> tuple[Slots, Indices]:
    """No two devices share a product, since each has its own order of K. All read the one gathered slot."""
    slots, table = products.product_jobs(devices, devices, *operands)
    return slots, table * np.array([1, 0, 1, 1], dtype=np.int32)
