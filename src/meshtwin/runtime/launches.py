"""The launches from which ops are made. Attention and the collectives add their own, beside their rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from meshtwin.backends.formats import PANEL
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import NONE, Indices, MatmulPlan, Slices, every
from meshtwin.runtime.commands import Inspect, RunMatmul, RunProgram, RunSelect, Warn
from meshtwin.runtime.padding import UNKNOWN, ZEROS
from meshtwin.runtime.resolver import Launch, Ref, Resolver
from meshtwin.runtime.store import Slots
from meshtwin.spec import HazardWarning, UnverifiedWarning


@dataclass(frozen=True)
class Run:
    """A program, once for each distinct combination of slots. Its arrays are `reads`, `edits` and then `writes`."""

    program: Program
    reads: Sequence[Ref]
    edits: Sequence[tuple[Ref, int]]  # results of which it writes only a part, each with the operand that it is
    writes: Sequence[Ref]
    follows_operands: bool  # its jobs are those of all the call's operands, so that every result has the same slots
    is_indexed: bool
    shows_padding: bool = False  # whether padding rows that it reads become values

    def resolve(self, resolver: Resolver) -> None:
        numbers = [each.number for each in self.reads]
        if self.shows_padding and any(resolver.padding_of(~number) is None for number in numbers if number < 0):
            resolver.issue(Warn(UNKNOWN, UnverifiedWarning))
        work = resolver.jobs(*numbers, *(resolver.operands if self.follows_operands else ()))
        table = np.column_stack([work.table[:, : len(numbers)], *(resolver.edit(*each, work) for each in self.edits)])
        arrays = *self.reads, *(ref for ref, _ in self.edits), *(resolver.write(x, work.slots) for x in self.writes)
        resolver.issue(RunProgram(self.program, np.ascontiguousarray(table)), *arrays, in_place=not self.is_indexed)


@dataclass(frozen=True)
class Multiply:
    """The tuned matmul."""

    plan: MatmulPlan
    out: Ref
    a: Ref
    w: Ref
    bias: Ref | None = None
    # For a back end that takes no transposed weights: the launch that transposes them, and the product with those.
    otherwise: Sequence[Launch] = ()
    by_panel: bool = False  # each panel of `a` is a matrix of its own. So small a product is always exact
    order: Indices | None = None  # of K's blocks, if not first to last
    panels: Indices | None = None  # of the result, if not all
    turns: Indices | None = None  # how far on in `order` each panel starts

    def resolve(self, resolver: Resolver) -> None:
        if self.plan.w_transposed and not resolver.backend.reads_transposed:
            for each in self.otherwise:
                each.resolve(resolver)
            return
        numbers = [each.number for each in (self.a, self.w, self.bias) if each is not None]
        work, out, a, slices = resolver.jobs(*numbers, *resolver.operands), self.out, self.a, None
        table = product_jobs(work.table[:, : len(numbers)])
        resolver.write(out, work.slots)
        if self.by_panel:
            panels, rows, _ = a.geometry
            table = (table[:, None] * (panels, panels, 1, 1) + every(panels)[:, None] * (1, 1, 0, 0)).reshape(-1, 4)
            out, a = (resolver.reshaped(each, (resolver.size(each) * panels, 1, rows)) for each in (out, a))
        if self.order is not None:
            slices = whole_spans(np.tile(self.order, (work.size, 1)), self.panels, self.turns)
        plans = dict.fromkeys(("exact", "fast"), self.plan) if self.by_panel else by_numerics(self.plan)
        resolver.issue(RunMatmul(plans, table.astype(np.int32), slices), out, a, self.w, self.bias)


def product_jobs(operands: Indices) -> Indices:
    """The slots of out, a, w and the bias, from those of the last two or three."""
    return np.column_stack(
        [every(len(operands)), operands, np.full((len(operands), 3 - operands.shape[1]), NONE, np.int32)]
    )


def whole_spans(order: Indices, panels: Indices | None = None, turns: Indices | None = None) -> Slices:
    return Slices(order, np.tile(np.array([0, order.shape[1]], np.int32), (len(order), 1)), None, panels, turns)


def by_numerics(plan: MatmulPlan) -> Mapping[str, MatmulPlan]:
    return {"exact": plan, "fast": replace(plan, fast=True)}


@dataclass(frozen=True)
class Select:
    """The columns of each row's lowest keys, in order."""

    out: Ref
    keys: Ref
    width: int
    count: int

    def resolve(self, resolver: Resolver) -> None:
        out = resolver.write(self.out, resolver.slots(self.keys.number))
        resolver.issue(RunSelect(self.width, self.count), out, self.keys)


@dataclass(frozen=True)
class Copy:
    """The result is the first operand's bytes."""

    def resolve(self, resolver: Resolver) -> None:
        resolver.share(resolver.jobs(0).of(0))


@dataclass(frozen=True)
class Listed:
    """Integers that are given as arguments, in an array, so that one program serves all of their values."""

    ref: Ref
    rows: Sequence[Sequence[int]]  # one for each slot
    slots: Slots | None = None  # if the devices have different ones

    def resolve(self, resolver: Resolver) -> None:
        words = np.zeros((len(self.rows), self.ref.geometry.panels * PANEL), np.int32)
        words[:, : len(self.rows[0])] = self.rows
        resolver.constant(self.ref, words.view(np.uint8).reshape(self.ref.geometry.shape(len(words))), self.slots)


@dataclass(frozen=True)
class Check:
    """Reports what an earlier launch has found."""

    findings: Ref
    inspection: Inspect

    def resolve(self, resolver: Resolver) -> None:
        resolver.issue(self.inspection, self.findings)


@dataclass(frozen=True)
class NeedOverhang:
    """An operand's overhang becomes values, which is a hazard unless an op has written it."""

    operand: int
    hazard: str

    def resolve(self, resolver: Resolver) -> None:
        if not resolver.knows_overhang(self.operand):
            resolver.issue(Warn(self.hazard, HazardWarning))


@dataclass(frozen=True)
class Pad:
    """The padding rows of these results are known, unless those of an operand that they `follow` are not.

    They are what an earlier launch wrote; or else what `launches` make of the operands', if any of those is not zeros.
    """

    results: Sequence[int]
    follows: Sequence[int] = ()
    launches: Sequence[Launch] = ()

    def resolve(self, resolver: Resolver) -> None:
        before = [resolver.padding_of(each) for each in self.follows]
        if any(each is None for each in before):
            return
        if any(each is not ZEROS for each in before):
            for launch in self.launches:
                launch.resolve(resolver)
        resolver.padded.update(self.results)
