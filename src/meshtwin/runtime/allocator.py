"""Addresses in one kind of memory. Every bank of every device of a mesh reserves the same ones."""

from __future__ import annotations

import itertools
import re
import threading
import weakref
from bisect import bisect
from collections import Counter, deque
from typing import Any, TypeAlias

from meshtwin.runtime.source import Line, warn
from meshtwin.spec import HazardWarning, Refusal, TensorSpec
from meshtwin.spec.cores import cores_of
from meshtwin.text import percent, printable

Held: TypeAlias = tuple[int, TensorSpec | str, Line]  # bytes in each bank, for what, and the line that asked

_MOST_NAMED = 5


class Lease(weakref.ref[Any]):
    """A range of addresses, until it is released or its owner is gone."""

    __slots__ = ("address", "held")
    address: int
    held: Held


class Allocator:
    """First fit, from the top down in L1 and from the bottom up in DRAM. Sizes are bytes per bank.

    The leases are the truth, and the free ranges follow from them. So Ctrl-C may strike anywhere: ranges that were
    left half changed are worked out anew.
    """

    def __init__(self, name: str, base: int, limit: int, top_down: bool, remedy: str) -> None:
        self.name, self.base, self.limit, self.remedy = name, base, limit, remedy
        self._top_down, self._floor = top_down, base
        self._leases: dict[int, Lease] = {}  # by address
        self._starts, self._ends, self._used = [base], [limit], 0  # the free ranges, in order
        self._is_changing = False
        self._released: deque[Lease] = deque()
        # Garbage collection calls this at any moment, even in `allocate`. It runs no Python, so nothing stops it.
        self.release = self._released.append
        self._lock = threading.Lock()
        self.rivals: dict[Allocator, str] = {}  # those of other meshes on the same chips, with the meshes' names
        self.watchers: list[set[int]] = []  # each is told the addresses that are taken or freed

    def allocate(self, owner: object, size: int, purpose: TensorSpec | str, line: Line) -> Lease:
        lease = Lease(owner, self.release)
        lease.held, lease.address = (size, purpose, line), self.limit if self._top_down else self.base
        if not size:
            return lease
        with self._lock:
            self._settle()
            starts, ends = self._starts, self._ends
            address: int | None
            for index in range(len(starts) - 1, -1, -1) if self._top_down else range(len(starts)):
                if (top := ends[index] - size) < (bottom := starts[index]) or top < self._floor:
                    continue
                self._is_changing = True
                if top == bottom:
                    del starts[index], ends[index]
                elif self._top_down:
                    ends[index] = top
                else:
                    starts[index] = bottom + size
                lease.address = address = top if self._top_down else bottom
                self._leases[address] = lease
                for changed in self.watchers:
                    changed.add(address)
                self._used += size
                self._is_changing = False
                break
            else:
                address = None
        if address is None:
            is_fragmented = self.name == "L1" and size <= self.capacity() - self._used
            raise Refusal(
                f"Out of Memory: {purpose} needs {size:,} bytes in each bank of {self.name}, but {self._used:,} of "
                f"{self.capacity():,} are in use, and the largest gap has {self.largest_gap():,}. "
                f"{self._about_moving() if is_fragmented else self.remedy}{self._largest()}"
            )
        if self.rivals:
            self._warn_of_rivals(lease)
        return lease

    def _warn_of_rivals(self, lease: Lease) -> None:
        size, purpose, _ = lease.held
        for rival, mesh in list(self.rivals.items()):
            for at, (other_size, other, line) in rival.held().items():
                if at < lease.address + size and lease.address < at + other_size and _share_a_bank(purpose, other):
                    try:
                        return warn(
                            f"{in_short(purpose)} is put in {self.name} over {in_short(other)} from "
                            f"{printable(str(line))}, of {mesh}. TTNN gives a mesh and each submesh an allocator of "
                            "its own, so on their common chips these overwrite each other. Allocate on just one",
                            HazardWarning,
                        )
                    except HazardWarning:
                        self.release(lease)
                        raise
        return None

    def clash(self, refusal: Refusal, size: int) -> Refusal:
        """The refusal of an op's circular buffers of this size, with the tensors that are in their way."""
        text = str(refusal)
        if (
            size <= self.limit - self.base - self.used()
        ):  # then the op's own remedy, smaller blocks, is beside the point
            facts = re.match(rf".*?\b{self.lowest() - self.base:,}\b(?=[.;])", text, re.S)
            text = f"{facts[0] if facts else text.rstrip('.')}. {self._about_moving()}"
        return Refusal(f"{text}{self._largest(with_lowest=True)}")

    def _about_moving(self) -> str:
        return (
            f"{self.name} is only {percent(self._used / self.capacity())} full, but fragmented. Close the gaps with "
            "`x = ttnn.move(x)` for its live tensors, from the highest address down."
        )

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
            self._settle()
            return self._used

    def capacity(self) -> int:
        return self.limit - self._floor

    def held(self) -> dict[int, Held]:
        """What is allocated, by address, oldest first."""
        with self._lock:
            self._settle()
            return {address: each.held for address, each in self._leases.items()}

    def held_at(self, address: int) -> Held | None:
        return lease.held if (lease := self._leases.get(address)) is not None else None

    def owner_at(self, address: int) -> Any:
        """Of what starts there, or None."""
        with self._lock:
            self._settle()
            lease = self._leases.get(address)
        return lease and lease()

    def owners(self) -> list[Any]:
        return [each() for each in list(self._leases.values())]

    def largest_gap(self) -> int:
        with self._lock:
            self._settle()
            return max([0, *(end - max(at, self._floor) for at, end in zip(self._starts, self._ends, strict=True))])

    def lowest(self) -> int:
        """The lowest address in use, or the limit."""
        with self._lock:
            self._settle()
            return self._ends[0] if self._starts and self._starts[0] == self.base else self.base

    def _largest(self, with_lowest: bool = False) -> str:
        """For an error: what takes the most. Equal tensors from one line count together."""
        if not (held := self.held()):
            return ""
        kinds = {
            at: (size, f"{in_short(what)} from {printable(line.with_caller())}")
            for at, (size, what, line) in held.items()
        }
        groups = sorted(Counter(kinds.values()).items(), key=lambda each: -each[0][0] * each[1])
        rows = [f"{size * n:>13,}  {f'{n} x ' * (n > 1)}{what}" for (size, what), n in groups[:_MOST_NAMED]]
        if rest := groups[_MOST_NAMED:]:
            rows.append(f"{sum(size * n for (size, _), n in rest):>13,}  {sum(n for _, n in rest)} more")
        if with_lowest:
            rows.append(f"The lowest, at {min(held):,}, is {kinds[min(held)][1]}")
        return "\n".join(["", f"The largest in {self.name}, in bytes of each bank:", *rows])

    def _settle(self) -> None:
        if self._is_changing:
            taken = sorted((at, at + each.held[0]) for at, each in self._leases.items())
            edges = [self.base, *itertools.chain(*taken), self.limit]
            gaps = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
            self._starts, self._ends = [start for start, _ in gaps], [end for _, end in gaps]
            self._used = sum(end - start for start, end in taken)
        self._is_changing, released = True, self._released
        while released:
            if self._leases.get(start := (lease := released[0]).address) is lease:
                del self._leases[start]
                for changed in self.watchers:
                    changed.add(start)
                starts, ends, size = self._starts, self._ends, lease.held[0]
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
            released.popleft()
        self._is_changing = False


def _share_a_bank(*purposes: TensorSpec | str) -> bool:
    one, other = (None if isinstance(each, str) else each.memory_config.shard_spec for each in purposes)
    return one is None or other is None or not cores_of(one.grid).isdisjoint(cores_of(other.grid))


def in_short(what: TensorSpec | str) -> str:
    return what if isinstance(what, str) else f"{list(what.shape)} {what.dtype.name.lower()}"
