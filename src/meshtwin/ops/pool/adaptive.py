"""The adaptive pools, which TTNN takes only where one kernel, stride and padding give all of PyTorch's windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.declaration import Like, example, keyword, op
from meshtwin.ops.pool.pools import avg_pool2d, max_pool2d
from meshtwin.ops.sliding_window.rules.tensors import check_image
from meshtwin.ops.sliding_window.rules.window import Pair, pair, window_of
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    MemoryConfig,
    Op2DSliceConfig,
    Refusal,
    TensorMemoryLayout,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import ceil_div

_OPTIONS = (
    keyword("memory_config", MemoryConfig),
    keyword("dram_slice_config", Op2DSliceConfig),
    keyword("applied_shard_scheme", TensorMemoryLayout),
    keyword("deallocate_input", bool, False),
    keyword("reallocate_output", bool, True),
)
_X = Like((1, 1, 84, 40), -1, 3, DataType.BFLOAT16, memory_config=DRAM_MEMORY_CONFIG)


def _ideal(
    pool: Callable[..., torch.Tensor],
    x: torch.Tensor,
    batch: int,
    height: int,
    width: int,
    channels: int,
    size: Any,
    **_: Any,
) -> torch.Tensor:
    planes = x.reshape(batch, height, width, -1)[..., :channels].permute(0, 3, 1, 2)
    return pool(planes, size).permute(0, 2, 3, 1).flatten(0, 2)[None, None]


@op(
    example(_X, 2, 7, 6, 40, (1, 1)),
    example(_X, 2, 7, 6, 40, (3, 2)),
    ideal=partial(_ideal, F.adaptive_avg_pool2d),
    verified=None,
    error=0.01,
    options=_OPTIONS,
    stepwise=True,
)
def adaptive_avg_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    output_size: Sequence[int],
    *,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    **options: Any,
) -> Any:
    """`avg_pool2d` with the window that gives `output_size`. Sizes whose windows in PyTorch are uneven are refused."""
    arguments = _arguments(input_tensor, batch_size, input_h, input_w, channels, output_size, options)
    return avg_pool2d(*arguments, False, False, compute_kernel_config=compute_kernel_config, **options)


@op(
    example(_X, 2, 7, 6, 40, (3, 3)),
    ideal=partial(_ideal, F.adaptive_max_pool2d),
    verified=None,
    options=_OPTIONS,
    stepwise=True,
)
def adaptive_max_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    output_size: Sequence[int],
    **options: Any,
) -> Any:
    """`max_pool2d` with the window that gives `output_size`. Sizes whose windows in PyTorch are uneven are refused."""
    arguments = _arguments(input_tensor, batch_size, input_h, input_w, channels, output_size, options)
    return max_pool2d(*arguments, (1, 1), **options)


def _arguments(
    x: Tensor, batch: int, height: int, width: int, channels: int, size: Sequence[int], options: dict[str, Any]
) -> tuple[Any, ...]:
    """Those of the ordinary pool that go by position. It renames one of the `options`."""
    if len(x.shape) == 4:
        check_image(x._spec, window_of(batch, height, width, (1, 1), (1, 1), (0, 0), (1, 1)), channels)
    options["reallocate_halo_output"] = options.pop("reallocate_output")
    (kernels, strides, paddings) = zip(
        *map(_window, pair("the input's size", (height, width)), pair("output_size", size)), strict=True
    )
    return x, batch, height, width, channels, kernels, strides, (*paddings[0], *paddings[1])


def _window(size: int, count: int) -> tuple[int, int, Pair]:
    """Along one side: the kernel, the stride and the padding. The outer windows may be shorter than the others."""
    if count <= 2 * size:
        spans = [(n * size // count, ceil_div((n + 1) * size, count)) for n in range(count)]
        lengths = [end - start for start, end in spans]
        kernel = lengths[1] if count > 2 else ceil_div(size, count)
        before, after = kernel - lengths[0], kernel - lengths[-1]
        stride = kernel - 1 if before or after else size // count
        starts = range(-before, size + after - kernel + 1, stride) if stride > 0 else ()
        if min(before, after) >= 0 and [(max(at, 0), min(at + kernel, size)) for at in starts] == spans:
            return kernel, stride, (before, after)
    raise Refusal(
        f"output_size asks for {count} windows on {size} pixels, which no one kernel and stride give; choose a count "
        "that divides the size"
    )
