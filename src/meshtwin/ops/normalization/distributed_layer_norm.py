"""layer_norm of rows that are split over chips. Each chip's statistics are two tiles: its squares' sum, and its sum.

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
from meshtwin.ops.normalization.distributed import NARROWER, interleaved_factor
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.rules import buffers, costs
from meshtwin.ops.normalization.rules.checks import ACTIVATIONS, check_interleaved_half, stats_spec
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, MemoryConfig, Refusal, WormholeComputeKernelConfig
from meshtwin.spec.norm_configs import NormConfig

_PAIR = 2 * TILE_SIZE
_X, _ROW, _STATS = Like((1, 2, 33, 96)), Like((1, 96), dtype=DataType.BFLOAT16), Like((1, 2, 33, 128), 0.5, 1.0)
_RESULTS = *ACTIVATIONS, DataType.BFLOAT4_B
_RAGGED = "rows that are not whole tiles"


def _ideal_statistics(x: torch.Tensor, residual_input_tensor: Any = None) -> torch.Tensor:
    x = x if residual_input_tensor is None else x + residual_input_tensor
    return torch.cat([F.pad(each.sum(-1, keepdim=True), (0, TILE_SIZE - 1)) for each in (x.square(), x)], -1)


def _ideal_result(
    x: torch.Tensor, stats: torch.Tensor, epsilon: float = 1e-12, weight: Any = None, bias: Any = None
) -> torch.Tensor:
    means = stats.unflatten(-1, (-1, 2, TILE_SIZE)).sum(-1).mean(-2) / x.shape[-1]
    mean_square, mean = means.split(1, -1)
    return ideal_finish(x - mean, mean_square - mean.square(), epsilon, weight, bias)


def _checked(name: str, x: Operand, config: NormConfig | None, compute: Any, **optional: Operand | None) -> NormCall:
    if x.memory_config.is_sharded() or getattr(config, "use_welford", False):
        raise NotImplementedError(
            f"{name} of shards or with use_welford is not implemented; interleave the input, and pass no program_config"
        )
    call = NormCall(name, x, config, compute, **optional)
    check_interleaved_half(call.norm, call.t.fp32_dest)
    if call.norm.width % TILE_SIZE:
        call.t.guess(f"{_RAGGED}, whose padding the chip may count")
    return call


@op(
    example(_X),
    example(_X, residual_input_tensor=_X),
    ideal=_ideal_statistics,
    verified="field_second, norm_halves",
    error=0.01,
    guesses=["float32", "`fast_and_approximate_mode`", _RAGGED],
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
    Shards are not implemented, nor is `use_welford`, which alone reads `recip_tensor`."""
    name, x = "layer_norm_pre_all_gather", input_tensor
    call = _checked(name, x, program_config, compute_kernel_config, residual_input_tensor=residual_input_tensor)
    t, spec = call.t, stats_spec(x.spec, dtype, memory_config, _PAIR)
    check_dtype(name, spec, _RESULTS, "dtype")
    if fast_and_approximate_mode or x.dtype is DataType.FLOAT32:
        t.guess("a float32 input, or fast_and_approximate_mode")
    on_vector_unit = x.dtype is DataType.FLOAT32 and not fast_and_approximate_mode

    def statistics(*tensors: Stored) -> Value:
        given = t, program.read(t, tensors[0]), call.value("residual_input_tensor", tensors), on_vector_unit
        return pack(
            program.two_tiles(program.sum_of_squares(*given), program.sum_of_values(*given)), format_of(spec.dtype)
        )

    needs = call.buffers(buffers.first_half(call.norm, spec, t.chip, t.fp32_dest), NARROWER)
    return programmed(name, call.reads, spec, statistics, t=t, buffers=needs, cost=costs.norm, facts=call.facts)


@op(
    example(_X, _STATS),
    example(_X, _STATS, weight=_ROW, bias=_ROW),
    ideal=_ideal_result,
    verified="norm_halves",
    error=0.01,
    guesses=[
        _RAGGED,
        "a negative `epsilon`",
        "`stats` with fewer rows than the input",
        "interleaved float32, unless the whole width is a power of two",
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
    """The second half of a `layer_norm` across chips. `stats` is the first's result, gathered along the last dim. The
    variance is the mean square less the squared mean. Shards and `use_welford` are not implemented."""
    name = "layer_norm_post_all_gather"
    call = _checked(name, input_tensor, program_config, compute_kernel_config, stats=stats, weight=weight, bias=bias)
    chips, spare = divmod(stats.spec.padded_shape[-1], _PAIR)
    if spare:
        raise Refusal(
            f"stats is {list(stats.shape)}, but each chip gives two tiles; gather the results of "
            "layer_norm_pre_all_gather along the last dim"
        )
    t, spec, epsilon = call.t, call.result_spec(dtype, memory_config), call.epsilon(epsilon)
    check_dtype(name, spec, _RESULTS, "dtype")
    if stats.shape[-2] < call.x.shape[-2]:
        t.guess("stats with fewer rows than the input, whose padding rows count as zeros here")
    factor = interleaved_factor(call, chips)

    def result(x: Stored, gathered: Stored, *vectors: Stored) -> Value:
        rows = program.centred_by(t, program.read(t, x), program.beside(t, gathered, x.shape), factor)
        return call.finished(rows, epsilon, (x, gathered, *vectors), spec)

    needs = call.buffers(buffers.centred_second_half(call.norm, stats.spec, spec, t.fp32_dest), NARROWER)
    return programmed(name, call.reads, spec, result, t=t, buffers=needs, facts=call.facts, cost=costs.norm)
