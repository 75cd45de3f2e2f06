"""Causal attention with grouped queries, rotary positions and a paged KV cache."""

from __future__ import annotations

import math
from functools import partial

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.heads import Heads, paired
from meshtwin.nn.layer import Layer, check_count, compute_config, find_mesh, matrix_shape, vector_size
from meshtwin.nn.lazy_weight import LazyWeight, adopt, grow
from meshtwin.nn.norm import norm_compute, padded_norm
from meshtwin.nn.pages import PAGE
from meshtwin.nn.projections import IntoHeads, OutOfHeads
from meshtwin.nn.sharding import Sharding, free
from meshtwin.nn.steps import ForwardStep, Lookup, Positions
from meshtwin.nn.target import ttnn


class Attention(Layer):
    """From a norm's output to a term of the residual stream.

    `wqkv` is [dim, (n_heads + 2 * n_kv_heads) * head_dim], with all of q, then k, then v, and `wo` is
    [n_heads * head_dim, dim]: the transposes of a Hugging Face checkpoint's weights. `q_norm` and `k_norm` are the
    weights of a norm of each head. A query sees the last `window` positions, its own included, or else all.
    Scores are multiplied by `scale`, by default 1 / sqrt(head_dim). `sinks`, [n_heads], join them after that, as one
    more score for each head, which has no value.
    `ccl_dtype` is that of the output, and of the partial sums that devices exchange. A prefill multiplies by `wqkv`
    with `prefill_qkv_compute_kernel_cfg`, if that is given.
    """

    def __init__(
        self,
        wqkv: LazyWeight,
        wo: LazyWeight,
        *,
        n_heads: int,
        n_kv_heads: int | None = None,
        qkv_bias: LazyWeight | None = None,
        out_bias: LazyWeight | None = None,
        q_norm: LazyWeight | None = None,
        k_norm: LazyWeight | None = None,
        norm_epsilon: float = 1e-6,
        rotary_dim: int | None = None,
        window: int | None = None,
        scale: float | None = None,
        sinks: LazyWeight | None = None,
        mesh_device: ttnn.MeshDevice | None = None,
        cache_dtype: ttnn.DataType = ttnn.bfloat8_b,
        ccl_dtype: ttnn.DataType = ttnn.bfloat16,
        use_fused_all_gather_matmul: bool | None = None,
        qkv_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        prefill_qkv_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        out_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        prefill_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        decode_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
    ) -> None:
        wqkv, wo = adopt("wqkv", wqkv), adopt("wo", wo)
        self.mesh_device = find_mesh(mesh_device, wqkv=wqkv, wo=wo)
        on = Sharding(self.mesh_device)
        self._heads = heads = _count_heads(wqkv, wo, n_heads, n_heads if n_kv_heads is None else n_kv_heads, on)
        self.dim, self.head_dim = wo.source.shape[-1], heads.head_dim
        self.rotary_dim = self.head_dim if rotary_dim is None else rotary_dim
        check_count("rotary_dim", self.rotary_dim, 0, self.head_dim)
        if self.rotary_dim % 2:
            raise ValueError(f"rotary_dim is {self.rotary_dim}; columns turn in pairs, so it must be even")
        if window is not None:
            check_count("window", window)
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise ValueError(f"scale is {scale!r}; it must be a number above 0, or None for 1 / sqrt(head_dim)")
        if cache_dtype not in (ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b):
            raise ValueError(f"cache_dtype is {cache_dtype}; choose bfloat16, bfloat8_b or bfloat4_b")
        qkv_bias, out_bias = (
            _vector("qkv_bias", qkv_bias, wqkv.source.shape[-1]),
            _vector("out_bias", out_bias, self.dim),
        )
        q_norm, k_norm = _vector("q_norm", q_norm, self.head_dim), _vector("k_norm", k_norm, self.head_dim)

        hifi2, hifi4 = (compute_config(each, fp32_dest_acc_en=True) for each in ("HiFi2", "HiFi4"))
        self._compute = {"prefill": prefill_compute_kernel_cfg or hifi4, "decode": decode_compute_kernel_cfg or hifi2}
        self._window, self._cache_dtype = window, cache_dtype
        # TTNN's chunked attention refuses a scale that a float32 cannot hold exactly.
        self._scale = torch.tensor(scale or self.head_dim**-0.5, dtype=torch.float32).item()
        sinks = _vector("sinks", sinks, n_heads)
        self._sinks = {} if sinks is None else _place_sinks(on, heads, sinks, self._scale)
        self._caches: list[ttnn.Tensor] = []
        self.q_norm, self.k_norm = (
            _HeadNorm(on, heads, self.rotary_dim, each, norm_epsilon) for each in (q_norm, k_norm)
        )
        qkv = qkv_compute_kernel_cfg or hifi2
        by_mode = {"prefill": prefill_qkv_compute_kernel_cfg or qkv, "decode": qkv}
        self.wqkv = IntoHeads(on, heads, self.rotary_dim, wqkv, qkv_bias, by_mode, ccl_dtype)
        fused = use_fused_all_gather_matmul
        self.wo = OutOfHeads(on, heads, wo, out_bias, out_compute_kernel_cfg or hifi2, ccl_dtype, fused)

    def forward(self, x: ttnn.Tensor, step: ForwardStep) -> ttnn.Tensor:
        """`step` comes from `Positions.prefill` or `Positions.decode`."""
        past = self._past(step)
        q, k, v = step.split_heads(self.wqkv(x, step), self._heads)
        q, k = step.rotate(self.q_norm(q, step)), step.rotate(self.k_norm(k, step))
        step.remember(past.keys, k)
        step.remember(past.values, v)
        return self.wo(step.join_heads(step.attend(q, past)))

    def setup_cache(self, positions: Positions) -> None:
        """An empty cache for these users, in place of any earlier one."""
        rotary = positions.rotary
        if (rotary.head_dim, rotary.rotary_dim) != (self.head_dim, self.rotary_dim):
            raise ValueError(
                f"the Rotary turns {rotary.rotary_dim} of {rotary.head_dim} columns, but the Attention has "
                f"rotary_dim={self.rotary_dim} and heads of {self.head_dim}; make them agree"
            )
        free(*self._caches)
        self._caches = []
        shape = [positions.pages, self._heads.kv, PAGE, self._heads.width]
        self._caches = [ttnn.zeros(shape, self._cache_dtype, ttnn.TILE_LAYOUT, self.mesh_device) for _ in range(2)]

    def caches(self) -> list[ttnn.Tensor]:
        """The keys and the values, each [pages, KV heads, 32, width] on a device."""
        if not self._caches:
            raise ValueError("the Attention has no cache yet; call setup_cache(positions) first")
        return self._caches

    def deallocate(self) -> None:
        """Free the weights and the cache for good."""
        free(*self._caches, *self._sinks.values(), self.q_norm.gain, self.k_norm.gain)
        self.wqkv.deallocate()
        self.wo.deallocate()

    def _past(self, step: ForwardStep) -> Lookup:
        keys, values = self.caches()
        window = self._window if self._window is not None and self._window < step.rotary.context else None
        return Lookup(keys, values, self._scale, window, self._compute[step.mode], self._sinks.get(step.mode))


