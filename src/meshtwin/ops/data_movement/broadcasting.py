"""`experimental.broadcast_to`, which repeats rows and columns within tiles."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, tile_by_tile, whole
from meshtwin.ops.data_movement.permuting import repacked
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK
from meshtwin.programs.values import ZERO, Stored, Value
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.operands import check_interleaved, check_layout
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import Layout, MemoryConfig, Refusal
from meshtwin.spec.value import integers


@op(
    example(Like((2, 1, 70)), [3, 2, 33, 70]),
    example(Like((33, 1)), [2, 33, 70]),
    ideal=lambda x, shape: x.broadcast_to(shape),
    verified="movement_more",
    within="experimental",
)
def broadcast_to(
    input: Operand,
    output_shape: Sequence[int],
    *,
    memory_config: MemoryConfig | None = None,
    output: Operand | None = None,
) -> Call:
    """A copy of interleaved tiles in which dims of size 1 have grown to `output_shape`, of at most four dims. A row or
    a column that is repeated fills the padding too."""
    x, shape = input, [*integers("output_shape", output_shape)]
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if not len(x.shape) <= len(shape) <= KERNEL_RANK or any(old not in (1, new) for old, new in pairs):
        raise Refusal(
            f"output_shape is {shape} for {list(x.shape)}; grow only dims of size 1, up to {KERNEL_RANK} dims in all"
        )
    check_layout(x, Layout.TILE)
    check_interleaved(x)
    given = destination("output", output, x, x.devices)
    spec = x.spec.replace(
        shape=shape, memory_config=requested("output", given, None, memory_config)[1] or x.memory_config
    )
    if spec.memory_config.is_sharded():
        raise Refusal(f"the result would be in {spec.memory_config}; ask for an interleaved one")
    if given is not None:
        check_destination("output", given, spec)
    batch, (height, width) = shape[:-2], (1, 1, *shape)[-2:]
    down, across = (old != new for old, new in zip((1, 1, *x.shape)[-2:], (height, width), strict=True))
    if not (down or across):
        writes = whole(lambda value: value.expand([*batch, *value.shape[-2:]]))
        return rearranged("broadcast_to", [x], spec, writes, output, padding=Padding.CARRIED, cost=None)

    def result(own: Stored, tiles: Value) -> Value:
        source = own if down else tiles
        grown = source.view(
            (*source.shape[:-2], height, width), lambda i: (*i[:-2], ZERO if down else i[-2], ZERO if across else i[-1])
        )
        return repacked(grown.expand([*batch, height, width]), x)

    return tile_by_tile("broadcast_to", x, spec, result, output, cost=None)
