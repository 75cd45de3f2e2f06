"""all_gather_matmul_async: a matmul that starts on the slices of K that it already has."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import lru_cache
from weakref import ref

import numpy as np
import torch

from meshtwin.backends.protocol import Backend, Format, Indices, MatmulPlan, Packed, Slices
from meshtwin.ops import arguments, matmul
from meshtwin.ops.collectives import call
from meshtwin.ops.collectives.ring import Ring
from meshtwin.rules.collectives import fused as rules
from meshtwin.rules.collectives.verdicts import labels_after, plan_gather
from meshtwin.rules.matmul.plan import plan_matmul
from meshtwin.rules.placement import propagate
from meshtwin.runtime import profile, results
from meshtwin.runtime.launch import launch, wait_for
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Devices, Slots, Store, replicas
from meshtwin.runtime.tensor import Tensor, alongside
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    CoreGrid,
    DataType,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord
from meshtwin.spec.value import instance, optional

_OP, _BUFFER = "all_gather_matmul_async", "persistent_output_buffer"
# Between ranks the rows travel in bands. Only the last band's remaining slices are then multiplied after the gather.
_MAX_BANDS = 8
_MIN_BAND_ROWS = 2 * TILE_SIZE


def all_gather_matmul_async(
    input_tensor: Tensor,
    weight_tensor: Tensor,
    persistent_output_buffer: Tensor | None = None,
    dim: int | None = None,
    multi_device_global_semaphore: Sequence[GlobalSemaphore] | None = None,
    all_gather_core_grid_offset: CoreCoord | tuple[int, int] | None = None,
    *,
    bias: Tensor | None = None,
    num_links: int = 1,
    memory_config_ag: MemoryConfig | None = None,
    topology: Topology = Topology.Ring,
    barrier_semaphore: GlobalSemaphore | None = None,
    subdevice_id: SubDeviceId | None = None,
    memory_config_mm: MemoryConfig | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: str | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    chunks_per_sync: int | None = None,
    num_workers_per_link: int | None = None,
    num_buffers_per_channel: int | None = None,
) -> list[Tensor]:
    """[gathered, product]. Device r sums K's slices in the order r, r-1, r+1, r-2, ..., whenever they arrive."""
    x, weight, into = input_tensor, weight_tensor, persistent_output_buffer
    mesh, way = call.route_of(x, None, topology, num_links, subdevice_id)
    if instance("dim", dim, int) < 0:
        raise TypeError(f"dim is {dim}, but this op takes no negative dim; use dim=3")
    operands = {"weight_tensor": weight} | ({} if bias is None else {"bias": bias})
    for name, operand in operands.items():
        if alongside(name, operand, mesh, x.devices) != x.devices:
            raise Refusal(f"{name} is on {len(operand.devices)} devices; put it on all of {mesh}")
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    counters = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if len(counters) < 2:
        raise IndexError(f"{call.COUNTERS} has {len(counters)} semaphores; give 2, one for each direction")
    offset = core_coord("all_gather_core_grid_offset", all_gather_core_grid_offset)
    arguments.not_implemented(transpose_a=transpose_a)
    gather_memory = optional("memory_config_ag", memory_config_ag, MemoryConfig) or x.memory_config()
    product_memory = optional("memory_config_mm", memory_config_mm, MemoryConfig) or x.memory_config()
    options = False, transpose_b, product_memory, dtype, program_config, activation, compute_kernel_config, core_grid
    request = matmul.request(x.spec, weight.spec, None if bias is None else bias.spec, None, *options)
    rules.check_call(x.spec, weight.spec, instance("dim", dim, int), request.blocking, topology, way)

    buffer = results.destination(_BUFFER, into, mesh, x.devices)
    gather = plan_gather(x.spec, 3, way, gather_memory, _BUFFER, buffer)
    if into is not None:
        rules.check_buffer(into.spec, way)
        if any(each.buffer is into.buffer for each in operands.values()):
            raise Refusal(f"{_BUFFER} is also an operand of the matmul, which it would overwrite; allocate another")
    plan = plan_matmul(request._replace(a=gather.output), mesh.machine, 0)
    rules.check_pipeline(plan, way, offset, num_workers_per_link or 1)
    check_races = call.race_check(_OP, mesh, way, counters[:2], barrier_semaphore, () if into is None else (into,))

    labels = labels_after(x.labels, way, 4, None)
    fresh = results.allocate(gather.output, mesh, labels, x.devices) if into is None else None
    product = results.allocate(plan.product, mesh, propagate(labels, weight.labels), x.devices)
    matmul.check_buffers(mesh, plan, fresh, product)
    gathered = fresh or results.result(gather.output, mesh, labels, x.devices, into)
    reads = [x, weight, bias] if bias is not None and plan.fused_bias else [x, weight]
    source, weights, *biases = (each.buffer.store for each in reads)
    whole, target, watched = gathered.buffer.store, product.buffer.store, ref(gathered.buffer)

    def work(backend: Backend) -> None:
        check_races(watched, watched)
        w = matmul.transposed(backend, weights.data, request.b.shape) if request.transpose_b else weights.data
        slots, jobs = _jobs(mesh.devices, weights.slots, *(each.slots for each in biases))
        out = target.claim(backend, slots, len(jobs))
        _pipeline(
            backend, mesh, source, whole, out, w, biases[0].data if biases else None, jobs, matmul.arithmetic(plan)
        )

    facts = {"circular_bytes": plan.circular_bytes, "link_bytes": gather.link_bytes}
    launch(_OP, mesh, work, reads, (gathered, product), config=plan.blocking, **facts)
    return [gathered, matmul.finish(plan, product, bias, None)]


