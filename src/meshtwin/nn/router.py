"""Which experts each token goes to, and with what share."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.layer import Layer, compute_config
from meshtwin.nn.lazy_weight import LazyWeight, grow, round_up
from meshtwin.nn.sharding import Sharding, free
from meshtwin.nn.target import ttnn

_NARROWEST = 2 * TILE  # below this, top-k takes a kernel whose order among equal scores no recording fixes
_NEVER = -(2.0**100)  # the score of a column of padding


class Router(Layer):
    """From whole rows to each expert's share of them, which is zero unless it is among the `top_k`.

    Every device makes the same choice. The result has at least `width` columns, of which the first are the experts'.
    """

    def __init__(
        self, on: Sharding, weight: LazyWeight, bias: LazyWeight | None, top_k: int, normalize: bool, width: int
    ) -> None:
        self.experts, self.top_k, self.normalize = weight.source.shape[-1], top_k, normalize
        width = max(round_up(width, TILE), _NARROWEST)
        bias = bias or LazyWeight(torch.zeros(self.experts, dtype=torch.bfloat16))
        self._weight = on.place(weight, grow(weight.source, [width]), {})
        self._bias = on.place(bias, grow(bias.source, [width]), {})
        self._mask = None  # in the bias, its size would hide the product's error from a comparison
        if width > self.experts:
            mask = LazyWeight(grow(torch.zeros(self.experts, dtype=torch.bfloat16), [width], _NEVER))
            self._mask = on.place(mask, mask.source, {})
        # One rounding can send a token to another expert, and this product is small.
        self._compute = compute_config("HiFi4", fp32_dest_acc_en=True)

    def forward(self, x: ttnn.Tensor) -> ttnn.Tensor:
        precisely: dict[str, Any] = {"compute_kernel_config": self._compute}
        scores = ttnn.linear(x, self._weight, bias=self._bias, dtype=ttnn.bfloat16, **precisely)
        scores = scores if self._mask is None else ttnn.add(scores, self._mask)
        if self.normalize:
            best, experts = ttnn.topk(scores, self.top_k)
            shares = ttnn.softmax(best, -1, numeric_stable=True, **precisely)
        else:
            shares, experts = ttnn.topk(ttnn.softmax(scores, -1, numeric_stable=True, **precisely), self.top_k)
        return ttnn.scatter(ttnn.zeros_like(scores), 3, experts, shares)

    def deallocate(self) -> None:
        free(self._weight, self._bias, self._mask)
