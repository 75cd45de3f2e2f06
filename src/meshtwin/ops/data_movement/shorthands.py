"""TTNN's other ways to say what an op here already does."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, applied, declare, example
from meshtwin.ops.data_movement import conversion as ops
from meshtwin.ops.data_movement import layouts, reshaping, slicing
from meshtwin.ops.data_movement.joining import repeat
from meshtwin.ops.eltwise import binary
from meshtwin.ops.normalization import softmax
from meshtwin.ops.reduction import ranking, reductions
from meshtwin.runtime.calls import Call, Operand, on_mesh
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.tensor import Tensor, allocated, on_device
from meshtwin.spec import DRAM_MEMORY_CONFIG, TILE_SIZE, CoreRangeSet, DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, instance, integer, integers


def get_memory_config(tensor: Tensor, /) -> MemoryConfig | None:
    """None on the host."""
    return None if instance("tensor", tensor, Tensor).mesh is None else tensor.memory_config()


def is_sharded(tensor: Tensor) -> bool:
    return instance("tensor", tensor, Tensor).is_sharded()


def to_dtype(tensor: Tensor, dtype: DataType) -> Tensor:
    """`typecast` on the host. Block floats come in tiles."""
    if allocated("tensor", tensor).dtype is instance("dtype", dtype, DataType):
        return tensor
    if tensor.mesh is not None:
        raise Refusal("tensor is on a mesh, but to_dtype works on the host; use typecast")
    return ops.typecast(layouts.to_layout(tensor, Layout.TILE) if dtype in BLOCK_FLOATS else tensor, dtype)


@applied
def _copied(tensor: Operand, memory_config: MemoryConfig) -> Call:
    return ops.copied("move", on_mesh("tensor", tensor), tensor.spec.replace(memory_config=memory_config))


def reallocate(tensor: Tensor, memory_config: MemoryConfig | None = None) -> Tensor:
    """Deallocate the tensor, unless it has views, and put its values in the first place that has room."""
    on_device("tensor", tensor)
    arguments.output_options(None, memory_config)
    memory = memory_config or tensor.memory_config()
    if memory.buffer_type is not tensor.memory_config().buffer_type:
        result = _copied(tensor, memory)
        tensor.deallocate()
        return result
    parked = _copied(tensor, DRAM_MEMORY_CONFIG)
    if memory != tensor.memory_config():
        _copied(parked, memory).deallocate()  # whatever refuses it must do so while the tensor is whole
    tensor.deallocate()
    return _copied(parked, memory)


def move(input_tensor: Tensor, *, memory_config: MemoryConfig | None = None) -> Tensor:
    """`reallocate`."""
    return reallocate(allocated("input_tensor", input_tensor), memory_config)


@declare(example(Like(), DataType.BFLOAT8_B), ideal=ops.unchanged, verified=None, within="experimental")
def typecast(
    input_tensor: Tensor,
    dtype: DataType,
    memory_config: MemoryConfig | None = None,
    optional_output_tensor: Tensor | None = None,
) -> Tensor:
    """Converts as `copy` does, and integers as `typecast` does."""
    on_device("input_tensor", input_tensor)
    options = {"memory_config": memory_config, "output_tensor": optional_output_tensor}
    if dtype in arguments.TORCH_INTEGERS or input_tensor.dtype in arguments.TORCH_INTEGERS:
        return ops.typecast(input_tensor, dtype, **options)
    return _converted(input_tensor, instance("dtype", dtype, DataType), **options)


@applied
def _converted(x: Operand, dtype: DataType, memory_config: MemoryConfig | None, output_tensor: Operand | None) -> Call:
    arguments.output_options(dtype, memory_config)
    model = x if output_tensor is None else on_mesh("optional_output_tensor", output_tensor)
    return ops.moved(
        "typecast", x, memory_config or model.memory_config, dtype, "optional_output_tensor", output_tensor
    )


@declare(example(Like((2, 1, 64)), [-1, 5, 64]), ideal=lambda x, shape: x.expand(shape), verified=None)
def expand(input_tensor: Tensor, output_shape: Sequence[int], *, memory_config: MemoryConfig | None = None) -> Tensor:
    """A `repeat` of dims of size 1. With -1, a size stays."""
    wanted = integers("output_shape", output_shape, low=-1)
    shape = allocated("input_tensor", input_tensor).shape
    pairs = list(zip((1,) * (len(wanted) - len(shape)) + shape, wanted, strict=False))
    if len(wanted) < len(shape) or any(old != 1 and new not in (old, -1) for old, new in pairs):
        raise Refusal(f"output_shape is {list(wanted)} for {list(shape)}, but only dims of size 1 can grow; use repeat")
    return repeat(input_tensor, [1 if new in (old, -1) else new for old, new in pairs], memory_config=memory_config)


@declare(example(Like(), [0, 20, 39]), ideal=lambda x, ends: x[tuple(slice(n + 1) for n in ends)], verified=None)
def untilize_with_unpadding(
    input_tensor: Tensor,
    output_tensor_end: Sequence[int],
    *,
    memory_config: MemoryConfig | None = None,
    use_multicore: bool = True,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """`untilize`, up to and including these indices."""
    ends = [each + 1 for each in integers("output_tensor_end", output_tensor_end, high=MAX_SIZE - 1)]
    shape, options = allocated("input_tensor", input_tensor).shape, {"sub_core_grids": sub_core_grids}
    flag("use_multicore", use_multicore)
    if len(ends) == len(shape) and any(map(int.__gt__, ends, shape)):  # it reaches into the padding
        input_tensor = reshaping.reshape(input_tensor, input_tensor.padded_shape)
    if ends == input_tensor.shape:
        return layouts.untilize(input_tensor, memory_config=memory_config, **options)
    rows = layouts.untilize(input_tensor, memory_config=DRAM_MEMORY_CONFIG, **options)
    return slicing.slice(rows, [0] * len(ends), ends, memory_config=memory_config or input_tensor.memory_config())


def _moe_ideal(x: torch.Tensor, experts: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    values, indices = (x + experts).bfloat16().double().sort(stable=True, descending=True)
    return (torch.softmax(values[..., :TILE_SIZE] + places, -1) * (indices[..., :TILE_SIZE] == 0)).sum(-1, keepdim=True)


_GATES = Like((1, 1, 32, 64), dtype=DataType.BFLOAT16)
_OPEN = _GATES._replace(shape=(1, 1, 1, 64), low=0, high=0)


@declare(
    example(_GATES, _OPEN, _OPEN._replace(shape=(1, 1, 1, 32))),
    ideal=_moe_ideal,
    verified=None,
    error=softmax.FAST_EXP,
)
def moe(
    input_tensor: Tensor,
    expert_mask_tensor: Tensor,
    topk_mask_tensor: Tensor,
    k: int = 32,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """Expert 0's share of the softmax of the `k` best, from `topk`, `softmax` and `sum`."""
    x = allocated("input_tensor", input_tensor)
    width = (0, *x.shape)[-1]
    if integer("k", k) != TILE_SIZE or len(x.shape) != 4 or width <= TILE_SIZE or width.bit_count() != 1:
        raise Refusal(f"k is {k} for {list(x.shape)}; moe takes k={TILE_SIZE}, 4 dims, and rows of 64, 128, 256, ...")
    masks = ("expert_mask_tensor", expert_mask_tensor, width), ("topk_mask_tensor", topk_mask_tensor, k)
    for name, each, shape in (("input_tensor", x, x.shape), *((a, b, (1, 1, 1, size)) for a, b, size in masks)):
        if (allocated(name, each).shape, each.dtype, each.layout) != (shape, DataType.BFLOAT16, Layout.TILE):
            raise Refusal(f"{name} is {each.spec}; give tiles of bfloat16, of shape {list(shape)}")
    admit("moe", ["any input"])
    values, indices = ranking.topk(binary.add(x, expert_mask_tensor), k, stable=True)
    is_first = binary.eq(ops.typecast(indices, DataType.BFLOAT16), 0)
    shares = binary.mul(softmax.softmax(binary.add(values, topk_mask_tensor)), is_first)
    result = reductions.sum(shares, -1, True, memory_config=memory_config)
    return result if output_tensor is None else ops.copy(result, output_tensor)
