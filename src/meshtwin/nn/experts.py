"""One projection of the experts that a device holds, which skips those that no token has chosen."""

from __future__ import annotations

import math

import torch

from meshtwin.nn.chip import TILE, WIDE_REGISTER_TILES
from meshtwin.nn.layer import Layer
from meshtwin.nn.lazy_weight import LazyWeight, grow, round_up
from meshtwin.nn.sharding import Sharding, free
from meshtwin.nn.target import ttnn

_DEEPEST_BLOCK = 8  # tiles of K, as in the MLPs. It decides the order of the sums, so it follows from K alone
_ROW = 8  # of cores. The smallest grid has one row fewer than that


def padded_sizes(on: Sharding, experts: int, hidden_dim: int) -> tuple[int, int]:
    """Over all devices. One axis shares out whole experts, and on a 2D mesh the other splits each one's hidden dim."""
    tiles = math.ceil(hidden_dim / (TILE * on.dim_parts))
    while (across := _divisor(tiles, _ROW)) * _divisor(tiles // across, _ROW - 1) < min(tiles, _ROW):
        tiles += 1  # cores take equal shares and form a rectangle, so gpt-oss's 23 tiles would get a single one
    return round_up(experts, on.hidden_parts), tiles * TILE * on.dim_parts


class ExpertLinear(Layer):
    """From [1, experts, rows, inputs] to [1, experts, rows, outputs]. `sizes` are the weight's, with padding."""

    def __init__(
        self,
        on: Sharding,
        weight: LazyWeight,
        bias: LazyWeight | None,
        sizes: list[int],
        hidden_at: int,
        compute: ttnn.WormholeComputeKernelConfig,
    ) -> None:
        self._grid, self._compute, split = on.mesh.compute_with_storage_grid_size(), compute, {on.dim_axis: hidden_at}
        self._weight = on.place(weight, grow(weight.source, sizes), {on.hidden_axis: 1, **split}, ttnn.bfloat8_b)
        self._bias = None
        if bias is not None:
            rows = grow(torch.unsqueeze(bias.source, 1), [sizes[0], 1, sizes[2]])
            self._bias = on.place(bias, rows, {on.hidden_axis: 1, **split})

    def forward(self, x: ttnn.Tensor, wanted: ttnn.Tensor) -> ttnn.Tensor:
        """`wanted` is one row-major row, which is not zero for the experts that have work."""
        out = ttnn.sparse_matmul(
            x,
            self._weight,
            sparsity=wanted,
            is_input_a_sparse=True,
            program_config=self._blocks(x.shape[-2]),
            compute_kernel_config=self._compute,
            dtype=ttnn.bfloat16,
        )
        return out if self._bias is None else ttnn.add(out, self._bias)

    def like_one_expert(self, rows: int) -> ttnn.Tensor:
        """A plain matmul of zeros with one expert's sizes and blocks, which a dry run can time."""
        (inputs, outputs), place = list(self._weight.shape)[-2:], (ttnn.TILE_LAYOUT, self._weight.device())
        x, weight = (
            ttnn.zeros([rows, inputs], ttnn.bfloat16, *place),
            ttnn.zeros([inputs, outputs], self._weight.dtype, *place),
        )
        return ttnn.matmul(x, weight, program_config=self._blocks(rows), compute_kernel_config=self._compute)

    def deallocate(self) -> None:
        free(self._weight, self._bias)

    def _blocks(self, rows: int) -> ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig:
        """The largest rectangle of cores that shares out the columns evenly."""
        height, depth, width = (math.ceil(each / TILE) for each in (rows, *list(self._weight.shape)[-2:]))
        grids = [(x, y) for x in range(1, self._grid.x + 1) for y in range(1, self._grid.y + 1) if width % (x * y) == 0]
        share = width // math.prod(grid := max(grids, key=math.prod))
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=grid,
            in0_block_w=_divisor(depth, _DEEPEST_BLOCK),
            out_subblock_h=1,
            out_subblock_w=_divisor(share, WIDE_REGISTER_TILES),
            out_block_h=_divisor(height, WIDE_REGISTER_TILES),
            out_block_w=_divisor(share, WIDE_REGISTER_TILES),
            per_core_M=height,
            per_core_N=share,
            fuse_batch=False,
            fused_activation=None,
            mcast_in0=True,
        )


def _divisor(number: int, most: int) -> int:
    return next(each for each in range(most, 0, -1) if number % each == 0)
