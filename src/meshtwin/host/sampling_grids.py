"""The pixels and weights of `grid_sample`, worked out ahead on the host."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.host.download import to_torch
from meshtwin.host.upload import from_torch
from meshtwin.ops.pool.grid_sample import check_modes, half_span
from meshtwin.ops.pool.resampling import CORNERS
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import DataType, Layout, Refusal
from meshtwin.spec.value import integers


def prepare_grid_sample_grid(
    grid: Tensor,
    input_shape: Sequence[int],
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    output_dtype: DataType | None = None,
) -> Tensor:
    """A grid for `grid_sample` with `use_precomputed_grid`, from one of [N, H, W, 2] in float32 on the host.

    Each point becomes a pixel's y and x, as the bits of int16 in bfloat16, and in the bilinear mode, four weights.
    """
    grid, sizes = allocated("grid", grid), integers("input_shape", input_shape, 1)
    check_modes(mode, padding_mode)
    is_plain = grid.mesh is None and grid.dtype is DataType.FLOAT32 and grid.layout is Layout.ROW_MAJOR
    if not is_plain or len(grid.shape) != 4 or grid.shape[3] != 2:
        raise Refusal(f"grid is {grid._spec}; give [N, H, W, 2] in float32 and ROW_MAJOR_LAYOUT, on the host")
    if len(sizes) != 4:
        raise Refusal(f"input_shape is {list(sizes)}; give [N, H, W, C]")
    if output_dtype not in (None, DataType.BFLOAT16):
        raise Refusal(f"output_dtype is {output_dtype}, but a prepared grid is bfloat16; leave it out")
    points = to_torch(grid).flip(-1)
    spans = points.new_tensor([half_span(each, align_corners) for each in sizes[1:3]])
    places = (points + 1) * spans - (0 if align_corners else 0.5)

    def is_inside(pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels >= 0) & (pixels < pixels.new_tensor(sizes[1:3]))).all(-1, keepdim=True)

    weights = []
    if mode == "nearest":
        pixels = (places.double().abs() + 0.5).floor().copysign(places) if align_corners else (places + 0.5).floor()
        pixels = pixels.where(is_inside(pixels), -1)
    else:
        pixels = places.floor()
        for corner in map(pixels.new_tensor, CORNERS):
            shares = torch.where(corner == 1, places - pixels, 1 - (places - pixels))
            weights.append(shares.prod(-1, keepdim=True).where(is_inside(pixels + corner), 0).bfloat16())
    bits = [pixels.nan_to_num(-(2**15)).clamp(-(2**15), 2**15 - 1).short(), *(x.view(torch.int16) for x in weights)]
    return from_torch(torch.cat(bits, -1).view(torch.bfloat16))
