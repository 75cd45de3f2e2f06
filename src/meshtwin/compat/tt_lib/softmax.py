"""`tt_lib.fused_ops.softmax`."""

from meshtwin.ops.eltwise import binary, unary
from meshtwin.ops.reduction import reductions
from meshtwin.runtime.tensor import Tensor


def softmax(x: Tensor, stable: bool = False) -> Tensor:
    """Along dim 3, op by op. As in TTNN, its reductions drop that dim, so it is right only for a single row."""
    weights = unary.exp(binary.subtract(x, reductions.max(x, 3)) if stable else x)
    result: Tensor = binary.mul(weights, unary.reciprocal(reductions.sum(weights, 3)))
    return result
