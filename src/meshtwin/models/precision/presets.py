"""The dtype and fidelity of each part of a model, and the two presets."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

# A block format stores one exponent byte for every 16 values.
BYTES_PER_WEIGHT = {"bfloat4_b": 9 / 16, "bfloat8_b": 17 / 16, "bfloat16": 2.0}
PHASES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}


class Setting(NamedTuple):
    """How one projection is stored and multiplied, under TTNN's names."""

    dtype: str
    fidelity: str

    def __str__(self) -> str:
        return f"{self.dtype} {self.fidelity}"


class LayerPrecision(NamedTuple):
    gate: Setting  # w1
    up: Setting  # w3
    down: Setting  # w2

    def to_dict(self) -> dict[str, dict[str, str]]:
        return {projection: setting._asdict() for projection, setting in self._asdict().items()}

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

# tt_transformers goes by a model's name. These do well with attention in bfloat8_b, and those never do.
_ROBUST = re.compile(r"Llama-3|Mistral-7B|Phi-3-mini|DeepSeek-R1-Distill-Llama-70B|Qwen2\.5-72B")
_SENSITIVE = re.compile(r"Qwen2\.5-7B")


def whole_preset(preset: str, model_name: str, layers: int) -> ModelPrecision:
    name = os.path.basename(os.path.abspath(model_name))  # "." has a name too
    wide = not _ROBUST.match(name) if preset == "accuracy" else _SENSITIVE.match(name)
    attention = AttentionPrecision(BF16, BF16, BF16) if wide else AttentionPrecision(BF8, BF8, BF8)
    return ModelPrecision((attention,) * layers, (PRESETS[preset],) * layers, BF8)
