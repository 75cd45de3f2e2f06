"""Layers for a mesh, written against TTNN's API alone, so that they run here and on hardware."""

from meshtwin.nn.all_gather_linear import AllGatherLinear
from meshtwin.nn.attention import Attention
from meshtwin.nn.embedding import Embedding
from meshtwin.nn.lazy_weight import LazyWeight, resolve_lazy_weight
from meshtwin.nn.lm_head import LMHead
from meshtwin.nn.mlp import MLP1D, MLP2D
from meshtwin.nn.mlp_config import MLP1DConfig, MLP2DConfig
from meshtwin.nn.moe import MoE
from meshtwin.nn.norm import RMSNorm
from meshtwin.nn.pools import (
    CCL_CHUNKS_PER_SYNC,
    CCL_NUM_BUFFERS_PER_CHANNEL,
    CCL_NUM_WORKERS_PER_LINK,
    TT_CCL,
    clear_tt_ccl_cache,
    default_topology,
    get_tt_ccl,
)
from meshtwin.nn.rotary import Rotary
from meshtwin.nn.stages import Stage
from meshtwin.nn.steps import Positions
from meshtwin.nn.transformer import Transformer, TransformerBlock

__all__ = [
    "CCL_CHUNKS_PER_SYNC",
    "CCL_NUM_BUFFERS_PER_CHANNEL",
    "CCL_NUM_WORKERS_PER_LINK",
    "MLP1D",
    "MLP2D",
    "TT_CCL",
    "AllGatherLinear",
    "Attention",
    "Embedding",
    "LMHead",
    "LazyWeight",
    "MLP1DConfig",
    "MLP2DConfig",
    "MoE",
    "Positions",
    "RMSNorm",
    "Rotary",
    "Stage",
    "Transformer",
    "TransformerBlock",
    "clear_tt_ccl_cache",
    "default_topology",
    "get_tt_ccl",
    "resolve_lazy_weight",
]
