"""The norms' refusals of their operands, and the specs of their results."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshtwin.rules.memory import check_not_nd
from meshtwin.rules.reductions import check_dtype
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    LayerNormShardedMultiCoreProgramConfig,
    Layout,
    MemoryConfig,
    Refusal,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.norm_configs import NormConfig

_PLAIN = DataType.BFLOAT16, DataType.FLOAT32
ACTIVATIONS = *_PLAIN, DataType.BFLOAT8_B
_ANY_FLOAT = *ACTIVATIONS, DataType.BFLOAT4_B


class Norm(NamedTuple):
    """The tensors of one call."""

    op: str
    x: TensorSpec
    residual: TensorSpec | None = None
    weight: TensorSpec | None = None
    bias: TensorSpec | None = None
    stats: TensorSpec | None = None

    @property
    def width(self) -> int:
        return (1, *self.x.shape)[-1]

    @property
    def is_sharded(self) -> bool:
        return self.x.memory_config.is_sharded()

    @property
    def is_centred(self) -> bool:
        return self.op == "layer_norm"

    @property
    def vectors(self) -> dict[str, TensorSpec]:
        return {name: each for name, each in (("weight", self.weight), ("bias", self.bias)) if each is not None}


def check_operands(norm: Norm) -> None:
    op, x, residual = norm.op, norm.x, norm.residual
    check_dtype(op, x, ACTIVATIONS)
    check_not_nd(op, "input_tensor", x.memory_config)
    if not norm.is_centred or norm.is_sharded or norm.width % TILE_SIZE:
        _check_tiled(op, "input_tensor", x)
    for name, vector in norm.vectors.items():
        check_dtype(op, vector, _ANY_FLOAT, name)
        check_vector(name, vector, norm.width)
    takes_either = norm.stats is not None and not norm.is_sharded
    if norm.weight and norm.bias and norm.weight.layout is not norm.bias.layout and not takes_either:
        raise Refusal(f"weight is {norm.weight.layout} and bias is {norm.bias.layout}; give both the same layout")
    if residual is None:
        return
    check_dtype(op, residual, _ANY_FLOAT, "residual_input_tensor")
    _check_tiled(op, "residual_input_tensor", residual)
    if (residual.shape, residual.padded_shape) != (x.shape, x.padded_shape):
        raise Refusal(
            f"residual_input_tensor is {residual} and input_tensor is {x}; a residual does not broadcast, so give "
            "both the same shape and padding, or add them beforehand"
        )
    if norm.is_sharded and residual.memory_config != x.memory_config:
        raise Refusal(
            f"residual_input_tensor is in {residual.memory_config} and input_tensor in {x.memory_config}; "
            "shard the residual as the input is, with to_memory_config"
        )


def _check_tiled(op: str, name: str, spec: TensorSpec) -> None:
    if spec.layout is not Layout.TILE:
        raise Refusal(f"{name} is {spec}, but {op} takes that only in tiles; use to_layout({name}, TILE_LAYOUT)")


def check_vector(name: str, vector: TensorSpec, width: int) -> None:
    shape, padded = (1, 1, *vector.shape), whole_tiles(width)
    if vector.layout is Layout.TILE:
        suits = width <= shape[-1] <= padded and shape[-2] <= TILE_SIZE
    else:
        suits = shape[-1] == TILE_SIZE and math.prod(shape) == padded
    if not suits:
        raise Refusal(
            f"{name} is {list(vector.shape)} in {vector.layout}, but the input's rows have {width} values; "
            f"make it [1, {width}] in TILE_LAYOUT, or [1, 1, {padded // TILE_SIZE}, {TILE_SIZE}] in ROW_MAJOR_LAYOUT"
        )


def check_config(norm: Norm, config: NormConfig | None) -> None:
    if config is None:
        return
    if isinstance(config, LayerNormShardedMultiCoreProgramConfig) != norm.is_sharded:
        wanted = "LayerNormShardedMultiCoreProgramConfig" if norm.is_sharded else "LayerNormDefaultProgramConfig"
        raise Refusal(
            f"program_config is a {type(config).__name__}, but input_tensor is in {norm.x.memory_config}; "
            f"pass a {wanted}"
        )
    if config.use_welford and not norm.op.startswith("layer_norm"):
        raise Refusal(f"program_config has use_welford=True, which {norm.op} does not support; set it to False")


def check_interleaved_half(norm: Norm, fp32_dest: bool) -> None:
    op, x, stats = norm.op, norm.x, norm.stats
    if len(x.shape) < 4:
        raise Refusal(f"input_tensor is {list(x.shape)}, but {op} needs 4 dims; use unsqueeze_to_4D")
    for name, each in ("input_tensor", x), ("stats", stats):
        if each is not None and each.dtype is DataType.FLOAT32 and not fp32_dest:
            raise Refusal(
                f"{name} is {each.dtype}, which {op} takes only with fp32_dest_acc_en=True in compute_kernel_config"
            )
    if stats is None:
        return
    check_dtype(op, stats, ACTIVATIONS, "stats")
    _check_tiled(op, "stats", stats)
    if stats.padded_shape[:-1] != x.padded_shape[:-1] or not stats.shape[-1]:
        raise Refusal(
            f"stats is {list(stats.shape)} and input_tensor is {list(x.shape)}, but each row needs its own statistics; "
            "gather the results of rms_norm_pre_all_gather along the last dim"
        )
    for name, vector in norm.vectors.items():
        check_dtype(op, vector, _PLAIN, name)


def check_sharded_stats(op: str, stats: TensorSpec) -> None:
    check_dtype(op, stats, (DataType.BFLOAT16,), "stats")
    _check_tiled(op, "stats", stats)
    if (shards := stats.memory_config.shard_spec) is None or shards.num_cores() != 1:
        raise Refusal(
            f"stats is in {stats.memory_config}, but with a sharded input it must be one shard, on the input's first "
            "core; give the gather such a memory_config"
        )


def result_memory(x: TensorSpec, asked: MemoryConfig | None) -> MemoryConfig:
    own, memory = x.memory_config, asked or x.memory_config
    if own.is_sharded() and memory._with_shards(None) != own._with_shards(None):
        raise Refusal(
            f"memory_config is {memory}, but the result of a sharded input must have its memory layout and buffer "
            f"type, {own._with_shards(None)}; leave memory_config out, and move the result with to_memory_config"
        )
    return memory._with_shards(own.shard_spec) if memory.is_sharded() and memory.shard_spec is None else memory


def stats_spec(x: TensorSpec, dtype: DataType, asked: MemoryConfig | None, width: int = TILE_SIZE) -> TensorSpec:
    """The result of the first half."""
    memory, shards = result_memory(x, asked), x.memory_config.shard_spec
    if shards is not None:
        first = shards.grid.bounding_box().start
        one = ShardSpec(rectangle(1, 1, (first.x, first.y)), (TILE_SIZE, width), shards.orientation)
        dtype, memory = DataType.BFLOAT16, memory._with_shards(one)
    elif memory.is_sharded():
        raise Refusal(f"memory_config is {memory}, but an interleaved input gives interleaved statistics; leave it out")
    return TensorSpec((*x.shape[:-1], width), dtype, Layout.TILE, memory)
