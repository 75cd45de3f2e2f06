"""Output specs and refusals of the reductions, argmax and topk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of, distinct_dims
from meshtwin.rules.memory import HEIGHT, WIDTH, check_shards, matrix, refit
from meshtwin.spec import TILE_SIZE, BufferType, DataType, Layout, MemoryConfig, Refusal, ShardSpec, TensorSpec
from meshtwin.spec.dtypes import INTEGERS, tiles
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import items

_REDUCIBLE = (DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.FLOAT32, DataType.INT32, DataType.UINT32)
_MOST_SHORT_INDICES = 1 << 16


def check_dtype(op: str, x: TensorSpec, accepted: Sequence[DataType], what: str = "input_tensor") -> None:
    if x.dtype not in accepted:
        names = ", ".join(each.name.lower() for each in accepted)
        raise Refusal(f"{what} is {x.dtype}, but {op} takes only {names}; convert it with typecast")


def check_interleaved_tiles(op: str, x: TensorSpec, what: str = "input_tensor") -> None:
    if x.memory_config.is_sharded():
        raise Refusal(f"{what} is {x}, but {op} takes interleaved memory; use sharded_to_interleaved")
    if x.layout is not Layout.TILE:
        raise Refusal(f"{what} is {x.layout}, but {op} takes tiles; use to_layout with TILE_LAYOUT")


def reduced_dims(dim: Any, shape: Sizes) -> list[int]:
    """In rising order. A tensor without dims counts as having one."""
    listed = () if dim is None else (dim,) if isinstance(dim, Integral) else items("dim", dim)
    return sorted(distinct_dims("dim", listed, shape or (1,))) or list(range(len(shape) or 1))


def reduced_shape(shape: Sizes, dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(shape) if keepdim or dim not in dims]


def adds_matrices(op: str, x: TensorSpec, dims: Sequence[int], scalar: float) -> bool:
    """Whether outer dims are reduced first, by adding whole tiles."""
    is_plain_sum = op == "sum" and scalar == 1 and x.dtype in (DataType.BFLOAT16, DataType.BFLOAT8_B)
    return is_plain_sum and dims[0] < len(x.shape) - 2


def reads_rows(op: str, x: TensorSpec, dims: Sequence[int], scalar: float) -> bool:
    """Whether a row-major input is reduced as it lies. Any other is made tiles first."""
    has_kernel = op in ("sum", "mean") and x.layout is Layout.ROW_MAJOR and x.dtype not in INTEGERS
    return has_kernel and list(dims) != [len(x.shape) - 2, len(x.shape) - 1] and not adds_matrices(op, x, dims, scalar)


def reduction_spec(
    op: str,
    x: TensorSpec,
    dims: Sequence[int],
    keepdim: bool,
    fast: bool,
    memory: MemoryConfig | None,
    layout: Layout,
) -> TensorSpec:
    check_dtype(op, x, [each for each in _REDUCIBLE if op != "mean" or each not in INTEGERS])
    rank = len(x.shape)
    if op in ("max", "min") and any(x.shape[dim] == 0 for dim in dims if rank):
        raise Refusal(f"input_tensor is {list(x.shape)}, and an empty dim has no {op}; reduce over another dim")
    if op == "min" and fast and x.dtype is DataType.FLOAT32:
        raise Refusal("min of float32 has no fast_and_approximate_mode; leave it out")
    _check_fillable(op, x)
    result = TensorSpec(reduced_shape(x.shape, dims, keepdim), x.dtype, layout)
    memory = memory or x.memory_config
    if memory.is_sharded() and (memory.shard_spec is None or memory == x.memory_config):
        memory = _shrunk(memory._with_shards(x.memory_config.shard_spec), result, rank - 2 in dims, rank - 1 in dims)
    if memory.memory_layout is HEIGHT and memory.shard_spec and dims[-1] >= rank - 2 and matrix(result)[0] == TILE_SIZE:
        # TTNN works the kind out anew from the shards, and calls a single row of them WIDTH.
        memory = MemoryConfig(WIDTH, memory.buffer_type, memory.shard_spec)
    return result.replace(memory_config=memory)


def _check_fillable(op: str, x: TensorSpec) -> None:
    """A reduction first fills the padding of its tiles."""
    memory, is_ragged = x.memory_config, any(size % TILE_SIZE for size in x.shape[-2:])
    in_l1_shards = memory.is_sharded() and memory.buffer_type is BufferType.L1
    if in_l1_shards and x.layout is Layout.TILE and is_ragged and math.prod(x.shape[:-2]) > 1:
        raise Refusal(
            f"input_tensor is {list(x.shape)} in {memory}, but of sharded matrices that are not whole tiles, {op} "
            "takes only one; use sharded_to_interleaved"
        )


def _shrunk(memory: MemoryConfig, result: TensorSpec, down: bool, across: bool) -> MemoryConfig:
    """The input's shards, one tile long on each reduced side, or if those cannot hold the result, others that do."""
    if (shards := memory.shard_spec) is None:
        return memory
    shape = [TILE_SIZE if reduced else size for size, reduced in zip(shards.shape, (down, across), strict=True)]
    shrunk = memory._with_shards(ShardSpec(shards.grid, shape, shards.orientation))
    try:
        check_shards(result.replace(memory_config=shrunk))
    except Refusal:
        return refit(memory, result)
    return shrunk


