"""The ring matmul, `gather_in0`: A's shards go round the cores, and each core multiplies them by its own slice of W.

A core's *place* is its index in the order of a tensor's shards. See section 2 of docs/spec/galaxy.md.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from meshtwin import spec
from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.ops.matmul.rules.shards import check_written_in_order
from meshtwin.rules.memory import WIDTH
from meshtwin.rules.shard_cores import Core, cores_in_order
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    CoreCoord,
    CoreRange,
    CoreRangeSet,
    Layout,
    MemoryConfig,
    Refusal,
    ShardSpec,
)
from meshtwin.spec.cores import cores_of
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.tensor import FULL_TILE

# The DRAM bank that a core of a Wormhole reads, by its row: in the chip's left half, and in its right.
_LEFT_BANKS = {0: 1, 4: 2, 5: 3, 9: 0}
_RIGHT_BANKS = {0: 4, 1: 6, 2: 9, 4: 10, 5: 11, 6: 8, 7: 7, 9: 5}
_LAST_LEFT_COLUMN = 3
_SIGNAL_BYTES = 48
_MOVE = "move it with to_memory_config"


class Column(NamedTuple):
    """How one tile column of the result is made."""

    source: int | None  # the tile column of W. None if the chip reads garbage, or never writes here
    turn: int  # the block of K that comes first


@dataclass(frozen=True)
class Ring(Blocking):
    hop_cores: CoreRangeSet = field(default_factory=lambda: CoreRangeSet([]))
    num_global_cb_receivers: int = 1
    untilize_out: bool = False
    mcast_in0: bool = False
    stream_in1: bool = False

    name, sharded_as = "1D ring", WIDTH
    config_type, config_flags = spec.MatmulMultiCoreReuseMultiCast1DProgramConfig, {"gather_in0": True}

    @property
    def spills(self) -> bool:
        return self.subblock != self.per_core

    @property
    def output_layout(self) -> Layout:
        return Layout.ROW_MAJOR if self.untilize_out else Layout.TILE

    def block_tiles(self, problem: Problem) -> int:
        """A block is a shard of A, whatever `in0_block_w` is."""
        return problem.a_tiles(_shards("input_tensor_a", problem.a_memory))[1]

    def block_count(self, problem: Problem) -> int:
        return len(_places("input_tensor_a", problem.a_memory))

    def core_count(self, problem: Problem) -> int:
        return self.block_count(problem)

    def usable_grid(self, problem: Problem) -> CoreCoord:
        """The config's grid only has to count enough cores."""
        return problem.machine.grid

    def output_memory(self, problem: Problem) -> MemoryConfig:
        return problem.out_memory

    def circular_buffers(self, problem: Problem) -> dict[str, int]:
        p, (m, n), block = problem, self.per_core, self.block_tiles(problem)
        is_read_from_dram = p.b_memory.buffer_type is BufferType.DRAM and p.global_cb is None
        return {
            "A": (self.block_count(p) - 1) * m * block * p.a_tile,
            "B": 2 * block * n * p.b_tile * is_read_from_dram,
            "partial sums": m * n * p.partial_tile(self) * (p.partial_tile(self) != p.out_tile or self.untilize_out),
            "signals": _SIGNAL_BYTES,
        }

    def check(self, problem: Problem) -> None:
        if problem.tile != FULL_TILE:
            raise NotImplementedError(f"gather_in0 is implemented only for {FULL_TILE}; give both operands that")
        a, result = _shards("input_tensor_a", problem.a_memory), _shards("memory_config", problem.out_memory)
        self._check_config(a)
        self.check_batches(problem)
        self._check_sizes(problem)
        self.check_enough_cores(problem, "N", problem.columns)
        m, n = self.per_core
        if (height := problem.a_tiles(a)[0]) != m:
            raise Refusal(f"input_tensor_a is {problem.a_memory}, so per_core_M must be {height}, not {m}")
        if result.shape[1] < n * TILE_SIZE:
            raise Refusal(
                f"memory_config has shards {result.shape[1]} wide, and each core writes per_core_N={n} tiles into its "
                f"own; make them {n * TILE_SIZE} wide"
            )
        check_written_in_order("the result is sharded", self)
        self._check_weights(problem, a, result)
        self._check_cores(problem, a)

    def _check_config(self, a: ShardSpec) -> None:
        for name, wanted in (("mcast_in0", False), ("fuse_batch", True), ("stream_in1", False)):
            if getattr(self, name) != wanted:
                raise Refusal(f"program_config has gather_in0 and {name}={not wanted}; set {name}={wanted}")
        if a.orientation is not self.order:
            raise Refusal(f"input_tensor_a has {a.orientation.name} shards, but gather_in0 needs ROW_MAJOR; {_MOVE}")
        if self.untilize_out and self.spills:
            raise Refusal(
                f"untilize_out needs a single subblock, but that is {self.subblock} of {self.per_core} tiles; make "
                "out_subblock_h and out_subblock_w equal per_core_M and per_core_N"
            )
        if not cores_of(self.hop_cores).isdisjoint(cores_of(a.grid)):
            raise Refusal(f"hop_cores {self.hop_cores} overlap the cores of input_tensor_a, {a.grid}; choose others")

    def _check_weights(self, problem: Problem, a: ShardSpec, result: ShardSpec) -> None:
        b, receivers = problem.b_memory, self.num_global_cb_receivers
        what, in_dram = f"input_tensor_b is {b}", b.buffer_type is BufferType.DRAM
        if not receivers or (problem.global_cb is None and receivers != 1):
            raise Refusal(f"num_global_cb_receivers is {receivers}; use 1, or with a global_cb, its senders' number")
        if b.shard_spec is None and in_dram:
            if problem.global_cb is not None:
                raise Refusal(f"{what}, but a global_cb carries only weights that are WIDTH sharded in DRAM; {_MOVE}")
            if result.grid != a.grid:
                raise Refusal(
                    f"{what}, so the result must lie on the cores of input_tensor_a, in their order: expected "
                    f"{a.grid}, got {result.grid}. Change memory_config"
                )
        elif b.shard_spec is None or b.memory_layout is not WIDTH:
            raise Refusal(f"{what}, but gather_in0 takes WIDTH shards, or interleaved DRAM; {_MOVE}")
        elif not in_dram and problem.global_cb is None:
            if b.shard_spec.grid != a.grid:
                raise Refusal(
                    f"{what}, but in L1 it must lie on {a.grid}, as input_tensor_a does, in that order; {_MOVE}"
                )
            if (width := problem.b_tiles(b.shard_spec)[1]) != self.per_core[1]:
                raise Refusal(f"{what}, so per_core_N must be {width}, its shards' width, not {self.per_core[1]}")

    def _check_cores(self, problem: Problem, a: ShardSpec) -> None:
        """The kernel is put on every core between the ring's too, within each rectangle of the sub-device."""
        used, workers = cores_of(a.grid) | cores_of(self.hop_cores), problem.sub_device
        if workers is not None and (outside := used - cores_of(workers)):
            raise Refusal(
                f"the ring has the cores {sorted(outside)}, which lie outside its sub-device, {workers}; pass the "
                "sub_device_id that has them"
            )
        if problem.global_cb is None or workers is None:
            return
        parts = (used & cores_of(CoreRangeSet([each])) for each in workers.ranges())
        boxes = [CoreRangeSet([CoreRange(core, core) for core in part]).bounding_box() for part in parts if part]
        if lacking := cores_of(CoreRangeSet(boxes)) - problem.global_cb.cores:
            raise Refusal(
                f"global_cb lacks the cores {sorted(lacking)}, which are in the ring, hop cores, or between those; add "
                "them as the receivers of an idle sender"
            )

    def columns(self, problem: Problem) -> list[Column]:
        """Each core of the ring writes to the start of its own shard of the result."""
        places = {core: place for place, core in enumerate(_places("input_tensor_a", problem.a_memory))}
        owners, firsts = _places("memory_config", problem.out_memory), self._first_columns(problem)
        width = ceil_div(_shards("memory_config", problem.out_memory).shape[1], TILE_SIZE)
        columns = []
        for column in range(problem.columns):
            core, offset = owners[column // width], column % width
            first = firsts.get(core) if core in places and offset < self.per_core[1] else None
            is_read = first is not None and first + offset < problem.columns
            columns.append(Column((first or 0) + offset if is_read else None, places.get(core, 0)))
        return columns

    def _first_columns(self, problem: Problem) -> dict[Core, int]:
        """Where each core's slice of W starts."""
        ring, n, banks = _places("input_tensor_a", problem.a_memory), self.per_core[1], problem.b_memory.shard_spec
        if banks is None or problem.b_memory.buffer_type is not BufferType.DRAM:
            return {core: place * n for place, core in enumerate(ring)}
        width = problem.b_tiles(banks)[1]
        if problem.global_cb is not None:
            return {
                core: bank * width + at * (width // receivers.num_cores())
                for bank, (_, receivers) in enumerate(problem.global_cb.pairs[: banks.num_cores()])
                for at, core in enumerate(cores_in_order(receivers))
            }
        below = {(x, y): (_LEFT_BANKS if x <= _LAST_LEFT_COLUMN else _RIGHT_BANKS).get(y) for x, y in ring}
        offsets = {core: 0 if core[0] % 2 else n for core in ring}
        return {
            core: bank * width + offsets[core]
            for core, bank in below.items()
            if bank is not None and offsets[core] + n <= width
        }

    def guesses(self, problem: Problem) -> list[str]:
        return problem.machine.chip.guesses(spec.Topic.OTHER_MATMULS)

    def hazards(self, problem: Problem) -> list[str]:
        if (mismatch := self._mismatch_with_prefetcher(problem)) is not None:
            return [f"{mismatch}. The chip computes garbage or hangs"]
        wrong = [at for at, each in enumerate(self.columns(problem)) if each.source != at]
        if not wrong:
            return []
        core = _places("memory_config", problem.out_memory)[
            wrong[0] // ceil_div(_shards("memory_config", problem.out_memory).shape[1], TILE_SIZE)
        ]
        return [
            f"the ring matmul's result has other columns than the product's, or garbage, from column "
            f"{wrong[0] * TILE_SIZE} on: core {core} holds them, and does not read that slice of input_tensor_b. Shard "
            f"the result {self.per_core[1] * TILE_SIZE} wide, on the ring's cores, in the order of their slices"
        ]

    def _mismatch_with_prefetcher(self, problem: Problem) -> str | None:
        if (global_cb := problem.global_cb) is None or (banks := problem.b_memory.shard_spec) is None:
            return None
        each, ring = global_cb.receivers_per_sender, set(_places("input_tensor_a", problem.a_memory))
        receivers = {core for _, cores in global_cb.pairs[: banks.num_cores()] for core in cores_of(cores)}
        if self.num_global_cb_receivers != each:
            return f"num_global_cb_receivers is {self.num_global_cb_receivers}, but each sender has {each}; use that"
        if ring != receivers:
            return f"the ring and the active receivers of global_cb differ in {sorted(ring ^ receivers)}; use the same"
        if (block := ceil_div(problem.depth, len(ring))) != self.block_tiles(problem):
            return f"the prefetcher sends K in blocks of {block * TILE_SIZE}; make input_tensor_a's shards that wide"
        if (width := problem.b_tiles(banks)[1]) != each * self.per_core[1]:
            return f"a bank sends {width} tiles of N to {each} receivers; make that per_core_N for each"
        return None


def _shards(name: str, memory: MemoryConfig) -> ShardSpec:
    if memory.shard_spec is None or memory.memory_layout is not WIDTH or memory.buffer_type is not BufferType.L1:
        raise Refusal(f"{name} is {memory}, but gather_in0 needs WIDTH shards in L1; give it those, with a shard spec")
    return memory.shard_spec


def _places(name: str, memory: MemoryConfig) -> list[Core]:
    shards = _shards(name, memory)
    return cores_in_order(shards.grid, shards.orientation)
