"""A convolution's arguments, as one value."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from meshtwin.ops.sliding_window.rules.window import NO_MARGINS, Pair, Window, both, positive
from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.spec import (
    BufferType,
    Conv2dConfig,
    DataType,
    Layout,
    Machine,
    MathFidelity,
    Refusal,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.configs import snapshot
from meshtwin.spec.dtypes import INTEGERS, ceil_div
from meshtwin.spec.tensor import storable
from meshtwin.spec.value import Record


@dataclass(frozen=True, eq=False)
class Problem(Record):
    window: Window
    channels: int
    filters: int
    groups: int
    has_bias: bool
    input_dtype: DataType
    weights_dtype: DataType
    dtype: DataType  # of the result
    config: Conv2dConfig
    compute: WormholeComputeKernelConfig
    machine: Machine
    is_transposed: bool = False

    @cached_property
    def is_matmul(self) -> bool:
        window = self.window
        is_pointwise = window.kernel == window.stride == window.dilation == window.spacing == (1, 1) and window.is_bare
        return is_pointwise and self.config.shard_layout is not WIDTH

    @property
    def is_depthwise_line(self) -> bool:
        """Such a one has a kernel of its own."""
        is_line = self.window.size[0] == self.window.kernel[0] == 1 and not self.is_transposed
        return is_line and 1 < self.groups == self.channels == self.filters and not self.has_bias

    def configured(self, **changes: object) -> Problem:
        return replace(self, config=replace(self.config, **changes))  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def problem_of(
    window: Window,
    sizes: tuple[int, int, int],
    has_bias: bool,
    dtypes: tuple[DataType, DataType, DataType | None],
    config: Conv2dConfig | None,
    compute: WormholeComputeKernelConfig | None,
    machine: Machine,
    is_transposed: bool = False,
) -> Problem:
    """With TTNN's defaults. `sizes` are the channels, the filters and the groups. `dtypes` are the input's, the
    weights' and the one that is asked for the result."""
    channels, filters, groups = positive(in_channels=sizes[0], out_channels=sizes[1], groups=sizes[2] or 1)  # 0 is 1
    config = snapshot(config or Conv2dConfig())
    x, w, out = dtypes[0], storable("weights_dtype", config.weights_dtype or dtypes[1]), dtypes[2] or dtypes[0]
    for name, dtype in (("input_tensor", x), ("the weights", w), ("dtype", out)):
        if dtype in INTEGERS:
            raise Refusal(f"{name} is {dtype}, and a convolution takes only floats; use one such as bfloat16")
    if channels % groups or filters % groups:
        raise Refusal(f"groups is {groups}, and must divide in_channels {channels} and out_channels {filters}")
    if config.act_block_h_override % 32:
        raise Refusal(f"act_block_h_override is {config.act_block_h_override}; give a multiple of 32, or 0")
    if config.output_layout is Layout.INVALID:
        raise Refusal("output_layout is Layout.INVALID; choose TILE_LAYOUT or ROW_MAJOR_LAYOUT")
    if is_transposed:
        config.full_inner_dim = config.enable_activation_reuse = config.enable_kernel_stride_folding = False
    if config.enable_activation_reuse:
        config.enable_act_double_buffer = config.enable_weights_double_buffer = False
    default = WormholeComputeKernelConfig(math_fidelity=MathFidelity.HiFi4, fp32_dest_acc_en=x is w is DataType.FLOAT32)
    compute = snapshot(compute or default)
    return Problem(
        window.check(), channels, filters, groups, has_bias, x, w, out, config, compute, machine, is_transposed
    )


def folding(problem: Problem, x: TensorSpec) -> Pair | None:
    """The stride by which the image and the kernel are folded first, if they are."""
    window, asked, memory = problem.window, problem.config.enable_kernel_stride_folding, x.memory_config
    divides = not any(size % stride for size, stride in zip(window.padded, window.stride, strict=True))
    if asked is None:
        suits_dram = memory.buffer_type is BufferType.DRAM and (x.layout is Layout.ROW_MAJOR or window.is_bare)
        is_patches = window.kernel == window.stride and window.dilation == (1, 1) and divides
        asked = is_patches and (suits_dram or memory.memory_layout is HEIGHT)
    if not asked or window.stride == (1, 1):
        return None
    if not divides or any(stride > size for stride, size in zip(window.stride, window.kernel, strict=True)):
        raise Refusal(
            f"enable_kernel_stride_folding needs a stride that divides the padded image, {list(window.padded)}, and is "
            f"no larger than the kernel, {list(window.kernel)}; got {list(window.stride)}. Leave it out"
        )
    return window.stride


def folded(problem: Problem, stride: Pair, dtype: DataType) -> Problem:
    window = problem.window
    size, kernel = (both([ceil_div(each[d], stride[d]) for d in (0, 1)]) for each in (window.padded, window.kernel))
    window = Window(window.batch, size, kernel, (1, 1), NO_MARGINS, window.dilation).check()
    return replace(
        problem, window=window, channels=problem.channels * stride[0] * stride[1], groups=1, input_dtype=dtype
    )
