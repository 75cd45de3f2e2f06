"""Which keys each task of attention meets, worked out on the back end from the users' positions.

`backends/attention.py` explains the fields of a span.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from meshtwin.backends.attention import SPAN
from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Affine
from meshtwin.ops.transformer.rules.sdpa_decode import IDLE, Decode
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.ops.transformer.rules.sdpa_windows import Windowed
from meshtwin.programs.values import (
    ZERO,
    Value,
    Word,
    constant,
    divided,
    equal,
    fold,
    larger,
    less,
    select,
    smaller,
    within,
)
from meshtwin.spec import TILE_SIZE
from meshtwin.spec.dtypes import tiles, whole_tiles
from meshtwin.spec.limits import MAX_SIZE

_TILE_BITS = TILE_SIZE.bit_length() - 1


def _spans(place: Value, **fields: Word) -> Value:
    spans = constant(0)
    for lane, name in enumerate(SPAN):
        spans = select(equal(place.position(-1), lane), fields[name], spans)
    return spans


def _tiles(n: Word) -> Value:
    return constant(n) + (TILE_SIZE - 1) >> _TILE_BITS


class Seen(NamedTuple):
    """A user's keys in decode."""

    position: Value  # within the keys
    chunk_bits: Value  # a chunk has 2 to the power of this many keys
    lowest: Value
    sees_ahead: Value  # whether the chip forgets to hide the rest of the position's chunk
    is_active: Value

    @staticmethod
    def at(problem: Decode, asked: Value) -> Seen:
        position, (shortest, longest) = larger(smaller(asked, problem.length - 1), 0), problem.chunk_range
        if problem.small_page:
            page, row = divided(position, problem.small_page, problem.length)
            position = page * TILE_SIZE + row
        bits = constant(shortest.bit_length() - 1)
        for power in range(shortest.bit_length() - 1, longest.bit_length() - 1):
            bits -= less((1 << power) - 1, position)
        lowest, sees_ahead = larger(position + 1 - problem.window, 0) if problem.window else constant(0), constant(0)
        if problem.window and shortest < longest:
            sees_ahead = (
                less(0, lowest)
                & equal(lowest >> bits, position >> bits)
                & equal(position + 1 >> bits, position >> bits)
            )
        return Seen(position, bits, lowest, sees_ahead, less(IDLE, asked))


def of_decode(problem: Decode, place: Value, positions: Value, rows: int) -> Value:
    """`[users, cores, lanes]`. The last cores share the chunks. The very last always leaves a state."""
    (position, bits, lowest, sees_ahead, is_active), cores = (
        Seen.at(problem, positions.expand(place.shape)),
        problem.cores,
    )
    highest, tile_bits = position | sees_ahead & (constant(1) << bits) - 1, bits - _TILE_BITS
    each, extra = divided((position >> bits) + 1 - (lowest >> bits), cores, tiles(problem.keys))
    share = place.position(1) - select(each, 0, cores - extra)
    first = (lowest >> bits) + share * each + smaller(share, extra)
    end, has_keys = (
        smaller(first + each - less(share, extra) << tile_bits, _tiles(highest + 1)),
        is_active & less(-1, share),
    )
    return _spans(
        place,
        rows=(has_keys | equal(place.position(1), cores - 1)) & rows,
        first=first << tile_bits & has_keys,
        end=end & has_keys,
        chunk=constant(1) << tile_bits,
        piece=0,
        resumed=0,
        lowest=lowest,
        highest=highest,
        limit=MAX_SIZE,
        keys=problem.keys,
    )


def start_taken(problem: Prefill, start: Value) -> Value:
    """The chip counts a start in whole chunks of Q. Here it also stays within the table, which bounds the work."""
    inside = smaller(larger(start, 0), problem.reach)
    return inside - divided(inside, problem.chunk_sizes[0], problem.reach)[1]


def is_bad_start(problem: Prefill, start: Value) -> Value:
    bad = ~within(start, problem.reach - problem.q.shape[2] + 1)
    for size in problem.chunk_sizes:
        bad |= ~equal(divided(start, size, problem.reach)[1], 0)
    return bad


