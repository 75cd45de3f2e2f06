"""A call of matmul or linear, answered without data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from meshtwin.ops.matmul.products import request
from meshtwin.ops.matmul.rules.buffers import overflow
from meshtwin.ops.matmul.rules.kinds import config_of
from meshtwin.ops.matmul.rules.plan import DESTINATION, plan_matmul
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.rules.memory import bank_bytes
from meshtwin.runtime.settings import product_of
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    BufferType,
    DispatchCoreConfig,
    Machine,
    MathFidelity,
    MeshShape,
    ProgramConfig,
    Refusal,
    SubDeviceId,
)
from meshtwin.spec.public import TensorSpec, internal, public
from meshtwin.spec.value import instance, integer, optional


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
    dispatch_core_config: DispatchCoreConfig | None = None,
    sub_device_id: SubDeviceId | None = None,
    **options: Any,
) -> MatmulExplanation:
    """Answer a call of `linear` from specs alone, or refuse it as `linear` would.

    `mesh_shape` and `dispatch_core_config` choose the machine: by default that of a tensor among the arguments, or one
    chip. `free_l1` is the bytes per core below the lowest tensor: by default all of them.

    Example:
        >>> spec = ttnn.TensorSpec([1024, 1024], ttnn.bfloat16, ttnn.TILE_LAYOUT)
        >>> ttnn.explain_matmul(spec, spec).math_fidelity
        MathFidelity.HiFi2
    """
    optional("sub_device_id", sub_device_id, SubDeviceId)
    given = input_tensor_a, input_tensor_b, bias, optional_output_tensor
    asked, machine, free = posed(given, mesh_shape, free_l1, dispatch_core_config, options)
    plan = plan_matmul(asked, machine, free)
    if optional_output_tensor is None and plan.product.memory_config.buffer_type is BufferType.L1:
        needed = bank_bytes(plan.product, machine)
        if needed > free:
            raise Refusal(
                f"the output, {plan.product}, needs {needed:,} bytes of L1 on each core, of {free:,}; use DRAM"
            )
        free -= needed
    if plan.circular_bytes > free:
        raise overflow(plan.problem, plan.blocking, machine.chip.l1_reserved + free)
    return MatmulExplanation(public(plan.output), config_of(plan.blocking), plan.fidelity, plan.circular_bytes)


def posed(
    given: Sequence[TensorSpec | Tensor | None],
    mesh_shape: Sequence[int] | None,
    free_l1: int | None,
    dispatch_core_config: DispatchCoreConfig | None,
    options: dict[str, Any],
) -> tuple[Request, Machine, int]:
    """A call without data, its machine and its free L1. `given` has the operands, the bias and the destination."""
    names = "input_tensor_a", "input_tensor_b", "bias", DESTINATION
    a, b, row, into = (each.spec if isinstance(each, Tensor) else each for each in given)
    for index, (name, spec) in enumerate(zip(names, (a, b, row, into), strict=True)):
        (instance if index < 2 else optional)(name, spec, TensorSpec)
    specs: list[Any] = [each and internal(each) for each in (a, b, row, into)]
    mesh = next((each.mesh for each in given if isinstance(each, Tensor) and each.mesh is not None), None)
    if mesh is not None and mesh_shape is None and dispatch_core_config is None:
        machine = mesh.machine
    else:
        shape = (mesh.shape if mesh else (1, 1)) if mesh_shape is None else mesh_shape
        machine = product_of(MeshShape(shape)).opened(dispatch_core_config)
    usable = machine.chip.l1_usable
    free = usable if free_l1 is None else integer("free_l1", free_l1, high=usable)
    return request(*specs, **options), machine, free


def matmul_output_spec(
    input_tensor_a: TensorSpec | Tensor, input_tensor_b: TensorSpec | Tensor, **options: Any
) -> TensorSpec:
    """The spec of the result of `matmul` or `linear`, without data. It takes the arguments of `explain_matmul`."""
    return explain_matmul(input_tensor_a, input_tensor_b, **options).output_spec
