"""Ops that move values about within each device's part."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.ops import arguments, dense
from meshtwin.rules import movement
from meshtwin.rules.placement import propagate
from meshtwin.rules.reshape import plan_reshape
from meshtwin.runtime import results
from meshtwin.runtime.launch import run_op
from meshtwin.runtime.store import jobs
from meshtwin.runtime.tensor import Tensor, alongside, on_device, readable, view
from meshtwin.spec import CoreRangeSet, MemoryConfig, Refusal, Shape, TensorSpec, TileReshapeMapMode
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, instance, integer, integers, items, shown


def _rearranged(
    op: str,
    operands: Sequence[Tensor],
    spec: TensorSpec,
    move: Callable[..., torch.Tensor],
    keeps_rows: bool,
    pad_value: float | None = None,
    into: Tensor | None = None,
) -> Tensor:
    """The result of `move`, which takes each operand behind one extra dim.

    If it `keeps_rows` whole, it works on the packed bytes, with a segment in place of a row.
    """
    devices, padding = operands[0].devices, 0.0 if pad_value is None else arguments.number("pad_value", pad_value)
    for index, other in enumerate(operands[1:], start=1):
        devices = alongside(f"tensors[{index}]", other, on_device("tensors[0]", operands[0]), devices)
    result = results.beside(operands[0], spec, propagate(*(each.labels for each in operands)), devices, into)
    sources, target = [(each.buffer.store, each.shape) for each in operands], result.buffer.store

    def work(backend: Backend) -> None:
        work = jobs(devices, *(store.slots for store, _ in sources))
        inputs = []
        for (store, shape), picks in zip(sources, work.table.T.copy(), strict=True):
            if keeps_rows and not padding:
                rows = store.data[torch.from_numpy(picks)]
                inputs.append(rows.view(work.size * rows.shape[1], *shape[:-1], rows.shape[-1]))
            else:
                inputs.append(dense.values(backend, store.data, shape, picks))
        if not (out := target.claim(backend, work.slots, work.size)).numel():
            return
        if keeps_rows and not padding:
            out.copy_(move(*inputs).reshape(out.shape))
        else:
            dense.fill(backend, out, move(*inputs), padding)

    run_op(op, work, operands, result)
    return result


def reshape(
    input_tensor: Tensor,
    shape: Sequence[int] | None = None,
    padded_shape: Sequence[int] | None = None,
    *,
    logical_shape: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    pad_value: float | None = None,
    reshape_tile_mode: TileReshapeMapMode = TileReshapeMapMode.CACHE,
    sub_core_grids: CoreRangeSet | None = None,
    skip_padding_fill: bool = False,
) -> Tensor:
    """It shares the input's buffer when the last dim and whole rows of tiles survive."""
    x = readable("input_tensor", input_tensor)
    arguments.output_options(None, memory_config, sub_core_grids)
    instance("reshape_tile_mode", reshape_tile_mode, TileReshapeMapMode)
    flag("skip_padding_fill", skip_padding_fill)
    sizes = integers("shape", logical_shape if shape is None else shape, low=-MAX_SIZE)
    spec, is_view = plan_reshape(x.spec, sizes, memory_config)
    if padded_shape is not None and Shape(padded_shape) != spec.padded_shape:
        raise NotImplementedError(
            f"padded_shape {list(padded_shape)} is not implemented; use {list(spec.padded_shape)}"
        )
    if is_view:
        return view(x, spec, x.devices)
    return _rearranged("reshape", [x], spec, lambda values: values, spec.shape[-1:] == x.shape[-1:], pad_value)


