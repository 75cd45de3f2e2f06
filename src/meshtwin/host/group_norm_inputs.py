"""The functions that lay out a group_norm's masks, weights and grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.host.placement import ShardTensor2dMesh
from meshtwin.host.upload import from_torch, to_device
from meshtwin.ops.normalization.rules.groups import Sharing, dram_grid, virtual_columns, widest_span
from meshtwin.ops.sliding_window.rules.cores import Cores, common_divisor, sides
from meshtwin.ops.sliding_window.rules.window import positive
from meshtwin.rules.memory import BLOCK, HEIGHT
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    TILE_SIZE,
    CoreGrid,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    TensorMemoryLayout,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import ceil_div, tiles
from meshtwin.spec.value import flag, instance, integer


def _check_groups(channels: int, groups: int, multiple: int = 1) -> None:
    positive(num_channels=channels, num_groups=groups)
    if channels % groups or channels % multiple:
        raise Refusal(f"there are {channels} channels, which must be a multiple of {groups} groups and of {multiple}")


def _columns(channels: int, groups: int, cores: int, tile: tuple[int, int]) -> torch.Tensor:
    """Whether each column of a group's tiles is its own."""
    _check_groups(channels, groups)
    if groups % positive(num_cores_across_channel=cores)[0]:
        raise Refusal(f"num_cores_across_channel is {cores}, and must divide the {groups} groups")
    if tile != (TILE_SIZE, TILE_SIZE):
        raise NotImplementedError(f"masks are implemented only for tiles of 32x32, not {list(tile)}")
    size = channels // groups
    shape = TensorSpec((1, groups, TILE_SIZE, tiles(size) * TILE_SIZE), DataType.BFLOAT16, Layout.TILE).shape
    starts = torch.tensor(Sharing(groups, size, channels // cores, 1, None).offsets) % TILE_SIZE
    place = torch.arange(widest_span(channels, size) * TILE_SIZE) - starts[:, None, None]
    return ((place >= 0) & (place < size)).expand(*shape[:3], -1)


def create_group_norm_input_mask(
    num_channel: int,
    num_groups: int,
    num_cores_across_channel: int,
    data_type: DataType = DataType.BFLOAT16,
    tile_height: int = TILE_SIZE,
    tile_width: int = TILE_SIZE,
    rows_in_last_tile: int = 0,
) -> Tensor:
    """The `input_mask` of a group_norm, on the host: for each group, tiles with ones in its columns.

    With `rows_in_last_tile`, a second set follows that has only so many rows.
    """
    mask = _columns(num_channel, num_groups, num_cores_across_channel, (tile_height, tile_width))
    if rows := integer("rows_in_last_tile", rows_in_last_tile, high=TILE_SIZE - 1):
        mask = torch.cat([mask, mask & (torch.arange(TILE_SIZE) < rows)[:, None]], 1)
    return from_torch(mask.float(), data_type, layout=Layout.TILE)


def create_group_norm_input_negative_mask(
    num_channel: int,
    num_groups: int,
    num_cores_across_channel: int,
    data_type: DataType = DataType.BFLOAT16,
    tile_height: int = TILE_SIZE,
    tile_width: int = TILE_SIZE,
) -> Tensor:
    """The `negative_mask` of a group_norm, on the host: ones where the `input_mask` has zeros."""
    mask = _columns(num_channel, num_groups, num_cores_across_channel, (tile_height, tile_width))
    return from_torch((~mask).float(), data_type, layout=Layout.TILE)


def create_group_norm_weight_bias_rm(input_tensor: torch.Tensor, num_channels: int, num_cores_x: int) -> torch.Tensor:
    """A group_norm's weight or bias in rows of 32, where each of `num_cores_x` cores starts a new row."""
    channels, cores = positive(num_channels=num_channels, num_cores_x=num_cores_x)
    if channels % cores or instance("input_tensor", input_tensor, torch.Tensor).numel() < channels:
        raise Refusal(f"expected {channels} values in equal parts for {cores} cores, and got {input_tensor.numel()}")
    parts = input_tensor.flatten()[:channels].reshape(cores, -1)
    return F.pad(parts, (0, -parts.shape[1] % TILE_SIZE)).reshape(1, 1, -1, TILE_SIZE)


def get_group_norm_cores_across_channel(
    memory_layout: TensorMemoryLayout, core_grid: CoreGrid, shard_orientation: ShardOrientation | None = None
) -> int:
    """How many cores of a grid share the channels. Blocks count as COL_MAJOR unless they are said to be ROW_MAJOR."""
    instance("core_grid", core_grid, CoreGrid)
    if memory_layout is BLOCK:
        return core_grid.x if shard_orientation is ShardOrientation.ROW_MAJOR else core_grid.y
    return 1 if memory_layout is HEIGHT else core_grid.num_cores


def determine_expected_group_norm_sharded_config_and_grid_size(
    *,
    device: MeshDevice,
    num_channels: int,
    num_groups: int,
    input_nhw: int,
    is_height_sharded: bool,
    is_row_major: bool = False,
) -> tuple[MemoryConfig, CoreGrid]:
    """Shards of whole tiles of pixels and whole groups, on as many cores as divide them, and those cores.

    As in TTNN, blocks that are not `is_row_major` have their width first.
    """
    _check_groups(num_channels, num_groups, TILE_SIZE)
    turned, (pixels,) = not flag("is_row_major", is_row_major), positive(input_nhw=input_nhw)
    most_down, most_across = sides(open_mesh("device", device).machine.grid, turned)
    if flag("is_height_sharded", is_height_sharded):
        down = common_divisor(most_down * most_across, tiles(pixels))
        grid = CoreGrid(x=min(down, most_down), y=ceil_div(down, most_down))
        return Cores(HEIGHT, rectangle(grid.x, grid.y)).holding(tiles(pixels) // down * TILE_SIZE, num_channels), grid
    down = common_divisor(most_down, tiles(pixels))
    across = common_divisor(min(most_across, num_channels // TILE_SIZE), num_channels // 8, num_groups)
    cores = Cores.counted(BLOCK, down, across, device.machine.grid, turned)
    shard, box = (tiles(pixels) // down * TILE_SIZE, num_channels // across), cores.grid.bounding_box().grid_size()
    return cores.holding(*(shard[::-1] if turned else shard)), CoreGrid(x=box.x, y=box.y)


def determine_expected_group_norm_dram_grid_size(
    *, device: MeshDevice, num_channels: int, num_groups: int, input_nhw: int, num_batches: int = 1
) -> CoreGrid:
    """The `core_grid` that a group_norm takes by default for an input in DRAM."""
    _check_groups(num_channels, num_groups, TILE_SIZE)
    pixels, batch = positive(input_nhw=input_nhw, num_batches=num_batches)
    return dram_grid(open_mesh("device", device).core_grid, num_channels, num_groups, tiles(pixels), batch)


def dram_group_norm_virtual_columns(core_grid: CoreGrid, num_channels: int, num_groups: int) -> int:
    """How many cores share the channels of an input in DRAM."""
    _check_groups(num_channels, num_groups, TILE_SIZE)
    return virtual_columns(instance("core_grid", core_grid, CoreGrid).x, num_groups, num_channels)


def dram_group_norm_params_from_torch(
    torch_params: torch.Tensor | Sequence[torch.Tensor],
    channels_per_device: int,
    groups_per_device: int,
    device: MeshDevice,
    mesh_axis: int | None = None,
    core_grid: CoreGrid | None = None,
    return_mask: bool = True,
    dtype: DataType = DataType.BFLOAT16,
) -> Any:
    """A weight, or a list of such, on the mesh for a group_norm in DRAM; with `return_mask`, a pair of that and a mask.

    With `mesh_axis`, the devices along it each get their own channels.
    """
    mesh, channels = open_mesh("device", device), channels_per_device
    cores = dram_group_norm_virtual_columns(core_grid or mesh.core_grid, channels, groups_per_device)
    count = 1 if mesh_axis is None else mesh.shape[integer("mesh_axis", mesh_axis, high=1)]
    mapper = ShardTensor2dMesh(mesh, tuple(mesh.shape), [0 if axis == mesh_axis else None for axis in (0, 1)])

    def upload(values: torch.Tensor) -> Tensor:
        if instance("each of torch_params", values, torch.Tensor).numel() != count * channels:
            raise Refusal(f"a parameter has {values.numel()} values; expected {channels} for each of {count} devices")
        return from_torch(values.reshape(count, 1, -1, TILE_SIZE), dtype, device=mesh, mesh_mapper=mapper)

    parameters = upload(torch_params) if isinstance(torch_params, torch.Tensor) else list(map(upload, torch_params))
    if not flag("return_mask", return_mask):
        return parameters
    return parameters, to_device(create_group_norm_input_mask(channels, groups_per_device, cores, dtype), mesh)


def find_max_tile_span(W: int, group_size: int, tile_width: int) -> int:
    """The most tiles that any group touches, when groups of `group_size` lie side by side across `W` channels."""
    positive(group_size=group_size, tile_width=tile_width)
    starts = range(0, integer("W", W), group_size)
    return max((ceil_div(start % tile_width + group_size, tile_width) for start in starts), default=0)
