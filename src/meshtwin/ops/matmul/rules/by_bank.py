"""The batched DRAM-sharded kernel: the core beside each bank multiplies whole matrices of A by those in that bank."""

from __future__ import annotations

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    CoreCoord,
    MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
)
from meshtwin.spec.bank_workers import bank_workers
from meshtwin.spec.dtypes import FLOATS, ceil_div


class ByBank(Blocking):
    sharded_as, config_type = HEIGHT, MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig
    transposes_first, short_tiles_with = True, FLOATS

    def __str__(self) -> str:
        return f"by DRAM bank in0_block_w={self.in0_block_w} per_core={self.per_core[0]}x{self.per_core[1]}"

    def core_count(self, problem: Problem) -> int:
        return ceil_div(problem.a_batch, _matrices_per_bank(problem))

    def usable_grid(self, problem: Problem) -> CoreCoord:
        return problem.machine.grid

    def output_memory(self, problem: Problem) -> MemoryConfig:
        return problem.out_memory

    def guesses(self, problem: Problem) -> list[str]:
        return ["a bias in the matmul by DRAM bank"] * bool(problem.bias_tile)

    def circular_buffers(self, problem: Problem) -> dict[str, int]:
        p, k, (m, n), partial = problem, self.in0_block_w, self.per_core, problem.partial_tile(self)
        each = _matrices_per_bank(p)
        in_the_output = partial == p.out_tile and (each == 1 or not p.l1_acc(self))
        return {
            "A": 2 * m * k * p.a_tile,
            "B": 3 * k * n * p.b_tile,
            "output": each * m * n * p.out_tile,
            "partial sums": 0 if in_the_output else m * n * partial,
            "bias": n * p.bias_tile,
        }

    def check(self, problem: Problem) -> None:
        p, workers = problem, [each._xy for each in bank_workers(problem.machine)]
        if p.a_batch != p.b_batch:
            raise Refusal(
                f"input_tensor_a has {p.a_batch} matrices and input_tensor_b {p.b_batch}, but the matmul by DRAM bank "
                "takes them in pairs; give them one batch"
            )
        for name, memory in (("input_tensor_a", p.a_memory), ("memory_config", p.out_memory)):
            shards = _height_shards(name, memory, BufferType.L1, p, p.rows * p.tile.tile_shape[0])
            if cores_in_order(shards.grid) != workers or shards.orientation is not ShardOrientation.ROW_MAJOR:
                raise Refusal(
                    f"{name} is {memory}, but the matmul by DRAM bank needs ROW_MAJOR shards on {workers}, in that "
                    "order; make a list of CoreRanges from get_optimal_dram_bank_to_logical_worker_assignment"
                )
        _height_shards("input_tensor_b", p.b_memory, BufferType.DRAM, p, p.depth * TILE_SIZE)
        self._check_sizes(p)
        if self.per_core != (p.rows, p.columns):
            raise Refusal(
                f"per_core_M x per_core_N is {self.per_core[0]} x {self.per_core[1]}, but each core takes whole "
                f"matrices; use {p.rows} x {p.columns}"
            )


def _matrices_per_bank(problem: Problem) -> int:
    return ceil_div(problem.a_batch, problem.machine.chip.dram_banks)


def _height_shards(name: str, memory: MemoryConfig, place: BufferType, problem: Problem, rows: int) -> ShardSpec:
    """TTNN does not check their height, and with any other the cores multiply the wrong matrices."""
    shards, height = memory.shard_spec, _matrices_per_bank(problem) * rows
    if shards is None or (memory.memory_layout, memory.buffer_type, shards.shape[0]) != (HEIGHT, place, height):
        raise Refusal(
            f"{name} is {memory}, but the matmul by DRAM bank needs HEIGHT shards of {height} rows in {place.name}, "
            f"which is an even share of the {problem.a_batch} matrices; shard it so"
        )
    return shards
