"""minimal_matmul with the gate and the residual of a diffusion transformer's block."""

from __future__ import annotations

import math

import torch

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.matmul.minimal_matmul import MinimalProduct, unpacked
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value
from meshtwin.programs.words import cut, even8, times
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    DataType,
    Layout,
    MemoryConfig,
    MinimalMatmulConfig,
    Refusal,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import FLOATS, TILE_BYTES

_NAME = "dit_minimal_matmul_addcmul_fused"
_BLOCKS = MinimalMatmulConfig(K_block_size=2, compute_with_storage_grid_size=CoreCoord(2, 2))
_OTHER_BATCH = "a batch of products, with a residual or a whole gate of another batch"


def _ideal(
    a: torch.Tensor,
    b: torch.Tensor,
    scalar: float,
    residual: torch.Tensor,
    gate: torch.Tensor,
    bias_tensor: torch.Tensor | float = 0,
) -> torch.Tensor:
    product = a @ b + bias_tensor
    return (residual + scalar * product * gate).reshape(product.shape)


@op(
    example(Like((33, 70)), Like((70, 40)), 0.5, Like((33, 40)), Like((1, 40)), Like((1, 40)), config=_BLOCKS),
    example(Like(), Like((70, 40)), -2.0, Like((2, 33, 40)), Like((2, 33, 40)), config=_BLOCKS),
    ideal=_ideal,
    verified="matmul_gated",
    error=0.02,
    within="experimental",
    guesses=[_OTHER_BATCH],
)
def dit_minimal_matmul_addcmul_fused(
    matmul_input_tensor: Operand,
    matmul_weight_tensor: Operand,
    scalar: float,
    addcmul_input_tensor1: Operand,
    addcmul_input_tensor2: Operand,
    bias_tensor: Operand | None = None,
    *,
    config: MinimalMatmulConfig | None = None,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """residual + scalar * (a @ b + bias) * gate, with `minimal_matmul`'s product. The residual,
    `addcmul_input_tensor1`, has the product's shape and the weights' dtype. The gate is one row, or has that shape;
    one of at most 32 rows is taken for its first, as on the chip, with a warning."""
    a, b, residual, gate = matmul_input_tensor, matmul_weight_tensor, addcmul_input_tensor1, addcmul_input_tensor2
    product = MinimalProduct(a.spec, b, bias_tensor, None, config, memory_config, dtype, compute_kernel_config)
    result, (m, _, n, _) = product.result, product.blocks
    _check(result, b, residual, gate)
    t = Kernel(a.mesh_spec.machine.chip, product.compute.fp32_dest, product.compute.fidelity)
    reads = present(a, b, bias_tensor, residual, gate)
    builder = Builder.of(reads, result)
    sums = builder.scratch(result.shape, t.format)
    multiplies = product.multiplies(builder, into=sums)
    builder.launches += multiplies
    height = (1, *gate.shape)[-2]
    added, factor = (
        unpacked(_beside(t, x, result, one_row), x.array.format, t.fp32_dest)
        for x, one_row in zip(builder.inputs[-2:], (False, height <= TILE_SIZE), strict=True)
    )
    if gate.dtype is DataType.FLOAT32:
        gated = times(cut(sums), factor)
        gated = t.store(gated) if t.fp32_dest else even8(gated)
    else:
        gated = t.fmul(sums, factor)
    scaled = pack(t.store(times(gated, float(scalar))), t.format)
    builder.run(Write(builder.results[0], pack(t.fadd(scaled, added), builder.results[0].array.format)))
    buffers = product.buffers_with({"residual": m * n * TILE_BYTES[residual.dtype], "gate": n * TILE_BYTES[gate.dtype]})
    hazard = (
        f"{gate.name} has {height} rows, which fit one tile, so its first row gates them all, as on the chip. "
        f"Pad the rows beyond {TILE_SIZE}, or use minimal_matmul and addcmul"
    )
    return call_of(
        _NAME,
        reads,
        [result],
        builder.launches,
        t=t,
        guesses=product.guesses,
        hazards=[hazard] * (1 < height <= TILE_SIZE),
        facts=product.facts,
        buffers=buffers,
    )


def _check(result: TensorSpec, weights: Operand, residual: Operand, gate: Operand) -> None:
    rows, columns = result.shape[-2:]
    for x, heights in ((residual, {rows}), (gate, {1, rows})):
        if x.layout is not Layout.TILE or x.dtype not in FLOATS:
            raise Refusal(f"{x.name} is {x.spec}; give tiles of floats")
        height, width = (1, 1, *x.shape)[-2:]
        if height not in heights or width != columns or 0 in x.shape:
            ends = " or ".join(f"[..., {each}, {columns}]" for each in sorted(heights))
            raise Refusal(f"{x.name} is {list(x.shape)}, and the product is {list(result.shape)}; make it {ends}")
    if residual.dtype is not weights.dtype:
        raise Refusal(f"{residual.name} is {residual.dtype}; give it the dtype of {weights.name}, {weights.dtype}")


def _beside(t: Kernel, x: Stored, result: TensorSpec, one_row: bool) -> Value:
    """With the result's shape. The kernel takes the leading dims as further rows, and reads as many as it needs."""
    rows, needed = math.prod(x.shape[:-1]), math.prod(result.shape[:-1])
    flat = x.reshape((rows, x.shape[-1]))
    if one_row:
        return flat.window(0, 0).expand(result.shape)
    if rows == needed:
        return x.reshape(result.shape)
    if needed > result.shape[-2]:
        t.guess(_OTHER_BATCH)
    return flat.window(0, 0, result.shape[-2]).expand(result.shape)
