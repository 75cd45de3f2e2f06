"""What the ops that multiply matrices share: from their arguments to the back end's tuned kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from meshtwin.backends.formats import Format, format_of, stored_format
from meshtwin.backends.program import Affine, Program
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan, every
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.eltwise.activations import activated, activation_call
from meshtwin.ops.eltwise.binary import add
from meshtwin.ops.matmul.rules.buffers import overflow
from meshtwin.ops.matmul.rules.kinds import blocking_of
from meshtwin.ops.matmul.rules.plan import DESTINATION, Product
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.ops.matmul.rules.request import Compute, Request
from meshtwin.ops.matmul.rules.ring import Column, Ring
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write, lower_activation
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.values import Stored, Value, constant
from meshtwin.programs.words import chop, fit
from meshtwin.rules.activations import Activation, activation_of
from meshtwin.runtime.calls import Buffers, result_of
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import GlobalCb, Operand
from meshtwin.spec import (
    Chip,
    CoreGrid,
    DataType,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    TensorSpec,
    Tile,
    Topic,
    UnaryOpType,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.value import flag, optional

# The activations that recordings fix in a matmul: on either register, and on the 16-bit one.
_VERIFIED = UnaryWithParam(UnaryOpType.RELU), UnaryWithParam(UnaryOpType.SILU), UnaryWithParam(UnaryOpType.GELU, True)
_VERIFIED_NARROW = UnaryWithParam(UnaryOpType.GELU), UnaryWithParam(UnaryOpType.GELU, False)


def request(
    a: Any,
    b: Any,
    bias: TensorSpec | None,
    destination: TensorSpec | None,
    /,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: Activation | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    global_cb: GlobalCb | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
) -> Request:
    """Checked arguments as values, which later changes to the caller's configs cannot reach."""
    arguments.output_options(dtype, memory_config)
    arguments.not_implemented(prefetcher_pipes=prefetcher_pipes, in0_column_offset=in0_column_offset)
    if optional("output_tile", output_tile, Tile) is not None and destination is not None:
        raise Refusal(f"output_tile is {output_tile}, but {DESTINATION} sets the tile; leave out output_tile")
    return Request(
        a,
        b,
        bias,
        flag("transpose_a", transpose_a),
        flag("transpose_b", transpose_b),
        memory_config,
        dtype,
        None if program_config is None else blocking_of(program_config),
        None if activation is None else activation_of("activation", activation),
        Compute.of(compute_kernel_config),
        optional("core_grid", core_grid, CoreGrid),
        destination,
        output_tile,
        None if global_cb is None else global_cb.layout,
    )


class Multiplier:
    """The tuned kernel's plan for a product, and the launches that bring operands into the form that it reads."""

    def __init__(self, asked: Request, product: Product) -> None:
        problem, blocking, dtype = product.problem, product.blocking, product.product.dtype
        self._asked, self._product, self.guesses = asked, product, list(product.guesses)
        out, a, w, fp32_dest = format_of(dtype), format_of(asked.a.dtype), stored_format(asked.b), problem.fp32_dest
        self._turns_exactly = len(asked.b.shape) == 1 or (asked.transpose_b and not blocking.transposes_first)
        w = Format.BF16 if w.block_bits and self._turns_exactly else w  # which holds the stored values exactly
        self.facts = Facts(product.cores, product.fidelity, fp32_dest, config=blocking)
        self.plan = MatmulPlan(
            MatmulFormats(out, a, w, format_of(asked.bias.dtype) if asked.bias and product.fused_bias else None),
            k=product.k,
            block_tiles=blocking.block_tiles(problem),
            fidelity_phases=FIDELITY_PHASES[product.fidelity],
            fp32_dest=fp32_dest,
            l1_acc=problem.l1_acc(blocking) and blocking.spills,
            spills=blocking.spills,
            accumulator_bug=problem.machine.chip.accumulator_bug,
            a_batches=problem.a_batch if problem.b_batch > 1 else 1,
            w_batches=problem.b_batch,
            activation=fused_activation_program(
                blocking.activation, problem.machine.chip, fp32_dest, dtype, self.guesses
            ),
        )

    def weights(self, builder: Builder, b: Stored) -> Stored:
        """With K down their rows."""
        if isinstance(ring := self._product.blocking, Ring):
            return _as_read(builder, b, ring.columns(self._product.problem))
        if self._turns_exactly:
            return _transposed(builder, b, self.plan.formats.w, lambda x: x)
        return _repacked(builder, b, format_of(self._asked.b.dtype), fp32_dest=True) if self._asked.transpose_b else b

    def launch(self, builder: Builder) -> None:
        """The product of the builder's inputs."""
        asked, plan, (a, b, *bias), (result,) = self._asked, self.plan, builder.inputs, builder.results
        if not self._product.k or 0 in result.shape:
            builder.run(Write(result, constant(0)))
            return
        if isinstance(ring := self._product.blocking, Ring):
            builder.launches.append(_round_the_ring(builder, plan, ring, self._product.problem))
            return
        if asked.transpose_a:
            a = _repacked(builder, a, plan.formats.a, plan.fp32_dest or self._product.blocking.transposes_first)
        is_vector, first = len(asked.b.shape) == 1, len(builder.launches)
        out = builder.scratch((math.prod(result.shape), 1), plan.formats.out) if is_vector else result
        product = Multiply(plan, ref(out), ref(a), ref(self.weights(builder, b)), ref(bias[0]) if bias else None)
        builder.launches.append(product)
        if is_vector:
            builder.run(Write(result, pack(out.reshape(result.shape).padded(-1, 0), plan.formats.out)))
        elif self._turns_exactly:
            in_place = replace(plan, formats=plan.formats._replace(w=b.array.format), w_transposed=True)
            builder.launches[first:] = [replace(product, plan=in_place, w=ref(b), otherwise=builder.launches[first:])]


