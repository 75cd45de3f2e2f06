"""What each setting of each part would cost in KL divergence, estimated without a run of the model for each.

To second order, an error d in a part's output costs half the mean of (g · d)², where g is the gradient there of the
surprise at tokens drawn from the model's own predictions. One backward pass gives g for every layer at once.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from meshtwin.models.evaluate.text import Passage
from meshtwin.models.evaluate.under_test import check_logits
from meshtwin.models.evaluate.under_test_mlp import MLPsAlone
from meshtwin.models.families.float32 import Float32, pull_back

_DRAWS = 2
# The estimates only rank the choices, and every layer's probe is held in memory.
_MLP_TOKENS = 2048
_WHOLE_TOKENS = 1024


class Probe(NamedTuple):
    """A part's float32 input, `[tokens, dim]`, and the gradients at its output, `[draws, tokens, dim]`."""

    x: torch.Tensor
    gradients: torch.Tensor

    def cost(self, error: torch.Tensor) -> float:
        return float((self.gradients * error).sum(-1).square().mean() / 2)


def probe_mlps(under_test: MLPsAlone, passage: Passage) -> list[Probe]:
    windows = passage.windows()[: max(1, _MLP_TOKENS // passage.context)]
    generator = torch.Generator().manual_seed(0)
    per_window = [_probe_window(under_test, window, generator) for window in windows]
    return [
        Probe(torch.cat([each.x for each in layer]), torch.cat([each.gradients for each in layer], dim=1))
        for layer in zip(*per_window, strict=True)
    ]


@torch.enable_grad()
def _probe_window(under_test: MLPsAlone, window: torch.Tensor, generator: torch.Generator) -> list[Probe]:
    inputs, taps = [], []

    def tapped(layer: int, x: torch.Tensor) -> torch.Tensor:
        inputs.append(x.detach()[0])
        taps.append(torch.zeros_like(x, requires_grad=True))
        # The backward pass reads the weights again, so that it never holds all the MLPs in float32.
        return checkpoint(lambda rows: under_test.sites[layer].read()(rows), x, use_reentrant=False) + taps[-1]

    logits = under_test.predict(window, tapped)
    check_logits(under_test.model, logits)
    losses = (torch.nn.functional.cross_entropy(logits, each, reduction="sum") for each in _draw(logits, generator))
    gradients = [torch.autograd.grad(loss, taps, retain_graph=True) for loss in losses]
    return [Probe(x, torch.cat(each)) for x, each in zip(inputs, zip(*gradients, strict=True), strict=True)]


class WindowProbe(NamedTuple):
    """Attention needs each window by itself."""

    branches: dict[str, tuple[Probe, torch.Tensor]]  # by name, each with its float32 output
    normed: torch.Tensor  # the head's input


@torch.no_grad()
def probe_whole(plain: Float32, passage: Passage) -> list[WindowProbe]:
    windows = passage.windows()[: max(1, _WHOLE_TOKENS // passage.context)]
    generator = torch.Generator().manual_seed(0)
    return [_probe_branches(plain, window[:-1], generator) for window in windows]


def _probe_branches(plain: Float32, tokens: torch.Tensor, generator: torch.Generator) -> WindowProbe:
    trace, branches = plain.trace(tokens, lambda: None), {}
    logits = plain.head(trace["norm.out"])
    check_logits(plain.model, logits)
    gradients = logits.softmax(-1).repeat(_DRAWS, 1, 1)  # of the surprise: less 1 at the drawn token
    gradients.scatter_(-1, _draw(logits, generator)[..., None], -1.0, reduce="add")
    gradients = pull_back(lambda x: plain.head(plain.norm(x)), trace["norm.input"], gradients)[1]
    for branch in reversed(plain.branches(len(tokens))):
        branches[branch.name] = Probe(trace[f"{branch.name}_norm.out"], gradients), trace[f"{branch.name}.out"]
        at_normed = pull_back(branch.compute, trace[f"{branch.name}_norm.out"], gradients)[1]
        gradients = gradients + pull_back(branch.norm, trace[f"{branch.name}_norm.input"], at_normed)[1]
    return WindowProbe(branches, trace["norm.out"])


def _draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """[draws, tokens]."""
    return torch.multinomial(logits.detach().softmax(-1), _DRAWS, replacement=True, generator=generator).T
