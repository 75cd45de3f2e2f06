"""Writing rows into a cache, in place. The work is that of the tiles that change, whatever the cache's size.

A *move* takes one tile of a fill, or one user's row of an update, to its place in every head.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import lru_cache, partial
from typing import Any, NamedTuple

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, Finding, call_of, ref
from meshtwin.ops._define.index_copies import first_copy, unequal_copies
from meshtwin.ops.kv_cache import costs, rules
from meshtwin.programs.kernel import pack, share
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import Tiles, upright
from meshtwin.programs.values import (
    NOWHERE,
    ZERO,
    Stored,
    Value,
    constant,
    divided,
    equal,
    fold,
    indexed,
    keep,
    larger,
    less,
    select,
    smaller,
    within,
)
from meshtwin.programs.words import chop, fit
from meshtwin.rules.index_copies import copies
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Listed
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import TILE_SIZE, Chip, DataType, HazardWarning, Layout, MeshCoordinate, Refusal, TensorSpec, Topic
from meshtwin.spec.dtypes import tiles, whole_tiles
from meshtwin.spec.limits import MAX_SIZE

SKIP = -1  # as a position in a tensor, or as a page of a fill
_RACE = (
    "page_table sends two writes to the same tile of page {value}, and on the chip either may undo the other; give "
    "each user pages of its own, and skip what is idle with -1"
)


class Update(NamedTuple):
    """One row for each user and head."""

    users_dim: int  # of the input. The other of dims 1 and 2 has the heads
    users: int
    first_user: int
    fp32_dest: bool
    modulo: int | None = None  # after so many positions, they start again
    is_shared: bool = False  # the users write into one user's rows, in turn


class Fill(NamedTuple):
    """Whole tiles of a [B, H, S, D], into the rows of B users."""

    modulo: int | None = None  # only so many of the last rows stay
    has_length: bool = False  # a tensor says where they end


def cache_call(
    op: str,
    pairs: Sequence[tuple[Operand, Operand]],
    how: Update | Fill,
    where: Operand | Sequence[int],
    table: Operand | None = None,
    length: Operand | None = None,
    hazards: Sequence[str] = (),
    only: Set[MeshCoordinate] | None = None,
) -> Call:
    """Write each input into its cache, and return the caches.

    `where` has each user's position for an update, and for a fill the users, or as a list one user and the first
    position. With `only`, the other devices keep their caches as they are.
    """
    caches, inputs = [cache for cache, _ in pairs], [x for _, x in pairs]
    tensor, listed = (where, ()) if isinstance(where, Operand) else (None, where)
    reads, chip = [*caches, *inputs, *present(table, length, tensor)], caches[0].mesh_spec.machine.chip
    names = tuple(each.name for each in caches), tensor and tensor.name
    specs, chosen = tuple(each.spec for each in reads), rules.chosen_devices(only, caches[0].mesh_spec.shape)
    builder = _launches(specs, *names, len(listed), table is not None, how, chip, chosen)
    update = how if isinstance(how, Update) else None
    is_narrowed = any(x.dtype is DataType.FLOAT32 and cache.dtype is not x.dtype for cache, x in pairs)
    guesses = ["row-major float32"] * any(x.layout is Layout.ROW_MAJOR and x.dtype is DataType.FLOAT32 for x in inputs)
    rounds_to_blocks = update and update.fp32_dest and any(x.format is Format.BF8 for x in caches)
    if rounds_to_blocks and (is_narrowed or op != "paged_update_cache"):
        guesses += chip.guesses(Topic.FP32_DEST_CACHE_UPDATES)
    return call_of(
        op,
        reads,
        [each.spec for each in caches],
        builder.given(listed),
        caches,
        topologies=[propagate(cache.topology, x.topology) for cache, x in pairs],
        guesses=guesses,
        hazards=[*hazards, *(each for cache in caches for each in rules.ragged_pages(cache, table))],
        apart=[(cache, other) for at, cache in enumerate(caches) for other in (*inputs, *caches[:at])],
        returned=tuple,
        edits=True,
        cost=costs.fill if update is None else partial(costs.update, update.users),
    )


@lru_cache(maxsize=256)
def _launches(
    specs: Sequence[TensorSpec],
    caches: Sequence[str],
    name: Any,
    listed: int,
    is_paged: bool,
    how: Update | Fill,
    chip: Chip,
    chosen: tuple[int, ...] | None,
) -> Builder:
    """Every index is checked before any cache is written."""
    count, builder = len(caches), Builder(specs, specs[: len(caches)], chip)
    table, where = (
        builder.inputs[2 * count] if is_paged else None,
        builder.listed(listed) if listed else builder.inputs[-1],
    )
    update, (batch, _, rows, _) = how if isinstance(how, Update) else None, specs[count].shape
    moves = update.users if update else batch * tiles(rows)
    starts, findings = [builder.scratch((1, moves)) for _ in caches], []
    if table is not None:
        findings += unequal_copies("page_table", table, copies(specs[2 * count]))
        table = first_copy(table, copies(specs[2 * count]))
    if not listed:
        findings += unequal_copies(name, where, copies(specs[-1]))
    number, vector = starts[0].position(1), where.reshape((1, where.array.shape[-1]))
    if isinstance(how, Update):
        users, positions = number & 0 if how.is_shared else number, vector.resized(moves)
    else:
        entry, tile = divided(number, tiles(rows), moves)
        users, positions = indexed(_element(vector, 0), 0, entry), tile * TILE_SIZE
        positions += _element(vector, 1) if listed else 0
        if how.modulo:
            length = _element(builder.inputs[2 * count + 1], 0) if how.has_length else constant(0)
            end = _filled_end(length, whole_tiles(rows), specs[0].padded_shape[2])
            positions = select(within(end - 1 - positions, how.modulo), positions, SKIP)
        if table is not None and not listed:
            findings.append(
                Finding(
                    ~within(users, table.shape[0]),
                    users,
                    rules.no_user(name, "{value}", "page_table", table.shape[0]),
                    Refusal,
                )
            )
    if how.modulo:
        positions = select(less(positions, 0), positions, divided(positions, how.modulo, MAX_SIZE)[1])
    located = [
        Write(place, _located(cache, cache_name, users, positions, table, name if update else None, findings, how))
        for place, cache, cache_name in zip(starts, builder.inputs, caches, strict=False)
    ]
    if chosen is not None:
        builder.launches.append(Listed(ref(flag := builder.scratch([1])), [[0], [-1]], chosen))
        is_chosen = flag.view((1, 1), lambda _: (ZERO,))
        located = [Write(place, select(is_chosen, start, NOWHERE)) for place, start in located]
        findings = [each._replace(found=each.found & is_chosen) for each in findings]
    builder.run(*located, findings=findings)
    for at, cache in enumerate(builder.results):
        x = builder.tiles(builder.inputs[count + at])
        in_page = keep(_in_page(cache, positions)[1] if is_paged else positions)
        writes = _moves(cache, x, upright(starts[at], 4), upright(in_page, 4), update, chip)
        builder.run(*writes, edits={cache: builder.inputs[at]}, shows_padding=update is not None)
    return builder


def _element(x: Value, at: int) -> Value:
    return x.view((1, 1), lambda _: (*[ZERO] * (len(x.shape) - 1), Affine(at)))


def _filled_end(length: Value, rows: int, page: int) -> Value:
    """A length counts in whole pages, and 0 stands for all rows."""
    last = smaller(length, rows) + (page - 1)
    return select(less(0, length), smaller(last - divided(last, page, rows + page)[1], rows), rows)


def _in_page(cache: Stored, positions: Value) -> tuple[Value, Value]:
    """The entry of the table, and the row. A page's padding rows count."""
    return divided(larger(positions, 0), whole_tiles(cache.shape[2]), MAX_SIZE)


