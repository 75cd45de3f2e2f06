"""The products of Falcon's decode, in which each user's row meets that user's own matrix."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, call_of, configured, ref
from meshtwin.ops._define.declaration import Like, example, keyword, op
from meshtwin.ops.transformer.rules import by_user as rules
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, Stored, Value
from meshtwin.programs.words import chop, fit
from meshtwin.rules.destination import check_destination
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand, check_place, common_devices
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    CoreCoord,
    DataType,
    MathFidelity,
    MemoryConfig,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles, whole_tiles
from meshtwin.spec.value import integer

_NARROW_FLOAT32 = "float32 without fp32_dest_acc_en"
_FACTS: dict[str, Any] = {
    "verified": "model_heads",
    "error": 0.04,  # LoFi is the default
    "within": "experimental",
    "guesses": ["float32 without `fp32_dest_acc_en`"],
    "options": (keyword("dtype", DataType), keyword("compute_kernel_config", WormholeComputeKernelConfig)),
}
_ROWS, _GRID = Like((1, 4, 32, 32)), CoreCoord(8, 8)


def _ideal(a: torch.Tensor, b: torch.Tensor, num_tokens: int = 0, transpose_hw: bool = False, **_: Any) -> torch.Tensor:
    b = b[:, :, : whole_tiles(num_tokens) or None]
    b = (b.mT if transpose_hw else b).repeat_interleave(a.shape[1] // b.shape[1], 1)
    return torch.einsum("qhuk,uhkn->qhun", a, b)


@op(example(_ROWS, Like((32, 2, 32, 32)), compute_with_storage_grid_size=_GRID), ideal=_ideal, **_FACTS)
def group_attn_matmul(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    compute_with_storage_grid_size: CoreCoord,
    memory_config: MemoryConfig | None = DRAM_MEMORY_CONFIG,
    optional_output_tensor: Operand | None = None,
    **options: Any,
) -> Call:
    """Each user's row of a [1, heads, 32 users, K], times that user's own matrix of a [32, key heads, K, N]. The
    default is LoFi."""
    a, b = input_tensor_a, input_tensor_b
    spec = rules.product(a, b, None, False, options["dtype"])
    memory = rules.grouped_memory(a, b, spec, memory_config, compute_with_storage_grid_size)
    return _call("group_attn_matmul", a, b, spec.replace(memory_config=memory), optional_output_tensor, options)


@op(example(_ROWS, Like((32, 1, 32, 32)), compute_with_storage_grid_size=_GRID), ideal=_ideal, **_FACTS)
def attn_matmul(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    compute_with_storage_grid_size: CoreCoord,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    **options: Any,
) -> Call:
    """`group_attn_matmul` with one key head, and any multiple of 32 users."""
    a, b = input_tensor_a, input_tensor_b
    spec = rules.of_one_head(a, b, None, False, options["dtype"], memory_config)
    return _call("attn_matmul", a, b, spec, output_tensor, options)


@op(
    example(_ROWS, Like((32, 1, 96, 32)), num_tokens=40, transpose_hw=True, compute_with_storage_grid_size=_GRID),
    example(_ROWS, Like((32, 1, 64, 32)), num_tokens=20, transpose_hw=False, compute_with_storage_grid_size=_GRID),
    ideal=_ideal,
    **_FACTS,
)
def attn_matmul_from_cache(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    num_tokens: int,
    transpose_hw: bool,
    compute_with_storage_grid_size: CoreCoord,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    **options: Any,
) -> Call:
    """`attn_matmul` with the first `num_tokens` rows of a cache, rounded up to 32, or with their transpose."""
    a, b, tokens = input_tensor_a, input_tensor_b, integer("num_tokens", num_tokens, low=1)
    spec = rules.of_one_head(a, b, tokens, transpose_hw, options["dtype"], memory_config)
    return _call("attn_matmul_from_cache", a, b, spec, output_tensor, options, transpose_hw)


def _call(
    name: str,
    a: Operand,
    b: Operand,
    spec: TensorSpec,
    into: Operand | None,
    options: dict[str, Any],
    turned: bool = False,
) -> Call:
    """All of K is summed in the register. The rows then rest in bfloat16, or float32, until they are put together."""
    if into is not None:
        check_place(into.name, into, a.place, common_devices(a, b))
        check_destination(into.name, into.spec, spec)
    t = configured(Kernel(a.mesh_spec.machine.chip, fidelity=MathFidelity.LoFi), options["compute_kernel_config"])
    if DataType.FLOAT32 in (a.dtype, b.dtype) and not t.fp32_dest:
        t.guess(_NARROW_FLOAT32)
    builder, (_, heads, users, width), depth = Builder.of([a, b], spec), spec.shape, a.spec.padded_shape[-1]

    def stored(value: Value, format: Format) -> Stored:
        builder.run(Write(place := builder.scratch(value.shape, format), value), shows_padding=True)
        return place

    rows = stored(builder.tiles(builder.inputs[0]).rows(0, users).resized(depth).permute([2, 1, 0, 3]), a.format)
    matrices, cache = builder.inputs[1], builder.tiles(builder.inputs[1])
    if turned:
        exact = Format.BF16 if b.format.block_bits else b.format
        matrices = stored(cache.rows(0, width).resized(depth).permute([0, 1, 3, 2]), exact)
    elif matrices.shape[2:] != (depth, width):
        matrices = stored(cache.rows(0, depth).resized(width), b.format)
    between, count = Format.F32 if t.fp32_dest and a.dtype is DataType.FLOAT32 else Format.BF16, users * b.shape[1]
    plan = MatmulPlan(
        MatmulFormats(between, a.format, matrices.array.format),
        depth,
        tiles(depth),
        FIDELITY_PHASES[t.fidelity],
        t.fp32_dest,
        False,
        count,
        count,
        accumulator_bug=t.chip.accumulator_bug,
    )
    products = builder.scratch((1, users, heads, width), between)
    builder.launches.append(Multiply(plan, ref(products), ref(rows), ref(matrices)))
    joined = products.view(spec.shape, lambda i: (ZERO, i[2], i[1], i[3]))
    builder.run(Write(builder.results[0], pack(fit(chop(joined, 11)), format_of(spec.dtype))))
    apart = [] if into is None else [(into, a), (into, b)]
    return call_of(name, [a, b], [spec], builder.launches, [into], t, apart=apart)
