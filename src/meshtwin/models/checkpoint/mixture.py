"""The weights of one mixture of experts, and the float32 arithmetic that the mesh is measured against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshtwin.models.checkpoint.weights import ACTIVATIONS

GATE, UP, DOWN = PROJECTIONS = range(3)


class Mixture(NamedTuple):
    """What a config says of a layer's experts."""

    experts: int
    top_k: int
    dim: int
    hidden_dim: int
    normalize: bool
    activation: str
    swiglu: tuple[float, float] | None  # the limit and the alpha of gpt-oss's gate


@dataclass(frozen=True, eq=False)
class MixtureWeights:
    """As `nn.MoE`. An expert's matrices are read only when a token has chosen it."""

    mixture: Mixture
    router: torch.Tensor  # [dim, experts]
    matrix: Callable[[int, int], torch.Tensor]  # [inputs, outputs], by projection and expert
    router_bias: torch.Tensor | None = None
    biases: tuple[torch.Tensor, ...] = ()  # of each projection, [experts, outputs]

    @property
    def dim(self) -> int:
        return self.mixture.dim

    @property
    def hidden_dim(self) -> int:
        return self.mixture.hidden_dim

    @property
    def matrices(self) -> tuple[torch.Tensor, ...]:
        """Those of the first expert."""
        return tuple(self.matrix(projection, 0) for projection in PROJECTIONS)

    def stacked(self, projection: int) -> torch.Tensor:
        """[experts, inputs, outputs]. Most files hold the transposes, and a copy in their order is the quickest."""
        return torch.stack([self.matrix(projection, expert).T for expert in range(self.mixture.experts)]).mT

    def choose(self, x: torch.Tensor) -> torch.Tensor:
        """Whether each row goes to each expert."""
        scores = self._scores(x)
        return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(self.mixture.top_k).indices, True)

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor | None = None) -> torch.Tensor:
        """With `chosen`, the rows go to those experts, whatever their scores."""
        chosen, scores, out = self.choose(x) if chosen is None else chosen, self._scores(x), torch.zeros_like(x)
        shares = (scores.masked_fill(~chosen, -torch.inf) if self.mixture.normalize else scores).softmax(-1)
        for expert in chosen.any(0).nonzero().flatten().tolist():
            rows = chosen[:, expert].nonzero().flatten()
            hidden = self._gated(self._linear(x[rows], GATE, expert), self._linear(x[rows], UP, expert))
            out.index_add_(0, rows, self._linear(hidden, DOWN, expert) * shares[rows, expert, None])
        return out

    def _scores(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.router.to(x) + (0 if self.router_bias is None else self.router_bias.to(x))

    def _linear(self, x: torch.Tensor, projection: int, expert: int) -> torch.Tensor:
        return x @ self.matrix(projection, expert).to(x) + (self.biases[projection][expert].to(x) if self.biases else 0)

    def _gated(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if self.mixture.swiglu is None:
            return ACTIVATIONS[self.mixture.activation](gate) * up
        limit, alpha = self.mixture.swiglu
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
