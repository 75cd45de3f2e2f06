"""gather and scatter."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch

from meshtwin.backends.protocol import Backend
from meshtwin.ops._define import arguments
from meshtwin.ops._define.computed import computed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise.operands import check_same_dtype
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call, Operand, common_devices, destination, on_mesh
from meshtwin.runtime.source import warn
from meshtwin.spec import CoreRangeSet, DataType, HazardWarning, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS
from meshtwin.spec.value import flag

_LONGEST_TILED = 256  # along the dim, of a scatter's tiled 32-bit integers
_REDUCTIONS = {"add": "sum", "multiply": "prod"}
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
    example(Like(), 1, _INDEX),
    example(_ROWS, -1, _INDEX._replace(layout=_ROWS.layout)),
    ideal=torch.gather,
    verified=None,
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
    """As PyTorch's. An index outside the dim is a hazard, and gives 0 here."""
    x, index = reads = on_mesh("input", input), on_mesh("index", index)
    arguments.output_options(None, memory_config, sub_core_grids)
    if flag("sparse_grad", sparse_grad):
        raise Refusal("TTNN's gather takes no sparse_grad; leave it out")
    dim, given = _check_index(x, index, dim), destination("out", out, x, common_devices(*reads))
    memory = requested("out", given, None, memory_config)[1] or x.memory_config
    spec, size = x.spec.replace(shape=index.shape, memory_config=memory), x.shape[dim]
    if given is not None:
        check_destination("out", given, spec)

    def pick(_: Backend, values: torch.Tensor, places: torch.Tensor) -> list[torch.Tensor]:
        if (outside := (places < 0) | (places >= size)).any():
            warn(f"index holds {places[outside][0]}, but dim {dim} has {size}; the chip gives anything", HazardWarning)
            values = torch.cat(
                [values, values.new_zeros(*values.shape[: dim + 1], 1, *values.shape[dim + 2 :])], dim + 1
            )
        return [values.gather(dim + 1, places.long().masked_fill(outside, size))]

    return computed("gather", reads, [(spec, out)], pick, guesses=["block floats"] * (x.dtype in BLOCK_FLOATS))


def _ideal(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, reduce: str = "") -> torch.Tensor:
    return x.scatter_reduce(dim, index, src, _REDUCTIONS[reduce]) if reduce else x.scatter(dim, index, src)


@op(example(_X, 1, _INDEX, _X), example(_X, -1, _INDEX, _X, reduce="multiply"), ideal=_ideal, verified=None)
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
    """As PyTorch's, in the order of `index`, and in float32. An index outside the dim is skipped."""
    x, index, src = reads = on_mesh("input", input), on_mesh("index", index), on_mesh("src", src)
    arguments.output_options(None, memory_config, sub_core_grids)
    if reduce is not None and not (isinstance(reduce, str) and reduce in _REDUCTIONS):
        raise Refusal(f"reduce is {reduce!r}; use None, 'add' or 'multiply'")
    dim = _check_index(x, index, dim, src)
    check_same_dtype("scatter", (x, src))
    _check_storage(reads, dim)
    dtype = DataType.BFLOAT16 if x.dtype in BLOCK_FLOATS else x.dtype  # TTNN goes by way of rows
    spec, size = x.spec.replace(dtype=dtype, memory_config=memory_config or x.memory_config), x.shape[dim]

    def put(_: Backend, values: torch.Tensor, places: torch.Tensor, new: torch.Tensor) -> list[torch.Tensor]:
        kind = torch.int64 if x.dtype in INTEGERS else torch.float32
        spare = values.new_zeros(*values.shape[: dim + 1], 1, *values.shape[dim + 2 :])  # takes what is skipped
        places = places.long().masked_fill((places < 0) | (places >= size), size)
        result = _ideal(torch.cat([values, spare], dim + 1).to(kind), dim + 1, places, new.to(kind), reduce or "")
        return [result.narrow(dim + 1, 0, size)]

    guesses = ["floats that are reduced, or that have blocks"]
    is_guess = x.dtype in BLOCK_FLOATS or (reduce is not None and x.dtype not in INTEGERS)
    return computed("scatter", reads, [(spec, None)], put, guesses=guesses * is_guess)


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


@op(example(_ROWS, 1, _INDEX, _ROWS), example(_X, -1, _INDEX, _X), ideal=torch.scatter_add, verified=None)
def scatter_add(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """`scatter` with `reduce="add"`."""
    rule = inspect.unwrap(scatter)
    return rule(input, dim, index, src, memory_config=memory_config, reduce="add", sub_core_grids=sub_core_grids)