def _located(
    cache: Stored,
    name: str,
    users: Value,
    positions: Value,
    table: Stored | None,
    positions_name: str | None,
    findings: list[Finding],
    how: Update | Fill,
) -> Value:
    """For each move, the cache's row in its first head, or NOWHERE. What is out of range joins the `findings`."""
    (pages, heads, height, _), is_fill = cache.shape, isinstance(how, Fill)
    length = min(height if table is None else whole_tiles(height) * table.shape[1], MAX_SIZE)
    is_valid, page, row = within(positions, length), users, positions
    if positions_name is not None:
        findings.append(
            Finding(
                ~(is_valid | equal(positions, SKIP)),
                positions,
                rules.no_position(positions_name, "{value}", length),
                Refusal,
            )
        )
    if table is not None:
        entry, row = _in_page(cache, positions & is_valid)
        page, is_valid = (
            indexed(table.view((1, 1), lambda _: (ZERO, ZERO)), users, entry),
            is_valid & within(users, table.shape[0]),
        )
        is_missing = is_valid & ~within(page, pages) & ~(equal(page, SKIP) if is_fill else constant(0))
        findings.append(
            Finding(is_missing, page, rules.no_page("the user" if is_fill else "user {column}", name, pages), Refusal)
        )
        is_valid &= within(page, pages) & less(row, height)
    start = select(is_valid, page * (heads * height) + row, NOWHERE)
    in_turn = isinstance(how, Update) and how.is_shared
    if (table is None and not in_turn) or start.shape[1] == 1:
        return start
    # Of writes to one tile, the last stays: an outcome that the chip can have too. Writes in turn clash only by row.
    tile, number = keep(start if in_turn else start - (row & is_valid & TILE_SIZE - 1)), start.position(1)

    def later(found: Value, turn: Affine) -> Value:
        return found | equal(tile, tile.window(1, turn)) & less(number, number.window(1, turn))

    is_overtaken = keep(fold(start.shape[1], 0, start.shape, later) & is_valid)
    if not in_turn:
        findings.append(Finding(is_overtaken, page, _RACE, HazardWarning))
    return select(is_overtaken, NOWHERE, start)


