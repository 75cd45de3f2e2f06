"""From PyTorch to the host's packed form, and from there to a mesh."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any, NamedTuple, overload

import numpy as np
import torch

from meshtwin import fabric
from meshtwin.backends.denormals import as_float32
from meshtwin.backends.formats import Format, Geometry, Packed, format_of, stored_format
from meshtwin.backends.protocol import HOST, NONE, Backend, Indices, Rounding
from meshtwin.host.placement import TensorToMesh
from meshtwin.ops._define import arguments, dense
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.rules import placement
from meshtwin.rules.destination import check_destination
from meshtwin.rules.memory import check_shards
from meshtwin.runtime import dry, observers, results
from meshtwin.runtime.agreement import in_words
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import Operand, Scope, check_place, place_of
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import user_line, warn
from meshtwin.runtime.store import Devices, Jobs, Slots, jobs, replicas
from meshtwin.runtime.tensor import Tensor, allocated, on_the_host
from meshtwin.runtime.transfers import between_traces, transfer
from meshtwin.spec import DataType, HazardWarning, Layout, MemoryConfig, MeshShape, QueueId, Refusal, TensorSpec, Tile
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.tensor import FULL_TILE
from meshtwin.spec.value import flag, number, optional, shown

_DEFAULT_DTYPES = {
    **dict.fromkeys((torch.float64, torch.float32), DataType.FLOAT32),
    **dict.fromkeys((torch.float16, torch.bfloat16), DataType.BFLOAT16),
    **dict.fromkeys((torch.int64, torch.uint32), DataType.UINT32),
    **dict.fromkeys((torch.int32, torch.int8), DataType.INT32),
    **dict.fromkeys((torch.int16, torch.uint16), DataType.UINT16),
    **dict.fromkeys((torch.uint8, torch.bool), DataType.UINT8),
}


class Conversion(NamedTuple):
    """All that decides the bytes which a source becomes, and who holds them."""

    spec: TensorSpec
    cuts: tuple[tuple[int, int], ...]
    topology: placement.MeshTopology
    devices: Devices
    mesh_shape: MeshShape | None
    owners: tuple[int, ...] | None
    work: Jobs
    rounding: Rounding


@overload
def from_torch(tensor: None, dtype: DataType | None = None, **options: Any) -> None: ...
@overload
def from_torch(tensor: torch.Tensor, dtype: DataType | None = None, **options: Any) -> Tensor: ...
@on_a_queue  # type: ignore[misc]
def from_torch(
    tensor: torch.Tensor | None,
    dtype: DataType | None = None,
    *,
    spec: TensorSpec | None = None,
    tile: Tile | None = None,
    pad_value: float | None = None,
    layout: Layout | None = None,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    mesh_mapper: TensorToMesh | None = None,
    cq_id: QueueId | int | None = None,
    preserve_nan_values: bool = False,
    col_tilize: bool = False,
    enable_bfloat_opt: bool = False,
) -> Tensor | None:
    """Convert a tensor, split it as `mesh_mapper` says, and with `device`, put it on that mesh.

    Args:
        tensor: A PyTorch tensor or a NumPy array. None gives None.
        dtype: By default, the nearest to the tensor's own.
        spec: The dtype, layout, memory config and tile in one.
        tile: By default, 32x32.
        pad_value: What fills the rest of the last tiles; by default, 0.
        layout: By default rows, or for block floats, tiles.
        device: Without one, the result stays on the host.
        memory_config: By default, interleaved DRAM.
        mesh_mapper: Without one, every device gets the whole tensor.
        preserve_nan_values: Keeps a conversion on the host that the device would otherwise finish.
        col_tilize: Transposes the last two dims first. For block floats only.
        enable_bfloat_opt: Lets the device make block floats of bfloat16, with its own rounding.

    Returns:
        A tensor whose `shape` is that of one device's part.

    Example:
        >>> mapper = ttnn.ShardTensorToMesh(mesh, dim=1)
        >>> x = ttnn.from_torch(torch.ones(3, 512), ttnn.bfloat8_b, device=mesh, mesh_mapper=mapper)
        >>> x.shape, x.padded_shape
        (Shape([3, 64]), Shape([32, 64]))
    """
    if tensor is None:
        return None
    source = host_source(tensor)
    optional("tile", tile, Tile)
    if flag("col_tilize", col_tilize):
        _check_col_tilize(source, dtype, layout, spec)
        source = as_float32(source).mT
    if optional("spec", spec, TensorSpec) and spec is not None:
        if any(each is not None for each in (dtype, layout, memory_config, tile)):
            raise Refusal("spec sets the dtype, layout, memory_config and tile; leave those out, or leave spec out")
        dtype, layout, memory_config, tile = spec.dtype, spec.layout, spec.memory_config, spec.tile
    options: dict[str, object] = {
        "pad_value": pad_value,
        "preserve_nan_values": preserve_nan_values,
        "bfloat_opt": enable_bfloat_opt,
    }
    how = conversion(source, dtype, layout, device, memory_config, mesh_mapper, options, tile)
    if col_tilize:
        how = how._replace(rounding=Rounding.HOST)  # even into shards
    warn_if_undefined(source, how.spec.dtype)
    if spec is not None and how.spec.shape != tuple(spec.shape):
        raise Refusal(f"spec has shape {list(spec.shape)}, but each device's part is {list(how.spec.shape)}")
    pad_value = 0.0 if pad_value is None else number("pad_value", pad_value)
    quickly = flag("enable_bfloat_opt", enable_bfloat_opt) and how.spec.dtype in BLOCK_FLOATS
    could_be_on_device = device and mesh_mapper and how.spec.tile == FULL_TILE
    if flag("preserve_nan_values", preserve_nan_values):
        how = how._replace(rounding=Rounding.HOST) if how.rounding is Rounding.HOST_THEN_FIT else how
    elif source.dtype is torch.bfloat16 and could_be_on_device and (quickly or how.spec.dtype is DataType.FLOAT32):
        as_it_is = conversion(source, DataType.BFLOAT16, how.spec.layout, device, memory_config, mesh_mapper)
        return typecast(convert(source, as_it_is, device, pad_value), how.spec.dtype)
    return convert(source, how, device, pad_value)


def _check_col_tilize(source: torch.Tensor, dtype: Any, layout: Any, spec: Any) -> None:
    """Programs match on the beginnings of these messages, which are TTNN's."""
    if spec is not None:
        raise Refusal("col_tilize=True is not supported with spec; pass the spec's parts instead")
    if optional("dtype", dtype, DataType) not in BLOCK_FLOATS:
        raise Refusal(f"col_tilize=True requires BFP dtype, not {dtype}; use bfloat8_b or bfloat4_b")
    if source.ndim < 2:
        raise Refusal(f"col_tilize=True requires tensor.ndim >= 2, but tensor is {list(source.shape)}; add a dim")
    if optional("layout", layout, Layout) not in (None, Layout.TILE):
        raise Refusal(f"col_tilize=True requires layout to be None or ttnn.TILE_LAYOUT, not {layout}")


