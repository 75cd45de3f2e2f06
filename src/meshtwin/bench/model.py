"""A whole model in exact numerics, from tokens to logits on the host, beside float32 transformers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

import meshtwin as ttnn
from meshtwin.bench.timing import interleaved
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.families.whole import place_whole
from meshtwin.models.precision.plan import Precision
from meshtwin.models.progress import Progress, silent

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE = "transformers float32"
PRECISION = Precision("accuracy")
PREFILL_TOKENS = 512
PROMPT_TOKENS, TOKENS_A_TURN = 32, 16  # of the decode


class ModelResult(NamedTuple):
    name: str
    work: str
    median_seconds: float
    fastest_seconds: float
    slowest_seconds: float
    ratio: float  # of the median to the baseline's


class Float32:
    """transformers' model, with the methods of `nn.Transformer` for one user."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._model, self._cache = checkpoint.load_plain_model(device), None

    def prefill(self, tokens: Sequence[int]) -> torch.Tensor:
        self._cache = None
        return self.decode(tokens, ())

    @torch.inference_mode()
    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        from meshtwin.models.families.causal_lm import CACHE_KEYWORD

        ids = torch.tensor([tokens], device=self._model.device)
        result = self._model(ids, use_cache=True, logits_to_keep=1, **{CACHE_KEYWORD: self._cache})
        self._cache = result[CACHE_KEYWORD]
        return result.logits


def check_model(checkpoint: Checkpoint, repeats: int) -> None:
    """Refuse, by its config alone, a model that `race_model` could not time."""
    Architecture.of(checkpoint).context(_context(repeats))


def _context(repeats: int) -> int:
    return max(PREFILL_TOKENS, PROMPT_TOKENS + TOKENS_A_TURN * (repeats + 1))


def race_model(
    checkpoint: Checkpoint, shapes: Sequence[tuple[int, int]], repeats: int, device: torch.device, progress: Progress
) -> list[ModelResult]:
    """A token on each of the meshes, and a prefill on the first."""
    context = _context(repeats)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(checkpoint.config.vocab_size, (context,), generator=generator).tolist()
    with ExitStack() as cleanup, ttnn.numerics("exact"):
        field: dict[str, Any] = {BASELINE: Float32(checkpoint, device)}
        for rows, columns in shapes:
            progress(f"Placing the model on {rows}x{columns}", 0, 1)
            placed = cleanup.enter_context(place_whole(checkpoint, (rows, columns), PRECISION, context, silent))
            field[f"meshtwin exact, {rows}x{columns}"] = placed.transformer
        decodes = {key: decoding(each, tokens) for key, each in field.items()}
        prefills = {key: partial(field[key].prefill, tokens[:PREFILL_TOKENS]) for key in list(field)[:2]}
        return [
            *_timed("a token", decodes, TOKENS_A_TURN, repeats, progress),
            *_timed(f"prefill of {PREFILL_TOKENS}", prefills, 1, repeats, progress),
        ]


def decoding(model: Any, tokens: Sequence[int]) -> Callable[[], None]:
    """Each call decodes the next TOKENS_A_TURN of the tokens, after a short prompt."""
    model.prefill(tokens[:PROMPT_TOKENS])
    positions = iter(range(PROMPT_TOKENS, len(tokens)))

    def turn() -> None:
        for _, position in zip(range(TOKENS_A_TURN), positions, strict=False):
            model.decode([tokens[position]], [position])

    return turn


def _timed(work: str, turns: dict[str, Any], count: int, repeats: int, progress: Progress) -> list[ModelResult]:
    times = interleaved(turns, repeats, lambda turn: progress(f"Timing {work}", turn, repeats + 1))
    return [
        ModelResult(
            name, work, x.median / count, x.fastest / count, x.slowest / count, x.median / times[BASELINE].median
        )
        for name, x in times.items()
    ]
