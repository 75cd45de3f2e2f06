"""`load_on_mesh`: a whole model on a mesh, behind transformers' interface."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.families.decoder import Decoder
from meshtwin.models.mesh import Mesh, opened
from meshtwin.models.precision.plan import Precision, chip_of
from meshtwin.models.progress import Progress, silent

SCOPE = "The whole model runs on the mesh: embedding, norms, attention, KV cache, MLPs and head."


def load_on_mesh(
    name: str | os.PathLike[str],
    mesh: Mesh = None,
    precision: str | os.PathLike[str] = "accuracy",
    *,
    context: int | None = None,
    trace: bool = True,
    revision: str | None = None,
) -> Any:
    """A model with all of its layers on a mesh, and transformers' `generate`.

    It may be a Llama, Mistral, Qwen 2, Qwen 3, Phi-3, Mixtral, Qwen3-MoE, Granite MoE or gpt-oss.
    Its `transformer` is the `nn.Transformer`. `close()`, or the end of a `with` block, frees that, and closes the mesh
    if it was opened here.

    Args:
        name: a Hugging Face name or folder.
        mesh: an open mesh, or a shape such as "8x4" or (8, 4). By default the whole machine, as in `open_mesh_device`.
        precision: "accuracy", "performance", or the path of a plan from `meshtwin tune`.
        context: the most positions of a sequence. By default 4,096, or the model's limit if that is less.
        trace: whether to decode from a trace. The bits are the same.
        revision: a branch, a tag or a commit on Hugging Face. The model's `revision` is the commit that was used.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"name must be a Hugging Face name or folder, not a {type(name).__name__}; save the model first"
        )
    wanted = Precision.read(precision)
    return place_whole(Checkpoint(name, revision=revision), mesh, wanted, context, silent, trace)


def place_whole(
    checkpoint: Checkpoint,
    mesh: Mesh,
    precision: Precision,
    context: int | None,
    progress: Progress,
    trace: bool = True,
) -> Any:
    from meshtwin.models.families.causal_lm import MeshCausalLM

    with ExitStack() as cleanup:
        device = cleanup.enter_context(opened(mesh, traced_layers=checkpoint.layers if trace else 0))
        settings = precision.whole_for(checkpoint, chip_of(device)).whole
        decoder = Decoder(checkpoint, device, settings, context, progress, trace=trace)
        cleanup.callback(decoder.transformer.deallocate)
        model = MeshCausalLM(decoder, f"{precision.label(checkpoint.name)}. {SCOPE}")
        model.cleanup.push(cleanup.pop_all())
        return model
