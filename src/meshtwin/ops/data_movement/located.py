"""A slice whose start each device reads from a tensor, every time that it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.ops._define.computed import computed
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call, Operand, common_devices, destination, on_mesh
from meshtwin.runtime.source import warn
from meshtwin.spec import TILE_SIZE, DataType, HazardWarning, Layout, MemoryConfig, Refusal
from meshtwin.spec.value import integer, integers


def located_slice(
    x: Operand, bounds: Sequence[Any], dim: Any, parts: Any, memory: MemoryConfig | None, into: Operand | None
) -> Call:
    """One of `parts` equal parts of `dim`. As on the chip, the ends are never read."""
    start, end, steps = on_mesh("starts", bounds[0]), on_mesh("ends", bounds[1]), bounds[2]
    if x.layout is not Layout.TILE or len(x.shape) < 2 or (steps is not None and {*integers("steps", steps)} - {1}):
        raise NotImplementedError("tensors as bounds are implemented only for tiled matrices and steps of 1; use lists")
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
    units = [1] * (len(shape) - 2) + [TILE_SIZE] * 2

    def cut(_: Backend, values: torch.Tensor, starts: torch.Tensor, __: torch.Tensor) -> list[torch.Tensor]:
        result = values.new_empty(len(values), *shape)
        for part, own, asked in zip(result, values, starts.tolist(), strict=True):
            limits = zip(asked, x.shape, shape, units, strict=True)
            first = [min(max(at, 0), whole - size) // unit * unit for at, whole, size, unit in limits]
            if first != asked:
                warn(
                    f"{start.name} holds {asked}, where no {shape} of whole tiles starts within {list(x.shape)}, so "
                    f"the chip reads other values. Here it starts at {first}",
                    HazardWarning,
                )
            part.copy_(own[tuple(slice(at, at + size) for at, size in zip(first, shape, strict=True))])
        return [result]

    return computed("slice", [x, start, end], [(spec, into)], cut)