def _round_the_ring(builder: Builder, plan: MatmulPlan, ring: Ring, problem: Problem) -> Multiply:
    (a, w), (result,), columns = builder.inputs, builder.results, ring.columns(problem)
    w, turns = _as_read(builder, w, columns), np.array([each.turn for each in columns], np.int32)
    return Multiply(plan, ref(result), ref(a), ref(w), order=every(ring.block_count(problem)), turns=turns)


def _as_read(builder: Builder, w: Stored, columns: Sequence[Column]) -> Stored:
    """A ring's weights are copied only where the cores read other slices than they store, which is a hazard."""
    if all(each.source == at for at, each in enumerate(columns)):
        return w
    read = builder.scratch(w.shape, w.array.format)
    sources = (constant(0) if x.source is None else w.panel(Affine(x.source)) for x in columns)
    builder.run(*(Write(read.panel(Affine(at)), source) for at, source in enumerate(sources)))
    return read


def _transposed(builder: Builder, x: Stored, format: Format, finish: Callable[[Value], Value]) -> Stored:
    value = finish(with_dim_at(x.reshape((1, *x.shape)), -1, -2).padded(-1, 0))
    builder.run(Write(turned := builder.scratch(value.shape, format), value))
    return turned


def _repacked(builder: Builder, x: Stored, format: Format, fp32_dest: bool) -> Stored:
    """Transposed through the register, and stored again in its own format."""
    is_chopped = format is Format.F32 and not fp32_dest
    return _transposed(builder, x, format, lambda value: pack(fit(chop(value, 8)) if is_chopped else value, format))


def fused_activation_program(
    activation: UnaryWithParam | None, chip: Chip, fp32_dest: bool, dtype: DataType, guesses: list[str]
) -> Program | None:
    """What the tuned kernel does to the register before it packs it to `dtype`."""
    if activation is None:
        return None
    if activation not in _VERIFIED and (fp32_dest or activation not in _VERIFIED_NARROW):
        guesses.append(f"{activation} as a fused activation{' with fp32_dest_acc_en' * fp32_dest}")
    guesses += chip.guesses(Topic.FUSED_ACTIVATIONS)
    return lower_activation(partial(activated, Kernel(chip, fp32_dest), [activation], dtype=dtype), chip)


def buffers_of(product: Product) -> Buffers:
    return Buffers(product.circular_bytes, partial(overflow, product.problem, product.blocking))


def finish(plan: Product, product: Operand, bias: Operand | None, into: Operand | None) -> Operand:
    """The ops that TTNN runs after the kernel. With a destination they work in place."""
    if bias is not None and not plan.fused_bias:
        product = add(product, bias, output_tensor=into)
    return (
        product if plan.later_activation is None else result_of(activation_call(product, plan.later_activation, into))
    )
