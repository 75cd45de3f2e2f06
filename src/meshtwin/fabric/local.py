"""The transport of a single process."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from meshtwin.fabric.protocol import Parcel


class LocalFabric:
    """One rank, whose parcels go to itself and land at once."""

    rank = 0
    size = 1
    is_instant = True

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout

    def note(self, op: str, where: object = None) -> None:
        pass

    def agree(self) -> None:
        pass

    def exchange(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        self.post(sends, receives, lambda index: None)

    def post(self, sends: Sequence[Parcel], receives: Sequence[Parcel], landed: Callable[[int], None]) -> None:
        for index, (sent, received) in enumerate(zip(sends, receives, strict=True)):
            if sent.data is not None and received.data is not None:
                received.data.copy_(sent.data)
            landed(index)

    def flush(self) -> None:
        pass
