"""Ops that put tensors, or copies of one, side by side."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.backends.formats import BLOCK, Format
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, Writes, is_unaligned, rearranged, tile_by_tile
from meshtwin.ops.data_movement.conversion import itself_or_moved, to_memory_config
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.data_movement.permuting import repacked
from meshtwin.ops.data_movement.reshaping import unsqueeze
from meshtwin.ops.data_movement.rules import movement, shards
from meshtwin.programs import moves
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, keep
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import HEIGHT
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    TensorSpec,
)
from meshtwin.spec.value import integer, integers

_X = Like()


def _ideal_concat(tensors: Sequence[torch.Tensor], dim: int = 0, groups: int = 1) -> torch.Tensor:
    pieces = [each.chunk(groups, dim) for each in tensors] if groups > 1 else [[each] for each in tensors]
    return torch.cat([piece for group in zip(*pieces, strict=True) for piece in group], dim)


@op(
    example([_X, Like((2, 33, 5)), _X], -1),
    example([_X, _X], 0),
    ideal=_ideal_concat,
    verified="movement, movement_options",
)
def concat(
    tensors: Sequence[Operand],
    dim: int = 0,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    groups: int = 1,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call | Alias | Operand:
    """Joins tensors along `dim`, into DRAM unless told otherwise. bfloat8_b with tile padding along `dim` comes as
    bfloat16.

    Args:
        tensors: Of one dtype, and of the same sizes outside `dim`. Tiles with padding along `dim` do not mix with rows.
        dim: The dim that grows.
        memory_config: Where the result lies.
        groups: Two tensors in HEIGHT shards are cut into so many runs of columns, which alternate in the result.

    Returns:
        One tensor, in the first one's layout unless some rows fill no whole tiles.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.concat([x, x], dim=-1))[0].tolist()
        [0.0, 1.0, 2.0, 0.0, 1.0, 2.0]
    """
    parts = tensors
    if not parts:
        raise Refusal("tensors is empty; give at least one")
    if output_tensor is not None:
        raise Refusal("TTNN's concat takes no output_tensor; leave it out, and use copy to fill a destination")
    first, specs, asked = parts[0], [each.spec for each in parts], memory_config or DRAM_MEMORY_CONFIG
    dim, chip = dim_of("dim", dim, first.shape), first.mesh_spec.machine.chip
    if len(parts) == 1:
        return itself_or_moved("concat", first, asked)
    spec = first.spec.replace(shape=movement.concatenated(specs, dim))
    dim -= len(first.shape)
    if integer("groups", groups, low=1) > 1:
        return _in_groups(parts, spec, dim, asked, groups)
    by_rows = any(x.layout is Layout.TILE and (len(x.shape) == 1 or x.shape[dim] != x.padded_shape[dim]) for x in specs)
    if any(each.layout is not first.layout for each in parts):
        return concat(_in_one_layout(parts, dim, asked, by_rows), dim, memory_config=asked)
    if by_rows:
        dtype = movement.in_rows(
            first.dtype, f"tensors of {[list(each.shape) for each in parts]} are not joined as tiles"
        )
        spec, rows = spec.replace(dtype=dtype), {"dtype": dtype, "layout": Layout.ROW_MAJOR}
        specs = [each.replace(memory_config=shards.in_rows(each, unpads=True), **rows) for each in specs]
    spec = spec.replace(memory_config=shards.of_concat(specs, spec, dim, asked, chip))

    def joined(place: Stored, *values: Value) -> list[Write]:
        return moves.joined(place, values, dim)

    def by_register(place: Stored, *values: Value) -> list[Write]:
        return [
            Write(where, moves.through_register(x, first.format).padded(-1, 0)) for where, x in joined(place, *values)
        ]

    if first.layout is not Layout.TILE:
        is_transposed = dim == -1 and any(is_unaligned(each, chip) for each in specs)
        return rearranged("concat", parts, spec, by_register if is_transposed else joined)
    if by_rows:
        return rearranged("concat", parts, spec, by_register, padding=Padding.ZEROS)
    return rearranged("concat", parts, spec, joined, padding=Padding.CARRIED)


def _in_groups(parts: Sequence[Operand], spec: TensorSpec, dim: int, asked: MemoryConfig, groups: int) -> Call | Alias:
    specs, first = [each.spec for each in parts], parts[0]
    own = first.memory_config
    if own.is_sharded() and (own.memory_layout is not HEIGHT or own.buffer_type is not BufferType.L1):
        raise Refusal(f"groups is {groups}, but tensors[0] is in {own}; shard the tensors by HEIGHT in L1")
    if len(parts) != 2 or dim != -1 or own.interleaved or asked.interleaved or first.layout is not parts[1].layout:
        ignored = (
            f"concat ignores groups={groups}, as TTNN does, but along the last dim of two tensors of one layout, from "
            "and to HEIGHT shards; split the tensors, and join their parts"
        )
        return Alias(concat(parts, dim, memory_config=asked), hazards=[ignored])
    unit, widths = groups * (BLOCK if first.layout is Layout.TILE else 1), [each.shape[-1] for each in parts]
    if any(width % unit for width in widths):
        raise Refusal(f"tensors have {widths} columns; for {groups} groups in {first.layout}, give multiples of {unit}")
    spec = spec.replace(memory_config=shards.of_concat(specs, spec, dim, asked, first.mesh_spec.machine.chip))

    def writes(place: Stored, *values: Value) -> list[Write]:
        sizes = [(x, x.shape[-1] // groups) for x in values]
        joined = moves.joined(place, [x.window(-1, at * size, size) for at in range(groups) for x, size in sizes], -1)
        return [Write(where, repacked(x, first)) for where, x in joined] if first.layout is Layout.TILE else joined

    alignment = first.mesh_spec.machine.chip.l1_alignment
    is_off = first.layout is Layout.ROW_MAJOR and any(
        movement.row_bytes(n // groups, spec.dtype) % alignment for n in widths
    )
    hazard = f"the chip's copies of groups that are no multiple of {alignment} bytes are undefined; use fewer groups"
    return rearranged("concat", parts, spec, writes, hazards=[hazard] * is_off)


def _in_one_layout(parts: Sequence[Operand], dim: int, asked: MemoryConfig, by_rows: bool) -> list[Operand]:
    """That of the first, unless some rows fill no whole tiles."""
    if by_rows or shards.joins_in_shards(parts[0].spec, dim, asked):
        reason = "some tiles have padding along dim" if by_rows else "they are joined in their shards"
        raise Refusal(f"tensors has both rows and tiles, and {reason}; give them one layout with to_layout")
    if parts[0].memory_config.is_sharded():
        parts = [to_memory_config(each, asked) for each in parts]
    as_tiles = [each.spec.replace(layout=Layout.TILE) for each in parts if each.layout is Layout.ROW_MAJOR]
    layout = Layout.ROW_MAJOR if any(map(movement.is_ragged, as_tiles)) else parts[0].layout
    return [to_layout(each, layout) for each in parts]


@op(
    example(_X, [2, 1, 3]),
    example(Like((32, 64)), [3, 2, 2]),
    ideal=lambda x, counts: x.tile(tuple(counts)),
    verified="movement",
)
def repeat(
    input_tensor: Operand,
    repeat_dims: Sequence[int],
    *,
    memory_config: MemoryConfig | None = None,
    optional_output_tensor: Operand | None = None,
) -> Call | Alias:
    """Copies of the whole tensor, so many along each dim, as from `torch.Tensor.repeat`. A list that is too short gets
    ones in front."""
    x, name, into = input_tensor, "optional_output_tensor", optional_output_tensor
    given = integers("repeat_dims", repeat_dims)
    rank = max(len(given), len(x.shape))
    counts, sizes = ((1,) * (rank - len(each)) + tuple(each) for each in (given, x.shape))
    spec = x.spec.replace(shape=[*map(int.__mul__, counts, sizes)])
    if set(counts) <= {1} and into is None:
        return itself_or_moved("repeat", x, memory_config, spec.shape)
    _, asked = requested(name, wanted := destination(name, into, x, x.devices), None, memory_config)
    grid = x.mesh_spec.machine.grid
    spec = spec.replace(
        memory_config=shards.settled(x.spec, spec, asked, grid) or shards.fresh(x.spec, x.memory_config, spec, grid)
    )
    if wanted is not None:
        check_destination(name, wanted, spec)

    def copies(place: Stored, value: Stored) -> list[Write]:
        ones = (1,) * (len(place.shape) - rank)
        return [moves.repeated(place, value.reshape(ones + sizes), ones + counts, x.format)]

    if not movement.is_ragged(x.spec):
        return rearranged("repeat", [x], spec, copies, into)
    movement.in_rows(x.dtype, f"input_tensor is {list(x.shape)}, which has tile padding")
    return rearranged("repeat", [x], spec, _by_rows(x, copies), into, padding=Padding.ZEROS)


@op(
    example(_X, 2, 0),
    example(Like(dtype=DataType.BFLOAT16), 2, -1),
    ideal=torch.repeat_interleave,
    verified="movement",
    guesses=["bfloat16 tiles that go by way of rows"],
)
def repeat_interleave(
    input_tensor: Operand, repeats: int, dim: int, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """Each element `repeats` times in a row, along `dim`. Along the last dim, block floats are packed twice. Tiles go
    by rows along the one before, and above rank 4."""
    x, count = input_tensor, integer("repeats", repeats, low=1)
    dim = dim_of("dim", dim, x.shape) - len(x.shape)
    if count == 1:
        return itself_or_moved("repeat_interleave", x, memory_config)
    shape, own = list(x.shape), x.memory_config
    shape[dim] *= count
    spec = x.spec.replace(shape=shape, memory_config=memory_config or (DRAM_MEMORY_CONFIG if own.is_sharded() else own))
    if dim == -1:
        return _interleaved_columns(x, spec, count)

    def copies(place: Stored, value: Stored) -> list[Write]:
        each = moves.each_repeated(value, dim, count)
        return [Write(place.reshape(each.shape), each)]

    if x.layout is not Layout.TILE or (dim < -2 and len(shape) <= movement.KERNEL_RANK):
        return rearranged("repeat_interleave", [x], spec, copies, padding=Padding.CARRIED)
    guesses = ["bfloat16 tiles by way of rows, which changes denormals and NaN"] * (x.format is Format.BF16)
    return rearranged("repeat_interleave", [x], spec, _by_rows(x, copies), padding=Padding.ZEROS, guesses=guesses)


def _by_rows(x: Operand, writes: Writes) -> Writes:
    """The same writes, of tiles that become rows and then tiles again."""
    return lambda *values: [Write(where, repacked(each.padded(-1, 0), x)) for where, each in writes(*values)]


def _interleaved_columns(x: Operand, spec: TensorSpec, count: int) -> Call:
    """A transpose, a repeat of rows, and a transpose back."""

    def result(own: Stored, tiles: Value) -> Value:
        *batch, height, width = own.shape
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        turned = keep(repacked(tiles.permute(order).resized(height), x), x.format)
        rows = keep(moves.each_repeated(turned, -2, count), x.format).reshape([*batch, width * count, height])
        return repacked(rows.permute(order).padded(-1, 0), x)

    shows = bool(x.format.block_bits and (1, *x.shape)[-2] % BLOCK)
    return tile_by_tile("repeat_interleave", x, spec, result, shows_padding=shows)


@op(example([_X, _X, _X], 0), example([_X, _X], -2), ideal=torch.stack, verified=None)
def stack(input_tensors: Sequence[Operand], dim: int) -> Operand:
    """Joins tensors of one shape along a new dim: an `unsqueeze` of each, and a `concat`."""
    return concat([unsqueeze(each, dim) for each in input_tensors], dim)
