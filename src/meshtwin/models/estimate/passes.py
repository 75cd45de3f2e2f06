"""A decoder's passes in a dry run, timed by layer and part. All times are estimates for silicon, in seconds."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.checkpoint.config_only import ConfigOnly
from meshtwin.models.estimate import experts
from meshtwin.models.evaluate.scores import Place
from meshtwin.models.families.decoder import Decoder
from meshtwin.models.mesh import opened
from meshtwin.models.precision.presets import ModelPrecision
from meshtwin.nn.sharding import integers
from meshtwin.nn.steps import ForwardStep

PARTS = "embedding", "norms", "attention", "mlp", "residual", "head"
PREFILL_CHUNK = 512
_KINDS = {name: name for name in PARTS} | dict.fromkeys(("norm", "attention_norm", "mlp_norm"), "norms")
_MOST_CHUNKS = 4  # of a prompt's whole chunks that are run. The others' times lie on lines between theirs


@dataclass
class Pass:
    seconds: dict[tuple[int | None, str], float] = field(
        default_factory=lambda: defaultdict(float)
    )  # by layer and part
    unknown: set[str] = field(default_factory=set)  # the ops whose time is missing
    doubts: list[str] = field(default_factory=list)

    @property
    def by_part(self) -> dict[str, float]:
        return {name: sum(each for (_, part), each in self.seconds.items() if part == name) for name in PARTS}

    def add(self, other: Pass, times: float) -> None:
        for key, each in other.seconds.items():
            self.seconds[key] += times * each
        self.unknown |= other.unknown
        self.doubts += [each for each in other.doubts if each not in self.doubts]


@contextmanager
def dry_mesh(place: Place, traced_layers: int = 0) -> Iterator[ttnn.MeshDevice]:
    """No bit is computed on it, so what is unverified of them, and that they read as zeros, is no news."""
    with (
        warnings.catch_warnings(),
        ttnn.dry_run(),
        ttnn.machine(place.machine),
        opened(place.shape, traced_layers) as mesh,
    ):
        warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
        warnings.filterwarnings("ignore", "this is a dry run")
        yield mesh


@contextmanager
def placed(
    model: ConfigOnly, mesh: ttnn.MeshDevice, precision: ModelPrecision, users: int, context: int
) -> Iterator[Decoder]:
    decoder = Decoder(model, mesh, precision, context, users=users, prefill_chunk=PREFILL_CHUNK)
    try:
        yield decoder
    finally:
        decoder.transformer.deallocate()


def decode(transformer: nn.Transformer, position: int) -> Pass:
    """One token of every user, from a trace."""
    transformer.positions.move_to([position] * transformer.users)
    return _timed(transformer, transformer.users, transformer.positions.decode, None, host_us=0)


def decode_alone(transformer: nn.Transformer, position: int, layer: int) -> float:
    """The time of one layer in a decode, or after the last layer, of the head."""
    transformer.positions.move_to([position] * transformer.users)
    step, block = transformer.positions.decode(), [*transformer.layers, None][layer]
    x = transformer.embedding(integers([[0] * transformer.users], ttnn.uint32, transformer.mesh_device))
    with ttnn.estimate_time(host_us=0) as estimate:
        transformer.head(transformer.norm(x)) if block is None else block(x, step)
    mixture = block and block.mlp
    return estimate.seconds + (experts.seconds(mixture, transformer.users) if isinstance(mixture, nn.MoE) else 0)


def prefill_chunk(transformer: nn.Transformer, start: int, rows: int) -> Pass:
    return _timed(transformer, rows, lambda: transformer.positions.prefill(rows, start=start), rows - 1, None)


def prefill(transformer: nn.Transformer, length: int) -> Pass:
    """One user's prompt, op by op."""
    whole, rest = divmod(length, PREFILL_CHUNK)
    total, run = Pass(), np.unique(np.linspace(0, whole - 1, min(whole, _MOST_CHUNKS)).round())
    for number, marks in zip(run, np.eye(len(run)), strict=True):
        stands_for = math.fsum(np.interp(np.arange(whole), run, marks))
        total.add(prefill_chunk(transformer, int(number) * PREFILL_CHUNK, PREFILL_CHUNK), stands_for)
    if rest:
        total.add(prefill_chunk(transformer, length - rest, rest), 1)
    return total


def _timed(
    transformer: nn.Transformer, rows: int, step: Callable[[], ForwardStep], row: int | None, host_us: float | None
) -> Pass:
    found, counted = Pass(), 0.0
    running: tuple[int | None, str] = None, "attention"  # whose angles the step looks up

    def switch(layer: int | None, part: str) -> None:
        nonlocal counted, running
        now = estimate.seconds
        found.seconds[running] += now - counted
        counted, running = now, (layer, part)

    def observe(stage: nn.Stage) -> None:
        *path, name, end = stage.name.split(".")
        if name in _KINDS and end in ("input", "out"):
            switch(int(path[1]) if path else None, _KINDS[name] if end == "input" else "residual")

    tokens = integers([[0] * rows], ttnn.uint32, transformer.mesh_device)
    with ttnn.estimate_time(host_us) as estimate, transformer.observe(observe):
        taken = step()
        switch(None, "embedding")
        transformer.forward(tokens, taken, row)
    found.unknown, found.doubts = {each.op for each in estimate.unknown}, estimate.doubts
    if mixtures := {at: x.mlp for at, x in enumerate(transformer.layers) if isinstance(x.mlp, nn.MoE)}:
        for layer, mixture in mixtures.items():
            found.seconds[layer, "mlp"] += experts.seconds(mixture, rows)
        found.unknown.discard(experts.OP)
        found.doubts.insert(0, experts.DOUBT)
    return found
