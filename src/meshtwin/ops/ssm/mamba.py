"""A step of Mamba's state: the outer products, the scan through time, and the sum over each channel's state."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, keyword, op
from meshtwin.ops.reduction.running import running
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import column_sum
from meshtwin.programs.values import Index
from meshtwin.programs.words import near
from meshtwin.rules.memory import WIDTH
from meshtwin.rules.operands import check_not_empty
from meshtwin.rules.reductions import check_dtype, check_interleaved_tiles
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MathFidelity,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle

_STATE, _CHANNELS = TILE_SIZE, 5120  # which TTNN's kernels fix
_DTYPES = DataType.BFLOAT16, DataType.BFLOAT8_B
_SHARED: dict[str, Any] = {
    "verified": "state_space",
    "within": "experimental",
    "error": 0.01,
    "options": [
        keyword("memory_config", MemoryConfig),
        keyword("dtype", DataType),
        keyword("math_fidelity", MathFidelity),
    ],
}


def _check_rows(name: str, x: Operand) -> None:
    check_not_empty(name, x.shape)
    if len(x.shape) != 4 or x.shape[:2] != (1, 1) or x.layout is not Layout.TILE:
        raise Refusal(f"{name} is {x.spec}; give tiles of [1, 1, rows, columns]")


def _result(x: Operand, rows: Sequence[int], width: int, options: dict[str, Any]) -> tuple[TensorSpec, Kernel]:
    dtype, memory = options["dtype"] or x.dtype, options["memory_config"] or x.memory_config
    fidelity = MathFidelity.HiFi4 if options["math_fidelity"] is None else options["math_fidelity"]
    if fidelity is MathFidelity.Invalid:
        raise Refusal("math_fidelity is Invalid; choose LoFi to HiFi4, or leave it out")
    return TensorSpec((*rows, width), dtype, Layout.TILE, memory), Kernel(x.mesh_spec.machine.chip, False, fidelity)


def _check_plain(op: str, **specs: TensorSpec) -> None:
    for name, each in specs.items():
        check_interleaved_tiles(op, each, name)
        check_dtype(op, each, _DTYPES, name)


def _in_whole_tiles(x: torch.Tensor) -> torch.Tensor:
    """The padding rows become rows of the result."""
    return torch.nn.functional.pad(x, (0, 0, 0, -x.shape[-2] % TILE_SIZE))


def _ideal_products(a: torch.Tensor, b: torch.Tensor, math_fidelity: Any = None) -> torch.Tensor:
    return _in_whole_tiles((a.unflatten(-1, (-1, _STATE)) * b.unflatten(-1, (_CHANNELS, -1))).flatten(-2))


@op(
    example(*(Like((1, 1, 32, n), dtype=DataType.BFLOAT16) for n in (_STATE, _CHANNELS))),
    ideal=_ideal_products,
    devices=1,
    **_SHARED,
)
def repeat_and_interleave_eltwise_mul(a: Operand, b: Operand, **options: Any) -> Call:
    """The products of rows of 5120 x 32. An `a` of 32 columns is repeated; each of a `b` of 5120 stands 32 times."""
    whole = _CHANNELS * _STATE
    _check_rows("a", a)
    _check_rows("b", b)
    spec, t = _result(a, a.spec.padded_shape[:3], whole, options)
    _check_plain("repeat_and_interleave_eltwise_mul", a=a.spec, b=b.spec, result=spec)
    widths = a.spec.padded_shape[3], b.spec.padded_shape[3]
    if widths not in ((_STATE, _CHANNELS), (_STATE, whole), (whole, _CHANNELS)) or (
        a.spec.padded_shape[2] != b.spec.padded_shape[2]
    ):
        raise Refusal(
            f"a is {list(a.shape)} and b is {list(b.shape)}; give the same rows, with {_STATE} columns in a or "
            f"{_CHANNELS} in b, and {whole} in an operand that is not repeated"
        )
    builder, shape = Builder.of([a, b], spec), (*spec.shape[:3], _CHANNELS, _STATE)

    def in_rows(i: Index) -> Index:
        return *i[:3], i[3].times(_STATE).plus(i[4])

    left, right = (builder.tiles(each).rows(0, shape[2]) for each in builder.inputs)
    left = left.view(shape, in_rows if widths[0] == whole else lambda i: (*i[:3], i[4]))
    right = right.view(shape, in_rows if widths[1] == whole else lambda i: i[:4])
    products = pack(t.fmul(left, right), format_of(spec.dtype))
    builder.run(Write(builder.results[0].view(shape, in_rows), products), shows_padding=True)
    return call_of("repeat_and_interleave_eltwise_mul", [a, b], [spec], builder.launches, t=t)


def _ideal_sums(x: torch.Tensor, math_fidelity: Any = None) -> torch.Tensor:
    return _in_whole_tiles(x.unflatten(-1, (-1, _STATE)).sum(-1))


@op(example(Like((1, 1, 32, 1024), low=-1, dtype=DataType.BFLOAT16)), ideal=_ideal_sums, **_SHARED)
def hc_sum_reduce(input: Operand, **options: Any) -> Call:
    """The sum of each run of 32 columns. The width is a multiple of 1024."""
    x = input
    _check_rows("input", x)
    if (width := x.spec.padded_shape[3]) % (_STATE * TILE_SIZE):
        raise Refusal(f"input has {x.shape[3]} columns; pad them to a multiple of {_STATE * TILE_SIZE}")
    spec, t = _result(x, x.spec.padded_shape[:3], width // _STATE, options)
    _check_plain("hc_sum_reduce", input=x.spec, result=spec)
    builder = Builder.of([x], spec)
    rows = builder.tiles(builder.inputs[0]).rows(0, spec.shape[2])
    runs = rows.view((*spec.shape[:3], _STATE, spec.shape[3]), lambda i: (*i[:3], i[4].times(_STATE).plus(i[3])))
    sums = pack(column_sum(t, runs, 3).squeeze(3), format_of(spec.dtype))
    builder.run(Write(builder.results[0], sums), shows_padding=True)
    hazard = "for a dtype other than the input's, TTNN's hc_sum_reduce returns garbage; typecast the result instead"
    return call_of("hc_sum_reduce", [x], [spec], builder.launches, t=t, hazards=[hazard] * (spec.dtype is not x.dtype))


def _ideal_scan(a: torch.Tensor, bx: torch.Tensor, h_prev: torch.Tensor, math_fidelity: Any = None) -> Any:
    states, state = torch.empty_like(bx), h_prev[..., 0, :]
    for at in range(a.shape[-2]):
        states[..., at, :] = state = a[..., at, :] * state + bx[..., at, :]
    return states, state[..., None, :]


def _on_two_cores(rows: int, low: float, layout: Layout = Layout.TILE) -> Like:
    memory = MemoryConfig(WIDTH, BufferType.L1, ShardSpec(rectangle(2, 1), (rows, 32), ShardOrientation.ROW_MAJOR))
    return Like((1, 1, rows, 64), low, 1, DataType.BFLOAT16, layout, memory)


@op(
    example(_on_two_cores(32, 0), _on_two_cores(32, -1), h_prev=_on_two_cores(1, -1, Layout.ROW_MAJOR)),
    ideal=_ideal_scan,
    overwrites=["h_prev"],
    **_SHARED,
)
def prefix_scan(a: Operand, bx: Operand, h_prev: Operand, **options: Any) -> Any:
    """Each row's state: `a` times the one before, plus `bx`. `h_prev` is the state before the first row, and is
    overwritten with the last. All three are sharded by width."""
    _check_rows("a", a)
    if (bx.spec.padded_shape, bx.dtype, bx.layout) != (a.spec.padded_shape, a.dtype, a.layout):
        raise Refusal(f"bx is {bx.spec}; give the shape, dtype and layout of a, which is {a.spec}")
    if (
        h_prev.dtype is not DataType.BFLOAT16
        or h_prev.layout is not Layout.ROW_MAJOR
        or h_prev.shape[-1:] != a.shape[3:]
    ):
        raise Refusal(f"h_prev is {h_prev.spec}; give a row of {a.shape[3]} in bfloat16 and ROW_MAJOR_LAYOUT")
    for name, each in (("a", a), ("bx", bx), ("h_prev", h_prev)):
        if (shards := each.memory_config.shard_spec) is None or shards.orientation is not ShardOrientation.ROW_MAJOR:
            raise Refusal(f"{name} lies in {each.memory_config}; shard it by WIDTH, in ROW_MAJOR orientation")
    spec, t = _result(a, a.shape[:3], a.shape[3], options)
    builder = Builder.of([a, bx, h_prev], spec, h_prev.spec)
    first = builder.inputs[2].reshape((1, a.shape[3]))
    states = running(
        builder, lambda h, gain, new: near(t.fadd(near(t.fmul(gain, h)), new)), builder.inputs[:2], 2, first
    )
    builder.run(
        Write(builder.results[0], pack(states, format_of(spec.dtype))),
        Write(builder.results[1].reshape(first.shape), states.window(2, a.shape[2] - 1)),
    )
    specs = [spec, h_prev.spec]
    return call_of("prefix_scan", [a, bx, h_prev], specs, builder.launches, [None, h_prev], t, returned=itemgetter(0))
