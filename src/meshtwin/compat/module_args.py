"""The part of `ttnn.model_preprocessing` for convolutions: the sizes that each layer sees, and folded batch norms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from meshtwin.compat.dot_access import DotAccessDict
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.spec import DataType, MathFidelity, Refusal

_OF_A_WINDOW = "kernel_size stride padding dilation"
_OF_A_CONVOLUTION = f"in_channels out_channels {_OF_A_WINDOW} groups padding_mode"


class ModuleArgs(DotAccessDict):
    """A layer's settings and the sizes of its input."""


class Conv2dArgs(ModuleArgs):
    """Those of a `torch.nn.Conv2d`."""


class ConvTranspose2dArgs(ModuleArgs):
    """Those of a `torch.nn.ConvTranspose2d`."""


class MaxPool2dArgs(ModuleArgs):
    """Those of a `torch.nn.MaxPool2d`."""


class GroupNormArgs(ModuleArgs):
    """Those of a `torch.nn.GroupNorm`."""


_LAYERS: dict[type, tuple[type[ModuleArgs], str]] = {
    nn.Conv2d: (Conv2dArgs, _OF_A_CONVOLUTION),
    nn.ConvTranspose2d: (ConvTranspose2dArgs, f"{_OF_A_CONVOLUTION} output_padding"),
    nn.MaxPool2d: (MaxPool2dArgs, _OF_A_WINDOW),
    nn.GroupNorm: (GroupNormArgs, "num_groups num_channels eps affine"),
}


def infer_ttnn_module_args(
    *, model: nn.Module, run_model: Callable[[nn.Module], Any] | None, device: MeshDevice | None
) -> Any:
    """Calls `run_model(model)`, and returns a tree of the modules that ran, with `ModuleArgs` for its leaves.

    As in TTNN, a module stands under the one that called it, so the members of a `ModuleList` stand under its owner.
    """
    if run_model is None:
        return None
    callers: list[DotAccessDict] = [DotAccessDict()]

    def enter(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        node = callers[-1][name] = _node(module, (*args, *kwargs.values()), device)
        if name.isdigit():
            callers[-1][int(name)] = node
        callers.append(node)

    def leave(*_: Any) -> None:
        callers.pop()

    hooks = []
    for path, module in model.named_modules():
        hooks.append(module.register_forward_pre_hook(partial(enter, path.rpartition(".")[2]), with_kwargs=True))
        hooks.append(module.register_forward_hook(leave))
    try:
        run_model(model)
    finally:
        for hook in hooks:
            hook.remove()
    return callers[0].get("", callers[0])


def _node(module: nn.Module, inputs: tuple[Any, ...], device: MeshDevice | None) -> DotAccessDict:
    layer = next((each for kind, each in _LAYERS.items() if isinstance(module, kind)), None)
    if layer is None:
        return DotAccessDict()
    (kind, names), shape = layer, inputs[0].shape
    args = kind({name: getattr(module, name) for name in names.split()})
    args.update(batch_size=shape[0], input_height=shape[-2], input_width=shape[-1], dtype=DataType.BFLOAT16)
    if kind is MaxPool2dArgs:
        args.update(input_channels=shape[1])
    elif kind is not GroupNormArgs:
        args.update(math_fidelity=MathFidelity.HiFi4, weights_dtype=DataType.BFLOAT16, device=device)
        args.update(use_1d_systolic_array=True, enable_auto_formatting=False)
        args.update(conv_blocking_and_parallelization_config_override={})
    return args


def fold_batch_norm2d_into_conv2d(conv: nn.Conv2d, bn: nn.BatchNorm2d) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and bias of one convolution that does the work of both."""
    if bn.running_mean is None or bn.running_var is None:
        raise Refusal("bn keeps no running statistics to fold; make it with track_running_stats=True")
    gain = bn.weight / (bn.running_var + bn.eps).sqrt()
    centred = -bn.running_mean if conv.bias is None else conv.bias - bn.running_mean
    return conv.weight * gain.view(-1, 1, 1, 1), centred * gain + bn.bias