class _HeadNorm(Layer):
    """Without a weight, heads pass through."""

    def __init__(self, on: Sharding, heads: Heads, rotary_dim: int, weight: LazyWeight | None, epsilon: float) -> None:
        self.gain: ttnn.Tensor | None = None
        if weight is not None:
            gain, epsilon = padded_norm(paired(weight.source, rotary_dim), epsilon, heads.width)
            self.gain = on.place(weight, gain, {})
        self._norm = partial(ttnn.rms_norm, epsilon=epsilon, weight=self.gain, compute_kernel_config=norm_compute())

    def forward(self, x: ttnn.Tensor, step: ForwardStep) -> ttnn.Tensor:
        return x if self.gain is None else step.by_head(self._norm, x)


def _place_sinks(on: Sharding, heads: Heads, sinks: LazyWeight, scale: float) -> dict[str, ttnn.Tensor]:
    """In the shape that each mode takes. The chip multiplies a sink by the scale, as it does every score."""
    column = heads.spread_sinks(sinks.source.float() / scale).reshape(-1, 1)
    rows = on.place(sinks, grow(column, [TILE]), {on.hidden_axis: -2})
    prefill = on.place(sinks, column[..., None], {on.hidden_axis: 1})
    return {"prefill": prefill, "decode": ttnn.reshape(rows, [heads.q, TILE])}


def _vector(name: str, weight: LazyWeight | None, size: int) -> LazyWeight | None:
    if weight is not None:
        weight = adopt(name, weight)
        vector_size(name, weight, size)
    return weight


def _count_heads(wqkv: LazyWeight, wo: LazyWeight, n_heads: int, n_kv_heads: int, on: Sharding) -> Heads:
    check_count("n_heads", n_heads)
    check_count("n_kv_heads", n_kv_heads)
    if n_heads % n_kv_heads:
        raise ValueError(f"n_heads is {n_heads}; it must be a multiple of n_kv_heads, {n_kv_heads}")
    into, out = matrix_shape("wqkv", wqkv), matrix_shape("wo", wo)
    head_dim = out[0] // n_heads
    if out[0] % n_heads or into != (out[1], (n_heads + 2 * n_kv_heads) * head_dim):
        raise ValueError(
            f"wqkv and wo have shapes {list(into)} and {list(out)}; for these heads they must be "
            f"[dim, {n_heads + 2 * n_kv_heads} * head_dim] and [{n_heads} * head_dim, dim]"
        )
    return Heads(n_heads, n_kv_heads, head_dim, on.hidden_parts)
