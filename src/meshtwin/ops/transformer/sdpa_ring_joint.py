"""Joint attention for a diffusion model whose image is split over a line of devices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from meshtwin.backends.attention import AttentionOperands
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.protocol import every
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops._define.declaration import ItsMesh, Like, Semaphores, example, op
from meshtwin.ops.ccl.call import COUNTERS, check_everywhere, copying, route_of
from meshtwin.ops.ccl.neighbours import from_line
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import Attention
from meshtwin.ops.transformer.programs.spans import of_prefill
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.ops.transformer.rules.sdpa_ring_joint import as_one, check_cores
from meshtwin.ops.transformer.sdpa_common import Settings, buffers, tasks_of
from meshtwin.ops.transformer.sdpa_kernel import Attend
from meshtwin.ops.transformer.sdpa_tasks import finishing
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, constant
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Mesh, Operand, Semaphore, present
from meshtwin.spec import (
    CoreCoord,
    DataType,
    Refusal,
    SDPAProgramConfig,
    SubDeviceId,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord
from meshtwin.spec.dtypes import tiles, whole_tiles

_NAME = "ring_joint_scaled_dot_product_attention"
_ORDER = "any input, whose keys are taken in their own order, and not as they reach each device"
_OWN, _JOINT, _GATHERED = (Like((1, 2, rows, 32), -1, 1, DataType.BFLOAT16) for rows in (32, 9, 128))


def _ideal(*tensors: torch.Tensor, logical_n: int, scale: float | None = None, **_: Any) -> list[torch.Tensor]:
    q, *gathered = tensors[:3]
    joint = tensors[3:] or [q[..., :0, :]] * 3
    first = [q, *(torch.cat([*x], 2)[:, :, :logical_n].expand(len(q), -1, -1, -1, -1) for x in gathered)]
    whole = [torch.cat(pair, 3).flatten(0, 1) for pair in zip(first, joint, strict=True)]
    out = ideals.prefill(whole[0], whole[1], whole[2], is_causal=False, scale=scale).unflatten(0, q.shape[:2])
    return [*out.tensor_split([q.shape[3]], 3), out.new_zeros(*q.shape[:3], 2 * whole_tiles(out.shape[3]), 1)]


@op(
    example(
        *[_OWN] * 3,
        *[_JOINT] * 3,
        persistent_output_buffer_k=_GATHERED,
        persistent_output_buffer_v=_GATHERED,
        joint_strategy="rear",
        logical_n=100,
        program_config=SDPAProgramConfig(compute_with_storage_grid_size=(2, 2), q_chunk_size=32, k_chunk_size=64),
        dim=2,
        multi_device_global_semaphore=Semaphores(2),
        num_links=1,
        cluster_axis=1,
        mesh_device=ItsMesh(),
        topology=Topology.Linear,
        ccl_core_grid_offset=CoreCoord(0, 2),
    ),
    ideal=_ideal,
    error=ideals.ERROR,
    verified=None,
    within="transformer",
    across_devices=True,
    returns=tuple[Operand, Operand, Operand],
    guesses=["any input"],
)
def ring_joint_scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    joint_tensor_q: Operand | None = None,
    joint_tensor_k: Operand | None = None,
    joint_tensor_v: Operand | None = None,
    *,
    persistent_output_buffer_k: Operand,
    persistent_output_buffer_v: Operand,
    joint_strategy: str,
    logical_n: int | Operand,
    logical_l: int | Operand = 0,
    program_config: SDPAProgramConfig,
    scale: float | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    dim: int,
    multi_device_global_semaphore: Sequence[Semaphore],
    num_links: int,
    cluster_axis: int,
    mesh_device: Mesh,
    topology: Topology,
    subdevice_id: SubDeviceId | None = None,
    ccl_core_grid_offset: CoreCoord | Sequence[int],
    use_column_major_ccl: bool = False,
    is_causal: bool = False,
    is_balanced: bool = False,
    is_cross: bool = False,
    kv_cache_batch_idx: int | None = None,
    kv_actual_isl: int | None = None,
    attention_sink: Operand | None = None,
    sliding_window_size: int | None = None,
    circular_kv_cache: bool = False,
    persistent_output_buffer_joint_k: Operand | None = None,
    persistent_output_buffer_joint_v: Operand | None = None,
    slot_id: Operand | None = None,
    kv_actual_isl_tensor: Operand | None = None,
    kv_cache_num_layers: int | None = None,
    kv_cache_layer_idx: int | None = None,
    kv_valid_end_tensor: Operand | None = None,
) -> Call:
    """`joint_scaled_dot_product_attention`, where the first sequence's rows are split along `cluster_axis`, and only
    its first `logical_n` keys count. It returns the rows of each sequence in bfloat16, and a scratch tensor, which
    holds zeros here. The persistent buffers are checked but not written, and the search for races does not follow its
    semaphores. Lengths in tensors, a split joint sequence and the keywords from `is_causal` on are not implemented."""
    arguments.not_implemented(
        is_causal=is_causal,
        is_balanced=is_balanced,
        is_cross=is_cross,
        kv_cache_batch_idx=kv_cache_batch_idx,
        kv_actual_isl=kv_actual_isl,
        attention_sink=attention_sink,
        sliding_window_size=sliding_window_size,
        circular_kv_cache=circular_kv_cache,
        persistent_output_buffer_joint_k=persistent_output_buffer_joint_k,
        persistent_output_buffer_joint_v=persistent_output_buffer_joint_v,
        slot_id=slot_id,
        kv_actual_isl_tensor=kv_actual_isl_tensor,
        kv_cache_num_layers=kv_cache_num_layers,
        kv_cache_layer_idx=kv_cache_layer_idx,
        kv_valid_end_tensor=kv_valid_end_tensor,
    )
    if isinstance(logical_n, Operand) or isinstance(logical_l, Operand):
        raise NotImplementedError("a tensor as logical_n or logical_l is not implemented; give an integer")
    q, k, _ = own = input_tensor_q, input_tensor_k, input_tensor_v
    joint = present(joint_tensor_q, joint_tensor_k, joint_tensor_v)
    gathered = persistent_output_buffer_k, persistent_output_buffer_v
    if joint_strategy != "rear":
        raise Refusal(f"joint_strategy is {joint_strategy!r}; use 'rear'")
    if dim not in (2, -2):
        raise Refusal(f"dim is {dim}, but the keys are gathered along their rows; use 2")
    if not multi_device_global_semaphore:
        raise Refusal(f"{COUNTERS} is empty; give 2 semaphores")
    route = route_of(q, CclArgs(cluster_axis, topology, num_links), mesh_device)
    if topology is Topology.Ring and route.size > 2 and not route.ring:
        raise Refusal(f"topology is Ring, but no link joins the ends of axis {route.axis}; use Topology.Linear")
    check_everywhere(q, reads := [*own, *joint, *gathered])
    queries, keys = as_one(own, joint, gathered, route.size, logical_n)
    users, heads, rows, width = q.shape
    if logical_l > (joint_rows := queries.shape[2] - rows):
        raise NotImplementedError(
            f"logical_l is {logical_l}, and each device has {joint_rows} joint rows; a split joint sequence is not "
            "implemented, so gather it first"
        )
    given = Settings(own, scale, None, program_config, compute_kernel_config)
    offset = core_coord("ccl_core_grid_offset", ccl_core_grid_offset)
    check_cores(program_config, offset, use_column_major_ccl, given.machine)
    problem = Prefill(queries, keys, keys, None, None, False, 0, given.config, given.t.fp32_dest, given.machine)
    sizes = (rows, width), (joint_rows, width), (2 * whole_tiles(rows + joint_rows), 1)
    specs = [q.spec.replace(shape=[users, heads, *size], dtype=DataType.BFLOAT16) for size in sizes]

    builder = Builder.of(reads, *specs)
    inputs, second = builder.inputs, builder.inputs[3:6] if joint else []
    parts = [inputs[:1], *(from_line(builder, _NAME, x, route.lines, q) for x in inputs[1:3])]
    operands = [
        _joined(builder, each, length, second[number : number + 1])
        for number, (each, length) in enumerate(zip(parts, (rows, logical_n, logical_n), strict=True))
    ]
    out = _attended(builder, problem, given.arithmetic(decode=False), operands)
    values = out.window(2, 0, rows), out.window(2, rows, joint_rows), constant(0).expand(specs[2].shape)
    builder.run(*(Write(to, x) for to, x in zip(builder.results, values, strict=True) if to.shape[2]))
    given.t.guess(_ORDER)
    needs = buffers(problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size")
    sent = 2 * gather_link_bytes(k.spec, route)
    return copying(_NAME, reads, specs, builder, route, sent, t=given.t, buffers=needs, returned=tuple)


def _joined(builder: Builder, parts: Sequence[Stored], length: int, joint: Sequence[Stored]) -> Stored:
    """The first `length` rows of `parts`, and then those of `joint`."""
    users, heads, rows, width = parts[0].shape
    starts = range(0, length, rows)
    pieces: dict[int, Value] = {at: parts[at // rows].window(2, 0, min(rows, length - at)) for at in starts}
    if joint and joint[0].shape[2]:
        pieces[length] = joint[0]
    whole = builder.scratch((users, heads, sum(x.shape[2] for x in pieces.values()), width), parts[0].array.format)
    builder.run(*(Write(whole.window(2, at, x.shape[2]), x) for at, x in pieces.items()))
    return whole


def _attended(builder: Builder, problem: Prefill, how: Attention, operands: Sequence[Stored]) -> Stored:
    users, heads, rows, _ = shape = problem.q.shape
    spans, out = builder.scratch((tiles(rows), PANEL)), builder.scratch(shape, Format.BF16)
    builder.run(Write(spans, of_prefill(problem, spans, constant(0))))
    user, head, tile = np.indices((users, heads, tiles(rows)), sparse=True)
    tasks = tasks_of(user=user, head=head, span=tile, q_row=(user * heads + head) * rows + tile * PANEL)
    arrays = AttentionOperands(*(x and ref(x) for x in (*operands, None, spans, None)))
    finish = finishing(how, replace(problem, q=problem.q.replace(dtype=DataType.BFLOAT16)), False, None)
    pages, chunk = (heads, problem.k.shape[2], 1), problem.chunk_tiles[1]
    builder.launches.append(Attend(how, arrays, ref(out), tasks, PANEL, pages, chunk, finish, every(len(tasks)), None))
    return out
