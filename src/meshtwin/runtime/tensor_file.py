"""The file that holds one tensor: safetensors, with the packed array and a description in JSON.

The format is versioned. docs/reference/file-formats.md specifies it.
"""

from __future__ import annotations

import json
import math
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file

from meshtwin.backends.formats import Geometry, Packed, as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.files import replacing
from meshtwin.runtime.padding import ZEROS, padding_shape, ragged_height
from meshtwin.runtime.results import geometry
from meshtwin.runtime.store import Devices, Slots
from meshtwin.spec import (
    BufferType,
    CoreRange,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    MeshShape,
    NdShardSpec,
    ShardDistributionStrategy,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    TensorSpec,
    Tile,
)
from meshtwin.spec.placement import placement_of
from meshtwin.spec.value import integers

VERSION = 5
_KEY = "meshtwin.tensor"
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


class Contents(NamedTuple):
    spec: TensorSpec
    topology: MeshTopology
    mesh_shape: MeshShape | None
    devices: Devices
    slots: Slots
    data: Packed
    padding: Packed | None  # as a store holds it
    cache_key: str | None = None
    verified: bool = False  # read from a file with a checksum, which version 1 lacks


def _corners(cores: CoreRangeSet) -> list[list[tuple[int, int]]]:
    return [[each.start._xy, each.end._xy] for each in cores.ranges()]


def _cores(shards: dict[str, Any]) -> CoreRangeSet:
    return CoreRangeSet([CoreRange(*corners) for corners in shards["cores"]])


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    spec, memory = contents.spec, contents.spec.memory_config
    shards, nd = memory.shard_spec, memory.nd_shard_spec
    description = {
        "version": VERSION,
        "shape": spec.shape,
        "dtype": spec.dtype.name,
        "layout": spec.layout.name,
        "tile": {"shape": spec.tile.tile_shape, "transposed": spec.tile.transpose_of_faces},
        "memory_layout": memory.memory_layout.name,
        "buffer_type": memory.buffer_type.name,
        "shards": shards
        and {
            "cores": _corners(shards.grid),
            "shape": shards.shape,
            "orientation": shards.orientation.name,
        },
        "nd_shards": nd
        and {
            "cores": _corners(nd.grid),
            "shape": list(nd.shard_shape),
            "orientation": nd.orientation.name,
            "strategy": nd.shard_distribution_strategy.name,
        },
        "distribution": list(contents.topology.shape),
        "placements": [getattr(each, "dim", None) for each in contents.topology.placements],
        "mesh_shape": contents.mesh_shape and list(contents.mesh_shape),
        "devices": contents.devices,
        "slots": contents.slots,
        "cache_key": contents.cache_key,
    }
    padding = contents.padding
    description["padding"] = "unknown" if padding is None else "zeros" if padding is ZEROS else "stored"
    held = {"packed": contents.data} | ({"padding": padding} if description["padding"] == "stored" else {})
    arrays = {name: as_torch(each).cpu().contiguous() for name, each in held.items()}
    description["checksum"] = _checksum(description, arrays)
    with replacing(path, durable=contents.cache_key is None) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make the file private, whatever the umask
        try:
            save_file(arrays, draft, {_KEY: json.dumps(description)})
        except SafetensorError as error:
            raise OSError(f"cannot write {str(path)!r}: {error}") from None
        draft.chmod(mode)


def read(path: str | os.PathLike[str]) -> Contents:
    """The arrays are copies. Anything but a whole file of ours is a ValueError."""
    name = repr(os.fspath(path))
    with open(path, "rb") as file:
        try:
            text, arrays = _copy_of(file)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(f"{name} is cut off, or is not a meshtwin tensor file ({error}); write it again") from None
    if text is None:
        raise ValueError(f"{name} is a safetensors file, but not one of dump_tensor's; load it with safetensors")
    try:
        description = json.loads(text)
        version = description["version"]
        contents = _checked(description, arrays) if version in range(1, VERSION + 1) else None
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"{name} has a damaged description ({error!r}); write it again") from None
    if contents is None:
        raise ValueError(
            f"{name} has format version {version!r}, and this meshtwin reads 1 to {VERSION}; upgrade meshtwin"
        )
    stored = description.pop("checksum", None)
    if version == 1 and stored is None:
        return contents
    if stored != _checksum(description, arrays):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum; write or copy it again")
    return contents._replace(verified=True)


