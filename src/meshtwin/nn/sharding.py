"""How a decoder lies on a mesh, and the weights and integers that its layers put there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.collectives import AxisCollectives
from meshtwin.nn.layer import line_axis, split
from meshtwin.nn.lazy_weight import LazyWeight, round_up, upload
from meshtwin.nn.mlp_config import MLPConfig
from meshtwin.nn.pools import default_topology, get_tt_ccl
from meshtwin.nn.target import ttnn


class Sharding:
    """The MLPs' axes, for every layer. One splits hidden, heads and the vocabulary; on a 2D mesh the other splits dim.

    The residual stream is split on dim, as an MLP's output is. A norm's output is as an MLP's input: replicated on a
    line, and on a 2D mesh like the stream.
    """

    num_reduce_scatter_links = MLPConfig.num_reduce_scatter_links
    num_all_gather_links = MLPConfig.num_all_gather_links

    def __init__(self, mesh: ttnn.MeshDevice) -> None:
        self.mesh, self.devices = mesh, mesh.get_num_devices()
        self.is_line = min(mesh.shape) == 1
        self.hidden_axis = line_axis(mesh) if self.is_line else 0
        self.dim_axis = None if self.is_line else 1
        self.stream_axis = self.hidden_axis if self.is_line else 1
        self.hidden_parts = mesh.shape[self.hidden_axis]
        self.dim_parts = self.devices // self.hidden_parts
        self.tt_ccl = get_tt_ccl(mesh)
        self.over_dim = AxisCollectives(self, self.dim_axis, ttnn.Topology.Linear)
        hidden_axis = None if self.devices == 1 else self.hidden_axis
        self.over_hidden = AxisCollectives(self, hidden_axis, default_topology(mesh) or ttnn.Topology.Linear)

    def padded(self, width: int) -> int:
        """The width of a dim that is split, over all devices."""
        return width if self.devices == 1 else round_up(width, TILE * self.devices)

    def normed_width(self, dim: int) -> int:
        """The width of a norm's output, over all devices."""
        return dim if self.is_line else self.padded(dim)

    def place(
        self,
        weight: LazyWeight,
        values: torch.Tensor,
        dim_by_axis: dict[int | None, int],
        dtype: ttnn.DataType = ttnn.bfloat16,
        layout: ttnn.Layout = ttnn.TILE_LAYOUT,
    ) -> ttnn.Tensor:
        """`values`, which are the weight's as the devices need them. Its own dtype comes before `dtype`."""
        return upload(
            replace(
                weight,
                source=values[(None,) * (4 - values.ndim)],
                dtype=weight.dtype or dtype,
                device=self.mesh,
                mesh_mapper_config=split(
                    self.mesh, {axis: dim for axis, dim in dim_by_axis.items() if axis is not None}
                ),
                memory_config=weight.memory_config or ttnn.DRAM_MEMORY_CONFIG,
                layout=layout,
                _padded_already=True,
            )
        )


def integers(values: Sequence[Any], dtype: ttnn.DataType, mesh: ttnn.MeshDevice | None = None) -> ttnn.Tensor:
    """Tokens, positions or pages: on every device of `mesh`, or else on the host."""
    return ttnn.from_torch(torch.tensor(values, dtype=torch.int32), dtype, layout=ttnn.ROW_MAJOR_LAYOUT, device=mesh)


def cast(x: ttnn.Tensor, dtype: ttnn.DataType) -> ttnn.Tensor:
    return x if x.dtype == dtype else ttnn.typecast(x, dtype)


def first_columns(x: ttnn.Tensor, width: int) -> ttnn.Tensor:
    return x if x.shape[-1] == width else ttnn.slice(x, [0, 0, 0, 0], [1, 1, x.shape[-2], width])


def free(*tensors: ttnn.Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.is_allocated():
            ttnn.deallocate(tensor)
