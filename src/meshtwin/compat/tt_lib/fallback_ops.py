"""`tt_lib.fallback_ops`: PyTorch's functions and layers, run on the host between a download and an upload."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtwin.host.device import GetDefaultDevice
from meshtwin.host.download import to_torch
from meshtwin.host.upload import from_torch
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal


def _downloaded(tree: Any) -> Any:
    def one(tensor: Tensor) -> torch.Tensor:
        values = to_torch(tensor)
        return values.float() if values.is_floating_point() else values

    return tree_map_only(Tensor, one, tree)


def _on_the_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Results have 4 dims, and floats are bfloat16. Whole tiles come as tiles, and odd rows stay on the host."""

    def fallback(*args: Any, output_layout: Layout = Layout.TILE, output_on_device: bool = True, **kwargs: Any) -> Any:
        meshes = [x.mesh for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.mesh is not None]
        mesh = next(iter(meshes), GetDefaultDevice()) if output_on_device else None
        if output_on_device and mesh is None:
            raise Refusal("no input is on a mesh, so the result has none to go to; call SetDefaultDevice first")

        def uploaded(x: torch.Tensor) -> Tensor:
            x = x.detach().reshape((1,) * (4 - x.dim()) + x.shape)
            layout = Layout.ROW_MAJOR if x.shape[2] % TILE_SIZE or x.shape[3] % TILE_SIZE else output_layout
            dtype = DataType.BFLOAT16 if x.is_floating_point() else None
            return from_torch(x, dtype, layout=layout, device=None if x.shape[3] % 2 else mesh)

        return tree_map_only(torch.Tensor, uploaded, function(*_downloaded(args), **_downloaded(kwargs)))

    return fallback


def _group_norm(input: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    weight, bias = tree_map_only(torch.Tensor, torch.flatten, (weight, bias))
    return F.group_norm(input, num_groups, weight, bias, eps)


concat, interpolate = _on_the_host(torch.concat), _on_the_host(F.interpolate)
pad, softmax = _on_the_host(F.pad), _on_the_host(F.softmax)
full = _on_the_host(lambda size, fill_value: torch.full(tuple(size), float(fill_value)))
group_norm = _on_the_host(_group_norm)
tensor_slice = _on_the_host(lambda input, slices: input[tuple(slices)])


def reshape(
    input: Any, N: int, C: int, H: int, W: int, output_layout: Layout = Layout.TILE, output_on_device: bool = True
) -> Any:
    """`torch.reshape` to four dims."""
    return _on_the_host(torch.reshape)(
        input, (N, C, H, W), output_layout=output_layout, output_on_device=output_on_device
    )


class _Layer(nn.Module):
    """One of PyTorch's layers, with these of its parameters and buffers."""

    def __init__(self, layer: nn.Module, channels_last: bool = False, flat: bool = False, **state: Any):
        super().__init__()
        self.pt_fallback, self._channels_last, self._flat = layer, channels_last, flat
        for name, values in _downloaded(state).items():
            if values is None:
                setattr(layer, name, None)
            elif (own := getattr(layer, name)) is not None:
                own.data = values.reshape(own.shape).to(own.dtype)

    def forward(self, input: Any) -> Any:
        def run(x: torch.Tensor) -> Any:
            y = self.pt_fallback(x.movedim(3, 1)).movedim(1, 3) if self._channels_last else self.pt_fallback(x)
            return y.flatten(0, 2) if self._flat else y

        return _on_the_host(run)(input)


class Conv2d(_Layer):
    """`torch.nn.Conv2d`, whose arguments follow the weights and biases."""

    def __init__(self, weights: Any, biases: Any, *args: Any, **kwargs: Any):
        super().__init__(nn.Conv2d(*args, **kwargs), weight=weights, bias=biases)


class BatchNorm2d(_Layer):
    """`torch.nn.BatchNorm2d`, whose arguments follow its state."""

    def __init__(
        self,
        weights: Any,
        biases: Any,
        running_mean: Any,
        running_var: Any,
        num_batches_tracked: Any,
        *args: Any,
        **kwargs: Any,
    ):
        layer = nn.BatchNorm2d(*args, **kwargs)
        super().__init__(layer, weight=weights, bias=biases, running_mean=running_mean, running_var=running_var)


class LayerNorm(_Layer):
    """`torch.nn.LayerNorm`, whose arguments follow the weights and biases."""

    def __init__(self, weights: Any, biases: Any, *args: Any, **kwargs: Any):
        super().__init__(nn.LayerNorm(*args, **kwargs), weight=weights, bias=biases)


class MaxPool2d(_Layer):
    """`torch.nn.MaxPool2d`. With `reshape_2d`, the result is one matrix."""

    def __init__(self, *args: Any, channels_last: bool = False, reshape_2d: bool = False, **kwargs: Any):
        super().__init__(nn.MaxPool2d(*args, **kwargs), channels_last, reshape_2d)


class AdaptiveAvgPool2d(_Layer):
    """`torch.nn.AdaptiveAvgPool2d`."""

    def __init__(self, output_size: Any, channels_last: bool = False):
        super().__init__(nn.AdaptiveAvgPool2d(output_size), channels_last)
