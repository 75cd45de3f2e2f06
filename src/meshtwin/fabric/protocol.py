"""How bytes move between the processes that share a mesh, and within one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch


class Parcel(NamedTuple):
    """Contiguous bytes, and the rank that they go to or come from. A parcel without bytes is only a signal."""

    peer: int
    data: torch.Tensor | None


class Fabric(Protocol):
    """A transport. Between two ranks, the nth parcel sent fills the nth parcel received."""

    rank: int
    size: int
    is_instant: bool  # whether parcels land as they are posted, so that nothing need wait for them
    timeout: float  # seconds for which anything may keep this rank waiting

    def note(self, op: str, where: object = None) -> None:
        """Add an op to the history that every rank must share. It costs no message. `where` is shown, not compared."""

    def agree(self) -> None:
        """Meet every other rank, and end the run unless all have the same history. It precedes an op's parcels."""

    def exchange(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        """Return once all has been sent and received."""

    def post(self, sends: Sequence[Parcel], receives: Sequence[Parcel], landed: Callable[[int], None]) -> None:
        """Start an exchange, and call `landed(i)` once `receives[i]` is filled: from any thread, in any order.

        `landed` may post again. The bytes of `sends` must be ready, and not change until `flush` has returned.
        """

    def flush(self) -> None:
        """Return once all that was posted has left this rank."""
