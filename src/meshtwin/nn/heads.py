"""Which heads each device gets, and attention's weights in that order."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.lazy_weight import grow, round_up


@dataclass(frozen=True)
class Heads:
    """A model's heads, shared among `parts` devices.

    A device holds whole KV heads, with the query heads that use them. With fewer KV heads than devices, each is
    repeated, and its query heads are shared among the copies. Places that are left over hold zeros.
    """

    n_heads: int
    n_kv_heads: int
    head_dim: int
    parts: int

    @property
    def width(self) -> int:
        """Of a head on a device."""
        return round_up(self.head_dim, TILE)

    @property
    def kv(self) -> int:
        """The KV heads on each device."""
        return math.ceil(self.n_kv_heads / self.parts)

    @property
    def q(self) -> int:
        """The query heads on each device."""
        return self.kv * math.ceil(self.n_heads // self.n_kv_heads / self._copies)

    @property
    def qkv_width(self) -> int:
        return (self.q + 2 * self.kv) * self.width

    @property
    def _copies(self) -> int:
        return max(1, self.parts // self.n_kv_heads)

    def spread_qkv(self, qkv: torch.Tensor, rotary_dim: int, multiple: int) -> torch.Tensor:
        """The last dim, from all of q, k and v to each device's q, k and v, padded to a multiple of `multiple`."""
        q, k, v = qkv.unflatten(-1, (-1, self.head_dim)).split([self.n_heads, *[self.n_kv_heads] * 2], dim=-2)
        shares = self._queries(paired(q, rotary_dim)), self._keys(paired(k, rotary_dim)), self._keys(v)
        return grow(torch.cat(shares, dim=-1), [round_up(self.qkv_width, multiple)]).flatten(-2)

    def spread_out(self, wo: torch.Tensor) -> torch.Tensor:
        """The rows of the output projection, in the order of the devices' query heads."""
        return self._queries(wo.mT.unflatten(-1, (-1, self.head_dim))).flatten(-2).mT

    def spread_sinks(self, sinks: torch.Tensor) -> torch.Tensor:
        """From one value for each query head to [parts, q]."""
        return self._queries(sinks.reshape(-1, 1).expand(-1, self.head_dim))[:, :: self.width]

    def _queries(self, heads: torch.Tensor) -> torch.Tensor:
        group = self.q // self.kv
        by_kv_head = grow(heads.unflatten(-2, (self.n_kv_heads, -1)), [self._copies * group, self.head_dim])
        return self._by_device(by_kv_head.flatten(-3, -2), self.q)

    def _keys(self, heads: torch.Tensor) -> torch.Tensor:
        return self._by_device(heads.repeat_interleave(self._copies, dim=-2), self.kv)

    def _by_device(self, heads: torch.Tensor, count: int) -> torch.Tensor:
        """From [..., heads, head_dim] to [..., parts, count * width]."""
        return grow(heads, [self.parts * count, self.width]).flatten(-2).unflatten(-1, (self.parts, -1))


def paired(heads: torch.Tensor, rotary_dim: int) -> torch.Tensor:
    """Hugging Face turns column j with j + rotary_dim / 2, and the chip turns neighbours."""
    turned = heads[..., :rotary_dim].unflatten(-1, (2, rotary_dim // 2)).mT.flatten(-2)
    return torch.cat([turned, heads[..., rotary_dim:]], dim=-1)
