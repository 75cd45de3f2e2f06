"""Positions and page tables that are sharded by height, with a whole copy on each core."""

from __future__ import annotations

from collections.abc import Iterable

from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.shard_cores import Core, cores_in_order
from meshtwin.spec import BufferType, DataType, Layout, Refusal, TensorSpec


def copies(x: TensorSpec) -> int:
    shards = x.memory_config.shard_spec
    return 1 if shards is None else shards.num_cores()


def check_copies(name: str, x: TensorSpec, dtype: DataType, rows: int) -> None:
    """Of a sharded tensor, each of whose copies must have so many rows."""
    memory, shards = x.memory_config, x.memory_config.shard_spec
    if x.dtype is not dtype or x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"{name} is {x}; when it is sharded, make it {dtype.name.lower()} in ROW_MAJOR_LAYOUT")
    if shards is None or memory.memory_layout is not HEIGHT or memory.buffer_type is BufferType.DRAM:
        raise Refusal(f"{name} is in {memory}; shard it by HEIGHT in L1, or put it in DRAM_MEMORY_CONFIG")
    if len(x.shape) != 2 or x.shape[0] != rows * copies(x) or shards.shape[0] != rows:
        raise Refusal(
            f"{name} is {list(x.shape)}, in shards of {list(shards.shape)} on {copies(x)} cores, and each core needs a "
            f"whole copy; make it [{rows * copies(x)}, {x.shape[-1]}], in shards of [{rows}, {x.shape[-1]}]"
        )


def missing_copies(name: str, x: TensorSpec | None, readers: Iterable[Core]) -> list[str]:
    """The hazard, if one of these cores has no copy."""
    shards = x and x.memory_config.shard_spec
    if shards and (missing := set(readers) - set(cores_in_order(shards.grid))):
        return [
            f"each core reads its own shard of {name}, and core {min(missing)} has none, so the chip reads whatever "
            f"lies there; put a copy on each core that the op uses, or put {name} in DRAM_MEMORY_CONFIG"
        ]
    return []
