"""Run a Hugging Face language model on a mesh: the whole of it, or only its gated MLPs."""

from meshtwin.models.checkpoint.loading import load_model
from meshtwin.models.estimate.whole import ModelEstimate, estimate_model
from meshtwin.models.families.whole import load_on_mesh
from meshtwin.models.mlps.swap import Swap, on_mesh

__all__ = ["ModelEstimate", "Swap", "estimate_model", "load_model", "load_on_mesh", "on_mesh"]
