"""What the layers share: finding their mesh, and moving activations between the host and it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.lazy_weight import LazyWeight, grow, is_lazy_weight, resolve_lazy_weight, round_up, upload
from meshtwin.nn.target import ttnn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_turn = threading.RLock()


def in_turn(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Threads take turns at whole passes, which share a mesh's memory, its semaphores and any trace being captured."""

    @wraps(function)
    def waiting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _turn:
            return function(*args, **kwargs)

    return waiting


def find_mesh(mesh_device: ttnn.MeshDevice | None, **weights: LazyWeight) -> ttnn.MeshDevice:
    """The mesh that was given, or else the weights' own, or else the default device."""
    if mesh_device is not None and not isinstance(mesh_device, ttnn.MeshDevice):
        raise TypeError(f"mesh_device must be an open mesh, from open_mesh_device, not {mesh_device!r}")
    for name, weight in weights.items():
        if mesh_device is None:
            mesh_device = weight.device
        elif weight.device is not None and weight.device.id() != mesh_device.id():
            raise ValueError(f"{name}.device is not the layer's mesh; leave it as None, or use one mesh throughout")
    if mesh_device is None:
        mesh_device = ttnn.GetDefaultDevice()
    if mesh_device is None:
        raise ValueError("the layer has no mesh: pass mesh_device=, or call SetDefaultDevice(mesh) first")
    return mesh_device


def matrix_shape(name: str, weight: LazyWeight) -> tuple[int, int]:
    shape = list(weight.source.shape)
    if not 2 <= len(shape) <= 4 or math.prod(list(shape)[:-2]) != 1 or 0 in shape:
        raise ValueError(f"{name} has shape {shape}; it must be one matrix, [inputs, outputs]")
    return shape[-2], shape[-1]


def line_axis(mesh: ttnn.MeshDevice) -> int:
    """The axis along which a 1xN or Nx1 mesh runs."""
    return 1 if mesh.shape[0] == 1 else 0


def split(mesh: ttnn.MeshDevice, dim_by_axis: dict[int, int]) -> ttnn.MeshMapperConfig:
    """Shard these tensor dims over these mesh axes, and replicate over any other."""
    placements = [
        ttnn.PlacementShard(dim_by_axis[axis]) if axis in dim_by_axis else ttnn.PlacementReplicate() for axis in (0, 1)
    ]
    return ttnn.MeshMapperConfig(placements, ttnn.MeshShape(list(mesh.shape)))


def compute_config(fidelity: str, *, fp32_dest_acc_en: bool) -> ttnn.WormholeComputeKernelConfig:
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=False,
        fp32_dest_acc_en=fp32_dest_acc_en,
        packer_l1_acc=True,
    )


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    if type(value) is not int or value < low or (high is not None and value > high):
        allowed = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} is {value!r}; it must be a whole number, {allowed}")


def listed(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def vector_size(name: str, weight: LazyWeight, wanted: int | None = None) -> int:
    shape = list(weight.source.shape)
    if not shape or math.prod(shape) != shape[-1] or shape[-1] == 0 or wanted not in (None, shape[-1]):
        raise ValueError(f"{name} has shape {shape}; it must be one vector, [{wanted or 'width'}]")
    return shape[-1]


def count_rows(shape: Any) -> int:
    return math.prod(list(shape)[:-1])


def flatten_rows(x: ttnn.Tensor) -> ttnn.Tensor:
    """`x` as [1, 1, rows, width]."""
    shape = list(x.shape)
    if len(shape) == 4 and shape[0] == shape[1] == 1:
        return x
    return ttnn.reshape(x, [1, 1, count_rows(shape), shape[-1]])


class Layer:
    """Calling a layer runs its `forward`."""

    forward: Callable[..., ttnn.Tensor]

    def __call__(self, *args: Any, **kwargs: Any) -> ttnn.Tensor:
        return self.forward(*args, **kwargs)


class Activations:
    """Rows of `width` values on a mesh: split over `axis` and replicated over the other, or replicated over both."""

    def __init__(self, mesh: ttnn.MeshDevice, width: int, axis: int | None) -> None:
        self._mesh, self._width = mesh, width
        self._config = split(mesh, {} if axis is None else {axis: -1})
        self._mapper = ttnn.create_mesh_mapper(mesh, self._config)
        parts = [mesh.shape[each] if each == axis else 1 for each in (0, 1)]
        count = mesh.get_num_devices()
        self._padded_width = width if axis is None or count == 1 else round_up(width, TILE * count)
        self._device_width = self._padded_width // math.prod(parts)
        one_copy = ttnn.MeshComposerConfig([3, 0] if axis == 0 else [0, 3], ttnn.MeshShape(parts))
        self._composer = ttnn.create_mesh_composer(mesh, one_copy)

    def from_torch(self, x: torch.Tensor, dtype: ttnn.DataType, memory_config: ttnn.MemoryConfig | None) -> ttnn.Tensor:
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            raise TypeError(f"x must be a torch.Tensor of floats, not {getattr(x, 'dtype', type(x).__name__)}")
        self._check_host_shape(x.shape)
        return ttnn.from_torch(
            grow(x.reshape(1, 1, -1, x.shape[-1]), [self._padded_width]),
            dtype,
            layout=ttnn.TILE_LAYOUT,
            device=self._mesh,
            memory_config=memory_config,
            mesh_mapper=self._mapper,
        )

    def to_torch(self, tensor: ttnn.Tensor) -> torch.Tensor:
        self._check_on_device(tensor)
        whole = ttnn.to_torch(flatten_rows(tensor), mesh_composer=self._composer)
        return whole if self._width == self._padded_width else whole[..., : self._width].contiguous()

    def take(self, x: Any, memory_config: ttnn.MemoryConfig | None) -> ttnn.Tensor:
        """A layer's input as a device tensor. A LazyWeight is uploaded afresh, so that the layer may free it."""
        if not isinstance(x, ttnn.Tensor) and is_lazy_weight(x):
            self._check_host_shape(x.source.shape)
            place = {"device": self._mesh, "mesh_mapper_config": self._config, "layout": ttnn.TILE_LAYOUT}
            x = upload(resolve_lazy_weight(x, memory_config=memory_config, **place))
        self._check_on_device(x)
        return x

    def _check_host_shape(self, shape: Sequence[int]) -> None:
        if not shape or shape[-1] not in (self._width, self._padded_width) or 0 in shape:
            raise ValueError(f"x has shape {list(shape)}; the layer takes one or more rows of {self._width} values")

    def _check_on_device(self, tensor: ttnn.Tensor) -> None:
        if not isinstance(tensor, ttnn.Tensor):
            raise TypeError(
                f"expected a tensor on the mesh, not {type(tensor).__module__}.{type(tensor).__name__}; "
                "for a torch.Tensor, use the layer's run_torch or from_torch, or a LazyWeight"
            )
        if tensor.shape[-1] != self._device_width:
            raise ValueError(
                f"the tensor has shape {list(tensor.shape)} on each device, but the layer needs a width of "
                f"{self._device_width} there, out of {self._width} padded to {self._padded_width}; "
                "the layer's from_torch pads and places an input"
            )


def like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The rows of `result` with the leading dims, dtype and device of `x`."""
    return result.reshape(*x.shape[:-1], -1).to(device=x.device, dtype=x.dtype)
