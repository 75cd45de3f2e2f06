"""rms_norm of rows that are split over chips: the halves before and after the gather of their statistics."""

from __future__ import annotations

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import Builder, call_of, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.call import NormCall, ideal_finish
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.programs.sharded_mean import sharded_mean
from meshtwin.ops.normalization.rules import buffers, costs
from meshtwin.ops.normalization.rules.checks import ACTIVATIONS, check_interleaved_half, check_sharded_stats, stats_spec
from meshtwin.ops.normalization.rules.shards import check_sharded_half
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import packed, row_sum
from meshtwin.programs.values import Stored, Value, bits_of
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, MemoryConfig, TensorSpec, Topic, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.norm_configs import LayerNormShardedMultiCoreProgramConfig, NormConfig

_X, _ROW, _STATS = Like((1, 2, 33, 96)), Like((1, 96), dtype=DataType.BFLOAT16), Like((1, 2, 33, 64), 0.0, 6.0)
_ERROR = 0.01
NARROWER = "split the rows over more chips"
_ELEVEN_BITS = 0xFFFFE000


def _terms(x: torch.Tensor, config: Any) -> int:
    """How many squares a statistic stands for: a sharded input's is their mean."""
    return 1 if isinstance(config, LayerNormShardedMultiCoreProgramConfig) else x.shape[-1]


def _ideal_statistics(x: torch.Tensor, residual_input_tensor: Any = None, program_config: Any = None) -> torch.Tensor:
    x = x if residual_input_tensor is None else x + residual_input_tensor
    statistic = x.square().mean(-1, keepdim=True) * _terms(x, program_config)
    return torch.nn.functional.pad(statistic, (0, TILE_SIZE - 1))


def _ideal_result(
    x: torch.Tensor,
    stats: torch.Tensor,
    epsilon: float = 1e-12,
    weight: Any = None,
    bias: Any = None,
    program_config: Any = None,
) -> torch.Tensor:
    mean_square = stats.sum(-1, keepdim=True) / (tiles(stats.shape[-1]) * _terms(x, program_config))
    return ideal_finish(x, mean_square, epsilon, weight, bias)


@op(
    example(_X),
    example(_X, residual_input_tensor=_X),
    ideal=_ideal_statistics,
    verified="norms, heads_more, norms_rare",
    error=_ERROR,
    guesses=["`use_2d_core_grid`"],
)
def rms_norm_pre_all_gather(
    input_tensor: Operand,
    *,
    dtype: DataType = DataType.BFLOAT16,
    residual_input_tensor: Operand | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    program_config: NormConfig | None = None,
    memory_config: MemoryConfig | None = None,
    use_2d_core_grid: bool | None = None,
    fast_and_approximate_mode: bool = False,
) -> Call:
    """The first half of an `rms_norm` across chips: column 0 has the sum of each row's squares. For a sharded input
    it has their mean, and a residual is added to the input in place."""
    name, fast = "rms_norm_pre_all_gather", fast_and_approximate_mode
    call = NormCall(
        name, input_tensor, program_config, compute_kernel_config, residual_input_tensor=residual_input_tensor
    )
    t, x, shared = call.t, call.x, call.shared
    _check(call, program_config, use_2d_core_grid)
    spec = stats_spec(x.spec, dtype, memory_config)
    check_dtype(name, spec, (*ACTIVATIONS, DataType.BFLOAT4_B), "dtype")
    exact = sums_on_vector_unit(call, fast)

    def stored(statistic: Value) -> Value:
        return packed(statistic, format_of(spec.dtype)).resized(TILE_SIZE)

    if shared is None:

        def total(*tensors: Stored) -> Value:
            residual = call.value("residual_input_tensor", tensors)
            return stored(program.sum_of_squares(t, program.read(t, tensors[0]), residual, on_vector_unit=exact))

        needs = call.buffers(buffers.first_half(call.norm, spec, t.chip, t.fp32_dest), NARROWER)
        facts: dict[str, Any] = {"hazards": call.hazards, "buffers": needs, "facts": call.facts, "cost": costs.norm}
        return programmed(name, call.reads, spec, total, t=t, **facts)

    def mean(rows: Stored) -> Value:
        values = program.read(t, rows)
        return stored(sharded_mean(t, shared, t.fmul(values, values)))

    if residual_input_tensor is None:
        return programmed(name, call.reads, spec, mean, t=t, cost=costs.norm)
    return adding_in_place(call, spec, mean)


