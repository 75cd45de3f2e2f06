"""New tensors, and the end of old ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import torch

from meshtwin.backends.denormals import as_float32
from meshtwin.host.upload import check_mesh, conversion, convert, copy_host_to_device_tensor, from_torch
from meshtwin.ops._define import arguments, dense
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, keyword, op
from meshtwin.ops.data_movement.calls import tile_by_tile
from meshtwin.ops.data_movement.rules.movement import unsure_filler
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import constant
from meshtwin.programs.words import chop8
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.placement import replicated
from meshtwin.runtime import observers, results
from meshtwin.runtime.buffer import UNWRITTEN
from meshtwin.runtime.calls import Call, OnHost
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import AnyOperand, Mesh, Operand, check_full_tile, destination
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import user_line
from meshtwin.runtime.store import replicas
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    Shape,
    TensorSpec,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS, integer_range
from meshtwin.spec.public import internal
from meshtwin.spec.value import instance, integer, items, number, optional

_FARTHEST = 2**61  # of arange's bounds, so that their difference is an int64


@on_a_queue
def full(
    shape: Sequence[int],
    fill_value: float,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    optional_tensor: Tensor | None = None,
) -> Tensor:
    """A new tensor with `fill_value` everywhere, in bfloat16 unless told otherwise. It is rounded as `from_torch`
    rounds."""
    value = torch.tensor(number("fill_value", fill_value), dtype=torch.float64)
    arguments.output_options(dtype, memory_config)
    optional("layout", layout, Layout)
    into = optional_tensor
    if into is not None:
        if (mesh := allocated("optional_tensor", into).mesh) is None:
            raise Refusal("optional_tensor is on the host; move it with to_device, or leave it out")
        check_mesh("optional_tensor", into, mesh if device is None else open_mesh("device", device), ())
        dtype, memory_config = requested("optional_tensor", into._spec, dtype, memory_config)
        check_destination(
            "optional_tensor", into._spec, TensorSpec(shape, into.dtype, layout or into.layout, memory_config)
        )
        layout, device = into.layout, None
    dtype = dtype or DataType.BFLOAT16
    # The limits come first, so that no absurd size reaches torch.
    shape = TensorSpec(shape, dtype, Layout.TILE).shape
    source = (value if dtype in arguments.TORCH_INTEGERS else as_float32(value)).expand(tuple(shape))
    result = convert(source, conversion(source, dtype, layout, device, memory_config, None), device)
    if into is None:
        return result
    copy_host_to_device_tensor(result, into)
    return into


@on_a_queue
def zeros(
    shape: Sequence[int],
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """A new tensor of zeros.

    Args:
        shape: The sizes on each device.
        dtype: By default bfloat16.
        layout: By default rows.
        device: The mesh whose devices each get a copy. Without one, the tensor is on the host.
        memory_config: Where it lies; by default interleaved in DRAM.

    Returns:
        The tensor.

    Example:
        >>> ttnn.to_torch(ttnn.zeros([2, 2], device=device)).tolist()
        [[0.0, 0.0], [0.0, 0.0]]
    """
    return full(shape, 0, dtype, layout, device, memory_config)


@on_a_queue
def ones(
    shape: Sequence[int],
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """A new tensor of ones, with the defaults of `zeros`."""
    return full(shape, 1, dtype, layout, device, memory_config)


def _filled_like(tensor: Operand, number: float, memory_config: MemoryConfig | None, into: Operand | None) -> Call:
    """On the device, the value is chopped, and reaches the padding too."""
    name = into.name if into else ""
    if (wanted := destination(name, into, tensor, tensor.devices)) is not None:
        _, memory = requested(name, wanted, None, memory_config)
        check_destination(name, wanted, tensor.spec.replace(memory_config=memory))
    spec = elementwise_spec((tensor.spec,), None, memory_config, wanted, tensor.mesh_spec.machine.grid)
    format = tensor.format
    word = constant(dense.word_of(number, spec.dtype)) if format.is_32_bit else pack(chop8(constant(number)), format)
    guesses = unsure_filler(number, spec.dtype)
    call = tile_by_tile("full_like", tensor, spec, lambda own, _: word.expand(own.shape), into, guesses=guesses)
    return replace(call, reads_values=False)


_LIKE = [
    keyword(*each).replace(kind=Parameter.POSITIONAL_OR_KEYWORD)
    for each in (
        ("dtype", DataType),
        ("layout", Layout),
        ("device", Mesh),
        ("memory_config", MemoryConfig),
        ("optional_tensor", Operand),
    )
]


@op(
    example(Like(), 1.5),
    ideal=torch.full_like,
    verified="movement",
    options=_LIKE,
    any_tile=True,
    guesses=["integers, with a value that is negative, fractional, or beyond the dtype or 2²⁴"],
)
def full_like(tensor: AnyOperand, fill_value: float, **options: Any) -> Call | OnHost:
    """A tensor like this one, with `fill_value` everywhere. What is not given is the tensor's. Tiles in their own dtype
    are filled on the device, which chops the value."""
    dtype, layout, device, memory, into = (options[each.name] for each in _LIKE)
    model = into or tensor
    dtype, layout, stays = dtype or model.dtype, layout or model.layout, device is None or device.place == tensor.place
    if stays and not tensor.on_host and dtype is tensor.dtype and layout is tensor.layout is Layout.TILE:
        check_full_tile("full_like", tensor)
        return _filled_like(tensor, fill_value, memory, into)
    given = tensor, fill_value, dtype, layout, device, memory or model.memory_config, into
    return OnHost(_full_beside, given, tensor, tensor.spec)


@op(
    example(Like(), 1.5),
    ideal=torch.full_like,
    verified="experts",
    options=(*OUTPUT, SUB_CORE_GRIDS),
    guesses=["integers, with a value that is negative, fractional, or beyond the dtype or 2²⁴"],
)
def fill(input_tensor: Operand, fill_value: float, **options: Any) -> Call:
    """A tensor like this one, with `fill_value` everywhere. It is filled on the device, which chops the value."""
    return _filled_like(input_tensor, fill_value, options["memory_config"], options["output_tensor"])


def _full_beside(
    x: Tensor, value: float, dtype: DataType, layout: Layout, device: MeshDevice | None, *where: Any
) -> Tensor:
    return full(x.shape, value, dtype, layout, device or x.mesh, *where)


@op(example(Like()), ideal=torch.zeros_like, verified="movement", options=_LIKE, any_tile=True)
def zeros_like(tensor: AnyOperand, **options: Any) -> Operand:
    """Zeros in the tensor's shape. What is not given is the tensor's, as for `full_like`."""
    return full_like(tensor, 0, **options)


@op(example(Like()), ideal=torch.ones_like, verified="movement", options=_LIKE, any_tile=True)
def ones_like(tensor: AnyOperand, **options: Any) -> Operand:
    """Ones in the tensor's shape. What is not given is the tensor's, as for `full_like`."""
    return full_like(tensor, 1, **options)


@on_a_queue
def arange(
    *args: int,
    dtype: DataType = DataType.BFLOAT16,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig = DRAM_MEMORY_CONFIG,
    layout: Layout = Layout.ROW_MAJOR,
    **kwargs: int,
) -> Tensor:
    """A vector of integers, from `(end)` or `(start, end, step=1)`. Each is rounded as `from_torch` rounds."""

    def between(start: int, end: int, step: int = 1) -> range:
        bounds = {"start": start, "end": end, "step": step}
        start, end, step = (integer(name, each, -_FARTHEST, _FARTHEST) for name, each in bounds.items())
        if not step or (end - start) * step < 0:
            raise Refusal(f"step is {step}, which never leads from {start} to {end}; give it their difference's sign")
        return range(start, end, step)

    numbers = arguments.overloaded("arange", (lambda end: between(0, end), between), args, kwargs)
    if instance("dtype", dtype, DataType) in BLOCK_FLOATS:
        raise Refusal(f"dtype is {dtype}, which arange cannot make; make bfloat16 tiles, and typecast them")
    TensorSpec([len(numbers)], dtype, layout)  # for its limits
    source = torch.arange(numbers.start, numbers.stop, numbers.step)
    return from_torch(
        source if dtype in INTEGERS else source.float(),
        dtype,
        layout=layout,
        device=device,
        memory_config=memory_config,
    )


@on_a_queue
def from_buffer(
    buffer: Sequence[float],
    shape: Sequence[int],
    dtype: DataType,
    device: MeshDevice,
    layout: Layout | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """A tensor on a mesh from a flat list of numbers, which are rounded as `from_torch` rounds. By default in rows."""
    if instance("dtype", dtype, DataType) in BLOCK_FLOATS:
        raise Refusal(f"dtype is {dtype}, which from_buffer cannot make; use from_torch")
    sizes, listed, name = (
        TensorSpec(shape, dtype, Layout.ROW_MAJOR).shape,
        items("buffer", buffer),
        "an entry of buffer",
    )
    if len(listed) != math.prod(sizes):
        raise Refusal(f"buffer has {len(listed)} numbers, and shape {list(sizes)} needs {math.prod(sizes)}")
    if dtype in INTEGERS:
        held = integer_range(dtype)
        source = torch.tensor([integer(name, each, held[0], held[-1]) for each in listed], dtype=torch.int64)
    else:
        source = as_float32(torch.tensor([number(name, each) for each in listed], dtype=torch.float64))
    mesh = open_mesh("device", device)
    return from_torch(source.reshape(tuple(sizes)), dtype, layout=layout, device=mesh, memory_config=memory_config)


@on_a_queue
def empty(
    shape: Sequence[int],
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.ROW_MAJOR,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = DRAM_MEMORY_CONFIG,
) -> Tensor:
    """Room on a mesh. Here it holds zeros; on hardware, whatever was there."""
    return _allocate(TensorSpec(shape, dtype, layout, memory_config=memory_config), open_mesh("device", device))


@on_a_queue
def empty_like(
    tensor: Tensor,
    *,
    dtype: DataType | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    """`empty`, in the tensor's shape. What is not given is the tensor's."""
    x = instance("tensor", tensor, Tensor)
    return empty(x.shape, dtype or x.dtype, layout or x.layout, device or x.mesh, memory_config or x.memory_config())


@on_a_queue
def allocate_tensor_on_device(*args: Any, **kwargs: Any) -> Tensor:
    """`empty`, from `(tensor_spec, mesh_device)` or `(shape, dtype, layout, mesh_device, memory_config=None)`."""

    def from_spec(tensor_spec: TensorSpec, mesh_device: MeshDevice) -> Tensor:
        return _allocate(
            internal(instance("tensor_spec", tensor_spec, TensorSpec)), open_mesh("mesh_device", mesh_device)
        )

    def from_shape(
        shape: Shape,
        dtype: DataType,
        layout: Layout,
        mesh_device: MeshDevice,
        memory_config: MemoryConfig | None = None,
    ) -> Tensor:
        return from_spec(TensorSpec(shape, dtype, layout, memory_config=memory_config), mesh_device)

    return arguments.overloaded("allocate_tensor_on_device", (from_spec, from_shape), args, kwargs)


def _allocate(spec: TensorSpec, mesh: MeshDevice) -> Tensor:
    result = results.on_mesh(spec, replicated(len(mesh.devices)), mesh.devices, mesh)
    result.store.clear(current_backend(), replicas(mesh.devices, mesh.owners, mesh.fabric.rank))
    result.buffer.spoiled = UNWRITTEN
    if observers.active:
        observers.OpRun("empty", mesh, user_line(), (), (result,)).announce((result,))
    return result


@on_a_queue
def deallocate(tensor: Tensor, force: bool = True) -> None:
    """Free a tensor's memory on its mesh. Any later use is refused, and names this line.

    Args:
        tensor: One on the host is left alone.
        force: Whether to free it even if other tensors are views of it, which are then freed too.

    Example:
        >>> x = ttnn.from_torch(torch.ones(2), device=device)
        >>> ttnn.deallocate(x)
        >>> x.is_allocated()
        False
    """
    instance("tensor", tensor, Tensor).deallocate(force)
