"""What stands for transformers' cache: not keys and values, which stay on the mesh, but the steps that made them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshtwin import nn


class Token(NamedTuple):
    id: int
    position_id: int


class Eviction(NamedTuple):
    """A mask has hidden the tokens at these positions of the cache. Later ones keep what they saw of them."""

    positions: list[int]


Steps = tuple[Token | Eviction, ...]


@dataclass(eq=False)
class Past:
    """As in transformers, a call adds to the cache that it is given. To branch, give it a copy."""

    rows: list[Steps]
    shown: torch.Tensor  # [batch, columns]: the latest attention mask, which marks the tokens that the cache holds
    origins: list[int]  # the position id that each row counts from, so that left padding takes none of the context
    is_compileable = False

    @classmethod
    def empty(cls, batch: int) -> Past:
        return cls([()] * batch, torch.zeros(batch, 0, dtype=torch.bool), [0] * batch)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.shown.shape[1]

    def reorder_cache(self, beams: torch.Tensor) -> None:
        order = beams.tolist()
        self.rows, self.origins = [self.rows[beam] for beam in order], [self.origins[beam] for beam in order]
        self.shown = self.shown[order]

    def extended(self, ids: torch.Tensor, shown: torch.Tensor, position_ids: torch.Tensor | None) -> Past:
        """With these tokens. Without `position_ids`, a token's is its column, as in transformers."""
        seen, rows, origins = self.get_seq_length(), [], []
        for user, (steps, origin) in enumerate(zip(self.rows, self.origins, strict=True)):
            if not (stays := shown[user, :seen][self.shown[user]]).all():
                steps += (Eviction((~stays).nonzero().flatten().tolist()),)
            fresh = shown[user, seen:].nonzero().flatten()
            numbers = (seen + fresh if position_ids is None else position_ids[user, fresh]).tolist()
            if numbers and not steps and position_ids is None:
                origin = numbers[0]
            rows.append((*steps, *map(Token, ids[user, fresh].tolist(), (each - origin for each in numbers))))
            origins.append(origin)
        return Past(rows, shown, origins)


class Users:
    """Brings the users of an `nn.Transformer` to the ends of rows of steps, with what their caches already hold."""

    def __init__(self, transformer: nn.Transformer) -> None:
        self._transformer = transformer
        # With each user's steps go the tokens that they left, which show whether the transformer has been used since.
        self._held: dict[int, tuple[Steps, list[int]]] = {}

    def read(self, user: int, steps: Steps, count: int = 1) -> torch.Tensor:
        """Start the user afresh. Gives the logits of the last `count` tokens."""
        self._held.pop(user, None)
        ids, position_ids = zip(*itertools.takewhile(lambda step: isinstance(step, Token), steps), strict=True)
        later = steps[len(ids) :]
        logits = [self._transformer.prefill(ids, user=user, all_positions=count > 1, position_ids=position_ids)]
        for step in later:  # no prefill can hide a token from only some of those after it
            if isinstance(step, Eviction):
                self._transformer.evict(step.positions, user=user)
            else:
                logits = [*logits[-count:], self._decode({user: step})[user : user + 1].clone()]
        self._note(user, steps)
        return (torch.cat(logits) if later else logits[0])[-count:]

    def add(self, before: Sequence[Steps], after: Sequence[Steps]) -> torch.Tensor:
        """Each row has gained one token, and perhaps an eviction before it. Gives [users, vocabulary]."""
        self._restore(before)
        self._held.clear()
        tokens = {}
        for user, (old, new) in enumerate(zip(before, after, strict=True)):
            for step in new[len(old) :]:
                if isinstance(step, Eviction):
                    self._transformer.evict(step.positions, user=user)
                else:
                    tokens[user] = step
        logits = self._decode(tokens)
        for user, steps in enumerate(after):
            self._note(user, steps)
        return logits

    def _restore(self, rows: Sequence[Steps]) -> None:
        """Beams change places at most steps, and another call may have come between."""
        sequences, users = self._transformer.sequences, range(len(rows))
        held = {user: steps for user, (steps, left) in self._held.items() if user in users and sequences[user] == left}
        found = [next((each for each in (user, *users) if held.get(each) == rows[user]), None) for user in users]
        parents = [user if parent is None else parent for user, parent in enumerate(found)]
        if parents != list(users):
            self._held.clear()
            self._transformer.reorder(parents)
        for user, parent in enumerate(found):
            if parent is None:
                self.read(user, rows[user])

    def _decode(self, tokens: dict[int, Token]) -> torch.Tensor:
        """The other users are idle."""
        sequences = self._transformer.sequences
        ids, position_ids = zip(*(tokens.get(user, Token(0, 0)) for user in range(len(sequences))), strict=True)
        positions = [len(held) if user in tokens else -1 for user, held in enumerate(sequences)]
        return self._transformer.decode(ids, positions, position_ids=position_ids)

    def _note(self, user: int, steps: Steps) -> None:
        self._held[user] = steps, list(self._transformer.sequences[user])
