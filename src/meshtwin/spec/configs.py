"""Compute and program configs, and activations. As in TTNN, a config's fields can be assigned."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias, TypeVar

from meshtwin.spec.chips import CHIPS
from meshtwin.spec.cores import CoreCoord, CoreRangeSet, core_coord
from meshtwin.spec.enums import (
    Arch,
    DataType,
    Layout,
    MathFidelity,
    PaddingMode,
    SliceTypeEnum,
    TensorMemoryLayout,
    ThrottleLevel,
    UnaryOpType,
)
from meshtwin.spec.value import Frozen, flag, instance, integer, integers, optional, shown

_ONE_CORE = CoreCoord(1, 1)


class UnaryWithParam(Frozen):
    """An activation to fuse into another op: a `UnaryOpType`, and up to two numbers."""

    op_type: UnaryOpType
    params: tuple[float, ...]

    def __init__(self, op_type: UnaryOpType | tuple[Any, ...], /, *params: float) -> None:
        packed = isinstance(op_type, (tuple, list)) and op_type and not params
        given: Any = op_type if packed else (op_type, *params)
        kind, *values = given
        if len(values) > 2 or not all(isinstance(each, Real) for each in values):
            raise TypeError(f"an activation takes up to two numbers as parameters, not {shown(values)}")
        self._freeze(op_type=instance("an activation", kind, UnaryOpType), params=tuple(map(float, values)))

    def __eq__(self, other: object) -> bool:
        """Caches must tell a parameter of -0.0 from one of 0.0."""
        return super().__eq__(other) and repr(self) == repr(other)

    __hash__ = Frozen.__hash__

    def __repr__(self) -> str:
        return f"UnaryWithParam({', '.join(map(repr, (self.op_type, *self.params)))})"


def unary(name: str, value: Any) -> UnaryWithParam:
    """TTNN takes a bare UnaryOpType, or a pair with its parameter, wherever it takes a UnaryWithParam."""
    if isinstance(value, UnaryWithParam):
        return value
    if not isinstance(value, (UnaryOpType, tuple, list)):
        raise TypeError(f"{name} must be a UnaryOpType or a UnaryWithParam, not {shown(value)}")
    return UnaryWithParam(value)  # type: ignore[arg-type]


# A field's annotation chooses its check.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "int": integer,
    "bool": flag,
    "bool | None": lambda name, value: None if value is None else flag(name, value),
    "MathFidelity | None": lambda name, value: optional(name, value, MathFidelity),
    "int | None": lambda name, value: None if value is None else integer(name, value),
    "CoreCoord | tuple[int, int]": core_coord,
    "CoreRangeSet | None": lambda name, value: optional(name, None if value in ({}, ()) else value, CoreRangeSet),
    "UnaryWithParam | None": lambda name, value: None if value is None else unary(name, value),
    "MathFidelity": lambda name, value: instance(name, value, MathFidelity),
    "DataType | None": lambda name, value: optional(name, value, DataType),
    "TensorMemoryLayout | None": lambda name, value: optional(name, value, TensorMemoryLayout),
    "DataType": lambda name, value: instance(name, value, DataType),
    "Sequence[int]": lambda name, value: tuple(integers(name, value)),
    "Layout": lambda name, value: instance(name, value, Layout),
    "PaddingMode": lambda name, value: instance(name, value, PaddingMode),
    "SliceTypeEnum": lambda name, value: instance(name, value, SliceTypeEnum),
    "ThrottleLevel": lambda name, value: instance(name, value, ThrottleLevel),
}


class Config:
    """Checks every assignment, so that a config is always hashable."""

    def __setattr__(self, name: str, value: Any) -> None:
        kind = type(self).__annotations__.get(name)
        if kind is None:
            raise AttributeError(f"{type(self).__name__} has no {name}; it has {', '.join(type(self).__annotations__)}")
        self.__dict__[name] = _CHECKS[kind](name, value)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


C = TypeVar("C", bound=Config)


def snapshot(config: C) -> C:
    """A copy for a cache to keep, which the caller's later assignments cannot reach."""
    return copy.copy(config)


@dataclass(kw_only=True, eq=False)
class WormholeComputeKernelConfig(Config):
    """How precisely an op computes, on either chip.

    `math_fidelity` sets how much of each mantissa the matrix unit multiplies, and `math_approx_mode` chooses quicker
    functions. `fp32_dest_acc_en` widens the register that holds sums from 16 bits to 32, and `packer_l1_acc` has
    partial sums added in L1.
    """

    math_fidelity: MathFidelity = MathFidelity.Invalid
    math_approx_mode: bool = True
    fp32_dest_acc_en: bool = False
    packer_l1_acc: bool = False
    dst_full_sync_en: bool = False
    throttle_level: ThrottleLevel = ThrottleLevel.NO_THROTTLE


DeviceComputeKernelConfig = WormholeComputeKernelConfig


@dataclass(kw_only=True, eq=False)
class SDPAProgramConfig(Config):
    """The cores of attention, and how many queries and keys it takes at once, which decides the order of its sums."""

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    sub_core_grids: CoreRangeSet | None = None
    q_chunk_size: int
    k_chunk_size: int
    exp_approx_mode: bool | None = None
    max_cores_per_head_batch: int = 16
    max_k_splits: int = 1
    matmul_math_fidelity: MathFidelity | None = None
    segmented_accumulation: bool = False


