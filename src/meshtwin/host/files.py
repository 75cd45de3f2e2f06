"""Tensors on disk: dumps, and the cache of converted weights."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from meshtwin import fabric
from meshtwin.backends.dry import DRY
from meshtwin.backends.formats import Geometry, Packed, as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.host import upload
from meshtwin.host.download import whole
from meshtwin.host.placement import TensorToMesh
from meshtwin.runtime import exchange, observers, results, tensor_file
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.padding import ZEROS, padding_shape, ragged_height
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import jobs
from meshtwin.runtime.tensor import Tensor, mesh_shape_of, readable
from meshtwin.runtime.tensor_file import Contents
from meshtwin.runtime.tensorbin import file as tensorbin
from meshtwin.runtime.transfers import between_traces, name_among_ranks
from meshtwin.spec import DataType, DumpTensorMode, Layout, MemoryConfig, Refusal, Shape
from meshtwin.spec.value import instance, shown

FileName = str | os.PathLike[str]

_KEY_VERSION = 1  # a new number renames every cached file; a new file format needs none
_dry_dumps: dict[Path, Contents] = {}  # what dry runs would have written, so that they can load it


@on_a_queue
def dump_tensor(
    file_name: FileName, tensor: Tensor, *, mode: DumpTensorMode = DumpTensorMode.DISTRIBUTED_GATHER
) -> None:
    """Write every device's part to one file, which TTNN can load too. Among several ranks, the first writes it.

    Args:
        file_name: TTNN takes only a name that ends in `.tensorbin`. Its folder is made if need be. A file that is
            there is replaced whole, or not at all.
        tensor: On a mesh or on the host.
        mode: `LOCAL` is only for one rank.

    Example:
        >>> ttnn.dump_tensor("x.tensorbin", ttnn.from_torch(torch.ones(2), ttnn.bfloat8_b))
        >>> ttnn.load_tensor("x.tensorbin").to_list()
        [1.0, 1.0]
    """
    path, tensor, transport = _path("file_name", file_name), readable("tensor", tensor), fabric.current()
    if instance("mode", mode, DumpTensorMode) is DumpTensorMode.LOCAL and transport.size > 1:
        raise NotImplementedError("DumpTensorMode.LOCAL is not implemented for several ranks; use DISTRIBUTED_GATHER")
    if tensor.mesh is not None:
        between_traces("dump_tensor", tensor.mesh)
    if is_dry_run():
        return _dump_dry(path, tensor)
    data, slots = whole(tensor, tensor.devices)
    used = jobs(tensor.devices, slots)
    picks = used.table[:, 0].tolist()
    if picks != [*range(len(data))]:
        data = data[picks]
    mesh_shape = None if len(slots) == 1 else mesh_shape_of(tensor)
    contents = Contents(
        tensor._spec, tensor.topology, mesh_shape, tensor.devices, used.slots, data, padding_of(tensor, picks)
    )
    # The folder may differ, as each host's home or each rank's temporary folder does.
    op = f"dump_tensor of {name_among_ranks(tensor)}, as {path.name!r}" if transport.size > 1 else ""
    exchange.on_first_rank(op, lambda: tensorbin.write(path, contents))
    for observer in observers.active:
        observer._dumped(tensor)
    return None


def _dump_dry(path: Path, tensor: Tensor) -> None:
    """A file of zeros would pass for the real one in a later run."""
    if not _dry_dumps:
        warn("this is a dry run, so dump_tensor writes no files; load_tensor finds them until the process ends")
    slots = tuple(0 if each in tensor.devices else NONE for each in range(len(tensor.store.slots)))
    mesh_shape, blank = None if len(slots) == 1 else mesh_shape_of(tensor), DRY.empty(1, tensor.store.geometry)
    _dry_dumps[path.resolve()] = Contents(
        tensor._spec, tensor.topology, mesh_shape, tensor.devices, slots, blank, ZEROS
    )


def padding_of(tensor: Tensor, picks: list[int]) -> Packed | None:
    """The padding rows in these of the slots that `whole` gives."""
    store, padding = tensor.store, tensor.store.padding
    if not ragged_height(tensor._spec):
        return ZEROS
    if store.owners is None or fabric.current().size == 1:
        return padding if padding is None or padding is ZEROS else padding[picks]
    # Only some ranks may know their rows, so each sends one row more, which says that it does not.
    slots, panels, rows, segment = Geometry.of(padding_shape(tensor._spec), store.geometry.format).shape(
        len(store.data)
    )
    own = as_torch(store.data).new_zeros(slots, panels, rows + 1, segment)
    if padding is None:
        own[:, :, rows] = 1
    elif padding is not ZEROS:
        own[:, :, :rows] = as_torch(padding)
    every = as_torch(exchange.whole(name_among_ranks(tensor), own, store.slots, tensor.devices, store.owners)[0])[picks]
    return None if every[:, :, rows].any() else every[:, :, :rows] if every.any() else ZEROS


@on_a_queue
def load_tensor(file_name: FileName, *, device: MeshDevice | None = None) -> Tensor:
    """The tensor that `dump_tensor` wrote, here or in TTNN. A damaged file is a ValueError.

    Args:
        file_name: A `.tensorbin`, such as a dump or a cached weight of TTNN's, or a dump of an earlier release.
        device: The mesh to put it on, in the memory config that it had.

    Returns:
        A copy, on `device` or else on the host.

    Example:
        >>> ttnn.dump_tensor("x.tensorbin", ttnn.from_torch(torch.ones(2, 32)))
        >>> ttnn.load_tensor("x.tensorbin", device=device).device() is device
        True
    """
    path = _path("file_name", file_name)
    contents = (is_dry_run() and _dry_dumps.get(path.resolve())) or tensorbin.read(path)
    if any(contents.slots[each] == NONE for each in contents.devices):
        raise ValueError(f"{os.fspath(file_name)!r} is one rank's part of a weight cache; load it with as_tensor")
    host = _tensor(contents, None)
    for observer in observers.active:
        observer._loaded(host)
    return host if device is None else upload.to_device(host, device)


@on_a_queue
def as_tensor(
    tensor: torch.Tensor,
    dtype: DataType | None = None,
    *,
    layout: Layout | None = Layout.ROW_MAJOR,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
    cache_file_name: FileName | None = None,
    preprocess: Callable[[torch.Tensor], torch.Tensor] | None = None,
    mesh_mapper: TensorToMesh | None = None,
    cache_dump_mode: DumpTensorMode = DumpTensorMode.DISTRIBUTED_GATHER,
) -> Tensor:
    """`from_torch`, with the result kept in a file for the next time.

    Args:
        tensor: A PyTorch tensor.
        dtype: By default, the nearest to the tensor's own.
        layout: Block floats need `TILE_LAYOUT`.
        device: Without one, the result stays on the host.
        memory_config: Needed with a `device`.
        cache_file_name: The start of the file's name. The rest is a digest of the values, the dtype, the placement
            and the mesh shape, so no file is ever stale.
        preprocess: A function that the tensor passes through first.
        mesh_mapper: Without one, every device gets the whole tensor.

    Returns:
        The same tensor, whether it was converted or read.

    Example:
        >>> place = {"layout": ttnn.TILE_LAYOUT, "device": device, "memory_config": ttnn.DRAM_MEMORY_CONFIG}
        >>> ttnn.as_tensor(torch.ones(64, 32), ttnn.bfloat8_b, cache_file_name="cache/w", **place).shape
        Shape([64, 32])
    """
    instance("cache_dump_mode", cache_dump_mode, DumpTensorMode)
    if device is not None and memory_config is None:
        raise Refusal("memory_config must be specified when device is specified; pass one, such as DRAM_MEMORY_CONFIG")
    if preprocess is not None and not callable(preprocess):
        raise TypeError(f"preprocess must be a function of a torch.Tensor, not {shown(preprocess)}")
    source = upload.host_source(tensor if preprocess is None else preprocess(tensor))
    how = upload.conversion(source, dtype, layout, device, memory_config, mesh_mapper)
    if cache_file_name is None:
        options = {"layout": layout, "device": device, "memory_config": memory_config, "mesh_mapper": mesh_mapper}
        return upload.from_torch(source, dtype, **options)
    upload.warn_if_undefined(source, how.spec.dtype)
    stem = _path("cache_file_name", cache_file_name)
    if is_dry_run():  # which neither reads the cache nor writes it
        host = upload.convert(source, how, None)
        return host if device is None else upload.to_device(host, device)
    key = _cache_key(source, how)
    path = stem.parent / f"{stem.name}_{how.spec.dtype.name.lower()}_{key[:32]}.safetensors"
    found = _cached(path, key, how)
    if found is not None and found.verified:
        host = _tensor(found, how.owners)
        for observer in observers.active:
            observer._uploaded(source, how, host)
    else:
        host = _rebuilt(path, key, source, how, found)
    host.buffer.home = source.device
    return host if device is None else upload.to_device(host, open_mesh("device", device))


def _cached(path: Path, key: str, how: upload.Conversion) -> Contents | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        try:
            contents = tensor_file.read(path)
            if (contents.cache_key, contents.slots) != (key, how.work.slots) or contents.spec.shape != how.spec.shape:
                raise ValueError(f"{str(path)!r} holds another tensor")
            return contents._replace(spec=how.spec, topology=how.topology)
        except (ValueError, PermissionError) as error:
            warn(f"rebuilding a cached weight, because {str(error).rsplit(';', 1)[0]}")
    return None


def _rebuilt(path: Path, key: str, source: torch.Tensor, how: upload.Conversion, unverified: Contents | None) -> Tensor:
    """Only the source can vouch for a file of version 1, so that is converted too, and the file gains a checksum."""
    host = upload.convert(source, how, None)
    store = host.store
    sound = unverified is not None and torch.equal(as_torch(unverified.data), as_torch(store.data).cpu())
    if unverified is not None and not sound:
        warn(f"rebuilding a cached weight, because {str(path)!r} is damaged: it does not match its source")
    try:
        tensor_file.write(
            path, Contents(how.spec, how.topology, how.mesh_shape, how.devices, store.slots, store.data, ZEROS, key)
        )
    except OSError as error:
        if not sound:
            warn(f"the weight was converted but not cached: {error}. Give cache_file_name a folder that may be written")
    return host


def _cache_key(source: torch.Tensor, how: upload.Conversion) -> str:
    """The bytes are hashed in the order of memory, so that a transposed source needs no copy."""
    order = sorted(range(source.ndim), key=lambda dim: -source.stride()[dim])
    spec, parts = how.spec, how.work.table.tolist()
    facts = source.shape, source.dtype, order, Shape(spec.shape), spec.dtype, spec.layout, how.rounding.name, how.cuts
    digest = hashlib.sha256(repr((_KEY_VERSION, facts, how.mesh_shape, how.devices, how.work.slots, parts)).encode())
    if source.numel():
        digest.update(
            source.permute(order)
            .contiguous()
            .cpu()
            .view(-1)
            .as_strided([source.numel()], [1])
            .view(torch.uint8)
            .numpy()
            .data
        )
    return digest.hexdigest()


def _tensor(contents: Contents, owners: tuple[int, ...] | None) -> Tensor:
    host = results.on_host(contents.spec, contents.topology, contents.devices, contents.mesh_shape, owners)
    host.store.take(contents.data, contents.slots, contents.padding)
    return host


def _path(name: str, value: FileName) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, not {shown(value)}")
    return Path(os.path.expanduser(value))
