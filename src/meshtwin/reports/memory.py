"""L1 and DRAM along a run, and what they hold at their peaks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from meshtwin.reports.places import Place, Stack, here, place_of, way_to
from meshtwin.runtime import observers
from meshtwin.runtime.allocator import Allocator, Held, in_short
from meshtwin.runtime.observers import Observer, OpRun
from meshtwin.runtime.source import Line
from meshtwin.spec import BufferType
from meshtwin.text import columns, counted, percent

_MOST_ROWS = 20


@dataclass(frozen=True)
class LiveTensors:
    """Tensors of one shape and dtype that one line made. Semaphores and an op's staging memory count too."""

    what: str
    count: int
    bytes: int  # of all of them, in each bank
    file: str
    line: int
    via: str  # the way to the line


@dataclass(frozen=True)
class Peak:
    """One memory at its fullest, which was during `op`. Sizes are bytes in each bank; a bank of L1 is a core."""

    memory: str
    bytes: int  # with the circular buffers
    capacity: int
    banks: int
    circular_buffer_bytes: int
    op: str
    file: str
    line: int
    tensors: list[LiveTensors]  # the largest first


class Sample(NamedTuple):
    op: str
    place: Place
    l1: int
    circular: int
    dram: int


class _Contents:
    """What one memory held when it was last fullest. It catches up at the cost of what has changed since."""

    def __init__(self, memory: Allocator) -> None:
        self.held: dict[int, tuple[Held, Stack]] = {}
        # By address: the way to the op, of which an allocator knows only one line of the user's.
        self.stacks: dict[int, tuple[Line, Stack]] = {}
        self.changed = set(memory.held())
        memory.watchers.append(self.changed)

    def catch_up(self, memory: Allocator) -> None:
        while self.changed:
            self.held.pop(address := self.changed.pop(), None)
            if (held := memory.held_at(address)) is not None:
                asker, stack = self.stacks.get(address, (None, ()))
                self.held[address] = held, stack if asker is held[2] else ()


class _Fullest(NamedTuple):
    size: int
    sample: Sample
    capacity: int
    banks: int
    contents: _Contents


class MemoryUse(Observer):
    """What `with meshtwin.memory_use()` saw. Of several meshes, each peak is that of the fullest."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._fullest: dict[str, _Fullest] = {}
        self._contents: WeakKeyDictionary[Allocator, _Contents] = WeakKeyDictionary()

    @property
    def peaks(self) -> dict[str, Peak]:
        """Of "L1" and "DRAM", if any op ran."""
        return {name: _peak(name, each) for name, each in self._fullest.items()}

    def table(self) -> str:
        """Plain text."""
        return "\n\n".join(map(_table, self.peaks.values())) or "No op ran on a mesh, so no memory was used."

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        op, mesh, circular_bytes = run.op, run.mesh, run.circular_bytes
        stack, dram = here(), mesh.memories[BufferType.DRAM]
        for each in writes:
            if each.buffer.memory is not None:  # an op's intermediates take none
                self._remember(each.buffer.memory, each.buffer.address, stack)
        self._samples.append(sample := Sample(op, stack[0], mesh.l1.used(), circular_bytes, dram.used()))
        memories = (
            (mesh.l1, sample.l1 + circular_bytes, mesh.machine.cores),
            (dram, sample.dram, mesh.machine.chip.dram_banks),
        )
        for memory, size, banks in memories:
            if memory.name not in self._fullest or size > self._fullest[memory.name].size:
                (contents := self._contents_of(memory)).catch_up(memory)
                self._fullest[memory.name] = _Fullest(size, sample, memory.capacity(), banks, contents)

    def _contents_of(self, memory: Allocator) -> _Contents:
        if memory not in self._contents:
            self._contents[memory] = _Contents(memory)
        return self._contents[memory]

    def _remember(self, memory: Allocator, address: int, stack: Stack) -> None:
        contents, held = self._contents_of(memory), memory.held_at(address)
        if held is not None and contents.stacks.get(address, (None,))[0] is not held[2]:
            contents.stacks[address] = held[2], stack

    def _stop(self) -> None:
        for memory, contents in list(self._contents.items()):
            memory.watchers[:] = [each for each in memory.watchers if each is not contents.changed]


@contextmanager
def memory_use() -> Iterator[MemoryUse]:
    """Watch L1 and DRAM inside a `with` block.

    Returns:
        A `MemoryUse`, with the peak of each memory and the tensors that made it.

    Example:
        >>> x = ttnn.ones([32, 32], ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
        >>> with ttnn.memory_use() as seen:
        ...     y = ttnn.add(x, x, memory_config=ttnn.L1_MEMORY_CONFIG)
        >>> sorted(seen.peaks)
        ['DRAM', 'L1']
    """
    with observers.attached(result := MemoryUse()):
        try:
            yield result
        finally:
            result._stop()


def fullness(peak: Peak) -> str:
    share = peak.bytes / peak.capacity
    return "under 0.01%" if 0 < share < 1e-4 else percent(share)


def _peak(name: str, fullest: _Fullest) -> Peak:
    kinds: Counter[tuple[str, int, Place, str]] = Counter()
    for _, ((size, what, line), way) in sorted(fullest.contents.held.items(), reverse=name == "L1"):
        stack = way or (place_of(line),)
        kinds[in_short(what), size, stack[0], way_to(stack)] += 1
    tensors = [
        LiveTensors(what, count, count * size, place.file, place.line, via)
        for (what, size, place, via), count in kinds.items()
    ]
    op, place, _, circular, _ = fullest.sample
    sizes = fullest.size, fullest.capacity, fullest.banks, circular * (name == "L1")
    return Peak(name, *sizes, op, place.file, place.line, sorted(tensors, key=lambda each: -each.bytes))


def _table(peak: Peak) -> str:
    if not peak.bytes:
        return f"{peak.memory} was not used."
    where, bank = Place(peak.file, peak.line, ""), "core" if peak.memory == "L1" else "bank"
    heading = (
        f"{peak.memory} at its peak, in {peak.op} at {where}: {peak.bytes:,} of {peak.capacity:,} bytes "
        f"({fullness(peak)}) in each of {counted(peak.banks, bank)}"
    )
    entries = [
        (x.bytes, f"{x.count} x " * (x.count > 1) + x.what, f"{Place(x.file, x.line, '')} {x.via}")
        for x in peak.tensors
    ]
    entries, rest = entries[:_MOST_ROWS], peak.tensors[_MOST_ROWS:]
    if peak.circular_buffer_bytes:
        entries.append((peak.circular_buffer_bytes, f"the circular buffers of {peak.op}", str(where)))
    rows = [
        ("bytes", "what", "made at"),
        *((f"{size:,}", *more) for size, *more in sorted(entries, key=lambda x: -x[0])),
    ]
    if rest:
        rows.append((f"{sum(each.bytes for each in rest):,}", f"{sum(each.count for each in rest):,} more", ""))
    return "\n".join([heading, "", *columns(rows, "><<")])
