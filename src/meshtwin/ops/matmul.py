"""matmul and linear, and the same call answered without data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops import arguments
from meshtwin.ops.declaration import Like, example, op
from meshtwin.ops.products import Multiplier, buffers_of, finish, product_jobs, request
from meshtwin.rules.matmul.buffers import overflow
from meshtwin.rules.matmul.plan import DESTINATION, plan_matmul
from meshtwin.rules.matmul.problem import config_of
from meshtwin.rules.memory import bank_bytes
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh, spec_of, tensor_of
from meshtwin.runtime.store import Store
from meshtwin.runtime.subdevices import check_id
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    BufferType,
    CoreGrid,
    DataType,
    MathFidelity,
    MemoryConfig,
    MeshShape,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    TensorSpec,
    Tile,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.machines import machine_for
from meshtwin.spec.value import instance, integer, optional

_A, _B = Like(), Like((70, 40))


def _ideal(
    a: torch.Tensor, b: torch.Tensor, bias: Any = 0, transpose_a: bool = False, transpose_b: bool = False
) -> Any:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b) + bias


@op(
    example(_A, _B),
    example(_A, Like((70,))),
    example(_A, _A, transpose_a=True),
    example(_A, _A, transpose_b=True),
    ideal=_ideal,
    verified="matmul",
    error=0.005,
    sees_l1=True,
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
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    global_cb: None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    free_l1: int,
) -> Call:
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
    return _multiply(
        "matmul", input_tensor_a, input_tensor_b, None, options, optional_output_tensor, sub_device_id, free_l1
    )


@op(
    example(_A, _B, bias=Like((40,))),
    example(_A, _B, bias=Like((33, 1))),
    ideal=_ideal,
    verified="matmul",
    error=0.005,
    sees_l1=True,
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
    activation: str | UnaryWithParam | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    global_cb: None = None,
    sub_device_id: SubDeviceId | None = None,
    prefetcher_pipes: Sequence[Any] = (),
    in0_column_offset: None = None,
    free_l1: int,
) -> Call:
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
    return _multiply(
        "linear", input_tensor_a, input_tensor_b, bias, options, optional_output_tensor, sub_device_id, free_l1
    )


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
    usable = machine.chip.l1_usable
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
        raise overflow(plan.problem, plan.blocking, machine.chip.l1_reserved + free)
    return MatmulExplanation(plan.output, config_of(plan.blocking), plan.fidelity, plan.circular_bytes)


def matmul_output_spec(
    input_tensor_a: TensorSpec | Tensor, input_tensor_b: TensorSpec | Tensor, **options: Any
) -> TensorSpec:
    """The spec of the result of `matmul` or `linear`, without data. It takes the arguments of `explain_matmul`."""
    return explain_matmul(input_tensor_a, input_tensor_b, **options).output_spec


def _multiply(
    op: str,
    a: Operand,
    b: Operand,
    bias: Operand | None,
    options: tuple[Any, ...],
    into: Operand | None,
    sub_device_id: SubDeviceId | None,
    free_l1: int,
) -> Call:
    operands = [
        on_mesh("input_tensor_a", a),
        on_mesh("input_tensor_b", b),
        *([] if bias is None else [on_mesh("bias", bias)]),
    ]
    devices = common_devices(*operands)
    check_id("sub_device_id", sub_device_id, a.site.sub_devices)
    asked = request(a.spec, b.spec, spec_of(bias), destination(DESTINATION, into, a, devices), *options)
    plan = plan_matmul(asked, a.site.machine, free_l1)
    multiplier = Multiplier(asked, plan)

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, table = product_jobs(devices, *[each.slots for each in sources])
        multiplier.run(backend, targets[0].claim(backend, slots, len(table)), table, *[each.data for each in sources])

    return Call(
        op,
        operands if plan.fused_bias else operands[:2],
        [Output(plan.product, propagate(a.labels, b.labels), into if plan.product is plan.output else None)],
        devices,
        work,
        multiplier.guesses,
        apart=[(into, each) for each in operands] if into else (),
        buffers=buffers_of(plan),
        then=lambda tensors, results: finish(plan, results[0], tensor_of(bias, tensors), tensor_of(into, tensors)),
        config=plan.blocking,
    )
