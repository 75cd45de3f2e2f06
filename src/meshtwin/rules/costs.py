"""What the families' cost rules share: the building blocks of docs/spec/time.md. A cost rule sees only specs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from meshtwin.rules.cycles import NO_TIME, Cycles, in_dram, in_math, loosely, on_noc
from meshtwin.rules.memory import matrix
from meshtwin.spec import TILE_SIZE, BufferType, Layout, Machine, MathFidelity, TensorSpec
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles

ROUGH = "ops on a few tiles, row-major tensors, uneven shards, reshapes and softmax can be off by 2 to 10 times"
_SLOW_FUNCTIONS = frozenset(("silu", "sigmoid", "gelu", "gelu_tanh", "erf", "atan", "tanh", "exp", "log"))
_PHASES = {MathFidelity.LoFi: 1, MathFidelity.HiFi2: 2, MathFidelity.HiFi3: 3}


class Pages:
    """One device's part of a tensor, as what moves through the chip: tiles, or rows if it is row-major."""

    def __init__(self, spec: TensorSpec, machine: Machine) -> None:
        self.spec, self._rates, self._banks = spec, machine.chip.rates, machine.chip.dram_banks
        *batch, height, width = 1, 1, *spec.shape
        self.is_tiled, memory = spec.layout is Layout.TILE, spec.memory_config
        self.batch, self.height, self.width = math.prod(batch), tiles(height), tiles(width)  # in tiles
        self.strips = self.batch * self.height
        self.tiles = self.strips * self.width
        self.tile_bytes = spec.tile.get_tile_size(spec.dtype)
        self.count = self.tiles if self.is_tiled else self.batch * height
        self.page_bytes = self.tile_bytes if self.is_tiled else width * TILE_BYTES[spec.dtype] // TILE_SIZE**2
        self.in_dram = memory.buffer_type is BufferType.DRAM
        self.shards = 0  # in L1, where each lies with the core that works on it
        if memory.shard_spec is not None and not self.in_dram:
            down, across = map(ceil_div, matrix(spec), memory.shard_spec.shape)
            self.shards = max(1, down * across)

    def read(self, pages: float, rate: float | None = None) -> Cycles:
        """By the whole chip: `all` of the page."""
        if self.in_dram:
            return in_dram(pages * self._least_page / (self._banks * (rate or self._rates.bank)))
        return NO_TIME if self.shards else on_noc(pages * self.page_bytes / self._rates.noc)

    def written(self, pages: float) -> Cycles:
        """By the whole chip: `allw` of the page."""
        if self.in_dram:
            return self.read(pages, self._rates.bank_write)
        return NO_TIME if self.shards else on_noc(pages * self.page_bytes / self._rates.noc_write)

    def by_one_core(self, pages: float, stops: float = 1) -> Cycles:
        if self.shards:
            return NO_TIME
        rates = self._rates
        moving = on_noc(pages * max(rates.issue, self.page_bytes / rates.port))
        return moving + (in_dram(stops * rates.dram_wait) if self.in_dram else on_noc(stops * rates.l1_wait))

    def in_column(self, pages: float, width: float, rate: float) -> Cycles:
        """Of a tensor in DRAM, where a narrow column of tiles can lie in few banks."""
        used = self._banks * min(1, (width + 1) / math.gcd(self.width, self._banks))
        return in_dram(pages * self._least_page / min(self._banks * rate, used * self._rates.bank_local))

    @property
    def _least_page(self) -> float:
        return max(self.page_bytes, self._rates.page_min)


# None, where no rule is known after all.
CostRule: TypeAlias = Callable[["Work"], Cycles | None]


@dataclass(frozen=True, eq=False)
class Work:
    """What one chip does for a call, and the rule for how long that takes."""

    op: str
    machine: Machine
    reads: Sequence[TensorSpec]
    results: Sequence[TensorSpec]
    rule: CostRule | None
    fidelity: MathFidelity | None = None
    fp32_dest: bool = False
    positions_in: int | None = None  # the operand whose values, which are positions, the time depends on
    positions: Sequence[int] = ()  # those values, where they are known

    @cached_property
    def cycles(self) -> Cycles | None:
        if self.rule is None:
            return None
        if any(0 in each.shape for each in (*self.reads[:2], *self.results[:1])):
            return in_math(self.machine.chip.rates.start)
        return self.rule(self)

    @property
    def seconds(self) -> float | None:
        return None if self.cycles is None else self.cycles.total / self.machine.chip.rates.hertz

    @cached_property
    def inputs(self) -> list[Pages]:
        return [Pages(each, self.machine) for each in self.reads]

    @cached_property
    def output(self) -> Pages:
        return Pages(self.results[0], self.machine)

    @property
    def phases(self) -> int:
        return _PHASES.get(self.fidelity or MathFidelity.HiFi4, 4)

    def cores_on(self, units: int) -> int:
        """Work is done where the shards lie, or else dealt out."""
        return self.output.shards or self.inputs[0].shards or max(1, min(self.machine.cores, units))

    def function(self, name: str | None) -> float:
        """The vector unit's cycles for a tile."""
        rates = self.machine.chip.rates
        return 0 if name is None else rates.slow_function if name.lower() in _SLOW_FUNCTIONS else rates.quick_function

    def stream(
        self, cores: int, work: float, group: int = 1, reads: Sequence[tuple[Pages, float]] | None = None
    ) -> Cycles:
        """Each core computes for `work` cycles, and waits once for each `group` of the pages that it reads.

        `reads` has each input with its pages; by default, all of the first.
        """
        rates, out = self.machine.chip.rates, self.output
        reads = [(self.inputs[0], self.inputs[0].count)] if reads is None else reads
        reading = sum((x.by_one_core(math.ceil(pages / cores), 0) for x, pages in reads), NO_TIME)
        reading += max((x.by_one_core(0, math.ceil(pages / (cores * group))) for x, pages in reads), default=NO_TIME)
        chip = sum((x.read(pages) for x, pages in reads), out.written(out.count))
        overlapped = loosely(reading, in_math(work), out.by_one_core(ceil_div(out.count, cores)), chip)
        cycles = overlapped + (rates.start if work else rates.start_move) + (rates.l1_wait if chip.total else 0)
        return cycles.doubted(ROUGH, not (out.is_tiled and self.inputs[0].is_tiled))
