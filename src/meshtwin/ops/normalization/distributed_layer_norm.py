"""layer_norm of rows that are split over chips. Each chip's statistics are two tiles.

See section 5 of docs/spec/norms.md.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.call import NormCall, ideal_finish
from meshtwin.ops.normalization.distributed import (
    NARROWER,
    adding_in_place,
    check_stats_of_shards,
    interleaved_factor,
    sums_on_vector_unit,
)
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.programs import welford
from meshtwin.ops.normalization.programs.sharded_mean import sharded_mean
from meshtwin.ops.normalization.rules import buffers, costs
from meshtwin.ops.normalization.rules.checks import ACTIVATIONS, check_interleaved_half, stats_spec
from meshtwin.ops.normalization.rules.shards import check_sharded_half
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, MemoryConfig, Refusal, Topic, WormholeComputeKernelConfig
from meshtwin.spec.norm_configs import LayerNormShardedMultiCoreProgramConfig, NormConfig

_PAIR = 2 * TILE_SIZE
_X, _ROW, _STATS = Like((1, 2, 33, 96)), Like((1, 96), dtype=DataType.BFLOAT16), Like((1, 2, 33, 128), 0.5, 1.0)
_RESULTS = *ACTIVATIONS, DataType.BFLOAT4_B


def _kind(config: Any) -> str:
    """What the two tiles hold."""
    if isinstance(config, LayerNormShardedMultiCoreProgramConfig):
        return "means"
    return "moments" if getattr(config, "use_welford", False) else "sums"


def ideal_statistics(x: torch.Tensor, residual_input_tensor: Any = None, program_config: Any = None) -> torch.Tensor:
    x = x if residual_input_tensor is None else x + residual_input_tensor
    mean, squares = x.mean(-1, keepdim=True), x.square().mean(-1, keepdim=True)
    pairs = {
        "sums": (squares * x.shape[-1], mean * x.shape[-1]),
        "means": (mean, squares),
        "moments": (mean, x.var(-1, correction=0, keepdim=True)),
    }
    return torch.cat([F.pad(each, (0, TILE_SIZE - 1)) for each in pairs[_kind(program_config)]], -1)


def ideal_moments(stats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the whole row, from each chip's mean and variance."""
    means, variances = stats[..., ::_PAIR], stats[..., TILE_SIZE::_PAIR]
    spread, mean = torch.var_mean(means, -1, correction=0, keepdim=True)
    return mean, variances.mean(-1, keepdim=True) + spread


def _ideal_result(
    x: torch.Tensor,
    stats: torch.Tensor,
    epsilon: float = 1e-12,
    weight: Any = None,
    bias: Any = None,
    program_config: Any = None,
) -> torch.Tensor:
    if (kind := _kind(program_config)) == "moments":
        mean, variance = ideal_moments(stats)
    else:
        first, second = stats.unflatten(-1, (-1, 2, TILE_SIZE)).sum(-1).mean(-2).split(1, -1)
        mean, squares = (first, second) if kind == "means" else (second / x.shape[-1], first / x.shape[-1])
        variance = squares - mean.square()
    return ideal_finish(x - mean, variance, epsilon, weight, bias)


def _checked(name: str, x: Operand, config: NormConfig | None, compute: Any, **optional: Operand | None) -> NormCall:
    call = NormCall(name, x, config, compute, **optional)
    if call.shared is None:
        check_interleaved_half(call.norm, call.t.fp32_dest)
    else:
        check_sharded_half(call.norm, call.shared, config is not None)
        call.t.guesses += call.t.chip.guesses(Topic.SHARDED_LAYER_NORM)
    if _kind(config) == "moments":
        call.t.recorded_on_wormhole(Topic.FUNCTIONS)
    return call


