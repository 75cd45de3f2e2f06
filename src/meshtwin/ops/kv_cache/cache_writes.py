"""Writing rows into a cache, in place. The work is that of the tiles that change, whatever the cache's size."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from meshtwin.backends.formats import PANEL, Format, Geometry, Packed
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import Backend, Indices
from meshtwin.fabric import Fabric
from meshtwin.ops._define.indices import integers_of, key, refuse_together
from meshtwin.ops._define.tiled import as_tuple
from meshtwin.ops._define.windows import slot_step, windows
from meshtwin.programs.kernel import pack, share
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.programs.words import chop, fit
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices
from meshtwin.runtime.padding import UNKNOWN, ragged_height, recut
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Slots, Store, jobs
from meshtwin.spec import TILE_SIZE, DataType, HazardWarning, Refusal, Topic, UnverifiedWarning
from meshtwin.spec.dtypes import whole_tiles

# For head 0: the cache's user or page and the row there, and the number of the input's user or tile that goes to it.
Move: TypeAlias = tuple[int, int, int]
# From the cache, and one device's values of the index tensors. It refuses those that are out of range.
Locate: TypeAlias = Callable[..., list[Move]]

_RACE = (
    "page_table sends two writes to the same tile of page {}, and on the chip either may undo the other; give each "
    "user pages of its own, and skip what is idle with -1"
)


class Writer:
    """Writes one input into one cache. This one takes whole tiles of a [1, H, S, D]."""

    def __init__(self, cache: Operand, x: Operand) -> None:
        self.cache, self.x = cache, x
        self._program = _copying(cache.spec.padded_shape[-1], cache.format)
        self._height, self._shows_padding = TILE_SIZE, False  # of what a move takes
        self._padding = ragged_height(x.spec)  # if the padding rows are read, the height that they follow
        self._steps = TILE_SIZE, x.spec.padded_shape[2]  # the input's rows from one move, and one head, to the next
        self.guesses = ["a float32 cache"] if cache.dtype is DataType.FLOAT32 else []

    def source(self, x: Store) -> Packed:
        if self._shows_padding and x.padding is None:
            warn(UNKNOWN, UnverifiedWarning)
        return recut(x.data, x.padding, self._padding, 0)[0] if self._padding else x.data

    @cached_property
    def _form(self) -> _Form:
        (_, heads, height, _), x = self.cache.shape, self.x.spec
        source = Geometry.of(x.padded_shape if self._padding else x.shape, self.x.format)
        return _Form(Geometry.of(self.cache.shape, self.cache.format), heads, height, slot_step(source), *self._steps)

    def tables(self, places: Slots, moves: _Moves) -> list[tuple[int, Indices]]:
        """`moves` has the source's slot, and its moves, for each job."""
        return _tables(self._form, places, moves)

    def write(self, backend: Backend, cache: Store, slots: Slots, source: Packed, moves: _Moves) -> None:
        data, places = cache.edit(backend, slots)
        rows, taken = windows(data, 1), windows(source, self._height)
        for height, table in self.tables(places, moves):
            backend.run(self._program, (windows(data, height), rows, taken), table)


class RowWriter(Writer):
    """Takes one row for each user and head. `heads` is the input's dim that has those, and the other has the users."""

    def __init__(
        self, cache: Operand, x: Operand, heads: int, needed_rows: int, fp32_dest: bool, is_recorded: bool = False
    ) -> None:
        super().__init__(cache, x)
        chip, fp32_dest_blocks = x.mesh_spec.machine.chip, fp32_dest and cache.format is Format.BF8
        rounds_once = fp32_dest_blocks and chip.fp32_dest_cache_updates_round_once
        self._program = _repacking(cache.spec.padded_shape[-1], cache.format, x.format, fp32_dest, rounds_once)
        self._height, self._shows_padding = 1, needed_rows > x.shape[2]
        self._padding = self._padding if self._shows_padding else 0
        rows = whole_tiles(x.shape[2]) if self._padding else x.shape[2]
        self._steps = (1, rows) if heads == 1 else (rows, 1)
        if fp32_dest and x.dtype is DataType.FLOAT32:
            self.guesses.append("a float32 input with fp32_dest_acc_en")
        if fp32_dest_blocks and not is_recorded:
            self.guesses += chip.guesses(Topic.FP32_DEST_CACHE_UPDATES)


