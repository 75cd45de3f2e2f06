"""The dtype and fidelity of each part of a model, and the two presets with their exceptions."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

# A block format stores one exponent byte for every 16 values.
BYTES_PER_WEIGHT = {"bfloat4_b": 9 / 16, "bfloat8_b": 17 / 16, "bfloat16": 2.0}
PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
# Only presets have these variants of a setting.
FP32_MLP = "32-bit register, bfloat16 gate result"
FP16_PREFILL = "16-bit register in a prefill"


class Setting(NamedTuple):
    """How one projection is stored and multiplied, under TTNN's names."""

    dtype: str
    fidelity: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} {self.fidelity}" + f" ({self.variant})" * bool(self.variant)

    def to_dict(self) -> dict[str, str]:
        return {key: value for key, value in self._asdict().items() if value}


class LayerPrecision(NamedTuple):
    gate: Setting  # w1
    up: Setting  # w3
    down: Setting  # w2

    def to_dict(self) -> dict[str, dict[str, str]]:
        return {projection: setting.to_dict() for projection, setting in self._asdict().items()}

    def weight_bytes(self, dim: int, hidden_dim: int) -> int:
        """The size of the three packed matrices, without the mesh's padding."""
        return round(sum(BYTES_PER_WEIGHT[setting.dtype] for setting in self) * dim * hidden_dim)


class AttentionPrecision(NamedTuple):
    wqkv: Setting
    wo: Setting
    cache: Setting  # its fidelity is that of a decode's products with keys and values; a prefill's is HiFi4

    def __str__(self) -> str:
        return ", ".join(f"{name} {setting}" for name, setting in self._asdict().items())


class ModelPrecision(NamedTuple):
    """For a whole model: an entry for each layer's attention and MLP, and the head's."""

    attention: tuple[AttentionPrecision, ...]
    mlp: tuple[LayerPrecision, ...]
    head: Setting


BF16 = Setting("bfloat16", "HiFi4")
BF4 = Setting("bfloat4_b", "LoFi")
BF8 = Setting("bfloat8_b", "HiFi2")
PRESETS = {"accuracy": LayerPrecision(BF8, BF8, BF8), "performance": LayerPrecision(BF4, BF4, BF8)}

_NARROW, _WIDE = AttentionPrecision(BF8, BF8, BF8), AttentionPrecision(BF16, BF16, BF16)
_BF8_HIFI4 = Setting("bfloat8_b", "HiFi4")


class Rule(NamedTuple):
    """How tt_transformers departs from a preset for the models whose names match."""

    presets: tuple[str, ...]
    pattern: str
    description: str
    attention: AttentionPrecision | None = None
    mlp: LayerPrecision | None = None
    layers: tuple[int, ...] | None = None  # those that it applies to, if not all


# From model_config.py and the decoder configs in model_params/ of tt-metal 0.69. The first rule that matches applies.
_RULES = (
    Rule(
        ("accuracy",),
        r"(Llama-3\.1-70B|Llama-3\.2-90B|DeepSeek-R1-Distill-Llama-70B|Qwen2\.5-72B)(-.*)?",
        "the settings of performance",
        _NARROW,
        PRESETS["performance"],
    ),
    Rule(
        ("performance",),
        r"Llama-3\.1-8B-Instruct",
        "gate and up of layer 31 in bfloat8_b",
        mlp=PRESETS["accuracy"],
        layers=(31,),
    ),
    Rule(("accuracy",), r"(Llama-3|Mistral-7B).*", "attention in bfloat8_b", _NARROW),
    Rule(
        tuple(PRESETS),
        r"Phi-3-mini.*",
        "attention in bfloat8_b, and a prefill's wqkv in the 16-bit register",
        _NARROW._replace(wqkv=BF8._replace(variant=FP16_PREFILL)),
    ),
    Rule(
        ("accuracy",),
        "phi-4",
        "attention of layers 0 and 39 in bfloat8_b",
        AttentionPrecision(*[_BF8_HIFI4] * 3),
        layers=(0, 39),
    ),
    Rule(
        tuple(PRESETS),
        r"Qwen2\.5-7B-Instruct",
        "attention in bfloat16, and MLPs in bfloat8_b, HiFi4 and the 32-bit register",
        _WIDE,
        LayerPrecision(*[_BF8_HIFI4._replace(variant=FP32_MLP)] * 3),
    ),
    Rule(("performance",), r"Qwen2\.5-7B(-.*)?", "the settings of accuracy", _WIDE, PRESETS["accuracy"]),
)


def short_name(model: str) -> str:
    """The name that tt_transformers goes by. A folder in Hugging Face's cache has that of its model."""
    path = Path(os.path.abspath(os.path.expanduser(model)))  # "." has a name too
    for each in (path, path.resolve()):
        if each.parent.name == "snapshots" and "--" in each.parent.parent.name:
            return each.parent.parent.name.split("--")[-1]
    return path.name


def whole_preset(preset: str, model: str, layers: int) -> ModelPrecision:
    attention, mlp = [_WIDE if preset == "accuracy" else _NARROW] * layers, [PRESETS[preset]] * layers
    if rule := _rule_for(preset, model):
        for layer in range(layers):
            if rule.layers is None or layer in rule.layers:
                attention[layer], mlp[layer] = rule.attention or attention[layer], rule.mlp or mlp[layer]
    return ModelPrecision(tuple(attention), tuple(mlp), BF8)


def describe_preset(preset: str, model: str) -> str:
    """Which of tt_transformers' rules applies, for a report."""
    rule, name = _rule_for(preset, model), short_name(model)
    if rule is None:
        return f"tt_transformers' general {preset}, as it has no exception for the name {name}"
    return f"tt_transformers' {preset} for {name}, which has {rule.description}"


def has_fp16_norms(model: str) -> bool:
    """Whether tt_transformers gives the norms of this model's layers the 16-bit register, on any machine."""
    return re.fullmatch(r"Qwen2\.5-7B(-.*)?", short_name(model)) is not None


def _rule_for(preset: str, model: str) -> Rule | None:
    name = short_name(model)
    return next((each for each in _RULES if preset in each.presets and re.fullmatch(each.pattern, name)), None)
