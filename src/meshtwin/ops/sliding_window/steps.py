"""The moves by which TTNN's host turns an input into the padded image, or halo, that a window slides over."""

from __future__ import annotations

import weakref

from meshtwin.backends.formats import stored_format
from meshtwin.host.residence import reallocate
from meshtwin.host.upload import to_device
from meshtwin.ops._define.builder import call_of, programmed
from meshtwin.ops._define.declaration import applied
from meshtwin.ops.data_movement.rules.costs import to_other_memory
from meshtwin.ops.sliding_window.programs import padded_image
from meshtwin.ops.sliding_window.rules.tensors import rows_of
from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Copy
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.padding import ragged_height
from meshtwin.runtime.tensor import Tensor, view
from meshtwin.spec import DRAM_MEMORY_CONFIG, BufferType, TensorSpec


def is_in_l1(x: Tensor) -> bool:
    return x.mesh is not None and x.memory_config().buffer_type is not BufferType.DRAM


@applied
def _moved(x: Operand, spec: TensorSpec) -> Call:
    return call_of("to_memory_config", [x], [spec], [Copy()], topologies=[x.topology], cost=to_other_memory)


def relocated(x: Tensor, spec: TensorSpec, mesh: MeshDevice, deallocate: bool = False) -> Tensor:
    """The same rows under another spec. With `deallocate`, they may take the place of an input in L1."""
    frees = deallocate and is_in_l1(x)
    result = _moved(x if x.mesh is not None else to_device(x, mesh, DRAM_MEMORY_CONFIG), spec)
    if frees:
        x.deallocate(force=True)
    return reallocate(result) if frees else result


def viewed(x: Tensor, spec: TensorSpec) -> Tensor:
    """The same rows under another spec. They are copied only if tiles of the two would have other padding rows."""
    if spec == x._spec:
        return x
    return view(x, spec, x.devices) if ragged_height(spec) == ragged_height(x._spec) else _moved(x, spec)


@applied
def _halo(x: Operand, window: Window, spec: TensorSpec, fill: float | None) -> Call:
    """The padded image. Without a `fill`, its padding repeats the nearest pixels."""
    if window.is_bare and stored_format(spec) is x.format and rows_of(x.spec) == window.input_pixels:
        return call_of("halo", [x], [spec], [Copy()], topologies=[x.topology])
    return programmed("halo", [x], spec, lambda image: padded_image(image, window, fill))


def haloed(
    taken: list[Tensor], window: Window, spec: TensorSpec, fill: float | None, deallocate: bool, reallocates: bool
) -> Tensor:
    """The padded image. The input is taken out of its list, so that one that nothing else holds is freed in time."""
    x = taken.pop()
    padded = _halo(x, window, spec, fill)
    if deallocate and is_in_l1(x):
        x.deallocate(force=True)
    memory, held = x.buffer.memory, weakref.ref(x.buffer)
    del x
    has_room = memory is padded.buffer.memory and ((buffer := held()) is None or buffer.freed_at is not None)
    return reallocate(padded) if reallocates and has_room and is_in_l1(padded) else padded
