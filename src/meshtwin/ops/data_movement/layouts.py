"""Between rows and tiles."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.backends.formats import format_of
from meshtwin.ops._define import dense
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.conversion import check_floats, converted_on_host, ignoring_dtype, unchanged
from meshtwin.ops.data_movement.rules import costs, shards
from meshtwin.ops.data_movement.rules.movement import in_rows, is_ragged
from meshtwin.programs.kernel import pack
from meshtwin.programs.moves import through_register
from meshtwin.programs.values import Stored, Value
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import AnyOperand, Operand, check_full_tile
from meshtwin.spec import TILE_SIZE, CoreRangeSet, DataType, Layout, MemoryConfig, Refusal, Tile
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.tensor import FULL_TILE
from meshtwin.spec.value import integers

_TILES, _ROWS = Like(), Like(layout=Layout.ROW_MAJOR)


@op(example(_TILES, Layout.ROW_MAJOR), example(_ROWS, Layout.TILE), ideal=unchanged, verified="movement", any_tile=True)
def to_layout(
    tensor: AnyOperand,
    layout: Layout,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    pad_value: float = 0.0,
) -> Call | Alias:
    """Changes rows to tiles of 32x32, or tiles to rows. bfloat8_b becomes bfloat16 in rows. A tensor that has the
    layout is returned, whatever else is asked.

    Args:
        tensor: On a mesh or on the host.
        layout: `TILE_LAYOUT` or `ROW_MAJOR_LAYOUT`.
        dtype: A float type for the new tiles.
        memory_config: Where the result lies; by default, as the input does.
        pad_value: What fills the new tiles beyond the shape.

    Returns:
        The same values and shape, in that layout.

    Example:
        >>> rows = ttnn.from_torch(torch.ones(2, 3), ttnn.bfloat16, device=device)
        >>> tiles = ttnn.to_layout(rows, ttnn.TILE_LAYOUT)
        >>> list(tiles.shape), list(tiles.padded_shape)
        ([2, 3], [32, 32])
    """
    x, fill = tensor, pad_value
    if layout is x.layout:
        return ignoring_dtype("to_layout", "layout", x, dtype)
    x.spec.replace(dtype=DataType.FLOAT32, layout=layout)  # which refuses Layout.INVALID
    if x.on_host:
        return _on_host(x, layout, dtype or x.dtype, memory_config, fill)
    check_full_tile("to_layout on a mesh", x)
    if layout is Layout.TILE:
        return _to_tiles("to_layout", x, dtype, memory_config, fill)
    return _to_rows("to_layout", x, dtype, memory_config)


def _on_host(x: Operand, layout: Layout, dtype: DataType, memory: MemoryConfig | None, fill: float) -> Call | Alias:
    if x.dtype in BLOCK_FLOATS:
        remedy = "typecast it to bfloat16 first"
        if is_ragged(x.spec):
            raise Refusal(
                f"a host tensor of {x.dtype} with tile padding, {list(x.shape)}, cannot become rows; {remedy}"
            )
        return Alias(x, hazards=[f"a host tensor of {x.dtype} stays in tiles, as in TTNN; to get rows, {remedy}"])
    spec = x.spec.replace(dtype=dtype, layout=layout, memory_config=memory or x.memory_config)
    return converted_on_host("to_layout", x, spec, dense.pad_value_for(dtype, fill))


def _to_rows(op: str, x: Operand, dtype: DataType | None, memory: MemoryConfig | None) -> Call:
    own = in_rows(x.dtype, f"{op} asks for rows")
    if dtype not in (None, own, x.dtype):
        raise Refusal(f"dtype is {dtype}, but rows of {x.dtype} are {own}; leave dtype out, and typecast the result")
    spec = x.spec.replace(dtype=own, layout=Layout.ROW_MAJOR)
    spec = spec.replace(memory_config=shards.in_rows(x.spec, memory))
    return rearranged(op, [x], spec, whole(lambda value: through_register(value, x.format)), cost=costs.to_other_layout)


def _to_tiles(
    op: str,
    x: Operand,
    dtype: DataType | None,
    memory: MemoryConfig | None,
    fill: float = 0.0,
    padded_shape: Sequence[int] | None = None,
) -> Call:
    spec = x.spec.replace(dtype=dtype or x.dtype, layout=Layout.TILE, memory_config=memory or x.memory_config)
    check_floats(op, x.dtype, spec.dtype)
    word = dense.word_of(fill, x.dtype)
    if padded_shape is not None:
        spec = spec.replace(memory_config=shards.of_tilize(x.spec, spec.memory_config, padded_shape))
        spec = spec.padded_to(padded_shape, surplus=word if spec.dtype is x.dtype else None)

    def result(value: Stored, *_: Value) -> Value:
        padded = value.padded(-1, word).padded(-2, word) if word else value.padded(-1, 0)
        return pack(through_register(padded, x.format), format_of(spec.dtype))

    if word:
        return tile_by_tile(op, x, spec, result, cost=costs.to_other_layout)
    return rearranged(op, [x], spec, whole(result), padding=Padding.ZEROS, cost=costs.to_other_layout)


def _in_layout(layout: Layout, x: Operand) -> Operand:
    if x.layout is not layout:
        raise Refusal(f"input_tensor is {x.layout}, but this op takes only {layout}; to_layout takes either")
    return x


@op(example(Like((2, 32, 64), layout=Layout.ROW_MAJOR)), ideal=unchanged, verified="movement")
def tilize(
    input_tensor: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    use_multicore: bool = True,
    use_low_perf: bool = False,
    tile: Tile | None = FULL_TILE,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Changes rows to tiles, which they must fill. `to_layout` takes any shape."""
    x = _in_layout(Layout.ROW_MAJOR, input_tensor)
    if tile not in (None, FULL_TILE):
        raise NotImplementedError(f"tilize is not implemented for {tile}; pass the tile to from_torch")
    if is_ragged(x.spec.replace(layout=Layout.TILE)):
        raise Refusal(f"input_tensor is {list(x.shape)}, which fills no whole tiles; use tilize_with_zero_padding")
    return _to_tiles("tilize", x, dtype, memory_config)


