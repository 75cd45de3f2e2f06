"""A back end that also keeps its calls, with the very arrays that they took, and can make them again."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from meshtwin.backends.formats import Packed


class Recorder(ABC):
    used: list[Packed]  # the arrays of values that kernels took
    made: list[Packed]  # by `empty`
    in_place_of: dict[int, np.ndarray]  # by a table's id, the copy that kernels are given for it
    replaced: set[int]  # those of the ids that kernels asked for

    @abstractmethod
    def keep(self, action: Callable[[], object]) -> None:
        """Add an action to the calls."""

    @abstractmethod
    def play(self) -> None:
        """Make every call again."""


def perform(backend: object, action: Callable[[], object]) -> None:
    """Work on arrays that is no kernel, such as a copy, in a form that a recording can repeat."""
    action()
    if isinstance(backend, Recorder):
        backend.keep(action)
