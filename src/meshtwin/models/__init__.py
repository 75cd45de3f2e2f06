"""Run the gated MLPs of a Hugging Face language model on a mesh."""

from meshtwin.models.checkpoint import load_model
from meshtwin.models.swap import Swap, on_mesh

__all__ = ["Swap", "load_model", "on_mesh"]
