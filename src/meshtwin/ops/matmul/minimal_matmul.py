"""minimal_matmul, with which Tenstorrent's Llama prefills."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format, Geometry, format_of
from meshtwin.backends.protocol import Backend, MatmulFormats, MatmulPlan, Slices
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.matmul.products import fused_activation_program, product_jobs
from meshtwin.ops.matmul.rules import minimal
from meshtwin.ops.matmul.rules.request import Compute, or_default
from meshtwin.programs.kernel import FIDELITY_PHASES
from meshtwin.rules.activations import binary_activation_of
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Buffers, Call, Operand, Output, Work, common_devices, on_mesh, spec_of
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.store import Devices, Store
from meshtwin.spec import (
    CoreCoord,
    DataType,
    MemoryConfig,
    MinimalMatmulConfig,
    UnaryOpType,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.configs import unary
from meshtwin.spec.dtypes import ceil_div, tiles
from meshtwin.spec.value import flag

_SMALL_BLOCKS = MinimalMatmulConfig(K_block_size=2, compute_with_storage_grid_size=CoreCoord(2, 2))


def _ideal(a: torch.Tensor, b: torch.Tensor, bias_tensor: Any = 0) -> torch.Tensor:
    return a @ b + bias_tensor


@op(
    example(Like(dtype=DataType.BFLOAT16), Like((70, 40), dtype=DataType.BFLOAT8_B)),
    example(Like(), Like((70, 100)), bias_tensor=Like((100,)), config=_SMALL_BLOCKS),
    ideal=_ideal,
    verified="matmul_variants",
    error=0.01,  # HiFi2 is the default even for float32
    within="experimental",
)
def minimal_matmul(
    input_tensor: Operand,
    weight_tensor: Operand,
    *,
    bias_tensor: Operand | None = None,
    fused_activation: UnaryWithParam | None = None,
    config: MinimalMatmulConfig | None = None,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    fuse_swiglu: bool = False,
) -> Call:
    """activation(a @ b + bias), by default in HiFi2 on the 32-bit register. The packer always adds up K's blocks,
    in an order that depends on the column, and a float32 result has only 11 bits. `fuse_swiglu` and a pair of inputs
    are not implemented."""
    if isinstance(input_tensor, (list, tuple)) and len(input_tensor) == 2:
        raise NotImplementedError("a pair of tensors as input_tensor is not implemented; concat them first")
    arguments.not_implemented(fuse_swiglu=flag("fuse_swiglu", fuse_swiglu))
    arguments.output_options(dtype, memory_config)
    a, b = on_mesh("input_tensor", input_tensor), on_mesh("weight_tensor", weight_tensor)
    operands = [a, b, *([] if bias_tensor is None else [on_mesh("bias_tensor", bias_tensor)])]
    devices, machine, specs = common_devices(*operands), a.mesh_spec.machine, (a.spec, b.spec, spec_of(bias_tensor))
    guesses: list[str] = []
    compute = or_default(Compute.of(compute_kernel_config), minimal.DEFAULT_COMPUTE, guesses)
    result = minimal.output_spec(*specs, dtype, memory_config, machine)
    blocks = minimal.checked_blocks(config, compute, machine)
    sizes = minimal.circular_buffers(*specs, result, blocks, compute.fp32_dest)
    activation = _activation(fused_activation, guesses)
    plan = MatmulPlan(
        MatmulFormats(format_of(result.dtype), a.format, b.format, bias_tensor.format if bias_tensor else Format.BF16),
        k=a.shape[-1],
        block_tiles=min(blocks.k, tiles(a.shape[-1])),
        fidelity_phases=FIDELITY_PHASES[compute.fidelity],
        fp32_dest=compute.fp32_dest,
        accumulator_bug=machine.chip.accumulator_bug,
        l1_acc=True,
        activation=fused_activation_program(activation, machine.chip, compute.fp32_dest, result.dtype, guesses),
    )
    return Call(
        "minimal_matmul",
        operands,
        [Output(result, propagate(a.topology, b.topology))],
        devices,
        _work(plan, minimal.runs_backwards(result, blocks), devices),
        guesses,
        buffers=Buffers(sum(sizes.values()), partial(minimal.overflow, sizes, blocks, machine)),
        config=blocks,
    )


def _activation(given: UnaryWithParam | None, guesses: list[str]) -> UnaryWithParam | None:
    """In TTNN's source, this kernel gets its activation in the way that a binary op does."""
    if given is None:
        return None
    if unary("fused_activation", given) == UnaryWithParam(UnaryOpType.GELU):
        guesses.append("GELU without a parameter, which is taken as the piecewise linear one; give it 0.0 or 1.0")
    return binary_activation_of("fused_activation", given)


def _work(plan: MatmulPlan, backwards: Sequence[bool], devices: Devices) -> Work:
    """One call of the tuned kernel for the columns that take K first to last, and one for the others.

    The last block too is added to the partial sums, which the matrix unit then reads back. That is what the tuned
    kernel does before a bias, so a product without one gets a row of zeros.
    """
    plans, order = {"exact": plan, "fast": replace(plan, fast=True)}, range(ceil_div(tiles(plan.k), plan.block_tiles))
    directions = [
        (np.array(order[::step], np.int32), np.flatnonzero(np.equal(backwards, step < 0)).astype(np.int32))
        for step in (1, -1)
    ]

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, table = product_jobs(devices, *[each.slots for each in sources])
        out, (a, b, *bias) = targets[0].claim(backend, slots, len(table)), [each.data for each in sources]
        if not bias:
            bias, table = [backend.empty(1, Geometry(len(backwards), 1, Format.BF16))], np.maximum(table, 0)
            bias[0][...] = 0
        spans = np.tile(np.array([0, len(order)], np.int32), (len(table), 1))
        for blocks, panels in directions:
            if len(panels):
                slices = Slices(np.tile(blocks, (len(table), 1)), spans, None, panels)
                backend.matmul(out, a, b, bias[0], table, plans[get_numerics()], slices)

    return work
