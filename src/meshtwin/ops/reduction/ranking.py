"""argmax, topk and sort. They only compare, so a program makes keys, and the back end selects among those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import Builder, Finding, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import along, with_dim_at
from meshtwin.programs.values import Stored, Value, equal, select
from meshtwin.programs.words import NAN, SIGN, is_nan, is_zero, order
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.reductions import argmax_spec, check_dtype, topk_specs
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Select
from meshtwin.runtime.operands import Operand, common_devices, destination, spec_of
from meshtwin.spec import CoreRangeSet, DataType, Layout, MemoryConfig, Refusal, TensorSpec, UnverifiedWarning
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.value import integer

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
    """The first index of the largest value, as row-major uint32. NaN is largest."""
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
    """[values, indices]. Equal values come in the order of their indices; on the chip, only if `stable`."""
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
    return _in_order("topk", reads, specs, into, dim, largest, stable)


@op(
    example(_DISTINCT),
    example(Like(dtype=DataType.BFLOAT16), 1, True, True),
    ideal=lambda x, dim=-1, descending=False, stable=True: list(x.sort(dim=dim, descending=descending, stable=True)),
    verified=None,
    returns=list[Operand],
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
    """[values, indices], in `topk`'s order."""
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

    return _in_order("sort", [x], specs, into, dim, descending, stable)


def _in_order(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    into: Sequence[Any],
    dim: int,
    largest: bool,
    stable: bool,
) -> Call:
    """The first values along `dim`, and their indices, or what a second operand has at those."""
    x, builder = reads[0], Builder.of(reads, *specs)
    (values, *names), (chosen, indices) = builder.inputs, builder.results
    if 0 not in chosen.shape:
        found = ranked(builder, with_dim_at(values, dim, -1), x.dtype, chosen.shape[dim], largest, "" if stable else op)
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
        message = "the order of equal values, without stable=True"
        builder.run(findings=[Finding(tied, tied, message, UnverifiedWarning, guessed_by)])
    return places
