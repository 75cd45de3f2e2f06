"""grid_sample. The cores that read the image place its points in ordinary float32."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder, call_of, configured
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.pool.resampling import CORNERS, interpolated, is_inside, pixels_at, write_points
from meshtwin.ops.sliding_window.rules.cores import Cores
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import ZERO, Stored, Value, select
from meshtwin.programs.words import chop, is_above, is_zero, negated, plus, times, to_float, to_integer
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.operands import PLAIN_FLOATS, check_not_empty
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardSpec,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import num_cores_to_corerangeset
from meshtwin.spec.dtypes import ceil_div


def point_size(mode: str, is_prepared: bool) -> int:
    """How many of the grid's values make a point."""
    return 6 if is_prepared and mode == "bilinear" else 2


def half_span(size: int, align_corners: bool) -> float:
    """How many pixels a step of 1 in the grid is."""
    return (size - align_corners) / 2


def check_modes(mode: str, padding_mode: str) -> None:
    if mode not in ("bilinear", "nearest"):
        raise Refusal(f"mode is {mode!r}; use 'bilinear' or 'nearest'")
    if padding_mode != "zeros":
        raise Refusal(f"padding_mode is {padding_mode!r}, but TTNN has only 'zeros'; clamp the grid instead")


def ideal_sample(
    input_tensor: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    use_precomputed_grid: bool = False,
    batch_output_channels: bool = False,
) -> torch.Tensor:
    x, points = input_tensor, grid.reshape(*grid.shape[:2], -1, point_size(mode, use_precomputed_grid))
    wide = torch.promote_types(x.dtype, torch.float32)
    if use_precomputed_grid:
        top, left = (points[..., :2].float().view(torch.int32) >> 16).unbind(-1)
        framed, images = F.pad(x.to(wide), (0, 0, 1, 1, 1, 1)), torch.arange(len(x), device=x.device).view(-1, 1, 1)
        pixels = [
            framed[images, (top + 1 + i).clamp(0, x.shape[1] + 1), (left + 1 + j).clamp(0, x.shape[2] + 1)]
            for i, j in CORNERS[: 1 if mode == "nearest" else 4]
        ]
        result = pixels[0] if mode == "nearest" else (torch.stack(pixels, -2) * points[..., 2:, None]).sum(-2)
    else:
        planes = x.permute(0, 3, 1, 2).to(wide)
        result = F.grid_sample(planes, points.to(wide), mode, padding_mode, align_corners).permute(0, 2, 3, 1)
    return (result.reshape(*grid.shape[:3], -1) if batch_output_channels else result).to(x.dtype)