def cache_call(
    op: str, writers: Sequence[Writer], lookups: Sequence[Operand], locate: Locate, guesses: Sequence[str] = ()
) -> Call:
    """It returns the caches. Without `lookups`, a position that is out of range is refused at once."""
    caches, inputs = [each.cache for each in writers], [each.x for each in writers]
    reads = [*caches, *inputs, *lookups]
    devices, count = common_devices(*reads), len(writers)
    fixed = None if lookups else [tuple(locate(each)) for each in caches]

    @lru_cache(maxsize=1)  # all layers of a step ask the same
    def located(slots: tuple[Slots, ...], *keys: bytes) -> tuple[list[tuple[Slots, _Moves]], list[str]]:
        """Each cache's jobs and their moves; and the races among those."""
        races: list[str] = []
        values, planned = list(map(integers_of, keys, lookups)), []
        for at, cache in enumerate(caches):
            work, moves = jobs(devices, slots[at], slots[count + at], *slots[2 * count :]), []
            for _, source, *own in work.table.tolist():
                wanted = fixed[at] if fixed else locate(cache, *map(operator.getitem, values, own))
                moves.append((source, tuple(wanted) if fixed else _without_races(wanted, races)))
            planned.append((work.slots, tuple(moves)))
        return planned, races

    def plan(fabric: Fabric, sources: Sequence[Store]) -> list[tuple[Slots, _Moves]]:
        problem = None
        try:
            planned, races = located(tuple([each.slots for each in sources]), *map(key, sources[2 * count :]))
        except Refusal as refusal:
            problem = str(refusal)
        if lookups:
            refuse_together(fabric, problem)
        for message in races:
            warn(message, HazardWarning)
        return planned

    def tables(fabric: Fabric, sources: Sequence[Store]) -> tuple[Hashable, list[Indices]]:
        planned = zip(writers, sources, plan(fabric, sources), strict=False)
        found = [writer.tables(cache.places(slots), moves) for writer, cache, (slots, moves) in planned]
        return tuple(tuple(height for height, _ in each) for each in found), [x for each in found for _, x in each]

    @partial(repeatable, indices=len(lookups), tables=tables)
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        planned = plan(fabric, sources)
        given = [writer.source(x) for writer, x in zip(writers, sources[count:], strict=False)]
        for writer, target, source, (slots, moves) in zip(writers, targets, given, planned, strict=True):
            writer.write(backend, target, slots, source, moves)

    return Call(
        op,
        reads,
        [Output(each.cache.spec, propagate(each.cache.topology, each.x.topology), each.cache) for each in writers],
        devices,
        work,
        list(dict.fromkeys([*guesses, *(guess for each in writers for guess in each.guesses)])),
        apart=[(cache, other) for at, cache in enumerate(caches) for other in (*inputs, *caches[:at])],
        then=as_tuple if count > 1 else None,
    )


def _without_races(moves: Sequence[Move], races: list[str]) -> tuple[Move, ...]:
    """Of writes to one tile, the last stays: an outcome that the chip can have too."""
    if len(moves) < 2:
        return tuple(moves)
    last = {(move[0], move[1] // TILE_SIZE): move for move in moves}
    if len(last) < len(moves):
        races.append(_RACE.format(next(each[0] for each in moves if each not in last.values())))
    return tuple(last.values())


_Moves: TypeAlias = tuple[tuple[int, tuple[Move, ...]], ...]


class _Form(NamedTuple):
    cache: Geometry
    heads: int
    height: int
    source_slot_step: int
    source_move_step: int
    source_head_step: int


@lru_cache(maxsize=16)
def _tables(form: _Form, places: Slots, moves: _Moves) -> list[tuple[int, Indices]]:
    """The windows of the cache's tile, its row and the source, for each move and head; by the tile's height.

    All layers of a step write to the same places, so the latest are kept.
    """
    starts: dict[int, list[tuple[int, int, int]]] = {}
    for place, (slot, own) in zip(places, moves, strict=True):
        for block, row, number in own:
            first, top = place * slot_step(form.cache) + block * form.heads * form.height, row - row % TILE_SIZE
            start = first + top, first + row, slot * form.source_slot_step + number * form.source_move_step
            starts.setdefault(min(TILE_SIZE, form.height - top), []).append(start)
    heads = np.arange(form.heads)[:, None] * (form.height, form.height, form.source_head_step)
    return [(rows, (np.array(each)[:, None] + heads).astype(np.int32).reshape(-1, 3)) for rows, each in starts.items()]


def _window(number: int, height: int, width: int, format: Format) -> Stored:
    return Stored(Array([height, width], format, number, Affine(number)))


@lru_cache(maxsize=256)
def _copying(width: int, format: Format) -> Program:
    return lower([Write(_window(0, PANEL, width, format), _window(2, PANEL, width, format))], arrays=3)


@lru_cache(maxsize=256)
def _repacking(width: int, cache: Format, source: Format, fp32_dest: bool, rounds_once: bool) -> Program:
    """The chip unpacks the whole tile to change one row of it."""

    def repacked(x: Stored) -> Value:
        register = fit(chop(x, 11 if fp32_dest else 8)) if x.array.format is Format.F32 else x
        return share(fit(register), cache) if rounds_once else pack(register, cache)

    tile, row = _window(0, PANEL, width, cache), _window(1, 1, width, cache)
    return lower([Write(tile, repacked(tile)), Write(row, repacked(_window(2, 1, width, source)))], arrays=3)
