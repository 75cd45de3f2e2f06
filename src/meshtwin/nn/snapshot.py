"""Tells whether anything has been changed in a model's layers, quickly enough to ask at every token."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from meshtwin.nn.target import ttnn

_compute_fields = attrgetter(
    "math_fidelity", "math_approx_mode", "fp32_dest_acc_en", "packer_l1_acc", "dst_full_sync_en"
)


class Snapshot:
    """Every attribute, item and method that can be reached from `root`, short of objects of the `opaque` classes.

    It walks the objects once, and keeps a live view of each one's contents beside a list of what they were.
    """

    def __init__(self, root: object, opaque: tuple[type, ...]) -> None:
        self._views: list[Collection[object]] = []
        self._readers: list[Callable[[], object]] = []
        self._objects: list[object] = []
        waiting, seen = [root], set()
        while waiting:
            if id(value := waiting.pop()) not in seen and not isinstance(value, opaque):
                seen.add(id(value))
                waiting += self._watch(value)
        self._sizes, self._contents = list(map(len, self._views)), list(chain.from_iterable(self._views))
        self._classes, self._readings = list(map(type, self._objects)), [read() for read in self._readers]

    def is_current(self) -> bool:
        """Contents are compared by identity, because == on tensors is an op."""
        return (
            self._sizes == list(map(len, self._views))
            and all(map(is_, self._contents, chain.from_iterable(self._views)))
            and self._classes == list(map(type, self._objects))
            and self._readings == [read() for read in self._readers]
        )

    def _watch(self, value: Any) -> Iterator[object]:
        """Yields what `value` holds."""
        kind = type(value)
        # TTNN's configs can be assigned to, and keep their fields where Python cannot see them.
        if kind.__name__.endswith("ComputeKernelConfig"):
            self._readers.append(partial(_compute_fields, value))
        elif kind.__name__.endswith("ProgramConfig"):
            self._readers.append(partial(repr, value))
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(value, list | dict):
            self._views.append(view := value.values() if isinstance(value, dict) else value)
            yield from view
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield value.__self__
        elif isinstance(value, type):
            self._views.append(vars(value).values())
            yield from (each for each in value.__bases__ if each is not object)
        elif hasattr(value, "__dict__") and not _is_foreign(value):
            self._objects.append(value)
            yield from (vars(value), kind)


def _is_foreign(value: object) -> bool:
    """A trace reads a tensor's values afresh, and TTNN's other objects are not the layers' settings."""
    module = type(value).__module__
    of_ttnn = module.partition(".")[0] == ttnn.__name__ and not module.startswith(f"{__package__}.")
    return of_ttnn or isinstance(value, ttnn.Tensor | ttnn.MeshDevice | torch.Tensor | ModuleType | FunctionType)
