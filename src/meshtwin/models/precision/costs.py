"""What a plan takes of a machine: bytes, and the matrix unit's time. A mesh's padding is not counted."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.models.families.architecture import Architecture
from meshtwin.models.precision.plan import Plan
from meshtwin.models.precision.presets import BYTES_PER_WEIGHT, PHASES, LayerPrecision

_TILE_VALUES = 32 * 32


class Cost(NamedTuple):
    weight_bytes: int  # of the matrices that are multiplied
    cache_bytes_per_token: int
    phases: int  # for 32 tokens, which meet each tile of the weights once for each phase of its fidelity


def mlp_sizes(dim: int, hidden_dim: int) -> dict[str, int]:
    return dict.fromkeys(LayerPrecision._fields, dim * hidden_dim)


def whole_sizes(model: Architecture) -> list[dict[str, int]]:
    """The number of values under each key of a plan, for each layer and then for the head.

    The cache's are those of one token. Every expert counts, and a router does not.
    """
    queries, keys = model.n_heads * model.head_dim, model.n_kv_heads * model.head_dim
    attention = {"wqkv": model.dim * (queries + 2 * keys), "wo": model.dim * queries, "cache": 2 * keys}
    widths = [each.experts * each.hidden_dim if each else model.hidden_dim for each in model.mixtures]
    return [*(attention | mlp_sizes(model.dim, width) for width in widths), {"head": model.dim * model.vocabulary}]


def cost_of(plan: Plan, sizes: list[dict[str, int]]) -> Cost:
    groups = zip([*plan.by_layer, *([{"head": plan.head}] if plan.head else [])], sizes, strict=True)
    entries = [(key, size[key], setting) for group, size in groups for key, setting in group.items()]
    matrices = [(size, setting) for key, size, setting in entries if key != "cache"]
    return Cost(
        round(sum(size * BYTES_PER_WEIGHT[setting.dtype] for size, setting in matrices)),
        round(sum(size * BYTES_PER_WEIGHT[setting.dtype] for key, size, setting in entries if key == "cache")),
        round(sum(size * PHASES[setting.fidelity] for size, setting in matrices) / _TILE_VALUES),
    )
