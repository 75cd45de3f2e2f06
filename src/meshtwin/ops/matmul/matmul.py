"""matmul and linear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.matmul.products import Multiplier, buffers_of, finish, product_jobs, request
from meshtwin.ops.matmul.rules.plan import DESTINATION, plan_matmul
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh, spec_of, tensor_of
from meshtwin.runtime.prepared import any_tile
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Store
from meshtwin.runtime.subdevices import check_id
from meshtwin.spec import (
    CoreGrid,
    DataType,
    MemoryConfig,
    ProgramConfig,
    SubDeviceId,
    Tile,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)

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
    verified="matmul, matmul_variants",
    error=0.005,
    sees_l1=True,
)
@any_tile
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
    return _multiply("matmul", **locals())


@op(
    example(_A, _B, bias=Like((40,))),
    example(_A, _B, bias=Like((33, 1))),
    ideal=_ideal,
    verified="matmul, matmul_variants",
    error=0.005,
    sees_l1=True,
)
@any_tile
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
    return _multiply("linear", **locals())


def _multiply(
    op: str,
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    optional_output_tensor: Operand | None,
    sub_device_id: SubDeviceId | None,
    free_l1: int,
    bias: Operand | None = None,
    **options: Any,
) -> Call:
    a, b = on_mesh("input_tensor_a", input_tensor_a), on_mesh("input_tensor_b", input_tensor_b)
    operands, into = [a, b, *([] if bias is None else [on_mesh("bias", bias)])], optional_output_tensor
    devices = common_devices(*operands)
    check_id("sub_device_id", sub_device_id, a.mesh_spec.sub_devices)
    asked = request(a.spec, b.spec, spec_of(bias), destination(DESTINATION, into, a, devices), **options)
    plan = plan_matmul(asked, a.mesh_spec.machine, free_l1)
    multiplier = Multiplier(asked, plan)

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, table = product_jobs(devices, *[each.slots for each in sources])
        multiplier.run(backend, targets[0].claim(backend, slots, len(table)), table, *[each.data for each in sources])

    return Call(
        op,
        operands if plan.fused_bias else operands[:2],
        [Output(plan.product, propagate(a.topology, b.topology), into if plan.product is plan.output else None)],
        devices,
        work,
        multiplier.guesses,
        apart=[(into, each) for each in operands] if into else (),
        buffers=buffers_of(plan),
        then=lambda tensors, results: finish(plan, results[0], tensor_of(bias, tensors), tensor_of(into, tensors)),
        config=plan.blocking,
    )
