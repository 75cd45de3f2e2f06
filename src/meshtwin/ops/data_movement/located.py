"""A slice whose start each device reads from a tensor, every time that it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops.data_movement.rules import costs
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, constant, equal, indexed, larger, smaller
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import TILE_SIZE, DataType, HazardWarning, MemoryConfig, Refusal
from meshtwin.spec.value import integer


def located_slice(
    x: Operand, bounds: Sequence[Any], dim: Any, parts: Any, memory: MemoryConfig | None, into: Operand | None
) -> Call:
    """One of `parts` equal parts of `dim`. As on the chip, the ends are never read."""
    start, end, _ = bounds
    if len(x.shape) < 2:
        raise NotImplementedError("tensors as bounds are not implemented for a tiled vector; use lists")
    if dim is None or parts is None:
        raise Refusal("with tensors as bounds, slice_dim and num_devices give the result's shape; pass both")
    for each in (start, end):
        if each.shape != (len(x.shape),) or each.dtype not in (DataType.INT32, DataType.UINT32):
            raise Refusal(f"{each.name} is {each.spec}; give {len(x.shape)} 32-bit integers, one for each dim")
    shape, dim = list(x.shape), dim_of("slice_dim", integer("slice_dim", dim), x.shape)
    if shape[dim] % integer("num_devices", parts, low=1):
        raise Refusal(f"num_devices is {parts}, which does not divide dim {dim} of {shape}; pad the dim")
    shape[dim] //= parts
    given = destination("output_tensor", into, x, common_devices(x, start, end))
    spec = x.spec.replace(
        shape=shape, memory_config=requested("output_tensor", given, None, memory)[1] or x.memory_config
    )
    if given is not None:
        check_destination("output_tensor", given, spec)
    builder = Builder.of([x, start, end], spec)
    (values, starts, _), rows, is_off = builder.inputs, constant(0), constant(0)
    for at, (whole, size) in enumerate(zip(x.shape, shape, strict=True)):
        asked, unit = starts.window(0, at).view((1,), lambda _: (ZERO,)), TILE_SIZE if at >= len(shape) - 2 else 1
        first = smaller(larger(asked, 0), whole - size) & -unit
        is_off |= equal(starts.position(0), at) & ~equal(first, asked)
        rows += first * math.prod(x.shape[at + 1 : -1]) if at < len(shape) - 1 else 0
    message = (
        f"{start.name} holds {{value}} for dim {{column}}, where no {shape} of whole tiles starts within "
        f"{list(x.shape)}, so the chip reads other values. Here it starts at the nearest tile before that fits"
    )
    builder.run(findings=[Finding(is_off.expand((1, len(shape))), starts, message, HazardWarning)])
    builder.run(Write(builder.results[0], indexed(values.view(shape, tuple), rows, first).padded(-1, 0)))
    return call_of("slice", [x, start, end], [spec], builder.launches, [into], cost=costs.whole_tiles)
