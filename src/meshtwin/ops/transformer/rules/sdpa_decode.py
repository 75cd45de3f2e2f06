"""Decode: one row for each user and head, against keys that are shared out over cores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from meshtwin.ops.transformer.rules.sdpa_common import (
    check_indices,
    check_mask_alone,
    check_operands,
    check_sink,
    cores_of,
    paged_keys,
    row_bytes,
)
from meshtwin.rules.index_copies import check_copies, copies, missing_copies
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.shard_cores import Core, cores_in_order
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreRangeSet,
    DataType,
    Layout,
    Machine,
    MemoryConfig,
    Refusal,
    SDPAProgramConfig,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import core_coord, rectangle
from meshtwin.spec.dtypes import BLOCK_FLOATS, TILE_BYTES, ceil_div, tiles

IDLE = -1  # the position of a user who is skipped
_LONGEST_CHUNK, _MOST_HALF_TILE_HEADS = 512, 16
_MOST_CORES = 64  # for one user and head of K


class Merge(NamedTuple):
    round: int  # merges of one round are independent
    parent: int  # of the cores
    child: int


@dataclass(frozen=True)
class Decode:
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None
    table: TensorSpec | None  # of pages
    positions: TensorSpec | None
    causal: bool
    window: int  # or 0
    share_cache: bool
    memory: MemoryConfig  # of the result
    config: SDPAProgramConfig | None
    fp32_dest: bool
    machine: Machine
    sink: TensorSpec | None = None
    latent_width: int | None = None  # head_dim_v

    def __post_init__(self) -> None:
        q, k = self.q, self.k
        self._check_rows()
        tiled = q.replace(layout=Layout.TILE, memory_config=DRAM_MEMORY_CONFIG)
        check_operands(tiled, k, self.v, self.mask, q.shape[2] if len(q.shape) == 4 else 0, self.latent_width)
        self._check_latent()
        check_mask_alone(self.mask, self.causal)
        self._check_memories()
        self._check_table()
        self._check_users()
        self._check_cores()
        self._check_chunk()
        if k.shape[1] > 1 and (self.memory.is_sharded() or q.dtype in BLOCK_FLOATS):
            raise Refusal(
                f"with {k.shape[1]} heads of K and V, decode needs a bfloat16 Q and an interleaved result, not "
                f"{q.dtype} and {self.memory}; typecast Q, and shard the result afterwards"
            )
        if (mask := self.mask) and (mask.shape[2] != q.shape[2] or (not self.table and mask.shape[3] != self.keys)):
            raise Refusal(f"attn_mask is {list(mask.shape)}; make it [{self.users} or 1, 1, {q.shape[2]}, {self.keys}]")
        if mask and 1 < mask.shape[0] < self.users:
            raise Refusal(f"attn_mask is {list(mask.shape)}, for {self.users} users; make its dim 0 that, or 1")
        if self.sink is not None:
            has_its_shape = self.sink.padded_shape == (q.padded_shape[2], TILE_SIZE) and len(self.sink.shape) == 2
            check_sink(self.sink, [DataType.BFLOAT16], has_its_shape, f"[{q.shape[2]}, {TILE_SIZE}]")

    def _check_rows(self) -> None:
        """A row-major Q gives a row-major result, which the chip writes as whole tiles, a user to a shard."""
        q, shards = self.q, self.memory.shard_spec
        if q.layout is Layout.TILE or len(q.shape) != 4:
            return
        if q.memory_config.memory_layout is not HEIGHT or self.memory.memory_layout is not HEIGHT or shards is None:
            raise Refusal(
                f"input_tensor_q is row-major in {q.memory_config}, and memory_config is {self.memory}; shard both by "
                "HEIGHT, or make Q tiled"
            )
        if shards.shape[0] < (rows := tiles(q.shape[2]) * TILE_SIZE) or shards.num_cores() < q.shape[1]:
            raise Refusal(
                f"memory_config is {self.memory}, but with a row-major Q each user writes {rows} rows to a shard of "
                f"its own; give it {q.shape[1]} shards of that height"
            )

    @property
    def rows_per_user(self) -> int:
        """From one user to the next, in the result's shards."""
        shards = self.memory.shard_spec
        return shards.shape[0] if shards and self.q.layout is Layout.ROW_MAJOR else self.q.shape[2]

    def _check_latent(self) -> None:
        if self.latent_width is not None and not self.causal:
            raise Refusal("is_causal is false, but latent decode is always causal; leave it out")
        if self.parts > 1 and self.k.shape[1] > 1:
            raise Refusal(
                f"input_tensor_q spreads each user's heads over {self.parts} shards, but K has {self.k.shape[1]} "
                f"heads; with more than one, give it shards of {self.q.padded_shape[2]} rows"
            )

    def _check_memories(self) -> None:
        q = self.q.memory_config
        if q != DRAM_MEMORY_CONFIG and q.memory_layout is not HEIGHT:
            raise Refusal(f"input_tensor_q is in {q}; decode takes it interleaved in DRAM, or sharded by height")
        for name, x in {"input_tensor_k": self.k, "input_tensor_v": self.v}.items():
            if x.memory_config.buffer_type is not BufferType.DRAM:
                raise Refusal(f"{name} is in {x.memory_config}; move it to DRAM")
        if self.memory.is_sharded() and self.memory.memory_layout is not HEIGHT:
            raise Refusal(f"memory_config is {self.memory}; decode's result is interleaved, or sharded by height")

    def _check_table(self) -> None:
        if (table := self.table) is None:
            return
        if table.memory_config.is_sharded():
            check_copies("page_table_tensor", table, DataType.UINT16, rows=self.q.shape[1])
        else:
            check_indices("page_table_tensor", table, rank=2)
        paged_keys(self.padded_k, table)

    def _check_users(self) -> None:
        q, users, positions = self.q.shape, self.users, self.positions
        if self.table is not None:
            if self.causal and positions is None:
                raise Refusal("causal paged decode needs cur_pos_tensor; give each user's position, or is_causal=False")
            if q[1] < users:
                raise Refusal(f"page_table_tensor has {users} rows and input_tensor_q {q[1]} users; give each user one")
        elif self.share_cache and self.k.shape[0] != 1:
            raise Refusal(f"input_tensor_k is {list(self.k.shape)}; make its dim 0 be 1, or leave share_cache out")
        elif q[0] != 1 or self.k.shape[0] != users:
            raise Refusal(
                f"input_tensor_q is {list(q)} and input_tensor_k {list(self.k.shape)}; make them [1, users, heads, "
                "width] and [users, heads, keys, width]"
            )
        if positions is not None and self.causal:
            check_indices("cur_pos_tensor", positions)
            count, is_sharded = math.prod(positions.shape[-1:]), positions.memory_config.is_sharded()
            if is_sharded:
                check_copies("cur_pos_tensor", positions, DataType.INT32, rows=1)
            if count < users or (self.table and count != users and not is_sharded):
                raise Refusal(f"cur_pos_tensor is {list(positions.shape)}; give one position for each of {users} users")

    def _check_cores(self) -> None:
        cores, grids = cores_of(self.config, self.machine), self.config and self.config.sub_core_grids
        if cores < self.users * self.parts:
            each = f" of {self.parts} shards each," if self.parts > 1 else ""
            raise Refusal(
                f"there are {self.users} users{each} and {cores} cores; give compute_with_storage_grid_size more"
            )
        most, sharers = _MOST_CORES, self.q.shape[1] if self.share_cache else 1
        if self.cores // sharers > most:
            raise Refusal(
                f"{self.cores} cores would share the keys of one user and head, but at most {most} can; pass a "
                f"program_config whose max_cores_per_head_batch is {most} or less"
            )
        if grids and (
            grids.num_cores() != cores or not (self.q.memory_config.is_sharded() or self.memory.is_sharded())
        ):
            raise Refusal(
                f"sub_core_grids has {grids.num_cores()} cores; it needs the grid's {cores}, and a sharded Q or "
                "result. Or leave it out"
            )

    def _check_chunk(self) -> None:
        asked, chunk = self._asked_chunk, self.chunk_range[1]
        if asked and (asked < TILE_SIZE or asked & asked - 1):
            raise Refusal(f"k_chunk_size is {asked}; use 0, or a power of two from {TILE_SIZE}")
        if self.table is None and (chunk < TILE_SIZE or self.keys % chunk):
            raise Refusal(
                f"input_tensor_k has {self.keys} keys, in chunks of {chunk}; make them a multiple of k_chunk_size, "
                f"and of {TILE_SIZE}"
            )
        if self.table is not None and not self.causal and not asked:
            raise Refusal("k_chunk_size is 0, which paged decode takes only if it is causal; give a chunk size")

    def check_listed(self, positions: Sequence[int]) -> None:
        """TTNN checks the range even of a list that it does not use."""
        needed = self.users if self.causal and self.positions is None else 0
        if len(positions) < needed or max(positions, default=0) >= self.keys:
            raise Refusal(
                f"cur_pos is {list(positions)}; give each of {self.users} users a position below {self.keys}, there or "
                "in cur_pos_tensor"
            )

    @cached_property
    def users(self) -> int:
        return self.table.shape[0] // copies(self.table) if self.table else 1 if self.share_cache else self.q.shape[1]

    @cached_property
    def parts(self) -> int:
        """In latent attention, each shard of a user's heads is a problem of its own."""
        shards = self.q.memory_config.shard_spec
        return ceil_div(self.q.shape[2], shards.shape[0]) if shards and self.latent_width else 1

    @cached_property
    def keys(self) -> int:
        """With the padding of small pages."""
        return paged_keys(self.padded_k, self.table) if self.table else self.k.shape[2]

    @property
    def small_page(self) -> int:
        """The rows of a page, if it is less than a tile, or else 0. The chip pads such a page, and masks that."""
        return self.k.shape[2] if self.table and self.k.shape[2] < TILE_SIZE else 0

    @property
    def padded_k(self) -> TensorSpec:
        return self.k.replace(shape=[*self.k.shape[:2], TILE_SIZE, self.k.shape[3]]) if self.small_page else self.k

    @property
    def length(self) -> int:
        """The positions that a user has."""
        return self.keys // TILE_SIZE * self.small_page or self.keys

    @property
    def half_tiles(self) -> bool:
        return self.causal and self.q.dtype is DataType.BFLOAT16 and self.q.shape[2] <= _MOST_HALF_TILE_HEADS

    @property
    def result(self) -> TensorSpec:
        _, _, heads, width = self.q.shape
        return self.q.replace(shape=[1, self.users, heads, self.latent_width or width], memory_config=self.memory)

    @property
    def _has_paged_defaults(self) -> bool:
        """Short chunks on one core, which latent attention does not take without a config."""
        return bool(self.table) and self.latent_width is None

    @property
    def _asked_chunk(self) -> int:
        return self.config.k_chunk_size if self.config else TILE_SIZE * self._has_paged_defaults

    @property
    def chunk_range(self) -> tuple[int, int]:
        """The keys of the shortest and the longest chunk. Between them, it is the power of two above the position."""
        if self._asked_chunk or not self.table:
            return (size := self._asked_chunk or min(self.keys & -self.keys, _LONGEST_CHUNK)), size
        return TILE_SIZE, 128 if self.fp32_dest else 256

    @cached_property
    def cores(self) -> int:
        """For each user and head of K."""
        spare = cores_of(self.config, self.machine) // (self.users * self.parts * self.k.shape[1])
        most = self.config.max_cores_per_head_batch if self.config else 1 if self._has_paged_defaults else spare
        return max(1, min(spare, most))

    def merges(self) -> list[Merge]:
        """How the cores' states end up in the last one. A child that has no keys is left out when it runs."""
        found = []

        def join(parent: int, rounds: int, first: int, size: int) -> int:
            """Merge the block of `size` cores from `first` into a parent. Returns the parent's rounds so far."""
            top, child_rounds, half = first + size - 1, 0, 1
            while half < size:
                child_rounds = join(top, child_rounds, top + 1 - 2 * half, half)
                half *= 2
            found.append(Merge(max(rounds, child_rounds), parent, top))
            return found[-1].round + 1

        root = rest = self.cores - 1
        rounds = 0
        while rest:
            size = rest & -rest
            rest -= size
            rounds = join(root, rounds, rest, size)
        return found

    def hazards(self) -> Iterator[str]:
        q = self.q.shape
        if self.mask and self.mask.shape[1] > 1:
            yield (
                f"attn_mask is {list(self.mask.shape)}, but the chip takes dim 1 to be 1, so it reads only the first "
                f"{self.mask.shape[0]} of these masks. Make it [{self.users}, 1, {q[2]}, {self.keys}]"
            )
        if self.mask and self.mask.shape[3] != self.keys:
            yield (
                f"attn_mask has {self.mask.shape[3]} columns, but the chip reads one for each key that the page table "
                f"reaches, and returns garbage. Give it {self.keys}"
            )
        if self.small_page and self.window:
            yield (
                f"pages of {self.small_page} rows are padded to {TILE_SIZE}, and sliding_window_size counts the "
                f"padding too, as on the chip. Use pages of a multiple of {TILE_SIZE} rows"
            )
        if self.share_cache and q[1] > 1:
            yield f"share_cache returns only one of the {q[1]} users, with values that no rule gives; repeat the cache"
        if shards := self.q.memory_config.shard_spec:
            yield from self._stray_queries(shards)
        yield from missing_copies("cur_pos_tensor", self.positions if self.causal else None, self._working_cores())
        yield from missing_copies("page_table_tensor", self.table, self._working_cores())

    @property
    def _grid(self) -> CoreRangeSet:
        size = self.config.compute_with_storage_grid_size if self.config else self.machine.grid
        return (self.config and self.config.sub_core_grids) or rectangle(*core_coord("the grid", size)._xy)

    def _working_cores(self) -> Iterator[Core]:
        yield from cores_in_order(self._grid)[: self.users * self.parts * self.k.shape[1] * self.cores]

    def _stray_queries(self, shards: ShardSpec) -> Iterator[str]:
        grid = self._grid
        held, read = cores_in_order(shards.grid, shards.orientation), cores_in_order(grid)
        height, count = self.q.padded_shape[2] // self.parts, self.users * self.parts
        one_each = shards.shape[0] == height or (count == 1 and shards.shape[0] > height)
        if held[:count] != read[:count] or not one_each:
            yield (
                f"input_tensor_q is in {self.q.memory_config}, but the chip reads one user from each of the first "
                f"{count} cores of {grid}, row by row, and returns garbage. Put ROW_MAJOR shards of {height} rows "
                "there, or name its cores in sub_core_grids"
            )

    def circular_buffers(self) -> dict[str, int]:
        d, out, whole = tiles(self.q.shape[3]), tiles(self.result.shape[3]), TILE_BYTES[DataType.BFLOAT16]
        r, c = ceil_div(tiles(self.q.shape[2]), self.parts), self.chunk_range[1] // TILE_SIZE
        t, q_bytes = (whole // 2, whole // 2) if self.half_tiles else (whole, TILE_BYTES[self.q.dtype])
        # Sharded ones are read where they lie.
        positions, table = (None if x and x.memory_config.is_sharded() else x for x in (self.positions, self.table))
        return {
            "Q": 2 * r * d * q_bytes,
            "K and V": 2 * c * (d * TILE_BYTES[self.k.dtype] + out * TILE_BYTES[self.v.dtype]),
            "scores": r * c * t,
            "masks": r
            * c
            * ((TILE_BYTES[self.mask.dtype] if self.mask else t) + t * (bool(self.window) + bool(self.small_page))),
            "running sums": t * (4 * r * out + 11 * r + 2) + whole,
            "other cores' sums": t * (self.cores - 1) * r * (out + 2),
            "sink": r * t * bool(self.sink),
            "result": r * out * TILE_BYTES[self.q.dtype] * (not self.memory.is_sharded()),
            "indices": 2 * row_bytes(positions, self.machine) + row_bytes(table, self.machine),
        }
