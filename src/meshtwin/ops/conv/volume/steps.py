"""conv3d and prepare_conv3d_weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.host.upload import to_device
from meshtwin.ops._define.arguments import not_implemented
from meshtwin.ops._define.builder import Builder, call_of, configured
from meshtwin.ops._define.declaration import ItsMesh, Like, applied, example, op
from meshtwin.ops.conv.volume import rules
from meshtwin.ops.conv.volume.product import convolve
from meshtwin.ops.conv.weights import Filters, arranged
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.programs.kernel import Kernel
from meshtwin.rules.operands import check_not_empty
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    Conv3dConfig,
    DataType,
    Layout,
    MathFidelity,
    MemoryConfig,
    Refusal,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.value import integer


@dataclass(frozen=True, eq=False)
class _Filters(Filters):
    """Their rows go by block of channels, tap and channel."""

    block: int = 0
    alignment: int = 1

    @property
    def channels(self) -> int:
        return -(-self.shape[1] * self.groups // self.alignment) * self.alignment

    def matrix(self, weights: torch.Tensor) -> torch.Tensor:
        taps = math.prod(self.shape[2:])
        dense = Filters((*self.shape[:2], taps, 1), self.groups).matrix(weights.flatten(-3)[..., None])
        dense = F.pad(dense.unflatten(-2, (taps, -1)), (0, 0, 0, self.channels - self.shape[1] * self.groups))
        return dense.unflatten(-2, (-1, self.block)).transpose(-4, -3).flatten(-4, -2)


def _filters(shape: Sequence[int], groups: int, block: int, alignment: int) -> _Filters:
    check_not_empty("weight_tensor", shape)
    if len(shape) != 5 or shape[0] % integer("groups", groups, low=1):
        raise Refusal(f"weight_tensor is {list(shape)}; give [filters, channels / groups, D, H, W] in {groups} groups")
    block = rules.channel_block(block, math.prod(shape[2:]))
    filters = _Filters(tuple(shape), groups, block=block, alignment=integer("alignment", alignment, low=1))
    if filters.channels % block:
        raise Refusal(f"C_in_block is {block}; give one that divides the {filters.channels} aligned channels")
    return filters


def _ideal_weights(*, weight_tensor: torch.Tensor, groups: int = 1, C_in_block: int = 0, alignment: int = 32) -> Any:
    return _filters(weight_tensor.shape, groups, C_in_block, alignment).matrix(weight_tensor)


@op(
    example(weight_tensor=Like((4, 6, 2, 1, 2), layout=Layout.ROW_MAJOR), groups=2, device=ItsMesh()),
    ideal=_ideal_weights,
    verified="convolution_3d",
    within="experimental",
    stepwise=True,
)
def prepare_conv3d_weights(
    *,
    weight_tensor: Tensor,
    groups: int = 1,
    C_in_block: int = 0,
    alignment: int = 32,
    device: MeshDevice | None = None,
) -> Tensor:
    """PyTorch's weights as a matrix for `conv3d`, in rows on `device`. Give the `C_in_block` of that call's config.

    The channels are filled up with zeros to a multiple of `alignment`.
    """
    w, filters = weight_tensor, _filters(tuple(weight_tensor.shape), groups, C_in_block, alignment)
    check_dtype("prepare_conv3d_weights", w._spec, (DataType.BFLOAT16, DataType.FLOAT32), "weight_tensor")
    if (mesh := device or w.mesh) is None:
        raise Refusal("weight_tensor is on the host, and device is None; give the mesh that is to hold the result")
    spec = TensorSpec((filters.channels * math.prod(filters.shape[2:]), filters.shape[0]), w.dtype, w.layout)
    matrix = arranged(w, spec, filters)
    return to_device(matrix, mesh) if w.mesh is None else matrix


def _ideal(
    *,
    input_tensor: torch.Tensor,
    weight_tensor: torch.Tensor,
    output_channels: int,
    kernel_size: Sequence[int],
    bias_tensor: torch.Tensor | None = None,
    weight_lo_tensor: torch.Tensor | None = None,
    config: Conv3dConfig | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    padding_mode: str = "zeros",
    groups: int = 1,
) -> torch.Tensor:
    config, x = config or Conv3dConfig(), input_tensor.movedim(-1, 1)
    w = weight_tensor if weight_lo_tensor is None else weight_tensor + weight_lo_tensor
    if w.ndim == 2:
        block = rules.channel_block(config.C_in_block, math.prod(kernel_size))
        w, groups = w.reshape(-1, *kernel_size, block, output_channels).permute(5, 0, 4, 1, 2, 3).flatten(1, 2), 1
    margins = [each for each in reversed(padding) for _ in range(2)]
    x = F.pad(x[:, : w.shape[1] * groups], margins, "constant" if padding_mode == "zeros" else padding_mode)
    bias = None if bias_tensor is None else bias_tensor[0].to(x.dtype)
    return F.conv3d(x, w.to(x.dtype), bias, tuple(stride), 0, rules.dilation_of(dilation, config), groups).movedim(
        1, -1
    )


_BF16 = DataType.BFLOAT16
_CALL = {"input_tensor": Like((2, 3, 4, 3, 32), dtype=_BF16, layout=Layout.ROW_MAJOR), "dtype": _BF16}
_CALL |= {"output_channels": 40, "bias_tensor": Like((1, 40), dtype=_BF16)}


@op(
    example(**_CALL, weight_tensor=Like((128, 40), dtype=_BF16), kernel_size=(2, 1, 2), padding=(1, 0, 1)),
    example(**_CALL, weight_tensor=Like((96, 40), dtype=_BF16), kernel_size=(1, 3, 1), stride=(2, 1, 1)),
    ideal=_ideal,
    verified="convolution_3d",
    within="experimental",
    stepwise=True,
    error=0.03,
)
def conv3d(
    *,
    input_tensor: Tensor,
    weight_tensor: Tensor,
    device: MeshDevice | None = None,
    bias_tensor: Tensor | None = None,
    config: Conv3dConfig | None = None,
    dtype: DataType,
    output_channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    padding_mode: str = "zeros",
    groups: int = 1,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    halo_buffer: Tensor | None = None,
    logical_h_mask: int = 0,
    logical_w_mask: int = 0,
    pad_offset_tensor: Tensor | None = None,
    output_pad_h: int = 0,
    output_pad_w: int = 0,
    weight_lo_tensor: Tensor | None = None,
) -> Tensor:
    """The convolution of volumes of [N, D, H, W, C] in rows. Halos, masks and output padding are not implemented.

    Args:
        weight_tensor: PyTorch's, on the host, or the matrix of `prepare_conv3d_weights`.
        bias_tensor: Tiles of [1, output_channels].
        dtype: The input's.
        padding_mode: "zeros" or "replicate".
        weight_lo_tensor: For `enable_fp32_operand_split`, what bfloat16 leaves of the weights.
    """
    masks = {"logical_h_mask": logical_h_mask, "logical_w_mask": logical_w_mask}
    sizes = masks | {"output_pad_h": output_pad_h, "output_pad_w": output_pad_w}
    not_implemented(halo_buffer=halo_buffer, pad_offset_tensor=pad_offset_tensor)
    not_implemented(**{name: size or None for name, size in sizes.items()})
    if (mesh := input_tensor.mesh) is None:
        raise Refusal("input_tensor is on the host; move it to a mesh with to_device")
    config = config or Conv3dConfig(C_out_block=TILE_SIZE, compute_with_storage_grid_size=mesh.machine.grid)

    def prepared(name: str, w: Tensor) -> Tensor:
        if len(w.shape) == 5:
            if w.mesh is not None or device is None:
                raise Refusal(f"{name} has 5 dims, so it counts as raw; make it on the host, and give a device")
            how = {"C_in_block": config.C_in_block, "alignment": config.alignment}
            w = prepare_conv3d_weights(weight_tensor=w, groups=groups, device=device, **how)
        return w if w.layout is Layout.TILE else to_layout(w, Layout.TILE)

    if padding_mode not in ("zeros", "replicate"):
        raise Refusal(f"padding_mode is {padding_mode!r}; use 'zeros' or 'replicate'")
    window = rules.sides("kernel_size", kernel_size), rules.sides("stride", stride), rules.sides("padding", padding, 0)
    volume = rules.volume_of(input_tensor._spec, *window, rules.dilation_of(dilation, config))
    channels, filters = input_tensor.shape[4], integer("output_channels", output_channels, low=1)
    if channels % integer("groups", groups, low=1) or filters % groups:
        raise Refusal(f"groups is {groups}; give one that divides the {channels} channels and the {filters} filters")
    shape = volume.batch, *volume.output, filters
    spec = TensorSpec(shape, dtype, Layout.ROW_MAJOR, memory_config or DRAM_MEMORY_CONFIG)
    spec = spec.padded_to((*shape[:4], whole_tiles(filters)))
    blocks = rules.blocks_of(volume, channels, filters, config, mesh.machine.grid)
    if config.enable_fp32_operand_split != (weight_lo_tensor is not None):
        raise Refusal("weight_lo_tensor and the config's enable_fp32_operand_split go together; give both or neither")
    w = prepared("weight_tensor", weight_tensor)
    rest = None if weight_lo_tensor is None else prepared("weight_lo_tensor", weight_lo_tensor)
    return _convolution(
        input_tensor, w, rest, bias_tensor, spec, blocks, padding_mode == "replicate", compute_kernel_config
    )


@partial(applied, name="conv3d")
def _convolution(
    input_tensor: Operand,
    weight_tensor: Operand,
    weight_lo_tensor: Operand | None,
    bias_tensor: Operand | None,
    spec: TensorSpec,
    blocks: rules.Blocks,
    replicates: bool,
    config: WormholeComputeKernelConfig | None,
) -> Call:
    x, filters, chip = input_tensor, spec.shape[-1], input_tensor.mesh_spec.machine.chip
    t, splits = configured(Kernel(chip, False, MathFidelity.HiFi2), config), weight_lo_tensor is not None
    weights = [each for each in (weight_tensor, weight_lo_tensor) if each is not None]
    for name, each in zip(("weight_tensor", "weight_lo_tensor"), weights, strict=False):
        rules.check_matrix(name, each.spec, (blocks.depth * blocks.count, filters), x.dtype)
    if bias_tensor is not None:
        rules.check_matrix("bias_tensor", bias_tensor.spec, (max((1, 1, *bias_tensor.shape)[-2], 1), filters), x.dtype)
    blocks.check_register(t.fp32_dest)
    if splits and not (t.fp32_dest and x.dtype is DataType.FLOAT32):
        raise Refusal("enable_fp32_operand_split needs float32 operands and fp32_dest_acc_en; give both")
    if spec.dtype is not x.dtype:
        raise Refusal(f"dtype is {spec.dtype}, but TTNN's kernel writes the input's {x.dtype}; typecast afterwards")
    reads = [x, *weights, *([] if bias_tensor is None else [bias_tensor])]
    builder = Builder.of(reads, spec)
    bias = None if bias_tensor is None else builder.inputs[-1].window(0, 0)
    convolve(builder, t, blocks, builder.inputs[1 : 1 + len(weights)], bias, replicates)
    size = blocks.buffer_bytes(x.dtype, t.fp32_dest, bias is not None, splits)
    buffers = Buffers(size, partial(blocks.overflow, size, chip))
    return call_of("conv3d", reads, [spec], builder.launches, t=t, buffers=buffers, hazards=blocks.hazards())
