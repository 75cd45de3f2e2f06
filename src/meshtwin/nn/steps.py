"""Where a pass stands in the users' sequences, and the ops in which attention's prefill and decode differ."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from meshtwin.nn.chip import TILE
from meshtwin.nn.heads import Heads
from meshtwin.nn.layer import check_count, count_rows, listed
from meshtwin.nn.pages import PageTable
from meshtwin.nn.rotary import Angles, Rotary
from meshtwin.nn.sharding import cast, free, integers
from meshtwin.nn.target import ttnn

MAX_USERS = TILE
PREFILL_BLOCK = 64  # the queries, and the keys, that attention takes at a time
_WINDOW_BLOCK = 128  # with a window, the size that TTNN would choose lets later keys through


class Lookup(NamedTuple):
    """What attention's products need besides the queries."""

    keys: ttnn.Tensor
    values: ttnn.Tensor
    scale: float
    window: int | None
    compute: ttnn.WormholeComputeKernelConfig
    sinks: ttnn.Tensor | None = None


class Positions:
    """The page table of `users` sequences, each as long as the rotary tables. It makes the steps that layers take.

    A position is a place in the cache. The rotary embedding turns a token by that too, unless it has a position id.
    """

    def __init__(self, rotary: Rotary, users: int = 1) -> None:
        check_count("users", users, 1, MAX_USERS)
        self.rotary, self.users, self.context = rotary, users, rotary.context
        self._mesh = rotary.mesh_device
        self.table = PageTable(self._mesh, users, self.context)
        self.pages = self.table.count
        self._positions = integers([0] * users, ttnn.int32, self._mesh)
        self._table_rows = integers([[0] * users], ttnn.uint32, self._mesh)

    def prefill(
        self, rows: int, *, user: int = 0, start: int = 0, position_ids: Sequence[int] | None = None
    ) -> Prefill:
        """The step for `rows` positions of one user, from `start`, which is a multiple of 64."""
        check_count("user", user, 0, self.users - 1)
        check_count("start", start, 0, self.context - 1)
        check_count("rows", rows, 1, self.context - start)
        if start % PREFILL_BLOCK:
            raise ValueError(f"start is {start}; it must be a multiple of {PREFILL_BLOCK}")
        ids = self.checked_ids(position_ids, range(start, start + rows))
        new = self.table.to_overwrite(user, start, start + rows)
        pages, new_pages = (integers([each], ttnn.int32, self._mesh) for each in (self.table.rows[user], new))
        angles = self.rotary.by_row(integers([ids], ttnn.uint32, self._mesh))
        return Prefill(self.rotary, angles, pages, new_pages, start)

    def move_to(self, positions: Sequence[int], position_ids: Sequence[int] | None = None) -> None:
        """Give each user's position for the next decode. At -1, a user is idle."""
        if len(positions) != self.users:
            raise ValueError(f"there are {len(positions)} positions for {self.users} users; give -1 for an idle one")
        for position in positions:
            check_count("a position", position, -1, self.context - 1)
        ids = self.checked_ids(position_ids, [max(each, 0) for each in positions])
        ttnn.copy_host_to_device_tensor(integers(positions, ttnn.int32), self._positions)
        ttnn.copy_host_to_device_tensor(integers([ids], ttnn.uint32), self._table_rows)

    def decode(self) -> Decode:
        """The step for one token of each user. It needs nothing of the host, so a trace of it follows `move_to`."""
        return Decode(self.rotary, self.rotary.by_user(self._table_rows), self.table.tensor, self._positions)

    def deallocate(self) -> None:
        """Free the page table for good."""
        free(self.table.tensor, self._positions, self._table_rows)

    def checked_ids(self, position_ids: Sequence[int] | None, positions: Sequence[int]) -> list[int]:
        """The rows of the rotary tables for tokens at these positions."""
        if position_ids is None:
            return list(positions)
        if len(ids := listed(position_ids)) != len(positions):
            raise ValueError(f"there are {len(ids)} position_ids for {len(positions)} tokens; give one for each")
        for each in ids:
            check_count("a position id", each, 0, self.context - 1)
        return ids


