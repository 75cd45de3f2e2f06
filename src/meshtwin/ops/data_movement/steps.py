"""What the moves need of the host."""

from __future__ import annotations

from meshtwin.host.download import to_torch
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal


def read_bounds(name: str, bounds: Tensor) -> list[int]:
    """The integers of a vector, which may lie on a mesh."""
    if len(bounds.shape) != 1:
        raise Refusal(f"{name} is {list(bounds.shape)}; give a vector with an integer for each dim")
    return to_torch(bounds).long().tolist()