@dataclass(kw_only=True, eq=False)
class PagedCacheGeometryOverride(Config):
    """The tokens of a page and the heads of a paged cache, where they are not those of its shape."""

    block_size: int = 0
    num_kv_heads: int = 0


def init_device_compute_kernel_config(
    arch: Arch,
    device_kernel_config: WormholeComputeKernelConfig | None = None,
    *,
    math_fidelity: MathFidelity = MathFidelity.LoFi,
    math_approx_mode: bool = True,
    fp32_dest_acc_en: bool = False,
    packer_l1_acc: bool = False,
    dst_full_sync_en: bool = False,
    throttle_level: ThrottleLevel = ThrottleLevel.NO_THROTTLE,
) -> WormholeComputeKernelConfig:
    """A copy of `device_kernel_config`, or without one, a config of the other arguments."""
    if instance("arch", arch, Arch) not in CHIPS:
        raise NotImplementedError(f"{arch} is not implemented; use {' or '.join(map(str, CHIPS))}")
    if device_kernel_config is not None:
        return snapshot(instance("device_kernel_config", device_kernel_config, WormholeComputeKernelConfig))
    return WormholeComputeKernelConfig(
        math_fidelity=math_fidelity,
        math_approx_mode=math_approx_mode,
        fp32_dest_acc_en=fp32_dest_acc_en,
        packer_l1_acc=packer_l1_acc,
        dst_full_sync_en=dst_full_sync_en,
        throttle_level=throttle_level,
    )


class _Multicast(Config):
    out_block_h: int | None
    out_block_w: int | None
    per_core_M: int
    per_core_N: int

    def __post_init__(self) -> None:
        self.out_block_h = self.per_core_M if self.out_block_h is None else self.out_block_h
        self.out_block_w = self.per_core_N if self.out_block_w is None else self.out_block_w


@dataclass(kw_only=True, eq=False)
class MatmulMultiCoreReuseMultiCast1DProgramConfig(_Multicast):
    """A matmul whose cores share out the result's columns if `mcast_in0`, or else its rows. Sizes are in tiles.

    Each core makes `per_core_M` by `per_core_N` of the result, and takes `in0_block_w` of the inner dim at a time.
    """

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    in0_block_w: int
    out_subblock_h: int
    out_subblock_w: int
    out_block_h: int | None = None
    out_block_w: int | None = None
    per_core_M: int
    per_core_N: int
    fuse_batch: bool
    fused_activation: UnaryWithParam | None = None
    mcast_in0: bool
    gather_in0: bool = False
    hop_cores: CoreRangeSet | None = None
    num_global_cb_receivers: int = 1
    untilize_out: bool = False
    allowed_worker_cores: CoreRangeSet | None = None
    stream_in1: bool = False


@dataclass(kw_only=True, eq=False)
class MatmulMultiCoreReuseMultiCastProgramConfig(_Multicast):
    """A matmul whose grid of cores shares out both the result's rows and its columns. Sizes are in tiles.

    Each core makes `per_core_M` by `per_core_N` of the result, and takes `in0_block_w` of the inner dim at a time.
    """

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    in0_block_w: int
    out_subblock_h: int
    out_subblock_w: int
    out_block_h: int | None = None
    out_block_w: int | None = None
    per_core_M: int
    per_core_N: int
    transpose_mcast: bool
    fused_activation: UnaryWithParam | None = None
    fuse_batch: bool = True
    allowed_worker_cores: CoreRangeSet | None = None


@dataclass(kw_only=True, eq=False)
class MatmulMultiCoreReuseProgramConfig(Config):
    """A matmul whose cores each read their own operands, for batches of products. Sizes are in tiles."""

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    in0_block_w: int
    out_subblock_h: int
    out_subblock_w: int
    per_core_M: int
    per_core_N: int
    allowed_worker_cores: CoreRangeSet | None = None


@dataclass(kw_only=True, eq=False)
class MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(Config):
    """A matmul of a few rows, in width shards of L1, by weights in width shards of DRAM. Sizes are in tiles."""

    in0_block_w: int
    per_core_M: int
    per_core_N: int
    fused_activation: UnaryWithParam | None = None
    num_workers_per_dram_bank: int = 1


@dataclass(kw_only=True, eq=False)
class MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig(Config):
    """A batch of products, with each DRAM bank's matrices multiplied by the core beside it. Sizes are in tiles."""

    in0_block_w: int
    per_core_M: int
    per_core_N: int
    fused_activation: UnaryWithParam | None = None


@dataclass(kw_only=True, eq=False)
class MinimalMatmulConfig(Config):
    """The blocks of `minimal_matmul`, in tiles, and its cores."""

    M_block_size: int = 1
    K_block_size: int = 1
    N_block_size: int = 1
    subblock_h: int = 1
    subblock_w: int = 1
    compute_with_storage_grid_size: CoreCoord | tuple[int, int] = _ONE_CORE


@dataclass(kw_only=True, eq=False)
class SoftmaxDefaultProgramConfig(Config):
    """A softmax of an interleaved tensor."""


@dataclass(kw_only=True, eq=False)
class SoftmaxShardedMultiCoreProgramConfig(Config):
    """A softmax of a sharded tensor. `block_h` and `block_w` are one shard's size in tiles."""

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    subblock_w: int
    block_h: int
    block_w: int


ProgramConfig: TypeAlias = (
    MatmulMultiCoreReuseMultiCast1DProgramConfig
    | MatmulMultiCoreReuseMultiCastProgramConfig
    | MatmulMultiCoreReuseProgramConfig
    | MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig
    | MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig
)
