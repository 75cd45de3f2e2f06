"""The same elements in another shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.builder import chip_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.padding import filled
from meshtwin.ops.data_movement.rules import costs
from meshtwin.ops.data_movement.rules.movement import is_ragged
from meshtwin.ops.data_movement.rules.reshape import plan_reshape, same_tiles
from meshtwin.ops.data_movement.rules.shards import check_aligned
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.dims import dim_of, distinct_dims
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import AnyOperand, Operand
from meshtwin.spec import TILE_SIZE, CoreRangeSet, Layout, MemoryConfig, Refusal, TensorSpec, TileReshapeMapMode
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.shapes import Sizes
from meshtwin.spec.value import integer, integers

_X, _WITH_ONES = Like(), Like((2, 1, 33, 1))
_VERIFIED = "movement"


def _ideal(x: torch.Tensor, shape: Any = None, padded_shape: Any = None, logical_shape: Any = None) -> torch.Tensor:
    """Padding rows that it shows are zeros."""
    sizes = list(logical_shape if shape is None else shape)
    if -1 in sizes or math.prod(sizes) == x.numel():
        return x.reshape(sizes)
    tiles = torch.nn.functional.pad(torch.atleast_2d(x), (0, 0, 0, -(1, 1, *x.shape)[-2] % TILE_SIZE))
    return tiles.reshape(*sizes[:-2], -1, x.shape[-1])[..., : sizes[-2], : sizes[-1]]


@op(
    example(_X, [66, 70]),
    example(_X, [7, -1, 20]),
    ideal=_ideal,
    verified=_VERIFIED,
    guesses=["tiles on the host, unless the result is a view"],
)
def reshape(
    input_tensor: AnyOperand,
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
    """The same elements in another shape. It shares the input's buffer when the last dim and whole rows of tiles
    survive. A `Shape`, or a second shape, can also hide rows of tiles as padding, and show padding. A view keeps its
    shards, even if others are asked for.

    Args:
        input_tensor: On a mesh or on the host.
        shape: The new sizes, of which one may be -1.
        padded_shape: The tiles that a view is to have.
        memory_config: Where the result lies; by default, as the input does.
        pad_value: What fills the tile padding of a copy.

    Returns:
        A view of the input, or a copy.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.reshape(x, (3, -1))).tolist()
        [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]
    """
    x, given = input_tensor, logical_shape if shape is None else shape
    sizes = integers("shape", given, low=-MAX_SIZE)
    padded = None if padded_shape is None else integers("padded_shape", padded_shape)
    if (padded is not None or type(given) is Sizes) and (view := same_tiles(x.spec, sizes, padded, memory_config)):
        return Alias(x, view)
    return _reshaped("reshape", x, sizes, memory_config, None if skip_padding_fill else pad_value)


def _reshaped(
    op: str, x: Operand, shape: Sequence[int], memory_config: MemoryConfig | None = None, fill: float | None = None
) -> Call | Alias:
    spec, is_view = plan_reshape(x.spec, tuple(shape), memory_config)
    if is_view:
        return Alias(x, spec)
    if chip := chip_of(x):
        check_aligned(op, spec, chip)

    def result(value: Stored, *_: Value) -> Value:
        return in_shape(value, spec)

    guesses = ["tiles on the host, which TTNN does not rearrange"] * (x.on_host and x.layout is Layout.TILE)
    if fill is not None and is_ragged(spec):
        return tile_by_tile(
            op, x, spec, lambda *values: filled(result(*values), spec, fill), guesses=guesses, cost=costs.reshape
        )
    padding = Padding.ZEROS if x.format.block_bits else Padding.UNKNOWN
    return rearranged(op, [x], spec, whole(result), padding=padding, guesses=guesses, cost=costs.reshape)


def in_shape(value: Stored, spec: TensorSpec) -> Value:
    moved, format = value.reshape((1, 1, *spec.shape)[-max(len(spec.shape), 2) :]).padded(-1, 0), value.array.format
    return pack(moved, format) if format.block_bits else moved


@op(example(_X, 1), example(_X, -1), ideal=torch.unsqueeze, verified=_VERIFIED)
def unsqueeze(input_tensor: AnyOperand, dim: int) -> Call | Alias:
    """Inserts a dim of size 1 at `dim`, by a `reshape`."""
    shape = input_tensor.shape
    if not -len(shape) - 1 <= integer("dim", dim, low=-MAX_SIZE) <= len(shape):
        raise Refusal(
            f"dim is {dim}, which is no place for a new dim of {list(shape)}; use {-len(shape) - 1} to {len(shape)}"
        )
    dim %= len(shape) + 1
    return _reshaped("unsqueeze", input_tensor, [*shape[:dim], 1, *shape[dim:]])


@op(example(_X), ideal=lambda x: x[(None,) * (4 - x.ndim)], verified=_VERIFIED)
def unsqueeze_to_4D(tensor: AnyOperand) -> Call | Alias:
    """Puts dims of size 1 in front until there are four, by a `reshape`."""
    shape = tensor.shape
    if len(shape) > 4:
        raise Refusal(f"tensor is {list(shape)}, which has more than 4 dims; use reshape or squeeze")
    return _reshaped("unsqueeze_to_4D", tensor, (1, 1, 1, 1, *shape)[-4:])


@op(example(_WITH_ONES), example(_WITH_ONES, [0, 1]), ideal=torch.squeeze, verified=_VERIFIED)
def squeeze(input_tensor: AnyOperand, dim: Any = None) -> Call | Alias:
    """Removes those of one, several or all dims whose size is 1, by a `reshape`."""
    shape = input_tensor.shape
    dims: Sequence[int] = range(len(shape))
    if dim is not None:
        dims = distinct_dims("dim", dim, shape) if isinstance(dim, Sequence) else [dim_of("dim", dim, shape or (1,))]
    return _reshaped("squeeze", input_tensor, [size for i, size in enumerate(shape) if size != 1 or i not in dims])


@op(example(Like((2, 3, 33, 70)), [6, 33, -1]), ideal=torch.reshape, verified=None)
def view(input_tensor: Operand, shape: Sequence[int]) -> Alias:
    """The same buffer in another shape: a `reshape` that is refused if it would copy."""
    x = input_tensor
    spec, is_view = plan_reshape(x.spec, integers("shape", shape, low=-MAX_SIZE), None)
    if not is_view:
        raise Refusal(
            f"{list(spec.shape)} is no view of {x.spec}: the last dim must stay, and so must whole rows of tiles; "
            "use reshape"
        )
    return Alias(x, spec)