@op(example(_ROWS), ideal=unchanged, verified="movement")
def tilize_with_zero_padding(
    input_tensor: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    output_dtype: DataType | None = None,
    use_multicore: bool = True,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Changes rows of any shape to tiles, and fills the rest of those with zeros."""
    return _to_tiles(
        "tilize_with_zero_padding", _in_layout(Layout.ROW_MAJOR, input_tensor), output_dtype, memory_config
    )


@op(example(_ROWS, [2, 64, 96], 1.5), ideal=lambda x, *_: x, verified="experts")
def tilize_with_val_padding(
    input_tensor: Operand,
    output_tensor_shape: Sequence[int],
    pad_value: float,
    *,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    use_multicore: bool = True,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Changes rows to tiles, and fills the rest of those with `pad_value`. `output_tensor_shape` is the result's
    padded shape. Tiles beyond those that hold values take memory, but only `to_torch_with_padded_shape` shows them."""
    x, asked = _in_layout(Layout.ROW_MAJOR, input_tensor), [*integers("output_tensor_shape", output_tensor_shape)]
    least = [*x.spec.replace(layout=Layout.TILE).padded_shape]
    if len(asked) != len(least) or any(map(int.__lt__, asked, least)) or any(x % TILE_SIZE for x in asked[-2:]):
        raise Refusal(f"output_tensor_shape is {asked}; give whole tiles that hold {list(x.shape)}, such as {least}")
    return _to_tiles("tilize_with_val_padding", x, dtype, memory_config, pad_value, asked)


@op(example(_TILES), ideal=unchanged, verified="movement")
def untilize(
    input_tensor: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    use_multicore: bool = True,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Changes tiles to rows, without their padding. bfloat8_b becomes bfloat16."""
    return _to_rows("untilize", _in_layout(Layout.TILE, input_tensor), None, memory_config)
