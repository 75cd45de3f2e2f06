"""The smooth bounds, whose kernel only Blackhole has."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, Like, example, op
from meshtwin.ops.eltwise.activations import elementwise
from meshtwin.ops.eltwise.binary import FULL_OPTIONS, mul
from meshtwin.ops.eltwise.operands import check_same_dtype
from meshtwin.ops.eltwise.programs import float32_reciprocal
from meshtwin.ops.eltwise.unary import sigmoid
from meshtwin.ops.eltwise.vector_unit import absolute, signed_as
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value
from meshtwin.programs.words import minimum, near, polynomial, times
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand
from meshtwin.spec import L1_MEMORY_CONFIG, DataType, Refusal

_TANH = 5.8767339215e-3, -6.6649019718e-2, 0.28191763163, -0.48906597495, 3.0897438526e-2, 0.99900436401, 0.0
_X = Like(dtype=DataType.BFLOAT16)


def _ideal_softcap(x: torch.Tensor, beta: float) -> torch.Tensor:
    return beta * torch.tanh(x / beta)


@op(
    example(_X, 2.0),
    ideal=_ideal_softcap,
    verified=None,
    options=[*OUTPUT, SUB_CORE_GRIDS],
    guesses=["any input"],
)
def softcap(input_tensor: Operand, beta: float, **options: Any) -> Call:
    """`beta` * tanh(x / `beta`). As in TTNN, it runs only on Blackhole."""
    x, chip = input_tensor, input_tensor.mesh_spec.machine.chip
    if not chip.soft_caps:
        raise Refusal(f"TTNN has no softcap for {chip.name}; use multiply and tanh, or a Blackhole machine")
    check_dtype("softcap", x.spec, (DataType.BFLOAT16, DataType.BFLOAT8_B))
    if beta == 0:
        raise Refusal("beta is 0, by which softcap would divide; give the size at which the values are to level off")

    def formula(t: Kernel, value: Value) -> Value:
        t.guess(LastBits("any input"))
        share = times(value, float32_reciprocal(beta))
        y = times(signed_as(share, minimum(polynomial(absolute(share), *_TANH), 1.0)), float(beta))
        return t.store(y) if t.fp32_dest else near(y)

    return elementwise("softcap", x, formula, options["memory_config"], options["output_tensor"], beta)


@op(
    example(_X, _X, 2.0, 2.5),
    ideal=lambda gate, up, beta1, beta2: _ideal_softcap(gate, beta1) * gate.sigmoid() * _ideal_softcap(up, beta2),
    verified=None,
    error=0.005,
    options=[OUTPUT[0], *FULL_OPTIONS[-2:]],
    guesses=["any input"],
)
def situ_glu(gate: Operand, up: Operand, beta1: float, beta2: float, **options: Any) -> Operand:
    """softcap(`gate`, `beta1`) * sigmoid(`gate`) * softcap(`up`, `beta2`). As in TTNN, it runs only on Blackhole."""
    check_same_dtype("situ_glu", [gate, up])
    place = {"memory_config": options["memory_config"] or gate.memory_config}
    limits = [name for name in ("sub_core_grids", "sub_device_id") if options[name] is not None]
    if len(limits) > 1:
        raise Refusal("situ_glu is given sub_core_grids and sub_device_id; give at most one")
    if limits and place["memory_config"] == L1_MEMORY_CONFIG:
        raise Refusal(f"the result is interleaved over all of L1, against {limits[0]}; put it in DRAM, or shard it")
    gated = mul(softcap(gate, beta1, **place), sigmoid(gate, **place), **place)
    return mul(gated, softcap(up, beta2, **place), **place)
