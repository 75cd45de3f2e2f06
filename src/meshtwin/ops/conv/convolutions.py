"""conv2d, conv1d and conv_transpose2d."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshtwin.ops._define.declaration import Example, ItsMesh, Like, example, keyword, op
from meshtwin.ops.conv.ideals import ideal_conv1d, ideal_conv2d, ideal_conv_transpose2d
from meshtwin.ops.conv.rules.problem import problem_of
from meshtwin.ops.conv.steps import convolved
from meshtwin.ops.sliding_window.rules.window import Window, pair, transposed, window_of
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    Conv2dConfig,
    DataType,
    MemoryConfig,
    Op2DSliceConfig,
    Refusal,
    TensorMemoryLayout,
    UnaryOpType,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.enums import SliceTypeEnum

_OPTIONS = (
    keyword("groups", int, 1),
    keyword("dtype", DataType),
    keyword("bias_tensor", Tensor),
    keyword("conv_config", Conv2dConfig),
    keyword("compute_config", WormholeComputeKernelConfig),
    keyword("memory_config", MemoryConfig),
    keyword("return_output_dim", bool, False),
    keyword("return_weights_and_bias", bool, False),
)
_DECLARED: dict[str, Any] = {
    "verified": "convolution, convolution_more",
    "error": 0.02,
    "options": _OPTIONS,
    "stepwise": True,
    "returns": Any,
}


def _example(pixels: int, taps: int, activation: UnaryOpType | None = None, **arguments: Any) -> Example:
    """With weights that are prepared, since a trace cannot prepare them."""
    config = Conv2dConfig(
        config_tensors_in_dram=True,
        shard_layout=TensorMemoryLayout.HEIGHT_SHARDED,
        activation=activation and UnaryWithParam(activation),
    )
    return example(
        input_tensor=Like((1, 1, pixels, 32), memory_config=DRAM_MEMORY_CONFIG),
        weight_tensor=Like((1, 1, taps * 32, 40), -0.3, 0.3),
        bias_tensor=Like((1, 1, 1, 40)),
        device=ItsMesh(),
        in_channels=32,
        out_channels=40,
        batch_size=2,
        conv_config=config,
        **arguments,
    )


_GUESSES = (
    "a fused activation other than `RELU`, `RELU6`, `GELU`, `SILU` and, on the 16-bit register, `SIGMOID`",
    "a depthwise line in float32",
)


@op(
    _example(60, 6, input_height=5, input_width=6, kernel_size=(2, 3), stride=(2, 1), padding=(1, 1)),
    _example(60, 1, UnaryOpType.RELU, input_height=5, input_width=6, kernel_size=(1, 1)),
    ideal=ideal_conv2d,
    **_DECLARED,
    guesses=_GUESSES,
)
def conv2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    device: MeshDevice,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    slice_config: Op2DSliceConfig | None = None,
    **options: Any,
) -> Any:
    """The convolution of images whose channels come last. The result is sharded in L1 if the input lies in L1, and
    otherwise in DRAM.

    Args:
        input_tensor: [N, H, W, C] or [1, 1, N * H * W, C], on the mesh or on the host.
        weight_tensor: [out_channels, in_channels / groups, *kernel_size] in rows on the host, or prepared.
        device: It needs an `l1_small_size`, unless the config has `config_tensors_in_dram`.
        padding: (height, width), or (top, bottom, left, right).
        bias_tensor: [1, 1, 1, out_channels] in rows on the host, or prepared.
        dtype: The result's; by default the input's.
        compute_config: By default HiFi4, with 32-bit sums only if the input and the weights are float32.
        slice_config: The strips in which an input in DRAM is taken, or `Conv2dL1FullSliceConfig`.
        return_output_dim: Adds the result's (height, width).
        return_weights_and_bias: Adds the prepared (weights, bias), which spare later calls that work.

    Returns:
        [1, 1, N * height * width, out_channels], or a tuple of that and what was asked for.

    Example:
        >>> x, w = ttnn.from_torch(torch.ones(1, 8, 8, 4)), ttnn.from_torch(torch.ones(16, 4, 3, 3))
        >>> y, size = ttnn.conv2d(
        ...     input_tensor=x, weight_tensor=w, device=device, in_channels=4, out_channels=16, batch_size=1,
        ...     input_height=8, input_width=8, kernel_size=(3, 3), return_output_dim=True,
        ...     conv_config=ttnn.Conv2dConfig(config_tensors_in_dram=True),
        ... )
        >>> y.shape, size, ttnn.to_torch(y)[0, 0, 0, 0].item()
        (Shape([1, 1, 36, 16]), (6, 6), 36.0)
    """
    window = window_of(batch_size, input_height, input_width, kernel_size, stride, padding, dilation)
    return _convolve(window, input_tensor, weight_tensor, device, in_channels, out_channels, slice_config, **options)


@op(
    _example(40, 3, input_length=20, kernel_size=3, padding=(2, 0), dilation=2),
    ideal=ideal_conv1d,
    **_DECLARED,
    guesses=_GUESSES,
)
def conv1d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    device: MeshDevice,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_length: int,
    kernel_size: int,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    dilation: int = 1,
    slice_config: Op2DSliceConfig | None = None,
    **options: Any,
) -> Any:
    """`conv2d` of images that are one row high. The weights may have 3 dims, `padding` may be (left, right), and
    `return_output_dim` adds the result's length."""
    if slice_config is not None and slice_config.slice_type is SliceTypeEnum.DRAMSliceHeight:
        raise Refusal("slice_config cuts the height, and a line has none; use Conv2dDRAMSliceWidth or Conv2dL1Full")
    if not isinstance(padding, int) and len(padding) != 2:
        raise TypeError(f"padding must be a number or (left, right), not {list(padding)}")
    sides = (0, padding) if isinstance(padding, int) else (0, 0, *padding)
    window = window_of(batch_size, 1, input_length, (1, kernel_size), (1, stride), sides, (1, dilation))
    tensors = input_tensor, weight_tensor
    return _convolve(window, *tensors, device, in_channels, out_channels, slice_config, is_line=True, **options)


