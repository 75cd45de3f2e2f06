"""all_gather_matmul_async: a matmul that starts on the slices of K that it already has."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format, Geometry, Packed, as_torch
from meshtwin.backends.protocol import Backend, Indices, MatmulPlan, Slices
from meshtwin.fabric import Fabric
from meshtwin.ops import arguments, products
from meshtwin.ops.collectives import call
from meshtwin.ops.collectives.gather import ideal_gather
from meshtwin.ops.collectives.ring import Ring
from meshtwin.ops.declaration import Like, Semaphores, declare, example
from meshtwin.rules.collectives import fused as rules
from meshtwin.rules.collectives.verdicts import labels_after, plan_gather
from meshtwin.rules.matmul.plan import plan_matmul
from meshtwin.rules.placement import propagate
from meshtwin.runtime import profile
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh, spec_of, tensor_of
from meshtwin.runtime.observers import wait_for
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.store import Devices, Slots, Store, replicas
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    CoreGrid,
    DataType,
    MatmulMultiCoreReuseMultiCastProgramConfig,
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


def _ideal(x: torch.Tensor, weight: torch.Tensor, bias: Any = 0, **_: Any) -> list[torch.Tensor]:
    return [gathered := ideal_gather(x, -1), gathered @ weight + bias]


@declare(
    example(
        Like((1, 1, 33, 32)),
        Like((1, 1, 128, 40)),
        dim=3,
        multi_device_global_semaphore=Semaphores(2),
        all_gather_core_grid_offset=(0, 4),
        barrier_semaphore=Semaphores(),
        program_config=MatmulMultiCoreReuseMultiCastProgramConfig(
            compute_with_storage_grid_size=(8, 4),
            transpose_mcast=False,
            **dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1),  # type: ignore[arg-type]
        ),
    ),
    ideal=_ideal,
    verified="fused",
    error=0.03,
    within="experimental",
    across_devices=True,
)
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
    mesh, way = on_device("input_tensor", input_tensor), (None, topology, num_links, subdevice_id)
    if instance("dim", dim, int) < 0:
        raise TypeError(f"dim is {dim}, but this op takes no negative dim; use dim=3")
    call.check_tuning(chunks_per_sync, num_workers_per_link, num_buffers_per_channel)
    signals = call.semaphores(mesh, multi_device_global_semaphore, barrier_semaphore)
    if len(signals.counters) < 2:
        raise IndexError(f"{call.COUNTERS} has {len(signals.counters)} semaphores; give 2, one for each direction")
    arguments.not_implemented(transpose_a=transpose_a)
    product = transpose_b, memory_config_mm, dtype, program_config, activation, compute_kernel_config, core_grid
    gather = dim, memory_config_ag, core_coord("all_gather_core_grid_offset", all_gather_core_grid_offset)
    given = input_tensor, weight_tensor, bias, persistent_output_buffer, way, num_workers_per_link, *gather, *product
    signals = signals._replace(counters=signals.counters[:2])
    return apply(
        _fused, given, {}, watch=call.races(mesh, signals, 2, [persistent_output_buffer], lambda made: made[:1])
    )


def _fused(
    input_tensor: Operand,
    weight_tensor: Operand,
    bias: Operand | None,
    persistent_output_buffer: Operand | None,
    way: call.Way,
    workers: int | None,
    dim: int,
    memory_config_ag: MemoryConfig | None,
    offset: CoreCoord,
    transpose_b: bool,
    memory_config_mm: MemoryConfig | None,
    *options: Any,
) -> Call:
    x, into, route, owners = (
        input_tensor,
        persistent_output_buffer,
        call.route_of(input_tensor, *way),
        input_tensor.site.owners,
    )
    operands = [on_mesh("weight_tensor", weight_tensor), *([] if bias is None else [on_mesh("bias", bias)])]
    for each in operands:
        if common_devices(x, each) != x.devices:
            raise Refusal(f"{each.name} is on {len(each.devices)} devices; put it on all of {x.place}")
    gather_memory = optional("memory_config_ag", memory_config_ag, MemoryConfig) or x.memory_config
    product_memory = optional("memory_config_mm", memory_config_mm, MemoryConfig) or x.memory_config
    asked = products.request(
        x.spec, weight_tensor.spec, spec_of(bias), None, False, transpose_b, product_memory, *options
    )
    rules.check_call(x.spec, weight_tensor.spec, dim, asked.blocking, way[1], route)
    gather = plan_gather(x.spec, 3, route, gather_memory, _BUFFER, destination(_BUFFER, into, x, x.devices))
    if into is not None:
        rules.check_buffer(into.spec, route)
    plan = plan_matmul(asked := asked._replace(a=gather.output), route.machine, 0)
    rules.check_pipeline(plan, route, offset, workers or 1)
    multiplier, labels = products.Multiplier(asked, plan), labels_after(x.labels, route, 4, None)

    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        (source, weights, *biases), (gathered, product) = sources, targets
        w, row = multiplier.weights(backend, weights.data), biases[0].data if biases else None
        slots, jobs = _jobs(x.devices, weights.slots, *(each.slots for each in biases))
        out = product.claim(backend, slots, len(jobs))
        _pipeline(backend, fabric, owners, source, gathered, out, w, row, jobs, multiplier.plan)

    return Call(
        _OP,
        [x, *operands[: 1 + plan.fused_bias]],
        [Output(gather.output, labels, into), Output(plan.product, propagate(labels, weight_tensor.labels))],
        x.devices,
        work,
        multiplier.guesses,
        apart=[(into, each) for each in operands] if into else (),
        buffers=products.buffers_of(plan),
        then=lambda tensors, made: [made[0], products.finish(plan, made[1], tensor_of(bias, tensors), None)],
        config=gather._replace(label=str(plan.blocking)),
        link_bytes=gather.link_bytes,
    )


@lru_cache(maxsize=1024)
def _jobs(devices: Devices, *operands: Slots) -> tuple[Slots, Indices]:
    """No two devices share a product, since each has its own order of K. All read the one gathered slot."""
    slots, table = products.product_jobs(devices, devices, *operands)
    return slots, table * np.array([1, 0, 1, 1], dtype=np.int32)


def _pipeline(
    backend: Backend,
    fabric: Fabric,
    owners: tuple[int, ...],
    source: Store,
    gathered: Store,
    out: Packed,
    w: Packed,
    bias: Packed | None,
    jobs: Indices,
    plan: MatmulPlan,
) -> None:
    """The consumer: it multiplies whatever the counters allow, and carries the partial sums from call to call."""
    size, data, (_, panels, rows, segment) = len(owners), as_torch(source.data), source.data.shape
    whole = as_torch(gathered.claim(backend, replicas(tuple(range(size)), owners, fabric.rank), min(len(jobs), 1)))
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
        torch.index_select(data[:, :, cut], 0, ours, out=band[ring.devices[0] : ring.devices[-1] + 1])
    if fabric.size > 1:
        wait_for(backend)
    ring.start()

    order, carry = np.array(ring.orders, dtype=np.int32), None
    done, finished = [[0] * len(jobs) for _ in bands], [size] * len(jobs)
    while any(each != finished for each in done):
        index, ready = ring.wait(done)
        if carry is None and ready != finished:
            carry = backend.empty(len(jobs), Geometry(out.shape[1], rows, Format.F32))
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
