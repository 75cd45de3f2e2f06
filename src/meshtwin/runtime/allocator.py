"""Addresses in one kind of memory. Every bank of every device of a mesh reserves the same ones."""

from __future__ import annotations

import threading
from bisect import bisect
from collections import Counter
from typing import Any, TypeAlias

from meshtwin.runtime.source import Line
from meshtwin.spec import Refusal, TensorSpec
from meshtwin.text import printable

Held: TypeAlias = tuple[int, TensorSpec | str, Line]  # bytes in each bank, for what, and the line that asked

_MOST_NAMED = 5


class Allocator:
    """First fit, from the top down in L1 and from the bottom up in DRAM. Sizes are bytes per bank."""

    def __init__(self, name: str, base: int, limit: int, top_down: bool, remedy: str) -> None:
        self.name, self.base, self.limit, self.remedy = name, base, limit, remedy
        self.stores: set[Any] = set()  # of the tensors here, for the mesh to empty when it closes
        self._top_down = top_down
        self._starts, self._ends = [base], [limit]  # of the free ranges, in order
        self._released: list[tuple[int, int]] = []
        self._held: dict[int, Held] = {}  # by address
        self._used = 0
        self._floor = base
        self._lock = threading.Lock()

    def allocate(self, size: int, purpose: TensorSpec | str, line: Line) -> int:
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
                self._held[address] = size, purpose, line
                return address
        raise Refusal(
            f"Out of Memory in {self.name}: {purpose} needs {size:,} bytes in each bank, but {self._used:,} of "
            f"{self.capacity():,} are in use, and the largest gap has {self.largest_gap():,}. "
            f"{self.remedy}{self._largest()}"
        )

    def clash(self, refusal: Refusal) -> Refusal:
        """The refusal of an op's circular buffers, with the tensors that are in their way."""
        return Refusal(f"{refusal}{self._largest(with_lowest=True)}")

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
                f"{self._largest(with_lowest=True)}"
            )
        self._floor = self.base + size

    def used(self) -> int:
        with self._lock:
            self._merge_released()
            return self._used

    def capacity(self) -> int:
        return self.limit - self._floor

    def held(self) -> dict[int, Held]:
        """What is allocated, by address, oldest first."""
        with self._lock:
            self._merge_released()
            return dict(self._held)

    def asker(self, address: int) -> Line | None:
        """The line that allocated what lies there."""
        return held[2] if (held := self._held.get(address)) else None

    def largest_gap(self) -> int:
        with self._lock:
            self._merge_released()
            return max([0, *(end - max(at, self._floor) for at, end in zip(self._starts, self._ends, strict=True))])

    def lowest(self) -> int:
        """The lowest address in use, or the limit."""
        with self._lock:
            if self._released:
                self._merge_released()
            return self._ends[0] if self._starts and self._starts[0] == self.base else self.base

    def _largest(self, with_lowest: bool = False) -> str:
        """For an error: what takes the most. Equal tensors from one line count together."""
        if not (held := self.held()):
            return ""
        kinds = {at: (size, f"{in_short(what)} from {printable(str(line))}") for at, (size, what, line) in held.items()}
        groups = sorted(Counter(kinds.values()).items(), key=lambda each: -each[0][0] * each[1])
        rows = [f"{size * n:>13,}  {f'{n} x ' * (n > 1)}{what}" for (size, what), n in groups[:_MOST_NAMED]]
        if rest := groups[_MOST_NAMED:]:
            rows.append(f"{sum(size * n for (size, _), n in rest):>13,}  {sum(n for _, n in rest)} more")
        if with_lowest:
            rows.append(f"The lowest, at {min(held):,}, is {kinds[min(held)][1]}")
        return "\n".join(["", f"The largest in {self.name}, in bytes of each bank:", *rows])

    def _merge_released(self) -> None:
        starts, ends = self._starts, self._ends
        while self._released:
            start, size = self._released.pop()
            self._used -= size
            del self._held[start]
            end, index = start + size, bisect(starts, start)
            if index < len(starts) and starts[index] == end:
                end = ends[index]
                del starts[index], ends[index]
            if index and ends[index - 1] == start:
                ends[index - 1] = end
            else:
                starts.insert(index, start)
                ends.insert(index, end)


def in_short(what: TensorSpec | str) -> str:
    return what if isinstance(what, str) else f"{list(what.shape)} {what.dtype.name.lower()}"
