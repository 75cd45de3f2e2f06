"""The tensors inside an MLP or a Transformer, as an observer sees them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from meshtwin.nn.target import ttnn


class Spread(NamedTuple):
    """How the devices share one logical tensor. "h" is the axis that splits hidden and heads, and "d" the other."""

    split_over: str  # the axes that split its columns, the outer one first
    partial: bool  # whether the remaining axis holds terms of a sum, or copies
    width: str  # the config field that has its width


SPREADS_2D = {
    "input": Spread("d", False, "dim"),
    "gate_partial": Spread("h", True, "hidden_dim"),
    "up_partial": Spread("h", True, "hidden_dim"),
    "gate": Spread("hd", False, "hidden_dim"),
    "up": Spread("hd", False, "hidden_dim"),
    "gated": Spread("hd", False, "hidden_dim"),
    "hidden": Spread("h", False, "hidden_dim"),
    "down_partial": Spread("d", True, "dim"),
    "down": Spread("dh", False, "dim"),
    "out": Spread("d", False, "dim"),
}
SPREADS_1D = {name: SPREADS_2D[name] for name in ("input", "gate", "up", "gated", "down_partial")}
SPREADS_1D["out"] = SPREADS_2D["down"]


@dataclass(frozen=True)
class Stage:
    """One named tensor of a forward pass. Read it inside the observer: the layer may free it afterwards."""

    name: str
    tensor: ttnn.Tensor
    _spread: Spread = field(repr=False)
    _mesh: ttnn.MeshDevice = field(repr=False)
    _hidden_axis: int = field(repr=False)
    _rows: int = field(repr=False)
    _width: int = field(repr=False)

    def to_torch(self) -> torch.Tensor:
        """The whole value as float32 [rows, width], without padding. Partial sums are added up in float32."""
        rows, columns = self._mesh.shape
        stacked = ttnn.MeshComposerConfig([0, 1], ttnn.MeshShape(rows, columns))
        values = ttnn.to_torch(self.tensor, mesh_composer=ttnn.create_mesh_composer(self._mesh, stacked)).float()
        values = values.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)).transpose(1, 2).flatten(2, 4)
        axes, kept = "dh" if self._hidden_axis else "hd", self._spread.split_over
        if not self._spread.partial:
            values = values[tuple(slice(None if axis in kept else 1) for axis in axes)]
        return torch.einsum(f"{axes}rc->r{kept}c", values).flatten(1)[: self._rows, : self._width]


Observer = Callable[[Stage], object]
