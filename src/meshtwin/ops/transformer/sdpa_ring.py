"""Causal attention whose rows are shared out over a ring of devices, each of which has all of Q, K and V."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define.builder import Builder, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.transformer import sdpa_ideals as ideals
from meshtwin.ops.transformer.programs.attention import Attention
from meshtwin.ops.transformer.programs.spans import of_prefill
from meshtwin.ops.transformer.rules import costs
from meshtwin.ops.transformer.rules.sdpa_common import cores_of
from meshtwin.ops.transformer.rules.sdpa_ring import RingPrefill
from meshtwin.ops.transformer.sdpa_common import Settings, buffers, missing_pages
from meshtwin.ops.transformer.sdpa_tasks import attend
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, Value, constant, indexed, less, select
from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles
from meshtwin.runtime.calls import Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.launches import Listed
from meshtwin.runtime.operands import Operand, present, spec_of
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    MemoryConfig,
    MeshShape,
    Refusal,
    SDPAProgramConfig,
    Topic,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.value import integer


def _ideal(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    ring_size: int,
    ring_id: int | None = None,
    *,
    scale: float | None = None,
    page_table: torch.Tensor | None = None,
    chunk_start_idx: int | None = None,
    mesh_shape: MeshShape | None = None,
) -> torch.Tensor:
    """Of all the devices' parts. A device's rows depend on its place in the mesh."""
    rows, columns = mesh_shape or (1, len(q))
    results = []
    for device, own in enumerate(zip(q, k, v, strict=True)):
        place = divmod(device, columns)[rows != ring_size] if ring_id is None else ring_id
        table = None if page_table is None else page_table[device]
        results.append(ideals.ring_distributed(*own, ring_size, place, table, chunk_start_idx, scale))
    return torch.stack(results)


_Q, _KV, _PAGES = (
    Like(shape, -1, 1, DataType.BFLOAT16) for shape in ((1, 2, 256, 32), (1, 1, 256, 32), (4, 1, 64, 32))
)


@op(
    example(_Q, _KV, _KV, 4),
    example(_Q, _PAGES, _PAGES, 2, 1, page_table=indices(1, 5, below=3), chunk_start_idx=64),
    ideal=_ideal,
    error=ideals.ERROR,
    verified="galaxy_chip, galaxy_line",
    within="transformer",
    across_devices=True,
    guesses=["what `scaled_dot_product_attention` warns for"],
)
def ring_distributed_scaled_dot_product_attention(
    input_tensor_q: Operand,
    input_tensor_k: Operand,
    input_tensor_v: Operand,
    ring_size: int,
    ring_id: int | None = None,
    *,
    scale: float | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: SDPAProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    page_table: Operand | None = None,
    chunk_start_idx: int | None = None,
) -> Call:
    """Causal attention for one device's share of a prompt's rows. No data moves between chips. It stores scores and
    sums as bfloat16, so its bits are not those of `scaled_dot_product_attention`.

    Args:
        input_tensor_q: Tiles of [users, heads, rows, width] in DRAM. The rows are cut into 2 * `ring_size` parts.
        input_tensor_k: [users, KV heads, rows, width] in Q's dtype, or with `page_table`, a paged cache.
        input_tensor_v: In the shape of K.
        ring_size: How many devices share the rows; an even number.
        ring_id: The device's number r; by default its index along the first mesh axis of that length.
        page_table: Int32 rows of [users, pages of each].
        chunk_start_idx: With `page_table`, the position of Q's first row.

    Returns:
        The rows of part r, and then those of part 2 * `ring_size` - 1 - r.

    Example:
        >>> on = {"dtype": ttnn.bfloat16, "layout": ttnn.TILE_LAYOUT, "device": mesh}
        >>> q, k, v = (ttnn.from_torch(torch.randn(1, 1, 512, 32), **on) for _ in "qkv")
        >>> list(ttnn.transformer.ring_distributed_scaled_dot_product_attention(q, k, v, ring_size=8).shape)
        [1, 1, 64, 32]
    """
    q, k, v = tensors = input_tensor_q, input_tensor_k, input_tensor_v
    given = Settings(tensors, scale, None, program_config, compute_kernel_config)
    if (page_table is None) != (chunk_start_idx is None):
        raise Refusal("a paged cache needs both page_table and chunk_start_idx; give both, or neither")
    specs, size = (q.spec, k.spec, v.spec, None, spec_of(page_table)), integer("ring_size", ring_size)
    problem = RingPrefill(*specs, True, 0, given.config, True, given.machine, ring_size=size)
    start = 0 if chunk_start_idx is None else integer("chunk_start_idx", chunk_start_idx)
    if page_table is not None:
        problem.check_start(start)
    places = problem.places(None if ring_id is None else integer("ring_id", ring_id), q.mesh_spec.shape)
    spec = q.spec.replace(shape=problem.result_shape, memory_config=memory_config or DRAM_MEMORY_CONFIG)
    builder = Builder.of(reads := present(q, k, v, page_table), spec)
    _launch(builder, problem, replace(given.arithmetic(decode=False), bfloat16_sums=True), places, start)
    given.t.recorded_on_wormhole(Topic.RING_ATTENTION)
    chunks = q.shape[0] * q.shape[1] * spec.shape[2] // problem.chunk_sizes[0]
    return call_of(
        "ring_distributed_scaled_dot_product_attention",
        reads,
        [spec],
        builder.launches,
        t=given.t,
        facts=Facts(min(chunks, cores_of(given.config, given.machine)), config=given.config),
        cost=partial(_cost, problem, start),
        buffers=buffers(problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size"),
    )


def _cost(problem: RingPrefill, start: int, work: Work) -> Cycles:
    """The two parts give every device an equal share of the whole prompt's work."""
    return (costs.prefill(problem, start, work) * (1 / problem.ring_size)).doubted("ring attention was not measured")


def _launch(builder: Builder, problem: RingPrefill, how: Attention, places: tuple[int, ...], start: int) -> None:
    """Each device copies its two parts of Q together, and its spans say where in the prompt they stand."""
    part, shape, table = problem.part_rows, problem.result_shape, builder.inputs[3] if problem.table else None
    first_row = builder.scratch([1])
    builder.launches.append(Listed(ref(first_row), [[each * part] for each in range(problem.ring_size)], places))

    def skipped(row: Value) -> Value:
        """The rows of Q that lie before a row of the result, and are other devices'."""
        first = first_row.view((1,), lambda _: (ZERO,))
        return select(less(row, part), first, problem.q.shape[2] - 2 * part - first)

    q, spans = builder.scratch(shape, builder.inputs[0].array.format), builder.scratch((tiles(2 * part), PANEL))
    own = indexed(builder.inputs[0].window(2, 0, 2 * part), skipped(q.position(2)))
    keys = start + problem.q.shape[2]
    builder.run(
        Write(q, own),
        Write(spans, of_prefill(problem, spans, skipped(spans.position(0) * PANEL) + start)),
        findings=[] if table is None else [missing_pages(problem.k, table, constant(0), constant(keys - 1))],
    )
    attend(builder, problem, how, q, spans, table)
