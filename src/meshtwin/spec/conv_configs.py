"""The configs of convolutions, and of the strips in which sliding windows take an image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from meshtwin.spec.configs import Config, UnaryWithParam
from meshtwin.spec.cores import CoreCoord, CoreRangeSet
from meshtwin.spec.enums import DataType, Layout, PaddingMode, SliceTypeEnum, TensorMemoryLayout


@dataclass(kw_only=True, eq=False)
class Conv2dConfig(Config):
    """How a convolution is spread over the cores, and what it does with its input and its result.

    `shard_layout`, `full_inner_dim`, `act_block_w_div` and `enable_activation_reuse` set the order of the sums, so they
    change the last bits. `act_block_h_override` and the double buffers change only the L1 that is needed.
    """

    weights_dtype: DataType | None = None
    activation: UnaryWithParam | None = None
    deallocate_activation: bool = False
    reallocate_halo_output: bool = True
    config_tensors_in_dram: bool = False
    act_block_h_override: int = 0
    act_block_w_div: int = 1
    reshard_if_not_optimal: bool = False
    override_sharding_config: bool = False
    shard_layout: TensorMemoryLayout | None = None
    core_grid: CoreRangeSet | None = None
    transpose_shards: bool = False
    output_layout: Layout = Layout.TILE
    enable_act_double_buffer: bool = False
    enable_weights_double_buffer: bool = False
    full_inner_dim: bool = False
    enable_kernel_stride_folding: bool | None = None
    enable_activation_reuse: bool = False
    force_split_reader: bool | None = None
    override_output_sharding_config: bool = False
    padding_mode: PaddingMode = PaddingMode.Zeros


@dataclass(kw_only=True, eq=False)
class Conv3dConfig(Config):
    """How `experimental.conv3d` is cut into blocks. A `C_out_block` of 0 has all channels, and a `C_in_block` of 0 the
    fewest that fill whole tiles.

    `C_in_block` sets the order of the sums and of the prepared weights' rows. The other blocks change only the L1 that
    is needed.
    """

    weights_dtype: DataType = DataType.BFLOAT16
    output_layout: Layout = Layout.ROW_MAJOR
    T_out_block: int = 1
    W_out_block: int = 1
    H_out_block: int = 1
    C_out_block: int = 0
    C_in_block: int = 0
    dilation: Sequence[int] = (1, 1, 1)
    alignment: int = 32
    compute_with_storage_grid_size: CoreCoord | tuple[int, int] = 1, 1
    enable_fp32_operand_split: bool = False


@dataclass(kw_only=True, eq=False)
class Op2DSliceConfig(Config):
    """The strips in which an image in DRAM passes through L1. With `num_slices` 0, there are as few as fit."""

    slice_type: SliceTypeEnum
    num_slices: int = 0

    SliceTypeEnum = SliceTypeEnum


Conv1dConfig, Conv2dSliceConfig = Conv2dConfig, Op2DSliceConfig
Conv2dDRAMSliceHeight = Op2DDRAMSliceHeight = SliceTypeEnum.DRAMSliceHeight
Conv2dDRAMSliceWidth = Op2DDRAMSliceWidth = SliceTypeEnum.DRAMSliceWidth
Conv2dL1Full = Op2DL1Full = SliceTypeEnum.L1Full
Conv2dL1FullSliceConfig = Op2DSliceConfig(slice_type=SliceTypeEnum.L1Full)
Op2DL1FullSliceConfig = Op2DSliceConfig(slice_type=SliceTypeEnum.L1Full)


def get_conv_output_dim(input: int, window: int, stride: int = 1, pad: int = 0, dilation: int = 1) -> int:
    """How many places a window has along one side of an image, with `pad` at both ends."""
    reach = dilation * (window - 1) + 1
    return 1 + (input + 2 * pad - reach) // stride
