"""The DRAM prefetcher. It only moves weights closer, so here it is checked and takes its L1."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops.creation.creation import empty
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.source import user_line
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import BufferType, CoreCoord, CoreRangeSet, DataType, Layout, Refusal, TensorMemoryLayout
from meshtwin.spec.cores import cores_of
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.value import flag, instance, integer, items

_WEIGHTS = DataType.BFLOAT4_B, DataType.BFLOAT8_B, DataType.BFLOAT16


class GlobalCircularBuffer:
    """L1 on some senders and their receivers, from `create_global_circular_buffer`."""

    def __init__(self, mesh: MeshDevice, receivers: Sequence[int], size: int, buffer_type: BufferType) -> None:
        self._receivers, self._size = receivers, size
        memory, step = mesh.memories[buffer_type], mesh.machine.chip.allocation_alignment
        taken = ceil_div(size, step) * step
        memory.allocate(self, taken, "a global circular buffer", user_line())

    def size(self) -> int:
        """The bytes that it was given on each core."""
        return self._size


def create_global_circular_buffer(
    mesh_device: MeshDevice,
    sender_receiver_core_mapping: Sequence[tuple[CoreCoord, CoreRangeSet]],
    size: int,
    buffer_type: BufferType = BufferType.L1,
) -> GlobalCircularBuffer:
    """Take `size` bytes of L1 for `dram_prefetcher`. The mapping pairs each sender's core with its receivers."""
    mesh, cores, receivers = open_mesh("mesh_device", mesh_device), [], []
    for sender, others in items("sender_receiver_core_mapping", sender_receiver_core_mapping):
        receivers.append(len(theirs := cores_of(instance("each set of receivers", others, CoreRangeSet))))
        cores += [(instance("each sender", sender, CoreCoord).x, sender.y), *theirs]
    if not cores or len(set(cores)) < len(cores):
        raise Refusal(f"sender_receiver_core_mapping has the cores {cores}; name one or more, and each only once")
    if instance("buffer_type", buffer_type, BufferType) not in (BufferType.L1, BufferType.L1_SMALL):
        raise Refusal(f"buffer_type is {buffer_type}; a global circular buffer lives in L1 or L1_SMALL")
    return GlobalCircularBuffer(mesh, receivers, integer("size", size, low=1), buffer_type)


@on_a_queue
def dram_prefetcher(
    tensors: Sequence[Tensor],
    num_layers: int,
    global_cb: GlobalCircularBuffer,
    *,
    enable_performance_mode: bool = False,
) -> Tensor:
    """`tensors` are the weights, and last their addresses. As in TTNN, the result is one tile of no meaning."""
    integer("num_layers", num_layers, low=1)
    flag("enable_performance_mode", enable_performance_mode)
    receivers = instance("global_cb", global_cb, GlobalCircularBuffer)._receivers[0]
    if len(checked := [instance("each of tensors", each, Tensor) for each in items("tensors", tensors)]) < 2:
        raise Refusal(f"tensors has {len(checked)} entries; give one or more weights, and then their addresses")
    *weights, addresses = checked
    for at, each in enumerate(weights):
        _check_lies(at, each, _WEIGHTS, Layout.TILE, TensorMemoryLayout.WIDTH_SHARDED, BufferType.DRAM)
        if (shard := each.memory_config().shard_spec) and (not receivers or shard.shape[1] % receivers):
            raise Refusal(
                f"tensors[{at}] has shards {shard.shape[1]} wide; make that a multiple of {receivers} receivers"
            )
    _check_lies(-1, addresses, [DataType.UINT32], Layout.ROW_MAJOR, TensorMemoryLayout.HEIGHT_SHARDED, BufferType.L1)
    return empty([32, 32], dtype=weights[0].dtype, layout=Layout.TILE, device=weights[0].device())


def _check_lies(at: int, x: Tensor, dtypes: Sequence[DataType], *place: object) -> None:
    if x.dtype not in dtypes or (x.layout, x.memory_config().memory_layout, x.memory_config().buffer_type) != place:
        raise Refusal(f"tensors[{at}] is {x._spec}; the prefetcher needs {place}, and one of {list(dtypes)}")
