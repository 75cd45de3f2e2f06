"""minimal_matmul, with which Tenstorrent's Llama prefills, and its split form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan, every
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.slicing import split
from meshtwin.ops.matmul.products import fused_activation_program
from meshtwin.ops.matmul.rules import costs, minimal
from meshtwin.ops.matmul.rules.request import Compute, or_default
from meshtwin.programs.kernel import FIDELITY_PHASES
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, constant
from meshtwin.programs.words import chop8, cut
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand, present, spec_of
from meshtwin.spec import (
    CoreCoord,
    DataType,
    MemoryConfig,
    MinimalMatmulConfig,
    Refusal,
    TensorSpec,
    UnaryOpType,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.configs import unary
from meshtwin.spec.dtypes import TILE_SIZE, ceil_div, tiles

_SMALL_BLOCKS = MinimalMatmulConfig(K_block_size=2, compute_with_storage_grid_size=CoreCoord(2, 2))


def _ideal(a: torch.Tensor, b: torch.Tensor, bias_tensor: Any = 0) -> torch.Tensor:
    return a @ b + bias_tensor


@op(
    example(Like(dtype=DataType.BFLOAT16), Like((70, 40), dtype=DataType.BFLOAT8_B)),
    example(Like(), Like((70, 100)), bias_tensor=Like((100,)), config=_SMALL_BLOCKS),
    ideal=_ideal,
    verified="matmul_variants, matmul_gated",
    error=0.01,  # HiFi2 is the default even for float32
    within="experimental",
    guesses=["the fused activations that `matmul` warns for", "a `GELU` without a parameter"],
)
def minimal_matmul(
    input_tensor: Operand | Sequence[Operand],
    weight_tensor: Operand,
    *,
    bias_tensor: Operand | None = None,
    fused_activation: Activation | None = None,
    config: MinimalMatmulConfig | None = None,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    fuse_swiglu: bool = False,
) -> Call:
    """activation(a @ b + bias), by default in HiFi2 on the 32-bit register. The packer always adds up K's blocks,
    in an order that depends on the column, and a float32 result has only 11 bits. `fuse_swiglu` and a pair of inputs
    are not implemented."""
    arguments.not_implemented(fuse_swiglu=fuse_swiglu)
    a, b = one_input(input_tensor), weight_tensor
    operands = present(a, b, bias_tensor)
    options = fused_activation, config, memory_config, dtype, compute_kernel_config
    product = MinimalProduct(a.spec, b, bias_tensor, *options)
    builder = Builder.of(operands, product.result)
    multiplies = product.multiplies(builder)
    return call_of(
        "minimal_matmul",
        operands,
        [product.result],
        [*builder.launches, *multiplies],
        topologies=[propagate(a.topology, b.topology)],
        guesses=product.guesses,
        facts=product.facts,
        buffers=product.buffers,
        cost=product.cost,
    )


@op(
    example(Like(), Like((70, 192)), bias_tensor=Like((192,)), config=_SMALL_BLOCKS),
    ideal=lambda a, b, chunks=3, dim=-1, bias_tensor=0: _ideal(a, b, bias_tensor).chunk(chunks, dim),
    verified="matmul_composite",
    error=0.01,
    within="experimental",
    returns=list[Operand],
)
def minimal_matmul_split(
    input_tensor: Operand,
    weight_tensor: Operand,
    *,
    chunks: int = 3,
    dim: int = -1,
    bias_tensor: Operand | None = None,
    fused_activation: Activation | None = None,
    config: MinimalMatmulConfig | None = None,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    fuse_swiglu: bool = False,
) -> list[Operand]:
    """`minimal_matmul`'s columns, in `chunks` equal parts of whole tiles. Unlike TTNN, it also holds the whole product
    in memory for a moment."""
    width = (1, *weight_tensor.shape)[-1]
    if dim != -1:
        raise Refusal(f"dim is {dim}, but only the columns can be split; pass -1")
    if chunks < 1 or width % (chunks * TILE_SIZE):
        raise Refusal(f"chunks is {chunks}; choose a number that cuts {width} columns into equal runs of whole tiles")
    product = minimal_matmul(
        input_tensor,
        weight_tensor,
        bias_tensor=bias_tensor,
        fused_activation=fused_activation,
        config=config,
        memory_config=memory_config,
        dtype=dtype,
        compute_kernel_config=compute_kernel_config,
        fuse_swiglu=fuse_swiglu,
    )
    return split(product, width // chunks, -1)


def one_input(given: Operand | Sequence[Operand]) -> Operand:
    if not isinstance(given, Operand):
        raise NotImplementedError("a pair of tensors as input_tensor is not implemented; concat them first")
    return given


class MinimalProduct:
    """The checked arguments of `minimal_matmul`, or of a collective that is fused with it, and the kernel's plan.

    The last block too is added to the partial sums, which the matrix unit then reads back. That is what the tuned
    kernel does before a bias, so a product without one gets a row of zeros.
    """

    def __init__(
        self,
        a: TensorSpec,
        b: Operand,
        bias: Operand | None,
        activation: Activation | None,
        config: MinimalMatmulConfig | None,
        memory_config: MemoryConfig | None,
        dtype: DataType | None,
        compute_kernel_config: WormholeComputeKernelConfig | None,
    ) -> None:
        machine, specs = b.mesh_spec.machine, (a, b.spec, spec_of(bias))
        self.guesses: list[str] = []
        self.compute = compute = or_default(Compute.of(compute_kernel_config), minimal.DEFAULT_COMPUTE, self.guesses)
        self.result = result = minimal.output_spec(*specs, dtype, memory_config, machine)
        self.blocks = blocks = minimal.checked_blocks(config, compute, machine)
        sizes, fused = (
            minimal.circular_buffers(*specs, result, blocks, compute.fp32_dest),
            _activation(activation, self.guesses),
        )
        self.plan = MatmulPlan(
            MatmulFormats(format_of(result.dtype), format_of(a.dtype), b.format, bias.format if bias else Format.BF16),
            k=a.shape[-1],
            block_tiles=min(blocks.k, tiles(a.shape[-1])),
            fidelity_phases=FIDELITY_PHASES[compute.fidelity],
            fp32_dest=compute.fp32_dest,
            accumulator_bug=machine.chip.accumulator_bug,
            l1_acc=True,
            activation=fused_activation_program(fused, machine.chip, compute.fp32_dest, result.dtype, self.guesses),
        )
        self.facts = Facts(blocks.grid.x * blocks.grid.y, compute.fidelity, compute.fp32_dest, config=blocks)
        self.cost = partial(costs.minimal, blocks, (config.subblock_h, config.subblock_w) if config else (2, 2), fused)
        self._sizes, self._machine, self._has_bias = sizes, machine, bias is not None
        self.buffers = self.buffers_with({})

    def buffers_with(self, more: dict[str, int]) -> Buffers:
        """Of a kernel that also holds so many bytes of other things."""
        sizes = self._sizes | more
        return Buffers(sum(sizes.values()), partial(minimal.overflow, sizes, self.blocks, self._machine))

    def bias(self, builder: Builder) -> Stored:
        """The builder's third input, or zeros."""
        if self._has_bias:
            return builder.inputs[2]
        builder.run(Write(zeros := builder.scratch((1, self.result.shape[-1]), Format.BF16), constant(0)))
        return zeros

    def multiplies(
        self, builder: Builder, transposes: bool | None = None, into: Stored | None = None
    ) -> list[Multiply]:
        """One for the columns that take K first to last, and one for the others. By default, into the first result."""
        into = builder.results[0] if into is None else into
        plan = replace(self.plan, formats=self.plan.formats._replace(out=into.array.format))
        arrays = [ref(into), *(ref(self._unpacked(builder, x)) for x in (*builder.inputs[:2], self.bias(builder)))]
        order, launches = every(ceil_div(tiles(self.plan.k), self.plan.block_tiles)), []
        backwards = minimal.runs_backwards(self.result, self.blocks, transposes)
        for step in (1, -1):
            if len(panels := np.flatnonzero(np.equal(backwards, step < 0)).astype(np.int32)):
                launches.append(
                    Multiply(plan, arrays[0], arrays[1], arrays[2], arrays[3], order=order[::step], panels=panels)
                )
        return launches

    def _unpacked(self, builder: Builder, x: Stored) -> Stored:
        if x.array.format is not Format.F32 or self.compute.fp32_dest:
            return x
        builder.run(Write(chopped := builder.scratch(x.shape, Format.F32), unpacked(x, x.array.format, False)))
        return chopped


def unpacked(x: Value, format: Format, fp32_dest: bool) -> Value:
    """An operand, as this kernel reads it. Beside the 16-bit register, a float32 is chopped to a bfloat16."""
    if format is not Format.F32:
        return x
    return cut(x) if fp32_dest else chop8(x)


def _activation(given: Activation | None, guesses: list[str]) -> UnaryWithParam | None:
    """In TTNN's source, this kernel gets its activation in the way that a binary op does."""
    if given is None:
        return None
    if unary("fused_activation", given) == UnaryWithParam(UnaryOpType.GELU):
        guesses.append("GELU without a parameter, which is taken as the piecewise linear one; give it 0.0 or 1.0")
    return binary_activation_of("fused_activation", given)
