"""Ops that look for values: those that are not zero, and those that another tensor has too."""

from __future__ import annotations

import math
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import Builder, call_of, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, Stored, Value, constant, divided, equal, fold, indexed, keep, less, select
from meshtwin.programs.words import MAGNITUDE, is_nan, is_zero
from meshtwin.rules.destination import check_destination
from meshtwin.rules.operands import check_dtype, check_interleaved
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS

_COUNT_WIDTH = 8  # of which only the first word is written
_STAGED_BYTES = 2 * KERNEL_RANK * 4  # in one core's L1, for each element


def _ideal_nonzero(x: torch.Tensor) -> list[torch.Tensor]:
    found = x.nonzero()
    count, places = found.new_zeros(1, 1, 1, _COUNT_WIDTH), found.new_zeros(1, 1, 1, KERNEL_RANK * x.numel())
    count[..., 0], places[..., : found.numel()] = len(found), found.flatten()
    return [count, places]


@op(
    example(Like((2, 1, 3, 40), 0, 2, DataType.INT32)),
    example(Like((1, 2, 3, 5), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)),
    ideal=_ideal_nonzero,
    verified="movement_more",
    returns=list[Operand],
)
def nonzero(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Call:
    """Two rows of uint32: one that starts with the number of elements that are not zero, and one that starts with the
    four indices of each. The rest is zeros here, and anything on the chip."""
    x, memory, size = input_tensor, memory_config or DRAM_MEMORY_CONFIG, math.prod(input_tensor.shape)
    if len(x.shape) != KERNEL_RANK:
        raise Refusal(f"input_tensor is {list(x.shape)}; give it four dims with unsqueeze_to_4D")
    if x.dtype in BLOCK_FLOATS:
        raise Refusal(f"input_tensor is {x.dtype}, whose exponents the chip takes for values; typecast it to bfloat16")
    if memory.is_sharded():
        raise Refusal(f"memory_config is {memory}; pass an interleaved one")
    chip = x.mesh_spec.machine.chip
    if size > (most := (chip.l1_size - chip.l1_reserved) // _STAGED_BYTES):
        raise Refusal(f"input_tensor has {size:,} elements, and one core's L1 holds the indices of {most:,}; split it")
    specs = [
        TensorSpec([1, 1, 1, n], DataType.UINT32, Layout.ROW_MAJOR, memory) for n in (_COUNT_WIDTH, KERNEL_RANK * size)
    ]
    builder = Builder.of([x], *specs)
    count, places = (each.reshape(each.shape[-1:]) for each in builder.results)
    values = builder.inputs[0] & (-1 if x.dtype in INTEGERS else MAGNITUDE)
    sums = _running_sums(keep(select(values, 1, 0), Format.INTEGER).reshape([size])) if size else constant(0)
    total = sums.view((1,), lambda _: (ZERO.plus(size - 1),))
    writes = [Write(count, select(count.position(0), 0, total))]
    if size:
        number = places.position(0) >> 2
        rest, index = _first_above(sums, number), constant(0)
        for dim in reversed(range(KERNEL_RANK)):
            rest, own = divided(rest, x.shape[dim], size)
            index = select(equal(places.position(0) & 3, dim), own, index)
        writes.append(Write(places, index & less(number, total)))
    builder.run(*writes)
    return call_of("nonzero", [x], specs, builder.launches)


def _running_sums(terms: Value) -> Value:
    """Of a vector, by doubling the reach."""
    size = terms.shape[0]
    sums = keep(terms, Format.INTEGER)
    for reach in (1 << bit for bit in range((size - 1).bit_length())):
        sums = keep(sums + (sums.window(0, -reach, size) & less(reach - 1, sums.position(0))), Format.INTEGER)
    return sums


def _first_above(rising: Value, bound: Value) -> Value:
    """The place of the first element of a sorted vector that is above each bound, by bisection."""
    size, first = rising.shape[0], rising.view(bound.shape, lambda _: (ZERO,))
    place = constant(0).expand(bound.shape)
    for bit in reversed(range(size.bit_length())):
        last = place + ((1 << bit) - 1)
        place = select(less(last, size) & ~less(bound, indexed(first, 0, last)), last + 1, place)
    return place


def _ideal_isin(
    x: torch.Tensor, tests: torch.Tensor, assume_unique: bool = False, invert: bool = False
) -> torch.Tensor:
    return torch.isin(x, tests, invert=invert) * (2**32 - 1)


@op(
    example(indices(3, 40, below=30), indices(2, 5, below=30)),
    example(Like(low=0, high=30, dtype=DataType.UINT32), indices(7, below=30, dtype=DataType.UINT32), invert=True),
    ideal=_ideal_isin,
    verified="movement_more",
    within="experimental",
)
def isin(
    elements: Operand,
    test_elements: Operand,
    *,
    assume_unique: bool = False,
    invert: bool = False,
    out: Operand | None = None,
) -> Call:
    """A uint32 of all ones for each of `elements` that is among `test_elements`, and else 0. Bfloat16 is
    compared by its bits."""
    x, tests = reads = elements, test_elements
    check_dtype(x, (DataType.INT32, DataType.UINT32, DataType.BFLOAT16, DataType.FLOAT32))
    check_dtype(tests, [x.dtype])
    for each in reads:
        check_interleaved(each)
    spec = x.spec.replace(dtype=DataType.UINT32)
    if (given := destination("out", out, x, common_devices(*reads))) is not None:
        check_destination("out", given, spec := spec.replace(memory_config=given.memory_config))

    def result(values: Stored, others: Stored) -> Value:
        listed = keep(others.reshape([math.prod(others.shape)]))

        def further(found: Value, turn: Any) -> Value:
            other = listed.view(values.shape, lambda _: (turn,))
            if x.dtype is DataType.FLOAT32:
                return found | equal(values, other) & ~is_nan(other) | is_zero(values | other)
            return found | equal(values, other)

        return (fold(listed.shape[0], 0, values.shape, further) ^ -int(invert)).padded(-1, 0)

    return programmed("isin", reads, spec, result, out)
