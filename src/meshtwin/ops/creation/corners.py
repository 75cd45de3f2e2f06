"""Matrices with one value in their top left corner and another elsewhere, from which the first BERTs make masks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.programs.values import constant, less, select
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer

_ANY = Like((32, 32), dtype=DataType.BFLOAT16)


def _ideal(*given: Any) -> torch.Tensor:
    *shape, rows, columns, _, high, low = given
    result = torch.full(shape, low)
    result[..., :rows, :columns] = high
    return result


@op(example(2, 1, 6, 40, 5, 33, _ANY, 1.5, -2.0), ideal=_ideal, verified="model_steps")
def fill_rm(
    N: int,
    C: int,
    H: int,
    W: int,
    hOnes: int,
    wOnes: int,
    any: Operand,
    val_hi: float,
    val_lo: float,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """Rows of [N, C, H, W], with `val_hi` in the first `hOnes` x `wOnes` of each matrix and `val_lo` elsewhere.
    `any` gives the devices and the memory."""
    shape = [integer(name, size, 1, MAX_SIZE) for name, size in zip("NCHW", (N, C, H, W), strict=True)]
    rows, columns, memory = integer("hOnes", hOnes), integer("wOnes", wOnes), memory_config or any.memory_config
    if rows > H or columns > W:
        raise Refusal(f"hOnes is {rows} and wOnes {columns}, for matrices of {H} x {W}; keep the corner within them")
    check_dtype("fill_rm", any.spec, [DataType.BFLOAT16], "any")
    if memory.is_sharded() or any.memory_config.is_sharded():
        raise Refusal(f"any is in {any.memory_config} and the result in {memory}; interleave both")
    place = constant(0).expand(shape)
    is_inside = less(place.position(-2), rows) & less(place.position(-1), columns)
    values = select(is_inside, bfloat16_bits(val_hi), bfloat16_bits(val_lo))
    spec = TensorSpec(shape, any.dtype, Layout.ROW_MAJOR, memory)
    return replace(programmed("fill_rm", [any], spec, lambda _: values), reads_values=False)


@op(example(1, 2, 6, 40, 5, 33, _ANY), ideal=lambda *given: _ideal(*given, 1.0, 0.0), verified="model_steps")
def fill_ones_rm(
    N: int, C: int, H: int, W: int, hOnes: int, wOnes: int, any: Operand, memory_config: MemoryConfig | None = None
) -> Operand:
    """`fill_rm` with ones in the corner, and zeros elsewhere."""
    return fill_rm(N, C, H, W, hOnes, wOnes, any, 1.0, 0.0, memory_config)