@dataclass
class _Shared:
    rotary: Rotary
    angles: Angles
    pages: ttnn.Tensor

    def rotate(self, x: ttnn.Tensor) -> ttnn.Tensor:
        return self.rotary(x, self.angles)

    def _options(self, lookup: Lookup, q_block: int, k_block: int) -> dict[str, Any]:
        grid = self.rotary.mesh_device.compute_with_storage_grid_size()
        return {
            "scale": lookup.scale,
            "sliding_window_size": lookup.window,
            "attention_sink": lookup.sinks,
            "compute_kernel_config": lookup.compute,
            "memory_config": ttnn.DRAM_MEMORY_CONFIG,
            "program_config": ttnn.SDPAProgramConfig(
                compute_with_storage_grid_size=grid, q_chunk_size=q_block, k_chunk_size=k_block, exp_approx_mode=False
            ),
        }


@dataclass
class Prefill(_Shared):
    """Heads are [1, heads, rows, width], in DRAM."""

    mode: ClassVar[str] = "prefill"
    memory: ClassVar[ttnn.MemoryConfig] = ttnn.DRAM_MEMORY_CONFIG
    new_pages: ttnn.Tensor
    start: int

    def split_heads(self, qkv: ttnn.Tensor, heads: Heads) -> Sequence[ttnn.Tensor]:
        return ttnn.experimental.nlp_create_qkv_heads(
            qkv, num_heads=heads.q, num_kv_heads=heads.kv, transpose_k_heads=False, memory_config=self.memory
        )

    def by_head(self, norm: Callable[[ttnn.Tensor], ttnn.Tensor], x: ttnn.Tensor) -> ttnn.Tensor:
        return norm(x)

    def remember(self, cache: ttnn.Tensor, fresh: ttnn.Tensor) -> None:
        ttnn.experimental.paged_fill_cache(cache, cast(fresh, cache.dtype), self.new_pages, batch_idx=0)

    def attend(self, q: ttnn.Tensor, lookup: Lookup) -> ttnn.Tensor:
        q = q if lookup.keys.dtype == ttnn.bfloat16 else cast(q, ttnn.bfloat8_b)
        return ttnn.transformer.chunked_scaled_dot_product_attention(
            q, lookup.keys, lookup.values, self.pages, self.start, **self._options(lookup, PREFILL_BLOCK, PREFILL_BLOCK)
        )

    def join_heads(self, x: ttnn.Tensor) -> ttnn.Tensor:
        return ttnn.experimental.nlp_concat_heads(x, memory_config=self.memory)


@dataclass
class Decode(_Shared):
    """Heads are [1, users, heads, width], with one user on each core."""

    mode: ClassVar[str] = "decode"
    memory: ClassVar[ttnn.MemoryConfig] = ttnn.L1_MEMORY_CONFIG
    positions: ttnn.Tensor

    def split_heads(self, qkv: ttnn.Tensor, heads: Heads) -> Sequence[ttnn.Tensor]:
        if (rows := count_rows(qkv.shape)) != self.positions.shape[-1]:
            raise ValueError(f"x has {rows} rows; a decode takes one for each of the {self.positions.shape[-1]} users")
        return ttnn.experimental.nlp_create_qkv_heads_decode(
            qkv, num_heads=heads.q, num_kv_heads=heads.kv, memory_config=self.angles.cos.memory_config()
        )

    def by_head(self, norm: Callable[[ttnn.Tensor], ttnn.Tensor], x: ttnn.Tensor) -> ttnn.Tensor:
        """TTNN's norms take no tensor that is sharded by height."""
        return ttnn.to_memory_config(norm(ttnn.to_memory_config(x, ttnn.DRAM_MEMORY_CONFIG)), x.memory_config())

    def remember(self, cache: ttnn.Tensor, fresh: ttnn.Tensor) -> None:
        ttnn.experimental.paged_update_cache(cache, fresh, update_idxs_tensor=self.positions, page_table=self.pages)

    def attend(self, q: ttnn.Tensor, lookup: Lookup) -> ttnn.Tensor:
        options = self._options(lookup, 0, _WINDOW_BLOCK if lookup.window else 0)
        return ttnn.transformer.paged_scaled_dot_product_attention_decode(
            q, lookup.keys, lookup.values, self.pages, cur_pos_tensor=self.positions, **options
        )

    def join_heads(self, x: ttnn.Tensor) -> ttnn.Tensor:
        """`nlp_concat_heads_decode` would need a move on either side, and would give 32 rows however few the users."""
        _, users, heads, width = x.shape
        return ttnn.reshape(x, [1, 1, users, heads * width])


ForwardStep = Prefill | Decode
