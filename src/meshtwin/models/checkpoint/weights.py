"""The weights of one gated MLP, and the float32 arithmetic that the mesh is measured against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

# Under Hugging Face's names.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


class Stages(NamedTuple):
    """A gated MLP's intermediates, under the names of the layer's stages."""

    gate: torch.Tensor
    up: torch.Tensor
    gated: torch.Tensor
    out: torch.Tensor


@dataclass(frozen=True, eq=False)
class MLPWeights:
    """(activation(x @ gate) * (x @ up)) @ down. The weights have any float dtype and any strides."""

    gate: torch.Tensor  # [dim, hidden_dim]
    up: torch.Tensor  # [dim, hidden_dim]
    down: torch.Tensor  # [hidden_dim, dim]
    activation: str = "silu"

    @property
    def dim(self) -> int:
        return self.gate.shape[0]

    @property
    def hidden_dim(self) -> int:
        return self.gate.shape[1]

    @property
    def matrices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.gate, self.up, self.down

    def stages(self, x: torch.Tensor) -> Stages:
        gate, up = x @ self.gate.float(), x @ self.up.float()
        gated = ACTIVATIONS[self.activation](gate) * up
        return Stages(gate, up, gated, gated @ self.down.float())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.stages(x).out


class NamedShape(NamedTuple):
    layers: int
    dim: int
    hidden_dim: int

    def random_mlp(self, seed: int = 0) -> MLPWeights:
        """Normal bfloat16 weights, scaled so that each projection keeps its input's variance."""
        generator = torch.Generator().manual_seed(seed)

        def normal(rows: int, columns: int) -> torch.Tensor:
            return torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=rows**-0.5, generator=generator)

        dim, hidden_dim = self.dim, self.hidden_dim
        return MLPWeights(normal(dim, hidden_dim), normal(dim, hidden_dim), normal(hidden_dim, dim))


NAMED_SHAPES = {"llama-8b": NamedShape(32, 4096, 14336), "llama-70b": NamedShape(80, 8192, 28672)}
