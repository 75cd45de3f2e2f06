"""Llamas of their real sizes with random weights, which can be timed without a download."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from meshtwin.models.checkpoint.loading import Checkpoint, quiet
from meshtwin.models.checkpoint.weights import NAMED_SHAPES

RANDOM_LLAMAS = {f"random-{name}": shape for name, shape in NAMED_SHAPES.items()}
_HEAD_DIM, _KV_HEADS, _VOCABULARY, _POSITIONS = 128, 8, 128_256, 8192
_POOL = 1 << 24


class RandomLlama(Checkpoint):
    """A weight is made when it is asked for. Its rows are windows of one pool, since fresh draws would take minutes."""

    def __init__(self, name: str, **changes: int) -> None:
        from transformers import LlamaConfig

        layers, dim, hidden_dim = RANDOM_LLAMAS[name]
        sizes = {"num_hidden_layers": layers, "hidden_size": dim, "intermediate_size": hidden_dim}
        sizes |= {"num_attention_heads": dim // _HEAD_DIM, "num_key_value_heads": _KV_HEADS, "vocab_size": _VOCABULARY}
        fields: dict[str, Any] = sizes | {"max_position_embeddings": _POSITIONS} | changes
        self.name, self.revision, self._files = name, None, []
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(0)).bfloat16()
        with quiet():
            self._describe(LlamaConfig(**fields))

    def weight(self, name: str) -> torch.Tensor:
        """Each projection keeps its input's variance."""
        *rows, columns = self.skeleton.get_parameter(name).shape
        if not rows:
            return torch.ones(columns, dtype=torch.bfloat16)
        starts = torch.randint(
            _POOL - columns, rows, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
        )
        return (self._pool * columns**-0.5).unfold(0, columns, 1).index_select(0, starts)

    def read_generation_config(self) -> None:
        return None

    def load_plain_model(self, device: torch.device | str = "cpu") -> Any:
        model = self._build_skeleton()
        weights = {name: self.weight(name).to(device).float() for name, _ in model.named_parameters()}
        model.load_state_dict(weights, assign=True)
        model.model.rotary_emb = type(model.model.rotary_emb)(self.config).to(device)
        return model
