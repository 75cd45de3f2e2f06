"""Ring-distributed attention: a prefill of which each device takes two parts."""

from __future__ import annotations

from dataclasses import dataclass, field

from meshtwin.ops.transformer.rules.sdpa_common import row_bytes
from meshtwin.ops.transformer.rules.sdpa_prefill import Prefill
from meshtwin.spec import BufferType, DataType, MeshShape, Refusal
from meshtwin.spec.dtypes import TILE_BYTES, tiles

_LARGEST_RING = 32


@dataclass(frozen=True)
class RingPrefill(Prefill):
    """In either register it cuts its work as the 32-bit prefill does, so give it `fp32_dest`."""

    ring_size: int = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        size, rows, chunk = self.ring_size, self.q.shape[2], self.chunk_sizes[0]
        for name, x in {"input_tensor_q": self.q, "input_tensor_k": self.k, "input_tensor_v": self.v}.items():
            if x.dtype is not self.q.dtype:
                raise Refusal(f"{name} is {x.dtype} and input_tensor_q is {self.q.dtype}; give all three one dtype")
            if x.memory_config.buffer_type is not BufferType.DRAM:
                raise Refusal(f"{name} is in {x.memory_config}; move it to DRAM")
        if size % 2 or not 0 < size <= _LARGEST_RING:
            raise Refusal(f"ring_size is {size}; use an even number from 2 to {_LARGEST_RING}")
        if rows % (2 * size * chunk):
            raise Refusal(
                f"input_tensor_q has {rows} rows, and each of its {2 * size} parts must be whole chunks of {chunk}; "
                f"pad it to a multiple of {2 * size * chunk}, or use a smaller q_chunk_size"
            )

    def check_start(self, start: int) -> None:
        """Of the chunked call."""
        (q_chunk, k_chunk), page, rows = self.chunk_sizes, self.k.shape[2], self.q.shape[2]
        if start % q_chunk or start % page or rows % page or (start + rows) % k_chunk:
            raise Refusal(
                f"chunk_start_idx is {start}, and {rows} rows follow; make both whole pages of {page}, the start a "
                f"multiple of q_chunk_size, {q_chunk}, and their sum one of k_chunk_size, {k_chunk}"
            )
        if start + rows > self.reach:
            raise Refusal(
                f"chunk_start_idx is {start}, and {rows} rows follow, but page_table reaches {self.reach} keys; "
                "add pages"
            )

    def places(self, ring_id: int | None, mesh: MeshShape) -> tuple[int, ...]:
        """Each device's number in its ring."""
        size, (rows, columns) = self.ring_size, mesh
        if ring_id is not None and ring_id >= size:
            raise Refusal(f"ring_id is {ring_id}, and ring_size is {size}; use 0 to {size - 1}")
        if ring_id is not None:
            return (ring_id,) * (rows * columns)
        if size not in (rows, columns):
            raise Refusal(f"ring_size is {size}, which no axis of the {rows}x{columns} mesh has; pass ring_id")
        return tuple(divmod(device, columns)[rows != size] for device in range(rows * columns))

    @property
    def part_rows(self) -> int:
        return self.q.shape[2] // (2 * self.ring_size)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:2], 2 * self.part_rows, self.q.shape[3]

    def circular_buffers(self) -> dict[str, int]:
        (q, k), d = self.chunk_tiles, tiles(self.q.shape[3])
        own, bf16 = TILE_BYTES[self.q.dtype], TILE_BYTES[DataType.BFLOAT16]
        return {
            "Q": 2 * q * d * own,
            "K and V": 4 * k * d * own,
            "scores": q * k * bf16,
            "running sums": (2 * q * d + 5 * q + 2) * bf16,
            "result": q * d * own,
            "mask": 2 * bf16,
            "page table": row_bytes(self.table, self.machine),
        }
