"""The tasks of attention over many rows, and the program that makes its result."""

from __future__ import annotations

import numpy as np

from meshtwin.backends.attention import AttentionOperands
from meshtwin.backends.formats import PANEL, format_of
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import every
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.transformer.programs.attention import Attention
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.ops.transformer.sdpa_common import (
    sink_by_table,
    states_by_table,
    tasks_of,
    widened_values,
)
from meshtwin.ops.transformer.sdpa_kernel import Attend
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.spec.dtypes import tiles


def attend(
    builder: Builder,
    problem: Prefill,
    how: Attention,
    q: Stored,
    spans: Stored,
    table: Stored | None,
    mask: Stored | None = None,
    sink: Stored | None = None,
    band: range | None = None,
) -> None:
    """A task for each user, head and row of tiles of `q`, in that order. K and V are the builder's inputs 1 and 2.

    With a `band` that starts a tile, it takes only those rows, and the mask starts with the first of them.
    """
    (users, heads, rows, _), (_, kv_heads, page_rows, _), (result,) = q.shape, problem.k.shape, builder.results
    band = band or range(rows)
    user, head, tile = np.indices((users, heads, tiles(len(band))), sparse=True)
    count, each = mask.shape[:2] if mask else (1, 1)
    tasks = tasks_of(
        user=user,
        head=head // (heads // kv_heads),
        span=band.start // PANEL + tile,
        q_row=(user * heads + head) * rows + band.start + tile * PANEL,
        mask_row=(user % count * each + head % each) * rows + tile * PANEL,
    )
    operands = AttentionOperands(
        *(each and ref(each) for each in (q, builder.inputs[1], widened_values(builder), mask, spans, table))
    )
    pages, joins_heads = (kv_heads, page_rows, table.shape[1] if table else 1), result.shape != problem.result_shape
    finish = finishing(how, problem, joins_heads, sink and sink_by_table(sink, len(tasks)), band)
    out, chunk = ref(result), problem.chunk_tiles[1]
    builder.launches.append(
        Attend(how, operands, out, tasks, PANEL, pages, chunk, finish, every(len(tasks)), ref(sink) if sink else None)
    )


def finishing(
    how: Attention, problem: Prefill, joins_heads: bool, sink: Stored | None, band: range | None = None
) -> Program:
    """From the states to the result, or a band of it. A head's last task may have fewer rows than the others."""
    users, heads, rows, width = shape = problem.result_shape
    format, scores = format_of(problem.q.dtype), sink and sink.split(2, 1, 1)
    place: Value = Stored(Array(shape, format, 1))
    if joins_heads:
        joined = Stored(Array((users, rows, heads * width), format, 1))
        place = joined.view(shape, lambda i: (i[0], i[2], i[1].times(width).plus(i[3])))
    start, rows = (band.start, len(band)) if band else (0, rows)
    count, writes = tiles(rows), []
    for first, tasks, height in ((0, rows // PANEL, PANEL), (rows // PANEL, 1, rows % PANEL)):
        if tasks and height:
            state = states_by_table(
                (users, heads, tasks, height, width),
                problem.q.shape[-1],
                lambda i, first=first: i[0].times(heads).plus(i[1]).times(count).plus(i[2]).plus(first),  # type: ignore[misc]
            )
            part = place.window(2, start + first * PANEL, tasks * height).split(2, tasks, height)
            writes.append(Write(part, pack(how.result(state, scores), format)))
    return lower(writes, 2 + bool(sink), how.chip)
