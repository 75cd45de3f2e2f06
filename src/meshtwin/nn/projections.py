"""Attention's two matmuls, with the collectives that each kind of mesh needs around them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from meshtwin.nn.all_gather_linear import AllGatherLinear
from meshtwin.nn.chip import TILE
from meshtwin.nn.heads import Heads
from meshtwin.nn.layer import Layer
from meshtwin.nn.lazy_weight import LazyWeight, grow
from meshtwin.nn.sharding import Sharding, cast, first_columns, free
from meshtwin.nn.steps import ForwardStep
from meshtwin.nn.target import ttnn

# The line that wraps round whatever the fabric, and on which the fused op's order is recorded.
_RING = [1, 8]


class IntoHeads(Layer):
    """From a norm's output to each device's q, k and v, in bfloat16."""

    def __init__(
        self,
        on: Sharding,
        heads: Heads,
        rotary_dim: int,
        weight: LazyWeight,
        bias: LazyWeight | None,
        compute: dict[str, Any],
        ccl_dtype: ttnn.DataType,
    ) -> None:
        """`compute` has a config for each mode."""
        self._on, self._width, self._compute = on, heads.qkv_width, compute
        self._dtype = ttnn.bfloat16 if on.is_line else ccl_dtype
        matrix = heads.spread_qkv(weight.source, rotary_dim, TILE * on.dim_parts)
        matrix = grow(matrix, [on.normed_width(matrix.shape[-2]), matrix.shape[-1]])
        self._weight = on.place(weight, matrix, {on.hidden_axis: -1, on.dim_axis: -2}, ttnn.bfloat8_b)
        self._bias = (
            None
            if bias is None
            else on.place(bias, heads.spread_qkv(bias.source, rotary_dim, TILE), {on.hidden_axis: -1})
        )

    def forward(self, x: ttnn.Tensor, step: ForwardStep) -> ttnn.Tensor:
        compute, memory = self._compute[step.mode], step.memory
        terms = ttnn.linear(x, self._weight, dtype=self._dtype, compute_kernel_config=compute, memory_config=memory)
        qkv = cast(first_columns(self._on.over_dim.all_reduce(terms, memory), self._width), ttnn.bfloat16)
        return qkv if self._bias is None else ttnn.add(qkv, self._bias)

    def deallocate(self) -> None:
        free(self._weight, self._bias)


class OutOfHeads(Layer):
    """From each device's heads to the residual stream.

    A ring gathers the heads while it multiplies them. Any other mesh multiplies its own, and adds up the terms.
    """

    def __init__(
        self,
        on: Sharding,
        heads: Heads,
        weight: LazyWeight,
        bias: LazyWeight | None,
        compute: Any,
        ccl_dtype: ttnn.DataType,
        fused: bool | None,
    ) -> None:
        self._on, self._compute, self._dtype = on, compute, ccl_dtype
        width = on.padded(weight.source.shape[-1])
        matrix = grow(heads.spread_out(weight.source), [width])
        self._bias = None if bias is None else on.place(bias, grow(bias.source, [width]), {on.stream_axis: -1})
        self._fused: AllGatherLinear | None = None
        self._weight: ttnn.Tensor | None = None
        if list(on.mesh.shape) == _RING if fused is None else fused:
            self._fused = self._on_a_ring(weight, matrix)
        else:
            self._weight = on.place(weight, matrix, {on.hidden_axis: -2, on.dim_axis: -1}, ttnn.bfloat8_b)

    def forward(self, x: ttnn.Tensor) -> ttnn.Tensor:
        out = self._summed(x) if self._fused is None else self._fused(x)
        return out if self._bias is None else ttnn.add(out, self._bias, dtype=ttnn.bfloat16)

    def deallocate(self) -> None:
        free(self._weight, self._bias)
        if self._fused is not None:
            self._fused.deallocate()

    def _summed(self, x: ttnn.Tensor) -> ttnn.Tensor:
        assert self._weight is not None
        over_heads, memory = self._on.over_hidden, ttnn.DRAM_MEMORY_CONFIG
        terms = ttnn.linear(
            x, self._weight, dtype=self._dtype, compute_kernel_config=self._compute, memory_config=memory
        )
        return over_heads.reduce_scatter(terms, memory) if self._on.is_line else over_heads.all_reduce(terms, memory)

    def _on_a_ring(self, weight: LazyWeight, matrix: torch.Tensor) -> AllGatherLinear:
        weight = replace(
            weight, source=matrix, dtype=weight.dtype or ttnn.bfloat8_b, mesh_mapper_config=None, layout=None
        )
        linear = AllGatherLinear(
            weight, mesh_device=self._on.mesh, dtype=self._dtype, compute_kernel_config=self._compute
        )
        linear.load_device_weights(release_sources=True)
        return linear
