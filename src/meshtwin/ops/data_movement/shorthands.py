"""TTNN's other ways to say what an op here already does."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement import conversion as ops
from meshtwin.ops.data_movement import layouts, reshaping, slicing
from meshtwin.ops.data_movement.joining import repeat
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DRAM_MEMORY_CONFIG, CoreRangeSet, DataType, MemoryConfig, Refusal
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integers


@op(
    example(Like(), DataType.BFLOAT8_B),
    ideal=ops.unchanged,
    verified=None,
    within="experimental",
    guesses=["what `typecast` warns for"],
)
def typecast(
    input_tensor: Operand,
    dtype: DataType,
    memory_config: MemoryConfig | None = None,
    optional_output_tensor: Operand | None = None,
) -> Call | Operand:
    """The values in another dtype. Floats are converted as `copy` does, and integers as `ttnn.typecast` does."""
    x, into = input_tensor, optional_output_tensor
    if dtype in arguments.TORCH_INTEGERS or x.dtype in arguments.TORCH_INTEGERS:
        return ops.typecast(x, dtype, memory_config=memory_config, output_tensor=into)
    return ops.moved("typecast", x, memory_config or (into or x).memory_config, dtype, "optional_output_tensor", into)


@op(example(Like((2, 1, 64)), [-1, 5, 64]), ideal=lambda x, shape: x.expand(shape), verified=None)
def expand(input_tensor: Operand, output_shape: Sequence[int], *, memory_config: MemoryConfig | None = None) -> Operand:
    """Repeats dims of size 1 until the tensor has `output_shape`, in which -1 keeps a size. Unlike PyTorch's, it
    copies."""
    wanted = integers("output_shape", output_shape, low=-1)
    shape = input_tensor.shape
    pairs = list(zip((1,) * (len(wanted) - len(shape)) + shape, wanted, strict=False))
    if len(wanted) < len(shape) or any(old != 1 and new not in (old, -1) for old, new in pairs):
        raise Refusal(f"output_shape is {list(wanted)} for {list(shape)}, but only dims of size 1 can grow; use repeat")
    return repeat(input_tensor, [1 if new in (old, -1) else new for old, new in pairs], memory_config=memory_config)


@op(example(Like(), [0, 20, 39]), ideal=lambda x, ends: x[tuple(slice(n + 1) for n in ends)], verified=None)
def untilize_with_unpadding(
    input_tensor: Operand,
    output_tensor_end: Sequence[int],
    *,
    memory_config: MemoryConfig | None = None,
    use_multicore: bool = True,
    sub_core_grids: CoreRangeSet | None = None,
) -> Operand:
    """Changes tiles to rows, and keeps each dim up to and including its index in `output_tensor_end`."""
    ends = [each + 1 for each in integers("output_tensor_end", output_tensor_end, high=MAX_SIZE - 1)]
    shape, options = input_tensor.shape, {"sub_core_grids": sub_core_grids}
    if len(ends) == len(shape) and any(map(int.__gt__, ends, shape)):  # it reaches into the padding
        input_tensor = reshaping.reshape(input_tensor, input_tensor.spec.padded_shape)
    if ends == input_tensor.shape:
        return layouts.untilize(input_tensor, memory_config=memory_config, **options)
    rows = layouts.untilize(input_tensor, memory_config=DRAM_MEMORY_CONFIG, **options)
    return slicing.slice(rows, [0] * len(ends), ends, memory_config=memory_config or input_tensor.memory_config)


@op(example(Like((1, 2, 32, 64)), 2, 1, 32, 64), ideal=lambda x, *shape: x.reshape(shape), verified=None)
def reshape_on_device(
    input_tensor: Operand, W: int, Z: int, Y: int, X: int, *, memory_config: MemoryConfig | None = None
) -> Operand:
    """`reshape` to four dims, of which one may be -1."""
    return reshaping.reshape(input_tensor, [W, Z, Y, X], memory_config=memory_config)


def _assign_to(input_a: Operand, input_b: Operand) -> Operand:
    return ops.copy(input_a, input_b)


@op(
    example(Like(), memory_config=DRAM_MEMORY_CONFIG, dtype=DataType.BFLOAT8_B),
    example(Like(), Like()),
    ideal=ops.unchanged,
    verified="movement_more",
    overloads=[_assign_to],
)
def assign(
    input_tensor: Operand,
    *,
    memory_config: MemoryConfig,
    dtype: DataType | None = None,
    output_tensor: Operand | None = None,
) -> Call:
    """A copy, converted as `to_memory_config` converts. Takes `(input_tensor, *, memory_config, dtype=None,
    output_tensor=None)`, or `(input_a, input_b)`, which is `copy`."""
    return ops.moved("assign", input_tensor, memory_config, dtype, "output_tensor", output_tensor)
