"""One class for each of TTNN's matmul kernels, and the way between a program config and its `Blocking`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from meshtwin import spec
from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.by_bank import ByBank
from meshtwin.ops.matmul.rules.dram_sharded import DramSharded
from meshtwin.ops.matmul.rules.problem import Pair, Problem
from meshtwin.ops.matmul.rules.ring import Ring
from meshtwin.rules.activations import activation_of
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import BufferType, CoreCoord, CoreRangeSet, MemoryConfig, Refusal, ShardOrientation, ShardSpec, Topic
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import FLOATS, ceil_div, divisors
from meshtwin.spec.value import shown


class Wide(Blocking):
    """Each core takes all of M, and a share of N."""

    name, sharded_as = "1D wide", WIDTH
    config_type, config_flags = spec.MatmulMultiCoreReuseMultiCast1DProgramConfig, {"mcast_in0": True}
    multicasts = reads_bias_shards = True

    def check_shares(self, problem: Problem) -> None:
        m, rows = self.per_core[0], self.rows(problem)
        if m < rows or (m > rows and problem.out_memory.is_sharded()):
            raise Refusal(f"per_core_M is {m}, but with mcast_in0 each core takes all of M; use per_core_M={rows}")
        self.check_enough_cores(problem, "N", problem.columns)

    def check_bias(self, problem: Problem, bias: MemoryConfig) -> None:
        shards = problem.b_memory.shard_spec
        if shards and (not bias.shard_spec or bias.shard_spec.shape[1] != shards.shape[1]):
            raise Refusal(
                f"bias is {bias}, but input_tensor_b is {problem.b_memory}; shard the bias with the same width, "
                "or add it afterwards"
            )

    def need_of_b(self, problem: Problem, shards: ShardSpec) -> str | None:
        if problem.b_memory.memory_layout is not WIDTH or problem.b_memory.buffer_type is not BufferType.L1:
            return "a 1D config takes only WIDTH shards in L1"
        return _need_of_width(problem.b_tiles(shards)[1], self.per_core[1])


class Tall(Blocking):
    """Each core takes a share of M, and all of N."""

    name, sharded_as = "1D tall", HEIGHT
    config_type, config_flags = spec.MatmulMultiCoreReuseMultiCast1DProgramConfig, {"mcast_in0": False}
    multicasts = cuts_height_shards = True

    def repeats_a(self, problem: Problem) -> bool:
        return problem.a_memory.interleaved and problem.b_memory.interleaved and self.activation is None

    def check_shares(self, problem: Problem) -> None:
        n, columns = self.per_core[1], problem.columns
        if n < columns or (n > columns and problem.out_memory.is_sharded()):
            raise Refusal(
                f"per_core_N is {n}, but without mcast_in0 each core takes all of N; use per_core_N={columns}"
            )
        self.check_enough_cores(problem, "M", self.rows(problem))

    def need_of_b(self, problem: Problem, shards: ShardSpec) -> str | None:
        return "without mcast_in0, a 1D config takes only an interleaved one"


@dataclass(frozen=True)
class TwoD(Blocking):
    """The grid's rows share out M and its columns N, or the other way round with `transpose_mcast`."""

    transpose_mcast: bool = False

    name, sharded_as, config_type, multicasts = "2D", BLOCK, spec.MatmulMultiCoreReuseMultiCastProgramConfig, True

    @property
    def order(self) -> ShardOrientation:
        return ShardOrientation.COL_MAJOR if self.transpose_mcast else ShardOrientation.ROW_MAJOR

    def output_cores(self, problem: Problem) -> CoreRangeSet:
        down, across = self.shares(problem)
        return rectangle(down, across) if self.transpose_mcast else rectangle(across, down)

    def operand_tiles(self, problem: Problem) -> Pair:
        blocks = 2 if problem.depth > self.in0_block_w or self.loops_over_batch(problem) else 1
        return blocks * self.in0_block_w * self.block[0], blocks * self.in0_block_w * self.block[1]

    def check_shares(self, problem: Problem) -> None:
        (x, y), sizes = self.grid._xy, (self.rows(problem), problem.columns)
        room = (x, y) if self.transpose_mcast else (y, x)
        for letter, size, share, cores in zip("MN", sizes, self.per_core, room, strict=True):
            if (needed := ceil_div(size, share)) > cores:
                raise Refusal(
                    f"per_core_{letter} is {share}, so {letter}'s {size} tiles need {needed} cores along a side of the "
                    f"{x}x{y} grid that has {cores}; use per_core_{letter}={ceil_div(size, cores)} or more"
                )

    def takes_a(self, layout: spec.TensorMemoryLayout, shards: ShardSpec) -> bool:
        return layout is BLOCK or (layout is HEIGHT and shards.grid.bounding_box().grid_size().x == 1)

    def need_of_b(self, problem: Problem, shards: ShardSpec) -> str | None:
        layout, in_l1 = problem.b_memory.memory_layout, problem.b_memory.buffer_type is BufferType.L1
        height, width = problem.b_tiles(shards)
        if self.transpose_mcast:
            return "transpose_mcast takes only an interleaved one"
        if layout is HEIGHT and not in_l1 and not self.fuse_batch and height % problem.depth == 0:
            return None  # whole matrices in each bank
        if layout is not WIDTH or shards.grid.bounding_box().grid_size().y > 1:
            return "a 2D config takes WIDTH shards on one row of cores or banks"
        if in_l1 and problem.a_memory.memory_layout is BLOCK:
            return "with BLOCK shards of input_tensor_a, a 2D config takes its shards only from DRAM"
        return _need_of_width(width, self.per_core[1]) if in_l1 else None


