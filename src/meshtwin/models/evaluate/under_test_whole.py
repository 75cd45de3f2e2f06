"""A model that runs on the mesh as a whole, beside its float32 self."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.evaluate.blame import blame
from meshtwin.models.evaluate.under_test import Outcome, Tick, check_logits, row_errors
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.families.decoder import Decoder, Layout
from meshtwin.models.families.float32 import Float32, Trace
from meshtwin.models.precision.costs import whole_sizes
from meshtwin.models.precision.plan import Plan, Precision

_TRACED = "norm.input", "norm.out", "attention.out", "mlp.out", "router.out"  # how the names end


class _Reference(NamedTuple):
    tokens: torch.Tensor
    normed: torch.Tensor  # the head's input, which is far smaller than the logits
    streams: list[torch.Tensor]  # after each layer
    choices: Trace  # of each mixture of experts


class WholeModel:
    tokens_at_once = 4096  # so that placing the weights takes little of the time

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        self.checkpoint, self.context = checkpoint, context
        self.sizes = whole_sizes(Architecture.of(checkpoint))
        self._asked: object = None
        self._references: list[_Reference] = []

    @cached_property
    def plain(self) -> Float32:
        self.checkpoint.check_finite()
        return Float32(self.checkpoint)

    def plan(self, precision: Precision, chip: str) -> Plan:
        return precision.whole_for(self.checkpoint, chip)

    def check_fit(self, plan: Plan, mesh: ttnn.MeshDevice) -> None:
        Layout(self.checkpoint, mesh, plan.whole, self.context).check_fit(users=1)

    @contextmanager
    def placed(self, plan: Plan, mesh: ttnn.MeshDevice) -> Iterator[Decoder]:
        decoder = Decoder(self.checkpoint, mesh, plan.whole, self.context, trace=False)
        try:
            yield decoder
        finally:
            decoder.transformer.deallocate()

    def references(self, windows: Sequence[torch.Tensor], by_part: bool, tick: Tick) -> list[_Reference]:
        """The latest are kept, because a search asks for the same ones again."""
        if (asked := ([each.tolist() for each in windows], by_part)) != self._asked:
            self._asked, self._references = None, []
            for window in windows:
                trace = self.plain.trace(window[:-1], tick)
                choices = {name: each for name, each in trace.items() if name.endswith("router.out")}
                self._references.append(
                    _Reference(window[:-1], trace["norm.out"], self._streams(trace) * by_part, choices)
                )
                check_logits(self.plain.model, trace["norm.out"])
            self._asked = asked
        return self._references

    @contextmanager
    def running(
        self, plan: Plan, mesh: ttnn.MeshDevice | None, by_part: bool, tick: Tick
    ) -> Iterator[Callable[[_Reference], Outcome]]:
        def stand_in(tokens: torch.Tensor) -> tuple[torch.Tensor, Trace]:
            trace = self.plain.trace(tokens, tick, plan.whole)
            return self.plain.head(trace["norm.out"], plan.whole), trace

        def run(reference: _Reference) -> Outcome:
            expected = self.plain.head(reference.normed)
            check_logits(self.plain.model, expected)
            logits, trace = compute(reference.tokens)
            if not by_part:
                return Outcome(logits, expected)
            drift = list(map(row_errors, self._streams(trace), reference.streams))
            findings = blame(self.plain, reference.tokens, trace, logits, expected, reference.choices)
            return Outcome(logits, expected, findings, drift)

        with ExitStack() as stack:
            compute: Callable[[torch.Tensor], tuple[torch.Tensor, Trace]] = stand_in
            if mesh is not None:
                compute = partial(_prefill, stack.enter_context(self.placed(plan, mesh)).transformer, by_part, tick)
            yield run

    def _streams(self, trace: Trace) -> list[torch.Tensor]:
        later = range(1, self.checkpoint.layers)
        return [*(trace[f"layers.{layer}.attention_norm.input"] for layer in later), trace["norm.input"]]


def _prefill(model: nn.Transformer, traced: bool, tick: Tick, tokens: torch.Tensor) -> tuple[torch.Tensor, Trace]:
    chunks: dict[str, list[torch.Tensor]] = defaultdict(list)
    started = set()

    def observe(stage: nn.Stage) -> None:
        if stage.name.endswith(".attention.input") and stage.name not in started:  # a long window comes in chunks
            started.add(stage.name)
            tick()
        if traced and stage.name.endswith(_TRACED):
            chunks[stage.name].append(stage.to_torch())

    with model.observe(observe):
        logits = model.prefill(tokens.tolist(), all_positions=True)
    return logits, {name: torch.cat(chunks.pop(name)) for name in list(chunks)}
