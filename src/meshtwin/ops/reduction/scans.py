"""Running sums."""

from __future__ import annotations

import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.programs.conversions import integer_to_float, wrapped
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import InTurn, Write
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.values import Value, less, select
from meshtwin.programs.words import INFINITY, MAGNITUDE, negated, plus, to_integer
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import INTEGERS


def _ideal(x: torch.Tensor, dim: int, reverse_order: bool = False) -> torch.Tensor:
    return x.flip(dim).cumsum(dim).flip(dim) if reverse_order else x.cumsum(dim)


@op(
    example(Like(), -1),
    example(Like(), 1, reverse_order=True),
    example(Like(low=-99, high=99, dtype=DataType.INT32), 0),
    ideal=_ideal,
    verified="audit",
    guesses=["block floats", "floats from another dtype"],
)
def cumsum(
    input: Operand,
    dim: int,
    *,
    dtype: DataType | None = None,
    reverse_order: bool = False,
    out: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    disable_compensated_sum: bool = False,
) -> Call:
    """The running sum along `dim`. The total is kept in float32; for a float32 result, with Kahan's compensation."""
    x, backwards = input, reverse_order
    if x.memory_config.is_sharded():
        raise Refusal(f"input is {x.spec}, but cumsum takes interleaved memory; use sharded_to_interleaved")
    if x.layout is not Layout.TILE:
        raise Refusal(f"input is {x.layout}, but cumsum takes tiles; use to_layout(input, TILE_LAYOUT)")
    dim, given = dim_of("dim", dim, x.shape or (1,)), destination("out", out, x, x.devices)
    dtype, memory = requested("out", given, dtype, memory_config)
    spec = x.spec.replace(dtype=dtype or x.dtype, memory_config=memory or x.memory_config)
    if given is not None:
        check_destination("out", given, spec)
    compensated = not disable_compensated_sum and spec.dtype is DataType.FLOAT32
    builder, is_whole = Builder.of([x], spec), spec.dtype in INTEGERS
    values: Value = builder.inputs[0].reshape((1, *builder.inputs[0].shape))
    if is_whole != (x.dtype in INTEGERS):
        values = to_integer(values) if is_whole else integer_to_float(values, x.dtype)
    # With `dim` first, what lies before the first turn or after the last is outside the arrays, and reads as zeros.
    terms = with_dim_at(values, dim + 1, 0)
    totals, lost = (builder.scratch(terms.shape, Format.F32) for _ in range(2))

    def add(turn: Affine) -> list[Write]:
        now = turn.times(-1).plus(terms.shape[0] - 1) if backwards else turn
        before = now.plus(1 if backwards else -1)
        term, total = terms.window(0, now), totals.window(0, before)
        if not compensated:
            return [Write(totals.window(0, now), total + term if is_whole else plus(total, term))]
        wanted = plus(term, negated(lost.window(0, before)))
        added = plus(new := plus(total, wanted), negated(total))
        error = select(less(added & MAGNITUDE, INFINITY), plus(added, negated(wanted)), 0)
        return [Write(totals.window(0, now), new), Write(lost.window(0, now), error)]

    result = with_dim_at(totals, 0, dim + 1).padded(-1, 0)
    result = wrapped(result, spec.dtype) if is_whole else pack(result, format_of(spec.dtype))
    builder.run(InTurn(terms.shape[0], add), Write(builder.results[0], result))
    is_recorded = is_whole or (x.dtype is spec.dtype and not x.format.block_bits)
    guesses = [] if is_recorded else [LastBits("block floats, or floats from another dtype")]
    return call_of("cumsum", [x], [spec], builder.launches, [out], guesses=guesses)
