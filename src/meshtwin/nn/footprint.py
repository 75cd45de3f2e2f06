"""The DRAM that each layer takes on one device, from its sizes alone."""

from __future__ import annotations

import math

from meshtwin.nn.chip import TILE, tile_bytes
from meshtwin.nn.experts import padded_sizes
from meshtwin.nn.heads import Heads
from meshtwin.nn.lazy_weight import round_up
from meshtwin.nn.pages import PAGE, cache_pages
from meshtwin.nn.sharding import Sharding
from meshtwin.nn.target import ttnn

_BFLOAT16_BYTES = 2


class Footprint:
    """Bytes, with the layers' padding, but without biases or what the allocator adds."""

    def __init__(self, mesh: ttnn.MeshDevice, dim: int, n_heads: int, n_kv_heads: int, head_dim: int) -> None:
        self._on = on = Sharding(mesh)
        self._dim = dim
        self._heads = Heads(n_heads, n_kv_heads, head_dim, on.hidden_parts)
        self._normed = on.normed_width(dim) // on.dim_parts
        self._terms = on.padded(dim) // on.dim_parts  # of the stream, before they are added up
        self._stream = on.padded(dim) // mesh.shape[on.stream_axis]

    def embedding(self, vocabulary: int) -> int:
        return vocabulary * self._stream * _BFLOAT16_BYTES

    def rotary(self, context: int) -> int:
        return 2 * context * self._heads.width * _BFLOAT16_BYTES

    def norm(self) -> int:
        return _tiled(1, self._normed, ttnn.bfloat16)

    def attention(self, wqkv: ttnn.DataType, wo: ttnn.DataType) -> int:
        heads = self._heads
        into = _tiled(self._normed, round_up(heads.qkv_width, TILE * self._on.dim_parts), wqkv)
        return into + _tiled(heads.q * heads.width, self._terms, wo)

    def cache(self, users: int, context: int, dtype: ttnn.DataType) -> int:
        return 2 * _tiled(cache_pages(users, context) * self._heads.kv * PAGE, self._heads.width, dtype)

    def mlp(self, hidden_dim: int, w1: ttnn.DataType, w3: ttnn.DataType, w2: ttnn.DataType) -> int:
        hidden = self._share(hidden_dim)
        return _tiled(self._normed, hidden, w1) + _tiled(self._normed, hidden, w3) + _tiled(hidden, self._terms, w2)

    def moe(self, experts: int, hidden_dim: int, w1: ttnn.DataType, w3: ttnn.DataType, w2: ttnn.DataType) -> int:
        on, dim = self._on, self._dim
        places, hidden = padded_sizes(on, experts, hidden_dim)
        hidden //= on.dim_parts
        one = _tiled(dim, hidden, w1) + _tiled(dim, hidden, w3) + _tiled(hidden, on.padded(dim), w2)
        return places // on.hidden_parts * one + _tiled(dim, places, ttnn.bfloat16)

    def head(self, vocabulary: int, dtype: ttnn.DataType) -> int:
        return _tiled(self._normed, self._share(vocabulary), dtype)

    def _share(self, width: int) -> int:
        return self._on.padded(width) // self._on.hidden_parts


def _tiled(rows: int, columns: int, dtype: ttnn.DataType) -> int:
    return math.ceil(rows / TILE) * math.ceil(columns / TILE) * tile_bytes(dtype)
