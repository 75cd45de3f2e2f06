"""How long attention, heads and rotary embeddings take on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.ops.transformer.rules.sdpa_common import cores_of
from meshtwin.ops.transformer.rules.sdpa_decode import Decode
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import NO_TIME, Cycles, in_math, loosely, on_noc
from meshtwin.spec import TILE_SIZE, Arch
from meshtwin.spec.dtypes import ceil_div, tiles

_LONG_CAUSAL = "long causal attention on Blackhole comes out 1.4 to 1.7 times too slow"
_LONG_CACHE = "with 64k tokens in the cache, a token took up to twice its estimate"
_NO_POSITIONS = "attention's positions were not known, and were taken to be {}"
_OTHER_ROTARY = "only Llama's rotary embedding was measured"
_LATENT = "latent attention has no measurement"
_MOST_CORES_A_HEAD, _LONG = 16, 16384 // TILE_SIZE


def prefill(problem: Prefill, start: int, work: Work) -> Cycles:
    """`start` is the position of a chunk of the prompt, unless a tensor holds that."""
    (q, k, v, *more), rates, (h, w) = work.inputs, work.machine.chip.rates, problem.chunk_tiles
    before, grid = tiles(max(work.positions, default=start)), cores_of(problem.config, work.machine)
    chunks, keys = q.batch * ceil_div(q.height, h), k.height if problem.table is None else q.height
    cores, steps = min(grid, chunks), float(ceil_div(keys, w))
    if problem.causal:
        steps = before / w + (steps + max(1, h / w)) / 2
    if problem.window:
        steps = min(steps, ceil_div(tiles(problem.window) + h, w))
    reads = [(k, w * k.width), (v, w * v.width), *((each, h * w) for each in more[: problem.mask is not None])]
    step = loosely(
        in_math(rates.score_step + h * w * (rates.score_tile + q.width * (32 * work.phases + rates.score_depth))),
        sum((x.by_one_core(pages) for x, pages in reads), NO_TIME),
        sum((x.read(cores * pages) for x, pages in reads), NO_TIME),
    )
    ends = q.read(cores * h * q.width) + work.output.written(cores * h * q.width)
    cycles = rates.start + ceil_div(chunks, grid) * (steps * step + ends)
    is_long = problem.causal and keys >= 32 and work.machine.chip.arch is Arch.BLACKHOLE
    is_blind = work.positions_in is not None and not work.positions
    cycles = cycles.doubted(_LATENT, "mla" in work.op)
    return cycles.doubted(_LONG_CAUSAL, is_long).doubted(_NO_POSITIONS.format("the first"), is_blind)


def decode(problem: Decode, listed: Sequence[int], work: Work) -> Cycles:
    """The user with the most keys sets the cores' time, and all users together that of DRAM."""
    k, rates, known = work.inputs[1], work.machine.chip.rates, work.positions or listed
    most = min(problem.keys, problem.window or problem.keys)
    lengths = [tiles(min(max(each + 1, 0), most)) for each in known or [most]]
    heads, grid = problem.users * problem.k.shape[1], cores_of(problem.config, work.machine)
    split = min(max(grid // heads, 1), _MOST_CORES_A_HEAD)
    computing = ceil_div(heads, grid) * ceil_div(max(lengths), split) * 2 * k.width * rates.decode_tile
    reading = k.read(2 * heads * sum(lengths) / len(lengths) * k.width)
    cycles = rates.decode_start + loosely(in_math(computing), reading).doubted(_LATENT, "latent" in work.op)
    return cycles.doubted(_LONG_CACHE, max(lengths) > _LONG).doubted(_NO_POSITIONS.format("the last"), not known)


def split_heads(work: Work) -> Cycles:
    return work.stream(work.cores_on(work.inputs[0].strips), 0)


def joined_heads(work: Work) -> Cycles:
    return work.stream(work.cores_on(work.output.strips), 0)


def split_by_user(work: Work) -> Cycles:
    rates = work.machine.chip.rates
    return rates.start_move + on_noc(rates.heads_tile * work.inputs[0].width)


def joined_by_user(work: Work) -> Cycles:
    rates = work.machine.chip.rates
    return rates.start_move + on_noc(rates.heads_tile * 2 * work.inputs[0].batch)


def rotary(work: Work) -> Cycles:
    """Q and K of the fused op lie on different cores, and take as long as one."""
    a, rates = work.inputs[0], work.machine.chip.rates
    cores = work.cores_on(a.strips)
    cycles = in_math(math.ceil(a.strips / cores) * a.width * rates.rope_tile)
    if a.shards:
        cycles += rates.start
    else:  # the matrix that turns pairs is one tile, which each core keeps
        cycles += rates.rope_start + work.stream(
            cores, 0, a.width, [(x, min(x.count, a.count)) for x in work.inputs[:3]]
        )
    return cycles.doubted(_OTHER_ROTARY, "llama" not in work.op)
