"""gather and scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.programs.conversions import wrapped
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import InTurn, Write
from meshtwin.programs.moves import along, through_register, with_dim_at
from meshtwin.programs.values import Value, within
from meshtwin.programs.words import even8, plus, times
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.rules.operands import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import TILE_SIZE, CoreRangeSet, DataType, HazardWarning, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS

_LONGEST_TILED = 256  # along the dim, of a scatter's tiled 32-bit integers
_REDUCTIONS = {"add": "sum", "multiply": "prod"}
_COMBINATIONS = {"add": (plus, Value.__add__), "multiply": (times, Value.__mul__)}  # of floats, and of integers
_X, _ROWS = Like(dtype=DataType.BFLOAT16), Like((2, 33, 70), -9, 9, DataType.INT32, Layout.ROW_MAJOR)
_INDEX = Like((2, 5, 6), 0, 6, DataType.UINT32)


def _check_index(x: Operand, index: Operand, dim: int, src: Operand | None = None) -> int:
    dim = dim_of("dim", dim, x.shape)
    if index.dtype not in INTEGERS:
        raise Refusal(f"index is {index.dtype}; convert it to uint32 with typecast")
    for other, free in ((x, dim), *([] if src is None else [(src, None)])):
        sizes = enumerate(zip(index.shape, other.shape, strict=False))
        if len(index.shape) != len(other.shape) or any(a > b and at != free for at, (a, b) in sizes):
            raise Refusal(
                f"index is {list(index.shape)} and {other.name} is {list(other.shape)}; give them one rank, and make "
                f"index no larger{'' if free is None else f', except along dim {dim}'}"
            )
    return dim


@op(
    example(_X, 1, _INDEX),
    example(_ROWS, -1, _INDEX._replace(layout=_ROWS.layout)),
    ideal=torch.gather,
    verified="experts",
)
def gather(
    input: Operand,
    dim: int,
    index: Operand,
    *,
    sparse_grad: bool = False,
    memory_config: MemoryConfig | None = None,
    out: Operand | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Picks along `dim` the elements that `index` names, as `torch.gather` does. An index outside the dim is a hazard,
    and gives 0 here. Along any dim but the last, the result lies where `index` does."""
    x, index = reads = input, index
    if sparse_grad:
        raise Refusal("TTNN's gather takes no sparse_grad; leave it out")
    dim, given = _check_index(x, index, dim), destination("out", out, x, common_devices(*reads))
    hazards = _garbage_of_block_floats(x, index, dim)
    check_dtype(index, (DataType.UINT32, DataType.UINT16))
    if index.layout is not x.layout:
        raise Refusal(f"index is {index.layout} and input is {x.layout}; give them one layout with to_layout")
    if x.layout is Layout.TILE and len(x.shape) == 1:
        raise Refusal(f"input is a tiled vector, {list(x.shape)}; give it and index a second dim with unsqueeze")
    memory = requested("out", given, None, memory_config)[1] or x.memory_config
    if given is None and dim < len(x.shape) - 1:
        memory = index.memory_config
    spec, size = x.spec.replace(shape=index.shape, memory_config=memory), x.shape[dim]
    if given is not None:
        check_destination("out", given, spec)

    builder = Builder.of(reads, spec)
    values, places = builder.inputs
    listed = places.reshape((math.prod(places.shape[:-1]), places.shape[-1]))
    message = f"index holds {{value}}, but dim {dim} has {size}; the chip gives anything"
    builder.run(findings=[Finding(~within(listed, size), listed, message, HazardWarning)])
    picked = along(values, dim, places)
    if dim < len(x.shape) - 1:  # TTNN transposes
        picked = through_register(picked, x.format)
    builder.run(Write(builder.results[0], pack(picked, x.format) if x.format.block_bits else picked))
    return call_of("gather", reads, [spec], builder.launches, [out], hazards=hazards)


