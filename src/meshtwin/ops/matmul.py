"""matmul and linear, and the same call answered without data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from meshtwin.backends.protocol import NONE, Activation, Backend, Format, Indices, MatmulPlan, Packed
from meshtwin.ops import arguments, dense
from meshtwin.ops.eltwise import activated, add
from meshtwin.rules.activations import function_of
from meshtwin.rules.matmul.buffers import overflow
from meshtwin.rules.matmul.plan import DESTINATION, Compute, Plan, Request, plan_matmul
from meshtwin.rules.matmul.problem import blocking_of, config_of
from meshtwin.rules.memory import bank_bytes
from meshtwin.rules.placement import propagate
from meshtwin.runtime import results
from meshtwin.runtime.launch import launch
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.settings import get_numerics
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import Devices, Slots, jobs
from meshtwin.runtime.tensor import Tensor, alongside, on_device
from meshtwin.spec import (
    BufferType,
    CoreGrid,
    DataType,
    MathFidelity,
    MemoryConfig,
    MeshShape,
    ProgramConfig,
    Refusal,
    Shape,
    SubDeviceId,
    TensorSpec,
    Tile,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.machines import machine_for
from meshtwin.spec.value import flag, instance, integer, optional

_PHASES = {MathFidelity.LoFi: 1, MathFidelity.HiFi2: 2, MathFidelity.HiFi3: 3, MathFidelity.HiFi4: 4}


def matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Tensor | None = None,
    global_cb: None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
) -> Tensor:
    """a @ b on each device, written into `optional_output_tensor` if there is one."""
    arguments.not_implemented(global_cb=global_cb, prefetcher_pipes=prefetcher_pipes)
    optional("output_tile", output_tile, Tile)
    options = (
        transpose_a,
        transpose_b,
        memory_config,
        dtype,
        program_config,
        activation,
        compute_kernel_config,
        core_grid,
    )
    return _multiply("matmul", input_tensor_a, input_tensor_b, None, options, optional_output_tensor, sub_device_id)


def linear(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    *,
    bias: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    program_config: ProgramConfig | None = None,
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Tensor | None = None,
    global_cb: None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
) -> Tensor:
    """activation(a @ b + bias) on each device, written into `optional_output_tensor` if there is one."""
    arguments.not_implemented(
        global_cb=global_cb, prefetcher_pipes=prefetcher_pipes, in0_column_offset=in0_column_offset
    )
    optional("output_tile", output_tile, Tile)
    options = (
        transpose_a,
        transpose_b,
        memory_config,
        dtype,
        program_config,
        activation,
        compute_kernel_config,
        core_grid,
    )
    return _multiply("linear", input_tensor_a, input_tensor_b, bias, options, optional_output_tensor, sub_device_id)


class MatmulExplanation(NamedTuple):
    """What a call would do. `program_config` is None for TTNN's plain kernel."""

    output_spec: TensorSpec
    program_config: ProgramConfig | None
    math_fidelity: MathFidelity
    circular_buffer_bytes: int


def explain_matmul(
    input_tensor_a: TensorSpec | Tensor,
    input_tensor_b: TensorSpec | Tensor,
    *,
    bias: TensorSpec | Tensor | None = None,
    optional_output_tensor: TensorSpec | Tensor | None = None,
    mesh_shape: Sequence[int] | None = None,
    free_l1: int | None = None,
    output_tile: Tile | None = None,
    sub_device_id: SubDeviceId | None = None,
    global_cb: None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
    **options: Any,
) -> MatmulExplanation:
    """Answer a call of `linear` from specs alone, or refuse it as `linear` would.

    `mesh_shape` chooses the machine: by default that of `input_tensor_a`, or one chip. `free_l1` is the bytes per core
    below the lowest tensor: by default all of them.
    """
    arguments.not_implemented(
        global_cb=global_cb, prefetcher_pipes=prefetcher_pipes, in0_column_offset=in0_column_offset
    )
    optional("output_tile", output_tile, Tile)
    optional("sub_device_id", sub_device_id, SubDeviceId)
    given = input_tensor_a, input_tensor_b, bias, optional_output_tensor
    names = "input_tensor_a", "input_tensor_b", "bias", DESTINATION
    a, b, row, into = (each.spec if isinstance(each, Tensor) else each for each in given)
    for index, (name, spec) in enumerate(zip(names, (a, b, row, into), strict=True)):
        (instance if index < 2 else optional)(name, spec, TensorSpec)
    mesh = input_tensor_a.device() if isinstance(input_tensor_a, Tensor) and mesh_shape is None else None
    machine = mesh.machine if mesh else machine_for(MeshShape((1, 1) if mesh_shape is None else mesh_shape).mesh_size())
    usable = machine.l1_size - machine.l1_reserved
    free = usable if free_l1 is None else integer("free_l1", free_l1, high=usable)
    plan = plan_matmul(request(a, b, row, into, **options), machine, free)
    if into is None and plan.product.memory_config.buffer_type is BufferType.L1:
        needed = bank_bytes(plan.product, machine)
        if needed > free:
            raise Refusal(
                f"the output, {plan.product}, needs {needed:,} bytes of L1 on each core, of {free:,}; use DRAM"
            )
        free -= needed
    if plan.circular_bytes > free:
        raise overflow(plan.problem, plan.blocking, machine.l1_reserved + free)
    return MatmulExplanation(plan.output, config_of(plan.blocking), plan.fidelity, plan.circular_bytes)


