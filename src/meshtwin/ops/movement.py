"""Ops that move values about within each device's part."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from meshtwin.ops import arguments, dense
from meshtwin.ops.declaration import Like, example, op
from meshtwin.ops.programmed import programmed, written
from meshtwin.programs import moves
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules import movement
from meshtwin.rules.dims import dim_of
from meshtwin.rules.reshape import plan_reshape
from meshtwin.runtime.calls import Alias, Call, Operand, common_devices, destination, on_mesh, operand
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import CoreRangeSet, MemoryConfig, Refusal, Shape, TensorSpec, TileReshapeMapMode
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import flag, instance, integer, integers, items, shown

_X = Like()


def _rearranged(
    op: str,
    x: Operand,
    spec: TensorSpec,
    move: Callable[[Stored], Value],
    keeps_rows: bool,
    pad_value: float | None = None,
    into: Operand | None = None,
) -> Call:
    """The result of `move`. Unless it `keeps_rows` whole, block floats go through the packer."""
    filler = dense.word_of(0.0 if pad_value is None else arguments.number("pad_value", pad_value), x.dtype)

    def result(value: Stored) -> Value:
        if keeps_rows and not filler:
            return move(value)
        moved = move(value).padded(-1, filler)
        return pack(moved, x.format) if x.format.block_bits else moved

    return programmed(op, [x], spec, result, into)


@op(example(_X, [66, 70]), example(_X, [7, -1, 20]), ideal=torch.reshape, verified=None)
def reshape(
    input_tensor: Operand,
    shape: Sequence[int] | None = None,
    padded_shape: Sequence[int] | None = None,
    *,
    logical_shape: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    pad_value: float | None = None,
    reshape_tile_mode: TileReshapeMapMode = TileReshapeMapMode.CACHE,
    sub_core_grids: CoreRangeSet | None = None,
    skip_padding_fill: bool = False,
) -> Call | Alias:
    """It shares the input's buffer when the last dim and whole rows of tiles survive."""
    x = operand("input_tensor", input_tensor)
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
        return Alias(x, spec)
    return _rearranged(
        "reshape", x, spec, lambda values: values.reshape(spec.shape), spec.shape[-1:] == x.shape[-1:], pad_value
    )