@lru_cache(maxsize=1024)
def _jobs(devices: Devices, *operands: Slots) -> tuple[Slots, Indices]:
    """No two devices share a product, since each has its own order of K. All read the one gathered slot."""
    slots, table = matmul.product_jobs(devices, devices, *operands)
    return slots, table * np.array([1, 0, 1, 1], dtype=np.int32)


def _pipeline(
    backend: Backend,
    mesh: MeshDevice,
    source: Store,
    gathered: Store,
    out: Packed,
    w: Packed,
    bias: Packed | None,
    jobs: Indices,
    plan: MatmulPlan,
) -> None:
    """The consumer: it multiplies whatever the counters allow, and carries the partial sums from call to call."""
    fabric, size, (_, panels, rows, segment) = mesh.fabric, len(mesh.devices), source.data.shape
    whole = gathered.claim(backend, replicas(mesh.devices, mesh.owners, fabric.rank), min(len(jobs), 1))
    if fabric.size > 1:
        fabric.agree()
    if not len(jobs):
        return
    slices = whole.view(size, panels, rows, segment)
    count = max(1, min(_MAX_BANDS, rows // _MIN_BAND_ROWS)) if fabric.size > 1 else 1
    cuts = [slice(rows * band // count, rows * (band + 1) // count) for band in range(count)]
    bands = [slices[:, :, cut] if count == 1 else torch.empty_like(slices[:, :, cut]).contiguous() for cut in cuts]
    ring = Ring(fabric, mesh.owners, bands)
    ours = torch.tensor([source.slots[device] for device in ring.devices], device=backend.device)
    for band, cut in zip(bands, cuts, strict=True):  # a rank's devices are consecutive
        torch.index_select(source.data[:, :, cut], 0, ours, out=band[ring.devices[0] : ring.devices[-1] + 1])
    if fabric.size > 1:
        wait_for(backend)
    ring.start()

    order, carry = np.array(ring.orders, dtype=np.int32), None
    done, finished = [[0] * len(jobs) for _ in bands], [size] * len(jobs)
    while any(each != finished for each in done):
        index, ready = ring.wait(done)
        if carry is None and ready != finished:
            carry = backend.empty(len(jobs), out.shape[1], rows, Format.F32)
        cut, spans, start = cuts[index], np.array([done[index], ready], dtype=np.int32).T.copy(), time.perf_counter()
        a = bands[index].view(1, size * panels, -1, segment)
        instalment = Slices(order, spans, None if carry is None else carry[:, :, cut])
        backend.matmul(out[:, :, cut], a, w, bias, jobs, plan, instalment)
        profile.span(
            "compute", f"rows {cut.start}-{cut.stop - 1}", start, time.perf_counter(), positions=spans.tolist()
        )
        done[index] = ready
    fabric.flush()
    if count > 1:
        torch.cat(bands, dim=2, out=slices)
