"""One layer's weights and an input for it, from a checkpoint and a text or from a named shape."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.weights import NAMED_SHAPES, MLPWeights
from meshtwin.models.evaluate.text import check_tokens, check_typed
from meshtwin.models.mesh import DECODE_ROWS
from meshtwin.models.mlps.sites import check_dense
from meshtwin.models.precision.plan import Identity, Precision, chip_of, identify
from meshtwin.models.precision.presets import LayerPrecision
from meshtwin.models.progress import Progress

MAX_ROWS = 8192  # every stage of them is held in float32
_PREFILL_ROWS = 512
_TEXT = "Thirty-two chips share one layer of a language model, and each of them rounds its part of the answer a little."


class Sample(NamedTuple):
    mlp: MLPWeights
    x: torch.Tensor  # [rows, dim]
    precision: LayerPrecision
    mode: str
    origin: str  # what x is, in words
    revision: str | None = None  # the commit on Hugging Face


def take_sample(
    model: str,
    layer: int,
    text: str | None,
    rows: int | None,
    mode: str | None,
    wanted: Precision,
    progress: Progress,
    revision: str | None = None,
) -> Sample:
    if mode not in (None, "decode", "prefill"):
        raise ValueError(f"--mode is {mode!r}; give decode or prefill")
    if model in NAMED_SHAPES and not Path(model, "config.json").is_file():
        if revision is not None:
            raise ValueError(f"{model} has random weights, and no --revision")
        if text is not None:
            raise ValueError(f"{model} has random weights and no tokenizer, so it cannot read --text; use --rows")
        return _random(model, layer, rows, mode, wanted, progress)
    if rows is not None:
        raise ValueError(f"--rows is for {' and '.join(NAMED_SHAPES)}; a checkpoint has a row for each token of --text")
    return _real(model, layer, _TEXT if text is None else text, mode, wanted, progress, revision)


def _random(name: str, layer: int, rows: int | None, mode: str | None, wanted: Precision, progress: Progress) -> Sample:
    shape = NAMED_SHAPES[name]
    _check_layer(name, layer, shape.layers)
    if rows is None:
        rows = _PREFILL_ROWS if mode == "prefill" else DECODE_ROWS
    if not 1 <= rows <= (DECODE_ROWS if mode == "decode" else MAX_ROWS):
        raise ValueError(f"--rows is {rows}; give 1 to {DECODE_ROWS} for decode, or 1 to {MAX_ROWS} for prefill")
    precision = wanted.plan_for(Identity(name, *shape), chip_of(None)).layers[layer]
    progress("Drawing random weights", 0, 1)
    x = torch.randn(rows, shape.dim, generator=torch.Generator().manual_seed(shape.layers))
    return Sample(shape.random_mlp(layer), x, precision, mode or _mode_for(rows), f"{rows} random rows")


def _real(
    name: str, layer: int, text: str, mode: str | None, wanted: Precision, progress: Progress, revision: str | None
) -> Sample:
    check_typed("--text", text)
    checkpoint = Checkpoint(name, progress, revision)
    check_dense(name, checkpoint.config)
    _check_layer(name, layer, checkpoint.layers)
    tokens = checkpoint.load_tokenizer()(text, verbose=False)["input_ids"]
    check_tokens("--text", tokens, checkpoint)
    if len(tokens) > (limit := min(MAX_ROWS, checkpoint.max_positions or MAX_ROWS)):
        raise ValueError(f"--text has {len(tokens)} tokens; give at most {limit}")
    precision = wanted.plan_for(identify(name, checkpoint.sites), chip_of(None)).layers[layer]
    progress(f"Reading the text up to layer {layer}", 0, 1)
    x, origin = _layer_input(checkpoint, layer, tokens), f"{len(tokens)} tokens"
    if mode == "decode" and len(x) > DECODE_ROWS:
        x, origin = x[-DECODE_ROWS:], f"the last {DECODE_ROWS} of {origin}"
    mlp = checkpoint.dense_sites[layer].read()
    if not mlp(x[-1:]).isfinite().all():  # which spares a sound model the reading of all its weights
        checkpoint.check_finite()
    return Sample(mlp, x, precision, mode or _mode_for(len(x)), origin, checkpoint.revision)


def _mode_for(rows: int) -> str:
    return "decode" if rows <= DECODE_ROWS else "prefill"


def _check_layer(name: str, layer: int, count: int) -> None:
    if not 0 <= layer < count:
        raise ValueError(f"--layer is {layer}, but {name} has {count} layers; give 0 to {count - 1}")


def _layer_input(checkpoint: Checkpoint, layer: int, tokens: list[int]) -> torch.Tensor:
    """The rows that reach this layer's MLP when the float32 model reads the tokens."""
    model = checkpoint.load_model(layers=layer + 1)
    inputs: list[torch.Tensor] = []
    model.get_submodule(checkpoint.sites[layer].path).register_forward_pre_hook(lambda _, given: inputs.extend(given))
    with torch.no_grad():
        model.base_model(torch.tensor([tokens]), use_cache=False)
    return inputs[0].reshape(len(tokens), -1)
