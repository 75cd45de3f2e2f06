"""What `eval` and `tune` need of a model, whether all of it runs on the mesh or only its MLPs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

import meshtwin as ttnn
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.mlps.sites import model_name
from meshtwin.models.precision.plan import Plan, Precision

_ROWS_AT_ONCE = 32  # of logits, which are compared in float64

Tick = Callable[[], object]  # called as each layer of a window starts


class Finding(NamedTuple):
    """One part's figures, for each token of a window."""

    layer: int | None
    part: str
    error: torch.Tensor  # relative, against float32 on the same input
    blame: torch.Tensor | None = None  # the KL that this error causes
    rerouted: torch.Tensor | None = None  # whether it went to other experts than in float32's own run


class Outcome(NamedTuple):
    logits: torch.Tensor
    expected: torch.Tensor  # float32's logits
    findings: Sequence[Finding] = ()
    drift: Sequence[torch.Tensor] = ()  # for each layer, the relative error against the float32 model's own run


class ModelUnderTest(Protocol):
    checkpoint: Checkpoint
    sizes: list[dict[str, int]]  # the number of values under each key of a plan: of each layer, and then of any head
    tokens_at_once: int  # that have their references in memory

    def plan(self, precision: Precision, chip: str) -> Plan: ...

    def check_fit(self, plan: Plan, mesh: ttnn.MeshDevice) -> None: ...

    def references(self, windows: Sequence[torch.Tensor], by_part: bool, tick: Tick) -> list[Any]:
        """What must be kept of float32's run of each window."""

    def running(
        self, plan: Plan, mesh: ttnn.MeshDevice | None, by_part: bool, tick: Tick
    ) -> AbstractContextManager[Callable[[Any], Outcome]]:
        """A function from a window's reference to its outcome. Without a mesh, that of the stand-in."""


def check_logits(model: Any, logits: torch.Tensor) -> None:
    if not logits.isfinite().all():
        raise ValueError(
            f"{model_name(model)} predicts NaN or infinity in plain float32, so there is nothing to compare with; "
            "check its weights and its config.json"
        )


def row_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each token's relative error. One norm over all rows would show only the few huge ones."""
    difference = (actual - expected).norm(dim=-1)
    return torch.where(difference == 0, 0, difference / expected.norm(dim=-1)).flatten()


def divergences(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Each token's KL(expected || actual), from logits."""
    parts = []
    for ours, theirs in zip(actual.split(_ROWS_AT_ONCE), expected.split(_ROWS_AT_ONCE), strict=True):
        log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        parts.append((log_p.exp() * (log_p - log_q)).sum(-1))
    return torch.cat(parts)
