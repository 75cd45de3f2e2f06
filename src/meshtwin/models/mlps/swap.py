"""`on_mesh`: a model whose MLPs stay on a mesh until the swap is undone."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from typing import Any

import torch

import meshtwin as ttnn
from meshtwin.models.checkpoint.loading import load_model
from meshtwin.models.mesh import Mesh, mesh_name, opened
from meshtwin.models.mlps.residents import Residents
from meshtwin.models.mlps.sites import find_sites, model_name
from meshtwin.models.precision.plan import Precision, chip_of, identify
from meshtwin.models.progress import Progress, silent

SCOPE = "Only the MLPs run on the mesh; attention, norms and embeddings stay in PyTorch."


class Swap:
    """What `on_mesh` returns. At the end of a `with` block it is undone.

    `model` is the model itself, `mesh` the open mesh, and `weight_bytes` the size of the packed MLP weights without
    the mesh's padding.
    """

    def __init__(self, model: Any, mesh: ttnn.MeshDevice, weight_bytes: int, label: str, cleanup: ExitStack) -> None:
        self.model = model
        self.mesh = mesh
        self.weight_bytes = weight_bytes
        self._label = label
        self._cleanup = cleanup

    def undo(self) -> None:
        """Give the model its own MLPs back, free their copies, and close the mesh if `on_mesh` opened it."""
        self._cleanup.close()

    def __enter__(self) -> Swap:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<{self._label}. {SCOPE}>"


def on_mesh(
    model: torch.nn.Module | str | os.PathLike[str],
    mesh: Mesh = None,
    precision: str | os.PathLike[str] = "accuracy",
    *,
    revision: str | None = None,
) -> Swap:
    """Swap every gated MLP of a Hugging Face causal language model, in place, for MLP2D, or MLP1D on a line.

    Attention, norms and embeddings stay in PyTorch. A call with up to 32 rows in all is a decode, and any other a
    prefill. If anything is refused, the model stays as it was. MLPs and weights that change are placed again.

    Args:
        model: a loaded model, or a name or folder for `load_model`.
        mesh: an open mesh, or a shape such as "8x4" or (8, 4). By default the whole machine, as in `open_mesh_device`.
        precision: "accuracy", "performance", or the path of a plan from `meshtwin tune`.
        revision: with a name, a branch, a tag or a commit on Hugging Face.
    """
    if revision is not None and isinstance(model, torch.nn.Module):
        raise ValueError(f"revision is {revision!r}, but the model is loaded already; give it where you load the model")
    return swap_mlps(model, mesh, Precision.read(precision), silent, revision)


def swap_mlps(
    model: torch.nn.Module | str | os.PathLike[str],
    mesh: Mesh,
    precision: Precision,
    progress: Progress,
    revision: str | None = None,
) -> Swap:
    with ExitStack() as cleanup:
        device = cleanup.enter_context(opened(mesh))
        loaded = model if isinstance(model, torch.nn.Module) else load_model(model, revision=revision)
        sites = find_sites(loaded)
        plan = precision.plan_for(identify(model_name(loaded), sites), chip_of(device))
        settings = {site.path: each for site, each in zip(sites, plan.layers, strict=True)}
        cleanup.enter_context(closing(Residents(loaded, device, settings))).place(sites, progress)
        label = f"{model_name(loaded)} on mesh {mesh_name(device)}, {precision.label(model_name(loaded))}"
        return Swap(loaded, device, plan.mlp_bytes, label, cleanup.pop_all())