def of_prefill(problem: Prefill, place: Value, start: Value) -> Value:
    """`[rows of tiles, lanes]`, for queries from position `start` on."""
    (q, k), length, causal, fp32_dest = problem.chunk_tiles, problem.q.shape[2], problem.causal, problem.fp32_dest
    number, start, window = place.position(0), start.expand(place.shape), problem.window

    def rounded_down(n: Value, step: int) -> Value:
        return n - divided(n, step, tiles(problem.reach) + tiles(length) + k)[1]

    keys = constant(problem.k.shape[2]) if problem.table is None else start + length
    behind = (window - 1 if causal else window // 2) if window else MAX_SIZE
    ahead, chunked_tiles = 0 if causal else behind, rounded_down(_tiles(keys) + (k - 1), k)
    row, top = start + number * PANEL, (start >> _TILE_BITS) + rounded_down(number, q)
    end = smaller(top + (q + tiles(ahead)), chunked_tiles if causal or problem.mask else _tiles(keys))
    end = chunked_tiles if fp32_dest and not causal else end
    visited = 0 if fp32_dest else rounded_down(larger(top - tiles(behind), 0), k)
    # Chunks that hide every key leave nothing that the first visible one does not wipe out.
    first = smaller(rounded_down(larger(row - behind, 0) >> _TILE_BITS, k), end)
    return _spans(
        place,
        rows=smaller(length - number * PANEL, PANEL),
        first=first,
        end=end,
        chunk=k,
        piece=less(number - rounded_down(number, q), problem.leading_tiles) & (0 if fp32_dest else problem.piece_tiles),
        resumed=less(visited, first) & 1,
        lowest=row - behind,
        highest=smaller(row, MAX_SIZE - ahead) + ahead,
        limit=chunked_tiles * PANEL
        if problem.sees_padded_chunk
        else whole_tiles(problem.k.shape[2])
        if problem.mask
        else keys,
        keys=keys,
    )


def window_around(bounds: Value, position: Value) -> tuple[Value, Value]:
    """The first key of each position's window, and the one after its last. Outside the windows there are none."""
    count, shape = bounds.shape[0], position.shape

    def bound(number: Affine) -> Value:
        return bounds.view(shape, lambda _: (number,))

    def nearest(start: Value, nearer: Callable[[Value, Value], Value]) -> Value:
        return fold(count, start, shape, lambda best, number: nearer(best, bound(number)))

    return (
        nearest(bound(ZERO), lambda low, at: select(less(position, at), low, larger(low, at))),
        nearest(bound(Affine(count - 1)), lambda high, at: select(less(position, at), smaller(high, at), high)),
    )


def of_windows(problem: Windowed, place: Value, bounds: Value, offset: Value) -> Value:
    """`[rows of tiles, lanes]`. A chunk of Q meets the whole chunks of K that its rows' windows touch."""
    (q, k), length, keys, size = problem.chunk_tiles, problem.q.shape[2], problem.k.shape[2], problem.chunk_sizes[1]
    number = place.position(0)
    in_chunk = divided(number, q, tiles(length))[1]
    top = offset + (number - in_chunk) * PANEL
    bottom = offset + smaller(number - in_chunk + q, tiles(length)) * PANEL
    low, high = window_around(bounds, top)[0], window_around(bounds, bottom - 1)[1]
    high = smaller(high, bottom) if problem.hides_later_keys else high
    first, last = (divided(larger(smaller(each, keys - 1), 0), size, keys)[0] for each in (low, high - 1))
    return _spans(
        place,
        rows=smaller(length - number * PANEL, PANEL),
        first=smaller(first, last) * k,
        end=(last + 1) * k,
        chunk=k,
        piece=less(in_chunk, problem.leading_tiles) & (0 if problem.fp32_dest else problem.piece_tiles),
        resumed=0,
        lowest=-PANEL,
        highest=keys,
        limit=keys,
        keys=keys,
    )
