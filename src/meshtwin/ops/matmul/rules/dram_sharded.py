"""The DRAM-sharded kernel: a core beside each bank multiplies all of A by that bank's columns of B."""

from __future__ import annotations

from dataclasses import dataclass

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.rules.memory import WIDTH
from meshtwin.spec import (
    BufferType,
    CoreCoord,
    MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig,
    MemoryConfig,
    Refusal,
    ShardSpec,
)
from meshtwin.spec.cores import cores_of
from meshtwin.spec.dtypes import ceil_div

_GARBAGE = "TTNN accepts that, but its result is garbage"


@dataclass(frozen=True)
class DramSharded(Blocking):
    num_workers_per_dram_bank: int = 1

    sharded_as, config_type = WIDTH, MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig
    transposes_first, short_tiles_with = True, frozenset()

    def __str__(self) -> str:
        return f"DRAM-sharded in0_block_w={self.in0_block_w} per_core={self.per_core[0]}x{self.per_core[1]}"

    def core_count(self, problem: Problem) -> int:
        return len(_columns_by_bank(problem, problem.b_memory)[1])

    def usable_grid(self, problem: Problem) -> CoreCoord:
        return problem.machine.grid

    def output_bound(self, problem: Problem) -> None:
        return None

    def guesses(self, problem: Problem) -> list[str]:
        width, banks = _columns_by_bank(problem, problem.b_memory)
        if width == ceil_div(problem.columns, len(banks)) and banks == [(x, 0) for x in range(len(banks))]:
            return []
        return ["DRAM shards that are wider than an even share, or that skip banks"]

    def circular_buffers(self, problem: Problem) -> dict[str, int]:
        p, k, share = problem, self.in0_block_w, ceil_div(problem.columns, self.core_count(problem))
        subblocks = ceil_div(share, p.machine.chip.register_tiles(p.fp32_dest))
        padded, partial = subblocks * ceil_div(share, subblocks), p.partial_tile(self)
        return {
            "A": (2 if p.depth > k else 1) * k * p.a_tile,
            "B": (3 if p.depth > k else 1) * k * share * p.b_tile,
            "output": padded * p.out_tile,
            "partial sums": 0 if partial == p.out_tile else padded * partial,
            "bias": padded * p.bias_tile,
        }

    def check(self, problem: Problem) -> None:
        p, (m, n) = problem, self.per_core
        if p.b_batch > 1:
            raise Refusal(
                f"the DRAM-sharded config needs one matrix as input_tensor_b, not {p.b_batch}; use a 2D config"
            )
        if self.num_workers_per_dram_bank != 1:
            raise Refusal(f"num_workers_per_dram_bank is {self.num_workers_per_dram_bank}; on this chip it must be 1")
        for name, memory in (("input_tensor_a", p.a_memory), ("memory_config", p.out_memory)):
            if memory.memory_layout is not WIDTH or memory.buffer_type is not BufferType.L1:
                raise Refusal(f"{name} is {memory}, but the DRAM-sharded config needs WIDTH shards in L1; use those")
        if p.b_memory.memory_layout is not WIDTH or p.b_memory.buffer_type is not BufferType.DRAM:
            accepted = f". {_GARBAGE}" * (p.b_memory.memory_layout is WIDTH)
            raise Refusal(
                f"input_tensor_b is {p.b_memory}, but the DRAM-sharded config needs WIDTH shards in DRAM{accepted}; "
                "shard it over the banks of dram_grid_size()"
            )
        if self.rows(p) != 1 or m != 1:
            raise Refusal(
                f"input_tensor_a is {self.rows(p)} tiles high with its batch, and per_core_M is {m}, but the "
                "DRAM-sharded config needs both to be 1; use a 2D config for more rows"
            )
        shards = _shards(p.a_memory)
        used, rest = divmod(p.depth, p.a_tiles(shards)[1])
        if rest:
            raise Refusal(
                f"input_tensor_a is {p.a_memory}, but the DRAM-sharded config needs equal shards; "
                f"give them a width that divides K's {p.depth} tiles"
            )
        if shards.num_cores() > used:
            raise Refusal(
                f"input_tensor_a is {p.a_memory}, which fills {used} of its {shards.num_cores()} cores. {_GARBAGE}; "
                f"shard it on exactly {used} cores"
            )
        if n and ceil_div(p.columns, n) > p.machine.cores:
            raise Refusal(
                f"per_core_N is {n}, so N's {p.columns} tiles need {ceil_div(p.columns, n)} of the {p.machine.cores} "
                f"cores; use per_core_N={ceil_div(p.columns, p.machine.cores)} or more"
            )
        super().check(p)

    def check_bias(self, problem: Problem, bias: MemoryConfig) -> None:
        """Each core reads the bias from its own bank."""
        b = problem.b_memory
        alike = (bias.memory_layout, bias.buffer_type) == (b.memory_layout, b.buffer_type)
        if not alike or _columns_by_bank(problem, bias) != _columns_by_bank(problem, b):
            raise Refusal(
                f"bias is {bias}, but input_tensor_b is {b}. {_GARBAGE}; "
                "shard the bias over the same banks and with the same width, or add it afterwards"
            )

    def need_of_block_w(self, width: int) -> str | None:
        k = self.in0_block_w
        return (
            f"must divide {width}, its shards' width, or be a multiple; {k} is not" if width % k and k % width else None
        )


def _columns_by_bank(problem: Problem, memory: MemoryConfig) -> tuple[int, list[tuple[int, int]]]:
    """A shard's width in tiles, and the banks that hold one."""
    shards = _shards(memory)
    width = problem.b_tiles(shards)[1]
    return width, sorted(cores_of(shards.grid))[: ceil_div(problem.columns, width)]


def _shards(memory: MemoryConfig) -> ShardSpec:
    if memory.shard_spec is None:  # only a bare spec, in explain_matmul, can lack them
        raise Refusal(f"{memory} has no shard spec; make the config with create_sharded_memory_config")
    return memory.shard_spec
