"""How much of a run's KL divergence each part causes, from one backward pass.

A run on the mesh is the float32 model with an error e added to each part's output. Let g be the KL's gradient there.
The KL is nearly quadratic in the errors, so by Euler's theorem the products g · e / 2 add up to it, and each is its
part's share. Errors that cancel those of other parts get a share below zero.

A choice of experts has no gradient. So the float32 model here keeps the choices of its own run, and what a mixture's
output changes by when it follows the mesh's choice instead is one more error, that of the part "routing".
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from meshtwin.models.evaluate.under_test import Finding, row_errors
from meshtwin.models.families.float32 import Float32, Trace, pull_back
from meshtwin.models.mlps.sites import Forward

PARTS = "embedding", "norms", "attention", "routing", "mlp", "residual", "head"


def blame(
    plain: Float32, tokens: torch.Tensor, trace: Trace, logits: torch.Tensor, expected: torch.Tensor, choices: Trace
) -> list[Finding]:
    """`trace` and `logits` are the run's, and `expected` and `choices` are float32's logits and experts."""
    findings = []

    def judge(layer: int | None, part: str, actual: torch.Tensor, ideal: torch.Tensor, gradient: torch.Tensor) -> None:
        findings.append(Finding(layer, part, row_errors(actual, ideal), (gradient * (actual - ideal)).sum(-1) / 2))

    def back(layer: int | None, part: str, compute: Forward, x: str, out: torch.Tensor, at_out: torch.Tensor) -> Any:
        ideal, (at_x,) = pull_back(compute, trace[x], at_out[None])
        judge(layer, part, out, ideal, at_out)
        return at_x

    gradient = back(None, "head", plain.head, "norm.out", logits, logits.softmax(-1) - expected.softmax(-1))
    gradient = back(None, "norms", plain.norm, "norm.input", trace["norm.out"], gradient)
    stream = trace["norm.input"]
    for branch in reversed(plain.branches(len(tokens))):
        before, normed, out = f"{branch.name}_norm.input", f"{branch.name}_norm.out", trace[f"{branch.name}.out"]
        judge(branch.layer, "residual", stream, trace[before] + out, gradient)
        if branch.choose is None:
            at_normed = back(branch.layer, branch.part, branch.compute, normed, out, gradient)
        else:
            taken, meant = trace[branch.choice] != 0, choices[branch.choice]
            rerouted = branch.compute(trace[normed], taken)
            judge(branch.layer, branch.part, out, rerouted, gradient)
            at_normed = back(branch.layer, "routing", partial(branch.compute, chosen=meant), normed, rerouted, gradient)
            # A chosen expert whose share is too small for a float is no other choice.
            findings[-1] = findings[-1]._replace(rerouted=(taken & ~meant).any(-1))
        gradient = gradient + back(branch.layer, "norms", branch.norm, before, trace[normed], at_normed)
        stream = trace[before]
    judge(None, "embedding", stream, plain.embed(tokens), gradient)
    return findings