def warn_if_undefined(source: torch.Tensor, dtype: DataType) -> None:
    """C++ does not define the cast of a float to an integer type that cannot hold it."""
    if dtype in INTEGERS and source.is_floating_point() and source.numel() and not source.is_meta:
        held, (least, most) = torch.iinfo(arguments.TORCH_INTEGERS[dtype]), map(float, source.aminmax())
        if not (held.min - 1 < least and most < held.max + 1):
            warn(
                f"tensor holds floats from {least} to {most}, and {dtype.name.lower()} only {held.min} to {held.max}. "
                "TTNN clamps some of the others and wraps the rest, by their position; clamp or convert them first",
                HazardWarning,
            )


def host_source(tensor: Any) -> torch.Tensor:
    """A caller's tensor, with plain values."""
    if isinstance(tensor, np.ndarray):
        tensor = torch.tensor(np.ascontiguousarray(tensor)).reshape(tensor.shape)
    if isinstance(tensor, Tensor):
        raise TypeError("tensor must be a torch.Tensor, but is a meshtwin Tensor already; use to_device or to_torch")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {shown(tensor)}")
    if tensor.dtype not in _DEFAULT_DTYPES:
        raise TypeError(f"tensor is {tensor.dtype}, which TTNN has no type for; convert it to torch.float32")
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise TypeError("tensor is sparse or nested; pass a dense tensor")
    if tensor.is_meta and not dry.is_dry_run():
        raise TypeError("tensor is on the meta device, which only a dry run takes; pass one that has values")
    return tensor.detach().resolve_neg()


def conversion(
    source: torch.Tensor,
    dtype: DataType | None,
    layout: Layout | None,
    device: MeshDevice | None,
    memory_config: MemoryConfig | None,
    mapper: TensorToMesh | None,
    options: dict[str, object] | None = None,
    tile: Tile | None = None,
) -> Conversion:
    """Every upload starts here, cached or not, so this is where ranks note the source and the other `options`."""
    arguments.output_options(dtype, memory_config)
    optional("layout", layout, Layout)
    optional("mesh_mapper", mapper, TensorToMesh)
    mesh_shape = None if device is None else open_mesh("device", device).shape
    how = _conversion(source.shape, source.dtype, dtype, layout, mesh_shape, memory_config, mapper, tile)
    if how.owners is not None and (transport := fabric.current()).size > 1:
        form: dict[str, object] = {
            "dtype": how.spec.dtype,
            "layout": how.spec.layout,
            "mesh_mapper": mapper and mapper.config,
        }
        form |= {} if how.spec.tile == FULL_TILE else {"tile": tile}
        transport.note(f"uploading {in_words(source)} as {in_words(form | (options or {}))}", user_line())
    return how