def concat(
    tensors: Sequence[Tensor],
    dim: int = 0,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    groups: int = 1,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    operands = items("tensors", tensors)
    meshes = [on_device(f"tensors[{index}]", each) for index, each in enumerate(operands)]
    if not operands:
        raise Refusal("tensors is empty; give at least one")
    arguments.output_options(None, memory_config, sub_core_grids)
    arguments.not_implemented(groups=integer("groups", groups, low=1) > 1)
    first = operands[0]
    dim = movement.dim_of("dim", dim, first.shape)
    into = results.destination("output_tensor", output_tensor, meshes[0], min((x.devices for x in operands), key=len))
    memory = memory_config or (MemoryConfig() if into is None else None)
    spec = movement.moved_spec(first.spec, movement.concatenated([x.spec for x in operands], dim), memory, into)
    keeps_rows = dim < len(first.shape) - 1
    return _rearranged(
        "concat", operands, spec, lambda *parts: torch.cat(parts, dim + 1), keeps_rows, None, output_tensor
    )


def slice(
    input_tensor: Tensor,
    slice_start: Sequence[int] | None = None,
    slice_end: Sequence[int] | None = None,
    slice_step: Sequence[int] | None = None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    pad_value: float | None = None,
    slice_dim: int | None = None,
    num_devices: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """From each dim, start to end in steps. TTNN has two sets of names for the three."""
    x, mesh = input_tensor, on_device("input_tensor", input_tensor)
    arguments.output_options(None, memory_config, sub_core_grids)
    pairs = (slice_start, starts), (slice_end, ends), (slice_step, steps)
    bounds = [other if one is None else one for one, other in pairs]
    as_tensors = any(isinstance(each, Tensor) for each in bounds)
    arguments.not_implemented(slice_dim=slice_dim, num_devices=num_devices, **{"a tensor of bounds": as_tensors})
    kept = movement.ranges(x.shape, *bounds)
    into = results.destination("output_tensor", output_tensor, mesh, x.devices)
    spec = movement.moved_spec(x.spec, [len(each) for each in kept], memory_config, into)
    keeps_rows = spec.shape[-1:] == x.shape[-1:]
    index = [builtins.slice(each.start, each.stop, each.step) for each in (kept[:-1] if keeps_rows else kept)]
    everything = builtins.slice(None)
    return _rearranged(
        "slice", [x], spec, lambda values: values[(everything, *index)], keeps_rows, pad_value, output_tensor
    )


def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with integers, slices and one ellipsis. An integer removes its dim."""
    on_device("the tensor", x)
    entries = list(index) if isinstance(index, tuple) else [index]
    where = next((i for i, each in enumerate(entries) if each is Ellipsis), len(entries))
    spare = len(x.shape) - len(entries) + (where < len(entries))
    if spare < 0:
        raise IndexError(f"the tensor is {list(x.shape)}, so it takes at most {len(x.shape)} indices")
    entries[where : where + 1] = [builtins.slice(None)] * spare
    kept, shape = [], []
    for dim, (size, entry) in enumerate(zip(x.shape, entries, strict=True)):
        if isinstance(entry, builtins.slice):
            kept.append(range(size)[entry] or range(0))
            shape.append(len(kept[-1]))
        elif not isinstance(entry, Integral):
            raise TypeError(f"an index must be an integer, a slice or one ellipsis, not {shown(entry)}")
        elif -size <= (position := int(entry)) < size:
            kept.append(range(position % size, position % size + 1))
        else:
            raise IndexError(f"index {position} is outside dim {dim} of {list(x.shape)}; use {-size} to {size - 1}")
    part = slice(x, *([getattr(each, bound) for each in kept] for bound in ("start", "stop", "step")))
    return part if part.shape == shape else reshape(part, shape)


def pad(
    input_tensor: Tensor,
    *given: Any,
    use_multicore: bool = True,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    **named: Any,
) -> Tensor:
    """Takes `(padding, value)`, with a pair for each dim, or `(output_padded_shape, input_tensor_start, value)`."""
    x = readable("input_tensor", input_tensor)
    flag("use_multicore", use_multicore)
    arguments.output_options(None, memory_config, sub_core_grids)

    def by_margins(padding: Sequence[Sequence[int]], value: float) -> Tensor:
        margins, number = movement.margins(x.shape, padding), arguments.number("value", value)
        shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
        filler = dense.storable_values(torch.tensor(number, dtype=torch.float64), x.dtype)
        spec, keeps_rows = (
            movement.moved_spec(x.spec, shape, memory_config),
            number == 0 and shape[-1:] == [*x.shape[-1:]],
        )

        def move(values: torch.Tensor) -> torch.Tensor:
            size = (len(values), *shape[:-1], *values.shape[1:][-1:]) if keeps_rows else (len(values), *shape)
            padded = inside = values.new_empty(size).copy_(filler)
            for dim, (before, _) in enumerate(margins, start=1):
                inside = inside.narrow(dim, before, values.shape[dim])
            inside.copy_(values)
            return padded

        return _rearranged("pad", [x], spec, move, keeps_rows and bool(shape))

    def by_shape(output_padded_shape: Sequence[int], input_tensor_start: Sequence[int], value: float) -> Tensor:
        shape, start = Shape(output_padded_shape), integers("input_tensor_start", input_tensor_start)
        margins = [(before, whole - before - size) for whole, before, size in zip(shape, start, x.shape, strict=False)]
        if not len(shape) == len(start) == len(x.shape) or any(after < 0 for _, after in margins):
            raise Refusal(f"{list(x.shape)} at {list(start)} does not fit in output_padded_shape {list(shape)}")
        return by_margins(margins, value)

    return arguments.overloaded("pad, after the tensor,", (by_margins, by_shape), given, named)


def permute(
    input_tensor: Tensor, dims: Sequence[int], pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Tensor:
    on_device("input_tensor", input_tensor)
    shape = input_tensor.shape
    order = [movement.dim_of("an entry of dims", dim, shape) for dim in items("dims", dims)]
    if sorted(order) != list(range(len(shape))):
        raise Refusal(f"dims is {order}; name each of the {len(shape)} dims of {list(shape)} once")
    return _permuted("permute", input_tensor, order, pad_value, memory_config)


def transpose(
    input_tensor: Tensor, dim1: int, dim2: int, pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Tensor:
    on_device("input_tensor", input_tensor)
    shape = input_tensor.shape
    one, other, order = movement.dim_of("dim1", dim1, shape), movement.dim_of("dim2", dim2, shape), [*range(len(shape))]
    order[one], order[other] = other, one
    return _permuted("transpose", input_tensor, order, pad_value, memory_config)


def _permuted(op: str, x: Tensor, order: list[int], pad_value: float, memory_config: MemoryConfig | None) -> Tensor:
    arguments.output_options(None, memory_config)
    spec = movement.moved_spec(x.spec, [x.shape[dim] for dim in order], memory_config)
    dims, keeps_rows = [0, *(dim + 1 for dim in order)], order[-1:] == [len(order) - 1]
    return _rearranged(op, [x], spec, lambda values: values.permute(dims), keeps_rows, pad_value)
