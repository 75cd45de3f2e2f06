"""The circular buffers that a matmul keeps at the bottom of each core's L1."""

from __future__ import annotations

from meshtwin.ops.matmul.rules.defaults import blocks_by_size
from meshtwin.ops.matmul.rules.dram_sharded import dram_sharded_buffers
from meshtwin.ops.matmul.rules.problem import Blocking, Problem
from meshtwin.rules.memory import HEIGHT, room_for_buffers
from meshtwin.spec import BufferType, Chip, Refusal
from meshtwin.spec.dtypes import divisors


def circular_buffers(problem: Problem, blocking: Blocking) -> dict[str, int]:
    """Bytes per core, by what they hold. A shard in L1 serves as the buffer, where a core needs only its own."""
    p, (height, width) = problem, blocking.block
    if blocking.family == "plain":
        return {"A": 2 * p.a_tile, "B": 2 * p.b_tile, "output": 2 * p.out_tile}
    if blocking.family == "dram":
        return dram_sharded_buffers(p, blocking)
    a_tiles, b_tiles = _operand_tiles(p, blocking)
    partial = p.partial_tile(blocking)
    sharded = p.out_memory.is_sharded()
    in_the_output = partial == p.out_tile and not (sharded and blocking.block != blocking.per_core)
    return {
        "A": 0 if _reads_a_in_place(p, blocking) else a_tiles * p.a_tile,
        "transposed A": a_tiles * p.a_tile * p.transpose_a,
        "B": 0 if p.b_memory.is_sharded() and p.b_memory.buffer_type is BufferType.L1 else b_tiles * p.b_tile,
        "output": 0 if sharded else height * width * p.out_tile,
        "partial sums": 0 if in_the_output else height * width * partial,
        "bias": (p.rows if blocking.family == "reuse" else 1) * width * p.bias_tile,
    }


def _operand_tiles(problem: Problem, blocking: Blocking) -> tuple[int, int]:
    """Of A and of B."""
    p, k, (height, width), family = problem, blocking.in0_block_w, blocking.block, blocking.family
    several_blocks = p.depth > k
    batched = max(p.a_batch, p.b_batch) > 1 and not blocking.fuse_batch
    a = (2 if several_blocks or batched else 1) * k * height
    b = (2 if several_blocks or (batched and family == "2d") else 1) * k * width
    if family == "reuse":
        a, b = 2 * k * min(height, p.rows), 2 * k * width
    return height * p.depth if p.a_memory.memory_layout is HEIGHT else a, b


def _reads_a_in_place(problem: Problem, blocking: Blocking) -> bool:
    cuts_blocks_out = blocking.family == "tall" and problem.depth > blocking.in0_block_w
    return problem.a_memory.memory_layout is HEIGHT and not cuts_blocks_out


def overflow(problem: Problem, blocking: Blocking, lowest_tensor: int) -> Refusal:
    """The refusal of buffers that do not fit below the lowest tensor in L1."""
    chip, sizes = problem.machine.chip, circular_buffers(problem, blocking)
    remedy = _remedy(problem, blocking, lowest_tensor - chip.l1_reserved)
    return Refusal(f"{shortage(sizes, chip, lowest_tensor)}. The blocking is {blocking}. {remedy}")


def shortage(sizes: dict[str, int], chip: Chip, lowest_tensor: int) -> str:
    each = ", ".join(f"{name} {size:,}" for name, size in sizes.items() if size)
    return (
        f"the matmul's circular buffers need {sum(sizes.values()):,} bytes of L1 on each core ({each}), but "
        f"{room_for_buffers(chip, lowest_tensor)}"
    )


def _remedy(problem: Problem, blocking: Blocking, room: int) -> str:
    """Smaller blocks come before a smaller in0_block_w, which changes the bits."""
    sharded = problem.out_memory.is_sharded()
    blocks = [
        (h, w) for h, w in blocks_by_size(blocking.per_core) if not sharded or h == 1 or w == blocking.per_core[1]
    ]
    for k in reversed(divisors(blocking.in0_block_w)):
        for height, width in blocks:
            if sum(circular_buffers(problem, blocking._replace(in0_block_w=k, block=(height, width))).values()) <= room:
                rest = f", out_block_h={height}, out_block_w={width}, out_subblock_h=1, out_subblock_w=1"
                return f"This would fit: in0_block_w={k}{'' if blocking.family == 'dram' else rest}."
    return "No blocking fits: deallocate L1 tensors, or keep them in DRAM."
