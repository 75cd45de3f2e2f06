"""matmul and linear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.matmul.products import Multiplier, buffers_of, finish, request
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.plan import DESTINATION, plan_matmul
from meshtwin.ops.matmul.rules.ring import Ring
from meshtwin.rules.activations import Activation
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Prefetch, result_of
from meshtwin.runtime.operands import GlobalCb, Operand, common_devices, destination, present, spec_of
from meshtwin.spec import (
    CoreGrid,
    DataType,
    MemoryConfig,
    ProgramConfig,
    SubDeviceId,
    Tile,
    WormholeComputeKernelConfig,
)

_A, _B = Like(), Like((70, 40))


def _ideal(
    a: torch.Tensor, b: torch.Tensor, bias: Any = 0, transpose_a: bool = False, transpose_b: bool = False
) -> Any:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b) + bias


_GUESSES = (
    "a fused activation other than `RELU`, `SILU`, the fast `GELU` and, on the 16-bit register, the accurate one",
    "the default compute config, for a float32 result of other operands",
    "the default `in0_block_w`, for shards that overhang K",
    "the default `in0_block_w` with `core_grid`, for a sharded A or for matrices too large for one core",
    "small or transposed tiles",
    "an operand that is both sharded and transposed",
    "DRAM shards that are wider than an even share, or that skip banks",
)
_BIAS_GUESSES = (
    "a bias without a `program_config`, with a sharded A and a result in DRAM",
    "a bias with `core_grid`, unless all is interleaved in DRAM and B is one matrix",
    "a bias with more rows than the product",
    "a bias for one row of result, in `MatmulMultiCoreReuseProgramConfig`",
    "a bias with a transposed operand in the plain kernel, or in the matmul by DRAM bank",
)


@op(
    example(_A, _B),
    example(_A, Like((70,))),
    example(_A, _A, transpose_a=True),
    example(_A, _A, transpose_b=True),
    ideal=_ideal,
    verified="matmul, matmul_variants, galaxy_chip",
    error=0.005,
    any_tile=True,
    guesses=_GUESSES,
)
def matmul(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    global_cb: GlobalCb | None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    free_l1: int,
) -> Operand:
    """The matrix product a @ b on each device, written into `optional_output_tensor` if there is one.

    Args:
        input_tensor_a: [..., M, K], in tiles.
        input_tensor_b: [K, N], [K], or a batch [..., K, N], in tiles.
        transpose_a: Swap a's last two dims first.
        transpose_b: Swap b's last two dims first.
        memory_config: Where the result lies.
        dtype: The result's; by default a's.
        program_config: How the work is cut into blocks, which decides the order of the sums and the L1 that is needed.
            `explain_matmul` shows the default.
        activation: Applied to the product, such as "silu".
        compute_kernel_config: The fidelity of the products, and the width of the sums.
        core_grid: The cores for which to choose a program config.
        global_cb: With `gather_in0`, the weights are the next that `dram_prefetcher` sends through this buffer.

    Returns:
        [..., M, N].

    Example:
        >>> a = ttnn.from_torch(torch.ones(32, 64), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> product = ttnn.matmul(a, a, transpose_b=True)
        >>> product.shape, ttnn.to_torch(product)[0, 0].item()
        (Shape([32, 32]), 64.0)
    """
    return multiply("matmul", **locals())


@op(
    example(_A, _B, bias=Like((40,))),
    example(_A, _B, bias=Like((33, 1))),
    ideal=_ideal,
    verified="matmul, matmul_variants",
    error=0.005,
    any_tile=True,
    guesses=[*_GUESSES, *_BIAS_GUESSES],
)
def linear(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    bias: Operand | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    global_cb: GlobalCb | None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
    free_l1: int,
) -> Operand:
    """activation(a @ b + bias) on each device, written into `optional_output_tensor` if there is one.

    Args:
        input_tensor_a: [..., M, K], in tiles.
        input_tensor_b: The weights, [K, N], in tiles. Those of `torch.nn.Linear` are [N, K], and need `transpose_b`.
        bias: Added to the product, usually as one row of N.
        activation: Applied after the bias, such as "relu". The other arguments are those of `matmul`.

    Returns:
        [..., M, N].

    Example:
        >>> def ones(*shape):
        ...     return ttnn.ones(shape, ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
        >>> result = ttnn.linear(ones(32, 64), ones(64, 96), bias=ones(1, 96))
        >>> result.shape, ttnn.to_torch(result)[0, 0].item()
        (Shape([32, 96]), 65.0)
    """
    return multiply("linear", **locals())


def multiply(
    op: str,
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    optional_output_tensor: Operand | None,
    sub_device_id: SubDeviceId | None,
    free_l1: int,
    bias: Operand | None = None,
    **options: Any,
) -> Operand:
    """The rule of an op that is, or begins with, a `matmul` or a `linear`."""
    a, b, into = input_tensor_a, input_tensor_b, optional_output_tensor
    operands = present(a, b, bias)
    asked = request(
        a.spec, b.spec, spec_of(bias), destination(DESTINATION, into, a, common_devices(*operands)), **options
    )
    prefetch = None
    if isinstance(ring := asked.blocking, Ring):
        workers = a.mesh_spec.sub_devices[0 if sub_device_id is None else sub_device_id.id]
        ring = ring if op == "matmul" else replace(ring, untilize_out=False)  # as in TTNN, the others ignore it
        asked, global_cb = asked._replace(blocking=ring, sub_device=workers), options.get("global_cb")
        prefetch = global_cb and Prefetch(global_cb)
    plan = plan_matmul(asked, a.mesh_spec.machine, free_l1)
    multiplier, reads = Multiplier(asked, plan), operands if plan.fused_bias else operands[:2]
    multiplier.launch(builder := Builder.of(reads, plan.product))
    call = call_of(
        op,
        reads,
        [plan.product],
        builder.launches,
        [into if plan.product is plan.output else None],
        topologies=[propagate(a.topology, b.topology)],
        guesses=multiplier.guesses,
        facts=multiplier.facts,
        cost=MatmulCost(asked, plan),
        apart=[(into, each) for each in operands] if into else (),
        hazards=plan.blocking.hazards(plan.problem),
        buffers=buffers_of(plan),
        prefetch=prefetch,
    )
    return finish(plan, result_of(call), bias, into)
