"""Attention within windows, such as the images that a vision model packs into one sequence."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from meshtwin.backends.formats import PANEL, Format
from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops.transformer.programs.attention import HIDDEN, Attention
from meshtwin.ops.transformer.programs.heads import first_integer
from meshtwin.ops.transformer.programs.spans import of_windows, window_around
from meshtwin.ops.transformer.rules.sdpa_windows import Windowed
from meshtwin.ops.transformer.sdpa_common import Settings, buffers
from meshtwin.ops.transformer.sdpa_tasks import attend
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import upright
from meshtwin.programs.values import ZERO, Stored, Value, constant, equal, indexed, keep, less, select, smaller, within
from meshtwin.runtime.calls import Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, present, spec_of
from meshtwin.spec import TILE_SIZE, HazardWarning, MemoryConfig, TensorSpec, Topic, UnverifiedWarning
from meshtwin.spec.dtypes import tiles

_OP = "scaled_dot_product_attention"
_MASK_VALUES = 16 << 20  # of one band of rows. A whole mask would grow with the square of the sequence


def windowed(
    given: Settings,
    causal: bool,
    memory: MemoryConfig | None,
    joins_heads: bool,
    bounds: Operand,
    offset: int,
    offsets: Operand | None,
) -> Call:
    specs = given.q.spec, given.k.spec, given.v.spec, None, None
    options = False, given.window, given.config, given.t.fp32_dest, given.machine
    problem = Windowed(*specs, *options, spec_of(given.sink), hides_later_keys=causal)
    problem.check(bounds, offset, offsets)
    given.t.recorded_on_wormhole(Topic.PACKED_SEQUENCES)
    reads, spec = present(given.q, given.k, given.v, bounds, offsets), problem.result(memory, joins_heads)
    builder = _launches(problem, tuple(each.spec for each in reads), spec, given.arithmetic(decode=False))
    needs = buffers(problem.circular_buffers(), given.machine, "Use a smaller q_chunk_size or k_chunk_size")
    launches, facts = builder.given([] if offsets else [offset]), Facts(problem.cores, config=given.config)
    return call_of(_OP, reads, [spec], launches, t=given.t, facts=facts, buffers=needs)


@lru_cache(maxsize=256)
def _launches(problem: Windowed, reads: Sequence[TensorSpec], result: TensorSpec, how: Attention) -> Builder:
    builder, rows, keys = Builder(reads, [result], how.chip), problem.q.shape[2], problem.k.shape[2]
    q, _, _, bounds, *offsets = builder.inputs
    asked = first_integer(offsets[0] if offsets else builder.listed(1))
    is_valid = within(asked, problem.last_offset + 1) & equal(asked & TILE_SIZE - 1, 0)
    offset = keep(asked & is_valid)
    position = constant(0).expand((1, rows)).position(1) + offset
    low, high = map(keep, window_around(bounds, position))
    is_outside = less(position, low) | ~less(position, high)
    bad_offset = problem.bad_offset("windowed_q_token_offset_tensor", "{value}") + ". The chip does not check that"
    findings = [
        Finding(~is_valid, asked, bad_offset, HazardWarning),
        _descending(bounds),
        Finding(is_outside, position, "row {value}, which no window holds", UnverifiedWarning, _OP),
    ]
    spans, step = builder.scratch((tiles(rows), PANEL)), min(max(_MASK_VALUES // keys // PANEL, 1) * PANEL, rows)
    builder.run(Write(spans, of_windows(problem, spans, bounds, offset)), findings=findings)
    mask = builder.scratch((1, 1, step, keys), Format.BF16)
    end = select(is_outside, low, smaller(high, position + 1) if problem.hides_later_keys else high)
    for start in range(0, rows, step):
        band, column = range(start, min(start + step, rows)), mask.position(-1)
        first, last = (upright(keep(each.window(1, start, step))) for each in (low, end))
        builder.run(Write(mask, select(less(column, first) | ~less(column, last), HIDDEN, 0)))
        attend(builder, problem, how, q, spans, None, mask, band=band)
    return builder


def _descending(bounds: Stored) -> Finding:
    row: Value = bounds.reshape((1, bounds.shape[0]))
    before = indexed(row.view((1, 1), lambda _: (ZERO, ZERO)), 0, row.position(1) - 1)
    message = (
        "cu_window_seqlens[{column}] is {value}, which is below the entry before it or 0, so the chip hides the wrong "
        "keys; give the running sums of the windows' lengths"
    )
    return Finding(less(row, before & less(0, row.position(1))), row, message, HazardWarning)
