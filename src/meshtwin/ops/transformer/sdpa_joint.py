"""Attention over two sequences as one, such as a diffusion model's image and its prompt."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from meshtwin.backends.attention import AttentionOperands
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.protocol import every
from meshtwin.ops._define.builder import Builder, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import HIDDEN, Attention
from meshtwin.ops.transformer.programs.spans import of_prefill
from meshtwin.ops.transformer.rules.sdpa_joint import joined
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.ops.transformer.sdpa_common import Settings, buffers, tasks_of
from meshtwin.ops.transformer.sdpa_kernel import Attend
from meshtwin.ops.transformer.sdpa_prefill import check_exact
from meshtwin.ops.transformer.sdpa_tasks import finishing
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, constant, less, select
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Refusal, SDPAProgramConfig, Topic, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import tiles

_FIRST, _SECOND = (Like((1, 2, rows, 32), -1, 1, DataType.BFLOAT16) for rows in (40, 9))
_CONFIG = SDPAProgramConfig(compute_with_storage_grid_size=(2, 2), q_chunk_size=32, k_chunk_size=32)


def _ideal(*tensors: torch.Tensor, scale: float | None = None, **_: Any) -> list[torch.Tensor]:
    q, k, v = (torch.cat(tensors[n::3], 2) for n in range(3))
    return list(ideals.prefill(q, k, v, is_causal=False, scale=scale).tensor_split([tensors[0].shape[2]], 2))


@op(
    example(*[_FIRST] * 3, *[_SECOND] * 3, joint_strategy="rear", program_config=_CONFIG),
    ideal=_ideal,
    error=ideals.ERROR,
    verified="attention_more",
    within="transformer",
    returns=tuple[Operand, Operand],
    guesses=["what `scaled_dot_product_attention` warns for"],
)
def joint_scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    joint_tensor_q: Operand,
    joint_tensor_k: Operand,
    joint_tensor_v: Operand,
    *,
    joint_strategy: str,
    program_config: SDPAProgramConfig,
    scale: Any = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Attention without a mask over two sequences of [users, heads, rows, width], one after the other. It returns the
    rows of each, and stores scores and sums as bfloat16. `joint_strategy` must be "rear", and `scale` exactly a
    float32."""
    first, second = (input_tensor_q, input_tensor_k, input_tensor_v), (joint_tensor_q, joint_tensor_k, joint_tensor_v)
    if joint_strategy != "rear":
        raise Refusal(f"joint_strategy is {joint_strategy!r}; use 'rear'")
    if scale is not None:
        check_exact(scale)
    given = Settings(first, scale, None, program_config, compute_kernel_config)
    problem, start = joined(first, second, given.config, given.machine)
    reads, specs = [*first, *second], [x[0].spec.replace(memory_config=DRAM_MEMORY_CONFIG) for x in (first, second)]
    builder = Builder.of(reads, *specs)
    _launch(builder, problem, replace(given.arithmetic(decode=False), bfloat16_sums=True), start)
    given.t.recorded_on_wormhole(Topic.RING_ATTENTION)
    needs = buffers(problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size")
    name = "joint_scaled_dot_product_attention"
    return call_of(name, reads, specs, builder.launches, t=given.t, buffers=needs, returned=tuple)


def _launch(builder: Builder, problem: Prefill, how: Attention, start: int) -> None:
    """The second sequence's keys begin a chunk of their own, at `start`. One row of tiles masks the gap for all."""
    (users, heads, rows, _), keys, given = problem.q.shape, problem.k.shape[2], builder.inputs
    own_rows, own_keys = given[0].shape[2], given[1].shape[2]

    def one_after_the_other(number: int, shape: tuple[int, ...], at: int) -> Stored:
        first, second, whole = given[number], given[number + 3], builder.scratch(shape, given[number].array.format)
        parts = (
            (0, first),
            (first.shape[2], constant(0).expand((users, heads, at - first.shape[2], shape[3]))),
            (at, second),
        )
        builder.run(*(Write(whole.window(2, row, x.shape[2]), x) for row, x in parts if x.shape[2]))
        return whole

    q = one_after_the_other(0, problem.q.shape, own_rows)
    k, v = (one_after_the_other(number, problem.k.shape, start) for number in (1, 2))
    spans, mask = builder.scratch((tiles(rows), PANEL)), None
    builder.run(Write(spans, of_prefill(problem, spans, constant(0))))
    if own_keys < start:
        mask = builder.scratch((PANEL, keys), Format.BF16)
        column = mask.position(1)
        builder.run(Write(mask, select(less(column, start) & ~less(column, own_keys), HIDDEN, 0)))
    user, head, tile = np.indices((users, heads, tiles(rows)), sparse=True)
    tasks = tasks_of(user=user, head=head, span=tile, q_row=(user * heads + head) * rows + tile * PANEL)
    operands = AttentionOperands(*(x and ref(x) for x in (q, k, v, mask, spans, None)))
    out = builder.scratch(q.shape, q.array.format)
    finish, chunk = finishing(how, problem, False, None), problem.chunk_tiles[1]
    builder.launches.append(
        Attend(how, operands, ref(out), tasks, PANEL, (heads, keys, 1), chunk, finish, every(len(tasks)), None)
    )
    places = zip(builder.results, (0, own_rows), strict=True)
    builder.run(*(Write(place, out.window(2, row, place.shape[2])) for place, row in places if place.shape[2]))
