"""The time of a mixture's sparse matmuls, which their cost rule lacks, as it depends on the tokens' routes."""

from __future__ import annotations

import itertools
import math

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.nn.sharding import Sharding

OP = "sparse_matmul"
DOUBT = "no expert was measured: each chosen one counts as plain matmuls, and tokens are taken to choose at random"


def seconds(mixture: nn.MoE, rows: int) -> float:
    """On the chip that has the most experts with work, for which the others wait."""
    with ttnn.estimate_time(host_us=0) as one:
        for projection in (mixture.w1, mixture.w3, mixture.w2):
            projection.like_one_expert(rows)
    groups = Sharding(mixture.mesh_device).hidden_parts
    return one.device_seconds * busiest(mixture.experts, mixture.router.top_k, rows, groups)


def busiest(experts: int, top_k: int, rows: int, groups: int) -> float:
    """The most chosen experts that one of so many groups is expected to hold, if the groups were independent."""
    held, chance = math.ceil(experts / groups), 1 - (1 - top_k / experts) ** rows
    chances = [1.0]  # of each number of chosen experts in one group
    for _ in range(held):
        chances = [a * (1 - chance) + b * chance for a, b in zip([*chances, 0], [0, *chances], strict=True)]
    expected = sum(1 - at_most**groups for at_most in itertools.accumulate(chances[:-1]))
    return min(max(expected, 1), top_k * rows)
