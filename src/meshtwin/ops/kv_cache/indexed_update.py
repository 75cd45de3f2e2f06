"""Writing rows into paged caches at physical places, without a page table."""

from __future__ import annotations

import torch

from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, Rows, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import upright
from meshtwin.programs.values import (
    NOWHERE,
    ZERO,
    Stored,
    Value,
    divided,
    equal,
    fold,
    indexed,
    keep,
    less,
    select,
    within,
)
from meshtwin.rules.operands import check_form, check_interleaved, check_tiles
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal

_MOST_ROWS = 256
_BF16 = (DataType.BFLOAT16,)
_PAIR = Like((3, 2, 32, 64), dtype=DataType.BFLOAT16), Like((1, 2, 5, 64), dtype=DataType.BFLOAT16)


def _updated(cache: torch.Tensor, x: torch.Tensor, places: torch.Tensor) -> Rows:
    pages, heads, height, width = cache.shape
    last = {at: row for row, at in enumerate(places[0, : x.shape[2]].long().tolist()) if 0 <= at < pages * height}
    rows = [(at // height * heads + head) * height + at % height for head in range(heads) for at in last]
    return Rows(cache, torch.tensor(rows, dtype=torch.int64), x[0, :, list(last.values())].reshape(-1, width))


@op(
    example(*_PAIR, *_PAIR, indices(1, 8, below=100)),
    ideal=lambda k_cache, k, v_cache, v, places: [_updated(k_cache, k, places), _updated(v_cache, v, places)],
    verified="model_heads",
    within="experimental",
    returns=tuple[Operand, Operand],
)
def indexed_fused_update_cache(
    cache_tensor1: Operand,
    input_tensor1: Operand,
    cache_tensor2: Operand,
    input_tensor2: Operand,
    physical_update_idxs_tensor: Operand,
) -> Call:
    """Copies the rows of two [1, H, N, D] into two [pages, H, rows, D], in place. Each index counts rows through all
    pages, and one outside them is skipped."""
    caches, inputs, places = (cache_tensor1, cache_tensor2), (input_tensor1, input_tensor2), physical_update_idxs_tensor
    _check(caches, inputs, places)
    reads, specs = [*caches, *inputs, places], [each.spec for each in caches]
    builder = Builder.of(reads, *specs)
    builder.run(
        Write(starts := builder.scratch((1, inputs[0].shape[2])), _starts(builder.inputs[4], caches[0], starts))
    )
    for cache, before, x in zip(builder.results, builder.inputs, builder.inputs[2:], strict=False):
        rows = x.permute([2, 1, 0, 3])
        first = cache.view(rows.shape, lambda i: (ZERO, i[1], ZERO, i[3]))
        builder.run(Write(indexed(first, upright(starts, 4)), rows), edits={cache: before})
    return call_of(
        "indexed_fused_update_cache",
        reads,
        specs,
        builder.launches,
        caches,
        topologies=[propagate(cache.topology, x.topology) for cache, x in zip(caches, inputs, strict=True)],
        apart=[caches, *((cache, x) for cache in caches for x in inputs)],
        returned=tuple,
        edits=True,
    )


def _starts(places: Stored, cache: Operand, starts: Stored) -> Value:
    """For each input row, the cache's row in its first head, or NOWHERE. Of writes to one row, the last stays."""
    (pages, heads, height, _), at, number = cache.shape, places.resized(starts.shape[1]), starts.position(1)

    def later(found: Value, turn: Affine) -> Value:
        return found | equal(at, at.window(1, turn)) & less(number, number.window(1, turn))

    is_written = within(at, pages * height) & ~keep(fold(at.shape[1], 0, at.shape, later))
    page, row = divided(at & is_written, height, pages * height)
    return select(is_written, page * (heads * height) + row, NOWHERE)


def _check(caches: tuple[Operand, Operand], inputs: tuple[Operand, Operand], places: Operand) -> None:
    check_tiles(caches[0], "pages, H, rows, D", _BF16)
    _, heads, height, width = caches[0].shape
    check_tiles(inputs[0], f"1, {heads}, N, {width}", _BF16)
    for first, second in caches, inputs:
        check_tiles(second, ", ".join(map(str, first.shape)), _BF16)
    check_form(places, "1, N", [DataType.INT32], Layout.ROW_MAJOR)
    for each in (*caches, *inputs, places):
        check_interleaved(each)
    if height % TILE_SIZE or width % TILE_SIZE:
        raise Refusal(f"cache_tensor1 is {list(caches[0].shape)}; make its pages whole tiles")
    if not inputs[0].shape[2] <= places.shape[1] <= _MOST_ROWS:
        raise Refusal(
            f"{places.name} has {places.shape[1]} entries, for {inputs[0].shape[2]} rows; give one for each row, and "
            f"at most {_MOST_ROWS}"
        )
