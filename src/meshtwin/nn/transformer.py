"""A decoder: an embedding, blocks of attention and an MLP, a norm and a head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from meshtwin.nn.attention import Attention
from meshtwin.nn.embedding import Embedding
from meshtwin.nn.layer import Layer, check_count
from meshtwin.nn.lm_head import LMHead
from meshtwin.nn.mlp import MLP1D, MLP2D
from meshtwin.nn.norm import RMSNorm
from meshtwin.nn.parts import Parts
from meshtwin.nn.replay import Replay
from meshtwin.nn.rotary import Rotary
from meshtwin.nn.sharding import free, integers
from meshtwin.nn.stages import Observer
from meshtwin.nn.steps import PREFILL_BLOCK, ForwardStep, Positions
from meshtwin.nn.target import ttnn


class TransformerBlock(Layer):
    """Attention and an MLP, each after a norm, and each added to the residual stream."""

    def __init__(self, attention_norm: RMSNorm, attention: Attention, mlp_norm: RMSNorm, mlp: MLP1D | MLP2D) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def forward(self, x: ttnn.Tensor, step: ForwardStep) -> ttnn.Tensor:
        x = ttnn.add(x, self.attention(self.attention_norm(x), step), memory_config=ttnn.DRAM_MEMORY_CONFIG)
        return ttnn.add(x, self.mlp(self.mlp_norm(x), step.mode), memory_config=ttnn.DRAM_MEMORY_CONFIG)

    def deallocate(self) -> None:
        """Free the weights and the cache."""
        for part in (self.attention_norm, self.attention, self.mlp_norm, self.mlp):
            part.deallocate()


class Transformer(Layer):
    """From tokens to logits, for `users` sequences that are each at most as long as the rotary tables.

    A prompt is read `prefill_chunk` tokens at a time. With `trace`, every decode but the first replays a trace.
    `sequences` has the tokens that each user's cache holds.
    """

    def __init__(
        self,
        embedding: Embedding,
        rotary: Rotary,
        layers: Sequence[TransformerBlock],
        norm: RMSNorm,
        head: LMHead,
        *,
        users: int = 1,
        prefill_chunk: int = 512,
        trace: bool = True,
    ) -> None:
        check_count("prefill_chunk", prefill_chunk)
        if prefill_chunk % PREFILL_BLOCK:
            raise ValueError(f"prefill_chunk is {prefill_chunk}; it must be a multiple of {PREFILL_BLOCK}")
        self.embedding, self.rotary, self.layers, self.norm, self.head = embedding, rotary, list(layers), norm, head
        self.mesh_device, self.context, self.trace = embedding.mesh_device, rotary.context, trace
        self._chunk, self._parts = prefill_chunk, Parts(self)
        self._replay = Replay(self.mesh_device)
        self.setup_caches(users)

    def forward(self, tokens: ttnn.Tensor, step: ForwardStep, row: int | None = None) -> ttnn.Tensor:
        """The logits of every row, or of one."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, step)
        return self.head(self.norm(x if row is None else _row(x, row)))

    def prefill(self, tokens: Sequence[int], *, user: int = 0, all_positions: bool = False) -> torch.Tensor:
        """Start a user's sequence afresh. Gives float32 logits, [1 or len(tokens), vocabulary]."""
        tokens, logits = self._checked(tokens), []
        for start, rows, step in self._chunks(len(tokens), user):
            chunk = integers([tokens[start : start + rows]], ttnn.uint32, self.mesh_device)
            logits.append(self.head.to_torch(self.forward(chunk, step, None if all_positions else rows - 1)))
        self.sequences[user] = tokens
        return torch.cat(logits) if all_positions else logits[-1]

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
        """Add one token to each user's sequence. Gives float32 [users, vocabulary].

        A user at position -1 is idle: its cache stays as it is, and its logits mean nothing.
        """
        tokens, positions = self._checked(tokens), _listed(positions)
        if len(tokens) != self.users:
            raise ValueError(f"there are {len(tokens)} tokens for {self.users} users; give one for each")
        self.positions.move_to(positions)
        for user, (position, held) in enumerate(zip(positions, self.sequences, strict=True)):
            if position > len(held):
                raise ValueError(f"user {user} is at position {position}, but has only {len(held)} tokens before it")
        ttnn.copy_host_to_device_tensor(integers([tokens], ttnn.uint32), self._tokens)
        logits = self._decoded()
        for token, position, held in zip(tokens, positions, self.sequences, strict=True):
            if position >= 0:
                held[position:] = [token]
        return logits

    def setup_caches(self, users: int) -> None:
        """Forget every sequence, and make room for this many."""
        positions = Positions(self.rotary, users)
        self._replay.release()
        self.users = 0  # until all have fitted
        self.positions, self._tokens = positions, integers([[0] * users], ttnn.uint32, self.mesh_device)
        for layer in self.layers:
            layer.attention.setup_cache(positions)
        self.users = users
        self._forget()

    @contextmanager
    def observe(self, observer: Observer) -> Iterator[None]:
        """Meanwhile, `observer` gets a Stage for each part's input and output, such as "layers.0.mlp.out"."""
        with self._parts.observed_by(observer):
            yield

    def run_part(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """One part alone, such as "layers.0.attention", as in a prefill of user 0: from [rows, dim] to float32."""
        if not isinstance(x, torch.Tensor) or x.ndim != 2:
            raise ValueError(f"x must be a torch.Tensor of shape [rows, {self.embedding.dim}]")
        chunks = self._chunks(len(x), 0)
        return torch.cat([self._parts.run(name, x[start : start + rows], step) for start, rows, step in chunks])

    def replace(self, name: str, part: Any) -> None:
        """Put `part` in the place of the one with this name, which is freed, and forget every sequence."""
        old = self._parts.replaceable(name, part)
        self._replay.release()
        self._forget()
        if isinstance(part, Attention):
            part.setup_cache(self.positions)
        self._parts.put(name, part)
        if old is not part:
            old.deallocate()

    def deallocate(self) -> None:
        """Free all that the model holds on the mesh, for good."""
        self._replay.release()
        free(self._tokens)
        parts: list[Any] = [self.embedding, self.rotary, self.positions, *self.layers, self.norm, self.head]
        for part in parts:
            part.deallocate()

    def _forget(self) -> None:
        self.sequences: list[list[int]] = [[] for _ in range(self.users)]

    def _chunks(self, length: int, user: int) -> Iterator[tuple[int, int, ForwardStep]]:
        """Each chunk's start, its rows and its step."""
        if not 0 < length <= self.context:
            raise ValueError(f"the sequence has {length} positions; give from 1 to the model's context, {self.context}")
        check_count("user", user, 0, self.users - 1)
        self.sequences[user] = []
        for start in range(0, length, self._chunk):
            rows = min(self._chunk, length - start)
            yield start, rows, self.positions.prefill(rows, user=user, start=start)

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        """The chip would read beyond its table."""
        tokens = _listed(tokens)
        for token in tokens:
            check_count("a token", token, 0, self.embedding.vocabulary - 1)
        return tokens

    def _decoded(self) -> torch.Tensor:
        def step() -> ttnn.Tensor:
            return self.forward(self._tokens, self.positions.decode())

        if self.trace and not self._parts.observed:
            return self._replay.run(step, self.head.to_torch)
        return self.head.to_torch(step())


def _listed(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _row(x: ttnn.Tensor, row: int) -> ttnn.Tensor:
    return ttnn.slice(x, [0, 0, row, 0], [1, 1, row + 1, x.shape[-1]])
