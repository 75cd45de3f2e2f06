"""Which biases and activations a matmul's kernel applies itself. The others are ops of their own, which round again."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.spec import BufferType, Layout, Refusal, UnaryOpType, UnaryWithParam

_FUSABLE = ("RELU", "SILU", "GELU", "GELU_TANH", "TANH", "RELU6", "SIGMOID", "HARDSIGMOID", "SOFTPLUS")


def fuses_bias(request: Request, problem: Problem, matrix: Sequence[int], guesses: list[str]) -> bool:
    """`matrix` has the result's last two sizes."""
    if request.bias is None or request.bias.layout is not Layout.TILE or len(request.b.shape) < 2:
        return False
    (*batch, height, width), (rows, columns) = (1, 1, *request.bias.shape), matrix
    if width != columns or math.prod(batch) != 1:
        return False
    if request.blocking is not None and request.blocking.whole_matrices:
        if height == rows == 1:
            guesses.append("whether MatmulMultiCoreReuseProgramConfig fuses the bias of a result of one row")
        return height == rows > 1 and request.blocking.per_core[0] >= problem.rows  # only into whole matrices
    if request.bias.padded_shape[-2] != problem.tile.tile_shape[0]:
        return False
    if height not in (1, rows):
        guesses.append("a bias with more rows than the product")
        return False
    if request.core_grid is not None and problem.b_batch > 1:
        guesses.append("whether a bias is fused with core_grid and a batch of input_tensor_b")
        return False
    if request.blocking is not None or problem.all_dram:
        return True
    # TTNN's source fuses where it knows that it will not pick the plain kernel.
    in_l1 = problem.out_memory.buffer_type is BufferType.L1
    if request.core_grid is not None or (problem.a_memory.is_sharded() and not in_l1):
        guesses.append("whether a bias is fused without a program_config, unless all is interleaved in DRAM")
        return True
    return False


def check_fused_activation(activation: UnaryWithParam | None) -> None:
    if activation is not None and activation.op_type not in [UnaryOpType[name] for name in _FUSABLE]:
        raise Refusal(
            f"a matmul cannot fuse {activation.op_type.name}, only {', '.join(_FUSABLE)}; apply it as a separate op"
        )
