"""argmax, topk and sort. A program makes keys; then the chip's network ranks them, or the back end does, stably."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import Builder, Finding, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.reduction import networks
from meshtwin.ops.reduction.networks import stored
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import along, with_dim_at
from meshtwin.programs.values import Stored, Value, equal, select
from meshtwin.programs.words import MAGNITUDE, NAN, SIGN, flush, is_nan, is_zero, order
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.reductions import argmax_spec, check_dtype, topk_cores, topk_specs
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import Indices
from meshtwin.runtime.launches import Select
from meshtwin.runtime.operands import Operand, common_devices, destination, spec_of
from meshtwin.spec import (
    TILE_SIZE,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    TensorSpec,
    Topic,
    UnverifiedWarning,
)
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.value import integer

_MOST_SORTED_ON_ONE_CORE = 2048
_DISTINCT = Like(dtype=DataType.FLOAT32)


@op(
    example(_DISTINCT, -1),
    example(_DISTINCT, 1, True),
    example(_DISTINCT._replace(layout=Layout.ROW_MAJOR)),
    ideal=torch.argmax,
    verified="reductions",
)
def argmax(
    input_tensor: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    sub_core_grids: CoreRangeSet | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    enable_secondary_dm: bool | None = None,
) -> Call:
    """The first index of the largest value, as row-major uint32. NaN is largest.

    Args:
        input_tensor: An interleaved tensor on a device.
        dim: The dim to search. Without one, a row-major input is searched as a whole.
        keepdim: Whether that dim stays, with size 1.
        memory_config: Where the result lies; by default, as the input does.
        output_tensor: A tensor to write the result into.

    Returns:
        The indices.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[1.0, 7.0, 7.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.argmax(x, dim=-1)).tolist()
        [1]
    """
    x = input_tensor
    into = destination("output_tensor", output_tensor, x, x.devices)
    spec, dims = argmax_spec(x.spec, dim, keepdim, memory_config, into)

    builder = Builder.of([x], spec)
    values: Value = builder.inputs[0] if len(dims) == 1 else builder.inputs[0].reshape([math.prod(x.shape)])
    if x.format is not Format.INTEGER:
        values = select(is_nan(values), NAN, select(is_zero(values), 0, values))
    if 0 not in spec.shape:
        places = ranked(builder, with_dim_at(values, dims[0], -1), x.dtype, 1, largest=True)
        builder.run(Write(builder.results[0], places.reshape(spec.shape).padded(-1, 0)))
    return call_of("argmax", [x], [spec], builder.launches, [output_tensor], topologies=[x.topology])


@op(
    example(_DISTINCT),
    example(_DISTINCT, 5, 1, False),
    ideal=lambda x, k=32, dim=-1, largest=True, sorted=True, stable=False: list(torch.topk(x, k, dim, largest)),
    verified="reductions",
    returns=list[Operand],
    guesses=[
        "ties without `stable=True`, for more than 32 on many cores",
        "ties without `stable=True`, with an `indices_tensor` whose rows are not two or more whole tiles",
    ],
)
def topk(
    input_tensor: Operand,
    k: int = 32,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    indices_tensor: Operand | None = None,
    output_tensor: Sequence[Operand] | None = None,
    stable: bool = False,
) -> Call:
    """The `k` largest values along `dim`, and their indices. Equal values come in the order of the chip's network.

    Args:
        input_tensor: Interleaved tiles of floats.
        k: How many to keep.
        dim: The dim to search.
        largest: If false, the smallest are kept.
        sorted: Has no effect: the best always comes first.
        indices_tensor: Labels to return in place of the positions.
        stable: Whether equal values come in the order of their indices.

    Returns:
        [values, indices]. The indices are uint16, or uint32 for float32 and beyond 65,536 values.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[1.0, 7.0, 3.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> [ttnn.to_torch(each).tolist() for each in ttnn.topk(x, k=2)]
        [[[7.0, 3.0]], [[1, 2]]]
    """
    x = input_tensor
    k, dim = integer("k", k), dim_of("dim", dim, x.shape or (1,))
    reads = [x] if indices_tensor is None else [x, indices_tensor]
    if stable and indices_tensor is not None:
        raise Refusal("stable is True, but equal values have no order by an indices_tensor; leave one of the two out")
    devices, into = (
        common_devices(*reads),
        (None, None) if output_tensor is None else output_tensor,
    )
    if len(into) != 2:
        raise TypeError(f"output_tensor has {len(into)} tensors; give (values, indices)")
    given = [destination("output_tensor", each, x, devices) for each in into]
    specs = topk_specs(x.spec, k, dim, memory_config, spec_of(indices_tensor), given)
    width, machine = (x.shape or (1,))[dim], x.mesh_spec.machine
    is_network = width >= networks.PAIR and width % TILE_SIZE == 0
    if stable or not (is_network or indices_tensor is not None):
        return _in_order("topk", reads, specs, into, dim, largest)
    grid = machine.grid if sub_core_grids is None else sub_core_grids.bounding_box().grid_size()
    cores = topk_cores(x.shape, dim, k, grid.x, grid.y)
    if not is_network or (cores > 1 and k > TILE_SIZE):
        return _in_order("topk", reads, specs, into, dim, largest, guessed=True)

    def network(builder: Builder, keys: Value) -> Value:
        if cores > 1:
            return networks.best_by_tournament(builder, stored(builder, keys), cores, largest)
        return networks.best_on_one_core(builder, stored(builder, keys), k, largest)

    return _in_order("topk", reads, specs, into, dim, largest, network)


@op(
    example(_DISTINCT),
    example(Like(dtype=DataType.BFLOAT16), 1, True, True),
    ideal=lambda x, dim=-1, descending=False, stable=True: list(x.sort(dim=dim, descending=descending, stable=True)),
    returns=list[Operand],
    verified="audit",
    guesses=["block floats", "ties without `stable=True`, in uint16 or among more than 2,048"],
)
def sort(
    input_tensor: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    memory_config: MemoryConfig | None = None,
    out: Sequence[Operand] | None = None,
) -> Call:
    """The values in order along `dim`, and their indices. Unless `stable`, equal values come as on the chip."""
    x = input_tensor
    check_dtype("sort", x.spec, (DataType.BFLOAT16, DataType.FLOAT32, DataType.UINT16))
    dim = dim_of("dim", dim, x.shape or (1,))
    size, spec = (x.shape or (1,))[dim], x.spec.replace(memory_config=memory_config or x.memory_config)
    narrow = size < 2**16 - 1 and x.dtype is DataType.BFLOAT16
    specs = [spec, spec.replace(dtype=DataType.UINT16 if narrow else DataType.UINT32)]
    into = (None, None) if out is None else out
    if len(into) != 2:
        raise TypeError(f"out has {len(into)} tensors; give (values, indices)")
    for number, each in enumerate(into):
        if (given := destination("out", each, x, x.devices)) is not None:
            dtype = DataType.UINT32 if number and given.dtype is DataType.UINT32 else specs[number].dtype
            specs[number] = spec.replace(dtype=dtype, memory_config=given.memory_config)
            check_destination("out", given, specs[number])
    if stable or not 1 < size <= _MOST_SORTED_ON_ONE_CORE or x.dtype in INTEGERS:
        return _in_order("sort", [x], specs, into, dim, descending, guessed=not stable)

    def network(builder: Builder, keys: Value) -> Value:
        width = max(networks.PAIR, 1 << (size - 1).bit_length())
        filled = keys.padded(-1, SIGN if descending else MAGNITUDE, width).resized(width)
        return networks.sorted_places(builder, stored(builder, filled), descending)

    return _in_order("sort", [x], specs, into, dim, descending, network)


def _in_order(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    into: Sequence[Any],
    dim: int,
    largest: bool,
    network: Callable[[Builder, Value], Value] | None = None,
    guessed: bool = False,
) -> Call:
    """The first values along `dim`, and their indices, or what a second operand has at those.

    Without a network, equal values come in the order of their indices, which is the chip's unless `guessed`.
    """
    x, builder = reads[0], Builder.of(reads, *specs)
    (values, *names), (chosen, indices) = builder.inputs, builder.results
    if 0 not in chosen.shape:
        rows, doubts = with_dim_at(values, dim, -1), x.mesh_spec.machine.chip.guesses(Topic.TIES)
        if network is None or doubts:
            guessed_by = op if guessed or network else ""
            found = ranked(builder, rows, x.dtype, chosen.shape[dim], largest, guessed_by)
        if network is not None:
            keys = order(rows if x.format is Format.F32 else flush(rows))
            found = stored(builder, network(builder, keys).resized(chosen.shape[dim]))
        places = with_dim_at(found.resized(chosen.shape[dim]), -1, dim)
        best = along(values, dim, places)
        builder.run(
            Write(chosen, pack(best, x.format) if op == "topk" else best),
            Write(indices, along(names[0], dim, places) if names else places.padded(-1, 0)),
        )
    apart = [(into[0], into[1])] if None not in into else ()
    return call_of(op, reads, specs, builder.launches, into, topologies=[x.topology] * 2, apart=apart)


def ranked(builder: Builder, values: Value, dtype: DataType, count: int, largest: bool, guessed_by: str = "") -> Stored:
    """The indices of at least the first `count` along the last dim, by the vector unit's order.

    If an op is named, it admits a guess where a tie decided any.
    """
    *batch, width = values.shape
    count, key = (
        min(count + bool(guessed_by), width),
        values ^ SIGN if dtype is DataType.UINT32 else values if dtype in INTEGERS else order(values),
    )
    keys, places = builder.scratch(values.shape), builder.scratch([*batch, count])
    builder.run(Write(keys, ~key if largest else key))
    builder.launches.append(Select(ref(places), ref(keys), width, count))
    if guessed_by and count > 1:
        rows, listed = keys.reshape([math.prod(batch), width]), places.reshape([math.prod(batch), count])
        tied = equal(*(along(rows, -1, listed.window(-1, first, count - 1)) for first in (0, 1)))
        message = Indices("the order of equal values, without stable=True")
        builder.run(findings=[Finding(tied, tied, message, UnverifiedWarning, guessed_by)])
    return places