def _need_of_width(width: int, per_core_n: int) -> str | None:
    return None if width == per_core_n else f"its shards must be per_core_N, {per_core_n}, tiles wide, not {width}"


class Reuse(Blocking):
    """Each core multiplies matrices of A by their own matrices of B."""

    name, sharded_as, config_type = "reuse", HEIGHT, spec.MatmulMultiCoreReuseProgramConfig
    whole_matrices, short_tiles_with = True, FLOATS

    def output_bound(self, problem: Problem) -> CoreCoord | None:
        return problem.machine.grid

    def takes_a(self, layout: spec.TensorMemoryLayout, shards: ShardSpec) -> bool:
        return layout is not WIDTH

    def shard_order(self, problem: Problem) -> ShardOrientation:
        shards = problem.a_memory.shard_spec or problem.b_memory.shard_spec
        return ShardOrientation.COL_MAJOR if shards is None else shards.orientation

    def guesses(self, problem: Problem) -> list[str]:
        return problem.machine.chip.guesses(Topic.OTHER_MATMULS)

    def operand_tiles(self, problem: Problem) -> Pair:
        return 2 * self.in0_block_w * min(self.block[0], problem.rows), 2 * self.in0_block_w * self.block[1]

    def check_batches(self, problem: Problem) -> None:
        if problem.a_batch > problem.b_batch:
            raise Refusal(
                f"input_tensor_a has {problem.a_batch} matrices and input_tensor_b one, but "
                "MatmulMultiCoreReuseProgramConfig takes them in pairs; use a 1D or 2D config"
            )
        super().check_batches(problem)

    def check_shares(self, problem: Problem) -> None:
        p, (m, n), rows, all_rows = problem, self.per_core, problem.rows, self.rows(problem)
        if n != p.columns:
            raise Refusal(f"per_core_N is {n}, but each core takes exactly all of N; use per_core_N={p.columns}")
        if (rows % m and m % rows) or all_rows % m:
            fitting = [each for each in divisors(all_rows) if not (rows % each and each % rows)]
            raise Refusal(
                f"per_core_M is {m}, but there are {p.a_batch} matrices of {rows} rows of tiles; use one of {fitting}"
            )
        if p.b_batch > 1 and rows % self.subblock[0]:
            raise Refusal(
                f"out_subblock_h is {self.subblock[0]}, but a matrix has {rows} rows of tiles; use a divisor of that"
            )
        if p.out_memory.is_sharded():  # otherwise a core takes several shares in turn
            self.check_enough_cores(p, "M", all_rows)

    def need_of_b(self, problem: Problem, shards: ShardSpec) -> str | None:
        p, (height, width), a, b = problem, problem.b_tiles(shards), problem.a_memory, problem.b_memory
        if self.per_core[0] % p.rows:
            return f"then per_core_M must be a multiple of a matrix's {p.rows} rows of tiles"
        if b.memory_layout is WIDTH or width != p.columns or height % p.depth:
            return f"this config takes HEIGHT shards of whole matrices, which have {p.depth} x {p.columns} tiles"
        if a.shard_spec and b._with_shards(ShardSpec(shards.grid, a.shard_spec.shape, shards.orientation)) != a:
            return f"it must lie on the cores of input_tensor_a, {a}, and in their order"
        return None


