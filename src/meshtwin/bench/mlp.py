"""The MLP from host tensor to host tensor, with its weights loaded, beside its peers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.bench import peers
from meshtwin.bench.machine import HostPeaks
from meshtwin.bench.timing import interleaved
from meshtwin.models.checkpoint.weights import MLPWeights
from meshtwin.models.mesh import build_layer
from meshtwin.models.precision.presets import PRESETS
from meshtwin.models.progress import Progress

BASELINE, _BFLOAT16 = "PyTorch float32", "PyTorch bfloat16"
# Without bfloat16 instructions, PyTorch takes minutes for one pass of many rows. Its time is then not measured.
_SLOWEST_PEER_SECONDS = 20
_PROBE_ROWS = 32


class Contestant(NamedTuple):
    forward: peers.Forward
    weight_bytes: int


class Result(NamedTuple):
    name: str
    rows: int
    median_seconds: float
    fastest_seconds: float
    slowest_seconds: float
    ratio: float  # of the median to PyTorch float32's
    fma_share: float  # the MLP's products a second, one FMA each, over the machine's peak
    memory_share: float  # the weights' bytes a second, each read once, over the machine's peak


def contestants(mlp: MLPWeights, mesh: ttnn.MeshDevice, device: torch.device, jax: bool) -> dict[str, Contestant]:
    weights = 3 * mlp.dim * mlp.hidden_dim
    field = {
        BASELINE: Contestant(peers.dense(mlp, torch.float32, device), 4 * weights),
        _BFLOAT16: Contestant(peers.dense(mlp, torch.bfloat16, device), 2 * weights),
    }
    if jax:
        field["JAX shard_map float32"] = Contestant(peers.shard_map(mlp, *mesh.shape), 4 * weights)
    layers = {name: build_layer(mlp, mesh, precision) for name, precision in PRESETS.items()}
    for numerics, name in (("exact", "accuracy"), ("exact", "performance"), ("fast", "accuracy")):
        size = PRESETS[name].weight_bytes(mlp.dim, mlp.hidden_dim)
        field[f"meshtwin {numerics}, {name}"] = Contestant(partial(_on_mesh, layers[name], numerics), size)
    return field


def race(
    field: dict[str, Contestant],
    mlp: MLPWeights,
    row_counts: Sequence[int],
    repeats: int,
    device: torch.device,
    machine: HostPeaks,
    progress: Progress,
) -> list[Result]:
    results: list[Result] = []
    probe = partial(field[_BFLOAT16].forward, torch.ones(_PROBE_ROWS, mlp.dim, device=device))
    bfloat16_row_seconds = interleaved({0: probe}, repeats=1)[0].median / _PROBE_ROWS
    for rows in sorted(set(row_counts)):
        x = torch.randn(rows, mlp.dim, generator=torch.Generator().manual_seed(rows)).to(device)
        slow = rows * bfloat16_row_seconds > _SLOWEST_PEER_SECONDS
        work = {name: partial(each.forward, x) for name, each in field.items() if not (slow and name == _BFLOAT16)}
        times = interleaved(work, repeats, partial(_report, progress, rows, repeats + 1))
        for name, timing in times.items():
            fma_share = 3 * rows * mlp.dim * mlp.hidden_dim / timing.median / machine.products_per_second
            memory_share = field[name].weight_bytes / timing.median / machine.bytes_per_second
            results.append(Result(name, rows, *timing, timing.median / times[BASELINE].median, fma_share, memory_share))
    return results


def _report(progress: Progress, rows: int, rounds: int, turn: int) -> None:
    progress(f"Timing at rows={rows}", turn, rounds)


def _on_mesh(layer: Any, numerics: str, x: torch.Tensor) -> torch.Tensor:
    with ttnn.numerics(numerics):
        return layer.run_torch(x)
