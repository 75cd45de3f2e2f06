"""One layer on the mesh, compared with float32 stage by stage."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

import torch

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.checkpoint.weights import MLPWeights
from meshtwin.models.mesh import placed
from meshtwin.models.precision.presets import LayerPrecision
from meshtwin.models.progress import Progress


@dataclass(frozen=True)
class StageError:
    name: str
    shape: list[int]  # on each device, with padding
    dtype: str
    pcc: float
    relative_error: float


@dataclass(frozen=True)
class LayerReport:
    layer_class: str
    stages: list[StageError]
    seconds: float  # one pass from host to host, with the weights placed


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """|actual - expected| / |expected|, in the Euclidean norm."""
    difference = (actual.double() - expected.double()).norm()
    return float(difference / expected.double().norm()) if difference else 0.0


def pcc(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Pearson's correlation, taken as 1 between equal tensors and 0 where just one is constant."""
    if torch.equal(actual.flatten(), expected.flatten()):
        return 1.0
    return float(torch.corrcoef(torch.stack([actual.flatten(), expected.flatten()]).double())[0, 1].nan_to_num(0))


def compare_stages(
    mlp: MLPWeights, x: torch.Tensor, mesh: ttnn.MeshDevice, precision: LayerPrecision, mode: str, progress: Progress
) -> LayerReport:
    progress("Computing in float32", 0, 1)
    gate, up, gated, out = mlp.stages(x)
    expected = {"input": x, "gate": gate, "up": up, "gated": gated, "hidden": gated, "down": out, "out": out}
    stages = []

    def observe(stage: nn.Stage) -> None:
        actual, wanted = stage.to_torch(), expected[stage.name.removesuffix("_partial")]
        shape, dtype = list(stage.tensor.shape), _dtype_name(stage.tensor.dtype)
        stages.append(StageError(stage.name, shape, dtype, pcc(actual, wanted), relative_error(actual, wanted)))

    progress("Placing weights", 0, 1)
    with placed(mlp, mesh, precision) as layer:
        progress("Running on the mesh", 0, 2)
        layer.run_torch(x, mode, observer=observe)
        progress("Running on the mesh", 1, 2)
        start = time.perf_counter()
        layer.run_torch(x, mode)
        return LayerReport(type(layer).__name__, stages, time.perf_counter() - start)


def _dtype_name(dtype: Any) -> str:
    return dtype.name.lower()
