"""The golden functions that `ttnn.operations.pool` offers by name. They ignore the ops' other keywords."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.declaration import DECLARED


def _by_name(op: str, name: str) -> Callable[..., Any]:
    declaration = DECLARED[op]
    signature, taken = inspect.signature(declaration.function), inspect.signature(declaration.ideal).parameters

    def golden(*args: Any, **kwargs: Any) -> Any:
        kwargs = dict(zip(signature.parameters, args, strict=False), **kwargs)
        needed = [each for each, parameter in signature.parameters.items() if parameter.default is parameter.empty]
        if lacking := [each for each in needed if each not in kwargs]:
            raise TypeError(f"{name}() needs {', '.join(lacking)}")
        given = [kwargs.pop(each) for each in needed]
        return declaration.ideal(*given, **{each: value for each, value in kwargs.items() if each in taken})

    golden.__name__, golden.__qualname__, golden.__doc__ = name, name, f"`{op}`, of PyTorch's tensors."
    return golden


golden_maxpool2d = _by_name("max_pool2d", "golden_maxpool2d")
golden_avg_pool2d = _by_name("avg_pool2d", "golden_avg_pool2d")
golden_global_avg_pool2d = _by_name("global_avg_pool2d", "golden_global_avg_pool2d")
golden_adaptive_avg_pool2d = _by_name("adaptive_avg_pool2d", "golden_adaptive_avg_pool2d")
golden_adaptive_max_pool2d = _by_name("adaptive_max_pool2d", "golden_adaptive_max_pool2d")
golden_grid_sample = _by_name("grid_sample", "golden_grid_sample")
golden_rotate = _by_name("rotate", "golden_rotate")


def golden_upsample(input_tensor: torch.Tensor, scale_factor: Any, mode: str = "nearest", **_: Any) -> torch.Tensor:
    """PyTorch's `interpolate`, of images whose channels come last."""
    return F.interpolate(input_tensor.permute(0, 3, 1, 2), scale_factor=scale_factor, mode=mode).permute(0, 2, 3, 1)
