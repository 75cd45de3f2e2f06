"""A decoder: an embedding, blocks of attention and an MLP, a norm and a head."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from meshtwin.nn.attention import Attention
from meshtwin.nn.embedding import Embedding
from meshtwin.nn.layer import Activations, Layer, check_count, in_turn, listed
from meshtwin.nn.lm_head import LMHead
from meshtwin.nn.mlp import MLP1D, MLP2D
from meshtwin.nn.moe import MoE
from meshtwin.nn.norm import RMSNorm
from meshtwin.nn.pages import PAGE, PageTable, copy_page, copy_positions
from meshtwin.nn.parts import Parts
from meshtwin.nn.pools import TT_CCL
from meshtwin.nn.replay import Replay
from meshtwin.nn.rotary import Rotary
from meshtwin.nn.sharding import Sharding, free, integers
from meshtwin.nn.snapshot import Snapshot
from meshtwin.nn.stages import Observer
from meshtwin.nn.steps import PREFILL_BLOCK, ForwardStep, Positions
from meshtwin.nn.target import ttnn


class TransformerBlock(Layer):
    """Attention and an MLP or a mixture of them, each after a norm, and each added to the residual stream."""

    def __init__(
        self, attention_norm: RMSNorm, attention: Attention, mlp_norm: RMSNorm, mlp: MLP1D | MLP2D | MoE
    ) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def forward(self, x: ttnn.Tensor, step: ForwardStep) -> ttnn.Tensor:
        """The residual stream, with the result of attention and then that of the MLP added to it."""
        x = ttnn.add(x, self.attention(self.attention_norm(x), step), memory_config=ttnn.DRAM_MEMORY_CONFIG)
        return ttnn.add(x, self.mlp(self.mlp_norm(x), step.mode), memory_config=ttnn.DRAM_MEMORY_CONFIG)

    def deallocate(self) -> None:
        """Free the weights and the cache."""
        for part in (self.attention_norm, self.attention, self.mlp_norm, self.mlp):
            part.deallocate()


class Transformer(Layer):
    """From tokens to logits, for `users` sequences that are each at most as long as the rotary tables.

    A prompt is read `prefill_chunk` tokens at a time. With `trace`, a decode replays a trace, which is captured
    again after any change to the layers. `sequences` has the tokens that each user's cache holds.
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
        self.sequences: list[list[int]] = _Sequences()
        self.setup_caches(users)

    def forward(self, tokens: ttnn.Tensor, step: ForwardStep, row: int | None = None) -> ttnn.Tensor:
        """The logits of every row, or of one."""
        if len({id(getattr(layer, "attention", layer)) for layer in self.layers}) < len(self.layers):
            raise ValueError("two layers have the same Attention, and would share its cache; build one for each")
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, step)
        return self.head(self.norm(x if row is None else _row(x, row)))

    @in_turn
    def prefill(
        self,
        tokens: Sequence[int],
        *,
        user: int = 0,
        all_positions: bool = False,
        position_ids: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Start a user's sequence afresh. Gives float32 logits, [1 or len(tokens), vocabulary].

        The rotary embedding turns each token by its position id, which by default is its position.
        """
        tokens, logits = self._checked(tokens), []
        for start, rows, step in self._chunks(len(tokens), user, position_ids):
            chunk = integers([tokens[start : start + rows]], ttnn.uint32, self.mesh_device)
            logits.append(self.head.to_torch(self.forward(chunk, step, None if all_positions else rows - 1)))
        self.sequences[user] = tokens
        return torch.cat(logits) if all_positions else logits[-1]

    @in_turn
    def decode(
        self, tokens: Sequence[int], positions: Sequence[int], *, position_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Add one token to each user's sequence. Gives float32 [users, vocabulary].

        A user at position -1 is idle: its cache stays as it is, and its logits mean nothing.
        """
        tokens, positions = self._checked(tokens), listed(positions)
        if len(tokens) != self.users:
            raise ValueError(f"there are {len(tokens)} tokens for {self.users} users; give one for each")
        self.positions.move_to(positions, position_ids)
        for user, (position, held) in enumerate(zip(positions, self.sequences, strict=True)):
            if position > len(held):
                raise ValueError(f"user {user} is at position {position}, but has only {len(held)} tokens before it")
        active = [user for user, position in enumerate(positions) if position >= 0]
        for user in active:
            del self.sequences[user][positions[user] :]  # which stays true if the step is interrupted
            self._own_page(user, positions[user])
        self.positions.table.upload()
        ttnn.copy_host_to_device_tensor(integers([tokens], ttnn.uint32), self._tokens)
        logits = self._decoded()
        for user in active:
            self.sequences[user].append(tokens[user])
        return logits

    @in_turn
    def reorder(self, parents: Sequence[int]) -> None:
        """User i takes over the sequence of user parents[i], as beams do. They share its pages, so this is cheap."""
        if len(parents := listed(parents)) != self.users:
            raise ValueError(f"there are {len(parents)} parents for {self.users} users; give one for each")
        for parent in parents:
            check_count("a parent", parent, 0, self.users - 1)
        sequences = [list(self.sequences[parent]) for parent in parents]
        self._forget()  # unless it all succeeds
        self.positions.table.share(parents)
        self.sequences[:] = sequences

    @in_turn
    def evict(self, positions: Sequence[int], *, user: int = 0) -> None:
        """Take these positions out of a user's cache. Later ones move up, with their keys and values as they are."""
        check_count("user", user, 0, self.users - 1)
        held, table, positions = self.sequences[user], self.positions.table, listed(positions)
        for position in positions:
            check_count("a position", position, 0, len(held) - 1)
        kept = sorted(set(range(len(held))).difference(positions))
        caches, self.sequences[user] = self._caches(), []  # until it has succeeded
        if kept:
            sources = [(table.rows[user][position // PAGE], position % PAGE) for position in kept]
            copy_positions(caches, sources, table.to_overwrite(user, 0, len(kept)), self.mesh_device)
        self.sequences[user] = [held[position] for position in kept]

    @in_turn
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
        """Meanwhile, `observer` gets a Stage for each part's input and output, such as "layers.0.mlp.out".

        A mixture of experts also has "layers.0.mlp.router.out": each expert's share of each row.
        """
        with self._parts.observed_by(observer):
            yield

    @in_turn
    def run_part(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """One part alone, such as "layers.0.attention", as in a prefill of user 0: from [rows, dim] to float32."""
        if not isinstance(x, torch.Tensor) or x.ndim != 2:
            raise ValueError(f"x must be a torch.Tensor of shape [rows, {self.embedding.dim}]")
        chunks = self._chunks(len(x), 0)
        return torch.cat([self._parts.run(name, x[start : start + rows], step) for start, rows, step in chunks])

    @in_turn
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

    @in_turn
    def deallocate(self) -> None:
        """Free all that the model holds on the mesh, for good."""
        self._replay.release()
        free(self._tokens)
        parts: list[Any] = [self.embedding, self.rotary, self.positions, *self.layers, self.norm, self.head]
        for part in parts:
            part.deallocate()

    def _forget(self) -> None:
        self.sequences[:] = [[] for _ in range(self.users)]

    def _caches(self) -> list[ttnn.Tensor]:
        return [cache for layer in self.layers for cache in layer.attention.caches()]

    def _own_page(self, user: int, position: int) -> None:
        """Before a user writes to a page that another shares, they get a copy."""
        table, column = self.positions.table, position // PAGE
        if (page := table.spare(user, column)) is not None:
            if position % PAGE:
                copy_page(self._caches(), table.rows[user][column], page, self.mesh_device)
            table.assign(user, column, page)

    def _chunks(
        self, length: int, user: int, position_ids: Sequence[int] | None = None
    ) -> Iterator[tuple[int, int, ForwardStep]]:
        """Each chunk's start, its rows and its step."""
        if not 0 < length <= self.context:
            raise ValueError(f"the sequence has {length} positions; give from 1 to the model's context, {self.context}")
        check_count("user", user, 0, self.users - 1)
        ids = self.positions.checked_ids(position_ids, range(length))
        self.sequences[user] = []
        for start in range(0, length, self._chunk):
            rows = min(self._chunk, length - start)
            yield (
                start,
                rows,
                self.positions.prefill(rows, user=user, start=start, position_ids=ids[start : start + rows]),
            )

    def _checked(self, tokens: Sequence[int]) -> list[int]:
        """The chip would read beyond its table."""
        tokens = listed(tokens)
        for token in tokens:
            check_count("a token", token, 0, self.embedding.vocabulary - 1)
        return tokens

    def _decoded(self) -> torch.Tensor:
        def step() -> ttnn.Tensor:
            return self.forward(self._tokens, self.positions.decode())

        if self.trace and not self._parts.observed:
            return self._replay.run(step, self.head.to_torch, self._snapshot)
        return self.head.to_torch(step())

    def _snapshot(self) -> Snapshot:
        changing, fixed_by_the_mesh = (_Sequences, Replay, PageTable, TT_CCL), (Sharding, Activations)
        return Snapshot(self, opaque=(*changing, *fixed_by_the_mesh))


class _Sequences(list[list[int]]):
    """A class of its own, which a snapshot can pass over."""


def _row(x: ttnn.Tensor, row: int) -> ttnn.Tensor:
    return ttnn.slice(x, [0, 0, row, 0], [1, 1, row + 1, x.shape[-1]])