def _garbage_of_block_floats(x: Operand, index: Operand, dim: int) -> list[str]:
    """The kernel takes a tile for 1,024 bytes, and so never writes its last 64: the right half of the last 4 rows."""
    if x.dtype not in BLOCK_FLOATS:
        return []
    fault, remedy = f"input is {x.dtype}, from which the chip gathers garbage", "typecast input to bfloat16 first"
    rows = (1, *index.shape)[-1 if dim == len(x.shape) - 2 else -2]
    if rows > TILE_SIZE - 4 and index.shape[dim] > TILE_SIZE // 2:
        raise Refusal(f"{fault}, and a result of {list(index.shape)} would even show what L1 held before; {remedy}")
    return [f"{fault}. Here it gives the values that were meant; {remedy}"]


def _ideal(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str = "") -> torch.Tensor:
    return x.scatter_reduce(dim, index, src, _REDUCTIONS[reduce]) if reduce else x.scatter(dim, index, src)


@op(
    example(_X, 1, _INDEX, _X),
    example(_X, -1, _INDEX, _X, reduce="multiply"),
    ideal=_ideal,
    verified="experts",
    guesses=["float32 with a `reduce`"],
)
def scatter(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    reduce: str | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """A copy of `input` with `src` written along `dim` where `index` says, as by `torch.scatter`: in the order of
    `index`, and in float32. An index outside the dim is skipped."""
    x, index, src = reads = input, index, src
    if reduce is not None and reduce not in _REDUCTIONS:
        raise Refusal(f"reduce is {reduce!r}; use None, 'add' or 'multiply'")
    dim = _check_index(x, index, dim, src)
    dtype, src_dtype = (DataType.BFLOAT16 if each.dtype in BLOCK_FLOATS else each.dtype for each in (x, src))
    if dtype is not src_dtype:  # TTNN goes by way of rows
        raise Refusal(f"input is {x.dtype} and src is {src.dtype}; give them one dtype with typecast")
    _check_storage(reads, dim)
    spec = x.spec.replace(dtype=dtype, memory_config=memory_config or x.memory_config)

    builder, is_whole = Builder.of(reads, spec), x.dtype in INTEGERS
    # With `dim` first, each lane has a line of its own, whose turns cannot meet another's.
    values, places, new = (with_dim_at(each.reshape((1, *each.shape)), dim + 1, 0) for each in builder.inputs)
    lines = builder.scratch(values.shape, Format.F32)

    def put(turn: Affine) -> list[Write]:
        place = along(lines, 0, places.window(0, turn))
        value = new.window(0, turn).view(place.shape, tuple)
        return [Write(place, value if reduce is None else _COMBINATIONS[reduce][is_whole](place, value))]

    result = with_dim_at(lines, 0, dim + 1).padded(-1, 0)
    if reduce is not None:
        result = wrapped(result, dtype) if is_whole else result if dtype is DataType.FLOAT32 else even8(result)
    builder.run(Write(lines, values), InTurn(places.shape[0], put), Write(builder.results[0], result))
    is_guess = reduce is not None and dtype is DataType.FLOAT32
    return call_of("scatter", reads, [spec], builder.launches, guesses=["float32 that is reduced"] * is_guess)


def _check_storage(reads: Sequence[Operand], dim: int) -> None:
    for each in reads:
        if each.memory_config.is_sharded():
            raise Refusal(f"{each.name} is sharded, which scatter does not take; use sharded_to_interleaved")
        too_long = each.dtype in (DataType.INT32, DataType.UINT32) and each.shape[dim] > _LONGEST_TILED
        if each.layout is Layout.TILE and (too_long or each.dtype is DataType.FLOAT32):
            raise Refusal(
                f"{each.name} is {each.spec}, but scatter takes tiles neither of {DataType.FLOAT32} nor of over "
                f"{_LONGEST_TILED} 32-bit integers along dim; use to_layout({each.name}, ROW_MAJOR_LAYOUT)"
            )


@op(
    example(_ROWS, 1, _INDEX, _ROWS),
    example(_X, -1, _INDEX, _X),
    ideal=torch.scatter_add,
    verified=None,
    guesses=["float32"],
)
def scatter_add(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Operand:
    """A copy of `input` with `src` added along `dim` where `index` says: `scatter` with `reduce="add"`."""
    return scatter(input, dim, index, src, memory_config=memory_config, reduce="add", sub_core_grids=sub_core_grids)
