"""Values that wait in a temporary file until the other side has run, so that they take no memory."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Sequence
from typing import IO, NamedTuple

import torch

MOST_BYTES = 2**31
MOST_ENTRIES = 20_000
_LARGEST = 2**26  # values of one entry
_CACHED_BYTES = 2**26


class Spooled(NamedTuple):
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Spool:
    """Once it is full it takes nothing more, so what it holds is the start of the run, without holes."""

    def __init__(self) -> None:
        self.is_full = False
        self._file: IO[bytes] | None = None
        self._end, self._room, self._entries, self._process = 0, MOST_BYTES, 0, os.getpid()
        self._cache: OrderedDict[int, torch.Tensor] = OrderedDict()
        self._cached_bytes = 0

    def put(self, parts: Sequence[torch.Tensor]) -> Spooled | None:
        """The parts, stacked."""
        entry = Spooled(self._end, (len(parts), *parts[0].shape))
        if self.is_full or not 0 < entry.size <= _LARGEST or os.getpid() != self._process:
            return None
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._room = min(MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 4)
            self.is_full = self._end + 4 * entry.size > self._room or self._entries >= MOST_ENTRIES
            if not self.is_full:
                values = (parts[0] if len(parts) == 1 else torch.stack(list(parts))).to("cpu", torch.float32)
                data = values.contiguous().view(-1).numpy(force=True).data
                self.is_full = os.pwrite(self._file.fileno(), data, self._end) < data.nbytes
        except OSError:
            self.is_full = True
        if self.is_full:
            return None
        self._end, self._entries = self._end + 4 * entry.size, self._entries + 1
        return entry

    def get(self, entry: Spooled) -> torch.Tensor:
        """With zeros for whatever is not finite or nearly so, since masks spell their infinity in many ways."""
        if (values := self._cache.pop(entry.offset, None)) is None:
            assert self._file is not None
            values = torch.empty(entry.shape, dtype=torch.float32, device="cpu")
            self._file.seek(entry.offset)
            self._file.readinto(values.view(-1).numpy().data)  # type: ignore[attr-defined]
            values.masked_fill_(~(values.abs() < 1e18), 0)
            self._cached_bytes += values.nbytes
        while self._cache and self._cached_bytes > _CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache[entry.offset] = values
        return values

    def close(self) -> None:
        self._cache.clear()
        if self._file is not None:
            self._file.close()
