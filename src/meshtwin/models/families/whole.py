"""`load_on_mesh`: a whole model on a mesh, behind transformers' interface."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import meshtwin as ttnn
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.families.decoder import Decoder
from meshtwin.models.mesh import opened
from meshtwin.models.precision.plan import Precision, chip_of
from meshtwin.models.progress import Progress, silent

SCOPE = "The whole model runs on the mesh: embedding, norms, attention, KV cache, MLPs and head."


def load_on_mesh(
    name: str | os.PathLike[str],
    mesh: ttnn.MeshDevice | str | Sequence[int] = "8x4",
    precision: str | os.PathLike[str] = "accuracy",
    *,
    context: int | None = None,
    trace: bool = True,
) -> Any:
    """A Llama, Mistral, Qwen 2, Qwen 3 or Phi-3 model with all of its layers on a mesh, and transformers' `generate`.

    Its `transformer` is the `nn.Transformer`. `close()`, or the end of a `with` block, frees that, and closes the mesh
    if it was opened here.

    Args:
        name: a Hugging Face name or folder.
        mesh: an open mesh, or a shape such as "8x4" or (8, 4).
        precision: "accuracy", "performance", or the path of a plan from `meshtwin tune`.
        context: the most positions of a sequence. By default 4,096, or the model's limit if that is less.
        trace: whether to decode from a trace. The bits are the same.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"name must be a Hugging Face name or folder, not a {type(name).__name__}; save the model first"
        )
    wanted = Precision.read(precision)
    return place_whole(Checkpoint(name), mesh, wanted, context, silent, trace=trace)


def place_whole(
    checkpoint: Checkpoint,
    mesh: ttnn.MeshDevice | str | Sequence[int],
    precision: Precision,
    context: int | None,
    progress: Progress,
    **options: Any,
) -> Any:
    from meshtwin.models.families.causal_lm import MeshCausalLM

    with ExitStack() as cleanup:
        device = cleanup.enter_context(opened(mesh))
        settings = precision.whole_for(checkpoint, chip_of(device)).whole
        decoder = Decoder(checkpoint, device, settings, context, progress, **options)
        cleanup.callback(decoder.transformer.deallocate)
        model = MeshCausalLM(decoder, f"precision {precision.name}. {SCOPE}")
        model.cleanup.push(cleanup.pop_all())
        return model
