"""Questions about each value, and the triangles of a matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import costed, programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, op
from meshtwin.ops.eltwise import binary, costs
from meshtwin.ops.eltwise.activations import unary
from meshtwin.ops.eltwise.programs import Pair, multiply
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, equal, less, select
from meshtwin.programs.words import INFINITY, MAGNITUDE, ONE, is_nan
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer

_FEW = Like(low=-1, high=2, dtype=DataType.INT32)


def _against_zero(name: str, comparison: Callable[..., Any], doc: str) -> None:
    def rule(input_tensor: Operand, **options: Any) -> Operand:
        x = input_tensor
        if comparison not in (binary.eq, binary.ne) and x.dtype in INTEGERS - {DataType.INT32}:
            raise Refusal(f"input_tensor is {x.dtype}, but {name} takes floats or int32; use eqz or nez")
        return costed(comparison(x, 0, **options), costs.unary)

    ideal = getattr(torch, comparison.__name__)
    how: dict[str, Any] = {"name": name, "doc": doc, "options": [*OUTPUT, SUB_CORE_GRIDS]}
    op(example(Like()), example(_FEW), ideal=lambda x: ideal(x, 0), verified=None, **how)(rule)


for _name, _relation in binary.RELATIONS.items():
    _against_zero(f"{_name}z", getattr(binary, _name), f"1 where a value is {_relation} 0, and 0 elsewhere.")
_against_zero("logical_not", binary.eq, "The logical negation: 1 for each zero, and 0 for any other value.")


@unary(torch.isnan, verified=None)
def isnan(t: Kernel, x: Value) -> Value:
    """1 where a value is NaN, and 0 elsewhere."""
    return is_nan(x) & ONE


@unary(torch.isinf, verified=None)
def isinf(t: Kernel, x: Value) -> Value:
    """1 where a value is infinite, of either sign, and 0 elsewhere."""
    return equal(x & MAGNITUDE, INFINITY) & ONE


@unary(torch.isfinite, verified=None)
def isfinite(t: Kernel, x: Value) -> Value:
    """1 where a value is neither infinite nor NaN, and 0 elsewhere."""
    return less(x & MAGNITUDE, INFINITY) & ONE


def _triangle(name: str, side: str, inside: Callable[[Value, int], Value]) -> None:
    def rule(input_tensor: Operand, *, diagonal: int = 0, memory_config: MemoryConfig | None = None) -> Call:
        x, offset = input_tensor, integer("diagonal", diagonal, -MAX_SIZE + 1, MAX_SIZE - 1)
        if x.layout is not Layout.TILE and any(size % TILE_SIZE for size in (1, 1, *x.shape)[-2:]):
            raise Refusal(
                f"input_tensor is {x.spec}, but in rows, {name} takes only matrices of whole tiles; use "
                "to_layout(input_tensor, TILE_LAYOUT)"
            )
        t = Kernel(x.mesh_spec.machine.chip, fp32_dest=x.dtype is DataType.FLOAT32)
        if x.format.block_bits:
            t.guess(LastBits(x.dtype))

        def result(value: Value) -> Value:
            mask = inside(value.position(-1) - (value.position(-2) if x.shape[1:] else 0), offset)
            if x.format is Format.INTEGER:
                return select(mask, value, 0)
            return pack(multiply(t, Pair(value, mask & ONE, (x.format, Format.BF16), fast=False)), x.format)

        return programmed(
            name,
            [x],
            elementwise_spec((x.spec.replace(layout=Layout.TILE),), None, memory_config),
            result,
            None,
            t,
            cost=costs.unary,
        )

    examples = example(Like()), example(Like(), diagonal=-2)
    doc = f"Keeps what lies on and {side} each matrix's `diagonal`, and zeroes the rest, by a `mul`."
    op(*examples, ideal=getattr(torch, name), verified="audit", name=name, doc=doc)(rule)


_triangle("tril", "below", lambda above, diagonal: ~less(diagonal, above))
_triangle("triu", "above", lambda above, diagonal: ~less(above, diagonal))
