"""The refusal of a matmul whose circular buffers do not fit at the bottom of each core's L1, with its remedy."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.defaults import blocks_by_size
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.rules.memory import room_for_buffers
from meshtwin.spec import Chip, Refusal
from meshtwin.spec.dtypes import divisors


def overflow(problem: Problem, blocking: Blocking, lowest_tensor: int) -> Refusal:
    """The refusal of buffers that do not fit below the lowest tensor in L1."""
    chip, sizes = problem.machine.chip, blocking.circular_buffers(problem)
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
    for k in reversed(divisors(blocking.in0_block_w)):
        for height, width in blocks_by_size(blocking.per_core) if blocking.multicasts else [blocking.block]:
            smaller = replace(blocking, in0_block_w=k, block=(height, width), subblock=(1, 1))
            if sum(smaller.circular_buffers(problem).values()) <= room:
                with suppress(Refusal):
                    smaller.check(problem)
                    rest = f", out_block_h={height}, out_block_w={width}, out_subblock_h=1, out_subblock_w=1"
                    return f"This would fit: in0_block_w={k}{rest * blocking.multicasts}."
    return "No blocking fits: deallocate L1 tensors, or keep them in DRAM."
