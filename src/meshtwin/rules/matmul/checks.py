"""Whether a blocking suits a problem, and the shards of its output."""

from __future__ import annotations

from meshtwin.rules.matmul.problem import Blocking, Problem
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    CoreRangeSet,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    num_cores_to_corerangeset,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import ceil_div, divisors

_SHARDED_AS = {"wide": WIDTH, "tall": HEIGHT, "2d": BLOCK, "reuse": HEIGHT}


def check_blocking(problem: Problem, blocking: Blocking) -> None:
    if blocking.family == "plain":
        if problem.out_memory.is_sharded():
            raise Refusal("the plain kernel cannot shard its output; use an interleaved memory_config")
        return
    _check_sizes(problem, blocking)
    _check_coverage(problem, blocking)
    if problem.a_memory.shard_spec is not None:
        _check_sharded_a(problem, blocking, problem.a_memory.shard_spec)
    if problem.out_memory.is_sharded():
        _check_sharded_output(problem, blocking)


def working_cores(problem: Problem, blocking: Blocking) -> CoreRangeSet:
    """The cores that each get a share of the output."""
    down, across = _shares(problem, blocking)
    if blocking.family == "2d":
        return rectangle(down, across) if blocking.transpose_mcast else rectangle(across, down)
    return num_cores_to_corerangeset(down * across, blocking.grid, row_wise=True)


def output_memory(problem: Problem, blocking: Blocking) -> MemoryConfig:
    """A sharded output has the shards that the blocking makes, whichever were asked for."""
    if problem.out_memory.interleaved:
        return problem.out_memory
    shape = [TILE_SIZE * size for size in blocking.per_core]
    return problem.out_memory.with_shard_spec(ShardSpec(working_cores(problem, blocking), shape, _order(blocking)))


def _order(blocking: Blocking) -> ShardOrientation:
    return ShardOrientation.COL_MAJOR if blocking.transpose_mcast else ShardOrientation.ROW_MAJOR


def _shares(problem: Problem, blocking: Blocking) -> tuple[int, int]:
    return ceil_div(blocking.rows(problem), blocking.per_core[0]), ceil_div(problem.columns, blocking.per_core[1])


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
            f"tiles{' with fp32_dest_acc_en' * problem.wide_register}; use a smaller subblock"
        )
    if blocking.fuse_batch and problem.b_batch > 1 and blocking.family != "reuse":
        raise Refusal(f"fuse_batch needs one matrix as input_tensor_b, not {problem.b_batch}; set fuse_batch=False")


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
    if blocking.family == "reuse" and (problem.rows % m and m % problem.rows):
        raise Refusal(f"per_core_M is {m}; make it a divisor or a multiple of a matrix's {problem.rows} rows of tiles")
    cores = grid.x * grid.y
    if down * across > cores and (blocking.family != "reuse" or problem.out_memory.is_sharded()):
        letter, size = ("N", columns) if blocking.family == "wide" else ("M", rows)
        raise Refusal(
            f"per_core_M x per_core_N is {m} x {n}, which makes {down * across} shares for the {cores} cores of the "
            f"{grid.x}x{grid.y} grid; use per_core_{letter}={ceil_div(size, cores)} or more"
        )


def _check_sharded_a(problem: Problem, blocking: Blocking, shards: ShardSpec) -> None:
    layout, wanted = problem.a_memory.memory_layout, _SHARDED_AS[blocking.family]
    what = f"input_tensor_a is {problem.a_memory}"
    one_column = blocking.family == "2d" and layout is HEIGHT and shards.grid.bounding_box().grid_size().x == 1
    if layout is not wanted and not one_column:
        raise Refusal(f"{what}, but this kind of config takes {wanted.name}; move it with to_memory_config")
    if not blocking.fuse_batch:
        raise Refusal(f"{what}, and a sharded input needs fuse_batch=True")
    height, width = (size // TILE_SIZE for size in shards.shape)
    if height != blocking.per_core[0]:
        raise Refusal(f"{what}, so per_core_M must be {height}, its shards' height, not {blocking.per_core[0]}")
    if width % blocking.in0_block_w:
        raise Refusal(
            f"{what}, so in0_block_w must divide {width}, its shards' width, and {blocking.in0_block_w} doesn't"
        )
    if shards.orientation is not _order(blocking):
        raise Refusal(f"{what}, but this config needs {_order(blocking).name}: COL_MAJOR goes with transpose_mcast")
    if problem.out_memory.is_sharded() and problem.out_memory.memory_layout is not layout:
        raise Refusal(f"{what}, so memory_config must be {layout.name} or interleaved, not {problem.out_memory}")


def _check_sharded_output(problem: Problem, blocking: Blocking) -> None:
    memory, wanted, (m, n) = problem.out_memory, _SHARDED_AS[blocking.family], blocking.per_core
    what = f"memory_config is {memory}"
    if memory.buffer_type is not BufferType.L1:
        raise Refusal(f"{what}, but a matmul shards its output only in L1; use L1, or interleaved memory")
    if memory.memory_layout is not wanted and not _is_line_of_blocks(memory, blocking):
        raise Refusal(f"{what}, but this kind of config makes {wanted.name} shards; use that, or interleaved memory")
    if blocking.family == "wide" and m != blocking.rows(problem):
        raise Refusal(f"{what}, so per_core_M must be all of M, {blocking.rows(problem)}, not {m}")
    if blocking.family == "tall" and n != problem.columns:
        raise Refusal(f"{what}, so per_core_N must be all of N, {problem.columns}, not {n}")
    for name, (height, width) in (("out_subblock", blocking.subblock), ("out_block", blocking.block)):
        if height != 1 and width != n:
            raise Refusal(
                f"{what}, so {name}_h must be 1 or {name}_w must be per_core_N, {n}, not {height} and {width}"
            )


def _is_line_of_blocks(memory: MemoryConfig, blocking: Blocking) -> bool:
    if memory.memory_layout is not BLOCK or memory.shard_spec is None or memory.shard_spec.grid.empty():
        return False
    box = memory.shard_spec.grid.bounding_box().grid_size()
    return (box.y if blocking.family == "wide" else box.x) == 1
