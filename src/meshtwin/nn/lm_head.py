"""From the last norm's output to logits."""

from __future__ import annotations

import torch

from meshtwin.nn.layer import Layer, compute_config, find_mesh, matrix_shape
from meshtwin.nn.lazy_weight import LazyWeight, adopt, grow
from meshtwin.nn.sharding import Sharding, free
from meshtwin.nn.target import ttnn


class LMHead(Layer):
    """x @ weight, where `weight` is [dim, vocabulary]. The logits have `dtype`, and are split over all devices."""

    def __init__(
        self,
        weight: LazyWeight,
        *,
        mesh_device: ttnn.MeshDevice | None = None,
        dtype: ttnn.DataType = ttnn.bfloat16,
        compute_kernel_config: ttnn.WormholeComputeKernelConfig | None = None,
    ) -> None:
        weight = adopt("weight", weight)
        self.mesh_device = find_mesh(mesh_device, weight=weight)
        self.dim, self.vocabulary = matrix_shape("weight", weight)
        self._on = on = Sharding(self.mesh_device)
        self._dtype, self._compute = dtype, compute_kernel_config or compute_config("HiFi2", fp32_dest_acc_en=False)
        matrix = grow(weight.source, [on.normed_width(self.dim), on.padded(self.vocabulary)])
        self._weight = on.place(weight, matrix, {on.hidden_axis: -1, on.dim_axis: -2}, ttnn.bfloat8_b)
        self._composer = ttnn.ConcatMeshToTensor(self.mesh_device, 3)

    def forward(self, x: ttnn.Tensor) -> ttnn.Tensor:
        """The logits of the final norm's rows, split over all devices. `to_torch` joins them."""
        memory = ttnn.DRAM_MEMORY_CONFIG
        terms = ttnn.linear(
            x, self._weight, dtype=self._dtype, compute_kernel_config=self._compute, memory_config=memory
        )
        return self._on.over_dim.reduce_scatter(terms, memory)

    def to_torch(self, logits: ttnn.Tensor) -> torch.Tensor:
        """A result of `forward` on the host, as float32 [rows, vocabulary]."""
        return ttnn.to_torch(logits, mesh_composer=self._composer)[0, 0, :, : self.vocabulary].float()

    def deallocate(self) -> None:
        """Free the weight for good."""
        free(self._weight)
