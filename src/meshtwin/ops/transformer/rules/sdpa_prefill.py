"""Prefill: many rows of queries, in chunks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from meshtwin.ops.transformer.rules.sdpa_common import (
    DTYPES,
    check_indices,
    check_mask_alone,
    check_operands,
    check_sink,
    cores_of,
    paged_keys,
    row_bytes,
)
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    DataType,
    Machine,
    MemoryConfig,
    Refusal,
    SDPAProgramConfig,
    TensorSpec,
    Topic,
)
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles, whole_tiles

_SUBBLOCKS = (
    *((2, 4), (4, 2), (1, 8), (8, 1), (1, 7), (7, 1), (2, 3), (3, 2), (1, 6), (6, 1)),
    *((1, 5), (5, 1), (2, 2), (1, 4), (4, 1), (1, 3), (3, 1), (1, 2), (2, 1), (1, 1)),
)
_BF16, _F32, _BF4 = (TILE_BYTES[each] for each in (DataType.BFLOAT16, DataType.FLOAT32, DataType.BFLOAT4_B))


def _subblock(height: int, width: int, tallest: int = 8) -> tuple[int, int]:
    return next((h, w) for h, w in _SUBBLOCKS if h <= tallest and height % h == width % w == 0)


@dataclass(frozen=True)
class Prefill:
    q: TensorSpec
    k: TensorSpec
    v: TensorSpec
    mask: TensorSpec | None
    table: TensorSpec | None  # of pages, for the chunked call
    causal: bool
    window: int  # or 0
    config: SDPAProgramConfig | None
    fp32_dest: bool
    machine: Machine
    sink: TensorSpec | None = None
    latent_width: int | None = None  # head_dim_v

    def __post_init__(self) -> None:
        q, k, mask = self.q, self.k, self.mask
        check_operands(q, k, self.v, mask, q.shape[1] if len(q.shape) == 4 else 0, self.latent_width)
        check_mask_alone(mask, self.causal)
        cores_of(self.config, self.machine)
        for name, x in {"input_tensor_q": q, "input_tensor_k": k, "input_tensor_v": self.v}.items():
            if x.memory_config.is_sharded():
                raise Refusal(f"{name} is in {x.memory_config}; prefill takes interleaved tensors, so move it first")
        if q.shape[-1] % TILE_SIZE:
            raise Refusal(f"the heads are {q.shape[-1]} wide; pad them to a multiple of {TILE_SIZE}")
        if any(size % TILE_SIZE or not size for size in self.chunk_sizes):
            raise Refusal(
                f"q_chunk_size and k_chunk_size are {self.chunk_sizes}; use positive multiples of {TILE_SIZE}"
            )
        name, users = ("input_tensor_k", k) if self.table is None else ("page_table_tensor", self.table)
        if self.table is not None:
            check_indices(name, self.table, rank=2)
            paged_keys(k, self.table)
        if users.shape[0] != q.shape[0]:
            raise Refusal(f"input_tensor_q has {q.shape[0]} users and {name} {users.shape[0]}; give them one dim 0")
        if self.table is None and self.causal and q.shape[2] != k.shape[2]:
            raise Refusal(
                f"input_tensor_q has {q.shape[2]} rows and input_tensor_k {k.shape[2]}; causal attention needs as "
                "many. Pass is_causal=False, or use chunked_scaled_dot_product_attention"
            )
        if mask is not None:
            self._check_mask(mask)
        if self.sink is not None:
            check_sink(self.sink, DTYPES, self.sink.shape == (1, q.shape[1], 1, 1), f"[1, {q.shape[1]}, 1, 1]")

    def _check_mask(self, mask: TensorSpec) -> None:
        (users, heads, rows, _), keys = self.q.shape, self.k.shape[2]
        if mask.shape[0] not in (1, users) or mask.shape[1] not in (1, heads) or mask.shape[2:] != (rows, keys):
            raise Refusal(f"attn_mask is {list(mask.shape)}; make it [{users} or 1, {heads} or 1, {rows}, {keys}]")
        if mask.memory_config.buffer_type is not BufferType.DRAM:
            raise Refusal(f"attn_mask is in {mask.memory_config}; move it to DRAM")
        if self.window:
            raise Refusal(f"attn_mask is given with sliding_window_size={self.window}; put the window into the mask")

    @property
    def result_shape(self) -> tuple[int, ...]:
        """Before any heads are joined."""
        return *self.q.shape[:-1], self.latent_width or self.q.shape[-1]

    def result(self, memory: MemoryConfig | None, joins_heads: bool) -> TensorSpec:
        users, heads, rows, width = self.result_shape
        shape = [users, 1, rows, heads * width] if joins_heads else self.result_shape
        return self.q.replace(shape=shape, memory_config=memory or DRAM_MEMORY_CONFIG)

    @property
    def cores(self) -> int:
        users, heads, rows, _ = self.q.shape
        return min(users * heads * ceil_div(rows, self.chunk_sizes[0]), cores_of(self.config, self.machine))

    @property
    def chunk_sizes(self) -> tuple[int, int]:
        return (self.config.q_chunk_size, self.config.k_chunk_size) if self.config else (TILE_SIZE, TILE_SIZE)

    @property
    def chunk_tiles(self) -> tuple[int, int]:
        """Of Q and of K."""
        return self.chunk_sizes[0] // TILE_SIZE, self.chunk_sizes[1] // TILE_SIZE

    @property
    def leading_tiles(self) -> int:
        """The first rows of tiles of each chunk of Q, whose product with V the narrow kernel takes in pieces."""
        q = self.chunk_tiles[0]
        h, w = _subblock(q, tiles(self.result_shape[-1]), tallest=2)
        return 2 if h == 1 and w <= 4 and q > 1 else h

    @property
    def reach(self) -> int:
        return paged_keys(self.k, self.table) if self.table else self.k.shape[2]

    @property
    def piece_tiles(self) -> int:
        return _subblock(*self.chunk_tiles)[1]

    def start_problem(self, name: str, start: int) -> str | None:
        """What is wrong with the position at which a chunked call's rows start."""
        reach = self.reach
        if start < 0 or any(start % size for size in self.chunk_sizes):
            return f"{name} is {start}; make it a multiple of both chunk sizes, {self.chunk_sizes}"
        if start + self.q.shape[2] > reach:
            return (
                f"{name} is {start}, and {self.q.shape[2]} rows follow, but the table reaches {reach} keys; add pages"
            )
        return None

    def hazards(self) -> Iterator[str]:
        keys, chunk = self.k.shape[2], self.chunk_sizes[1]
        if self.mask is not None and keys % TILE_SIZE:
            yield (
                f"with a mask, attention also sees the {-keys % TILE_SIZE} zero keys that pad K's last tile, as on the "
                f"chip. Pad K, V and the mask to {whole_tiles(keys)} keys, and hide the new ones in the mask"
            )
        if self.sink is not None and self.fp32_dest and self.sink.dtype is not DataType.BFLOAT16:
            yield f"with fp32_dest_acc_en, the chip misreads an attention_sink of {self.sink.dtype}. Make it bfloat16"
        if self.sees_padded_chunk and keys % chunk and self.q.shape[2] + self.window // 2 > keys:
            yield (
                f"with fp32_dest_acc_en, a centred window also sees the zero keys that pad K's last chunk, as on the "
                f"chip. Use a k_chunk_size that divides {keys}, or a mask"
            )

    @property
    def sees_padded_chunk(self) -> bool:
        return self.fp32_dest and bool(self.window) and not self.causal

    def circular_buffers(self) -> dict[str, int]:
        (users, heads, length, width), (q, k) = self.q.shape, self.chunk_tiles
        d, chunks, q_bytes = tiles(width), ceil_div(tiles(length), q), TILE_BYTES[self.q.dtype]
        out = tiles(self.result_shape[-1])
        doubled = users * heads * chunks > cores_of(self.config, self.machine) or (self.causal and chunks % 2 == 0)
        return {
            "Q": (1 + doubled) * q * d * q_bytes,
            "K and V": 2 * k * (d * TILE_BYTES[self.k.dtype] + out * TILE_BYTES[self.v.dtype]),
            "scores": _F32 * (q * k + 2 * q) if self.fp32_dest else _BF16 * (q * k + 2 * q + 1),
            "running sums": _BF16 * (2 * q * out + 3 * q + 2),
            "result": (q if self.fp32_dest else 2 * self.leading_tiles) * out * q_bytes,
            "mask": self._mask_bytes(),
            "sink": q * TILE_BYTES[self.sink.dtype] if self.sink else 0,
            "page table": row_bytes(self.table, self.machine),
        }

    def doubtful_bytes(self) -> int:
        """The most that was seen beyond `circular_buffers`, by a rule that is not known."""
        if not self.causal or self.window or Topic.PREFILL_BUFFERS not in self.machine.chip.unrecorded:
            return 0
        q, k = self.chunk_sizes
        keeps_a_third_chunk = q == 128 and k <= 256
        return 128 + self.circular_buffers()["K and V"] // 2 if keeps_a_third_chunk else 96

    def _mask_bytes(self) -> int:
        (q, k), lengths = self.chunk_tiles, (self.q.shape[2], self.k.shape[2])
        if self.mask is not None:
            return 2 * q * k * TILE_BYTES[self.mask.dtype]
        padded = not self.causal and any(map(int.__mod__, lengths, self.chunk_sizes))
        if self.causal and not self.window:
            return 2 * _BF16
        if self.fp32_dest:
            return 2 * q * k * _BF4 * bool(self.window or padded)
        return _BF16 * ((5 if self.window else padded) + bool(not self.causal and lengths[1] % TILE_SIZE))
