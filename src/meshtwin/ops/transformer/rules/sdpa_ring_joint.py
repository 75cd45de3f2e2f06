"""Joint attention whose first sequence is split over a line of devices, as one prefill on each."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.ops.transformer.rules.sdpa_common import DTYPES
from meshtwin.rules.operands import Named, check_tiles
from meshtwin.spec import TILE_SIZE, BufferType, CoreCoord, Layout, Machine, Refusal, SDPAProgramConfig, TensorSpec
from meshtwin.spec.cores import core_coord


def as_one(
    own: Sequence[Named], joint: Sequence[Named], buffers: Sequence[Named], devices: int, logical_n: int
) -> tuple[TensorSpec, TensorSpec]:
    """The queries that a device has, and the keys that they see."""
    q = own[0]
    check_tiles(q, "B, H, S, D", DTYPES)
    users, heads, rows, width = q.shape
    if len(joint) not in (0, 3):
        raise Refusal(f"of the joint tensors there is only {' and '.join(x.name for x in joint)}; give all 3, or none")
    more = _rows(joint[0]) if joint else 0
    if not more and len(own[1].shape) == 4 and 0 < own[1].shape[1] < heads:
        raise NotImplementedError(f"{own[1].name} with fewer heads than {q.name} is not implemented; repeat them")
    wanted = [*((x, rows) for x in own), *((x, more) for x in joint)]
    for x, height in (*wanted, *((x, max(_rows(x), rows * devices)) for x in buffers)):
        if (x.shape, x.dtype, x.layout) != ((users, heads, height, width), q.dtype, Layout.TILE):
            raise Refusal(f"{x.name} is {x.spec}; give tiles of {q.dtype}, as {[users, heads, height, width]}")
    for x in (q, *joint, *buffers):
        if x.memory_config.buffer_type is not BufferType.DRAM:
            raise Refusal(f"{x.name} is in {x.memory_config}; move it to DRAM")
    if rows % TILE_SIZE:
        raise Refusal(f"{q.name} has {rows} rows on each device; pad them to a multiple of {TILE_SIZE}")
    if not 0 < logical_n <= rows * devices:
        raise Refusal(f"logical_n is {logical_n}; give the length before padding, from 1 to {rows * devices}")
    queries, keys = (q.spec.replace(shape=[users, heads, first + more, width]) for first in (rows, logical_n))
    return queries, keys


def _rows(x: Named) -> int:
    return (*x.shape, 0, 0, 0)[2]


def check_cores(config: SDPAProgramConfig, offset: CoreCoord, by_column: bool, machine: Machine) -> None:
    """The gather's workers lie below attention's, or beside them."""
    grid, device = core_coord("compute_with_storage_grid_size", config.compute_with_storage_grid_size), machine.grid
    if grid.x > device.x or grid.y > device.y:
        raise Refusal(f"compute_with_storage_grid_size is {grid.x}x{grid.y}; use at most {device.x}x{device.y}")
    if (offset.x < grid.x) if by_column else (offset.y < grid.y):
        raise Refusal(
            f"ccl_core_grid_offset is ({offset.x}, {offset.y}), among attention's {grid.x}x{grid.y} cores; "
            f"use {(grid.x, 0) if by_column else (0, grid.y)}"
        )
