"""The families that run whole on a mesh. Each is a row, which says where it departs from Llama."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

_MULTIPLIERS = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"


class Experts(NamedTuple):
    """How a config describes a layer's experts, and what checkpoints call their weights. Names are alternatives."""

    modules: tuple[str, ...]  # within a layer
    routers: tuple[str, ...]
    apart: tuple[str, ...] = ()  # gate, up and down, where each expert has tensors of its own
    stacked: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)
    width: str = "intermediate_size"
    normalize: str | None = None  # the setting that says whether the chosen shares add up to 1. Without one, they do
    # Stacks of [inputs, outputs], or in MXFP4, with gate and up in alternate columns; biases; and a clamped gate.
    as_gpt_oss: bool = False


class Multipliers(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0  # of what attention and the MLP add to the stream
    scores: float | None = None  # in attention, if not 1 / sqrt(head_dim)
    logits: float = 1.0


class Family(NamedTuple):
    title: str
    experts: Experts | None = None
    has_layer_types: bool = False  # which say of each layer whether it has the window
    has_window: bool = True
    has_multipliers: bool = False

    def multipliers(self, config: Any) -> Multipliers:
        if not self.has_multipliers:
            return Multipliers()
        for setting in _MULTIPLIERS:
            if not 0 < (value := getattr(config, setting)) < math.inf:
                raise ValueError(f"config.json has {setting} = {value!r}; it must be a number above 0")
        *factors, divisor = (getattr(config, setting) for setting in _MULTIPLIERS)
        return Multipliers._make([*factors, 1 / divisor])


_GRANITE_STACKS = ("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj")

FAMILIES = {
    "llama": Family("Llama", has_window=False),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen 2", has_layer_types=True),
    "qwen3": Family("Qwen 3", has_layer_types=True),
    "phi3": Family("Phi-3"),
    "mixtral": Family("Mixtral", Experts(("block_sparse_moe", "mlp"), ("gate",), apart=("w1", "w3", "w2"))),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        Experts(
            ("mlp",),
            ("gate",),
            apart=("gate_proj", "up_proj", "down_proj"),
            width="moe_intermediate_size",
            normalize="norm_topk_prob",
        ),
    ),
    "granitemoe": Family(
        "Granite MoE",
        Experts(("block_sparse_moe",), ("router.layer", "router"), stacked=_GRANITE_STACKS),
        has_window=False,
        has_multipliers=True,
    ),
    "gpt_oss": Family("gpt-oss", Experts(("mlp",), ("router",), as_gpt_oss=True), has_layer_types=True),
}


def experts_of(config: Any) -> Experts | None:
    """None for a dense model, and for one of no family."""
    return FAMILIES[config.model_type].experts if config.model_type in FAMILIES else None
