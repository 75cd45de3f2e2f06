"""The dtype and fidelity of each projection, and the two presets."""

from __future__ import annotations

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


BF4 = Setting("bfloat4_b", "LoFi")
BF8 = Setting("bfloat8_b", "HiFi2")
PRESETS = {"accuracy": LayerPrecision(BF8, BF8, BF8), "performance": LayerPrecision(BF4, BF4, BF8)}