@op(example([_X, Like((2, 33, 5)), _X], -1), example([_X, _X], 1), ideal=torch.cat, verified=None)
def concat(
    tensors: Sequence[Operand],
    dim: int = 0,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    groups: int = 1,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    operands = [on_mesh(f"tensors[{index}]", each) for index, each in enumerate(items("tensors", tensors))]
    if not operands:
        raise Refusal("tensors is empty; give at least one")
    arguments.output_options(None, memory_config, sub_core_grids)
    arguments.not_implemented(groups=integer("groups", groups, low=1) > 1)
    first = operands[0]
    dim = dim_of("dim", dim, first.shape)
    into = destination("output_tensor", output_tensor, first, common_devices(*operands))
    memory = memory_config or (MemoryConfig() if into is None else None)
    spec = movement.moved_spec(first.spec, movement.concatenated([x.spec for x in operands], dim), memory, into)
    repacks = first.format.block_bits and dim == len(first.shape) - 1

    def finish(value: Value) -> Value:
        return pack(value, first.format) if repacks else value

    return written(
        "concat", operands, spec, lambda place, *parts: moves.joined(place, parts, dim, finish), output_tensor
    )


def _ideal_slice(x: torch.Tensor, *bounds: Sequence[int]) -> torch.Tensor:
    return x[tuple(map(builtins.slice, *bounds))]


@op(
    example(_X, [0, 2, 7], [2, -1, 69]),
    example(_X, [1, 0, 0], [2, 33, 70], [1, 3, 2]),
    ideal=_ideal_slice,
    verified=None,
)
def slice(
    input_tensor: Operand,
    slice_start: Sequence[int] | None = None,
    slice_end: Sequence[int] | None = None,
    slice_step: Sequence[int] | None = None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    pad_value: float | None = None,
    slice_dim: int | None = None,
    num_devices: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """From each dim, start to end in steps. TTNN has two sets of names for the three."""
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(None, memory_config, sub_core_grids)
    pairs = (slice_start, starts), (slice_end, ends), (slice_step, steps)
    bounds = [other if one is None else one for one, other in pairs]
    as_tensors = any(isinstance(each, Operand) for each in bounds)
    arguments.not_implemented(slice_dim=slice_dim, num_devices=num_devices, **{"a tensor of bounds": as_tensors})
    kept = movement.ranges(x.shape, *bounds)
    into = destination("output_tensor", output_tensor, x, x.devices)
    spec = movement.moved_spec(x.spec, [len(each) for each in kept], memory_config, into)
    keeps_rows = spec.shape[-1:] == x.shape[-1:]
    return _rearranged(
        "slice", x, spec, lambda values: moves.sliced(values, kept), keeps_rows, pad_value, output_tensor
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


def _ideal_pad(x: torch.Tensor, padding: Sequence[Sequence[int]], value: float) -> torch.Tensor:
    return torch.nn.functional.pad(x, [size for pair in reversed(padding) for size in pair], value=value)


@op(example(_X, [(0, 3), (0, 40)], 1.5), ideal=_ideal_pad, verified=None)
def pad(
    input_tensor: Operand,
    *given: Any,
    use_multicore: bool = True,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    **named: Any,
) -> Call:
    """Takes `(padding, value)`, with a pair for each dim, or `(output_padded_shape, input_tensor_start, value)`."""
    x = operand("input_tensor", input_tensor)
    flag("use_multicore", use_multicore)
    arguments.output_options(None, memory_config, sub_core_grids)

    def by_margins(padding: Sequence[Sequence[int]], value: float) -> Call:
        margins, number = movement.margins(x.shape, padding), arguments.number("value", value)
        shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
        spec, filler = movement.moved_spec(x.spec, shape, memory_config), dense.word_of(number, x.dtype)
        keeps_rows = number == 0 and shape[-1:] == [*x.shape[-1:]]
        return _rearranged("pad", x, spec, lambda values: moves.surrounded(values, margins, filler), keeps_rows)

    def by_shape(output_padded_shape: Sequence[int], input_tensor_start: Sequence[int], value: float) -> Call:
        shape, start = Shape(output_padded_shape), integers("input_tensor_start", input_tensor_start)
        margins = [(before, whole - before - size) for whole, before, size in zip(shape, start, x.shape, strict=False)]
        if not len(shape) == len(start) == len(x.shape) or any(after < 0 for _, after in margins):
            raise Refusal(f"{list(x.shape)} at {list(start)} does not fit in output_padded_shape {list(shape)}")
        return by_margins(margins, value)

    return arguments.overloaded("pad, after the tensor,", (by_margins, by_shape), given, named)


@op(example(_X, [2, 0, 1]), example(_X, [1, 0, 2]), ideal=torch.permute, verified=None)
def permute(
    input_tensor: Operand, dims: Sequence[int], pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Call:
    on_mesh("input_tensor", input_tensor)
    shape = input_tensor.shape
    order = [dim_of("an entry of dims", dim, shape) for dim in items("dims", dims)]
    if sorted(order) != list(range(len(shape))):
        raise Refusal(f"dims is {order}; name each of the {len(shape)} dims of {list(shape)} once")
    return _permuted("permute", input_tensor, order, pad_value, memory_config)


@op(example(_X, -1, -2), ideal=torch.transpose, verified=None)
def transpose(
    input_tensor: Operand, dim1: int, dim2: int, pad_value: float = 0.0, *, memory_config: MemoryConfig | None = None
) -> Call:
    on_mesh("input_tensor", input_tensor)
    shape = input_tensor.shape
    one, other, order = dim_of("dim1", dim1, shape), dim_of("dim2", dim2, shape), [*range(len(shape))]
    order[one], order[other] = other, one
    return _permuted("transpose", input_tensor, order, pad_value, memory_config)


def _permuted(op: str, x: Operand, order: list[int], pad_value: float, memory_config: MemoryConfig | None) -> Call:
    arguments.output_options(None, memory_config)
    spec = movement.moved_spec(x.spec, [x.shape[dim] for dim in order], memory_config)
    return _rearranged(
        op, x, spec, lambda values: values.permute(order or [0]), order[-1:] == [len(order) - 1], pad_value
    )
