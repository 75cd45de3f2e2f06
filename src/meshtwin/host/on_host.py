"""Tensor's constructor, and its methods that give Python's values or pad on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from meshtwin.backends.denormals import as_float32, keeping_denormals
from meshtwin.host.download import to_torch
from meshtwin.host.placement import MeshToTensor, TensorToMesh
from meshtwin.host.upload import from_torch, host_source
from meshtwin.ops._define import arguments
from meshtwin.ops.data_movement import padding, reshaping
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.source import warn
from meshtwin.runtime.tensor import Tensor, allocated, view
from meshtwin.spec import DataType, HazardWarning, Layout, MemoryConfig, QueueId, Refusal, Shape, TensorSpec, Tile
from meshtwin.spec.value import instance, integers, number


def new(cls: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """From PyTorch or NumPy, from a flat list and a shape, or as a view of another tensor."""
    first = args[0] if args else kwargs.get("data", kwargs.get("arg"))
    if isinstance(first, Tensor):
        return arguments.overloaded("Tensor", [_same], args, kwargs)
    if not isinstance(first, list | tuple | range):
        return arguments.overloaded("Tensor", [_converted], args, kwargs)
    # The forms with a list differ in what stands between the layout and the tile.
    rest = list(args[4:])
    for name, kind in (("device", MeshDevice), ("memory_config", MemoryConfig)):
        is_skipped = name == "device" and rest[:1] == [None] and any(type(each) is MemoryConfig for each in rest)
        if rest and (isinstance(rest[0], kind) or is_skipped):
            kwargs[name] = rest.pop(0)
    return arguments.overloaded("Tensor", [_listed], [*args[:4], *rest], kwargs)


def _same(arg: Tensor) -> Tensor:
    return view(allocated("the tensor", arg), arg._spec, arg.devices)


def _converted(
    tensor: torch.Tensor,
    data_type: DataType | None = None,
    device: MeshDevice | None = None,
    layout: Layout | None = None,
    mem_config: MemoryConfig | None = None,
    tile: Tile | None = None,
    cq_id: QueueId | None = None,
    pad_value: float | None = None,
    mesh_mapper: TensorToMesh | None = None,
    preserve_nan_values: bool = False,
    col_tilize: bool = False,
    enable_bfloat_opt: bool = False,
) -> Tensor:
    return from_torch(
        host_source(tensor),
        data_type,
        device=device,
        layout=layout,
        memory_config=mem_config,
        tile=tile,
        cq_id=cq_id,
        pad_value=pad_value,
        mesh_mapper=mesh_mapper,
        preserve_nan_values=preserve_nan_values,
        col_tilize=col_tilize,
        enable_bfloat_opt=enable_bfloat_opt,
    )


def _listed(
    data: Sequence[float],
    shape: Sequence[int],
    data_type: DataType,
    layout: Layout,
    tile: Tile | None = None,
    pad_value: float = 0.0,
    *,
    device: MeshDevice | None = None,
    memory_config: MemoryConfig | None = None,
) -> Tensor:
    shape = Shape(shape)
    if len(data) != math.prod(shape):
        raise Refusal(f"data has {len(data)} entries, but shape {list(shape)} has {math.prod(shape)}; give a flat list")
    values = torch.tensor([number("each of data", each) for each in data], dtype=torch.float64)
    values = values if instance("data_type", data_type, DataType) in arguments.TORCH_INTEGERS else as_float32(values)
    return _converted(values.view(tuple(shape)), data_type, device, layout, memory_config, tile, pad_value=pad_value)


def to_list(self: Tensor) -> Any:
    """The values of a tensor with one part, as nested lists."""
    with keeping_denormals():
        return to_torch(self).tolist()


def item(self: Tensor) -> float:
    """The value of a tensor with one element."""
    if self.logical_volume() != 1:
        raise Refusal(f"item takes a tensor of one element, and this is {list(self.shape)}; index it, or use to_list")
    with keeping_denormals():
        return to_torch(self).item()


def to_numpy(self: Tensor, mesh_composer: MeshToTensor | None = None) -> np.ndarray:
    """The values as `to_torch` gives them, in an array. NumPy has no bfloat16, so that is refused."""
    if self.dtype is DataType.BFLOAT16:
        raise Refusal("the tensor is bfloat16, which NumPy lacks; use to_torch(tensor).float().numpy()")
    return to_torch(self, mesh_composer=mesh_composer).cpu().numpy()


def to_torch_with_padded_shape(self: Tensor) -> torch.Tensor:
    """The values of a tensor with one part, and its padding too."""
    spec = self._spec
    if spec.arrangement == 0:
        return _with_further_tiles(self)
    shape = spec.padded_shape
    values = to_torch(reshaping.reshape(self, shape, shape))
    return torch.cat([values, values.new_zeros(*shape[:-1], self.padded_shape[-1] - shape[-1])], -1)


def _with_further_tiles(x: Tensor) -> torch.Tensor:
    """Of a tensor that is padded beyond the tiles that hold its values."""
    spec = x._spec
    plain = TensorSpec(spec.shape, spec.dtype, spec.layout, MemoryConfig(buffer_type=spec.memory_config.buffer_type))
    own = to_torch_with_padded_shape(view(x, plain, x.devices))
    if spec.surplus is None:
        admit("to_torch_with_padded_shape", ["padding beyond the last tiles, which is zeros here"])
    word = torch.tensor(spec.surplus or 0, device="cpu").to(torch.int32)
    fill = word.view(torch.float32) if own.is_floating_point() else word
    values = fill.to(own.device, own.dtype).expand(tuple(spec.padded_shape)).clone()
    values[tuple(map(slice, own.shape))] = own
    return values


def _rows(method: str, x: Tensor) -> torch.Tensor:
    if allocated("the tensor", x).mesh is not None or x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"{method} takes rows on the host; use cpu() and to(ROW_MAJOR_LAYOUT), or the ops pad and slice")
    return to_torch(x)


def _is_tiled_on_host(method: str, x: Tensor, matters: bool = True) -> bool:
    """TTNN returns such a tensor as it is, with a line in its log."""
    is_tiled = allocated("the tensor", x).mesh is None and x.layout is Layout.TILE
    if is_tiled and matters:
        warn(
            f"{method} leaves tiles as they are, on TTNN too; use the op pad, or from_torch's pad_value", HazardWarning
        )
    return is_tiled


def _window(outer: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> tuple[slice, ...]:
    if not len(outer) == len(starts) == len(ends) or any(
        not a <= b <= n for a, b, n in zip(starts, ends, outer, strict=True)
    ):
        raise Refusal(f"from {list(starts)} to {list(ends)} is no part of {list(outer)}; give bounds within each dim")
    return tuple(map(slice, starts, ends))


def pad(self: Tensor, shape: Sequence[int], start: Sequence[int], value: float, /) -> Tensor:
    """Rows on the host, grown to `shape`: the old values lie from `start` on, and `value` everywhere else."""
    if _is_tiled_on_host("pad", self):
        return self
    _rows("pad", self)
    shape, start = Shape(shape), integers("start", start)
    window = _window(shape, start, [*map(sum, itertools.zip_longest(start, self.shape, fillvalue=0))])
    margins = [(part.start, size - part.stop) for part, size in zip(window, shape, strict=True)]
    return padding.pad(self, margins, value)


def pad_to_tile(self: Tensor, value: float, /) -> Tensor:
    """Rows on the host, as tiles that are padded with `value`. Tiles are returned as they are."""
    if _is_tiled_on_host("pad_to_tile", self, matters=number("value", value) != 0):
        return self
    return from_torch(_rows("pad_to_tile", self), self.dtype, layout=Layout.TILE, pad_value=value)


def unpad(self: Tensor, start: Sequence[int], end: Sequence[int], /) -> Tensor:
    """The part of rows on the host from `start` up to `end`."""
    window = _window(self.shape, integers("start", start), integers("end", end))
    return from_torch(_rows("unpad", self)[window], self.dtype)


def unpad_from_tile(self: Tensor, shape: Sequence[int], /) -> Tensor:
    """The part of rows on the host that has this `shape` and starts at their first element."""
    return unpad(self, [0] * len(self.shape), Shape(shape))


METHODS = (to_list, item, to_numpy, to_torch_with_padded_shape, pad, pad_to_tile, unpad, unpad_from_tile)