@op(
    _example(24, 6, input_height=3, input_width=4, kernel_size=(2, 3), stride=(2, 2), output_padding=(1, 0)),
    ideal=ideal_conv_transpose2d,
    **_DECLARED,
    guesses=_GUESSES,
)
def conv_transpose2d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    device: MeshDevice,
    in_channels: int,
    out_channels: int,
    batch_size: int,
    input_height: int,
    input_width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    output_padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    dram_slice_config: Op2DSliceConfig | None = None,
    mirror_kernel: bool = True,
    **options: Any,
) -> Any:
    """PyTorch's transposed convolution, with the arguments of `conv2d`. The weights are [in_channels, out_channels /
    groups, *kernel_size]. Without `mirror_kernel`, they have been turned by 180 degrees already."""
    window = window_of(batch_size, input_height, input_width, kernel_size, stride, padding, dilation)
    window = transposed(window, pair("output_padding", output_padding, low=0))
    tensors = input_tensor, weight_tensor
    return _convolve(window, *tensors, device, in_channels, out_channels, dram_slice_config, mirror_kernel, **options)


def _convolve(
    window: Window,
    x: Tensor,
    w: Tensor,
    mesh: MeshDevice,
    channels: int,
    filters: int,
    slices: Op2DSliceConfig | None,
    mirrors: bool | None = None,
    is_line: bool = False,
    *,
    groups: int,
    dtype: DataType | None,
    bias_tensor: Tensor | None,
    conv_config: Conv2dConfig | None,
    compute_config: WormholeComputeKernelConfig | None,
    memory_config: MemoryConfig | None,
    return_output_dim: bool,
    return_weights_and_bias: bool,
) -> Any:
    """Only a transposed one says whether it `mirrors`."""
    sizes, dtypes = (channels, filters, groups), (x.dtype, w.dtype, dtype)
    problem = problem_of(
        window, sizes, bias_tensor is not None, dtypes, conv_config, compute_config, mesh.machine, mirrors is not None
    )
    result, *prepared = convolved(problem, x, w, bias_tensor, mesh, slices, memory_config, bool(mirrors))
    size = window.output[1] if is_line else window.output
    extras = [size] * return_output_dim + [tuple(prepared)] * return_weights_and_bias  # type: ignore[operator]
    return (result, *extras) if extras else result
