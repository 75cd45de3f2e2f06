"""The convolutions in PyTorch. Their weights are raw, or the matrix that preparing them gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops.conv.weights import Filters
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.ops.sliding_window.rules.window import Window, both, margins, transposed
from meshtwin.spec import Conv2dConfig, PaddingMode
from meshtwin.spec.dtypes import ceil_div


def ideal_conv2d(
    input_tensor: torch.Tensor,
    weight_tensor: torch.Tensor,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    bias_tensor: torch.Tensor | None = None,
    conv_config: Conv2dConfig | None = None,
    return_output_dim: bool = False,
    return_weights_and_bias: bool = False,
    output_padding: Sequence[int] | None = None,
    mirror_kernel: bool = False,
) -> Any:
    """With an `output_padding`, it is transposed."""
    config, kernel, is_transposed = conv_config or Conv2dConfig(), both(kernel_size), output_padding is not None
    window = Window(batch_size, (input_height, input_width), kernel, both(stride), margins(padding), both(dilation))
    window = window if output_padding is None else transposed(window, both(output_padding))
    sides = (in_channels, out_channels) if is_transposed else (out_channels, in_channels)
    is_line = input_height == kernel[0] == 1 and bias_tensor is None and not is_transposed
    filters = Filters(
        (sides[0], sides[1] // (groups or 1), *kernel),
        groups or 1,
        window.stride if config.enable_kernel_stride_folding and not is_transposed else (1, 1),
        is_transposed,
        mirror_kernel,
        is_depthwise=is_line and 1 < groups == in_channels == out_channels and window.taps > 1,
    )
    is_raw = weight_tensor.shape[:2] == filters.shape[:2] and weight_tensor.numel() == torch.Size(filters.shape).numel()
    matrix = filters.matrix(weight_tensor.reshape(filters.shape)) if is_raw else weight_tensor[0, 0, :, :out_channels]
    weights = _kernels(matrix, filters, in_channels)
    image = _padded(input_tensor, window, in_channels, config.padding_mode)
    bias = None if bias_tensor is None else bias_tensor.flatten()[:out_channels]
    result = F.conv2d(image, weights, bias, window.stride, 0, window.dilation, groups if filters.is_depthwise else 1)
    result = result.permute(0, 2, 3, 1).flatten(0, 2)[None, None]
    result = result if config.activation is None else ideal_activated([config.activation], result)
    if return_weights_and_bias:
        return result, matrix[None, None] if is_raw else weight_tensor, bias_tensor
    return result


def _kernels(matrix: torch.Tensor, filters: Filters, channels: int) -> torch.Tensor:
    """As `F.conv2d` takes them."""
    (height, width), (down, across) = filters.shape[2:], filters.fold
    if filters.is_depthwise:
        return matrix[:width].T[:, None, None]
    folded = matrix.reshape(ceil_div(height, down), ceil_div(width, across), down, across, channels, -1)
    return folded.permute(5, 4, 0, 2, 1, 3).flatten(4).flatten(2, 3)[..., :height, :width]


def _padded(x: torch.Tensor, window: Window, channels: int, mode: PaddingMode) -> torch.Tensor:
    """With the channels first."""
    x = x.flatten(0, -2)[: window.input_pixels, :channels].reshape(window.batch, *window.size, channels)
    spaced = x.new_zeros(window.batch, *(window.padded[dim] - sum(window.padding[dim]) for dim in (0, 1)), channels)
    spaced[:, :: window.spacing[0], :: window.spacing[1]] = x
    kind = "replicate" if mode is PaddingMode.Replicate else "constant"
    return F.pad(spaced.permute(0, 3, 1, 2), (*window.padding[1], *window.padding[0]), kind)


def ideal_conv1d(
    input_length: int,
    kernel_size: int,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    dilation: int = 1,
    conv_config: Conv2dConfig | None = None,
    **others: Any,
) -> Any:
    return ideal_conv2d(
        input_height=1,
        input_width=input_length,
        kernel_size=(1, kernel_size),
        stride=(1, stride),
        padding=(0, padding) if isinstance(padding, int) else (0, 0, *padding),
        dilation=(1, dilation),
        conv_config=conv_config,
        **others,
    )


def ideal_conv_transpose2d(
    conv_config: Conv2dConfig | None = None,
    output_padding: Sequence[int] = (0, 0),
    mirror_kernel: bool = True,
    **others: Any,
) -> Any:
    return ideal_conv2d(conv_config=conv_config, output_padding=output_padding, mirror_kernel=mirror_kernel, **others)
