"""Elementwise sums, products and activations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import torch

from meshtwin.backends.protocol import Activation, Arithmetic, Backend, BinaryPlan, Format, Packed, Rounding
from meshtwin.ops import arguments, dense
from meshtwin.ops.conversion import converted
from meshtwin.rules.activations import Function, function_of
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.placement import propagate
from meshtwin.runtime import results
from meshtwin.runtime.launch import run_op
from meshtwin.runtime.store import jobs
from meshtwin.runtime.tensor import Tensor, alongside, on_device
from meshtwin.spec import CoreRangeSet, DataType, GeluVariant, MemoryConfig, Shape, SubDeviceId
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.value import flag, instance, items


def add(
    input_tensor_a: Tensor | float,
    input_tensor_b: Tensor | float,
    *,
    fast_and_approximate_mode: bool = True,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    activations: Sequence[Any] = (),
    input_tensor_a_activations: Sequence[Any] = (),
    input_tensor_b_activations: Sequence[Any] = (),
    sub_core_grids: CoreRangeSet | None = None,
    sub_device_id: SubDeviceId | None = None,
) -> Tensor:
    """The matrix unit's sum, which rounds twice; without `fast_and_approximate_mode`, the vector unit's."""
    arguments.output_options(dtype, memory_config, sub_core_grids)
    functions = _functions(input_tensor_a_activations, input_tensor_b_activations, activations)
    operands = input_tensor_a, input_tensor_b
    return _binary(
        "add", operands, fast_and_approximate_mode, functions, dtype, memory_config, output_tensor, sub_device_id
    )


def mul(
    input_tensor_a: Tensor | float,
    input_tensor_b: Tensor | float,
    *,
    fast_and_approximate_mode: bool = False,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    activations: Sequence[Any] = (),
    input_tensor_a_activations: Sequence[Any] = (),
    input_tensor_b_activations: Sequence[Any] = (),
    sub_core_grids: CoreRangeSet | None = None,
    sub_device_id: SubDeviceId | None = None,
) -> Tensor:
    """The vector unit's product; with a block-float operand or `fast_and_approximate_mode`, the matrix unit's."""
    arguments.output_options(dtype, memory_config, sub_core_grids)
    functions = _functions(input_tensor_a_activations, input_tensor_b_activations, activations)
    operands = input_tensor_a, input_tensor_b
    return _binary(
        "mul", operands, fast_and_approximate_mode, functions, dtype, memory_config, output_tensor, sub_device_id
    )


def silu(
    input_tensor: Tensor,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    return activated("SILU", input_tensor, memory_config, output_tensor, sub_core_grids)


def relu(
    input_tensor: Tensor,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    return activated("RELU", input_tensor, memory_config, output_tensor, sub_core_grids)


def gelu(
    input_tensor: Tensor,
    *,
    variant: GeluVariant = GeluVariant.Accurate,
    fast_and_approximate_mode: bool = False,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """The true function rounded to bfloat16, or when approximate, the chip's table."""
    arguments.not_implemented(**{"GeluVariant.Tanh": instance("variant", variant, GeluVariant) is GeluVariant.Tanh})
    approximate = flag("fast_and_approximate_mode", fast_and_approximate_mode) or variant is GeluVariant.FastLut
    return activated(
        "GELU_APPROX" if approximate else "GELU", input_tensor, memory_config, output_tensor, sub_core_grids
    )