_X = Like((2, 5, 7, 32), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
_GRID = Like((2, 3, 4, 4), -1.2, 1.2, DataType.FLOAT32, Layout.ROW_MAJOR)


@op(
    example(_X, _GRID),
    example(_X, _GRID, align_corners=True, batch_output_channels=True),
    ideal=ideal_sample,
    verified="resampling",
    error=0.01,
)
def grid_sample(
    input_tensor: Operand,
    grid: Operand,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    use_precomputed_grid: bool = False,
    batch_output_channels: bool = False,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Images of [N, H, W, C] in rows, read at the points of a grid. Outside them lie zeros.

    Args:
        grid: [N, H', W', 2 * K], with K points in each row. A point is (x, y), from -1 to 1 across the image.
        mode: "bilinear", or with a precomputed grid, "nearest".
        use_precomputed_grid: Whether the grid comes from `prepare_grid_sample_grid`.
        batch_output_channels: Whether the result is [N, H', W', K * C], and not [N, H', W' * K, C].
        memory_config: By default the grid's. The nearest mode and a sharded grid give shards by height.
    """
    x, size = input_tensor, point_size(mode, use_precomputed_grid)
    check_modes(mode, padding_mode)
    if mode == "nearest" and not use_precomputed_grid:
        raise Refusal("the nearest mode needs use_precomputed_grid; make the grid with prepare_grid_sample_grid")
    _check(x, grid, size, use_precomputed_grid)
    spec = _result(x, grid, grid.shape[3] // size, batch_output_channels, mode, memory_config or grid.memory_config)
    builder = Builder.of([x, grid], spec)
    t = configured(Kernel(x.mesh_spec.machine.chip), compute_kernel_config)
    image, points = builder.inputs[0], builder.inputs[1].reshape((x.shape[0], math.prod(grid.shape[1:]) // size, size))
    fields = [points.view(points.shape[:2], lambda i, at=at: (*i, ZERO.plus(at))) for at in range(size)]  # type: ignore[misc]
    if use_precomputed_grid:
        (top, left), weights = (((each >> 16) ^ 0x8000) - 0x8000 for each in fields[:2]), fields[2:]
    else:
        (top, down), (left, across) = (_between(fields[1 - dim], x.shape[1 + dim], align_corners) for dim in (0, 1))
        weights = [chop(times(down[i], across[j]), 8) for i, j in CORNERS]
    sampled = pixels_at(image, top, left) if mode == "nearest" else _bilinear(builder, t, image, top, left, weights)
    write_points(builder, sampled)
    return call_of("grid_sample", [x, grid], [spec], builder.launches, t=t)


def _bilinear(builder: Builder, t: Kernel, image: Stored, top: Value, left: Value, weights: list[Value]) -> Value:
    inside = [is_inside(image, top + i, left + j) for i, j in CORNERS]
    return interpolated(builder, t, image, top, left, [a & b for a, b in zip(weights, inside, strict=True)])


def _floor(x: Value) -> Value:
    whole = to_integer(x)
    return select(is_zero(x), 0, whole + is_above(to_float(whole), x))


def _between(coordinate: Value, size: int, align_corners: bool) -> tuple[Value, tuple[Value, Value]]:
    """Along one side: the pixel before a point, and the weights of that pixel and of the next."""
    place = plus(times(coordinate, half_span(size, align_corners)), (size - 1) / 2)
    fraction = plus(place, negated(to_float(pixel := _floor(place))))
    return pixel, (plus(1.0, negated(fraction)), fraction)


def _check(x: Operand, grid: Operand, size: int, is_prepared: bool) -> None:
    check_dtype("grid_sample", x.spec, PLAIN_FLOATS)
    check_dtype("grid_sample", grid.spec, PLAIN_FLOATS[: 2 - is_prepared], "grid")
    for name, each in (("input_tensor", x), ("grid", grid)):
        check_not_empty(name, each.shape)
        if len(each.shape) != 4 or each.layout is not Layout.ROW_MAJOR:
            raise Refusal(f"{name} is {each.spec}; give 4 dims in ROW_MAJOR_LAYOUT")
        _check_memory(name, each.memory_config)
    if grid.shape[0] != x.shape[0] or grid.shape[3] % size:
        raise Refusal(f"grid is {list(grid.shape)}; give [{x.shape[0]}, H, W, a multiple of {size}]")
    if x.spec.padded_shape[3] % TILE_SIZE:
        raise Refusal(f"input_tensor has {x.shape[3]} channels; pad them to a multiple of {TILE_SIZE}")


def _check_memory(name: str, memory: MemoryConfig) -> None:
    if memory.is_sharded() and memory.memory_layout is not HEIGHT:
        raise Refusal(f"{name} is in {memory}; grid_sample needs it interleaved or sharded by HEIGHT")


def _result(x: Operand, grid: Operand, count: int, side_by_side: bool, mode: str, memory: MemoryConfig) -> TensorSpec:
    """`count` points lie in each row of the grid."""
    _check_memory("the result", memory)
    if side_by_side and count == 1:
        raise Refusal(f"batch_output_channels needs several points in each row of grid, which is {list(grid.shape)}")
    down, across = (1, count) if side_by_side else (count, 1)
    width, machine = x.spec.padded_shape[3] * across, x.mesh_spec.machine
    if (shards := grid.memory_config.shard_spec) is not None:
        shards = ShardSpec(shards.grid, (shards.shape[0] * down, width), shards.orientation)
        memory = MemoryConfig(HEIGHT, BufferType.L1, shards)
    elif memory.shard_spec is None and (mode == "nearest" or memory.is_sharded()):
        rows = math.prod(grid.shape[:3])
        cores = Cores(HEIGHT, num_cores_to_corerangeset(min(machine.cores, rows), machine.grid, False))
        memory = cores.holding(ceil_div(rows, cores.down) * down, width)
    return TensorSpec((*grid.shape[:2], grid.shape[2] * down, x.shape[3] * across), x.dtype, Layout.ROW_MAJOR, memory)