@op(
    example(Like(_X.shape, dtype=DataType.BFLOAT16)),
    example(_X, residual_input_tensor=_X, fast_and_approximate_mode=True),
    ideal=ideal_statistics,
    verified="field_second, norm_halves, norms_more, heads_more, norms_rare",
    error=0.01,
    guesses=["`fast_and_approximate_mode` with `use_welford`"],
)
def layer_norm_pre_all_gather(
    input_tensor: Operand,
    *,
    dtype: DataType = DataType.BFLOAT16,
    residual_input_tensor: Operand | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    program_config: NormConfig | None = None,
    memory_config: MemoryConfig | None = None,
    recip_tensor: Operand | None = None,
    fast_and_approximate_mode: bool = False,
) -> Call:
    """The first half of a `layer_norm` across chips: column 0 has the sum of each row's squares, and column 32 its sum.
    With `use_welford` they are its mean and its variance. For a sharded input they are its mean and its mean square,
    and a residual is added to the input in place."""
    name, x = "layer_norm_pre_all_gather", input_tensor
    call = _checked(name, x, program_config, compute_kernel_config, residual_input_tensor=residual_input_tensor)
    t, shared, spec = call.t, call.shared, stats_spec(x.spec, dtype, memory_config, _PAIR)
    check_dtype(name, spec, _RESULTS, "dtype")
    by_welford, fast = _kind(program_config) == "moments", fast_and_approximate_mode
    if by_welford and recip_tensor is None:
        raise Refusal("program_config has use_welford=True, but recip_tensor is None; pass one, or turn that off")
    if by_welford and fast:
        t.guess("fast_and_approximate_mode with use_welford")
    on_vector_unit = x.dtype is DataType.FLOAT32 and not fast if by_welford else sums_on_vector_unit(call, fast)

    def statistics(*tensors: Stored) -> Value:
        rows = program.read(t, tensors[0])
        if shared is not None:
            pair = sharded_mean(t, shared, rows), sharded_mean(t, shared, t.fmul(rows, rows))
        else:
            given = t, rows, call.value("residual_input_tensor", tensors), on_vector_unit
            pair = (
                welford.of_a_chip(*given)
                if by_welford
                else (program.sum_of_squares(*given), program.sum_of_values(*given))
            )
        return pack(program.two_tiles(*pair), format_of(spec.dtype))

    if shared is not None:
        if residual_input_tensor is not None:
            return adding_in_place(call, spec, statistics)
        return programmed(name, call.reads, spec, statistics, t=t, cost=costs.norm)
    needs = call.buffers(buffers.first_half(call.norm, spec, t.chip, t.fp32_dest), NARROWER)
    facts: dict[str, Any] = {"hazards": call.hazards, "buffers": needs, "facts": call.facts, "cost": costs.norm}
    return programmed(name, call.reads, spec, statistics, t=t, **facts)


@op(
    example(_X, _STATS),
    example(_X, _STATS, weight=_ROW, bias=_ROW),
    ideal=_ideal_result,
    verified="norm_halves, norms_more, heads_more, norms_rare",
    error=0.01,
    guesses=[
        "an `epsilon` that is NaN",
        "`stats` with fewer rows than the input",
    ],
)
def layer_norm_post_all_gather(
    input_tensor: Operand,
    stats: Operand,
    *,
    epsilon: float = 1e-12,
    weight: Operand | None = None,
    bias: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    program_config: NormConfig | None = None,
    dtype: DataType | None = None,
) -> Call:
    """The second half of a `layer_norm` across chips. `stats` is the first's result, gathered along the last dim.
    Without `use_welford`, the variance is the mean square less the squared mean."""
    name = "layer_norm_post_all_gather"
    call = _checked(name, input_tensor, program_config, compute_kernel_config, stats=stats, weight=weight, bias=bias)
    chips, spare = divmod(stats.spec.padded_shape[-1], _PAIR)
    if spare or not chips:
        raise Refusal(
            f"stats is {list(stats.shape)}, but each chip gives two tiles; gather the results of "
            "layer_norm_pre_all_gather along the last dim"
        )
    t, spec, epsilon = call.t, call.result_spec(dtype, memory_config), call.epsilon(epsilon)
    check_dtype(name, spec, _RESULTS, "dtype")
    if stats.shape[-2] < call.x.shape[-2]:
        t.guess("stats with fewer rows than the input, whose padding rows count as zeros here")
    kind, needs = _kind(program_config), None
    if call.shared is None:
        needs = call.buffers(buffers.centred_second_half(call.norm, stats.spec, spec, t.fp32_dest), NARROWER)
    else:
        check_stats_of_shards(call, stats)
    factor = interleaved_factor(call, chips) if kind == "sums" else bfloat16_bits(1 / chips)

    def result(x: Stored, gathered: Stored, *vectors: Stored) -> Value:
        values, pairs = program.read(t, x), program.beside(t, gathered, x.shape)
        if kind == "moments":
            rows = welford.centred_by(t, values, pairs)
        else:
            rows = program.centred_by(t, values, pairs, factor, squares=int(kind == "means"))
        return call.finished(rows, epsilon, (x, gathered, *vectors), spec)

    facts: dict[str, Any] = {"hazards": call.hazards, "buffers": needs, "facts": call.facts, "cost": costs.norm}
    return programmed(name, call.reads, spec, result, call.into, t, **facts)
