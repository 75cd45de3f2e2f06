"""The rules for sharded operands and outputs that the kinds of config share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH
from meshtwin.spec import BufferType, MemoryConfig, Refusal, ShardSpec

if TYPE_CHECKING:
    from meshtwin.ops.matmul.rules.blocking import Blocking

_MOVE = "move it with to_memory_config"


def check_shards(problem: Problem, blocking: Blocking) -> None:
    if problem.a_memory.shard_spec is not None:
        _check_a(problem, blocking, problem.a_memory.shard_spec)
    if problem.b_memory.shard_spec is not None and (need := blocking.need_of_b(problem, problem.b_memory.shard_spec)):
        raise Refusal(f"input_tensor_b is {problem.b_memory}, but {need}; {_MOVE}, or change the program_config")
    if problem.out_memory.is_sharded():
        _check_output(problem, blocking)


def _check_a(problem: Problem, blocking: Blocking, shards: ShardSpec) -> None:
    layout, wanted, k = problem.a_memory.memory_layout, blocking.sharded_as, blocking.in0_block_w
    what = f"input_tensor_a is {problem.a_memory}"
    if not blocking.takes_a(layout, shards):
        raise Refusal(f"{what}, but this kind of config takes {wanted.name}; {_MOVE}")
    if not blocking.fuse_batch:
        raise Refusal(f"{what}, and a sharded input needs fuse_batch=True")
    height, width = problem.a_tiles(shards)
    if height != blocking.per_core[0]:
        raise Refusal(f"{what}, so per_core_M must be {height}, its shards' height, not {blocking.per_core[0]}")
    if (layout is HEIGHT or blocking.whole_matrices) and not blocking.cuts_height_shards and k != problem.depth:
        raise Refusal(f"{what}, so this kind of config needs all of K as in0_block_w, {problem.depth}, not {k}")
    if need := blocking.need_of_block_w(width):
        raise Refusal(f"{what}, so in0_block_w {need}")
    if shards.orientation is not blocking.shard_order(problem):
        raise Refusal(f"{what}, but this config needs {blocking.order.name}: COL_MAJOR goes with transpose_mcast")
    if problem.out_memory.is_sharded() and problem.out_memory.memory_layout is not layout:
        raise Refusal(f"{what}, so memory_config must be {layout.name} or interleaved, not {problem.out_memory}")


def _check_output(problem: Problem, blocking: Blocking) -> None:
    memory, wanted = problem.out_memory, blocking.sharded_as
    what = f"memory_config is {memory}"
    if memory.buffer_type is not BufferType.L1:
        raise Refusal(f"{what}, but a matmul shards its output only in L1; use L1, or interleaved memory")
    follows_a = blocking.whole_matrices and memory.memory_layout is problem.a_memory.memory_layout
    if memory.memory_layout is not wanted and not follows_a and not _is_line_of_blocks(memory, blocking):
        raise Refusal(f"{what}, but this kind of config makes {wanted.name} shards; use that, or interleaved memory")
    if (
        memory.shard_spec is not None
        and not memory.shard_spec.grid.empty()
        and (grid := blocking.output_bound(problem))
    ):
        end = memory.shard_spec.grid.bounding_box().end
        if end.x >= grid.x or end.y >= grid.y:
            raise Refusal(
                f"{what}, which reaches outside the matmul's {grid.x}x{grid.y} grid; "
                "leave out the shard spec, since the matmul chooses its own"
            )
    check_written_in_order(what, blocking)


def check_written_in_order(what: str, blocking: Blocking) -> None:
    """A sharded result is packed where it lies, so its tiles must come row by row. `what` says that it is sharded."""
    n = blocking.per_core[1]
    for name, (height, width) in (("out_subblock", blocking.subblock), ("out_block", blocking.block)):
        if height != 1 and width != n:
            raise Refusal(
                f"{what}, so {name}_h must be 1 or {name}_w must be per_core_N, {n}, not {height} and {width}"
            )


def _is_line_of_blocks(memory: MemoryConfig, blocking: Blocking) -> bool:
    if memory.memory_layout is not BLOCK or memory.shard_spec is None or memory.shard_spec.grid.empty():
        return False
    box = memory.shard_spec.grid.bounding_box().grid_size()
    return (box.y if blocking.sharded_as is WIDTH else box.x) == 1
