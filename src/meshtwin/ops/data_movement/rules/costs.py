"""How long it takes to move values on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

from meshtwin.rules.costs import ROUGH, Pages, Work
from meshtwin.rules.cycles import Cycles, in_math, loosely, on_noc
from meshtwin.spec import TILE_SIZE
from meshtwin.spec.dtypes import ceil_div


class _Moves(Enum):
    TILES = auto()
    ROWS = auto()
    ELEMENTS = auto()


def whole_tiles(work: Work) -> Cycles:
    """A slice, a concat, a copy, and any move that has no rule of its own."""
    return _movement(work, _Moves.TILES)


def reshape(work: Work) -> Cycles:
    return _movement(work, _Moves.ROWS, retiles=True).doubted(ROUGH)


def permutation(order: Sequence[int], work: Work) -> Cycles:
    last = len(order) - 1
    if sorted(order[-2:]) == [last - 1, last]:
        return whole_tiles(work)
    return _movement(work, _Moves.ROWS if order[-1] == last else _Moves.ELEMENTS)


def _movement(work: Work, moves: _Moves, retiles: bool = False) -> Cycles:
    a, out, rates = work.inputs[0], work.output, work.machine.chip.rates
    cores, elements = work.cores_on(max(a.count, out.count)), math.prod(a.spec.shape)
    share = ceil_div(max(a.tiles, out.tiles), cores)
    if moves is _Moves.ELEMENTS:
        computing = ceil_div(elements, cores) * rates.element + a.is_tiled * share * rates.retile
    elif moves is _Moves.ROWS:
        rows = ceil_div(elements, 16 * cores) * rates.row
        computing = a.is_tiled * (rows + retiles * ceil_div(out.tiles, cores) * rates.retile)
    else:
        computing = a.is_tiled * share * rates.copy_tile
    reads = [(each, each.count) for each in work.inputs] if work.op == "concat" else [(a, a.count)]
    if work.op in ("slice", "mesh_partition"):
        reads = [(a, min(a.count, out.count))]
    return work.stream(cores, computing, 1 if a.is_tiled else TILE_SIZE, reads)


def to_other_memory(work: Work) -> Cycles:
    a, out, rates = work.inputs[0], work.output, work.machine.chip.rates
    if a.shards and out.shards:
        moving = max(a.count * a.page_bytes / rates.port, a.count * rates.issue) / min(a.shards, out.shards)
        return rates.start + on_noc(rates.l1_wait + moving)
    if not (cores := a.shards or out.shards):
        return whole_tiles(work)
    interleaved: Pages = out if a.shards else a
    chip = interleaved.written(out.count) if a.shards else interleaved.read(a.count)
    grid = work.machine.grid
    crowding = 1 if interleaved.in_dram else grid.y / ceil_div(cores, grid.x)
    converting = (a.spec.dtype is not out.spec.dtype) * a.tiles / cores * rates.copy_tile
    moving_one = interleaved.by_one_core(ceil_div(interleaved.count, cores))
    return rates.start_move + loosely(moving_one, in_math(converting), crowding * chip)


def to_other_layout(work: Work) -> Cycles:
    a = work.inputs[0]
    tiled = a if a.is_tiled else work.output
    cores = work.cores_on(tiled.strips)
    copying = ceil_div(tiled.strips, cores) * tiled.width * work.machine.chip.rates.copy_tile
    return work.stream(cores, copying, 1 if a.is_tiled else TILE_SIZE)
