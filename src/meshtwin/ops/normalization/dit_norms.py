"""The norms of the diffusion transformers: layer_norm across chips by Welford's method, and an activated rms_norm."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import configured, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.call import NormCall
from meshtwin.ops.normalization.distributed_layer_norm import ideal_moments, ideal_statistics
from meshtwin.ops.normalization.norms import ideal_norm, normalised
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.programs import welford
from meshtwin.ops.normalization.rules import diffusion as rules
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import ZERO, Stored, Value
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    LayerNormDefaultProgramConfig,
    Layout,
    MathFidelity,
    MemoryConfig,
    Topic,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.norm_configs import NormConfig

_FACTS: dict[str, Any] = {"verified": "norms_more", "within": "experimental", "error": 0.01}
_X, _ROWS = Like((1, 2, 33, 96), dtype=DataType.BFLOAT16), Like((2, 1, 96), dtype=DataType.BFLOAT16)
_STATS = Like((1, 2, 33, 128), 0.5, 1.0, DataType.BFLOAT16)
_WELFORD = LayerNormDefaultProgramConfig(use_welford=True)


def _kernel(x: Operand, config: WormholeComputeKernelConfig | None) -> Kernel:
    t = configured(Kernel(x.mesh_spec.machine.chip, approximate=True), config)
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    return t


@op(example(_X, Like((1, 96))), ideal=lambda x, *_: ideal_statistics(x, None, _WELFORD), **_FACTS)
def dit_layernorm_pre_allgather(
    input_tensor: Operand,
    recip_tensor: Operand,
    *,
    dtype: DataType = DataType.BFLOAT16,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """Each row's mean in column 0, and its variance in column 32. `recip_tensor` is taken to be what
    `create_layer_norm_reciprocals` gives."""
    x, t = input_tensor, _kernel(input_tensor, compute_kernel_config)
    spec = rules.result(x, rules.DIT_DTYPES, dtype, memory_config, 2 * TILE_SIZE)

    def statistics(rows: Stored) -> Value:
        moments = welford.of_a_chip(t, program.read(t, rows), None, x.dtype is DataType.FLOAT32)
        return pack(program.two_tiles(*moments), format_of(dtype))

    return programmed("dit_layernorm_pre_allgather", [x], spec, statistics, t=t)


def _ideal_result(x: torch.Tensor, stats: torch.Tensor, epsilon: float = 1e-5, **affine: Any) -> torch.Tensor:
    mean, variance = ideal_moments(stats)
    y = (x - mean) * (variance + epsilon).rsqrt()

    def row(given: torch.Tensor) -> torch.Tensor:
        return torch.atleast_2d(given)[..., :1, :] if given.shape[-1] == x.shape[-1] else given.flatten()

    return y * row(affine["weight"]) + row(affine["bias"]) if affine else y


@op(
    example(_X, _STATS),
    example(_X, _STATS, weight=_ROWS, bias=_ROWS),
    ideal=_ideal_result,
    **_FACTS,
)
def dit_layernorm_post_allgather(
    input_tensor: Operand,
    stats: Operand,
    *,
    epsilon: float = 1e-5,
    weight: Operand | None = None,
    bias: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    dtype: DataType | None = None,
) -> Call:
    """`layer_norm` by the gathered results of `dit_layernorm_pre_allgather`. `weight` and `bias` go together, and may
    have a row for each entry of the input's dim 1."""
    x, t, vectors = input_tensor, _kernel(input_tensor, compute_kernel_config), present(weight, bias)
    spec = rules.result(x, rules.DIT_DTYPES, dtype, memory_config)
    rules.check_stats(x, stats, rules.DIT_DTYPES, 2)
    rules.check_affine(x, vectors)

    def vector(given: Operand, stored: Stored) -> Value:
        if len(given.shape) < 3 or given.shape[-3] == 1:
            return program.vector(t, stored, given.layout is Layout.TILE, x.shape[-1])
        rows = program.read(t, stored.reshape(stored.shape[-3:]))
        return rows.view((rows.shape[0], 1, whole_tiles(x.shape[-1])), lambda i: (i[0], ZERO, i[2]))

    def result(values: Stored, gathered: Stored, *stored: Stored) -> Value:
        rows = welford.centred_by(t, program.read(t, values), program.beside(t, gathered, x.shape))
        factor, offset = map(vector, vectors, stored) if vectors else (None, None)
        return pack(program.finish(t, rows, epsilon, factor, offset), format_of(spec.dtype))

    return programmed("dit_layernorm_post_allgather", [x, stats, *vectors], spec, result, t=t)


def _ideal_rms(
    x: torch.Tensor, epsilon: float = 1e-5, weight: Any = None, bias: Any = None, residual_input_tensor: Any = None
) -> torch.Tensor:
    return ideal_norm(x, weight, centred=False, epsilon=epsilon, bias=bias, residual_input_tensor=residual_input_tensor)


@op(
    example(Like((2, 33, 70)), weight=Like((1, 70)), activation="silu"),
    ideal=_ideal_rms,
    **_FACTS,
    guesses=["what `rms_norm` warns for"],
)
def dit_rms_norm_unary_fused(
    input_tensor: Operand,
    epsilon: float = 1e-5,
    weight: Operand | None = None,
    bias: Operand | None = None,
    residual_input_tensor: Operand | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    program_config: NormConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    activation: Activation | None = None,
    free_l1: int = 0,
) -> Call:
    """`rms_norm`, with an activation before the result leaves the register. Float32 defaults to the 32-bit one."""
    wide = input_tensor.dtype is DataType.FLOAT32
    fidelity = input_tensor.mesh_spec.machine.chip.accurate_fidelity if wide else MathFidelity.HiFi4
    compute = compute_kernel_config or WormholeComputeKernelConfig(
        math_fidelity=fidelity, math_approx_mode=True, fp32_dest_acc_en=wide
    )
    tensors = {"residual_input_tensor": residual_input_tensor, "weight": weight, "bias": bias}
    call = NormCall("dit_rms_norm_unary_fused", input_tensor, program_config, compute, **tensors)
    fused = None if activation is None else binary_activation_of("activation", activation)
    return normalised(call, epsilon, memory_config, free_l1, fused)
