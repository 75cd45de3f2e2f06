"""addmm, which TTNN builds from a matmul and elementwise ops."""

from __future__ import annotations

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.ops.eltwise.binary import add, mul
from meshtwin.ops.matmul.matmul import matmul
from meshtwin.rules.operands import NO_BF4, check_layout
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    CoreGrid,
    DataType,
    Layout,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    Tile,
    WormholeComputeKernelConfig,
)

_OPERANDS = Like((33, 40)), Like((33, 70)), Like((70, 40))


def _ideal(added: torch.Tensor, a: torch.Tensor, b: torch.Tensor, alpha: float = 1, beta: float = 1) -> torch.Tensor:
    return alpha * (a @ b) + (beta * added if beta else 0)


@op(
    example(*_OPERANDS),
    example(*_OPERANDS, alpha=0.3, beta=-2.0),
    ideal=_ideal,
    verified="matmul_composite",
    error=0.01,
)
def addmm(
    input_tensor: Operand,
    mat1_tensor: Operand,
    mat2_tensor: Operand,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
) -> Operand:
    """alpha * (mat1 @ mat2) + beta * input, rounded after each step. The input does not broadcast, and a `beta` of 0
    leaves it unread."""
    if output_tile is not None:
        raise Refusal(f"output_tile is {output_tile}, but addmm takes none; leave it out")
    if alpha == 0:
        raise Refusal("alpha is 0, which addmm refuses; for beta * input_tensor alone, use multiply")
    for each in (mat1_tensor, mat2_tensor, input_tensor)[: 3 if beta else 2]:
        check_dtype("addmm", each.spec, NO_BF4, each.name)
    for each in mat1_tensor, mat2_tensor:
        check_layout(each, Layout.TILE)
    # TTNN reads a dim that a tensor lacks as 1.
    wanted = (*mat1_tensor.shape, 1)[0], (*mat2_tensor.shape, 1, 1)[1]
    if beta and (*input_tensor.shape, 1, 1)[:2] != wanted:
        raise Refusal(f"input_tensor is {list(input_tensor.shape)}; give it the product's shape, {list(wanted)}")
    result = matmul(
        mat1_tensor,
        mat2_tensor,
        memory_config=memory_config,
        dtype=dtype,
        program_config=program_config,
        compute_kernel_config=compute_kernel_config,
        core_grid=core_grid,
        optional_output_tensor=optional_output_tensor,
    )
    if alpha != 1:
        result = mul(result, alpha, output_tensor=result)
    if beta:
        added = input_tensor if beta == 1 else mul(input_tensor, beta, dtype=result.dtype)
        added = added if added.dtype is result.dtype else typecast(added, result.dtype)
        result = add(result, added, output_tensor=result)
    return result