def sums_on_vector_unit(call: NormCall, fast: bool) -> bool:
    """Whether a first half does, which leaves a stray sum in its statistics."""
    if call.x.dtype is not DataType.FLOAT32:
        return False
    call.t.recorded_on_wormhole(Topic.FLOAT32_STATISTICS)
    if on_vector_unit := call.shared is None and not fast:
        call.hazards.append(
            f"{call.norm.op} of float32 leaves a part of each sum in column 16 too, as on the chip. The second half "
            "adds that in, so the mean square is about 3% too large; pass fast_and_approximate_mode=True"
        )
    return on_vector_unit


def adding_in_place(call: NormCall, spec: TensorSpec, statistic: Callable[[Stored], Value]) -> Call:
    """The input becomes its sum with the residual, and the result is the statistic of that."""
    t, x, builder = call.t, call.x, Builder.of(call.reads, spec, call.x.spec)
    result, total = builder.results
    added = pack(t.fadd(*(program.read(t, each) for each in builder.inputs)), x.format)
    builder.run(Write(total, added), Write(result, statistic(total)))
    return call_of(
        call.norm.op,
        call.reads,
        [spec, x.spec],
        builder.launches,
        [None, x],
        t,
        returned=itemgetter(0),
        cost=costs.norm,
    )


@op(
    example(_X, _STATS),
    example(_X, _STATS, weight=_ROW, bias=_ROW),
    ideal=_ideal_result,
    verified="norms, heads_more, norms_rare",
    error=_ERROR,
    guesses=[
        "`use_2d_core_grid`",
        "an `epsilon` that is NaN",
        "`stats` with fewer rows than the input",
    ],
)
def rms_norm_post_all_gather(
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
    use_2d_core_grid: bool | None = None,
) -> Call:
    """The second half of an `rms_norm` across chips. `stats` is the first's result, gathered along the last dim."""
    name = "rms_norm_post_all_gather"
    call = NormCall(name, input_tensor, program_config, compute_kernel_config, stats=stats, weight=weight, bias=bias)
    t, chips = call.t, max(tiles((1, *stats.shape)[-1]), 1)
    _check(call, program_config, use_2d_core_grid)
    spec, epsilon = call.result_spec(dtype, memory_config), call.epsilon(epsilon)
    check_dtype(name, spec, (*ACTIVATIONS, DataType.BFLOAT4_B), "dtype")
    if call.shared is None:
        factor, biased = interleaved_factor(call, chips), weight is not None
        needs = call.buffers(buffers.second_half(call.norm, stats.spec, spec, t.fp32_dest), NARROWER)
    else:
        factor, biased, needs = bfloat16_bits(1 / chips), True, None
        check_stats_of_shards(call, stats)
    if bias is not None and not biased:
        call.hazards.append(f"{name} ignores a bias that comes without a weight; pass a weight of ones")
    if (1, 1, *stats.shape)[-2] < (1, 1, *call.x.shape)[-2]:
        t.guess("stats with fewer rows than the input, whose padding rows count as zeros here")

    def result(x: Stored, gathered: Stored, *vectors: Stored) -> Value:
        mean_square = row_sum(t, program.beside(t, gathered, x.shape), factor)
        rows = program.Normalised(program.read(t, x), mean_square)
        return call.finished(rows, epsilon, (x, gathered, *vectors), spec, biased)

    return programmed(
        name,
        call.reads,
        spec,
        result,
        call.into,
        t,
        hazards=call.hazards,
        buffers=needs,
        facts=call.facts,
        cost=costs.norm,
    )


def _check(call: NormCall, config: NormConfig | None, use_2d_core_grid: bool | None) -> None:
    if call.shared is None:
        check_interleaved_half(call.norm, call.t.fp32_dest)
    else:
        check_sharded_half(call.norm, call.shared, config is not None)
    if use_2d_core_grid:
        call.t.guess("use_2d_core_grid")


def interleaved_factor(call: NormCall, chips: int) -> int:
    """One over the whole row's width, chopped to what the matrix unit reads of the input's dtype."""
    exact = 1 / max(chips * call.norm.width, 1)
    short, long = bfloat16_bits(exact, nearest=False), bits_of(exact) & _ELEVEN_BITS
    if call.x.dtype is not DataType.FLOAT32 or short == long:
        return short
    call.t.recorded_on_wormhole(Topic.FLOAT32_STATISTICS)
    return long


def check_stats_of_shards(call: NormCall, stats: Operand) -> None:
    check_sharded_stats(call.norm.op, stats.spec)
    first, own = (each.memory_config.shard_spec for each in (call.x, stats))
    if first and own and not own.grid.contains(core := first.grid.bounding_box().start):
        call.hazards.append(
            f"{call.norm.op} has stats on {own.grid}, but the chip reads them on the input's first core, so its result "
            f"is garbage; here it is not. Put stats on {core}"
        )
