"""x / sqrt(mean(x²) + epsilon) * weight: of the residual stream, and of each head."""

from __future__ import annotations

import math
from typing import Any

import torch

from meshtwin.nn.layer import Layer, compute_config, find_mesh, vector_size
from meshtwin.nn.lazy_weight import LazyWeight, adopt, grow
from meshtwin.nn.sharding import Sharding, first_columns, free
from meshtwin.nn.target import ttnn


class RMSNorm(Layer):
    """From the residual stream to the input of attention, an MLP or the head. `weight` is [dim].

    A line gathers the rows and then norms them. A 2D mesh leaves them split, and gathers only their sums of squares.
    """

    def __init__(
        self,
        weight: LazyWeight,
        epsilon: float = 1e-5,
        *,
        mesh_device: ttnn.MeshDevice | None = None,
        compute_kernel_config: ttnn.WormholeComputeKernelConfig | None = None,
    ) -> None:
        weight = adopt("weight", weight)
        self.mesh_device = find_mesh(mesh_device, weight=weight)
        self.dim, self._on = vector_size("weight", weight), Sharding(self.mesh_device)
        self._compute = compute_kernel_config or norm_compute()
        gain, self._epsilon = padded_norm(weight.source, epsilon, self._on.normed_width(self.dim))
        self._gain = self._on.place(weight, gain, {self._on.dim_axis: -1})

    def forward(self, x: ttnn.Tensor) -> ttnn.Tensor:
        """Rows of the residual stream, each over its root mean square, times the weight."""
        on, compute, memory = self._on, self._compute, ttnn.DRAM_MEMORY_CONFIG
        scaling: dict[str, Any] = {"epsilon": self._epsilon, "weight": self._gain, "compute_kernel_config": compute}
        if on.is_line:
            return ttnn.rms_norm(first_columns(on.over_hidden.all_gather(x, memory), self.dim), **scaling)
        squares = on.over_dim.all_gather(ttnn.rms_norm_pre_all_gather(x, compute_kernel_config=compute), memory)
        return ttnn.rms_norm_post_all_gather(x, squares, **scaling)

    def deallocate(self) -> None:
        """Free the weight for good."""
        free(self._gain)


def norm_compute() -> ttnn.WormholeComputeKernelConfig:
    """Tenstorrent's models' choice. TTNN's default sums the squares in 8 bits."""
    return compute_config("HiFi2", fp32_dest_acc_en=True)


def padded_norm(gain: torch.Tensor, epsilon: float, width: int) -> tuple[torch.Tensor, float]:
    """The weight and epsilon that give the same result from rows padded with zeros, which lower the mean."""
    if not (isinstance(epsilon, int | float) and 0 < epsilon < math.inf):
        raise ValueError(f"epsilon is {epsilon!r}; it must be above 0, or a row of zeros has no norm")
    share = gain.shape[-1] / width
    return grow(gain.float() * math.sqrt(share), [width]), epsilon * share
