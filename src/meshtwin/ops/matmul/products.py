"""What the ops that multiply matrices share: from their arguments to the back end's tuned kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from meshtwin.backends.formats import Format, Geometry, Packed, as_torch, format_of, stored_format
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import NONE, Backend, Indices, MatmulFormats, MatmulPlan
from meshtwin.backends.recorder import perform
from meshtwin.ops._define import arguments
from meshtwin.ops._define.programmed import converter
from meshtwin.ops.eltwise.activations import activated, activation_call
from meshtwin.ops.eltwise.binary import add
from meshtwin.ops.matmul.rules.buffers import overflow
from meshtwin.ops.matmul.rules.kinds import blocking_of
from meshtwin.ops.matmul.rules.plan import DESTINATION, Product
from meshtwin.ops.matmul.rules.request import Compute, Request
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import lower_activation
from meshtwin.programs.values import Value
from meshtwin.programs.words import chop, fit
from meshtwin.rules.activations import activation_of
from meshtwin.runtime.apply import apply
from meshtwin.runtime.calls import Buffers
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.store import Devices, Slots, jobs
from meshtwin.runtime.tensor import Tensor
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
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    global_cb: None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
) -> Request:
    """Checked arguments as values, which later changes to the caller's configs cannot reach."""
    arguments.output_options(dtype, memory_config)
    arguments.not_implemented(
        global_cb=global_cb, prefetcher_pipes=prefetcher_pipes, in0_column_offset=in0_column_offset
    )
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
    )


class Multiplier:
    """The tuned kernel's plan for a product, and the programs that bring operands into the form that it reads."""

    def __init__(self, asked: Request, product: Product) -> None:
        problem, blocking, shape, dtype = (
            product.problem,
            product.blocking,
            product.product.shape,
            product.product.dtype,
        )
        out, is_vector, fp32_dest = format_of(dtype), len(asked.b.shape) == 1, problem.fp32_dest
        self.guesses = list(product.guesses)
        a, self._read_a = format_of(asked.a.dtype), _as_stored
        w, self._read_w = stored_format(asked.b), _as_stored
        if asked.transpose_a:
            self._read_a = _repacked(asked.a, fp32_dest or blocking.transposes_first)
        if asked.transpose_b and blocking.transposes_first:
            self._read_w = _repacked(asked.b, fp32_dest=True)
        elif asked.transpose_b or is_vector:
            w = Format.BF16 if w.block_bits else w  # which holds the stored values exactly
            self._read_w = _transposed(asked.b, w, lambda x: x)
        self._exact = MatmulPlan(
            MatmulFormats(out, a, w, format_of(asked.bias.dtype) if asked.bias and product.fused_bias else None),
            k=product.k,
            block_tiles=blocking.in0_block_w,
            fidelity_phases=FIDELITY_PHASES[product.fidelity],
            fp32_dest=fp32_dest,
            l1_acc=problem.l1_acc(blocking),
            accumulator_bug=problem.machine.chip.accumulator_bug,
            a_batches=problem.a_batch if problem.b_batch > 1 else 1,
            w_batches=problem.b_batch,
            activation=fused_activation_program(
                blocking.activation, problem.machine.chip, fp32_dest, dtype, self.guesses
            ),
        )
        self._fast = replace(self._exact, fast=True)
        self._in_place: dict[str, MatmulPlan] = {}  # by numerics, for a kernel that reads `b` as it is stored
        if asked.transpose_b and not (blocking.transposes_first or is_vector):
            stored = replace(
                self._exact, formats=self._exact.formats._replace(w=stored_format(asked.b)), w_transposed=True
            )
            self._in_place = {"exact": stored, "fast": replace(stored, fast=True)}
        self._is_empty = not product.k or 0 in shape
        self._column = Geometry(1, math.prod(shape), out) if is_vector else None
        if is_vector:
            self._as_result = converter((*shape, 1), out, out, lambda x: pack(x.reshape(shape).padded(-1, 0), out))

    @property
    def plan(self) -> MatmulPlan:
        return self._fast if get_numerics() == "fast" else self._exact

    def weights(self, backend: Backend, b: Packed) -> Packed:
        return self._read_w(backend, b)

    def run(self, backend: Backend, out: Packed, table: Indices, a: Packed, b: Packed, bias: Packed = None) -> None:
        if self._is_empty:
            perform(backend, as_torch(out).zero_)
            return
        product = out if self._column is None else backend.empty(len(out), self._column)
        if self._in_place and backend.reads_transposed:
            w, plan = b, self._in_place[get_numerics()]
        else:
            w, plan = self._read_w(backend, b), self.plan
        backend.matmul(product, self._read_a(backend, a), w, bias, table, plan)
        if product is not out:
            self._as_result(backend, product, out)


def _as_stored(_: Backend, data: Packed, /) -> Packed:
    return data


def _transposed(spec: TensorSpec, target: Format, finish: Callable[[Value], Value]) -> Callable[..., Packed]:
    shape = (1, *spec.shape)
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return converter(shape, stored_format(spec), target, lambda x: finish(x.permute(order).padded(-1, 0)))


def _repacked(spec: TensorSpec, fp32_dest: bool) -> Callable[..., Packed]:
    """Transposed through the register, and stored again in its own format."""
    format = format_of(spec.dtype)
    return _transposed(
        spec, format, lambda x: pack(fit(chop(x, 8)) if format is Format.F32 and not fp32_dest else x, format)
    )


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
