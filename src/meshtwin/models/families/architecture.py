"""What a checkpoint's config says of its decoder, and the settings that the layers would get wrong."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from meshtwin.models.checkpoint.expert_sites import ExpertSite
from meshtwin.models.checkpoint.loading import Checkpoint, quiet, rope_settings
from meshtwin.models.checkpoint.mixture import Mixture
from meshtwin.models.families.table import FAMILIES, Multipliers
from meshtwin.nn.rotary import MAX_HEAD_DIM

DEFAULT_CONTEXT = 4096
# The last two change their frequencies once a sequence outgrows the length that this setting names.
_ROPE_LIMITS = {
    **dict.fromkeys(["default", "linear", "llama3", "yarn"]),
    "dynamic": "max_position_embeddings",
    "longrope": "original_max_position_embeddings",
}


class NotWhole(ValueError):
    """The model cannot be put on a mesh as a whole, though its MLPs can."""


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    vocabulary: int
    dim: int
    hidden_dim: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    epsilon: float
    windows: tuple[int | None, ...]  # of each layer
    frequencies: torch.Tensor
    rope_scale: float
    max_context: int
    limited_by: str  # the setting that gives max_context
    mixtures: tuple[Mixture | None, ...]  # of each layer. None stands for an MLP of `hidden_dim`
    multipliers: Multipliers

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Architecture:
        name, config = checkpoint.name, checkpoint.config
        _check_family(name, config)
        head_dim = checkpoint.skeleton.model.layers[0].self_attn.head_dim
        _check_heads(name, config, head_dim)
        with quiet():
            rotary = type(checkpoint.skeleton.model.rotary_emb)(config)
        rope = rope_settings(config)
        if rotary.rope_type not in _ROPE_LIMITS:
            _refuse(name, "rope_type", rotary.rope_type, f"the mesh has {', '.join(_ROPE_LIMITS)}")
        if config.model_type != "phi3" and 2 * len(rotary.inv_freq) != head_dim:
            _refuse(name, "partial_rotary_factor", rope.get("partial_rotary_factor"), "only Phi-3 turns part of a head")
        limit = _ROPE_LIMITS[rotary.rope_type]
        if limit is None:
            max_context = checkpoint.max_positions or DEFAULT_CONTEXT
            limited_by = (
                "max_position_embeddings" if max_context == config.max_position_embeddings else "stretched rope"
            )
        else:
            max_context = rope.get(limit) or getattr(config, limit, config.max_position_embeddings)
            limited_by = f"{limit}, beyond which rope_type {rotary.rope_type!r} changes its angles"
        return cls(
            name,
            config.vocab_size,
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            head_dim,
            config.rms_norm_eps,
            _windows(name, config),
            rotary.inv_freq,
            float(rotary.attention_scaling),
            max_context,
            limited_by,
            tuple(each.mixture if isinstance(each, ExpertSite) else None for each in checkpoint.empty_sites),
            FAMILIES[config.model_type].multipliers(config),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    def context(self, wanted: int | None) -> int:
        """The positions to make room for."""
        if wanted is None:
            return min(self.max_context, DEFAULT_CONTEXT)
        if type(wanted) is not int or wanted < 1:
            raise ValueError(f"context is {wanted!r}; give a whole number of positions, 1 or more")
        if wanted > self.max_context:
            raise NotWhole(
                f"{wanted} positions are needed, and the whole of {self.name} runs on a mesh for only "
                f"{self.max_context}, its {self.limited_by}"
            )
        return wanted


def _refuse(name: str, setting: str, value: object, reason: str) -> NoReturn:
    raise NotWhole(f"{name} has {setting} = {value!r}, and {reason}")


def _check_family(name: str, config: Any) -> None:
    if config.model_type not in FAMILIES:
        _refuse(name, "model_type", config.model_type, f"only these run whole on a mesh: {', '.join(FAMILIES)}")
    if not getattr(config, "is_causal", True):
        _refuse(name, "is_causal", config.is_causal, "the mesh's attention is causal")
    if not 0 < config.rms_norm_eps < 1:
        _refuse(name, "rms_norm_eps", config.rms_norm_eps, "the mesh's norms need one between 0 and 1")
    for setting in ("attention_chunk_size", "per_layer_config"):
        if value := config.to_dict().get(setting):
            _refuse(name, setting, value, "the mesh's layers have no such setting")


def _check_heads(name: str, config: Any, head_dim: int) -> None:
    if head_dim > MAX_HEAD_DIM or head_dim % 2:
        _refuse(name, "head_dim", head_dim, f"TTNN's rotary embedding takes even ones up to {MAX_HEAD_DIM}")
    if config.num_attention_heads % config.num_key_value_heads:
        reason = f"that does not divide its {config.num_attention_heads} attention heads"
        _refuse(name, "num_key_value_heads", config.num_key_value_heads, reason)


def _windows(name: str, config: Any) -> tuple[int | None, ...]:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if window is not None and (type(window) is not int or window < 1):
        _refuse(name, "sliding_window", window, "a window must hold 1 position or more")
    if (family := FAMILIES[config.model_type]).has_layer_types:
        known = {"full_attention": None, **({"sliding_attention": window} if window else {})}
        if unknown := [kind for kind in kinds or () if kind not in known]:
            _refuse(name, "layer_types", unknown[0], "the mesh has full_attention, or with a window, sliding_attention")
        return tuple(known[kind] for kind in kinds or ())
    # transformers' cache would obey these, and its masks would not.
    if kinds and set(kinds) != {"sliding_attention" if window else "full_attention"}:
        _refuse(name, "layer_types", kinds, f"all layers of {family.title} attend alike")
    if not family.has_window and window is not None and window < config.max_position_embeddings:
        _refuse(name, "sliding_window", window, f"{family.title} has no window")
    return (window,) * config.num_hidden_layers
