"""Ops that take parts of a tensor."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, applied, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.conversion import itself_or_moved, to_memory_config
from meshtwin.ops.data_movement.located import located_slice
from meshtwin.ops.data_movement.padding import filled
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.data_movement.rules import movement, shards
from meshtwin.ops.data_movement.steps import read_bounds
from meshtwin.programs import moves
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Alias, Call, OnHost
from meshtwin.runtime.observers import as_one_call
from meshtwin.runtime.operands import AnyOperand, Operand, destination
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    TensorSpec,
)
from meshtwin.spec.dtypes import ceil_div, whole_tiles
from meshtwin.spec.value import integer, integers, shown

_X = Like()
_KEEP_THEIR_DIMS = frozenset([builtins.slice, type(...)])


def _ideal_slice(x: torch.Tensor, *bounds: Sequence[int], **kwargs: Sequence[int]) -> torch.Tensor:
    later = (kwargs.get(f"slice_{each}", kwargs.get(f"{each}s")) for each in ("start", "end", "step"))
    return x[tuple(map(builtins.slice, *bounds, *(each for each in later if each is not None)))]


@op(
    example(_X, [0, 2, 7], [2, -1, 69]),
    example(_X, [0, 0, 32], [1, 5, 69]),
    example(Like(dtype=DataType.BFLOAT16), [1, 0, 0], [2, 33, 70], [1, 3, 2]),
    ideal=_ideal_slice,
    verified="movement",
    guesses=["block floats on the host"],
)
def slice(
    input_tensor: Operand,
    slice_start: Sequence[int] | AnyOperand | None = None,
    slice_end: Sequence[int] | AnyOperand | None = None,
    slice_step: Sequence[int] | None = None,
    *,
    starts: Sequence[int] | AnyOperand | None = None,
    ends: Sequence[int] | AnyOperand | None = None,
    steps: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    pad_value: float | None = None,
    slice_dim: int | None = None,
    num_devices: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call | Alias | OnHost:
    """The part of each dim from a start to before an end, in steps; TTNN has two sets of names for the three. No bound
    is clamped. A part of bfloat8_b that starts inside a tile comes as bfloat16. With tensors as bounds, tiles in steps
    of 1 give one of `num_devices` parts of `slice_dim`; otherwise the host reads the bounds.

    Args:
        input_tensor: On a mesh.
        slice_start: The first index of each dim. A negative one counts from the end.
        slice_end: The index after the last, of each dim.
        slice_step: The step of each dim; by default 1.
        memory_config: Where the result lies; by default, as the input does.
        output_tensor: A tensor to write into.

    Returns:
        A tensor of the input's rank and layout. `x[...]` gives the same.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.slice(x, [0, 1], [2, 3])).tolist()
        [[1.0, 2.0], [4.0, 5.0]]
    """
    x = input_tensor
    pairs = (slice_start, starts), (slice_end, ends), (slice_step, steps)
    bounds: list[Any] = [other if one is None else one for one, other in pairs]
    if any(isinstance(each, Operand) for each in bounds):
        if not all(isinstance(each, Operand) for each in bounds[:2]):
            raise TypeError("slice takes its start and its end both as lists, or both as tensors")
        if x.layout is not Layout.TILE or {*integers("steps", bounds[2] or ())} - {1}:
            return OnHost(_slice_as_read, [x, *bounds, memory_config, output_tensor, pad_value], x, x.spec)
        arguments.not_implemented(**{"a pad_value with tensors as bounds": pad_value})
        return located_slice(x, bounds, slice_dim, num_devices, memory_config, output_tensor)
    if slice_dim is not None or num_devices is not None:
        raise TypeError("slice_dim and num_devices go with tensors as bounds; with lists, leave them out")
    kept = movement.ranges(x.spec, *bounds)
    if kept == [*map(range, x.shape)] and _has_unit_steps(kept) and output_tensor is None:
        return itself_or_moved("slice", x, shards.settled(x.spec, x.spec, memory_config, x.mesh_spec.machine.grid))
    spec = _result(x, kept, memory_config, destination("output_tensor", output_tensor, x, x.devices))
    if movement.is_whole_tiles(x.spec, kept):
        return _whole_tiles(x, spec, kept, pad_value, output_tensor)
    if x.layout is not Layout.TILE:
        return rearranged("slice", [x], spec, whole(lambda value: moves.sliced(value, kept)), output_tensor)
    writes = whole(lambda value: moves.through_register(moves.sliced(value, kept), x.format).padded(-1, 0))
    return rearranged("slice", [x], spec, writes, output_tensor, padding=Padding.ZEROS)


def _slice_as_read(x: Tensor, start: Tensor, end: Tensor, steps: Any, memory: Any, into: Any, fill: Any) -> Tensor:
    """The result's shape depends on the bounds, so the host reads them."""
    starts, ends = read_bounds("slice_start", start), read_bounds("slice_end", end)
    return slice(x, starts, ends, steps, memory_config=memory, output_tensor=into, pad_value=fill)


