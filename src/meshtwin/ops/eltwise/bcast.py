"""The older form of a broadcast, which names its direction. It always runs on the matrix unit's 16-bit register."""

from __future__ import annotations

import math

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.eltwise.operands import FLOATS
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value
from meshtwin.programs.words import chop, negated
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import TILE_SIZE, BcastOpDim, BcastOpMath, DataType, Layout, MemoryConfig, Refusal

_SPREAD = {BcastOpDim.H: (-2,), BcastOpDim.W: (-1,), BcastOpDim.HW: (-2, -1)}


def _check_shapes(a: Operand, b: Operand, dim: BcastOpDim) -> None:
    shapes = f"input_a is {list(a.shape)} and input_b is {list(b.shape)}"
    if min(len(a.shape), len(b.shape)) < 2:
        raise Refusal(f"{shapes}; give bcast at least 2 dims")
    for each in (-2, -1):
        if b.spec.padded_shape[each] != (TILE_SIZE if each in _SPREAD[dim] else a.spec.padded_shape[each]):
            wanted = "one tile" if each in _SPREAD[dim] else "input_a's size"
            raise Refusal(f"{shapes}; for {dim}, give input_b {wanted} in dim {each}")
    own, others = tuple(b.shape[:-2]), tuple(a.shape[:-2])
    by_batch = dim is BcastOpDim.H and a.memory_config.is_sharded() and len(own) == len(others)
    if math.prod(own) != 1 and not (own == others or (by_batch and own == (others[0], *[1] * (len(own) - 1)))):
        raise Refusal(f"{shapes}; give input_b one matrix, or one for each of input_a's")


def _ideal(a: torch.Tensor, b: torch.Tensor, math_op: BcastOpMath, dim: BcastOpDim) -> torch.Tensor:
    height, width = (1 if each in _SPREAD[dim] else a.shape[each] for each in (-2, -1))
    return getattr(torch, math_op.name.lower())(a, b[..., :height, :width])


@op(
    example(Like((1, 2, 40, 64)), Like((1, 1, 32, 64)), BcastOpMath.ADD, BcastOpDim.H),
    example(Like((1, 2, 40, 64)), Like((1, 2, 40, 1)), BcastOpMath.MUL, BcastOpDim.W),
    ideal=_ideal,
    verified="quantization",
    error=0.01,
)
def bcast(
    input_a: Operand,
    input_b: Operand,
    math_op: BcastOpMath,
    dim: BcastOpDim,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
) -> Call:
    """`add`, `sub` or `mul` with the first row (`H`), column (`W`) or value (`HW`) of each matrix of `input_b`.
    Float32 is chopped to bfloat16 first."""
    for each in (input_a, input_b):
        check_dtype("bcast", each.spec, [dtype for dtype in DataType if dtype in FLOATS], each.name)
    a, b = (x if x.layout is Layout.TILE else to_layout(x, Layout.TILE) for x in (input_a, input_b))
    _check_shapes(a, b, dim)
    keeps_shards = memory_config is not None and memory_config.is_sharded() and a.memory_config.is_sharded()
    into = destination("output_tensor", output_tensor, a, common_devices(a, b))
    spec = elementwise_spec((a.spec,), None, None if keeps_shards else memory_config, into)
    t = Kernel(a.mesh_spec.machine.chip)

    def result(x: Value, y: Value) -> Value:
        y = y.padded(-2, 0) if dim is BcastOpDim.W else y
        for each in (-2, -1):
            y = y.window(each, 0) if each in _SPREAD[dim] else y.window(each, 0, a.shape[each])
        x, y = chop(x, 8), chop(y.expand(x.shape), 8)
        register = (
            t.fmul(x, y) if math_op is BcastOpMath.MUL else t.fadd(x, y if math_op is BcastOpMath.ADD else negated(y))
        )
        return pack(register, format_of(spec.dtype))

    return programmed("bcast", [a, b], spec, result, output_tensor, t)
