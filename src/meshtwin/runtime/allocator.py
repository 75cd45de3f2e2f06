"""Addresses in one kind of memory. Every bank of every device of a mesh reserves the same ones."""

from __future__ import annotations

import threading
from bisect import bisect
from typing import Any

from meshtwin.spec import Refusal


class Allocator:
    """First fit, from the top down in L1 and from the bottom up in DRAM. Sizes are bytes per bank."""

    def __init__(self, name: str, base: int, limit: int, top_down: bool, remedy: str) -> None:
        self.name, self.base, self.limit, self.remedy = name, base, limit, remedy
        self.stores: set[Any] = set()  # of the tensors here, for the mesh to empty when it closes
        self._top_down = top_down
        self._starts, self._ends = [base], [limit]  # of the free ranges, in order
        self._released: list[tuple[int, int]] = []
        self._used = 0
        self._floor = base
        self._lock = threading.Lock()

    def allocate(self, size: int, purpose: object) -> int:
        with self._lock:
            if self._released:
                self._merge_released()
            if not size:
                return self.limit if self._top_down else self.base
            starts, ends = self._starts, self._ends
            for index in range(len(starts) - 1, -1, -1) if self._top_down else range(len(starts)):
                if ends[index] - size < starts[index] or ends[index] - size < self._floor:
                    continue
                if self._top_down:
                    address = ends[index] = ends[index] - size
                else:
                    address = starts[index]
                    starts[index] += size
                if starts[index] == ends[index]:
                    del starts[index], ends[index]
                self._used += size
                return address
            largest = max([0, *(end - max(start, self._floor) for start, end in zip(starts, ends, strict=True))])
            raise Refusal(
                f"Out of Memory in {self.name}: {purpose} needs {size:,} bytes in each bank, but "
                f"{self._used:,} of {self.limit - self._floor:,} are in use, and the largest gap has {largest:,}. "
                f"{self.remedy}"
            )

    def release(self, address: int, size: int) -> None:
        """Garbage collection calls this at any moment, even from within `allocate`, so it only leaves a note."""
        if size:
            self._released.append((address, size))

    def keep_clear(self, size: int, purpose: str) -> None:
        """Allocate nothing in the lowest `size` bytes of a top-down memory from now on."""
        free = self.lowest() - self.base
        if size > free:
            raise Refusal(
                f"{purpose} needs the lowest {size:,} bytes of {self.name}, and only {free:,} are free. {self.remedy}"
            )
        self._floor = self.base + size

    def used(self) -> int:
        with self._lock:
            self._merge_released()
            return self._used

    def lowest(self) -> int:
        """The lowest address in use, or the limit."""
        with self._lock:
            if self._released:
                self._merge_released()
            return self._ends[0] if self._starts and self._starts[0] == self.base else self.base

    def _merge_released(self) -> None:
        starts, ends = self._starts, self._ends
        while self._released:
            start, size = self._released.pop()
            self._used -= size
            end, index = start + size, bisect(starts, start)
            if index < len(starts) and starts[index] == end:
                end = ends[index]
                del starts[index], ends[index]
            if index and ends[index - 1] == start:
                ends[index - 1] = end
            else:
                starts.insert(index, start)
                ends.insert(index, end)
