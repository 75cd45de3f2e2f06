"""A host tensor and the place where it will live on a mesh, uploaded on first use."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.target import ON_VENDOR, ttnn


def round_up(size: int, step: int) -> int:
    return size + -size % step


def grow(tensor: torch.Tensor, sizes: Sequence[int], fill: float = 0.0) -> torch.Tensor:
    """`tensor` with its last dims padded at their ends to `sizes`. No copy is made if they already have them."""
    if tensor.shape[-len(sizes) :] == tuple(sizes):
        return tensor
    margins = [margin for back, size in enumerate(reversed(sizes), 1) for margin in (0, size - tensor.shape[-back])]
    return torch.nn.functional.pad(tensor, margins, value=fill)


@dataclass(eq=False)
class LazyWeight:
    """A layer fills in the fields left as None, so pass `dtype=None` to get the layer's dtype.

    `cache_dir_weight_name` is a folder and a name under which the converted weight is kept on disk.
    Without a `mesh_mapper_config`, every device gets a copy.
    """

    source: torch.Tensor
    cache_dir_weight_name: tuple[Path | str, str] | None = None
    pad_value: float = 0.0
    dtype: ttnn.DataType | None = ttnn.bfloat16
    device: ttnn.MeshDevice | None = None
    mesh_mapper_config: ttnn.MeshMapperConfig | None = None
    memory_config: ttnn.MemoryConfig | None = None
    layout: ttnn.Layout | None = None
    # Dims that are whole on each device, but meet a sharded dim in a collective and so need its padding.
    _also_padded: tuple[int, ...] = field(default=(), repr=False, kw_only=True)
    _padded_already: bool = field(default=False, repr=False, kw_only=True)  # by a layer, within each device's part
    _loaded: ttnn.Tensor | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.source, torch.Tensor):
            raise TypeError(f"source must be a torch.Tensor, not {type(self.source).__name__}")
        cache = self.cache_dir_weight_name
        if cache is not None and not (isinstance(cache, tuple | list) and len(cache) == 2):
            raise ValueError(f"cache_dir_weight_name is {cache!r}; give a pair, (folder, name)")

    def __setattr__(self, name: str, value: Any) -> None:
        """A change to any field outdates what was loaded."""
        vars(self).update({"_loaded": None, name: value})

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The source's shape, with each sharded dim grown to a multiple of 32 × the mesh's device count."""
        if self.device is None:
            raise ValueError("padded_shape depends on the mesh: set the LazyWeight's device first")
        shape, count = list(self.source.shape), self.device.get_num_devices()
        # TTNN shows a mapper config's placements only in its repr.
        sharded = map(int, re.findall(r"PlacementShard\((-?\d+)\)", repr(self.mesh_mapper_config)))
        for dim in (*sharded, *self._also_padded):
            if not -len(shape) <= dim < len(shape):
                raise ValueError(f"mesh_mapper_config shards dim {dim}, which a source of shape {shape} lacks")
            if count > 1 and not self._padded_already:
                shape[dim] = round_up(shape[dim], TILE * count)
        return tuple(shape)

    def get_device_weight(self) -> ttnn.Tensor:
        """The weight on the mesh. It is converted and uploaded once, or again after it has been deallocated."""
        if self._loaded is None or not self._loaded.is_allocated():
            self._loaded = upload(self)
        return self._loaded


_FIELDS = [each.name for each in fields(LazyWeight) if not each.name.startswith("_")]


def is_lazy_weight(value: object) -> bool:
    """Ours, or tt-metal's class of the same name, which has the same fields."""
    return hasattr(type(value), "get_device_weight")


def adopt(name: str, weight: Any) -> LazyWeight:
    """An argument as one of our LazyWeights."""
    if not is_lazy_weight(weight):
        raise TypeError(f"{name} must be a LazyWeight, not {type(weight).__name__}; write LazyWeight({name})")
    return weight if isinstance(weight, LazyWeight) else LazyWeight(*(getattr(weight, each) for each in _FIELDS))


def resolve_lazy_weight(weight: LazyWeight, **defaults: Any) -> LazyWeight:
    """A copy of `weight` in which each field that was None has the value given here."""
    weight = adopt("weight", weight)
    if unknown := [name for name in defaults if name not in _FIELDS]:
        raise TypeError(f"a LazyWeight has no field {unknown[0]!r}; its fields are {', '.join(_FIELDS)}")
    unset = {name: value for name, value in defaults.items() if getattr(weight, name) is None and value is not None}
    resolved = replace(weight, **unset)
    if not unset:
        resolved._loaded = weight._loaded
    return resolved


def also_padded(weight: LazyWeight, dim: int) -> LazyWeight:
    """`weight`, with `dim` padded as if it were sharded."""
    return weight if dim in weight._also_padded else replace(weight, _also_padded=(*weight._also_padded, dim))


def release_source(weight: LazyWeight) -> None:
    """Keep only the source's shape, so that the host's copy can be freed."""
    vars(weight)["source"] = torch.empty_like(weight.source, device="meta")  # what is loaded stays valid


def unload(weight: LazyWeight) -> None:
    if weight._loaded is not None:
        ttnn.deallocate(weight._loaded)
        weight._loaded = None


def upload(weight: LazyWeight) -> ttnn.Tensor:
    """A new device tensor, which the weight does not remember."""
    missing = [name for name in ("device", "layout", "memory_config") if getattr(weight, name) is None]
    if weight.device is None or missing:
        raise ValueError(f"a LazyWeight cannot be loaded without its {' and '.join(missing)}; set it, or use a layer")
    if weight.source.is_meta and (ON_VENDOR or not ttnn.is_dry_run()):
        raise ValueError("this LazyWeight's source holds no values, or was released; make a new one from the tensor")
    padded = grow(weight.source, weight.padded_shape, weight.pad_value)
    config = weight.mesh_mapper_config
    place: dict[str, Any] = {
        "layout": weight.layout,
        "device": weight.device,
        "memory_config": weight.memory_config,
        "mesh_mapper": None if config is None else ttnn.create_mesh_mapper(weight.device, config),
    }
    if weight.cache_dir_weight_name is None:
        return ttnn.from_torch(padded, weight.dtype, **place)
    folder, name = weight.cache_dir_weight_name
    if ON_VENDOR:
        name = f"{name}_{_fingerprint(padded, config, list(weight.device.shape))}"
    return ttnn.as_tensor(padded, weight.dtype, cache_file_name=Path(folder, name), **place)


def _fingerprint(values: torch.Tensor, *placement: object) -> str:
    """What the vendor's cache key leaves out: it holds only the name, the dtype and the layout."""
    digest = hashlib.sha256(repr((values.shape, values.dtype, placement)).encode())
    digest.update(values.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