class Plain(Blocking):
    """No config asks for this kernel. It deals the output's tiles out to the cores, and multiplies one at a time."""

    transposes_first = full_tiles_only = True

    def __str__(self) -> str:
        return "plain"

    def core_count(self, problem: Problem) -> int:
        return min(max(problem.a_batch, problem.b_batch) * problem.rows * problem.columns, self.grid.x * self.grid.y)

    def circular_buffers(self, problem: Problem) -> dict[str, int]:
        return {"A": 2 * problem.a_tile, "B": 2 * problem.b_tile, "output": 2 * problem.out_tile}

    def check(self, problem: Problem) -> None:
        self.check_batches(problem)
        for name, memory in (("input_tensor_b", problem.b_memory), ("memory_config", problem.out_memory)):
            if memory.is_sharded():
                raise Refusal(f"{name} is {memory}, but the plain kernel takes no shards; use interleaved memory")


_KINDS = Ring, Wide, Tall, TwoD, Reuse, DramSharded, ByBank
_NOT_IMPLEMENTED = "untilize_out", "stream_in1", "allowed_worker_cores"


def blocking_of(config: Any) -> Blocking:
    kinds = [kind for kind in _KINDS if isinstance(config, kind.config_type)]
    if not kinds:
        raise TypeError(f"program_config must be one of the Matmul...ProgramConfig classes, not {shown(config)}")
    given = {"fuse_batch": True, **vars(config)}
    kind = next(each for each in kinds if each.config_flags.items() <= given.items())
    own = {each.name for each in fields(kind)}
    for name in _NOT_IMPLEMENTED:
        if given.get(name) and name not in own:
            raise NotImplementedError(f"program_config.{name} is not implemented; leave it at its default")
    if (hop_cores := given.get("hop_cores")) is not None and not hop_cores.empty() and "hop_cores" not in own:
        raise Refusal(f"program_config.hop_cores is {hop_cores}, but they serve only gather_in0; leave them out")
    m, n = config.per_core_M, config.per_core_N
    height, width, activation = given.get("out_block_h"), given.get("out_block_w"), given.get("fused_activation")
    return kind(
        grid=given.get("compute_with_storage_grid_size", CoreCoord(0, 0)),
        per_core=(m, n),
        block=(m if height is None else height, n if width is None else width),
        subblock=(given.get("out_subblock_h", 1), given.get("out_subblock_w", 1)),
        activation=activation and activation_of("program_config.fused_activation", activation),
        **{name: given[name] for name in own if given.get(name) is not None},
    )


def config_of(blocking: Blocking) -> spec.ProgramConfig | None:
    """The config that asks for this blocking, without its activation. The plain kernel has none."""
    if blocking.config_type is None:
        return None
    known = {**vars(blocking), **blocking.config_flags, "compute_with_storage_grid_size": blocking.grid}
    known["per_core_M"], known["per_core_N"] = blocking.per_core
    known["out_block_h"], known["out_block_w"] = blocking.block
    known["out_subblock_h"], known["out_subblock_w"] = blocking.subblock
    return blocking.config_type(**{f.name: known[f.name] for f in fields(blocking.config_type) if f.name in known})
