"""Text for a model to read: from a file to tokens, and from tokens to windows."""

from __future__ import annotations

import io
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from meshtwin.models.checkpoint.loading import Checkpoint

DEFAULT_TEXT = Path(__file__).with_name("default_text.txt")
MAX_BYTES = 2**22  # about a million tokens
DEFAULT_CONTEXT = 512
MAX_CONTEXT = 8192  # a window's logits are held in float32
_FEWEST_TOKENS = 4  # two for each half


def read_text(path: Path | None) -> str:
    """The file's text, whatever its line ends, without a byte-order mark or blank space at either end."""
    with (path or DEFAULT_TEXT).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES // 2**20} MiB; give a part of it")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().strip()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not UTF-8 (line {line} has the byte {error.object[error.start]:#04x}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, so it is UTF-16 or not text; save it as UTF-8")
    if not text:
        raise ValueError(f"{path} is empty; give a file with some text")
    return unicodedata.normalize("NFC", text)


def check_typed(what: str, text: str) -> None:
    """Refuse a command-line argument that no tokenizer can read."""
    if not text.strip():
        raise ValueError(f"{what} is empty; give some words")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{what} is not UTF-8 at character {error.start + 1}; use a UTF-8 terminal") from error


def check_tokens(what: str, tokens: Sequence[int], checkpoint: Checkpoint) -> None:
    if not tokens:
        raise ValueError(f"the tokenizer of {checkpoint.name} finds no tokens in {what}; give other words")
    if max(tokens) >= checkpoint.vocabulary:
        raise ValueError(
            f"the tokenizer of {checkpoint.name} gives token {max(tokens)} for {what}, but the model has only "
            f"{checkpoint.vocabulary} tokens; use the tokenizer that belongs to the model"
        )


@dataclass(frozen=True)
class Passage:
    """Tokens to be predicted, `context` at a time."""

    tokens: list[int]
    context: int
    start_token: int | None  # what the tokenizer puts before every text, if anything

    @classmethod
    def of(cls, text: str, checkpoint: Checkpoint, max_tokens: int | None, context: int | None) -> Passage:
        limit = min(MAX_CONTEXT, checkpoint.max_positions or MAX_CONTEXT)
        if context is not None and not 1 <= context <= limit:
            raise ValueError(f"--context is {context}; give 1 to {limit}")
        if max_tokens is not None and max_tokens < _FEWEST_TOKENS:
            raise ValueError(f"--max-tokens is {max_tokens}; give {_FEWEST_TOKENS} or more")
        tokenizer = checkpoint.load_tokenizer()
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"][:max_tokens]
        check_tokens("the text", tokens, checkpoint)
        if len(tokens) < _FEWEST_TOKENS:
            raise ValueError(f"the text is too short: it needs {_FEWEST_TOKENS} tokens, and has {len(tokens)}")
        starts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        return cls(tokens, context or min(DEFAULT_CONTEXT, limit), tokenizer.bos_token_id if starts else None)

    @property
    def predictions(self) -> int:
        return len(self.tokens) - (self.start_token is None)

    def halves(self) -> tuple[Passage, Passage]:
        """The part to search on, and the part to hold back."""
        middle = len(self.tokens) // 2
        return replace(self, tokens=self.tokens[:middle]), replace(self, tokens=self.tokens[middle:])

    def windows(self) -> list[torch.Tensor]:
        """Runs of tokens, in each of which all but the first are predicted. No token is predicted twice."""
        starts = range(len(self.tokens) - self.predictions, len(self.tokens), self.context)
        return [torch.tensor([self._before(at), *self.tokens[at : at + self.context]]) for at in starts]

    def _before(self, position: int) -> int:
        return self.tokens[position - 1] if self.start_token is None else self.start_token
