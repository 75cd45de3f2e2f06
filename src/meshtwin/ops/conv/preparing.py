"""The functions that prepare weights and biases ahead of a convolution. That changes no bit of its result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from inspect import Parameter
from typing import Any

from meshtwin.ops._define.declaration import applied, keyword
from meshtwin.ops.conv.rules.problem import problem_of
from meshtwin.ops.conv.rules.route import takes_dram
from meshtwin.ops.conv.steps import Plan, planned, prepared_bias, prepared_weights
from meshtwin.ops.sliding_window.rules.tensors import in_rows, in_shards
from meshtwin.ops.sliding_window.rules.window import pair, transposed, window_of
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.source import warn
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    Conv2dConfig,
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    Op2DSliceConfig,
    Refusal,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS

_SIZES = "in_channels", "out_channels", "batch_size", "input_height", "input_width"
_NEEDED = {
    "input_memory_config": MemoryConfig,
    "input_layout": Layout,
    **dict.fromkeys(_SIZES, int),
    **dict.fromkeys(("kernel_size", "stride", "padding", "dilation"), Sequence[int]),
    "groups": int,
    "device": MeshDevice,
    "input_dtype": DataType,
}
_OPTIONS = (
    *(Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind) for name, kind in _NEEDED.items()),
    keyword("output_dtype", DataType),
    keyword("conv_config", Conv2dConfig),
    keyword("compute_config", WormholeComputeKernelConfig),
)
_preparing = partial(applied, options=_OPTIONS, stepwise=True, returns=Tensor)


@_preparing
def prepare_conv_weights(
    *,
    weight_tensor: Tensor,
    weights_format: str,
    has_bias: bool,
    slice_config: Op2DSliceConfig | None = None,
    **call: Any,
) -> Tensor:
    """Raw weights from the host, tiled in DRAM for the `conv2d` or `conv1d` that the other arguments describe.

    `weights_format` is "OIHW". The result is a matrix with a column for each filter.
    """
    _check_format(weights_format, "OIHW")
    route, filters, _ = _plan("weight_tensor", weight_tensor, has_bias, slice_config, call)
    return prepared_weights(weight_tensor, filters, route, call["device"])


@_preparing
def prepare_conv_bias(*, bias_tensor: Tensor, slice_config: Op2DSliceConfig | None = None, **call: Any) -> Tensor:
    """A bias of [1, 1, 1, out_channels] from the host, tiled in DRAM in the `weights_dtype` of `conv_config`."""
    return _bias(bias_tensor, _plan("bias_tensor", bias_tensor, True, slice_config, call), call)


@_preparing
def prepare_conv_transpose2d_weights(
    *,
    weight_tensor: Tensor,
    weights_format: str,
    has_bias: bool,
    output_padding: Sequence[int] = (0, 0),
    dram_slice_config: Op2DSliceConfig | None = None,
    mirror_kernel: bool = True,
    **call: Any,
) -> Tensor:
    """`prepare_conv_weights` for `conv_transpose2d`. `weights_format` is "IOHW"."""
    _check_format(weights_format, "IOHW")
    plan = _plan("weight_tensor", weight_tensor, has_bias, dram_slice_config, call, output_padding, mirror_kernel)
    return prepared_weights(weight_tensor, plan.filters, plan.route, call["device"])


@_preparing
def prepare_conv_transpose2d_bias(
    *, bias_tensor: Tensor, dram_slice_config: Op2DSliceConfig | None = None, **call: Any
) -> Tensor:
    """`prepare_conv_bias` for `conv_transpose2d`."""
    return _bias(bias_tensor, _plan("bias_tensor", bias_tensor, True, dram_slice_config, call, (0, 0)), call)


def _check_format(given: str, wanted: str) -> None:
    if given != wanted:
        message = f"weights_format is {given!r}, but TTNN reads the weights as {wanted!r}, as is done here; say so"
        warn(message, HazardWarning)


def _bias(bias: Tensor, plan: Plan, call: dict[str, Any]) -> Tensor:
    if call["conv_config"] is None or call["conv_config"].weights_dtype is None:
        raise Refusal("a bias is prepared in the weights' dtype; pass a conv_config with weights_dtype")
    return prepared_bias(bias, plan.route.problem.weights_dtype, plan.route, call["device"])


def _plan(
    name: str,
    raw: Tensor,
    has_bias: bool,
    slices: Op2DSliceConfig | None,
    call: dict[str, Any],
    output_padding: Sequence[int] | None = None,
    mirrors: bool = False,
) -> Plan:
    """With an `output_padding`, of a transposed convolution."""
    if raw.mesh is not None and (output_padding is None or name == "bias_tensor"):
        raise Refusal(f"{name} is on a mesh, but is prepared on the host; make it without a device")
    window = window_of(*(call[each] for each in (*_SIZES[2:], "kernel_size", "stride", "padding", "dilation")))
    if output_padding is not None:
        window = transposed(window, pair("output_padding", output_padding, low=0))
    sizes = call["in_channels"], call["out_channels"], call["groups"]
    dtypes, mesh = (call["input_dtype"], raw.dtype, call["output_dtype"]), call["device"]
    configs = call["conv_config"], call["compute_config"]
    problem = problem_of(window, sizes, has_bias, dtypes, *configs, mesh.machine, output_padding is not None)
    is_line, weights_dtype = window.size[0] == window.kernel[0] == 1, problem.weights_dtype
    dtype = call["input_dtype"] if call["input_layout"] is Layout.TILE else in_rows(call["input_dtype"])
    x = TensorSpec((1, 1, window.input_pixels, problem.channels), dtype, call["input_layout"])
    plan = planned(problem, x := in_shards(x, call["input_memory_config"]), slices, mesh, mirrors)
    may_take_strips = takes_dram(problem, x, slices if name == "weight_tensor" else None)
    is_exempt = is_line or plan.route.problem.is_matmul or (problem.is_transposed and name == "weight_tensor")
    if may_take_strips and weights_dtype in BLOCK_FLOATS and not is_exempt:
        raise Refusal(
            f"TTNN cannot prepare {weights_dtype} ahead of a convolution whose input is in DRAM; let the convolution "
            "prepare them, and keep what return_weights_and_bias gives"
        )
    return plan