def _has_unit_steps(kept: Sequence[range]) -> bool:
    return all(each.step == 1 for each in kept)


def _result(x: Operand, kept: Sequence[range], asked: MemoryConfig | None, into: TensorSpec | None) -> TensorSpec:
    as_tiles, dtype = movement.is_whole_tiles(x.spec, kept), x.dtype
    if not as_tiles:
        dtype = movement.in_rows(dtype, f"this slice of {list(x.shape)} is no copy of whole tiles")
    if x.dtype is DataType.BFLOAT8_B and not _has_unit_steps(kept):
        steps = [each.step for each in kept]
        raise Refusal(f"the slice's steps are {steps}, but bfloat8_b takes only 1; typecast to bfloat16 first")
    spec = x.spec.replace(shape=[*map(len, kept)], dtype=dtype)
    _, asked = requested("output_tensor", into, None, asked)
    memory = shards.settled(x.spec, spec, asked, x.mesh_spec.machine.grid) or shards.of_slice(x.spec, spec, as_tiles)
    spec = spec.replace(memory_config=memory)
    if x.layout is Layout.TILE and not as_tiles:
        shards.check_sliced_rows(x.spec, spec, asked)
    if into is not None:
        check_destination("output_tensor", into, spec)
    return spec


def _whole_tiles(x: Operand, spec: TensorSpec, kept: list[range], fill: float | None, into: Operand | None) -> Call:
    """The result's padding holds the neighbours that were cut off."""
    *batch, rows, columns = kept
    height, sizes = x.shape[-2], zip(spec.shape[-2:], x.shape[-2:], strict=True)
    fill = fill if any(new % TILE_SIZE and new != old for new, old in sizes) else None
    overhangs = any(each.stop > size for each, size in zip(kept, x.shape, strict=True))
    hazard = (
        f"this slice of {list(x.shape)} ends at {[each.stop for each in kept]}, so it returns tile padding as values, "
        "as TTNN does. End it within the shape"
    )
    hazards = [hazard] * (overhangs and 0 not in spec.shape)
    if fill is None and rows == range(height):
        writes = whole(lambda value: moves.sliced(value, [*batch, range(value.shape[-2]), columns]))
        return rearranged("slice", [x], spec, writes, into, padding=Padding.CARRIED, hazards=hazards)
    rows_of_tiles = range(rows.start, whole_tiles(rows.stop))
    last_needed = rows_of_tiles.stop if fill is None else rows.stop

    def result(own: Stored, tiles: Value) -> Value:
        part = moves.sliced(tiles if last_needed > height else own, [*batch, rows_of_tiles, columns])
        return part if fill is None else filled(part, spec, fill)

    return tile_by_tile("slice", x, spec, result, into, shows_padding=rows.stop > height, hazards=hazards)


def _slice_on_host(x: Operand, *bounds: Sequence[int]) -> Call:
    kept = movement.ranges(x.spec.replace(dtype=DataType.FLOAT32, layout=Layout.ROW_MAJOR), *bounds)
    if not _has_unit_steps(kept):
        raise Refusal(f"the steps are {list(bounds[2])}, but a host tensor takes only 1; move it with to_device first")

    def result(value: Stored) -> Value:
        part = moves.sliced(value, kept).padded(-1, 0)
        return pack(part, x.format) if x.format.block_bits else part

    spec = x.spec.replace(shape=[*map(len, kept)])
    return rearranged(
        "slice",
        [x],
        spec,
        whole(result),
        padding=Padding.ZEROS,
        guesses=["block floats on the host"] * bool(x.format.block_bits),
    )


