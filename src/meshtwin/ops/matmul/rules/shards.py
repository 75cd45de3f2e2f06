"""Which sharded operands and outputs each kernel takes."""

from __future__ import annotations

from meshtwin.ops.matmul.rules.problem import Blocking, Problem
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import BufferType, MemoryConfig, Refusal, ShardSpec

_SHARDED_AS = {"wide": WIDTH, "tall": HEIGHT, "2d": BLOCK, "reuse": HEIGHT, "dram": WIDTH}
_MOVE = "move it with to_memory_config"


def check_shards(problem: Problem, blocking: Blocking) -> None:
    if problem.a_memory.shard_spec is not None:
        _check_a(problem, blocking, problem.a_memory.shard_spec)
    if problem.b_memory.shard_spec is not None and (need := _need_of_b(problem, blocking, problem.b_memory.shard_spec)):
        raise Refusal(f"input_tensor_b is {problem.b_memory}, but {need}; {_MOVE}, or change the program_config")
    if problem.out_memory.is_sharded():
        _check_output(problem, blocking)


def _check_a(problem: Problem, blocking: Blocking, shards: ShardSpec) -> None:
    layout, wanted, k = problem.a_memory.memory_layout, _SHARDED_AS[blocking.family], blocking.in0_block_w
    what = f"input_tensor_a is {problem.a_memory}"
    one_column = blocking.family == "2d" and layout is HEIGHT and shards.grid.bounding_box().grid_size().x == 1
    if layout is not wanted and not one_column:
        raise Refusal(f"{what}, but this kind of config takes {wanted.name}; {_MOVE}")
    if not blocking.fuse_batch:
        raise Refusal(f"{what}, and a sharded input needs fuse_batch=True")
    height, width = problem.a_tiles(shards)
    if height != blocking.per_core[0]:
        raise Refusal(f"{what}, so per_core_M must be {height}, its shards' height, not {blocking.per_core[0]}")
    if (one_column or blocking.family == "reuse") and k != problem.depth:
        raise Refusal(f"{what}, so this kind of config needs all of K as in0_block_w, {problem.depth}, not {k}")
    if blocking.family == "dram" and width % k and k % width:
        raise Refusal(f"{what}, so in0_block_w must divide {width}, its shards' width, or be a multiple; {k} is not")
    if blocking.family != "dram" and width % k:
        raise Refusal(f"{what}, so in0_block_w must divide {width}, its shards' width, and {k} doesn't")
    if shards.orientation is not blocking.order:
        raise Refusal(f"{what}, but this config needs {blocking.order.name}: COL_MAJOR goes with transpose_mcast")
    if problem.out_memory.is_sharded() and problem.out_memory.memory_layout is not layout:
        raise Refusal(f"{what}, so memory_config must be {layout.name} or interleaved, not {problem.out_memory}")


def _need_of_b(problem: Problem, blocking: Blocking, shards: ShardSpec) -> str | None:
    """What the kernel needs of a sharded B, and does not find."""
    family, layout, in_l1 = blocking.family, problem.b_memory.memory_layout, _in_l1(problem.b_memory)
    height, width = problem.b_tiles(shards)
    if family == "dram":
        return None
    if family == "tall":
        return "without mcast_in0, a 1D config takes only an interleaved one"
    if family == "reuse":
        return _reuse_need_of_b(problem, blocking, shards)
    if family == "wide" and (layout is not WIDTH or not in_l1):
        return "a 1D config takes only WIDTH shards in L1"
    if family == "2d":
        if blocking.transpose_mcast:
            return "transpose_mcast takes only an interleaved one"
        if layout is HEIGHT and not in_l1 and not blocking.fuse_batch and height % problem.depth == 0:
            return None  # whole matrices in each bank
        if layout is not WIDTH or shards.grid.bounding_box().grid_size().y > 1:
            return "a 2D config takes WIDTH shards on one row of cores or banks"
        if in_l1 and problem.a_memory.memory_layout is BLOCK:
            return "with BLOCK shards of input_tensor_a, a 2D config takes its shards only from DRAM"
    if in_l1 and width != blocking.per_core[1]:
        return f"its shards must be per_core_N, {blocking.per_core[1]}, tiles wide, not {width}"
    return None


def _reuse_need_of_b(problem: Problem, blocking: Blocking, shards: ShardSpec) -> str | None:
    (height, width), a, b = problem.b_tiles(shards), problem.a_memory, problem.b_memory
    if blocking.per_core[0] % problem.rows:
        return f"then per_core_M must be a multiple of a matrix's {problem.rows} rows of tiles"
    if b.memory_layout is WIDTH or width != problem.columns or height % problem.depth:
        return (
            f"this config takes HEIGHT shards of whole matrices, which have {problem.depth} x {problem.columns} tiles"
        )
    if (
        a.shard_spec is not None
        and b.with_shard_spec(ShardSpec(shards.grid, a.shard_spec.shape, shards.orientation)) != a
    ):
        return f"it must lie on the cores of input_tensor_a, {a}, and in their order"
    return None


def _check_output(problem: Problem, blocking: Blocking) -> None:
    memory, wanted, (m, n) = problem.out_memory, _SHARDED_AS[blocking.family], blocking.per_core
    what = f"memory_config is {memory}"
    if not _in_l1(memory):
        raise Refusal(f"{what}, but a matmul shards its output only in L1; use L1, or interleaved memory")
    if memory.memory_layout is not wanted and not _is_line_of_blocks(memory, blocking):
        raise Refusal(f"{what}, but this kind of config makes {wanted.name} shards; use that, or interleaved memory")
    if memory.shard_spec is not None and not memory.shard_spec.grid.empty() and blocking.family != "dram":
        end = memory.shard_spec.grid.bounding_box().end
        grid = problem.machine.grid if blocking.family == "reuse" else blocking.grid
        if end.x >= grid.x or end.y >= grid.y:
            raise Refusal(
                f"{what}, which reaches outside the matmul's {grid.x}x{grid.y} grid; "
                "leave out the shard spec, since the matmul chooses its own"
            )
    if blocking.family == "wide" and m != blocking.rows(problem):
        raise Refusal(f"{what}, so per_core_M must be all of M, {blocking.rows(problem)}, not {m}")
    if blocking.family == "tall" and n != problem.columns:
        raise Refusal(f"{what}, so per_core_N must be all of N, {problem.columns}, not {n}")
    for name, (height, width) in (("out_subblock", blocking.subblock), ("out_block", blocking.block)):
        if height != 1 and width != n:
            raise Refusal(
                f"{what}, so {name}_h must be 1 or {name}_w must be per_core_N, {n}, not {height} and {width}"
            )


def _in_l1(memory: MemoryConfig) -> bool:
    return memory.buffer_type is BufferType.L1


def _is_line_of_blocks(memory: MemoryConfig, blocking: Blocking) -> bool:
    if memory.memory_layout is not BLOCK or memory.shard_spec is None or memory.shard_spec.grid.empty():
        return False
    box = memory.shard_spec.grid.bounding_box().grid_size()
    return (box.y if blocking.family == "wide" else box.x) == 1
