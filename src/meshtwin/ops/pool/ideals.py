"""The pools in PyTorch, of images whose channels come last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops.pool.rules import with_ceiling
from meshtwin.ops.sliding_window.rules.window import Margins, Window, window_of


def _planes(x: torch.Tensor, window: Window, channels: int) -> torch.Tensor:
    x = x.reshape(-1, 1) if x.ndim == 2 else x.flatten(0, -2)
    return x[: window.input_pixels, :channels].reshape(window.batch, *window.size, channels).permute(0, 3, 1, 2)


def _padded(x: torch.Tensor, padding: Margins, fill: float = 0.0) -> torch.Tensor:
    return F.pad(x, (*padding[1], *padding[0]), value=fill)


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)[None, None]


def ideal_max(
    x: torch.Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    return_indices: bool = False,
    **_: Any,
) -> Any:
    window = window_of(batch_size, input_h, input_w, *map(tuple, (kernel_size, stride, padding, dilation)))
    window = with_ceiling(window) if ceil_mode else window
    image = _padded(_planes(x, window, channels), window.padding, -torch.inf)
    best, at = F.max_pool2d(image, window.kernel, window.stride, 0, window.dilation, return_indices=True)
    at = (at // window.padded[1] - window.padding[0][0]) * input_w + at % window.padded[1] - window.padding[1][0]
    return [_flat(best), _flat(at)] if return_indices else _flat(best)


def ideal_average(
    x: torch.Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    **_: Any,
) -> torch.Tensor:
    given = window_of(batch_size, input_h, input_w, *map(tuple, (kernel_size, stride, padding, (1, 1))))
    window = with_ceiling(given) if ceil_mode else given

    def sums(image: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(image, window.kernel, window.stride, divisor_override=1)

    counted = _padded(x.new_ones(1, 1, *window.size), given.padding, float(count_include_pad))
    counted = F.pad(counted, (0, window.padded[1] - given.padded[1], 0, window.padded[0] - given.padded[0]))
    return _flat(sums(_padded(_planes(x, window, channels), window.padding)) / (divisor_override or sums(counted)))


def ideal_global_average(x: torch.Tensor) -> torch.Tensor:
    x = x[None, :, :, None] if x.ndim == 2 else x
    return x.reshape(-1, *x.shape[-3:]).mean((1, 2), keepdim=True)