def _moves(cache: Stored, x: Tiles, start: Value, row: Value, update: Update | None, chip: Chip) -> list[Write]:
    _, heads, height, width = cache.shape
    shape, format = (start.shape[0], heads, TILE_SIZE, width), cache.array.format
    first, start, row = cache.view(shape, lambda i: (ZERO, *i[1:])), start.expand(shape), row.expand(shape)
    is_valid = less(-1, start)
    if height % TILE_SIZE:
        is_valid &= less((row & -TILE_SIZE) + first.position(2), height)
    tile = indexed(first, select(is_valid, start - (row & TILE_SIZE - 1), NOWHERE))
    if update is None:
        users, count = x.own.shape[0], tiles(x.own.shape[2])
        rows = x.rows(0, count * TILE_SIZE).resized(width).split(2, count, TILE_SIZE).permute([0, 2, 1, 3, 4])
        return [Write(tile.split(0, users, count), rows)]

    def repacked(value: Value, source: Format) -> Value:
        """The chip unpacks the whole tile to change one row of it. For a float32 cache, that loses nothing."""
        if format is Format.F32:
            return value
        register = fit(chop(value, 11 if update.fp32_dest else 8)) if source is Format.F32 else value
        rounds_once = update.fp32_dest and format is Format.BF8 and chip.fp32_dest_cache_updates_round_once
        return share(fit(register), format) if rounds_once else pack(register, format)

    rows = x.rows(0, heads) if update.users_dim == 1 else x.rows(update.first_user, update.users).permute([0, 2, 1, 3])
    fresh = rows.view((shape[0], heads, 1, width), lambda i: (ZERO, i[0], i[1], i[3]))
    return [
        Write(tile, repacked(tile, format)),
        Write(indexed(first.window(2, 0), start.window(2, 0)), repacked(fresh, x.own.array.format)),
    ]
