"""Questions about each value, and the triangles of a matrix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshtwin.backends.formats import Format
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, op
from meshtwin.ops.eltwise import binary
from meshtwin.ops.eltwise.activations import unary
from meshtwin.ops.eltwise.programs import Pair, multiply
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, equal, less, select
from meshtwin.programs.words import INFINITY, MAGNITUDE, ONE, is_nan
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig, Refusal
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer

_FEW = Like(low=-1, high=2, dtype=DataType.INT32)


def _against_zero(name: str, comparison: Callable[..., Any]) -> None:
    def rule(input_tensor: Operand, **options: Any) -> Operand:
        x = input_tensor
        if comparison not in (binary.eq, binary.ne) and x.dtype in INTEGERS - {DataType.INT32}:
            raise Refusal(f"input_tensor is {x.dtype}, but {name} takes floats or int32; use eqz or nez")
        return comparison(x, 0, **options)

    ideal = getattr(torch, comparison.__name__)
    how: dict[str, Any] = {"name": name, "doc": "The comparison with 0.", "options": [*OUTPUT, SUB_CORE_GRIDS]}
    op(example(Like()), example(_FEW), ideal=lambda x: ideal(x, 0), verified=None, **how)(rule)


for _each in (binary.eq, binary.ne, binary.lt, binary.le, binary.gt, binary.ge):
    _against_zero(f"{_each.__name__}z", _each)
_against_zero("logical_not", binary.eq)


@unary(torch.isnan, verified=None, in_float32=True)
def isnan(t: Kernel, x: Value) -> Value:
    """1 or 0. They are no activations."""
    return is_nan(x) & ONE


@unary(torch.isinf, verified=None, in_float32=True)
def isinf(t: Kernel, x: Value) -> Value:
    """1 or 0. They are no activations."""
    return equal(x & MAGNITUDE, INFINITY) & ONE


@unary(torch.isfinite, verified=None, in_float32=True)
def isfinite(t: Kernel, x: Value) -> Value:
    """1 or 0. They are no activations."""
    return less(x & MAGNITUDE, INFINITY) & ONE


def _triangle(name: str, inside: Callable[[Value, int], Value]) -> None:
    def rule(input_tensor: Operand, *, diagonal: int = 0, memory_config: MemoryConfig | None = None) -> Call:
        x, offset = input_tensor, integer("diagonal", diagonal, -MAX_SIZE + 1, MAX_SIZE - 1)
        t = Kernel(x.mesh_spec.machine.chip, fp32_dest=x.dtype is DataType.FLOAT32)
        if x.format not in (Format.BF16, Format.INTEGER):
            t.guess(f"{x.dtype}")

        def result(value: Value) -> Value:
            mask = inside(value.position(-1) - (value.position(-2) if x.shape[1:] else 0), offset)
            if x.format is Format.INTEGER:
                return select(mask, value, 0)
            return pack(multiply(t, Pair(value, mask & ONE, (x.format, Format.BF16), fast=False)), x.format)

        return programmed(name, [x], elementwise_spec((x.spec,), None, memory_config), result, None, t)

    examples = example(Like()), example(Like(), diagonal=-2)
    op(*examples, ideal=getattr(torch, name), verified=None, name=name, doc="A `mul` by ones and zeros.")(rule)


_triangle("tril", lambda above, diagonal: ~less(diagonal, above))
_triangle("triu", lambda above, diagonal: ~less(above, diagonal))