def argmax_spec(
    x: TensorSpec, dim: Any, keepdim: bool, memory: MemoryConfig | None, into: TensorSpec | None
) -> tuple[TensorSpec, list[int]]:
    """The result, and the dims that it counts through."""
    floats = DataType.BFLOAT16, DataType.FLOAT32
    if x.layout is Layout.TILE:
        check_dtype("argmax of tiles", x, floats)
        if dim is None:
            raise Refusal("argmax of tiles needs a dim; give one, or use to_layout(input_tensor, ROW_MAJOR_LAYOUT)")
    _check_interleaved("argmax", x.memory_config, "input_tensor")
    dims = reduced_dims(None, x.shape) if dim is None else [dim_of("dim", dim, x.shape or (1,))]
    if any(x.shape[each] == 0 for each in dims if x.shape):
        raise Refusal(f"input_tensor is {list(x.shape)}, and an empty dim has no argmax; choose another dim")
    memory = requested("output_tensor", into, None, memory)[1] or x.memory_config
    _check_interleaved("argmax", memory, "memory_config")
    result = TensorSpec(reduced_shape(x.shape, dims, keepdim), DataType.UINT32, Layout.ROW_MAJOR, memory)
    if into is not None:
        check_destination("output_tensor", into, result)
    return result, dims


def topk_specs(
    x: TensorSpec,
    k: int,
    dim: int,
    memory: MemoryConfig | None,
    names: TensorSpec | None,
    into: Sequence[TensorSpec | None],
) -> list[TensorSpec]:
    """The values and the indices. `names` is the indices_tensor."""
    if x.layout is not Layout.TILE:
        raise Refusal(f"input_tensor is {x.layout}, but topk takes tiles; use to_layout(input_tensor, TILE_LAYOUT)")
    check_dtype("topk", x, _REDUCIBLE[:3])
    _check_interleaved("topk", x.memory_config, "input_tensor")
    size = (x.shape or (1,))[dim]
    if k > size:
        raise Refusal(f"k is {k}, but dim {dim} of input_tensor {list(x.shape)} has {size} values; use at most that")
    shape = [k if each == dim else other for each, other in enumerate(x.shape)]
    short = x.dtype is not DataType.FLOAT32 and size <= _MOST_SHORT_INDICES
    wide = [each.dtype for each in (into[1], names) if each and each.dtype in (DataType.UINT32, DataType.INT32)]
    counts = wide[0] if wide else DataType.UINT16 if short else DataType.UINT32
    if names is not None:
        dtypes = [DataType.UINT16] if counts is DataType.UINT16 else [DataType.UINT32, DataType.INT32]
        if names.shape != x.shape or names.layout is not Layout.TILE or names.dtype not in dtypes:
            raise Refusal(f"indices_tensor is {names}; give tiles of {dtypes[0]} in the input's shape, {list(x.shape)}")
    specs = []
    for name, dtype, given in zip(("output_tensor[0]", "output_tensor[1]"), (x.dtype, counts), into, strict=True):
        specs.append(TensorSpec(shape, dtype, Layout.TILE, requested(name, given, None, memory)[1] or x.memory_config))
        if given is not None:
            check_destination(name, given, specs[-1])
    return specs


def topk_cores(shape: Sequence[int], dim: int, k: int, across: int, down: int) -> int:
    """How many cores share each row, of a grid of this size."""
    others = list(shape)
    width, others[dim] = shape[dim], shape[-1]  # the last dim takes its place
    *batch, height = [1, *others[:-1]]
    is_long = width >= 8192 or (width >= 1024 and math.prod(batch) * tiles(height) <= 2)
    if not is_long or width.bit_count() != 1 or width > 32768 or k > 2 * TILE_SIZE:
        return 1
    fitting = {x * y for x in range(1, across) for y in range(1, down - 1)}
    counts = [each for each in sorted(fitting) if each.bit_count() == 1 and 2 <= each <= tiles(width) // 2]
    return min(counts, key=lambda cores: 7 * tiles(width) // cores + 2 * cores, default=1)


def _check_interleaved(op: str, memory: MemoryConfig, name: str) -> None:
    if memory.is_sharded():
        raise Refusal(f"{name} is {memory}, but {op} takes no shards; use interleaved memory")
