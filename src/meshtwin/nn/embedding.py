"""From tokens to the residual stream."""

from __future__ import annotations

from meshtwin.nn.layer import Layer, find_mesh, matrix_shape
from meshtwin.nn.lazy_weight import LazyWeight, adopt, grow
from meshtwin.nn.sharding import Sharding, free
from meshtwin.nn.target import ttnn


class Embedding(Layer):
    """The rows of `weight`, [vocabulary, dim], that tokens name. Each device holds its share of dim, in bfloat16."""

    def __init__(self, weight: LazyWeight, *, mesh_device: ttnn.MeshDevice | None = None) -> None:
        weight = adopt("weight", weight)
        self.mesh_device = find_mesh(mesh_device, weight=weight)
        self.vocabulary, self.dim = matrix_shape("weight", weight)
        if weight.dtype not in (None, ttnn.bfloat16):
            raise ValueError(f"weight.dtype is {weight.dtype}; an embedding's rows are bfloat16")
        on = Sharding(self.mesh_device)
        rows = grow(weight.source, [on.padded(self.dim)])
        self._table = on.place(weight, rows, {on.stream_axis: -1}, layout=ttnn.ROW_MAJOR_LAYOUT)

    def forward(self, tokens: ttnn.Tensor) -> ttnn.Tensor:
        """From row-major uint32 [1, rows] to [1, 1, rows, width] on each device."""
        return ttnn.unsqueeze_to_4D(ttnn.embedding(tokens, self._table, layout=ttnn.TILE_LAYOUT))

    def deallocate(self) -> None:
        """Free the table for good."""
        free(self._table)