@lru_cache(maxsize=4096)
def _conversion(
    shape: torch.Size,
    source: torch.dtype,
    dtype: DataType | None,
    layout: Layout | None,
    mesh: MeshShape | None,
    memory: MemoryConfig | None,
    mapper: TensorToMesh | None,
    tile: Tile | None,
) -> Conversion:
    dtype = dtype or _DEFAULT_DTYPES[source]
    rounding = Rounding.HOST
    if dtype is DataType.BFLOAT16 and mesh is not None and mapper is not None:
        rounding = Rounding.HOST_THEN_FIT
    elif source in (torch.float64, torch.float16) or (memory is not None and memory.is_sharded()):
        rounding = Rounding.HOST_VIA_BF16
    if mapper is None:
        count = 1 if mesh is None else mesh.mesh_size()
        split = placement.Split(Sizes(shape), (), tuple(range(count)), (0,) * count, placement.replicated(count))
    else:
        if mesh is not None:
            _check_mesh_shape("mesh_mapper", mapper.mesh_shape, mesh)
        mesh, split = mapper.mesh_shape, placement.split(Sizes(shape), mapper.config, mapper.mesh_shape)
    layout = layout or (Layout.TILE if dtype in BLOCK_FLOATS else Layout.ROW_MAJOR)
    spec = TensorSpec(split.part_shape, dtype, layout, memory_config=memory, tile=tile)
    check_shards(spec)
    owners, parts = None, (0,)  # type: tuple[int, ...] | None, Slots
    if mesh is not None:
        transport, picks = fabric.current(), dict(zip(split.devices, split.picks, strict=True))
        owners = fabric.owners(mesh[0], mesh[1], transport.size)
        parts = tuple(picks.get(device, NONE) if rank == transport.rank else NONE for device, rank in enumerate(owners))
    return Conversion(
        spec, split.cuts, split.topology, split.devices, mesh, owners, jobs(split.devices, parts), rounding
    )


def convert(source: torch.Tensor, how: Conversion, mesh: MeshDevice | None, pad_value: float = 0.0) -> Tensor:
    by_columns = stored_format(how.spec) is not format_of(how.spec.dtype)
    if by_columns:
        admit("from_torch", ["block floats in a transposed tile, which share exponents down columns"])
    if mesh is None:
        result = results.on_host(how.spec, how.topology, how.devices, how.mesh_shape, how.owners)
    else:
        arguments.queue("cq_id", None, mesh)
        between_traces("from_torch", mesh)
        result = results.on_mesh(how.spec, how.topology, how.devices, mesh)
    result.buffer.home = HOST if source.is_meta else source.device

    with transfer("from_torch", mesh, result):
        if dry.is_dry_run():
            dry.upload(source, result.store, how.work.slots)
        else:
            _fill(result, source, how, pad_value, by_columns)

    for observer in observers.active:
        observer._uploaded(source, how, result)
    return result


def _fill(result: Tensor, source: torch.Tensor, how: Conversion, pad_value: float, by_columns: bool) -> None:
    backend = current_backend()
    format, padding = format_of(how.spec.dtype), dense.pad_value_for(how.spec.dtype, pad_value)
    out = result.store.claim(backend, how.work.slots, how.work.size)
    if 0 not in out.shape:
        parts = cut_parts(dense.storable_values(source, how.spec.dtype).to(backend.device), how.cuts)
        encode = partial(_encode_columns, backend) if by_columns else backend.encode
        encode(out, format, parts, how.work.table[:, 0], how.rounding, padding)
    result.store.padding = dense.padding_rows(backend, how.spec, how.work.size, padding)


def _encode_columns(
    backend: Backend, out: Packed, format: Format, parts: torch.Tensor, picks: Indices, rounding: Rounding, pad: float
) -> None:
    """Round the transposed matrices to blocks, and store what they then hold."""
    shape = parts.mT.shape[2:]
    blocks = backend.empty(len(out), Geometry.of(shape, format))
    backend.encode(blocks, format, parts.mT, picks, rounding, pad)
    dense.fill(backend, out, Format.BF16, dense.values(backend, blocks, format, shape, dense.every(len(out))).mT, pad)


