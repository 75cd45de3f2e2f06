"""Run a Hugging Face language model on a mesh: the whole of it, or only its gated MLPs."""

from meshtwin.models.checkpoint import load_model
from meshtwin.models.swap import Swap, on_mesh
from meshtwin.models.whole import load_on_mesh

__all__ = ["Swap", "load_model", "load_on_mesh", "on_mesh"]
