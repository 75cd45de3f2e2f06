"""How a product is shared out on a GPU. No choice here changes a bit of the result, and none has been timed."""

from __future__ import annotations

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from meshtwin.backends.cuda.matmul import Patch
from meshtwin.backends.formats import PANEL
from meshtwin.backends.protocol import MatmulPlan

INTERPRETED_BLOCK = 2**18  # values; the interpreter's time goes by the program, so it gets few large ones
# Up to so many rows are taken one by one. A tile of 16 costs the tensor cores a little more than three single rows.
FEW_ROWS = 3


class Share(NamedTuple):
    row_tiles: int  # of 16 rows, for each task
    team: int  # the warps of each task


def tensor_core_share(panels: int, rows: int, independent_blocks: int, processors: int) -> Share:
    """`panels` counts those of every matrix and job. Two tiles of rows halve the work of decoding W."""
    warps = 12 * processors  # that the GPU holds at a time
    most = _team(warps, independent_blocks, (4, 8))
    row_tiles = 2 if rows > 16 and 2 * panels * cdiv(rows, 32) * most > warps else 1
    return Share(row_tiles, _team(warps // (panels * cdiv(rows, 16 * row_tiles)), independent_blocks, (4, 8)))


def fragment_team(rows: int, k: int, processors: int) -> int:
    """The warps that prepare each row of A."""
    return 16 if k >= 2048 and rows <= 4 * processors else 4


def one_row_team(tasks: int, independent_blocks: int, processors: int) -> int:
    return _team(16 * processors // tasks, independent_blocks, (4, 12))


def _team(warps_per_task: int, independent_blocks: int, sizes: tuple[int, ...]) -> int:
    """The largest that has a block for each member, and of which at least half would otherwise be idle."""
    return max((size for size in sizes if size <= min(2 * warps_per_task, independent_blocks)), default=1)


def triton_patch(jobs: int, rows: int, panels: int, plan: MatmulPlan, interpreted: bool) -> Patch:
    if interpreted:
        height, across = min(max(next_power_of_2(rows), 16), 128), min(next_power_of_2(panels), 32)
        return Patch(min(next_power_of_2(jobs), INTERPRETED_BLOCK // (height * across * PANEL)), height, across, 1)
    if plan.fast:
        return Patch(1, min(max(next_power_of_2(rows), 16), 64), 2, 4)
    # As many rows for each thread as do not spill, so that each weight is decoded as few times as may be.
    # At HiFi2 on sm_90, 16 rows save 8% of the instructions but spill; 4 rows of two columns cost 20% more.
    each = 4 if plan.fp32_dest or plan.fidelity_phases > 2 else 8
    height = min(next_power_of_2(rows), 4 * each)
    return Patch(1, height, 1, cdiv(height, each))


def finishing_patch(rows: int) -> Patch:
    """A value for each thread. That is quick to compile, and a stray row takes few others with it."""
    height = 1 if rows <= FEW_ROWS else 4
    return Patch(1, height, 1, height)
