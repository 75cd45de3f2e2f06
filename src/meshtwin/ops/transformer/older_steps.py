"""Steps that Falcon and the first BERTs call, put together from newer ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.declaration import Like, example, keyword, op
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.data_movement.permuting import permute
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.eltwise import binary
from meshtwin.ops.matmul.matmul import matmul
from meshtwin.runtime.guesses import LastBits, admit
from meshtwin.runtime.mesh import open_mesh
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BcastOpDim,
    BcastOpMath,
    CoreCoord,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    WormholeComputeKernelConfig,
    num_cores_to_corerangeset,
)

_MATH = {BcastOpMath.ADD: binary.add, BcastOpMath.SUB: binary.subtract, BcastOpMath.MUL: binary.mul}
_SPREAD = {BcastOpDim.H: (-2,), BcastOpDim.W: (-1,), BcastOpDim.HW: (-2, -1)}


def _in_dram(name: str, x: Tensor) -> Tensor:
    if x.layout is not Layout.TILE or len(x.shape) < 2:
        raise Refusal(f"{name} is {list(x.shape)} in {x.layout}; give tiles of at least 2 dims")
    return to_memory_config(x, DRAM_MEMORY_CONFIG)


def _placed(result: Tensor, memory: MemoryConfig, into: Tensor | None) -> Tensor:
    return to_memory_config(result, memory) if into is None else copy(result, into)


def _first(shape: Sequence[int], dim: BcastOpDim) -> list[int]:
    return [1 if n - len(shape) in _SPREAD[dim] else size for n, size in enumerate(shape)]


def _ideal_bcast(a: torch.Tensor, b: torch.Tensor, math_op: BcastOpMath, dim: BcastOpDim) -> torch.Tensor:
    return getattr(torch, math_op.name.lower())(a, b[tuple(map(slice, _first(b.shape, dim)))])


@op(
    example(Like((1, 2, 40, 64)), Like((1, 1, 32, 64)), BcastOpMath.ADD, BcastOpDim.H),
    example(Like((1, 2, 40, 64)), Like((1, 2, 40, 1)), BcastOpMath.MUL, BcastOpDim.W),
    ideal=_ideal_bcast,
    verified=None,
    error=0.02,
    stepwise=True,
    guesses=["every call"],
)
def bcast(
    input_a: Tensor,
    input_b: Tensor,
    math_op: BcastOpMath,
    dim: BcastOpDim,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """`add`, `sub` or `mul` with the first row (`H`), column (`W`) or value (`HW`) of each matrix of `input_b`."""
    a, b = _in_dram("input_a", input_a), _in_dram("input_b", input_b)
    if any(b.shape[each] > TILE_SIZE for each in _SPREAD[dim]):
        raise Refusal(f"input_b is {list(b.shape)}; for {dim}, give it one tile in that direction")
    b = slicing.slice(b, [0] * len(b.shape), _first(list(b.shape), dim))
    result = _MATH[math_op](a, b)
    if result.shape != a.shape:
        raise Refusal(f"input_b is {list(input_b.shape)}, which does not broadcast to {list(a.shape)}; swap the two")
    admit("bcast", [LastBits("its kernel, which is taken to round as the newer ops do")])
    own = input_a.memory_config()
    keeps_shards = memory_config is not None and memory_config.is_sharded() and own.is_sharded()
    return _placed(result, own if keeps_shards else memory_config or own, output_tensor)


def _ideal_by_user(a: torch.Tensor, b: torch.Tensor, **_: Any) -> torch.Tensor:
    return torch.einsum("qhuk,uhkn->qhun", a, b.repeat_interleave(a.shape[1] // b.shape[1], 1))


_OPTIONS = (
    keyword("memory_config", MemoryConfig),
    keyword("dtype", DataType),
    keyword("compute_kernel_config", WormholeComputeKernelConfig),
)


def _by_user(kv_heads: int) -> Any:
    operands = Like((1, 4, 32, 32)), Like((32, kv_heads, 32, 32))
    given = example(*operands, compute_with_storage_grid_size=CoreCoord(8, 8))
    return op(
        given,
        ideal=_ideal_by_user,
        verified=None,
        error=0.03,
        within="experimental",
        options=_OPTIONS,
        stepwise=True,
        guesses=["every call"],
    )


def _products(name: str, left: Tensor, right: Tensor, into: Tensor | None, options: dict[str, Any]) -> Tensor:
    a, b = _in_dram("input_tensor_a", left), _in_dram("input_tensor_b", right)
    fits = len(a.shape) == len(b.shape) == 4 and 0 not in b.shape and a.shape[0] == 1 and a.shape[1] % b.shape[1] == 0
    if not fits or (a.shape[2], a.shape[3]) != (b.shape[0], b.shape[2]) or a.shape[2] % TILE_SIZE:
        raise Refusal(
            f"the inputs are {list(a.shape)} and {list(b.shape)}; give [1, heads, users, K] and [users, key heads, K, "
            "N], with a multiple of 32 users"
        )
    (_, heads, users, depth), memory = a.shape, options.pop("memory_config") or left.memory_config()
    grouped = reshape(permute(a, (2, 0, 1, 3)), [users, b.shape[1], heads // b.shape[1], depth])
    result = permute(reshape(matmul(grouped, b, **options), [users, 1, heads, b.shape[3]]), (1, 2, 0, 3))
    admit(name, [LastBits("its order of sums and its default fidelity, which are taken to be matmul's")])
    if memory.is_sharded() and memory.shard_spec is None:
        cores = num_cores_to_corerangeset(
            heads, open_mesh("input_tensor_a", left.mesh).compute_with_storage_grid_size()
        )
        shards = ShardSpec(cores, list(result.padded_shape)[2:], ShardOrientation.COL_MAJOR)
        if (own := left.memory_config().shard_spec) is not None:
            shards = ShardSpec(own.grid, shards.shape, own.orientation)
        memory = MemoryConfig(memory.memory_layout, memory.buffer_type, shards)
    return _placed(result, memory, into)


@_by_user(2)
def group_attn_matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    compute_with_storage_grid_size: CoreCoord,
    optional_output_tensor: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Each user's row of a [1, heads, users, K], times that user's own matrix of a [users, key heads, K, N]."""
    return _products("group_attn_matmul", input_tensor_a, input_tensor_b, optional_output_tensor, options)


@_by_user(1)
def attn_matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    compute_with_storage_grid_size: CoreCoord,
    output_tensor: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`group_attn_matmul` with one key head."""
    if len(input_tensor_b.shape) == 4 and input_tensor_b.shape[1] != 1:
        raise Refusal(f"input_tensor_b is {list(input_tensor_b.shape)}; for several key heads, use group_attn_matmul")
    return _products("attn_matmul", input_tensor_a, input_tensor_b, output_tensor, options)