def activated(
    function: Function,
    x: Tensor,
    memory_config: MemoryConfig | None = None,
    into: Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    arguments.output_options(None, memory_config, sub_core_grids)
    destination = results.destination("output_tensor", into, on_device("input_tensor", x), x.devices)
    spec = elementwise_spec(x.spec, None, None, memory_config, destination)
    return converted(function.lower(), x, spec, Rounding.PACK, into, Activation[function])


def _functions(*lists: Sequence[Any]) -> tuple[Activation, ...]:
    functions = []
    for name, given in zip(
        ("input_tensor_a_activations", "input_tensor_b_activations", "activations"), lists, strict=True
    ):
        chosen = () if given is None or (isinstance(given, tuple) and not given) else items(name, given)
        if len(chosen) > 1:
            raise NotImplementedError(f"{len(chosen)} {name} are not implemented; give one, and apply the others apart")
        functions.append(Activation[function_of(name, chosen[0])] if chosen else Activation.NONE)
    return tuple(functions)


def _binary(
    op: str,
    operands: tuple[Tensor | float, Tensor | float],
    approximate: bool,
    functions: tuple[Activation, ...],
    dtype: DataType | None,
    memory_config: MemoryConfig | None,
    into: Tensor | None,
    sub_device_id: SubDeviceId | None,
) -> Tensor:
    named = dict(zip(("input_tensor_a", "input_tensor_b"), operands, strict=True))
    scalars = {
        name: arguments.number(name, each)
        for name, each in named.items()
        if not isinstance(each, Tensor) and isinstance(each, Real)
    }
    if len(scalars) == 2:
        raise TypeError(f"{op} of two numbers makes no tensor; pass a Tensor as one of the operands")
    tensors: list[Any] = [each for name, each in named.items() if name not in scalars]
    mesh = on_device("input_tensor_b" if "input_tensor_a" in scalars else "input_tensor_a", tensors[0])
    devices = tensors[0].devices if scalars else alongside("input_tensor_b", tensors[1], mesh, tensors[0].devices)
    mesh.sub_devices.check("sub_device_id", sub_device_id)
    destination = results.destination("output_tensor", into, mesh, devices)
    spec = elementwise_spec(tensors[0].spec, None if scalars else tensors[1].spec, dtype, memory_config, destination)
    approximate = flag("fast_and_approximate_mode", approximate)
    plan = _plan(op, tensors[0].dtype, tensors[-1].dtype, spec.dtype, approximate, functions)
    result = results.result(spec, mesh, propagate(*(each.labels for each in tensors)), devices, into)
    stores, shapes = tuple(each.buffer.store for each in tensors), [each.shape for each in tensors]
    target = result.buffer.store

    def work(backend: Backend) -> None:
        inputs = [
            _broadcast(backend, store.data, shape, spec.shape) for store, shape in zip(stores, shapes, strict=True)
        ]
        slots = [store.slots for store in stores]
        for name, value in scalars.items():
            position = list(named).index(name)
            inputs.insert(position, _constant(backend, value, inputs[0]))
            slots.insert(position, (0,) * len(slots[0]))
        work = jobs(devices, *slots)
        backend.binary(target.claim(backend, work.slots, work.size, stores), inputs[0], inputs[1], work.table, plan)

    run_op(op, work, tensors, result)
    return result


@lru_cache(maxsize=1024)
def _plan(
    op: str, a: DataType, b: DataType, out: DataType, approximate: bool, functions: tuple[Activation, ...]
) -> BinaryPlan:
    if not INTEGERS.isdisjoint((a, b, out)):
        raise NotImplementedError(f"{op} of {a} and {b} to {out} is not implemented; use float types")
    on_vector_unit = not approximate and a is b is DataType.BFLOAT16
    if op == "mul":
        narrow = Arithmetic.MUL_VECTOR if on_vector_unit else Arithmetic.MUL_MATRIX
        return BinaryPlan(Arithmetic.MUL_EXACT if DataType.FLOAT32 in (a, b, out) else narrow, *functions)
    if DataType.FLOAT32 in (a, b) or (on_vector_unit and out is DataType.FLOAT32):
        return BinaryPlan(Arithmetic.ADD_EXACT, *functions)
    narrow = Arithmetic.ADD_VECTOR if on_vector_unit else Arithmetic.ADD
    return BinaryPlan(Arithmetic.ADD_WIDE if out is DataType.FLOAT32 else narrow, *functions)


def _broadcast(backend: Backend, data: Packed, shape: Shape, wanted: Shape) -> Packed:
    """An operand with the result's panels and rows. One row is repeated without a copy."""
    *leading, width = (1,) * (max(len(wanted), 1) - len(shape)) + shape
    *wanted_leading, wanted_width = (1,) * (max(len(shape), 1) - len(wanted)) + wanted
    if width != wanted_width:
        repeated = dense.values(backend, data, (*leading, 1)).expand(len(data), *leading, wanted_width)
        data = dense.packed(backend, repeated, data.shape[-1])
    if leading == wanted_leading:
        return data
    slots, panels, _, segment = data.shape
    spread = data.reshape(slots, panels, *leading, segment).expand(slots, panels, *wanted_leading, segment)
    return spread.reshape(slots, panels, math.prod(wanted_leading), segment)


def _constant(backend: Backend, value: float, other: Packed) -> Packed:
    """One slot like those of `other`, in float32 if that is, and else in bfloat16."""
    format = Format.F32 if other.shape[-1] == Format.F32 else Format.BF16
    row = torch.tensor(value, dtype=torch.float64).float().to(backend.device).expand(1, 32)
    return dense.packed(backend, row, format).expand(1, *other.shape[1:3], format)
