"""A mixture of experts: gated MLPs, of which each token meets the few that a router chooses."""

from __future__ import annotations

import math

import torch

from meshtwin.nn.experts import ExpertLinear, padded_sizes
from meshtwin.nn.layer import Activations, Layer, check_count, compute_config, find_mesh, flatten_rows, in_turn, like
from meshtwin.nn.lazy_weight import LazyWeight, adopt, grow
from meshtwin.nn.router import Router
from meshtwin.nn.sharding import Sharding, cast, first_columns, free
from meshtwin.nn.target import ttnn

_EXPERTS_FIRST = 0, 3, 2, 1  # from [1, 1, rows, experts] to [1, experts, rows, 1], and back
_ALPHA = 1.702  # gpt-oss's


class MoE(Layer):
    """From a norm's output to a term of the residual stream: the sum over each row's `top_k` experts e of
    share[e] * (activation(x @ w1[e]) * (x @ w3[e])) @ w2[e].

    `router` is [dim, experts], `w1` and `w3` are [experts, dim, hidden_dim], and `w2` is [experts, hidden_dim, dim].
    A bias has its weight's shape, without the dim of the inputs. The shares are the softmax of the chosen scores, or
    without `normalize`, of all scores. With `swiglu_limit`, the gate is gpt-oss's: g * sigmoid(swiglu_alpha * g) *
    (u + 1), where g is clamped from above and u from both sides. `ccl_dtype` is that of the partial sums that devices
    exchange.
    """

    def __init__(
        self,
        router: LazyWeight,
        w1: LazyWeight,
        w2: LazyWeight,
        w3: LazyWeight,
        *,
        top_k: int,
        normalize: bool = True,
        router_bias: LazyWeight | None = None,
        w1_bias: LazyWeight | None = None,
        w2_bias: LazyWeight | None = None,
        w3_bias: LazyWeight | None = None,
        activation: ttnn.UnaryOpType = ttnn.UnaryOpType.SILU,
        swiglu_limit: float | None = None,
        swiglu_alpha: float = _ALPHA,
        mesh_device: ttnn.MeshDevice | None = None,
        ccl_dtype: ttnn.DataType = ttnn.bfloat16,
        ff1_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        ff2_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
        ff3_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None,
    ) -> None:
        w1 = adopt("w1", w1)
        if w1.source.ndim != 3 or 0 in w1.source.shape:
            raise ValueError(f"w1 has shape {list(w1.source.shape)}; it must be [experts, dim, hidden_dim]")
        experts, dim, hidden = self.experts, self.dim, self.hidden_dim = w1.source.shape
        router, w2 = _shaped("router", router, dim, experts), _shaped("w2", w2, experts, hidden, dim)
        w3 = _shaped("w3", w3, experts, dim, hidden)
        router_bias = None if router_bias is None else _shaped("router_bias", router_bias, experts)
        w1_bias = None if w1_bias is None else _shaped("w1_bias", w1_bias, experts, hidden)
        w2_bias = None if w2_bias is None else _shaped("w2_bias", w2_bias, experts, dim)
        w3_bias = None if w3_bias is None else _shaped("w3_bias", w3_bias, experts, hidden)
        check_count("top_k", top_k, 1, experts)
        if not isinstance(normalize, bool):
            raise TypeError(f"normalize must be True or False, not {normalize!r}")
        if ccl_dtype not in (ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b):
            raise ValueError(f"ccl_dtype is {ccl_dtype!r}; give a dtype of floats, such as bfloat16 or bfloat8_b")
        _check_gate(activation, swiglu_limit, swiglu_alpha)
        self.mesh_device = find_mesh(mesh_device, router=router, w1=w1, w2=w2, w3=w3)
        self.activation, self.swiglu_limit, self.swiglu_alpha = activation, swiglu_limit, swiglu_alpha

        self._on = on = Sharding(self.mesh_device)
        self._inputs, self._outputs = (Activations(on.mesh, dim, axis) for axis in (on.dim_axis, on.stream_axis))
        self._places, hidden = padded_sizes(on, experts, hidden)
        self._ccl_dtype, width = ccl_dtype, on.padded(dim)
        hifi2, self._hifi4 = (compute_config(each, fp32_dest_acc_en=each == "HiFi4") for each in ("HiFi2", "HiFi4"))
        self.router = Router(on, router, router_bias, top_k, normalize, self._places)
        self.w1 = ExpertLinear(on, w1, w1_bias, [self._places, dim, hidden], -1, ff1_compute_kernel_cfg or hifi2)
        self.w3 = ExpertLinear(on, w3, w3_bias, [self._places, dim, hidden], -1, ff3_compute_kernel_cfg or hifi2)
        self.w2 = ExpertLinear(on, w2, None, [self._places, hidden, width], -2, ff2_compute_kernel_cfg or hifi2)
        self._bias = None
        if w2_bias is not None:
            self._bias = on.place(w2_bias, grow(w2_bias.source, [self._places, width]), {on.stream_axis: -1})

    def forward(self, x: ttnn.Tensor, mode: str | None = None) -> ttnn.Tensor:
        """A prefill and a decode take the same ops, so `mode` is there only for the likeness to an MLP."""
        if mode not in (None, "decode", "prefill"):
            raise ValueError(f"mode is {mode!r}; give decode or prefill, or leave it out")
        x = self._whole_rows(x)
        all_shares = first_columns(self.router(x), self._places)
        shares = self._own(ttnn.permute(all_shares, _EXPERTS_FIRST))
        wanted = ttnn.to_layout(ttnn.permute(ttnn.max(shares, 2, keepdim=True), _EXPERTS_FIRST), ttnn.ROW_MAJOR_LAYOUT)
        tokens = ttnn.mul(x, ttnn.gtz(shares))  # each expert's own, and zeros for the others
        hidden = self._gated(self.w1(tokens, wanted), self.w3(tokens, wanted))
        out = self._added_up(ttnn.sum(self.w2(ttnn.mul(hidden, shares), wanted), 1, keepdim=True))
        if self._bias is None:
            return out
        return ttnn.add(ttnn.linear(all_shares, self._bias, compute_kernel_config=self._hifi4), out)

    @in_turn
    def run_torch(self, x: torch.Tensor) -> torch.Tensor:
        """From the host's [..., dim], by way of bfloat16, and back."""
        rows = self._inputs.from_torch(x, ttnn.bfloat16, ttnn.DRAM_MEMORY_CONFIG)
        return like(self._outputs.to_torch(self(rows)), x)

    def deallocate(self) -> None:
        """Free the weights for good."""
        free(self._bias)
        for part in (self.router, self.w1, self.w2, self.w3):
            part.deallocate()

    def _whole_rows(self, x: ttnn.Tensor) -> ttnn.Tensor:
        memory = ttnn.DRAM_MEMORY_CONFIG
        return first_columns(self._on.over_dim.all_gather(flatten_rows(self._inputs.take(x, memory)), memory), self.dim)

    def _own(self, by_expert: ttnn.Tensor) -> ttnn.Tensor:
        on = self._on
        return by_expert if on.hidden_parts == 1 else ttnn.mesh_partition(by_expert, 1, on.hidden_axis)

    def _gated(self, gate: ttnn.Tensor, up: ttnn.Tensor) -> ttnn.Tensor:
        if (limit := self.swiglu_limit) is None:
            return ttnn.mul(gate, up, input_tensor_a_activations=[self.activation])
        gate, up = ttnn.clamp(gate, max=float(limit)), ttnn.clamp(up, -float(limit), float(limit))
        return ttnn.mul(ttnn.mul(gate, ttnn.sigmoid(ttnn.mul(gate, float(self.swiglu_alpha)))), ttnn.add(up, 1.0))

    def _added_up(self, terms: ttnn.Tensor) -> ttnn.Tensor:
        """Over all devices, and split as the residual stream is."""
        on, memory, terms = self._on, ttnn.DRAM_MEMORY_CONFIG, cast(terms, self._ccl_dtype)
        if on.is_line:
            return on.over_hidden.reduce_scatter(terms, memory)
        return on.over_hidden.all_reduce(on.over_dim.reduce_scatter(terms, memory), memory)


def _shaped(name: str, weight: LazyWeight, *shape: int) -> LazyWeight:
    weight = adopt(name, weight)
    if weight.source.shape != shape:
        raise ValueError(f"{name} has shape {list(weight.source.shape)}; beside this w1 it must be {list(shape)}")
    return weight


def _check_gate(activation: ttnn.UnaryOpType, limit: float | None, alpha: float) -> None:
    if not isinstance(activation, ttnn.UnaryOpType):
        raise TypeError(f"activation must be a UnaryOpType, such as UnaryOpType.SILU, not {activation!r}")
    if limit is not None and activation != ttnn.UnaryOpType.SILU:
        raise ValueError(f"swiglu_limit brings a gate of its own, so activation cannot be {activation}; give one")
    if limit is None and alpha != _ALPHA:
        raise ValueError(f"swiglu_alpha is {alpha!r}, but only the gate of swiglu_limit has one; give both, or neither")
    for name, value in (("swiglu_limit", 1.0 if limit is None else limit), ("swiglu_alpha", alpha)):
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{name} is {value!r}; it must be a number above 0")
