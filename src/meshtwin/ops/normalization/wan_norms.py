"""Wan's rms_norm across chips, whose second half also splits heads and rotates them."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.backends.formats import PANEL, Format, format_of
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, call_of, configured, programmed, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.call import ideal_finish
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.rules import diffusion as rules
from meshtwin.ops.transformer.programs.attention import packer_sum
from meshtwin.ops.transformer.programs.heads import heads_of
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import over_panels, packed, row_sum
from meshtwin.programs.values import Stored, Value
from meshtwin.programs.words import bfloat16_bits, chop8
from meshtwin.rules.operands import PLAIN_FLOATS
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import DataType, MemoryConfig, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.value import integer

_FACTS: dict[str, Any] = {"verified": "norms_more", "within": "experimental", "error": 0.01}
_X, _ROW, _TABLE, _MATRIX = (
    Like(shape, dtype=DataType.BFLOAT16) for shape in ((1, 1, 33, 128), (1, 128), (1, 1, 33, 64), (1, 1, 32, 32))
)
_STATS = Like((1, 1, 33, 64), 0.0, 6.0, DataType.BFLOAT16)


def _kernel(x: Operand, config: WormholeComputeKernelConfig | None) -> Kernel:
    return configured(Kernel(x.mesh_spec.machine.chip, True), config)


@op(example(_X), ideal=lambda x: torch.nn.functional.pad(x.square().sum(-1, keepdim=True), (0, PANEL - 1)), **_FACTS)
def wan_fused_rmsnorm_pre_allgather(
    input_tensor: Operand,
    *,
    dtype: DataType = DataType.BFLOAT16,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """The sum of each row's squares, in column 0. As in TTNN, `memory_config` has no effect."""
    t = _kernel(input_tensor, compute_kernel_config)
    spec = rules.result(input_tensor, rules.WAN_DTYPES, dtype, None, PANEL)

    def statistic(x: Stored) -> Value:
        lanes = over_panels(t.fmul(x, x), 0, 0, lambda total, panel: packer_sum(total, panel, True))
        return packed(row_sum(t, lanes if t.fp32_dest else chop8(lanes)), format_of(dtype)).resized(PANEL)

    return programmed("wan_fused_rmsnorm_pre_allgather", [input_tensor], spec, statistic, t=t)


def _ideal(
    x: torch.Tensor,
    stats: torch.Tensor,
    epsilon: float = 1e-5,
    num_heads_per_device: int = 1,
    weight: Any = None,
    **rope: Any,
) -> torch.Tensor:
    mean_square = stats.sum(-1, keepdim=True) / (tiles(stats.shape[-1]) * x.shape[-1])
    y = (
        ideal_finish(x, mean_square, epsilon, weight, None)[:, 0]
        .unflatten(-1, (num_heads_per_device, -1))
        .transpose(1, 2)
    )
    if not rope:
        return y
    turned = (y.unflatten(-1, (-1, PANEL)) @ rope["transformation_mat"][0, 0]).flatten(-2)
    return y * rope["rope_cos"] + turned * rope["rope_sin"]


@op(
    example(_X, _STATS),
    example(
        _X, _STATS, num_heads_per_device=2, weight=_ROW, transformation_mat=_MATRIX, rope_cos=_TABLE, rope_sin=_TABLE
    ),
    ideal=_ideal,
    **_FACTS,
)
def wan_fused_rmsnorm_post_allgather(
    input_tensor: Operand,
    stats: Operand,
    *,
    epsilon: float = 1e-5,
    num_heads_per_device: int = 1,
    weight: Operand | None = None,
    transformation_mat: Operand | None = None,
    rope_cos: Operand | None = None,
    rope_sin: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    dtype: DataType | None = None,
) -> Call:
    """`rms_norm` of a [1, 1, S, W] by the first half's gathered results, as [1, heads, S, D]. With the three tables,
    `rotary_embedding_llama` follows."""
    x, heads = input_tensor, integer("num_heads_per_device", num_heads_per_device, low=1)
    t, rope = _kernel(x, compute_kernel_config), present(transformation_mat, rope_cos, rope_sin)
    width = rules.head_width(x, heads, weight, rope)
    rules.check_stats(x, stats, PLAIN_FLOATS, 1)
    spec = rules.result(x, rules.WAN_DTYPES, dtype, memory_config).replace(shape=[1, heads, x.shape[2], width])
    builder = Builder.of(reads := [x, stats, *present(weight), *rope], spec)
    values, gathered, *others = builder.inputs
    share = 1 / (tiles(stats.shape[-1]) * x.shape[-1])
    factor = bfloat16_bits(share, nearest=False)
    rows = program.Normalised(values, row_sum(t, program.beside(t, gathered, x.shape), factor))
    y = program.finish(t, rows, epsilon, program.vector(t, others[0], True, x.shape[-1]) if weight else None, None)
    y = _rotated(builder, t, y, heads, *others[-3:]) if rope else heads_of(y, 0, heads, width)
    builder.run(Write(builder.results[0], pack(y, format_of(spec.dtype))))
    return call_of("wan_fused_rmsnorm_post_allgather", reads, [spec], builder.launches, t=t)


def _rotated(builder: Builder, t: Kernel, y: Value, heads: int, matrix: Stored, cos: Stored, sin: Stored) -> Value:
    """As heads. The turned rows, and their product with sin, are stored as bfloat16."""
    straight, turned = (builder.scratch(y.shape, each) for each in (t.format, Format.BF16))
    builder.run(Write(straight, y))
    formats, phases = MatmulFormats(Format.BF16, t.format, matrix.array.format), FIDELITY_PHASES[t.fidelity]
    plan = MatmulPlan(formats, PANEL, 1, phases, t.fp32_dest, False, accumulator_bug=t.chip.accumulator_bug)
    builder.launches.append(Multiply(plan, ref(turned), ref(straight), ref(matrix), by_panel=True))

    def term(x: Stored, table: Stored) -> Value:
        rows = program.read(t, table).padded(-2, 0).window(-2, 0, y.shape[2])
        return t.fmul(heads_of(x, 0, heads, y.shape[3] // heads), rows)

    return t.fadd(term(straight, cos), pack(term(turned, sin), Format.BF16))
