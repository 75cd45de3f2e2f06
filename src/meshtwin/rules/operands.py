"""What these ops ask of an operand."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol

from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.spec import BufferType, DataType, Layout, MemoryConfig, Refusal, ShardSpec, TensorSpec
from meshtwin.spec.shapes import Sizes

PLAIN_FLOATS = DataType.BFLOAT16, DataType.FLOAT32
NO_BF4 = *PLAIN_FLOATS, DataType.BFLOAT8_B
ANY_FLOAT = *NO_BF4, DataType.BFLOAT4_B


class Named(Protocol):
    """A tensor argument."""

    name: str
    spec: TensorSpec
    shape: Sizes
    dtype: DataType
    layout: Layout
    memory_config: MemoryConfig


def check_dtype(x: Named, dtypes: Collection[DataType]) -> None:
    if x.dtype not in dtypes:
        raise Refusal(f"{x.name} is {x.dtype}; use {' or '.join(each.name.lower() for each in dtypes)}")


def check_layout(x: Named, layout: Layout) -> None:
    if x.layout is not layout:
        raise Refusal(f"{x.name} is {x.layout}; convert it with to_layout({x.name}, {layout.name}_LAYOUT)")


def check_not_empty(name: str, shape: Sequence[int]) -> None:
    if 0 in shape:
        raise Refusal(f"{name} is {list(shape)}, and the op takes no empty tensor; give each dim a size of 1 or more")


def check_tiles(x: Named, form: str, dtypes: Collection[DataType]) -> None:
    check_form(x, form, dtypes, Layout.TILE)


def check_form(x: Named, form: str, dtypes: Collection[DataType], layout: Layout) -> None:
    """`form` is a shape such as "1, B, H, D". Its numbers are required."""
    check_dtype(x, dtypes)
    check_layout(x, layout)
    dims = form.split(", ")
    if len(x.shape) != len(dims) or any(
        dim.isdigit() and int(dim) != size for dim, size in zip(dims, x.shape, strict=True)
    ):
        raise Refusal(f"{x.name} is {list(x.shape)}; give it the shape [{form}]")
    check_not_empty(x.name, x.shape)


def check_interleaved(x: Named) -> None:
    if x.memory_config.is_sharded():
        raise Refusal(f"{x.name} is in {x.memory_config}; move it to interleaved memory with to_memory_config")


def height_shards(x: Named) -> ShardSpec:
    memory = x.memory_config
    if memory.memory_layout is not HEIGHT or memory.shard_spec is None or memory.buffer_type is BufferType.DRAM:
        raise Refusal(f"{x.name} is in {memory}; shard it by HEIGHT in L1 with to_memory_config")
    return memory.shard_spec


def per_user_shards(x: Named) -> ShardSpec:
    """Those of a [1, B, H, D] that has one user on each core."""
    shards, (_, users, *shape) = height_shards(x), x.spec.padded_shape
    if list(shards.shape) != shape or shards.num_cores() != users:
        raise Refusal(
            f"{x.name} {list(x.shape)} is in {x.memory_config}; put one user on each core, in shards of {shape} "
            f"on exactly {users} cores"
        )
    return shards


def check_disjoint(one: Named, other: Named) -> None:
    if both := set(cores_in_order(height_shards(one).grid)) & set(cores_in_order(height_shards(other).grid)):
        raise Refusal(f"{one.name} and {other.name} both have shards on core {min(both)}; give each its own cores")