def matmul_output_spec(
    input_tensor_a: TensorSpec | Tensor, input_tensor_b: TensorSpec | Tensor, **options: Any
) -> TensorSpec:
    """The spec of the result of `matmul` or `linear`, without data. It takes the arguments of `explain_matmul`."""
    return explain_matmul(input_tensor_a, input_tensor_b, **options).output_spec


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
    if compute is not None and compute.math_fidelity is MathFidelity.Invalid:
        warn("compute_kernel_config has no math_fidelity, so the default is used, which hardware may not do; set one")
    return Request(
        a,
        b,
        bias,
        flag("transpose_a", transpose_a),
        flag("transpose_b", transpose_b),
        memory_config,
        dtype,
        None if program_config is None else blocking_of(program_config),
        None if activation is None else function_of("activation", activation),
        None if compute is None else Compute(compute.math_fidelity, compute.fp32_dest_acc_en, compute.packer_l1_acc),
        optional("core_grid", core_grid, CoreGrid),
        destination,
    )


def _multiply(
    op: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    options: tuple[Any, ...],
    into: Tensor | None,
    sub_device_id: SubDeviceId | None,
) -> Tensor:
    mesh = on_device("input_tensor_a", a)
    devices = alongside("input_tensor_b", b, mesh, a.devices)
    if bias is not None:
        devices = alongside("bias", bias, mesh, devices)
    mesh.sub_devices.check("sub_device_id", sub_device_id)
    destination = results.destination(DESTINATION, into, mesh, devices)
    for name, operand in (("input_tensor_a", a), ("input_tensor_b", b), ("bias", bias)):
        if into is not None and operand is not None and operand.buffer is into.buffer:
            raise Refusal(
                f"{DESTINATION} is also {name}, which would be overwritten while it is still being read: "
                "expected a buffer of its own, got the input's. Allocate another"
            )
    call = request(a.spec, b.spec, None if bias is None else bias.spec, destination, *options)
    plan = plan_matmul(call, mesh.machine, mesh.l1.lowest() - mesh.l1.base)
    operands = [a, b, bias] if bias is not None and plan.fused_bias else [a, b]
    labels = propagate(a.labels, b.labels)
    fits = into is not None and plan.product is plan.output
    product = None if fits else results.allocate(plan.product, mesh, labels, devices)
    check_buffers(mesh, plan, product)
    product = product or results.result(plan.product, mesh, labels, devices, into)
    stores, target = [each.buffer.store for each in operands], product.buffer.store

    def work(backend: Backend) -> None:
        slots, table = product_jobs(devices, *(store.slots for store in stores))
        out = target.claim(backend, slots, len(table))
        if not plan.k or 0 in plan.product.shape:
            out.zero_()
            return
        left = transposed(backend, stores[0].data, call.a.shape) if call.transpose_a else stores[0].data
        vector = len(call.b.shape) == 1
        right = transposed(backend, stores[1].data, call.b.shape) if call.transpose_b or vector else stores[1].data
        columns = backend.empty(len(out), 1, math.prod(plan.product.shape), Format(out.shape[-1])) if vector else out
        backend.matmul(columns, left, right, stores[2].data if plan.fused_bias else None, table, arithmetic(plan))
        if vector:
            dense.fill(backend, out, dense.values(backend, columns, (columns.shape[2], 1)))

    launch(op, mesh, work, operands, (product,), config=plan.blocking, circular_bytes=plan.circular_bytes)
    return finish(plan, product, bias, into)


def check_buffers(mesh: MeshDevice, plan: Plan, *fresh: Tensor | None) -> None:
    """Refuse circular buffers that reach a tensor, and then free the op's own, which the traceback would keep."""
    lowest = mesh.l1.lowest()
    if mesh.l1.base + plan.circular_bytes > lowest:
        for each in fresh:
            if each is not None:
                each.deallocate(force=True)
        raise overflow(plan.problem, plan.blocking, lowest)


def finish(plan: Plan, product: Tensor, bias: Tensor | None, into: Tensor | None) -> Tensor:
    """The ops that TTNN runs after the kernel. With a destination they work in place."""
    if bias is not None and not plan.fused_bias:
        product = add(product, bias, output_tensor=into)
    return product if plan.later_activation is None else activated(plan.later_activation, product, None, into)


def arithmetic(plan: Plan) -> MatmulPlan:
    return _arithmetic(plan, get_numerics())


@lru_cache(maxsize=4096)
def _arithmetic(plan: Plan, numerics: str) -> MatmulPlan:
    problem, blocking = plan.problem, plan.blocking
    return MatmulPlan(
        k=plan.k,
        block_tiles=blocking.in0_block_w,
        phases=_PHASES[plan.fidelity],
        wide=problem.wide_register,
        packer_l1_acc=problem.packer_l1_acc,
        a_batches=problem.a_batch if problem.b_batch > 1 else 1,
        w_batches=problem.b_batch,
        activation=Activation[blocking.activation or "NONE"],
        fast=numerics == "fast",
    )


@lru_cache(maxsize=4096)
def product_jobs(devices: Devices, *operands: Slots) -> tuple[Slots, Indices]:
    """The result's slots, and the slots of out, a, w and bias for each distinct product."""
    work = jobs(devices, *operands)
    table = np.full((work.size, 4), NONE, dtype=np.int32)
    table[:, 0], table[:, 1 : 1 + len(operands)] = range(work.size), work.table
    return work.slots, table


def transposed(backend: Backend, data: Packed, shape: Shape) -> Packed:
    """The stored values exactly, with each matrix transposed. A vector becomes a column."""
    values = dense.values(backend, data, (1, *shape))
    return dense.packed(backend, values.mT, Format.F32 if data.shape[-1] == Format.F32 else Format.BF16)