def cut_parts(source: torch.Tensor, cuts: tuple[tuple[int, int], ...]) -> torch.Tensor:
    """`[parts0, parts1, batch, rows, columns]`: a view, unless the leading dims cannot be merged."""
    shape, strides = list(source.shape), list(source.stride())
    for dim, count in cuts:
        shape[dim] //= count
    counts, steps = [count for _, count in cuts], [shape[dim] * strides[dim] for dim, _ in cuts]
    *batch, rows, columns = 1, 1, *shape
    merged = math.prod(counts[:1]), math.prod(counts[1:]), math.prod(batch), rows, columns
    return source.as_strided(counts + shape, steps + strides).reshape(merged)


@on_a_queue
def to_device(
    tensor: Tensor, device: MeshDevice, memory_config: MemoryConfig | None = None, *, queue_id: QueueId | None = None
) -> Tensor:
    """A host tensor on a mesh. One that was not split is replicated, and one that is there already is returned.

    Args:
        tensor: On the host.
        device: The mesh; for a tensor that is split, one of the shape that it was split for.
        memory_config: By default, the tensor's own.

    Returns:
        The tensor on the mesh.

    Example:
        >>> x = ttnn.to_device(ttnn.from_torch(torch.ones(2, 32)), device, ttnn.L1_MEMORY_CONFIG)
        >>> x.memory_config() == ttnn.L1_MEMORY_CONFIG
        True
    """
    mesh, where = open_mesh("device", device), allocated("tensor", tensor).mesh
    arguments.output_options(None, memory_config)
    arguments.queue("queue_id", queue_id, mesh)
    if where is mesh and memory_config in (None, tensor.memory_config()):
        return tensor
    if where is not None:
        raise Refusal(f"tensor is on {where} already; move it with to_memory_config, or by way of from_device")
    between_traces("to_device", mesh)
    topology, devices, slots = _spread(tensor, mesh)
    spec = tensor._spec.replace(memory_config=memory_config or tensor.memory_config())
    result = results.on_mesh(spec, topology, devices, mesh)
    result.buffer.home = tensor.buffer.home
    with transfer("to_device", mesh, result, tensor):
        result.store.assign(current_backend(), tensor.store, slots)
    for observer in observers.active:
        observer._copied(tensor, result, devices)
    return result


@on_a_queue
def copy_host_to_device_tensor(host_tensor: Tensor, device_tensor: Tensor, cq_id: QueueId | int | None = None) -> None:
    """Overwrite a tensor on a mesh. It keeps its address, so a trace that reads it sees the new values.

    Args:
        host_tensor: The new values, with the other's shape, dtype and layout.
        device_tensor: What is overwritten.

    Example:
        >>> x = ttnn.from_torch(torch.zeros(2), device=device)
        >>> ttnn.copy_host_to_device_tensor(ttnn.from_torch(torch.ones(2)), x)
        >>> x.to_list()
        [1.0, 1.0]
    """
    if allocated("host_tensor", host_tensor).mesh is not None:
        raise Refusal("host_tensor is on a mesh; make it with from_torch and no device, or use from_device")
    if (mesh := allocated("device_tensor", device_tensor).mesh) is None:
        raise on_the_host("device_tensor")
    arguments.queue("cq_id", cq_id, mesh)
    between_traces("copy_host_to_device_tensor", mesh)
    topology, devices, slots = _spread(host_tensor, mesh, device_tensor.devices)
    check_mesh("device_tensor", device_tensor, mesh, devices)
    wanted = host_tensor._spec.replace(memory_config=device_tensor.memory_config())
    check_destination("device_tensor", device_tensor._spec, wanted)
    with transfer("copy_host_to_device_tensor", mesh, device_tensor, host_tensor):
        device_tensor.store.assign(current_backend(), host_tensor.store, slots)
    results.overwritten(device_tensor, topology, devices)
    for observer in observers.active:
        observer._copied(host_tensor, device_tensor, devices)


def check_mesh(name: str, into: Tensor, mesh: MeshDevice, devices: Devices) -> None:
    check_place(name, Operand.of(into, Scope()), place_of(mesh), devices)


def _spread(
    host: Tensor, mesh: MeshDevice, replicate_on: Devices = ()
) -> tuple[placement.MeshTopology, Devices, Slots]:
    """The labels, devices and slots that a host tensor has on a mesh."""
    buffer = host.buffer
    if buffer.mesh_shape is None:
        devices = replicate_on or mesh.devices
        return placement.replicated(len(devices)), devices, replicas(devices, mesh.owners, mesh.fabric.rank)
    _check_mesh_shape("the tensor", buffer.mesh_shape, mesh.shape)
    ours = {device for device in host.devices if mesh.owners[device] == mesh.fabric.rank}
    return host.topology, host.devices, tuple(slot if d in ours else NONE for d, slot in enumerate(host.store.slots))


def _check_mesh_shape(name: str, made_for: MeshShape, mesh: MeshShape) -> None:
    if made_for != mesh:
        raise Refusal(f"{name} was made for a mesh of {list(made_for)}, but this one is {list(mesh)}; make it anew")
