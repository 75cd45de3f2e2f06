"""`experimental.view`, which takes more shapes than `view`, and checks less."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import rearranged, whole
from meshtwin.ops.data_movement.reshaping import in_shape
from meshtwin.ops.data_movement.rules.reshape import plan_any_view
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, Layout
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integers


def _by_sizes(input_tensor: Operand, N: int, C: int, H: int, W: int) -> Operand:
    return view(input_tensor, (N, C, H, W))


@op(
    example(Like((2, 3, 33, 70)), [6, 33, -1]),
    example(Like((2, 3, 4, 32), layout=Layout.ROW_MAJOR), 1, 2, 12, 32),
    ideal=lambda x, shape=None, **sizes: x.reshape(shape or [sizes[name] for name in "NCHW"]),
    verified="experts",
    within="experimental",
    overloads=[_by_sizes],
    guesses=["a new last dim, unless both widths are whole tiles"],
)
def view(input_tensor: Operand, shape: Sequence[int]) -> Call | Alias:
    """The same buffer in another shape, given as a list or as four sizes. Unlike `ttnn.view`, it can change the last
    dim of rows that are sharded at their full width."""
    x = input_tensor
    spec, problem = plan_any_view(x.spec, integers("shape", shape, low=-MAX_SIZE))
    widths = {(1, *each.shape)[-1] for each in (x.spec, spec)}
    if problem is None and (len(widths) == 1 or not any(each % TILE_SIZE for each in widths)):
        return Alias(x, spec)
    hazards, guesses = (
        ([problem], []) if problem else ([], ["a width that is not whole tiles, which gives a copy here"])
    )
    return rearranged("view", [x], spec, whole(lambda value: in_shape(value, spec)), guesses=guesses, hazards=hazards)
