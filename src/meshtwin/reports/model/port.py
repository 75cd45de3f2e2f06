"""Records the port's ideals, and what each came from."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from meshtwin.ops._define.declaration import Declaration
from meshtwin.reports.golden import GoldenValues, Handle, Parts
from meshtwin.reports.host_values import Lineage, merged
from meshtwin.reports.model.matching import ROUNDED
from meshtwin.reports.model.modules import ModuleWatcher
from meshtwin.reports.places import Stack
from meshtwin.runtime.store import Store
from meshtwin.spec import DataType
from meshtwin.spec.dtypes import INTEGERS

# How far an ideal may be off if it starts from values that the chip has rounded.
_SLACK = {DataType.FLOAT32: 0.0, DataType.BFLOAT8_B: 0.05, DataType.BFLOAT4_B: 0.25}
_AFTER_A_GAP = 0.05
_WITH_WEIGHTS = "linear", "matmul", "conv", "embedding", "norm"  # in an op's name. Weights are not recorded.
_LARGEST_INPUT = 2**18


class PortRecorder:
    def __init__(self, watcher: ModuleWatcher) -> None:
        self._watcher = watcher
        self._lineages: WeakKeyDictionary[Store, Lineage] = WeakKeyDictionary()
        self._uploads: WeakKeyDictionary[Store, Stack] = WeakKeyDictionary()

    def lineage(self, x: Handle) -> Lineage:
        return self._lineages.get(x.key) or Lineage(slack=_SLACK.get(x.spec.dtype, ROUNDED))

    def uploaded(self, x: Handle, lineage: Lineage, stack: Stack) -> None:
        """It is recorded once an op reads it, which tells an input from a weight."""
        self._watcher.use(lineage)
        self._lineages[x.key], self._uploads[x.key] = lineage._replace(model=frozenset()), stack

    def copied(self, source: Store, target: Store) -> None:
        for known in (self._lineages, self._uploads):
            known.pop(target, None)
            if source in known:
                known[target] = known[source]  # type: ignore[assignment]

    def stacked(self, parts: Sequence[Handle], result: Handle) -> None:
        self._lineages[result.key] = merged(map(self.lineage, parts))

    def computed(
        self,
        declaration: Declaration,
        stack: Stack,
        operands: dict[Handle, Parts],
        results: Sequence[Handle],
        golden: GoldenValues,
        unactivated: Sequence[torch.Tensor],
    ) -> None:
        """`unactivated` has the parts before a fused activation, since the model may have a module for each."""
        op, records = declaration.function.__name__.lstrip("_"), self._watcher.records
        floats = [each for each in operands if each.spec.dtype not in INTEGERS]
        for x in floats:
            lineage, parts = self.lineage(x), _distinct(operands[x])
            is_weight = x is not next(iter(operands)) and any(name in op for name in _WITH_WEIGHTS)
            if "matmul" in op:  # whose input may come second
                is_weight &= len(parts) * parts[0].numel() > _LARGEST_INPUT
            if not (is_weight or lineage.port & records.port.keys() or golden.is_edited(x)):
                where = self._uploads.get(x.key, stack)
                self._lineages[x.key] = records.add_result("from_torch", where, parts, lineage, True)
        lineage, family = merged(map(self.lineage, floats)), declaration.function.__module__
        moves = "data_movement" in family or "host" in family or ("ccl" in family and "matmul" not in op)
        if unactivated:
            lineage = records.add_result(op, stack, unactivated, lineage, False)
        for x in results:
            if golden.is_edited(x):  # a cache, whose new rows are recorded already
                self._lineages[x.key] = lineage
            else:
                self._lineages[x.key] = records.add_result(op, stack, _distinct(golden.read(x)[1]), lineage, moves)

    def lost(self, op: str, stack: Stack, operands: Sequence[Handle], x: Handle, golden: GoldenValues) -> None:
        """A result whose ideal starts again from the chip's values."""
        lineage = merged([*map(self.lineage, operands), Lineage(slack=_AFTER_A_GAP)])
        self._lineages[x.key] = self._watcher.records.add_result(
            op, stack, _distinct(golden.read(x)[1]), lineage, False
        )


def _distinct(parts: Parts) -> list[torch.Tensor]:
    """Copies are mostly one object, but not after every collective."""
    first, *others = {id(each): each for each in parts.values()}.values()
    return [first] if all(torch.equal(first, each) for each in others) else [first, *others]
