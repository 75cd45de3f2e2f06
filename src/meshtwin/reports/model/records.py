"""What the model's modules took and gave, and what the port computed, each with what it came from."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from meshtwin.reports.host_values import Lineage
from meshtwin.reports.model.spool import Spool, Spooled
from meshtwin.reports.places import Stack

_numbers = itertools.count()  # never used twice, since a tensor's lineage may outlive its records


def next_number() -> int:
    return next(_numbers)


@dataclass(eq=False)
class PortValue:
    """The ideal of a result: its distinct parts, stacked."""

    op: str
    stack: Stack
    values: Spooled
    lineage: Lineage  # of its operands
    is_computed: bool
    only_moves: bool  # as a reshape or a collective does
    is_on_host: bool


@dataclass(eq=False)
class ModuleCall:
    family: int  # the outermost module that is known to hold it
    path: tuple[str, ...]  # within that
    kinds: tuple[str, ...]  # the classes from that module to this one, as far as they are known
    caller: ModuleCall | None
    inputs: list[int] = field(default_factory=list)
    output: int | None = None
    tokens: int | None = None  # a digest of its first argument, if that holds integers
    bias: Spooled | None = None
    weight: Spooled | None = None  # only if it is square, and so could be transposed without a refusal
    has_weights: bool = False
    drops_out: bool = False


@dataclass(eq=False)
class ModelValue:
    values: Spooled
    parents: frozenset[int]
    module: ModuleCall | None = None  # the innermost that returned it
    is_used: bool = False  # by the script, outside the model


@dataclass(eq=False)
class ModelRun:
    """One call of an outermost module, or one tensor that was handed over."""

    number: int
    calls: list[ModuleCall] = field(default_factory=list)  # as they began
    values: list[int] = field(default_factory=list)
    is_narrow: bool = False  # it has 16-bit values, whose rounding the port need not share
    is_handed_over: bool = False
    is_whole: bool = True


class Records:
    def __init__(self) -> None:
        self.port_spool, self.model_spool = Spool(), Spool()
        self.port: dict[int, PortValue] = {}
        self.model: dict[int, ModelValue] = {}
        self.runs: list[ModelRun] = []
        self.parameters: dict[tuple[int, ...], Spooled | None] = {}

    @property
    def is_full(self) -> bool:
        return self.port_spool.is_full or self.model_spool.is_full

    def add_result(
        self, op: str, stack: Stack, parts: Sequence[torch.Tensor], lineage: Lineage, moves: bool, on_host: bool = False
    ) -> Lineage:
        """Returns the result's lineage."""
        is_computed = lineage.is_computed or not moves
        if (values := self.port_spool.put(parts)) is None:
            return lineage._replace(is_computed=is_computed)
        self.port[number := next_number()] = PortValue(op, stack, values, lineage, is_computed, moves, on_host)
        return Lineage(port=frozenset([number]), is_computed=is_computed, slack=lineage.slack)

    def parts(self, number: int) -> torch.Tensor:
        """Of a value of the port."""
        values = self.port_spool.get(self.port[number].values)
        return values.view(len(values), 1, -1) if values.ndim < 3 else values

    def expected(self, number: int) -> torch.Tensor:
        """A value of the model."""
        return torch.atleast_2d(self.model_spool.get(self.model[number].values)[0])

    def close(self) -> None:
        self.port_spool.close()
        self.model_spool.close()
