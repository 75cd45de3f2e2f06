"""Generating text, handed over as it comes, and timed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from meshtwin.models.checkpoint.loading import SPECIAL_TOKENS, quiet

# What a generation config may hold that has no bearing on the choice of tokens, or that the options always replace.
_HARMLESS = {"transformers_version", "max_length", "max_new_tokens", "do_sample", "use_cache", "cache_implementation"}


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float  # from the prompt to the last token

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def prompt_tokens(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if not (chat and tokenizer.chat_template):
        return tokenizer(prompt, verbose=False)["input_ids"]
    from jinja2 import TemplateError

    try:
        turns = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise ValueError(f"the model's chat template fails ({error}); pass --no-chat to do without it") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def decode_plainly(model: Any) -> dict[str, Any]:
    """Drop all of the checkpoint's generation config but its special tokens, and return the settings that went."""
    from transformers import GenerationConfig

    own = model.generation_config
    # transformers' own top_k is 50, and 0 is none.
    with quiet():
        model.generation_config = GenerationConfig(top_k=0, **{key: getattr(own, key) for key in SPECIAL_TOKENS})
    kept = {*SPECIAL_TOKENS, *_HARMLESS}
    settings = own.to_diff_dict().items()
    return {
        key: value for key, value in settings if key not in kept and not key.startswith(("_", "output_", "return_"))
    }


def generate(
    model: Any, tokenizer: Any, prompt: list[int], write: Callable[[str], object] | None, **options: Any
) -> Answer:
    """`options` are those of transformers' `generate`."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            pieces.append(text)
            if write is not None:
                write(text)

    ids, pieces = torch.tensor([prompt]), list[str]()
    streamer = Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with quiet(), torch.no_grad():
        start = time.perf_counter()
        out = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, num_beams=1, **options)
        return Answer("".join(pieces), out.shape[-1] - len(prompt), time.perf_counter() - start)
