"""group_norm."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder, Finding, call_of, configured
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.programs.groups import GroupNorm, per_channel, wrong_mask
from meshtwin.ops.normalization.rules.groups import Sharing, sharing, widest_span
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import Percent
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    CoreGrid,
    DataType,
    HazardWarning,
    Layout,
    MemoryConfig,
    Refusal,
    ShardStrategy,
    Topic,
    WormholeComputeKernelConfig,
    create_sharded_memory_config,
)
from meshtwin.spec.dtypes import divisors, whole_tiles

_DTYPES = DataType.BFLOAT16, DataType.FLOAT32
_WRONG_MASK = (
    "input_mask does not select group {row}'s columns as the cores hold them, so TTNN mixes the groups. The result "
    "here is what the call means; make the mask with the number of cores that share the channels"
)


def _ideal(
    x: torch.Tensor, num_groups: int, epsilon: float = 1e-12, weight: Any = None, bias: Any = None, **_: Any
) -> Any:
    weight, bias = (each if each is None else _unpadded(each, x.shape[-1], num_groups) for each in (weight, bias))
    y = F.group_norm(x.squeeze(1).mT, num_groups, None, None, epsilon).mT[:, None]
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


def _unpadded(parameter: torch.Tensor, channels: int, groups: int) -> torch.Tensor:
    """Its zeros tell how many cores it was laid out for."""
    for cores in divisors(groups):
        if parameter.numel() == cores * whole_tiles(channels // cores):
            parts = parameter.reshape(cores, -1)
            if not parts[:, channels // cores :].any():
                return parts[:, : channels // cores].flatten()
    return parameter.flatten()[:channels]


_ROWS = Like((1, 1, 2, 32), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
_SHARDS = create_sharded_memory_config([128, 80], CoreGrid(x=2, y=4), ShardStrategy.BLOCK)


@op(
    example(Like((2, 1, 64, 64), low=-1), num_groups=8, weight=_ROWS, bias=_ROWS, inplace=False),
    example(Like((2, 1, 64, 80), -1, 3, DataType.BFLOAT16, Layout.ROW_MAJOR, _SHARDS), num_groups=2),
    ideal=_ideal,
    verified="convolution",
    error=0.04,
    guesses=["float32", "`use_welford`", "a `negative_mask`", "cores that share an image which ends within a tile"],
)
def group_norm(
    input_tensor: Operand,
    *,
    num_groups: int,
    epsilon: float = 1e-12,
    input_mask: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    core_grid: CoreGrid | None = None,
    inplace: bool | None = True,
    output_layout: Layout | None = None,
    num_out_blocks: int | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    negative_mask: Operand | None = None,
    use_welford: bool = False,
) -> Call:
    """Each group of channels of each image, brought to mean 0 and variance 1. Its sums can be several percent low.

    Args:
        input_tensor: [N, 1, H * W, C]: rows that are sharded by height or in blocks, or tiles in DRAM.
        input_mask: From `create_group_norm_input_mask`.
        weight: Multiplies each channel, and comes from `create_group_norm_weight_bias_rm`, as `bias` does.
        memory_config: Unless `inplace`, where the result lies.
        core_grid: That of the shards. For an input in DRAM, it decides the order of the sums.
        inplace: Writes into the input, which must then be sharded rows.
        num_out_blocks: The runs in which a core takes its rows from DRAM; -1 lets TTNN choose.

    Example:
        >>> x = ttnn.from_torch(torch.randn(1, 1, 64, 64), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.group_norm(x, num_groups=4, inplace=False).shape
        Shape([1, 1, 64, 64])
    """
    x, machine, is_sharded = input_tensor, input_tensor.mesh_spec.machine, input_tensor.memory_config.is_sharded()
    shared, layout = sharing(x.spec, num_groups, core_grid, num_out_blocks, machine), output_layout or x.layout
    if x.dtype not in _DTYPES or dtype not in (None, x.dtype):
        raise Refusal(f"input_tensor is {x.dtype} and dtype is {dtype}; both must be bfloat16, or both float32")
    is_sharded_rows = is_sharded and x.layout is layout is Layout.ROW_MAJOR
    if not is_sharded_rows and (inplace or negative_mask is not None):
        raise Refusal(
            "inplace and negative_mask need sharded rows in and out; pass inplace=False, and no negative_mask"
        )
    spec = x.spec if inplace else x.spec.replace(layout=layout, memory_config=memory_config or DRAM_MEMORY_CONFIG)
    if is_sharded and not spec.memory_config.is_sharded():
        raise Refusal("input_tensor is sharded, so the result must be; pass the input's memory_config")
    _check_parameters(x, shared, present(weight, bias), present(input_mask, negative_mask))

    is_accurate = x.dtype is DataType.FLOAT32 or (use_welford and x.shape[2] % TILE_SIZE == 0)
    t = configured(Kernel(machine.chip, is_accurate, approximate=True), compute_kernel_config)
    if x.dtype is DataType.FLOAT32 and not t.fp32_dest:
        raise Refusal(f"input_tensor is {x.dtype}, which needs fp32_dest_acc_en; set it in compute_kernel_config")
    t.recorded_on_wormhole(Topic.WINDOWS)
    if is_accurate or (x.shape[2] % TILE_SIZE and (is_sharded or shared.cores > 1)) or negative_mask is not None:
        t.guess(Percent("float32, use_welford, a negative_mask, or cores that share an image which ends within a tile"))

    reads = present(x, weight, bias, input_mask)
    builder, (batch, _, rows, channels) = Builder.of(reads, spec), x.shape
    norm = GroupNorm(replace(t, fp32_dest=t.fp32_dest or is_accurate), shared, (batch, rows, channels), is_accurate)
    image, *others = builder.inputs
    y = norm.normalised(image.reshape(norm.shape), epsilon)
    for given, combine in ((weight, norm.t.fmul), (bias, norm.t.fadd)):
        y = y if given is None else norm.packed(combine(y, _row(others.pop(0), given, shared, channels)))
    findings = [Finding(found := wrong_mask(each, shared), found, _WRONG_MASK, HazardWarning) for each in others]
    builder.run(Write(builder.results[0].reshape(norm.shape), pack(y.padded(-1, 0), x.format)), findings=findings)
    return call_of("group_norm", reads, [spec], builder.launches, [x if inplace else None], t)


def _row(values: Stored, parameter: Operand, shared: Sharing, channels: int) -> Value:
    if parameter.layout is Layout.TILE:
        return values.reshape(values.shape[-1:]).resized(channels)
    return per_channel(values, shared, channels)


def _check_parameters(x: Operand, shared: Sharing, parameters: list[Operand], masks: list[Operand]) -> None:
    cores = x.shape[3] // shared.core_channels
    for each in parameters:
        if each.layout is Layout.TILE and not x.memory_config.is_sharded():
            fits = each.spec.padded_shape[-2:] == (TILE_SIZE, x.spec.padded_shape[3])
        else:
            is_whole = math.prod(each.shape) >= cores * whole_tiles(shared.core_channels)
            fits = each.layout is Layout.ROW_MAJOR and each.shape[-1:] == (TILE_SIZE,) and is_whole
        if (
            not fits
            or each.dtype not in _DTYPES
            or (each.layout, each.dtype) != (parameters[0].layout, parameters[0].dtype)
        ):
            raise Refusal(
                f"{each.name} is {list(each.shape)} {each.dtype} in {each.layout}; make the weight and the bias alike, "
                f"in rows of bfloat16, with create_group_norm_weight_bias_rm(..., {x.shape[3]}, {cores})"
            )
    width = widest_span(shared.core_channels, shared.group_size) * TILE_SIZE
    for each in masks:
        counts = (shared.groups, 2 * shared.groups) if x.shape[2] % TILE_SIZE else (shared.groups,)
        if each.layout is not Layout.TILE or each.spec.padded_shape not in [(1, n, TILE_SIZE, width) for n in counts]:
            raise Refusal(
                f"{each.name} is {list(each.shape)} in {each.layout}; expected {[1, shared.groups, TILE_SIZE, width]} "
                f"in tiles, from create_group_norm_input_mask({x.shape[3]}, {shared.groups}, {cores})"
            )
