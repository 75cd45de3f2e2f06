"""What the ops that multiply matrices share: from their arguments to the back end's tuned kernel."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from meshtwin.backends.formats import Format, Geometry, Packed, format_of
from meshtwin.backends.protocol import NONE, Backend, Indices, MatmulFormats, MatmulPlan
from meshtwin.ops import arguments
from meshtwin.ops.activations import activated, activation_call
from meshtwin.ops.binary import add
from meshtwin.ops.programmed import NO_FIDELITY, converter
from meshtwin.programs.kernel import PHASES, Kernel, pack
from meshtwin.programs.lowering import lower_activation
from meshtwin.rules.activations import activation_of
from meshtwin.rules.matmul.buffers import overflow
from meshtwin.rules.matmul.plan import Compute, Product, Request
from meshtwin.rules.matmul.problem import blocking_of
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Buffers
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.store import Devices, Slots, jobs
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    CoreGrid,
    DataType,
    MathFidelity,
    MemoryConfig,
    ProgramConfig,
    TensorSpec,
    UnaryOpType,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.value import flag, optional

# Recordings fix these on a matmul's 32-bit register, though not as ops on float32.
_VERIFIED_WIDE = UnaryWithParam(UnaryOpType.SILU), UnaryWithParam(UnaryOpType.GELU, True)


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
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
) -> Request:
    """Checked arguments as values, which later changes to the caller's configs cannot reach."""
    arguments.output_options(dtype, memory_config)
    compute = optional("compute_kernel_config", compute_kernel_config, WormholeComputeKernelConfig)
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
        None if compute is None else Compute(compute.math_fidelity, compute.fp32_dest_acc_en, compute.packer_l1_acc),
        optional("core_grid", core_grid, CoreGrid),
        destination,
    )


class Multiplier:
    """The tuned kernel's plan for a product, and the programs that bring operands into the form that it reads."""

    def __init__(self, asked: Request, product: Product) -> None:
        problem, activation, shape = product.problem, product.blocking.activation, product.product.shape
        t, out = Kernel(problem.machine.chip, problem.wide_register), format_of(dtype := product.product.dtype)
        is_vector = len(asked.b.shape) == 1
        a, self._read_a = _reader(asked.a, asked.transpose_a)
        w, self._read_w = _reader(asked.b, asked.transpose_b or is_vector)
        self._exact = MatmulPlan(
            MatmulFormats(out, a, w, format_of(asked.bias.dtype) if asked.bias and product.fused_bias else None),
            k=product.k,
            block_tiles=product.blocking.in0_block_w,
            phases=PHASES[product.fidelity],
            wide=problem.wide_register,
            packer_l1_acc=problem.packer_l1_acc,
            a_batches=problem.a_batch if problem.b_batch > 1 else 1,
            w_batches=problem.b_batch,
            activation=None
            if activation is None
            else lower_activation(partial(activated, t, [activation], dtype=dtype)),
        )
        self._fast = replace(self._exact, fast=True)
        self._is_empty = not product.k or 0 in shape
        self._column = Geometry(1, math.prod(shape), out) if is_vector else None
        if is_vector:
            self._as_result = converter((*shape, 1), out, out, lambda x: pack(x.reshape(shape).padded(-1, 0), out))
        self.guesses = [] if activation in _VERIFIED_WIDE else t.guesses
        if asked.compute is not None and asked.compute.fidelity is MathFidelity.Invalid:
            self.guesses.append(NO_FIDELITY)

    @property
    def plan(self) -> MatmulPlan:
        return self._fast if get_numerics() == "fast" else self._exact

    def weights(self, backend: Backend, b: Packed) -> Packed:
        return self._read_w(backend, b)

    def run(self, backend: Backend, out: Packed, table: Indices, a: Packed, b: Packed, bias: Packed = None) -> None:
        if self._is_empty:
            out[...] = 0
            return
        product = out if self._column is None else backend.empty(len(out), self._column)
        backend.matmul(product, self._read_a(backend, a), self._read_w(backend, b), bias, table, self.plan)
        if product is not out:
            self._as_result(backend, product, out)


def _reader(spec: TensorSpec, transposed: bool) -> tuple[Format, Any]:
    """The format that the kernel gets, and what makes that array. Transposing keeps the stored values exactly."""
    stored, shape = format_of(spec.dtype), (1, *spec.shape)
    if not transposed:
        return stored, lambda _, data: data
    exact, order = (
        Format.BF16 if stored.block_bits else stored,
        [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2],
    )
    return exact, converter(shape, stored, exact, lambda x: x.permute(order).padded(-1, 0))


def buffers_of(product: Product) -> Buffers:
    return Buffers(product.circular_bytes, partial(overflow, product.problem, product.blocking))


def finish(plan: Product, product: Tensor, bias: Tensor | None, into: Tensor | None) -> Tensor:
    """The ops that TTNN runs after the kernel. With a destination they work in place."""
    if bias is not None and not plan.fused_bias:
        product = add(product, bias, output_tensor=into)
    return (
        product if plan.later_activation is None else apply(activation_call, (product, plan.later_activation, into), {})
    )


@lru_cache(maxsize=4096)
def product_jobs(devices: Devices, *operands: Slots) -> tuple[Slots, Indices]:
    """The result's slots, and the slots of out, a, w and bias for each distinct product."""
    work = jobs(devices, *operands)
    table = np.full((work.size, 4), NONE, dtype=np.int32)
    table[:, 0], table[:, 1 : 1 + len(operands)] = range(work.size), work.table
    return work.slots, table
