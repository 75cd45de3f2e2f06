"""Where a tensor lies, and the moves that free it or stay on the host."""

from __future__ import annotations

from meshtwin.ops._define.declaration import applied
from meshtwin.ops.data_movement import conversion, layouts
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor, allocated, on_device
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.value import instance, optional


def get_memory_config(tensor: Tensor, /) -> MemoryConfig | None:
    """Where the tensor lies on its mesh, or None on the host."""
    return None if instance("tensor", tensor, Tensor).mesh is None else tensor.memory_config()


def is_sharded(tensor: Tensor) -> bool:
    """Whether the tensor lies on a mesh in shards, and not interleaved."""
    return instance("tensor", tensor, Tensor).is_sharded()


@on_a_queue
def to_dtype(tensor: Tensor, dtype: DataType) -> Tensor:
    """`typecast` on the host. Block floats come in tiles."""
    if allocated("tensor", tensor).dtype is instance("dtype", dtype, DataType):
        return tensor
    if tensor.mesh is not None:
        raise Refusal("tensor is on a mesh, but to_dtype works on the host; use typecast")
    return conversion.typecast(layouts.to_layout(tensor, Layout.TILE) if dtype in BLOCK_FLOATS else tensor, dtype)


@applied
def _move(tensor: Operand, spec: TensorSpec) -> Call:
    return conversion.copied("move", tensor, spec)


@on_a_queue
def reallocate(tensor: Tensor, memory_config: MemoryConfig | None = None) -> Tensor:
    """Deallocate the tensor, unless it has views, and put its values in the first place that has room."""
    on_device("tensor", tensor)
    optional("memory_config", memory_config, MemoryConfig)
    memory = memory_config or tensor.memory_config()
    spec = tensor._spec.replace(memory_config=memory)
    if memory.buffer_type is not tensor.memory_config().buffer_type:
        result = _move(tensor, spec)
        tensor.deallocate()
        return result
    parked = _move(tensor, spec.replace(memory_config=DRAM_MEMORY_CONFIG))
    if memory != tensor.memory_config():
        _move(parked, spec).deallocate()  # whatever refuses it must do so while the tensor is whole
    tensor.deallocate()
    return _move(parked, spec)


@on_a_queue
def move(input_tensor: Tensor, *, memory_config: MemoryConfig | None = None) -> Tensor:
    """Free the tensor, and return its values in the first place that has room, as `reallocate` does."""
    return reallocate(allocated("input_tensor", input_tensor), memory_config)
