"""The ops that a rank has issued, which must be the same on every rank."""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Sequence

_REMEMBERED = 4096


class History:
    """A digest of all ops, cheap to compare, and the latest ones in words, to explain a difference."""

    def __init__(self) -> None:
        self._digest = hashlib.blake2b(digest_size=16)
        self.unchecked: deque[tuple[int, str, object]] = deque(maxlen=_REMEMBERED)
        self.latest = 0, "the start of the program"

    def add(self, op: str, where: object) -> None:
        self._digest.update(op.encode(errors="replace") + b"\0")
        self.latest = self.latest[0] + 1, op
        self.unchecked.append((*self.latest, where))

    def digest(self) -> bytes:
        return self._digest.digest()

    def to_compare(self) -> list[tuple[int, str, str]]:
        return [(number, op, "" if where is None else f", at {where}") for number, op, where in self.unchecked]


def first_difference(histories: Sequence[Sequence[tuple[int, str, str]]]) -> str:
    """Where the ranks parted ways, given each one's unchecked ops."""
    numbered = [{number: (op, where) for number, op, where in history} for history in histories]
    for number in sorted({number for history in numbered for number in history}):
        ranks_by_op: dict[str, list[int]] = {}
        for rank, history in enumerate(numbered):
            if number in history:
                ranks_by_op.setdefault(history[number][0], []).append(rank)
        if len(ranks_by_op) > 1:
            sides = "; ".join(
                f"{_ranks(ranks)}: {''.join(numbered[ranks[0]][number])}" for ranks in ranks_by_op.values()
            )
            return f"ranks disagree at op {number}. {sides}"
    sides = "; ".join(f"rank {rank}: op {ops[-1][0]}, {ops[-1][1]}" for rank, ops in enumerate(histories) if ops)
    return f"ranks disagree at or before these ops. {sides}"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
