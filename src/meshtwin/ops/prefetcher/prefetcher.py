"""dram_prefetcher, and the global circular buffer through which it sends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import applied
from meshtwin.ops.prefetcher.rules import check_prefetch
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import constant
from meshtwin.runtime.calls import Call, Prefetch
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import GlobalCb, Operand
from meshtwin.runtime.weight_queue import GlobalCircularBuffer
from meshtwin.spec import DRAM_MEMORY_CONFIG, TILE_SIZE, BufferType, CoreCoord, CoreRangeSet, Refusal
from meshtwin.spec.cores import cores_of
from meshtwin.spec.global_cb import GlobalCbSpec
from meshtwin.spec.value import instance, integer, items

_MAPPING = "sender_receiver_core_mapping"


def create_global_circular_buffer(
    mesh_device: MeshDevice,
    sender_receiver_core_mapping: Sequence[tuple[CoreCoord, CoreRangeSet]],
    size: int,
    buffer_type: BufferType = BufferType.L1,
) -> GlobalCircularBuffer:
    """Take `size` bytes of L1 for `dram_prefetcher`. The mapping pairs each sender's core with its receivers."""
    mesh = open_mesh("mesh_device", mesh_device)
    pairs = tuple(map(_pair, items(_MAPPING, sender_receiver_core_mapping)))
    cores = [core for sender, receivers in pairs for core in (sender._xy, *sorted(cores_of(receivers)))]
    if not cores or len(set(cores)) < len(cores):
        raise Refusal(f"{_MAPPING} has the cores {cores}; name one or more, and each only once")
    columns, rows = mesh.machine.grid._xy
    if outside := [(x, y) for x, y in cores if x >= columns or y >= rows]:
        raise Refusal(f"{_MAPPING} has the cores {outside}; keep within the chip's grid of {columns}x{rows}")
    if instance("buffer_type", buffer_type, BufferType) not in (BufferType.L1, BufferType.L1_SMALL):
        raise Refusal(f"buffer_type is {buffer_type}; a global circular buffer lives in L1 or L1_SMALL")
    return GlobalCircularBuffer(mesh, GlobalCbSpec(pairs, integer("size", size, low=1)), buffer_type)


def _pair(entry: Any) -> tuple[CoreCoord, CoreRangeSet]:
    if len(pair := items(f"each entry of {_MAPPING}", entry)) != 2:
        raise TypeError(f"an entry of {_MAPPING} has {len(pair)} items; give a sender and its receivers")
    return instance("each sender", pair[0], CoreCoord), instance("each set of receivers", pair[1], CoreRangeSet)


@applied
def dram_prefetcher(
    tensors: Sequence[Operand],
    num_layers: int,
    global_cb: GlobalCb | None = None,
    *,
    enable_performance_mode: bool = False,
    prefetcher_pipes: Sequence[Any] = (),
) -> Call:
    """Start to send weights from DRAM through `global_cb`, a layer after another. Each matmul that is given that
    buffer takes the next one, whichever tensor it names.

    Args:
        tensors: The first layer's weights, width-sharded in DRAM, and last the `buffer_address()` of every layer's, as
            a row of uint32 on each sender's core.
        num_layers: How many layers to send.
        global_cb: From `create_global_circular_buffer`.
        enable_performance_mode: Affects only speed on hardware.

    Returns:
        One tile of no meaning, as in TTNN.
    """
    arguments.not_implemented(prefetcher_pipes=prefetcher_pipes)
    if global_cb is None:
        raise Refusal("dram_prefetcher needs a global_cb to send through; make one with create_global_circular_buffer")
    if num_layers < 1:
        raise Refusal(f"num_layers is {num_layers}; send one or more")
    if len(tensors) < 2:
        raise Refusal(f"tensors has {len(tensors)} entries; give one or more weights, and then their addresses")
    hazards = check_prefetch([each.spec for each in tensors], num_layers, global_cb.layout)
    spec = tensors[0].spec.replace(shape=(TILE_SIZE, TILE_SIZE), memory_config=DRAM_MEMORY_CONFIG)
    builder = Builder.of(tensors, spec)
    builder.run(Write(builder.results[0], constant(0)))
    return call_of(
        "dram_prefetcher",
        tensors,
        [spec],
        builder.launches,
        topologies=[tensors[0].topology],
        facts=Facts(len(global_cb.layout.pairs)),
        hazards=hazards,
        prefetch=Prefetch(global_cb, num_layers),
    )
