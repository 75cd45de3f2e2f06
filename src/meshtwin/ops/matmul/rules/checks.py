"""Whether a blocking suits a problem, and the shards of its output."""

from __future__ import annotations

from meshtwin.ops.matmul.rules.dram_sharded import _columns_by_bank, check_dram_sharded
from meshtwin.ops.matmul.rules.problem import Blocking, Problem
from meshtwin.ops.matmul.rules.shards import check_shards
from meshtwin.spec import CoreRangeSet, MemoryConfig, Refusal, ShardSpec, num_cores_to_corerangeset
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import ceil_div, divisors


def check_blocking(problem: Problem, blocking: Blocking) -> None:
    _check_batches(problem, blocking)
    if blocking.family == "plain":
        for name, memory in (("input_tensor_b", problem.b_memory), ("memory_config", problem.out_memory)):
            if memory.is_sharded():
                raise Refusal(f"{name} is {memory}, but the plain kernel takes no shards; use interleaved memory")
        return
    if blocking.family == "dram":
        check_dram_sharded(problem, blocking)
    _check_sizes(problem, blocking)
    if blocking.family != "dram":
        _check_coverage(problem, blocking)
    check_shards(problem, blocking)


def working_cores(problem: Problem, blocking: Blocking) -> CoreRangeSet:
    """The cores that each get a share of the output."""
    down, across = _shares(problem, blocking)
    if blocking.family == "2d":
        return rectangle(down, across) if blocking.transpose_mcast else rectangle(across, down)
    return num_cores_to_corerangeset(down * across, blocking.grid, row_wise=True)


def core_count(problem: Problem, blocking: Blocking) -> int:
    if blocking.family == "dram":
        return len(_columns_by_bank(problem, problem.b_memory)[1])
    down, across = _shares(problem, blocking)
    batch = max(problem.a_batch, problem.b_batch) if blocking.family == "plain" else 1
    return min(batch * down * across, blocking.grid.x * blocking.grid.y)


def output_memory(problem: Problem, blocking: Blocking) -> MemoryConfig:
    """A sharded output has the shards that the blocking makes, whichever were asked for."""
    if problem.out_memory.interleaved:
        return problem.out_memory
    shape = [size * step for size, step in zip(blocking.per_core, problem.tile.tile_shape, strict=True)]
    return problem.out_memory.with_shard_spec(ShardSpec(working_cores(problem, blocking), shape, blocking.order))


def _shares(problem: Problem, blocking: Blocking) -> tuple[int, int]:
    return ceil_div(blocking.rows(problem), blocking.per_core[0]), ceil_div(problem.columns, blocking.per_core[1])


def _check_batches(problem: Problem, blocking: Blocking) -> None:
    p, family = problem, blocking.family
    if family == "dram" and p.b_batch > 1:
        raise Refusal(f"the DRAM-sharded config needs one matrix as input_tensor_b, not {p.b_batch}; use a 2D config")
    if blocking.fuse_batch and p.b_batch > 1 and family != "reuse":
        raise Refusal(f"fuse_batch needs one matrix as input_tensor_b, not {p.b_batch}; set fuse_batch=False")
    if family == "reuse" and p.a_batch > p.b_batch:
        raise Refusal(
            f"input_tensor_a has {p.a_batch} matrices and input_tensor_b one, but MatmulMultiCoreReuseProgramConfig "
            "takes them in pairs; use a 1D or 2D config"
        )
    interleaved = p.a_memory.interleaved and p.b_memory.interleaved
    if p.a_batch < p.b_batch and not (family == "tall" and interleaved and blocking.activation is None):
        raise Refusal(
            f"input_tensor_a has one matrix and input_tensor_b {p.b_batch}, which needs interleaved operands and a 1D "
            "config without mcast_in0, fuse_batch or fused_activation; use that, or repeat input_tensor_a"
        )


