"""The collectives around decode attention in Galaxy's Llama, which split a projection into heads and join them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import ItsMesh, Like, Semaphores, example, op
from meshtwin.ops._define.examples import in_columns, indices
from meshtwin.ops.ccl.all_reduce import reduce_in_buffer
from meshtwin.ops.ccl.call import collective, route_of, through_buffer
from meshtwin.ops.ccl.joins import joined_arrays
from meshtwin.ops.ccl.rules import llama as rules
from meshtwin.ops.ccl.rules.algorithms import direct_link_bytes, gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.llama import HEAD_WIDTH, HEADS, LINE, USERS
from meshtwin.ops.ccl.rules.verdicts import Transfer, topology_after
from meshtwin.ops.ccl.sums import summed_in_pairs
from meshtwin.ops.transformer.heads import by_user, by_user_ideal
from meshtwin.ops.transformer.programs.heads import heads_of
from meshtwin.ops.transformer.rules.heads import some_users
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import less, select
from meshtwin.programs.words import fit
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.operands import check_tiles
from meshtwin.rules.shard_cores import on_cores
from meshtwin.runtime.calls import Call, result_of
from meshtwin.runtime.launches import NeedOverhang
from meshtwin.runtime.operands import Mesh, Operand, Semaphore
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, SubDeviceId, Topology
from meshtwin.spec.dtypes import FLOATS

_FACTS: dict[str, Any] = {"within": "experimental", "across_devices": True}
_ROWS: dict[str, Any] = {"dtype": DataType.BFLOAT16, "layout": Layout.ROW_MAJOR}
_BUFFER = in_columns(2048, 4, dtype=DataType.FLOAT32)
_PER_USER = on_cores(HEIGHT, [(x, y) for y in range(8) for x in (1, 2, 3)], TILE_SIZE, HEAD_WIDTH)
_EIGHT_USERS = on_cores(HEIGHT, [(x, y) for y in range(3) for x in (1, 2, 3)][:USERS], TILE_SIZE, HEAD_WIDTH)


def _scatter_ideal(parts: torch.Tensor, dim: int, num_heads: int, num_kv_heads: int) -> list[torch.Tensor]:
    heads = parts.sum(0).reshape(len(parts), 1, -1, num_heads + 2 * num_kv_heads, HEAD_WIDTH)
    cut = heads.split([num_heads, num_kv_heads, num_kv_heads], -2)
    return [F.pad(each, (0, 0, 0, num_heads - each.shape[-2])) for each in cut]


@op(
    example(
        *(in_columns(1280, 20, **_ROWS), _BUFFER, 3, Semaphores(), SubDeviceId(0), 1, ItsMesh(), Topology.Linear),
        num_heads=HEADS,
        num_kv_heads=1,
        qkv_memory_config=_PER_USER,
    ),
    ideal=_scatter_ideal,
    verified="galaxy_line",
    error=0.001,
    returns=tuple[Operand, Operand, Operand],
    **_FACTS,
    guesses=["float32"],
)
def llama_rs_create_heads(
    input_tensor: Operand,
    intermediate_packet_buffer: Operand,
    dim: int,
    cross_device_semaphore: Semaphore,
    subdevice_id: SubDeviceId,
    cluster_axis: int,
    mesh_device: Mesh,
    topology: Topology,
    *,
    num_links: int | None = None,
    num_heads: int,
    num_kv_heads: int,
    memory_config: MemoryConfig | None = None,
    qkv_memory_config: MemoryConfig | None = None,
    use_noc1_only: bool = False,
    use_optimal_ccl_for_llama: bool = False,
) -> Call:
    """Sums a row-major projection [1, 1, 32, 1280] over a line of 4, and gives each device (q, k, v) of 8 users.

    All three are row-major [1, 8, 8, 128]. k and v are in head 0; the chip never writes their other heads, which are
    zeros here. As in TTNN, `memory_config` has no effect.
    """
    name, x, packets = "llama_rs_create_heads", input_tensor, intermediate_packet_buffer
    route = route_of(x, CclArgs(cluster_axis, topology, num_links), mesh_device)
    specs = rules.scattered_heads(x.spec, packets.spec, dim, route, (num_heads, num_kv_heads), qkv_memory_config)
    builder, own = Builder.of([x], *specs), x.spec.replace(shape=(1, 1, USERS, x.shape[-1]))
    total = builder.scratch(own.shape, x.format)
    builder.launches.append(summed_in_pairs(name, route, x.mesh_spec.owners, x.dtype, builder.inputs[0], total))
    q, k, v = (heads_of(total, first, HEADS, HEAD_WIDTH).permute([0, 2, 1, 3]) for first in (0, HEADS, HEADS + 1))
    builder.run(*map(Write, builder.results, (q, *(select(less(each.position(2), 1), each, 0) for each in (k, v)))))
    return collective(
        name,
        [x],
        specs,
        builder.launches,
        plan=Transfer(own, 2, True, route),
        link_bytes=direct_link_bytes(own, route),
        topologies=[topology_after(x.topology, route, len(x.shape), 1)] * len(specs),
        returned=tuple,
        **through_buffer(x, packets, cross_device_semaphore, route),
    )


def _reduce_ideal(parts: torch.Tensor, batch_offset: torch.Tensor, **counts: Any) -> list[torch.Tensor]:
    total = parts.sum(0)
    heads = zip(*(by_user_ideal(total, each, **counts) for each in batch_offset), strict=True)
    return [total.expand_as(parts), *map(torch.stack, heads)]


@op(
    example(
        *(in_columns(384, 4), _BUFFER, indices(1, below=24), 1, ItsMesh(), Semaphores(), 4),
        num_kv_heads=1,
        slice_size=8,
        final_memory_config=_PER_USER,
        dtype=DataType.BFLOAT16,
    ),
    ideal=lambda parts, batch_offset, num_heads, num_kv_heads, slice_size=None: _reduce_ideal(
        parts, batch_offset, num_heads=num_heads, num_kv_heads=num_kv_heads, slice_size=slice_size
    ),
    verified="galaxy_line",
    error=0.001,
    returns=tuple[Operand, Operand, Operand, Operand],
    **_FACTS,
    guesses=["float32"],
)
def all_reduce_create_qkv_heads(
    input_tensor: Operand,
    buffer_tensor: Operand,
    batch_offset: Operand,
    cluster_axis: int,
    mesh_device: Mesh,
    multi_device_global_semaphore: Semaphore,
    num_heads: int,
    *,
    memory_config: MemoryConfig | None = None,
    topology: Topology = Topology.Linear,
    num_links: int | None = None,
    subdevice_id: SubDeviceId | None = None,
    num_kv_heads: int | None = None,
    slice_size: int | None = None,
    final_memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    use_noc1_only: bool = False,
) -> tuple[Operand, ...]:
    """`all_reduce_async` into a buffer, and then `nlp_create_qkv_heads_decode` of `slice_size` users, from the one that
    each device's `batch_offset` names. Returns (the sum, q, k, v)."""
    name, x = "all_reduce_create_qkv_heads", input_tensor
    check_tiles(x, "1, 1, B, W", FLOATS)
    route = route_of(x, CclArgs(cluster_axis, topology, 1 if num_links is None else num_links), mesh_device)
    total = reduce_in_buffer(name, x, buffer_tensor, multi_device_global_semaphore, route, memory_config, dtype)
    users, memory = some_users(x, slice_size), final_memory_config or x.memory_config
    specs = rules.reduced_heads(total.spec, num_heads, num_kv_heads, users, memory, route.machine)
    return total, *result_of(by_user(name, total, batch_offset, specs))


