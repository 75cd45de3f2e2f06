"""The ideals of values that have left PyTorch's sight, for NumPy or for a file, in case they come back unchanged."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash

from meshtwin.reports.host_values import Lineage

_MOST_BYTES = 2**26  # beside the latest
_MOST_ENTRIES = 1024


class Memento(NamedTuple):
    ideal: Sequence[torch.Tensor]
    lineage: Lineage


class Remembered:
    """The latest ones, by a digest of the actual values."""

    def __init__(self) -> None:
        self._by_digest: OrderedDict[tuple[int, int], Memento] = OrderedDict()
        self._values = 0

    def keep(self, actual: Sequence[torch.Tensor], memento: Memento) -> None:
        while self._by_digest and (4 * self._values > _MOST_BYTES or len(self._by_digest) >= _MOST_ENTRIES):
            self._values -= self._by_digest.popitem(last=False)[0][0]
        key = _size(actual), _digest(actual)
        self._values += key[0] * (self._by_digest.pop(key, None) is None)
        self._by_digest[key] = memento

    def recall(self, actual: Sequence[torch.Tensor]) -> Memento | None:
        size = _size(actual)
        is_likely = any(size == each for each, _ in self._by_digest)  # which spares most weights the digest
        return self._by_digest.get((size, _digest(actual))) if is_likely else None


def _size(parts: Sequence[torch.Tensor]) -> int:
    return sum(each.numel() for each in parts)


def _digest(parts: Sequence[torch.Tensor]) -> int:
    digest = xxhash.xxh3_128()
    for each in parts:
        digest.update(each.to("cpu", torch.float32).contiguous().view(-1).numpy().data)
    return digest.intdigest()