@as_one_call
def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with integers, slices and one ellipsis. An integer removes its dim."""
    entries = index if isinstance(index, tuple) else (index,)
    part = _indexed(x, *entries)
    if _KEEP_THEIR_DIMS.issuperset(map(type, entries)):
        return part
    sizes = zip(part.shape, _for_each_dim(entries, part.shape), strict=True)
    return reshape(part, [size for size, entry in sizes if isinstance(entry, builtins.slice)])


@applied
def _indexed(tensor: AnyOperand, *entries: Any) -> Call | Operand:
    shape = tensor.shape
    bounds = [_bounds(entry, dim, shape) for dim, entry in enumerate(_for_each_dim(entries, shape))]
    rule = _slice_on_host if tensor.on_host else slice
    return rule(tensor, *([each[i] for each in bounds] for i in range(3)))


def _for_each_dim(entries: Sequence[Any], shape: Sequence[int]) -> list[Any]:
    where = next((i for i, each in enumerate(entries) if each is Ellipsis), len(entries))
    spare = len(shape) - len(entries) + (where < len(entries))
    if spare < 0:
        raise IndexError(f"the tensor is {list(shape)}, so it takes at most {len(shape)} indices")
    return [*entries[:where], *[builtins.slice(None)] * spare, *entries[where + 1 :]]


def _bounds(entry: Any, dim: int, shape: Sequence[int]) -> tuple[int, int, int]:
    size = shape[dim]
    if isinstance(entry, builtins.slice):
        return entry.start or 0, size if entry.stop is None else entry.stop, 1 if entry.step is None else entry.step
    if not isinstance(entry, Integral):
        raise TypeError(f"an index must be an integer, a slice or one ellipsis, not {shown(entry)}")
    if not -size <= (position := int(entry)) < size:
        remedy = f"use {-size} to {size - 1}" if size else "it is empty, so take a slice"
        raise IndexError(f"index {position} is outside dim {dim} of {list(shape)}; {remedy}")
    return position % size, position % size + 1, 1


@op(example(_X, 32, -1), example(_X, [3, 30], 1), ideal=torch.split, verified="movement", returns=list[Operand])
def split(
    input_tensor: Operand, split_size: int | Sequence[int], dim: int = 0, *, memory_config: MemoryConfig | None = None
) -> list[Operand]:
    """Cuts `dim` into parts of one size, of which the last may be smaller, or of the listed sizes. Each is a
    `slice`."""
    x, dim = input_tensor, dim_of("dim", dim, input_tensor.shape)
    sizes = movement.parts(x.shape[dim], split_size)
    if x.memory_config.is_sharded():
        memory_config = memory_config or shards.of_split(x.spec, dim, sizes)
        if memory_config == DRAM_MEMORY_CONFIG and len(sizes) > 2:
            x = to_memory_config(x, memory_config)
    return _parts(x, dim, sizes, memory_config)


def _parts(x: Operand, dim: int, sizes: Sequence[int], memory: MemoryConfig | None) -> list[Operand]:
    parts, starts, ends = [], [0] * len(x.shape), list(x.shape)
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        starts[dim], ends[dim] = end - size, end
        parts.append(slice(x, starts, ends, memory_config=memory))
    return parts


@op(example(_X, 3, -1), ideal=torch.chunk, verified="movement", returns=list[Operand])
def chunk(input_tensor: Operand, chunks: int, dim: int) -> list[Operand]:
    """Cuts `dim` into at most `chunks` equal parts, of which the last may be smaller. Each is a `slice`."""
    dim = dim_of("dim", dim, input_tensor.shape)
    size = input_tensor.shape[dim]
    return _parts(
        input_tensor, dim, movement.parts(size, max(ceil_div(size, integer("chunks", chunks, low=1)), 1)), None
    )
