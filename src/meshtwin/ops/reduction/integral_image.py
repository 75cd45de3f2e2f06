"""The summed-area table of an image."""

from __future__ import annotations

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.reduction.running import running
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.values import Value, keep, less, select
from meshtwin.programs.words import cut, plus
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, Refusal
from meshtwin.spec.dtypes import ceil_div, tiles

_BLOCK = 48  # places of dim 1 that are summed on their own
_CORES = 8  # each takes one tile of channels, however many there are


@op(
    example(Like((1, 3, 34, 256), 0, 1, DataType.BFLOAT16)),
    ideal=lambda x: x.cumsum(1).cumsum(2),
    verified="scans",
    within="experimental",
    error=0.005,
)
def intimg(input_tensor: Operand) -> Call:
    """For each pixel of a [1, H, W, 256], the sum of all that lie neither below it nor to its right."""
    x = input_tensor
    check_dtype("intimg", x.spec, (DataType.BFLOAT16, DataType.FLOAT32))
    if x.layout is not Layout.TILE or len(x.shape) != 4 or x.shape[0] != 1:
        raise Refusal(f"input_tensor is {x.spec}, but intimg takes tiles of [1, H, W, C]; use reshape or to_layout")
    t, builder = Kernel(x.mesh_spec.machine.chip, x.dtype is DataType.FLOAT32), Builder.of([x], x.spec)

    def add(a: Value, b: Value) -> Value:
        return pack(t.fadd(a, b), x.format)

    def by_blocks(values: Value, dim: int, size: int) -> Value:
        """The running sums of a [H, W, C]: within each block, and then with the end of the block before."""
        length = values.shape[dim]
        blocks = with_dim_at(values, dim, 0).split(0, ceil_div(length, size), min(size, length))
        own = running(builder, plus if dim else add, [cut(blocks)], 1)
        own = t.store(own) if dim else cut(own)
        if length > size:
            ends = running(builder, add, [own.window(1, size - 1)], 0)
            own = select(less(0, own.position(0)), add(own, ends.window(0, -1, own.shape[0])), own)
        whole = keep(own, x.format).reshape((own.shape[0] * own.shape[1], *own.shape[2:]))
        return with_dim_at(whole.window(0, 0, length), 0, dim)

    if 0 not in x.shape:
        sums = by_blocks(by_blocks(builder.inputs[0].squeeze(0), 0, _BLOCK), 1, PANEL)
        builder.run(Write(builder.results[0], sums.padded(-1, 0)))
    hazard = (
        f"input_tensor has {x.shape[-1]} channels, but TTNN's kernel always works on {_CORES * PANEL}: it leaves out "
        f"the others, or writes over its own results. Pad or split the channels to {_CORES * PANEL}"
    )
    return call_of("intimg", [x], [x.spec], builder.launches, t=t, hazards=[hazard] * (tiles(x.shape[-1]) != _CORES))