def _concat_ideal(parts: torch.Tensor, dim: int, num_heads: int) -> torch.Tensor:
    return parts[..., :num_heads, :].reshape(1, 1, 1, LINE * USERS, -1).expand(len(parts), -1, -1, -1, -1)


@op(
    example(
        *(Like((1, USERS, TILE_SIZE, HEAD_WIDTH), memory_config=_EIGHT_USERS, **_ROWS), _BUFFER, 1, 1, ItsMesh()),
        *(Semaphores(), HEADS, rules.RING_MEMORY),
    ),
    ideal=_concat_ideal,
    verified=None,
    **_FACTS,
)
def all_gather_concat(
    input_tensor: Operand,
    buffer_tensor: Operand,
    dim: int,
    cluster_axis: int,
    mesh_device: Mesh,
    multi_device_global_semaphore: Semaphore,
    num_heads: int,
    memory_config: MemoryConfig,
    *,
    use_noc1_only: bool = False,
    num_links: int | None = 1,
    topology: Topology = Topology.Linear,
    subdevice_id: SubDeviceId | None = None,
) -> Call:
    """Gathers 8 users of 8 heads from each of 4 devices, as tiles of [1, 1, 32, 1024] with a row for each user.

    It reads user u from the start of the input's shard u, where decode attention of a row-major Q has put it. The
    values are copies; no recording holds them, since the simulator lacks a row of the cores that are built in.
    """
    name, x = "all_gather_concat", input_tensor
    route = route_of(x, CclArgs(cluster_axis, topology, 1 if num_links is None else num_links), mesh_device)
    plan, hazards = rules.plan_concat(x.spec, dim, num_heads, memory_config, route)
    rules.check_concat_buffer(buffer_tensor.spec, route.machine)
    builder, height = (
        Builder.of([x], plan.output),
        x.memory_config.shard_spec.shape[0] if x.memory_config.shard_spec else 0,
    )
    if height != x.shape[2]:
        hazard = (
            f"{name} reads each user from the start of a shard of {height} rows, and input_tensor {list(x.shape)} was "
            f"not written so. The chip returns garbage; make its dim 2 {height}, or pass decode attention's result"
        )
        builder.launches.append(NeedOverhang(0, hazard))
    users = builder.shards(builder.inputs[0]).whole().split(0, USERS, height).window(1, 0, HEADS)
    rows = builder.scratch((1, 1, USERS, HEADS * HEAD_WIDTH), x.format)
    builder.run(Write(heads_of(rows, 0, HEADS, HEAD_WIDTH).squeeze(0).permute([1, 0, 2]), fit(users)))
    builder.launches.append(joined_arrays(name, route, x.mesh_spec.owners, rows, builder.results[0]))
    return collective(
        name,
        [x],
        [plan.output],
        builder.launches,
        plan=plan,
        link_bytes=gather_link_bytes(x.spec.replace(shape=rows.shape, memory_config=MemoryConfig()), route),
        topologies=[topology_after(x.topology, route, len(x.shape), None)],
        hazards=hazards,
        overhung=[0],
        **through_buffer(x, buffer_tensor, multi_device_global_semaphore, route),
    )
