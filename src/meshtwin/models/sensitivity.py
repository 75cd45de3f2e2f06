"""What each setting of each projection would cost in KL divergence, estimated without a run of the model for each.

To second order, an error d in an MLP's output costs half the mean of (g · d)², where g is the gradient there of the
surprise at tokens drawn from the model's own predictions. One backward pass gives g for every layer at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

import meshtwin as ttnn
from meshtwin.models.evaluate import check_logits, predict
from meshtwin.models.mesh import placed
from meshtwin.models.precision import PRESETS, LayerPrecision, Setting
from meshtwin.models.sites import Site
from meshtwin.models.text import Passage

# The fidelities worth trying with each dtype. HiFi2 reads nothing more of a bfloat4_b weight than LoFi does.
CANDIDATES = {"bfloat16": ("HiFi2", "HiFi4"), "bfloat8_b": ("LoFi", "HiFi2", "HiFi3"), "bfloat4_b": ("LoFi", "HiFi3")}
_DRAWS = 2
_MAX_TOKENS = 2048  # the estimates only rank the choices, and every layer's probe is held in memory


class Probe(NamedTuple):
    """One layer's float32 input, `[tokens, dim]`, and the gradients at its output, `[draws, tokens, dim]`."""

    x: torch.Tensor
    gradients: torch.Tensor


def probe_layers(model: Any, sites: Sequence[Site], passage: Passage) -> list[Probe]:
    windows = passage.windows()[: max(1, _MAX_TOKENS // passage.context)]
    generator = torch.Generator().manual_seed(0)
    per_window = [_probe_window(model, sites, window, generator) for window in windows]
    return [
        Probe(torch.cat([each.x for each in layer]), torch.cat([each.gradients for each in layer], dim=1))
        for layer in zip(*per_window, strict=True)
    ]


@torch.enable_grad()
def _probe_window(model: Any, sites: Sequence[Site], window: torch.Tensor, generator: torch.Generator) -> list[Probe]:
    inputs, taps = [], []

    def tapped(layer: int, x: torch.Tensor) -> torch.Tensor:
        inputs.append(x.detach()[0])
        taps.append(torch.zeros_like(x, requires_grad=True))
        # The backward pass reads the weights again, so that it never holds all the MLPs in float32.
        return checkpoint(lambda rows: sites[layer].read()(rows), x, use_reentrant=False) + taps[-1]

    logits = predict(model, sites, window, tapped)
    check_logits(model, logits)
    draws = torch.multinomial(logits.detach().softmax(-1), _DRAWS, replacement=True, generator=generator)
    losses = (torch.nn.functional.cross_entropy(logits, tokens, reduction="sum") for tokens in draws.T)
    gradients = [torch.autograd.grad(loss, taps, retain_graph=True) for loss in losses]
    return [Probe(x, torch.cat(each)) for x, each in zip(inputs, zip(*gradients, strict=True), strict=True)]


@torch.no_grad()
def layer_costs(site: Site, probe: Probe, mesh: ttnn.MeshDevice) -> dict[str, dict[str, float]]:
    """By projection and setting, the layer's estimated KL with its other two projections as in `accuracy`."""
    mlp, base = site.read(), PRESETS["accuracy"]
    expected, known = mlp(probe.x), dict[LayerPrecision, float]()

    def cost(precision: LayerPrecision) -> float:
        if precision not in known:
            with placed(mlp, mesh, precision) as layer:
                error = layer.run_torch(probe.x) - expected
            known[precision] = float((probe.gradients * error).sum(-1).square().mean() / 2)
        return known[precision]

    settings = [Setting(dtype, fidelity) for dtype, fidelities in CANDIDATES.items() for fidelity in fidelities]
    return {name: {str(each): cost(base._replace(**{name: each})) for each in settings} for name in base._fields}