def _copy_of(file: BinaryIO) -> tuple[str | None, dict[str, torch.Tensor]]:
    """A safetensors file's description, and if it has one, its arrays of bytes.

    The library would map the file, so that a writer could change a tensor later, or crash us by truncating it.
    """
    left, length = os.fstat(file.fileno()).st_size - 8, int.from_bytes(file.read(8), "little")
    if length > min(left, _MOST_HEADER_BYTES):
        raise ValueError("it has no whole header")
    header = json.loads(file.read(length).decode())
    if (text := (header.pop("__metadata__", None) or {}).get(_KEY)) is None:
        return None, {}
    arrays, start = {}, 0
    for name, entry in sorted(header.items(), key=lambda each: each[1]["data_offsets"]):
        shape = integers("an array's shape", entry["shape"])
        end = start + math.prod(shape)
        if entry["dtype"] != "U8" or entry["data_offsets"] != [start, end] or length + end > left:
            raise ValueError(f"it does not hold the bytes of {name!r}")
        array = np.empty(end - start, np.uint8)
        if file.readinto(array.data) != array.size:  # type: ignore[attr-defined]
            raise ValueError(f"it ends within {name!r}")
        arrays[name], start = torch.from_numpy(array).view(shape), end
    if length + start != left:
        raise ValueError("there is more after its arrays")
    return text, arrays


def _checksum(description: dict[str, Any], arrays: dict[str, torch.Tensor]) -> str:
    """It covers the description too, since another slot or dtype gives other values as surely as other bytes do."""
    digest = xxhash.xxh3_128(json.dumps(description, sort_keys=True, separators=(",", ":")).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].numpy().reshape(-1).data)
    return digest.hexdigest()


def _checked(given: dict[str, Any], arrays: dict[str, torch.Tensor]) -> Contents:
    data, shards = arrays["packed"], given["shards"]
    if shards is not None:
        shards = ShardSpec(_cores(shards), shards["shape"], ShardOrientation[shards["orientation"]])
    memory = MemoryConfig(TensorMemoryLayout[given["memory_layout"]], BufferType[given["buffer_type"]], shards)
    if (nd := given.get("nd_shards")) is not None:  # since version 5
        choices = ShardOrientation[nd["orientation"]], ShardDistributionStrategy[nd["strategy"]]
        memory = MemoryConfig(memory.buffer_type, NdShardSpec(nd["shape"], _cores(nd), *choices))
    tile = Tile(given["tile"]["shape"], given["tile"]["transposed"]) if "tile" in given else None  # since version 3
    spec = TensorSpec(given["shape"], DataType[given["dtype"]], Layout[given["layout"]], memory, tile=tile)
    topology = MeshTopology(MeshShape(given["distribution"]), tuple(map(placement_of, given["placements"])))
    mesh_shape = None if given["mesh_shape"] is None else MeshShape(given["mesh_shape"])
    count = 1 if mesh_shape is None else mesh_shape.mesh_size()
    devices, slots = (
        integers("devices", given["devices"], 0, count - 1),
        integers("slots", given["slots"], NONE, len(data) - 1),
    )
    if data.shape[1:] != geometry(spec).shape(0)[1:] or len(slots) != count or not devices:
        raise ValueError(f"an array of {list(data.shape)} in {len(slots)} slots cannot hold {spec}")
    if topology.shape.dims() != len(topology.placements) or (mesh_shape and mesh_shape.dims() != 2):
        raise ValueError(f"{topology} is no placement on {mesh_shape}")
    if given["cache_key"] is None and any(slots[device] == NONE for device in devices):
        raise ValueError("a device has no slot")
    kept = given.get("padding", "zeros")  # since version 4
    padding = arrays["padding"] if kept == "stored" else {"zeros": ZEROS, "unknown": None}[kept]
    rows = Geometry.of(padding_shape(spec), geometry(spec).format).shape(len(data))
    if kept == "stored" and (not ragged_height(spec) or arrays["padding"].shape != rows):
        raise ValueError(f"an array of {list(arrays['padding'].shape)} cannot hold the padding rows of {spec}")
    return Contents(spec, topology, mesh_shape, devices, slots, data, padding, given["cache_key"])
