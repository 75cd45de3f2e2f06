"""The `dry` back end, which holds no values and computes none. Its arrays are *blank*: on PyTorch's meta device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import Geometry, Packed
from meshtwin.backends.protocol import Backend

NOWHERE = torch.device("meta")


class Dry:
    name = "dry"
    device = NOWHERE
    reads_transposed, is_asynchronous = True, False
    attend = sequence = None
    matmul_kernel: str | None = None

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        return torch.empty(geometry.shape(slots), dtype=torch.uint8, device=NOWHERE)

    def copy(self, *args: Any, **kwargs: Any) -> None:
        """No kernel has anything to do."""

    select = encode = decode = run = matmul = routed_matmul = copy


DRY = Dry()


def is_blank(array: Packed) -> bool:
    return type(array) is torch.Tensor and array.is_meta


def remember(blank: Packed, integers: Sequence[int]) -> None:
    """Note what a blank array would hold. No op sees that, but attention's time depends on its positions."""
    blank.integers = integers


def remembered(blank: Packed) -> Sequence[int]:
    return getattr(blank, "integers", ())


def create() -> Backend:
    return DRY