def _check_sizes(problem: Problem, blocking: Blocking) -> None:
    k, grid, device = blocking.in0_block_w, blocking.grid, problem.machine.grid
    if not (0 < grid.x <= device.x and 0 < grid.y <= device.y):
        raise Refusal(
            f"compute_with_storage_grid_size is {grid.x}x{grid.y}; "
            f"on a {problem.machine.name} it must be from 1x1 to {device.x}x{device.y}"
        )
    if not k or problem.depth % k:
        raise Refusal(f"in0_block_w is {k}, but K has {problem.depth} tiles; use one of {divisors(problem.depth)}")
    sizes = blocking.per_core, blocking.block, blocking.subblock
    for letter, side, share, block, subblock in zip("MN", "hw", *sizes, strict=True):
        if not share:
            raise Refusal(f"per_core_{letter} is 0; give each core at least one tile")
        if not block or share % block:
            raise Refusal(
                f"out_block_{side} is {block}, but per_core_{letter} is {share}; use one of {divisors(share)}"
            )
        if not subblock or block % subblock:
            fitting = [each for each in divisors(block) if each <= problem.register_tiles]
            raise Refusal(f"out_subblock_{side} is {subblock}, but out_block_{side} is {block}; use one of {fitting}")
    height, width = blocking.subblock
    if height * width > problem.register_tiles:
        raise Refusal(
            f"out_subblock_h x out_subblock_w is {height} x {width}, but the register holds {problem.register_tiles} "
            f"tiles{' with fp32_dest_acc_en' * problem.fp32_dest}; use a smaller subblock"
        )


def _check_coverage(problem: Problem, blocking: Blocking) -> None:
    (m, n), rows, columns, grid = blocking.per_core, blocking.rows(problem), problem.columns, blocking.grid
    down, across = _shares(problem, blocking)
    if blocking.family == "2d":
        room = (grid.x, grid.y) if blocking.transpose_mcast else (grid.y, grid.x)
        for letter, size, share, needed, cores in zip("MN", (rows, columns), (m, n), (down, across), room, strict=True):
            if needed > cores:
                raise Refusal(
                    f"per_core_{letter} is {share}, so {letter}'s {size} tiles need {needed} cores along a side of the "
                    f"{grid.x}x{grid.y} grid that has {cores}; use per_core_{letter}={ceil_div(size, cores)} or more"
                )
        return
    if blocking.family == "wide" and down > 1:
        raise Refusal(f"per_core_M is {m}, but with mcast_in0 each core takes all of M; use per_core_M={rows}")
    if blocking.family != "wide" and across > 1:
        raise Refusal(f"per_core_N is {n}, but without mcast_in0 each core takes all of N; use per_core_N={columns}")
    if blocking.family == "reuse":
        _check_whole_matrices(problem, blocking)
    cores = grid.x * grid.y
    if down * across > cores and (blocking.family != "reuse" or problem.out_memory.is_sharded()):
        letter, size = ("N", columns) if blocking.family == "wide" else ("M", rows)
        raise Refusal(
            f"per_core_M x per_core_N is {m} x {n}, which makes {down * across} shares for the {cores} cores of the "
            f"{grid.x}x{grid.y} grid; use per_core_{letter}={ceil_div(size, cores)} or more"
        )


def _check_whole_matrices(problem: Problem, blocking: Blocking) -> None:
    (m, n), rows, all_rows = blocking.per_core, problem.rows, blocking.rows(problem)
    if (rows % m and m % rows) or all_rows % m:
        fitting = [each for each in divisors(all_rows) if not (rows % each and each % rows)]
        raise Refusal(
            f"per_core_M is {m}, but there are {problem.a_batch} matrices of {rows} rows of tiles; use one of {fitting}"
        )
    if n != problem.columns:
        raise Refusal(f"per_core_N is {n}, but each core takes exactly all of N; use per_core_N={problem.columns}")
    if problem.b_batch > 1 and rows % blocking.subblock[0]:
        raise Refusal(
            f"out_subblock_h is {blocking.subblock[0]}, but a matrix has {rows} rows of tiles; use a divisor of that"
        )
