"""Ops that surround a tensor with a value, or put it into the padding of its tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.ops._define import dense
from meshtwin.ops._define.declaration import SUB_CORE_GRIDS, Like, example, keyword, op
from meshtwin.ops.data_movement.calls import rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.data_movement.rules import movement, shards
from meshtwin.programs import conversions, moves
from meshtwin.programs.values import Stored, Value, constant
from meshtwin.programs.words import bfloat16_bits, chop8, fit
from meshtwin.runtime.calls import Alias, Call, result_of
from meshtwin.runtime.operands import AnyOperand, Operand
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import integers

_X = Like()
Margins = Sequence[Sequence[int]]


def filled(x: Value, spec: TensorSpec, number: float) -> Value:
    """The whole tiles of a tensor of `spec`, with `number` in their padding."""
    return _narrowed(_filled_wide(x, spec, number), spec.dtype)


def _filled_wide(x: Value, spec: TensorSpec, number: float) -> Value:
    """Block floats are filled as bfloat16."""
    format, size = format_of(spec.dtype), (1, 1, *spec.shape)[-2:]
    fill = constant(dense.word_of(number, spec.dtype)) if format.is_32_bit else chop8(constant(number))
    x = x.window(-2, 0, whole_tiles(size[0]))
    return moves.filled(fit(x) if format.block_bits else x, size, fill, format) if movement.is_ragged(spec) else x


def _narrowed(x: Value, dtype: DataType) -> Value:
    return conversions.typecast(x, DataType.BFLOAT16, dtype) if format_of(dtype).block_bits else x


def _fill(op: str, x: Operand, number: float, spec: TensorSpec, doubts: Sequence[str] = ()) -> Call:
    """In place, unless `x` is a block float. Only then may `spec` be another than its own."""
    movement.check_fillable(x.spec)
    into, guesses = None if x.format.block_bits else x, movement.unsure_filler(number, x.dtype)
    return tile_by_tile(op, x, spec, lambda own, _: filled(own, x.spec, number), into, guesses=[*guesses, *doubts])


@op(
    example(_X, 0.0),
    example(Like(dtype=DataType.BFLOAT16), 1.5),
    ideal=lambda x, _: x,
    verified="movement",
    guesses=["integers, with a value that is negative, fractional, or beyond the dtype or 2²⁴"],
)
def fill_implicit_tile_padding(
    input_tensor: Operand, fill_value: float, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """Puts `fill_value` into the part of the tiles that lies beyond the shape. It works in place, but for block floats,
    and ignores `memory_config`."""
    x, number = input_tensor, fill_value
    if x.layout is not Layout.TILE:
        raise Refusal(f"input_tensor is {x.layout}, which has no tile padding; use to_layout with a pad_value")
    if not movement.is_ragged(x.spec):
        return Alias(x, x.spec)
    return _fill("fill_implicit_tile_padding", x, number, x.spec)


def _ideal_pad(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    def by_margins(padding: Margins, value: float) -> torch.Tensor:
        return torch.nn.functional.pad(x, [size for pair in reversed(padding) for size in pair], value=value)

    def by_shape(output_padded_shape: Sequence[int], input_tensor_start: Sequence[int], value: float) -> torch.Tensor:
        sizes = zip(output_padded_shape, input_tensor_start, x.shape, strict=True)
        return by_margins([(before, whole - before - size) for whole, before, size in sizes], value)

    return (by_margins if len(args) + len(kwargs) == 2 else by_shape)(*args, **kwargs)


def _to_shape(
    input_tensor: AnyOperand,
    output_padded_shape: Sequence[int],
    input_tensor_start: Sequence[int],
    value: float,
    **options: Any,
) -> Operand:
    x, shape, start = input_tensor, Sizes(output_padded_shape), integers("input_tensor_start", input_tensor_start)
    margins = [(before, whole - before - size) for whole, before, size in zip(shape, start, x.shape, strict=False)]
    if not len(shape) == len(start) == len(x.shape) or any(after < 0 for _, after in margins):
        raise Refusal(f"{list(x.shape)} at {list(start)} does not fit in output_padded_shape {list(shape)}")
    return pad(x, margins, value, **options)


@op(
    example(_X, [(0, 3), (0, 40)], 1.5),
    example(_X, [(0, 3), (0, 4)], -2.0),
    example(Like(layout=Layout.ROW_MAJOR), [(1, 0), (2, 3), (5, 40)], 0.0),
    ideal=_ideal_pad,
    verified="movement",
    options=[keyword("use_multicore", bool, True), keyword("memory_config", MemoryConfig), SUB_CORE_GRIDS],
    overloads=[_to_shape],
    guesses=[
        "integers, with a value that is negative, fractional, or beyond the dtype or 2²⁴",
        "new tiles for a tiled vector",
        "tiles on the host",
    ],
)
def pad(input_tensor: AnyOperand, padding: Margins, value: float, **options: Any) -> Call | Alias | Operand:
    """Surrounds a tensor with a value. Takes `(padding, value)`, or `(output_padded_shape, input_tensor_start, value)`.
    Tiles take no padding in front, and the value also lands in the input's own tile padding.

    Args:
        input_tensor: On a mesh or on the host.
        padding: A pair (before, after) for each of the last dims, in the shape's order.
        value: What the new elements hold.
        memory_config: Where the result lies; by default, as the input does.

    Returns:
        The larger tensor. If its tiles are the input's, it shares their buffer.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.pad(x, [(0, 0), (0, 1)], 9.0)).tolist()
        [[0.0, 1.0, 2.0, 9.0], [3.0, 4.0, 5.0, 9.0]]
    """
    x, margins = input_tensor, movement.margins(input_tensor.shape, padding)
    shape = [size + sum(margin) for size, margin in zip(x.shape, margins, strict=True)]
    if x.shape == shape:
        return Alias(x, x.spec)
    spec, asked = x.spec.replace(shape=shape), options["memory_config"]
    if x.on_host:
        return _pad_rows(x, spec.replace(memory_config=asked or x.memory_config), margins, value)
    if x.layout is Layout.TILE and any(before for before, _ in margins):
        raise Refusal(f"padding is {margins}, but tiles take none in front; pad in ROW_MAJOR_LAYOUT, or use concat")
    if x.layout is Layout.TILE and spec.padded_shape == x.spec.padded_shape:
        return _within_tiles(x, spec, asked or x.memory_config, value)
    spec = spec.replace(memory_config=shards.of_pad(x.spec, spec, asked, x.mesh_spec.machine.chip))
    is_sharded = x.memory_config.is_sharded() or spec.memory_config.is_sharded()
    if options["sub_core_grids"] is not None and (is_sharded or not options["use_multicore"]):
        raise Refusal("sub_core_grids needs use_multicore=True and interleaved tensors; leave it out")
    if x.layout is not Layout.TILE:
        return _pad_rows(x, spec, margins, value)
    return _pad_tiles(x, spec, margins, value, options["use_multicore"])


def _filler(x: Operand, number: float, doubled: bool, remedy: str) -> tuple[int, list[str]]:
    """The word that new elements get, and the hazard if it is not the one asked for."""
    word = dense.word_of(number, x.dtype)
    if not doubled or x.format is not Format.F32 or x.on_host:
        return word, []
    twice = bfloat16_bits(number) >> 16 | bfloat16_bits(number)
    problem = f"pad puts the bfloat16 bits of {number} twice into each new float32 element, as TTNN does: {twice:#010x}"
    return twice, [f"{problem}. Pad with 0, or {remedy}"] * (twice != word)


def _pad_rows(x: Operand, spec: TensorSpec, margins: Margins, number: float) -> Call:
    word, hazards = _filler(x, number, True, "in TILE_LAYOUT")
    writes = whole(lambda value: _narrowed(moves.surrounded(value, margins, word), x.dtype))
    guesses = ["tiles on the host"] * (x.layout is Layout.TILE) + movement.unsure_filler(number, x.dtype)
    return rearranged("pad", [x], spec, writes, hazards=hazards, guesses=guesses)


def _pad_tiles(x: Operand, spec: TensorSpec, margins: Margins, number: float, use_multicore: bool) -> Call:
    movement.check_fillable(x.spec)
    if x.dtype is DataType.BFLOAT4_B:
        raise Refusal(f"padding {margins} needs new tiles, which bfloat4_b cannot have; typecast to bfloat16 first")
    if x.format.block_bits or not movement.is_ragged(x.spec):
        return _new_tiles(x, spec, number, use_multicore)

    return _new_tiles(result_of(_fill("pad", x, number, x.spec, _unsure_vector(x))), spec, number, use_multicore)


def _unsure_vector(x: Operand) -> list[str]:
    return ["a tiled vector that needs new tiles, which TTNN does not add"] * (len(x.shape) == 1)


def _within_tiles(x: Operand, spec: TensorSpec, memory: MemoryConfig, number: float) -> Call | Operand:
    """`memory` counts only if it takes the result into shards that it gives, or out of them."""
    is_moved = (memory.shard_spec is None) != (x.memory_config.shard_spec is None)
    if x.format.block_bits:
        return _fill("pad", x, number, spec.replace(memory_config=memory) if is_moved else spec)
    result = result_of(Alias(result_of(_fill("pad", x, number, x.spec)), spec))
    return to_memory_config(result, memory) if is_moved else result


def _new_tiles(x: Operand, spec: TensorSpec, number: float, use_multicore: bool) -> Call:
    word, hazards = _filler(x, number, not use_multicore, "with use_multicore=True")
    margins = [(0, new - old) for new, old in zip(spec.padded_shape, x.spec.padded_shape, strict=True)]

    def result(own: Stored, _: Value) -> Value:
        tiles = _filled_wide(own, x.spec, number).resized(x.spec.padded_shape[-1])
        return _narrowed(moves.surrounded(tiles, margins, word), x.dtype)

    guesses = _unsure_vector(x) + movement.unsure_filler(number, x.dtype)
    return tile_by_tile("pad", x, spec, result, hazards=hazards, guesses=guesses)
