"""The file that holds one tensor: safetensors, with the packed array and a description in JSON.

The format is versioned. docs/reference/file-formats.md specifies it.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from meshtwin.backends.formats import Packed, as_torch
from meshtwin.backends.protocol import NONE
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.files import replacing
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
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    TensorSpec,
    Tile,
)
from meshtwin.spec.placement import placement_of
from meshtwin.spec.value import integers

VERSION = 3
_KEY = "meshtwin.tensor"


class Contents(NamedTuple):
    spec: TensorSpec
    topology: MeshTopology
    mesh_shape: MeshShape | None
    devices: Devices
    slots: Slots
    data: Packed
    cache_key: str | None = None
    verified: bool = False  # read from a file with a checksum, which version 1 lacks


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    spec, memory = contents.spec, contents.spec.memory_config
    shards = memory.shard_spec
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
            "cores": [[each.start._xy, each.end._xy] for each in shards.grid.ranges()],
            "shape": shards.shape,
            "orientation": shards.orientation.name,
        },
        "distribution": list(contents.topology.shape),
        "placements": [getattr(each, "dim", None) for each in contents.topology.placements],
        "mesh_shape": contents.mesh_shape and list(contents.mesh_shape),
        "devices": contents.devices,
        "slots": contents.slots,
        "cache_key": contents.cache_key,
    }
    data = as_torch(contents.data).cpu().contiguous()
    description["checksum"] = _checksum(description, data)
    with replacing(path, durable=contents.cache_key is None) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make the file private, whatever the umask
        try:
            save_file({"packed": data}, draft, {_KEY: json.dumps(description)})
        except SafetensorError as error:
            raise OSError(f"cannot write {str(path)!r}: {error}") from None
        draft.chmod(mode)


def read(path: str | os.PathLike[str]) -> Contents:
    """The array is mapped, not copied. Anything but a whole file of ours is a ValueError."""
    name = repr(os.fspath(path))
    with open(path, "rb"):  # for an OSError that names the file and the cause
        pass
    try:
        with safe_open(path, framework="pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            data = None if text is None else file.get_tensor("packed")
    except SafetensorError as error:
        raise ValueError(f"{name} is cut off, or is not a meshtwin tensor file ({error}); write it again") from None
    if text is None or data is None:
        raise ValueError(f"{name} is a safetensors file, but not one of dump_tensor's; load it with safetensors")
    try:
        description = json.loads(text)
        version = description["version"]
        contents = _checked(description, data) if version in range(1, VERSION + 1) else None
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"{name} has a damaged description ({error!r}); write it again") from None
    if contents is None:
        raise ValueError(
            f"{name} has format version {version!r}, and this meshtwin reads 1 to {VERSION}; upgrade meshtwin"
        )
    stored = description.pop("checksum", None)
    if version == 1 and stored is None:
        return contents
    if stored != _checksum(description, data):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum; write or copy it again")
    return contents._replace(verified=True)


def _checksum(description: dict[str, Any], data: torch.Tensor) -> str:
    """It covers the description too, since another slot or dtype gives other values as surely as other bytes do."""
    digest = xxhash.xxh3_128(json.dumps(description, sort_keys=True, separators=(",", ":")).encode())
    digest.update(data.numpy().reshape(-1).data)
    return digest.hexdigest()


def _checked(given: dict[str, Any], data: torch.Tensor) -> Contents:
    shards = given["shards"]
    if shards is not None:
        cores = CoreRangeSet([CoreRange(*corners) for corners in shards["cores"]])
        shards = ShardSpec(cores, shards["shape"], ShardOrientation[shards["orientation"]])
    memory = MemoryConfig(TensorMemoryLayout[given["memory_layout"]], BufferType[given["buffer_type"]], shards)
    tile = Tile(given["tile"]["shape"], given["tile"]["transposed"]) if "tile" in given else None  # since version 3
    spec = TensorSpec(given["shape"], DataType[given["dtype"]], Layout[given["layout"]], memory, tile=tile)
    topology = MeshTopology(MeshShape(given["distribution"]), tuple(map(placement_of, given["placements"])))
    mesh_shape = None if given["mesh_shape"] is None else MeshShape(given["mesh_shape"])
    count = 1 if mesh_shape is None else mesh_shape.mesh_size()
    devices, slots = (
        integers("devices", given["devices"], 0, count - 1),
        integers("slots", given["slots"], NONE, len(data) - 1),
    )
    if data.dtype != torch.uint8 or data.shape[1:] != geometry(spec).shape(0)[1:] or len(slots) != count or not devices:
        raise ValueError(f"an array of {list(data.shape)} in {len(slots)} slots cannot hold {spec}")
    if topology.shape.dims() != len(topology.placements) or (mesh_shape and mesh_shape.dims() != 2):
        raise ValueError(f"{topology} is no placement on {mesh_shape}")
    if given["cache_key"] is None and any(slots[device] == NONE for device in devices):
        raise ValueError("a device has no slot")
    return Contents(spec, topology, mesh_shape, devices, slots, data, given["cache_key"])
