"""Questions about each value, and the triangles of a matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, op
from meshtwin.ops.eltwise import binary, costs
from meshtwin.ops.eltwise.activations import Integers, activated, elementwise, ideal_activated, unary
from meshtwin.ops.eltwise.operands import NOT_NARROW
from meshtwin.ops.eltwise.programs import Pair, multiply
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, equal, less, select
from meshtwin.programs.words import INFINITY, MAGNITUDE, ONE, SIGN, is_nan
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, UnaryWithParam
from meshtwin.spec import UnaryOpType as Type
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer

_FEW = Like(low=-1, high=2, dtype=DataType.INT32)


def _against_zero(name: str, kind: Type, doc: str) -> Callable[..., Any]:
    test = [UnaryWithParam(kind)]

    def rule(input_tensor: Operand, **options: Any) -> Call:
        x, into = input_tensor, options["output_tensor"]
        return elementwise(name, x, lambda t, value: activated(t, test, value, x.dtype), options["memory_config"], into)

    how: dict[str, Any] = {"name": name, "doc": doc, "options": [*OUTPUT, SUB_CORE_GRIDS]}
    return op(example(Like()), example(_FEW), ideal=lambda x: ideal_activated(test, x), verified="unary", **how)(rule)


for _name, _relation in binary.RELATIONS.items():
    _against_zero(f"{_name}z", Type[f"{_name.upper()}Z"], f"1 where a value is {_relation} 0, and 0 elsewhere.")
logical_not = _against_zero(
    "logical_not", Type.LOGICAL_NOT_UNARY, "The logical negation: 1 for each +0, and 0 for any other value, even -0."
)


@unary(torch.isnan, Type.ISNAN, verified="unary")
def isnan(t: Kernel, x: Value) -> Value:
    """1 where a value is NaN, and 0 elsewhere."""
    return is_nan(x) & ONE


@unary(torch.isinf, Type.ISINF, verified="unary")
def isinf(t: Kernel, x: Value) -> Value:
    """1 where a value is infinite, of either sign, and 0 elsewhere."""
    return equal(x & MAGNITUDE, INFINITY) & ONE


@unary(torch.isfinite, Type.ISFINITE, verified="unary")
def isfinite(t: Kernel, x: Value) -> Value:
    """1 where a value is neither infinite nor NaN, and 0 elsewhere."""
    return less(x & MAGNITUDE, INFINITY) & ONE


@unary(torch.isposinf, Type.ISPOSINF, verified="unary")
def isposinf(t: Kernel, x: Value) -> Value:
    """1 where a value is +infinity, and 0 elsewhere."""
    return equal(x, INFINITY) & ONE


@unary(torch.isneginf, Type.ISNEGINF, verified="unary")
def isneginf(t: Kernel, x: Value) -> Value:
    """1 where a value is -infinity, and 0 elsewhere."""
    return equal(x, INFINITY | SIGN) & ONE


@unary(torch.signbit, Type.SIGNBIT, verified="unary", on_integers=Integers(lambda n: n >> 31))
def signbit(t: Kernel, x: Value) -> Value:
    """1 where a value has its sign bit set, as -0 has, and 0 elsewhere."""
    return less(x, 0) & ONE


@op(example(Like()), ideal=torch.logical_not, verified=None)
def logical_not_(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Operand:
    """`logical_not`, written into its input."""
    return logical_not(input_tensor, memory_config=memory_config, output_tensor=input_tensor)


def _triangle(name: str, side: str, inside: Callable[[Value, int], Value]) -> None:
    def rule(input_tensor: Operand, *, diagonal: int = 0, memory_config: MemoryConfig | None = None) -> Call:
        x, offset = input_tensor, integer("diagonal", diagonal, -MAX_SIZE + 1, MAX_SIZE - 1)
        check_dtype(name, x.spec, [each for each in DataType if each in NOT_NARROW])
        if x.layout is not Layout.TILE and any(size % TILE_SIZE for size in (1, 1, *x.shape)[-2:]):
            raise Refusal(
                f"input_tensor is {x.spec}, but in rows, {name} takes only matrices of whole tiles; use "
                "to_layout(input_tensor, TILE_LAYOUT)"
            )
        t = Kernel(x.mesh_spec.machine.chip, fp32_dest=x.dtype is DataType.FLOAT32)

        def result(value: Value) -> Value:
            mask = inside(value.position(-1) - (value.position(-2) if x.shape[1:] else 0), offset)
            if x.format is Format.INTEGER:
                return select(mask, value, 0)
            return pack(multiply(t, Pair(value, mask & ONE, (x.format, Format.BF16), fast=False)), x.format)

        return programmed(
            name,
            [x],
            elementwise_spec(
                (x.spec.replace(layout=Layout.TILE),), None, memory_config, None, x.mesh_spec.machine.grid
            ),
            result,
            None,
            t,
            cost=costs.unary,
        )

    examples = example(Like()), example(Like(), diagonal=-2)
    doc = f"Keeps what lies on and {side} each matrix's `diagonal`, and zeroes the rest, by a `mul`."
    op(*examples, ideal=getattr(torch, name), verified="audit, eltwise_dtypes", name=name, doc=doc)(rule)


_triangle("tril", "below", lambda above, diagonal: ~less(diagonal, above))
_triangle("triu", "above", lambda above, diagonal: ~less(above, diagonal))
