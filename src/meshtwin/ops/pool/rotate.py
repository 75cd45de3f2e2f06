"""rotate. Where each pixel comes from is worked out in fixed point, with 16 bits of fraction."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.pool.resampling import CORNERS, interpolated, pixels_at, write_points
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Value, bits_of, constant, entry
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.operands import check_not_empty
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal

_PLACES = 16
_ONE = 1 << _PLACES
_FARTHEST = 1 << 15  # that fixed point holds
_MOST_CHANNELS = 256  # of the bilinear mode


def _sources(size: Sequence[int], angle: float, center: Sequence[float] | None, is_nearest: bool) -> list[np.ndarray]:
    """The y and the x that each pixel reads. The two modes round their products at different places."""
    radians = float(np.float32(float(np.float32(angle)) * math.pi / 180))
    middle = (
        [(size[1] - 1) / 2, (size[0] - 1) / 2] if center is None else [float(np.float32(each)) - 0.5 for each in center]
    )
    cos, sin, left, top = (int(np.float32(each) * _ONE) for each in (math.cos(radians), math.sin(radians), *middle))
    y, x = np.indices(size, np.int64).reshape(2, -1) * _ONE - [[top], [left]]
    if is_nearest:
        return [(x * sin + y * cos >> _PLACES) + top, (x * cos - y * sin >> _PLACES) + left]
    return [(x * sin >> _PLACES) + (y * cos >> _PLACES) + top, (x * cos >> _PLACES) - (y * sin >> _PLACES) + left]


def _ideal(
    x: torch.Tensor,
    angle: float,
    center: Sequence[float] | None = None,
    fill: float = 0.0,
    expand: bool = False,
    interpolation_mode: str = "nearest",
) -> torch.Tensor:
    """Each pixel's source is the op's own, since a tie between two pixels may fall either way."""
    batch, height, width, _ = x.shape
    is_nearest = interpolation_mode == "nearest"
    down, across = (
        torch.from_numpy(each + _ONE // 2 >> _PLACES if is_nearest else each / _ONE).to(x.device, torch.float64)
        for each in _sources((height, width), angle, center, is_nearest)
    )
    grid = torch.stack([(2 * across + 1) / width - 1, (2 * down + 1) / height - 1], -1).view(height, width, 2)
    planes = x.permute(0, 3, 1, 2).double() - fill
    rotated = F.grid_sample(planes, grid.expand(batch, -1, -1, -1), interpolation_mode, align_corners=False)
    return (rotated + fill).permute(0, 2, 3, 1).to(x.dtype)


_X = Like((2, 5, 7, 32), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)


@op(
    example(_X, 30.0, fill=1.0),
    example(_X, -70.0, center=(2.0, 3.0), interpolation_mode="bilinear"),
    ideal=_ideal,
    verified="resampling",
    error=0.01,
)
def rotate(
    input_tensor: Operand,
    angle: float,
    *,
    center: Sequence[float] | None = None,
    fill: float = 0.0,
    expand: bool = False,
    interpolation_mode: str = "nearest",
    memory_config: MemoryConfig | None = None,
) -> Call:
    """Images of [N, H, W, C] in rows, turned anticlockwise by `angle` degrees. They keep their size.

    Args:
        center: (x, y), from the image's corner; by default, its middle.
        fill: What lies outside the image.
        interpolation_mode: "nearest" or "bilinear".
    """
    x, is_nearest = input_tensor, interpolation_mode == "nearest"
    _check(x, angle, center, expand, interpolation_mode)
    spec = x.spec.replace(memory_config=memory_config or x.memory_config)
    builder, t = Builder.of([x], spec), Kernel(x.mesh_spec.machine.chip)
    image, outside = builder.inputs[0], bits_of(float(fill)) if x.dtype is DataType.FLOAT32 else bfloat16_bits(fill)
    sources = _sources(x.shape[1:3], angle, center, is_nearest)
    points = constant(0).expand((x.shape[0], len(sources[0]))).position(1)

    def of_points(table: np.ndarray) -> Value:
        return entry(table, points)

    if is_nearest:
        top, left = (of_points(each + _ONE // 2 >> _PLACES) for each in sources)
        write_points(builder, pixels_at(image, top, left, outside))
    else:
        top, left = (of_points(each >> _PLACES) for each in sources)
        down, across = ((_ONE - each % _ONE, each % _ONE) for each in sources)
        weights = [
            ((down[i] * across[j] >> _PLACES) / _ONE).astype(np.float32).view(np.int32) & -_ONE for i, j in CORNERS
        ]
        write_points(builder, interpolated(builder, t, image, top, left, list(map(of_points, weights)), outside))
    return call_of("rotate", [x], [spec], builder.launches, t=t)


def _check(x: Operand, angle: float, center: Sequence[float] | None, expand: bool, mode: str) -> None:
    check_dtype("rotate", x.spec, (DataType.BFLOAT16, DataType.FLOAT32))
    check_not_empty("input_tensor", x.shape)
    if len(x.shape) != 4 or x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"input_tensor is {x.spec}; give images of [N, H, W, C] in ROW_MAJOR_LAYOUT")
    if x.memory_config.is_sharded() and x.memory_config.memory_layout is not HEIGHT:
        raise Refusal(f"input_tensor lies in {x.memory_config}; rotate needs it interleaved or sharded by HEIGHT")
    if not abs(angle) <= float(np.finfo(np.float32).max):
        raise Refusal(f"angle is {angle}; give a finite number of degrees")
    if center is not None and (len(center) != 2 or not all(abs(each) < _FARTHEST for each in center)):
        raise Refusal(f"center is {list(center)}; give (x, y), each within {_FARTHEST} pixels of the image's corner")
    if expand:
        raise Refusal("expand is True, but TTNN only rotates within the image's size; pad the image first")
    if mode not in ("nearest", "bilinear"):
        raise Refusal(f"interpolation_mode is {mode!r}; use 'nearest' or 'bilinear'")
    if mode == "bilinear" and x.spec.padded_shape[3] not in range(TILE_SIZE, _MOST_CHANNELS + 1, TILE_SIZE):
        raise Refusal(
            f"input_tensor has {x.shape[3]} channels, and the bilinear mode takes multiples of {TILE_SIZE} up to "
            f"{_MOST_CHANNELS}; pad or split them"
        )
